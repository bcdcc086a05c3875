"""`rabbet serve`"""

from typing import Annotated

import typer

from rabbet._cli import terminal
from rabbet._cli.loading import Loading, loads_a_model


@loads_a_model
def serve(
    loading: Loading,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 picks a free one.")] = 8000,
) -> None:
    """Serve a model through OpenAI's API."""
    from rabbet._server import serve as server

    with server.listen(host, port) as listener:
        model = loading.load()
        terminal.note(f"Serving http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1")
        server.serve(model, loading.model, listener)
