"""`rabbet eval`"""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

import rabbet
from rabbet._cli import terminal
from rabbet._cli.adapters import named_adapters
from rabbet._cli.batch import ProgressLine
from rabbet._cli.flags import AnswerFlags, AsJson, InputFlags, ModelFlags, as_text, expand_flags
from rabbet._models.names import is_url

_PROBLEMS_SHOWN = 10
_COMPARED = "Repeat it to compare."


@expand_flags(without=("schema", "system", "regex", "grammar"))
def evaluate(
    source: Annotated[Path, typer.Argument(metavar="FILE", help="JSON Lines, CSV, TSV or Parquet, with answers.")],
    schema: Annotated[list[Path], typer.Option(metavar="FILE", help=f"A JSON Schema, or FILE.py:Class. {_COMPARED}")],
    against: Annotated[
        list[str] | None,
        typer.Option(metavar="MODEL", help="Another model, or URL[,model=NAME][,key=VARIABLE]. Repeatable."),
    ] = None,
    prompt: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEMPLATE",
            callback=as_text,
            help=f"Makes each row's prompt, as in 'Extract: {{text}}'. {_COMPARED}",
        ),
    ] = None,
    system: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", callback=as_text, help=f"The system message, '' for none. {_COMPARED}"),
    ] = None,
    ignore: Annotated[list[str] | None, typer.Option(metavar="FIELD", help="A field not to score. Repeatable.")] = None,
    match_case: Annotated[bool, typer.Option("--match-case", help="Letter case counts in strings.")] = False,
    in_order: Annotated[bool, typer.Option("--in-order", help="The order of an array's items counts.")] = False,
    rows: Annotated[bool, typer.Option("--rows", help="Give each row's result too.")] = False,
    as_json: AsJson = False,
    *,
    input_flags: InputFlags,
    flags: AnswerFlags,
    model_flags: ModelFlags,
) -> None:
    """Measure how often a model's records are right, and compare models or prompts."""
    from rabbet._cli.python_schema import read_schema
    from rabbet._eval import metrics, report
    from rabbet._eval.compare import Rules
    from rabbet._eval.dataset import BadRows, read_dataset
    from rabbet._eval.run import Run, evaluate

    _, options = replace(flags, schema=schema[0]).validate()
    schemas = [(str(path), read_schema(path)) for path in schema]
    prompts: list[str | None] = [*prompt] if prompt else [None]
    try:
        dataset = read_dataset(
            source.expanduser(), [each for _, each in schemas], prompts, ignored=ignore or (), **vars(input_flags)
        )
    except BadRows as error:
        for problem in error.problems[:_PROBLEMS_SHOWN]:
            terminal.note(problem)
        raise
    for note in dataset.notes:
        terminal.note(note)
    combinations = product(_models(model_flags, against or []), schemas, system or [""], prompts)
    runs = [
        Run(
            name=_letter(n),
            model=model,
            load=load,
            schema_name=path,
            schema=each,
            system=text or None,
            prompt=template,
            adapter=adapter,
        )
        for n, ((model, load, adapter), (path, each), text, template) in enumerate(combinations)
    ]
    reporter = ProgressLine()
    try:
        evaluate(runs, dataset, Rules(match_case, in_order, dataset.unscored), options, reporter)
    finally:  # after Ctrl-C or a failure too, since the answers so far may have taken hours
        reporter.clear()
        if runs[0].results:
            render = metrics.as_json if as_json else report.as_text
            printed = render(metrics.compute_metrics(runs, dataset), runs, with_rows=rows)
            terminal.write(printed.rstrip("\n") + "\n")


def _models(first: ModelFlags, against: list[str]) -> "list[tuple[str, Callable[[], rabbet.Model], str | None]]":
    """Each with a name that is fit to be shown, and its adapter. A mistake in any is found before one is run."""
    from rabbet._core.options import LoadOptions
    from rabbet._models.resolve import resolve

    models = [first, *(_rival(first, text) for text in against)]
    if len({is_url(each.model) for each in models}) > 1:  # each kind gets the flags that it takes
        local: dict[str, Any] = dict.fromkeys(LoadOptions.model_fields)
        models = [replace(each, **local) if is_url(each.model) else replace(each, timeout=None) for each in models]
    for each in models if against else ():  # servers first, since a download takes long
        if is_url(each.model):
            each.load().close()
    for each in models[1:]:
        if not is_url(each.model):
            resolve(each.model)
    adapters = [next(iter(named_adapters(each.adapter)), None) for each in models]
    return [
        (_display_name(each) + f" + {adapter}" * bool(adapter), each.load, adapter)
        for each, adapter in zip(models, adapters, strict=True)
    ]


def _rival(first: ModelFlags, text: str) -> ModelFlags:
    """What describes MODEL is not passed on, and its key goes to no other server."""
    from rabbet._bench.client import read_server

    rival = replace(first, chat_template=None, dialect=None, projector=None, name=None, api_key=None, capability=None)
    rival = replace(rival, adapter=None, draft=None)
    if not is_url(text):
        return replace(rival, model=text)
    server = read_server(text)
    key = server.key or (first.api_key if server.url == first.model.rstrip("/") else "")
    has_password = "@" in server.url and not server.key
    name = server.model if ",model=" in text else None
    return replace(rival, model=server.url, name=name, api_key=None if has_password else key)


def _display_name(flags: ModelFlags) -> str:
    from rabbet._backends.remote.address import read_address

    if not is_url(flags.model):
        return flags.model
    return " ".join(filter(None, [read_address(flags.model, flags.api_key).url, flags.name]))


def _letter(number: int) -> str:
    """A to Z, and then AA."""
    return (_letter(number // 26 - 1) if number >= 26 else "") + chr(ord("A") + number % 26)
