"""Runs the routes on a port, until a signal says to finish."""

import asyncio
import ctypes
import gc
import ipaddress
import logging
import math
import os
import platform
import socket
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType

import uvicorn

from rabbet._chat.model import Model
from rabbet._core.errors import BackendError, InvalidRequest
from rabbet._pool.pool import ModelPool
from rabbet._server.app import create_app
from rabbet._server.connection import ACCEPT_BATCH, Connection, connection_limit
from rabbet._server.models import pool_of
from rabbet._server.settings import Settings

_GRACE = 1.0  # seconds for bytes that are on their way: the rest of a request, or a last error
_BACKLOG = 2048  # connections that may wait to be accepted
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # options of glibc's mallopt


def serve(models: Model | ModelPool, settings: Settings, listener: socket.socket, announce: Callable[[], None]) -> None:
    """Takes over the process: its signals and its log."""
    log = logging.StreamHandler()
    log.setFormatter(_RedactingFormatter())
    logging.basicConfig(handlers=[log], level=logging.ERROR, force=True)
    pool = pool_of(models, settings)
    server = new_server(pool, settings)
    with server.capture_signals(), pool:  # signals are caught first, since one may follow the announcement at once
        # Collections skip what start-up has made. That must not include a model that a pool may unload.
        gc.freeze()
        if len(pool.names) == 1:
            _warm_up(pool)
        if isinstance(models, Model):
            gc.freeze()
        announce()
        server.run([listener])
    if server.cut_short:
        raise BackendError(f"the {settings.drain:g} s of --drain ran out; requests cut short: {server.cut_short}")


def _warm_up(pool: ModelPool) -> None:
    with pool.use(pool.names[0]) as model:
        model.backend.warm_up()


@contextmanager
def serving_on_thread(models: Model | ModelPool, settings: Settings, listener: socket.socket) -> Iterator[None]:
    """Leaves the process's signals and log alone. The models stay open, unless a reply outlasts the drain."""
    server = new_server(pool_of(models, settings), settings)
    thread = threading.Thread(target=server.run, args=([listener],), name="rabbet-server", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def listen(host: str, port: int) -> socket.socket:
    """Apart from `serve`, so that a port in use is reported before a model has taken its time to load."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        raise InvalidRequest(f"cannot listen on {host} port {port}: {error}") from error
    # Connections inherit this. Without it, each response on a kept-alive one waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def keep_heap_small() -> None:
    """Left alone, glibc gives threads heaps of their own, and lets ever larger blocks into them that it then keeps."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_THRESHOLD, 1 << 20), (_M_TRIM_THRESHOLD, 8 << 20)):
            ctypes.CDLL(None).mallopt(option, value)


def new_server(pool: ModelPool, settings: Settings) -> "DrainingServer":
    config = uvicorn.Config(
        create_app(pool, settings),
        http=partial(Connection, settings, connection_limit(settings.queue)),  # type: ignore[arg-type]
        backlog=ACCEPT_BATCH,
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=math.ceil(settings.idle_timeout),
    )
    return DrainingServer(config, pool, settings.drain)


class DrainingServer(uvicorn.Server):
    """When told to exit, it gives the replies under way `drain` seconds, and then closes the models under them."""

    def __init__(self, config: uvicorn.Config, pool: ModelPool, drain: float) -> None:
        super().__init__(config)
        self._pool = pool
        self._drain = drain
        self.cut_short = 0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            os._exit(128 + sig)  # an orderly exit would wait for llama.cpp's batch
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():  # asyncio has one number for this and for how many it accepts at once
            listener.listen(_BACKLOG)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        timers = [asyncio.create_task(self._drop_unfinished_requests()), asyncio.create_task(self._end_late_replies())]
        try:
            await super().shutdown(sockets)
        finally:
            for timer in timers:
                timer.cancel()

    async def _drop_unfinished_requests(self) -> None:
        await asyncio.sleep(_GRACE)
        for connection in self._connections():
            if connection.is_uploading:
                connection.transport.abort()

    async def _end_late_replies(self) -> None:
        await asyncio.sleep(self._drain)
        self.cut_short = sum(connection.is_answering for connection in self._connections())
        if self.cut_short:
            await asyncio.to_thread(self._pool.close)
        await asyncio.sleep(_GRACE)
        for connection in self._connections():  # clients that have stopped reading
            connection.transport.abort()
        self.force_exit = True

    def _connections(self) -> list[Connection]:
        return [connection for connection in self.server_state.connections if isinstance(connection, Connection)]


class _RedactingFormatter(logging.Formatter):
    """Says where an error arose, but not what it or another library has to say, which might quote a prompt."""

    def format(self, record: logging.LogRecord) -> str:
        error = record.exc_info[1] if record.exc_info else None
        if error is not None:
            return "rabbet: unexpected " + "caused by ".join(_tracebacks(error, set())).rstrip()
        if record.name == "rabbet.server":
            return f"rabbet: {record.getMessage().rstrip()}"
        return f"rabbet: {record.name} reported a problem at {record.pathname}:{record.lineno}"


def _tracebacks(error: BaseException, seen: set[int]) -> list[str]:
    """The type and frames of an error, and of those behind it."""
    seen.add(id(error))
    tracebacks = [f"{type(error).__qualname__}\n{''.join(traceback.format_tb(error.__traceback__))}"]
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for other in (*members, error.__cause__ or error.__context__):
        if other is not None and id(other) not in seen:
            tracebacks += _tracebacks(other, seen)
    return tracebacks
