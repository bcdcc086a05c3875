"""Runs the routes on a port."""

import socket

import uvicorn

from rabbet._chat.model import Model
from rabbet._errors import InvalidRequest
from rabbet._server.app import create_app


def listen(host: str, port: int) -> socket.socket:
    """Apart from `serve`, so that a port in use is reported before a model has taken its time to load."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InvalidRequest(f"cannot listen on {host} port {port}: {error}") from error
    # Connections inherit this. Without it, each response on a kept-alive one waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(model: Model, name: str, listener: socket.socket) -> None:
    config = uvicorn.Config(create_app(model, name), log_level="critical", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([listener])
