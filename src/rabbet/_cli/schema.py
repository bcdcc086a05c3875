"""`rabbet schema`"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from rabbet._cli import terminal
from rabbet._schemas.errors import display_path


def schema(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A JSON Schema, as JSON or YAML, or FILE.py:Class.")],
    gbnf: Annotated[bool, typer.Option("--gbnf", help="Print only a grammar for llama.cpp.")] = False,
) -> None:
    """Show what the decoder enforces of a schema, and what is left to the validator."""
    from rabbet._cli.python_schema import read_schema
    from rabbet._schemas.graph.node import descendants
    from rabbet._schemas.schema import compile_schema

    compiled = read_schema(file)
    compile_schema(compiled)  # refuses what no reply can fit
    if gbnf:
        terminal.write(compiled.gbnf())
        return
    late, idle = set(compiled.unenforced), compiled.compiled.misplaced
    guarded = {f"{node.path}/{keyword}" for node, keyword in compiled.compiled.rules.guarded}
    nodes = descendants(compiled.compiled.root)
    every = {
        f"{node.path}/{keyword}"
        for node in nodes
        for keyword, value in node.keywords.items()
        if keyword != "allOf" and value != []  # the graph's own words for a reference and for `false`
    }
    formatted = {node.path for node in nodes if "format" in node.keywords}
    formats = {
        f"{node.path}/format": json.dumps(node.source["format"])
        for node in nodes
        if isinstance(node.source, dict) and "format" in node.source and node.path not in formatted
    }
    sections = {
        "Enforced by the grammar": _by_place(every - guarded - late - idle.keys()),
        "Enforced by guards, during generation": _by_place(guarded - late - idle.keys()),
        "Left to the validator, once the reply is whole": _by_place(late),
        "Read as it was meant, beyond the standard": _by_path(compiled.compiled.deviations),
        "Formats that are only annotations": _by_path(formats),
        **({"Keywords that have no effect": _by_path(idle)} if idle else {}),
    }
    shown = ("\n  ".join([f"{title}:", *(lines or ["nothing"])]) for title, lines in sections.items())
    terminal.write("\n\n".join(shown) + "\n")


def _by_place(pointers: Iterable[str]) -> list[str]:
    places: dict[str, list[str]] = {}
    for place, _, keyword in sorted(pointer.rpartition("/") for pointer in pointers):
        places.setdefault(place or "/", []).append(keyword)
    return [f"{display_path(place)}: {', '.join(keywords)}" for place, keywords in places.items()]


def _by_path(remarks: dict[str, str]) -> list[str]:
    return [f"{display_path(path)}: {remark}" for path, remark in sorted(remarks.items())]
