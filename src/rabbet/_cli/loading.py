"""The argument and flags of every command that loads a model."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

import rabbet
from rabbet._options import CacheType


def _size(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", text, re.IGNORECASE)):
        raise typer.BadParameter("write a size such as 512M or 2G")
    return int(float(found[1]) * (1 << 10 * " KMGT".index((found[2] or " ").upper())))


@dataclass(frozen=True)
class Loading:
    model: Annotated[str, typer.Argument(help="A GGUF file, a hub repository[:QUANT] or a safetensors folder.")]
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

    def load(self) -> "rabbet.Model":
        options = {name: value for name, value in vars(self).items() if name != "model"}
        return rabbet.load(self.model, **options)


def loads_a_model(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of `Loading` in place of the command's first parameter."""
    model, *flags = inspect.signature(Loading).parameters.values()
    _, *own = inspect.signature(command).parameters.values()

    @wraps(command, assigned=("__name__", "__doc__"))
    def with_flags(**arguments: Any) -> None:
        command(Loading(**{field.name: arguments.pop(field.name) for field in (model, *flags)}), **arguments)

    with_flags.__signature__ = inspect.Signature([model, *own, *flags])  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in (model, *own, *flags)}
    return with_flags
