"""A thread for one server, so that it outlives any caller's event loop, and a new session after one has ended."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from rabbet._chat.mcp.address import Command, Url
from rabbet._core.errors import BackendError, Unsupported

try:
    from mcp import types

    from rabbet._chat.mcp.session import Session
except ImportError as error:
    remedy = "`pip install -U mcp`, or rabbet's extra `mcp`"
    raise Unsupported(f"MCP needs the package mcp, 2.4.1 or newer ({error}): {remedy}") from error

T = TypeVar("T")


class Connection:
    def __init__(self, address: Command | Url, timeout: float) -> None:
        self.tools: Sequence[types.Tool] = ()  # the latest list
        self._address, self._timeout = address, timeout
        self._session: Session | None = None
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._stopped = False
        self._lock = threading.RLock()  # the garbage collector may stop it on a thread that holds this
        self._process = os.getpid()
        self.started = self._submit(self._start)
        self._thread = threading.Thread(target=self._run, name="rabbet-mcp", daemon=True)
        self._thread.start()

    def call(self, name: str, arguments: dict[str, Any]) -> Future[types.CallToolResult]:
        """It fails only with a `BackendError`, which is for the model to read. No call is ever sent twice."""

        async def call() -> types.CallToolResult:
            return await self._current().call(name, arguments)

        return self._submit(call)

    def stop(self) -> None:
        with self._lock:
            if not self._stopped and os.getpid() == self._process:
                self._stopped = True
                self._loop.call_soon_threadsafe(self._stopping.set)

    def join(self) -> None:
        self._thread.join()

    def _submit(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        if os.getpid() != self._process:
            raise BackendError("an MCP server does not survive a fork: start it in the process that uses it")
        with self._lock:
            if self._stopped:
                raise BackendError(f"the MCP server {self._address.name} is closed")
            return asyncio.run_coroutine_threadsafe(work(), self._loop)

    async def _start(self) -> Sequence[types.Tool]:
        await self._current().ready(with_log=True)
        return self.tools

    def _current(self) -> Session:
        if self._session is None or (self._session.ended and not self._stopping.is_set()):
            self._session = Session(self._address, self._timeout, self._take_tools, after=self._session)
        return self._session

    def _take_tools(self, tools: Sequence[types.Tool]) -> None:
        self.tools = tools

    def _run(self) -> None:
        async def serve() -> None:
            self._current()
            await self._stopping.wait()
            await self._current().close()
            if calls := asyncio.all_tasks() - {asyncio.current_task()}:  # they end in an error, and are not cancelled
                await asyncio.wait(calls, timeout=1)

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())
