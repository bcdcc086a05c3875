"""`rabbet serve`"""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from rabbet._cli import served, terminal
from rabbet._cli.flags import LoadFlags, expand_flags, parse_size
from rabbet._core.errors import InvalidRequest
from rabbet._server.settings import Settings

_API_KEY = "RABBET_API_KEY"
_METRICS_KEY = "RABBET_METRICS_KEY"


@expand_flags()
def serve(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...", help="Models, each perhaps as NAME=MODEL. Default: all that `list` shows."
        ),
    ] = None,
    memory: Annotated[
        int | None,
        typer.Option(
            parser=parse_size, metavar="SIZE", help="For the server and all its models. Default: what is free."
        ),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help=f"A key that clients may send. Repeatable. Default: ${_API_KEY}."),
    ] = None,
    api_key_file: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A file of such keys, one to a line. Repeatable.")
    ] = None,
    metrics_key: Annotated[
        str | None, typer.Option(metavar="KEY", help=f"Reads all keys' /metrics. Default: ${_METRICS_KEY}.")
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
    script: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Serve the replies in this JSON list, to test a client.")
    ] = None,
    *,
    load_flags: LoadFlags,
) -> None:
    """Serve models over HTTP."""
    from rabbet._server import access_control
    from rabbet._server import serve as server

    if script and (models or memory is not None or name is not None):
        raise InvalidRequest("--script takes the place of a model, so it goes with no MODEL, --memory or --name")
    named = served.name_models(models or [], name)
    if not 0 <= drain < math.inf:
        raise InvalidRequest(f"--drain must be 0 or more seconds, not {drain:g}")
    settings = Settings(
        name=next(iter(named), Settings.name),
        api_keys=_api_keys(api_key or [], api_key_file or []),
        metrics_key=_metrics_key(metrics_key),
        origins=tuple(map(access_control.read_origin, allow_origin or ())),
        hosts=tuple(map(access_control.read_host, allow_host or ())),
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
        opened = served.scripted_models(script, load_flags) if script else served.open_models(named, memory, load_flags)
        server.serve(opened, settings, listener, lambda: _announce(url, settings))


def _announce(url: str, settings: Settings) -> None:
    terminal.note(f"Serving {url}")
    if not (settings.loopback or settings.api_keys):
        remedy = f"Set {_API_KEY} or --api-key."
        terminal.note(f"Warning: anyone who can reach this port can use the server. {remedy}")


def _api_keys(flags: Sequence[str], files: Sequence[Path]) -> tuple[str, ...]:
    """Variables are read here because Typer takes an empty one for none, which would leave the server open."""
    keys = [_valid_key(key, "--api-key") for key in flags] + [key for file in files for key in _read_keys(file)]
    if not keys and (text := os.environ.get(_API_KEY)) is not None:
        # By lines alone: a comma may be part of a key, and the words of a passphrase must not each become one.
        keys = [_valid_key(key, _API_KEY) for key in re.split(r"[\r\n]+", text.strip())]
    return tuple(dict.fromkeys(keys))


def _metrics_key(flag: str | None) -> str | None:
    source, key = ("--metrics-key", flag) if flag is not None else (_METRICS_KEY, os.environ.get(_METRICS_KEY))
    return None if key is None else _valid_key(key, source)


def _read_keys(file: Path) -> list[str]:
    try:
        text = file.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise InvalidRequest(f"cannot read the key file {file}: {error.strerror}") from None
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    keys = [_valid_key(line, f"line {number} of {file}") for number, line in lines if line and not line.startswith("#")]
    if not keys:
        raise InvalidRequest(f"{file} holds no key: write one on each line")
    return keys


def _valid_key(key: str, source: str) -> str:
    if not key:
        raise InvalidRequest(f"{source} is empty: give a key, or leave it out to serve without one")
    if not re.fullmatch(r"[!-~]+", key):
        raise InvalidRequest(f"{source} holds a space, a line ending or a character beyond ASCII, such as a BOM")
    return key
