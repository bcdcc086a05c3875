"""`rabbet serve`"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from rabbet._cli import keys, terminal
from rabbet._cli.loading import Loading, loads_a_local_model
from rabbet._core.errors import InvalidRequest
from rabbet._models.names import HubName, is_url, parse_name, split_tag
from rabbet._server.settings import Settings


@loads_a_local_model
def serve(
    loading: Loading,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help=f"A key that clients may send. Repeatable. Default: ${keys.API_VARIABLE}."),
    ] = None,
    api_key_file: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A file of such keys, one to a line. Repeatable.")
    ] = None,
    metrics_key: Annotated[
        str | None, typer.Option(metavar="KEY", help=f"Reads all keys' /metrics. Default: ${keys.METRICS_VARIABLE}.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="A site whose pages may call the server, or *. Repeatable.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Another name that the server answers to. Repeatable.")
    ] = None,
    queue: Annotated[int, typer.Option(min=1, help="Requests running or waiting; more get a 429.")] = Settings.queue,
    store: Annotated[
        int, typer.Option(metavar="MIB", min=0, help="Memory for each key's stored responses; 0 stores none.")
    ] = Settings.store >> 20,
    drain: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long replies may go on after SIGTERM or Ctrl-C.")
    ] = Settings.drain,
    name: Annotated[str | None, typer.Option(help="The model's name, as clients see it.")] = None,
) -> None:
    """Serve a model through OpenAI's API."""
    from rabbet._server import access_control as gate
    from rabbet._server import serve as server

    if is_url(loading.model):
        raise InvalidRequest("serve runs a model on this machine and takes no URL: point clients at that server itself")
    if not 0 <= drain < math.inf:
        raise InvalidRequest(f"--drain must be 0 or more seconds, not {drain:g}")
    settings = Settings(
        name=_shown_name(name, loading.model),
        api_keys=keys.api_keys(api_key or [], api_key_file or []),
        metrics_key=keys.metrics_key(metrics_key),
        origins=tuple(map(gate.read_origin, allow_origin or ())),
        hosts=tuple(map(gate.read_host, allow_host or ())),
        queue=queue,
        store=store << 20,
        drain=drain,
    )
    server.keep_heap_small()
    with server.listen(host, port) as listener:
        settings = replace(settings, loopback=server.is_loopback(listener))
        if host and ":" not in host and (settings.loopback or settings.hosts):  # the announced URL must work
            settings = replace(settings, hosts=(*settings.hosts, host))
        url = f"http://{f'[{host}]' if ':' in host else host or '0.0.0.0'}:{listener.getsockname()[1]}/v1"
        server.serve(loading.load(), settings, listener, lambda: _announce(url, settings))


def _announce(url: str, settings: Settings) -> None:
    terminal.note(f"Serving {url}")
    if not (settings.loopback or settings.api_keys):
        remedy = f"Set {keys.API_VARIABLE} or --api-key."
        terminal.note(f"Warning: anyone who can reach this port can use the model. {remedy}")


def _shown_name(flag: str | None, model: str) -> str:
    """Never a local path, which tells clients about this machine."""
    if flag is not None:
        if not (flag.strip() and flag.isprintable()):
            raise InvalidRequest("--name must be one line of text")
        return flag
    source = parse_name(model)
    if isinstance(source, HubName):
        return str(source)
    folder, tag = split_tag(source)
    if folder.is_dir():
        return ":".join(filter(None, [folder.resolve().name, tag]))
    return source.stem if source.suffix[1:].isalpha() else source.name  # `qwen2.5-7b` has no extension
