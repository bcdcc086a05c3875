"""The commands that manage stored models."""

from typing import Annotated

import typer


def pull(
    model: Annotated[str, typer.Argument(help="A hub repository (owner/name) or a folder, with :QUANT if you like.")],
) -> None:
    """Download or import a model, and print the path of its GGUF."""
    from rabbet._models.resolve import resolve

    typer.echo(resolve(model, verify=True).weights[0])


def list_models() -> None:
    """List the stored models and their sizes."""
    from rich.filesize import decimal

    from rabbet._models.resolve import stored_sizes

    sizes = stored_sizes()
    width = max(map(len, sizes), default=0)
    for name, size in sizes.items():
        typer.echo(f"{name:<{width}}  {decimal(size):>8}")


def remove(model: Annotated[str, typer.Argument(help="The name that was pulled, or one that `list` shows.")]) -> None:
    """Delete a stored model. Your own files are never touched."""
    from rabbet._models import resolve

    typer.echo(f"Removed {resolve.remove(model)}", err=True)
