"""The commands that manage stored models."""

from typing import Annotated

import typer

from rabbet._cli import terminal


def pull(
    model: Annotated[str, typer.Argument(help="A hub repository (owner/name) or a folder, with :QUANT if you like.")],
) -> None:
    """Download or import a model, and print the path of its GGUF."""
    from rabbet._models.resolve import resolve

    typer.echo(resolve(model, verify=True).weights[0])


def list_models() -> None:
    """List the models on this machine: rabbet's, and those of Ollama, LM Studio and Hugging Face's cache."""
    from rich.filesize import decimal

    from rabbet._models import catalog, other_stores
    from rabbet._models.files import reporting_os_errors

    with reporting_os_errors("read the model store"):
        models = catalog.local_models()
        rows = [(model.name, model.files.size, model.program or "") for model in models]
        imported = {model.name.partition(":")[0] for model in models}
        for repo, snapshot in other_stores.checkpoints().items():
            if repo not in imported:
                size = sum(path.stat().st_size for path in snapshot.glob("*.safetensors") if path.exists())
                rows.append((repo, size, f"{other_stores.HUGGING_FACE}, not yet imported"))
    width = max((len(name) for name, _, _ in rows), default=0)
    for name, size, program in rows:
        terminal.write(f"{name:<{width}}  {decimal(size):>8}  {program}".rstrip() + "\n")


def remove(model: Annotated[str, typer.Argument(help="The name that was pulled, or one that `list` shows.")]) -> None:
    """Delete a stored model. Your own files and other programs' are never touched."""
    from rabbet._models import resolve

    typer.echo(f"Removed {resolve.remove(model)}", err=True)
