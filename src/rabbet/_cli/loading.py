"""The argument and flags of every command that loads a model."""

import inspect
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

import rabbet
from rabbet._core.arguments import CacheType

_LOCAL_MODEL = "A GGUF file, a hub repository[:QUANT] or a safetensors folder"
_URL_FLAGS = ("name", "api_key", "timeout", "capability")

Command = Callable[..., None]


def _size(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", text, re.IGNORECASE)):
        raise typer.BadParameter("write a size such as 512M or 2G")
    return int(float(found[1]) * (1 << 10 * " KMGT".index((found[2] or " ").upper())))


def _capability(text: str) -> tuple[str, object]:
    name, _, value = text.partition("=")
    with suppress(ValueError):
        return name, json.loads({"yes": "true", "no": "false"}.get(value, value))
    return name, value


@dataclass(frozen=True, repr=False)  # the URL and the key may be secrets
class Loading:
    model: Annotated[str, typer.Argument(help=f"{_LOCAL_MODEL}; or a server's URL.")]
    context: Annotated[int | None, typer.Option(help="Tokens in one conversation. Default: what fits.")] = None
    chat_template: Annotated[Path | None, typer.Option(help="A template to use instead of the model's own.")] = None
    dialect: Annotated[Path | None, typer.Option(help="How the model spells reasoning and calls, as JSON.")] = None
    projector: Annotated[Path | None, typer.Option(help="The GGUF that lets the model see images.")] = None
    threads: Annotated[int | None, typer.Option(help="Default: the cores that this process may use.")] = None
    gpu_layers: Annotated[int | None, typer.Option(help="Layers on the GPU, -1 for all. Default: what fits.")] = None
    cache_type: Annotated[CacheType | None, typer.Option(help="The precision of the attention cache.")] = None
    cache_memory: Annotated[
        int | None, typer.Option(parser=_size, metavar="SIZE", help="Cache for all conversations, such as 2G.")
    ] = None
    name: Annotated[str | None, typer.Option(help="With a URL: the model, if the server has several.")] = None
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="With a URL: its key. Default: $RABBET_REMOTE_API_KEY.")
    ] = None
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="With a URL: how long it may be silent. Default: 600.")
    ] = None
    capability: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="With a URL: overrides what it can do, as in grammar=no. Repeatable."),
    ] = None

    def load(self) -> "rabbet.Model":
        options = {name: value for name, value in vars(self).items() if name not in ("model", "capability")}
        capabilities = dict(map(_capability, self.capability)) if self.capability else None
        return rabbet.load(self.model, capabilities=capabilities, **options)


def loads_a_model(command: Command) -> Command:
    return _with_flags(command, *inspect.signature(Loading).parameters.values())


def loads_a_local_model(command: Command) -> Command:
    """For a command that takes no URL, and so is free to use the names of a URL's flags."""
    model, *flags = inspect.signature(Loading).parameters.values()
    model = model.replace(annotation=Annotated[str, typer.Argument(help=f"{_LOCAL_MODEL}.")])
    return _with_flags(command, model, *(flag for flag in flags if flag.name not in _URL_FLAGS))


def _with_flags(command: Command, model: inspect.Parameter, *flags: inspect.Parameter) -> Command:
    """Shows Typer these fields of `Loading` in place of the command's first parameter."""
    _, *own = inspect.signature(command).parameters.values()

    @wraps(command, assigned=("__name__", "__doc__"))
    def with_flags(**arguments: Any) -> None:
        command(Loading(**{field.name: arguments.pop(field.name) for field in (model, *flags)}), **arguments)

    with_flags.__signature__ = inspect.Signature([model, *own, *flags])  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in (model, *own, *flags)}
    return with_flags
