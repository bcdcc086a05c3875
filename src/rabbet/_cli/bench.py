"""`rabbet bench`"""

import json
import signal
import sys
from typing import Annotated, get_args

import typer

from rabbet._cli import terminal
from rabbet._cli.loading import Loading, loads_a_local_model
from rabbet._core.errors import InvalidRequest
from rabbet._models.names import is_url


@loads_a_local_model
def bench(
    loading: Loading,
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL[,model=NAME][,key=VARIABLE]", help="An OpenAI-compatible server to race. Repeatable."
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="WORKLOAD", help="records, calls, clients, prose, rewrite or chats. Repeatable."),
    ] = None,
    size: Annotated[int, typer.Option(min=1, max=4, help="More requests and longer chats.")] = 2,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Measure a model's speed on this machine."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    from rabbet._bench.client import read_server
    from rabbet._bench.run import count_requests, measure
    from rabbet._bench.workloads import Name
    from rabbet._models.resolve import resolve
    from rabbet._runtimes.llama_cpp import importing

    if is_url(loading.model):
        raise InvalidRequest("bench measures a model on this machine: give a server's URL with --against")
    if unknown := set(only or ()) - set(get_args(Name)):
        raise InvalidRequest(f"--only takes {', '.join(get_args(Name))}, not {min(unknown)!r:.40}")
    names = [name for name in get_args(Name) if not only or name in only]
    rivals = [read_server(text) for text in against or ()]
    resolve(loading.model, importing)  # here, where a download can show its progress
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
        bar = progress.add_task("loading", total=count_requests(names, size, len(rivals)))
        report = measure(
            _as_arguments(loading),
            rivals,
            names,
            size,
            lambda name, requests: progress.update(bar, description=name, advance=requests),
        )
    if as_json:
        print(json.dumps(report.json()))
        return
    console = Console(color_system=None, width=None if sys.stdout.isatty() else 200)
    with console.capture() as table:
        console.print(report.table())
    terminal.write("".join(f"{line.rstrip()}\n" for line in table.get().splitlines()), sys.stdout)


def _as_arguments(loading: Loading) -> list[str]:
    given = {name: value for name, value in vars(loading).items() if value is not None}
    return [given.pop("model"), *(f"--{name.replace('_', '-')}={value}" for name, value in given.items())]
