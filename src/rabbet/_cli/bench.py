"""`rabbet bench`"""

import json
import signal
import sys
from typing import Annotated, get_args

import typer

from rabbet._cli import terminal
from rabbet._cli.flags import AsJson, LocalModelFlags, expand_flags
from rabbet._core.arguments import check_choice, check_count
from rabbet._core.errors import BackendError, InvalidRequest
from rabbet._models.names import is_url


@expand_flags(without=["adapter"])
def bench(
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL[,model=NAME][,key=VARIABLE]", help="An OpenAI-compatible server to race. Repeatable."
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WORKLOAD",
            help="records, calls, agent, clients, document, prose, rewrite, file or chats. Repeatable.",
        ),
    ] = None,
    size: Annotated[int, typer.Option(help="Up to 4, for more requests and longer chats.")] = 2,
    as_json: AsJson = False,
    *,
    model_flags: LocalModelFlags,
) -> None:
    """Measure a model's speed on this machine."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    from rabbet._bench import report
    from rabbet._bench.client import read_server
    from rabbet._bench.race import OURS, measure
    from rabbet._bench.workloads import MAX_SIZE, Name, workload
    from rabbet._models.draft import check_draft, draft_files
    from rabbet._models.resolve import resolve

    if is_url(model_flags.model):
        raise InvalidRequest("bench measures a model on this machine: give a server's URL with --against")
    check_count("--size", size, 1, MAX_SIZE)
    for name in only or ():
        check_choice("--only", name, get_args(Name))
    names = [name for name in get_args(Name) if not only or name in only]
    rivals = [read_server(text) for text in against or ()]
    check_draft(model_flags.draft)
    resolve(model_flags.model)  # here, where a download can show its progress
    draft_files(model_flags.draft)
    for name in {"SIGTERM", "SIGHUP"} & signal.Signals.__members__.keys():  # these too must end the child
        if signal.getsignal(signal.Signals[name]) is not signal.SIG_IGN:
            signal.signal(signal.Signals[name], signal.default_int_handler)
    with Progress(
        *("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
        console=Console(stderr=True),
        refresh_per_second=1,  # drawing takes time from the servers
        transient=True,
        disable=not sys.stderr.isatty(),
    ) as progress:
        bar = progress.add_task("loading", total=sum(len(workload(name, size)) for name in names) * (1 + len(rivals)))
        rows, peak_memory = measure(
            model_flags.command_line(),
            rivals,
            names,
            size,
            lambda name, requests: progress.update(bar, description=name, advance=requests),
        )
    if as_json:
        print(json.dumps(report.as_json(rows, peak_memory)))
    else:
        console = Console(color_system=None, width=None if sys.stdout.isatty() else 200)
        with console.capture() as table:
            console.print(report.as_table(rows, peak_memory))
        terminal.write("".join(f"{line.rstrip()}\n" for line in table.get().splitlines()))
    if refusals := {name: refusal for name, row in rows.items() if (refusal := row[OURS].refusal)}:
        advice = ": give a longer --context" * any("context length" in each for each in refusals.values())
        raise BackendError(f"the model refused {', '.join(refusals)}{advice}")
