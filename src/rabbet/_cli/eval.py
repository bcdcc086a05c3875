"""`rabbet eval`"""

import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

import rabbet
from rabbet._cli import terminal
from rabbet._cli.answering import Answering, answers_prompts
from rabbet._cli.batch import IdField, Quoted, Screen, SystemField
from rabbet._cli.loading import Loading, loads_a_model
from rabbet._models.names import is_url

_PROBLEMS_SHOWN = 10
_COMPARED = "Repeat it to compare."


@loads_a_model
@answers_prompts
def evaluate(
    loading: Loading,
    answering: Answering,
    source: Annotated[Path, typer.Argument(metavar="FILE", help="JSON Lines, CSV, TSV or Parquet, with answers.")],
    schema: Annotated[list[Path], typer.Option(metavar="FILE", help=f"The JSON Schema of a record. {_COMPARED}")],
    against: Annotated[
        list[str] | None,
        typer.Option(metavar="MODEL", help="Another model, or URL[,model=NAME][,key=VARIABLE]. Repeatable."),
    ] = None,
    prompt: Annotated[
        list[str] | None,
        typer.Option(metavar="TEMPLATE", help=f"Makes each row's prompt, as in 'Extract: {{text}}'. {_COMPARED}"),
    ] = None,
    system: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help=f"The system message, '' for none. {_COMPARED}")
    ] = None,
    id_field: IdField = None,
    system_field: SystemField = None,
    quoted: Quoted = None,
    ignore: Annotated[list[str] | None, typer.Option(metavar="FIELD", help="A field not to score. Repeatable.")] = None,
    match_case: Annotated[bool, typer.Option("--match-case", help="Letter case counts in strings.")] = False,
    in_order: Annotated[bool, typer.Option("--in-order", help="The order of an array's items counts.")] = False,
    rows: Annotated[bool, typer.Option("--rows", help="Give each row's result too.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Measure how often a model's records are right, and compare models or prompts."""
    from rabbet._eval import figures, report
    from rabbet._eval.cases import BadRows, read_cases
    from rabbet._eval.compare import Rules
    from rabbet._eval.run import Run, evaluate

    _, options = replace(answering, schema=schema[0]).read()
    schemas = [(str(path), rabbet.Schema(path)) for path in schema]
    prompts: list[str | None] = [*prompt] if prompt else [None]
    try:
        cases = read_cases(
            source.expanduser(), [each for _, each in schemas], prompts, id_field, ignore or (), system_field, quoted
        )
    except BadRows as error:
        for problem in error.problems[:_PROBLEMS_SHOWN]:
            terminal.note(problem)
        raise
    for note in cases.notes:
        terminal.note(note)
    ways = product(_models(loading, against or []), schemas, system or [""], prompts)
    runs = [
        Run(name=_letter(n), model=model, load=load, schema_name=path, schema=each, system=told or None, prompt=asked)
        for n, ((model, load), (path, each), told, asked) in enumerate(ways)
    ]
    screen = Screen()
    try:
        evaluate(runs, cases, Rules(match_case, in_order), options, screen)
    finally:  # after Ctrl-C or a failure too, since the answers so far may have taken hours
        screen.clear()
        if runs[0].results:
            summed = figures.sum_up(runs, cases)
            render = figures.as_json if as_json else report.as_text
            terminal.write(render(summed, runs, with_rows=rows).rstrip("\n") + "\n", sys.stdout)


def _models(first: Loading, against: list[str]) -> "list[tuple[str, Callable[[], rabbet.Model]]]":
    """Each with a name that is fit to be shown. A mistake in a later one is found before the first is run."""
    from rabbet._models.resolve import resolve
    from rabbet._runtimes.llama_cpp import importing

    models = [first, *(_rival(first, text) for text in against)]
    if len({is_url(each.model) for each in models}) > 1:  # each kind gets the flags that it takes
        local: dict[str, Any] = dict.fromkeys(("context", "threads", "gpu_layers", "cache_type", "cache_memory"))
        models = [replace(each, **local) if is_url(each.model) else replace(each, timeout=None) for each in models]
    for rival in models[1:]:
        if is_url(rival.model):
            rival.load().close()
        else:
            resolve(rival.model, importing)
    return [(_shown(each), each.load) for each in models]


def _rival(first: Loading, text: str) -> Loading:
    """What describes MODEL is not passed on, and its key goes to no other server."""
    from rabbet._bench.client import read_server

    rival = replace(first, chat_template=None, dialect=None, projector=None, name=None, api_key=None, capability=None)
    if not is_url(text):
        return replace(rival, model=text)
    server = read_server(text)
    key = server.key or (first.api_key if server.url == first.model.rstrip("/") else "")
    has_password = "@" in server.url and not server.key
    name = server.model if ",model=" in text else None
    return replace(rival, model=server.url, name=name, api_key=None if has_password else key)


def _shown(loading: Loading) -> str:
    from rabbet._backends.remote.address import read_address

    if not is_url(loading.model):
        return loading.model
    return " ".join(filter(None, [read_address(loading.model, loading.api_key).url, loading.name]))


def _letter(number: int) -> str:
    """A to Z, and then AA."""
    return (_letter(number // 26 - 1) if number >= 26 else "") + chr(ord("A") + number % 26)
