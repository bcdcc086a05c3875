"""One run of a server, or one connection to it, through the package `mcp`."""

import asyncio
import logging
import math
import os
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import anyio
import httpx2
from mcp import Client, ConnectionClosedError, StdioServerParameters, stdio_client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from rabbet._chat.mcp.address import Command, Url
from rabbet._core.errors import BackendError

_CLOSING = 3  # seconds for a server to take its leave
_SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))
_log = logging.getLogger("rabbet.mcp")


class Session:
    """The package's contexts must be left by the task that entered them, so one task holds them throughout."""

    def __init__(
        self,
        address: Command | Url,
        timeout: float,
        take_tools: Callable[[Sequence[types.Tool]], None],
        after: "Session | None",
    ) -> None:
        self._address, self._timeout, self._take_tools = address, timeout, take_tools
        self._client: Client | None = None
        self._cause = f"it did not answer within {timeout:g} seconds"  # of a failed start
        self._refusal = ""  # the last POST's status, which the package does not report
        self._last_lines: deque[str] = deque(maxlen=3)  # of its standard error
        self._settled, self._changed, self._ending = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + timeout)
        self._task = asyncio.create_task(self._run(after))

    @property
    def ended(self) -> bool:
        return self._ending.is_set()

    async def ready(self, *, with_log: bool = False) -> Client:
        """A server's log may hold secrets, so it is for the user and not for the model."""
        await self._settled.wait()
        if self._client is None:
            log = f" ({' | '.join(self._last_lines)!r:.600})" if with_log and self._last_lines else ""
            raise BackendError(f"the MCP server {self._address.name} could not start: {self._cause}{log}")
        return self._client

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        client, server = await self.ready(), f"the MCP server {self._address.name}"
        try:
            with anyio.fail_after(self._timeout):
                return await client.call_tool(name, arguments)
        except TimeoutError:
            cause = f"did not answer within {self._timeout:g} seconds, and may yet carry out the call"
        except Exception as error:
            cause = f"failed: {self._describe(error)}"
            if isinstance(error, ConnectionClosedError) or self._refusal.startswith("404"):  # an expired session
                self._end()
                cause = "has stopped, so the call may or may not have taken effect"
        raise BackendError(f"{server} {cause}")

    async def close(self) -> None:
        self._cause = "it was closed"
        self._end()
        await asyncio.wait([self._task])

    def _end(self) -> None:
        self._ending.set()
        self._scope.deadline = min(self._scope.deadline, anyio.current_time() + (_CLOSING if self._client else 0))

    async def _run(self, earlier: "Session | None") -> None:
        if earlier:
            await earlier.close()
            del earlier
        try:
            with self._scope:
                async with self._connected() as client, anyio.create_task_group() as watchers:
                    watchers.start_soon(self._subscribe, client)
                    await self._list_tools(client)
                    self._client, self._scope.deadline = client, math.inf
                    self._settled.set()
                    watchers.start_soon(self._follow_changes, client)
                    await self._ending.wait()
                    watchers.cancel_scope.cancel()
        except Exception as error:
            self._cause = self._describe(error)
        finally:
            self._ending.set()
            self._settled.set()

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Client]:
        if isinstance(address := self._address, Url):
            timeout, hooks = httpx2.Timeout(self._timeout, read=None), {"response": [self._note_status]}
            http = httpx2.AsyncClient(headers=address.headers, timeout=timeout, event_hooks=hooks)
            if address.sse:
                transport = sse_client(address.url, httpx_client_factory=lambda *_, **__: http)
                async with self._client_on(transport) as client:
                    yield client
            else:
                async with http, self._client_on(streamable_http_client(address.url, http_client=http)) as client:
                    yield client
        else:
            with self._error_log() as log:
                async with self._client_on(stdio_client(_parameters(address), log)) as client:
                    yield client

    def _client_on(self, transport: Any) -> Client:
        return Client(transport, message_handler=self._on_message, cache=None, validate_tool_results=False)

    async def _list_tools(self, client: Client) -> None:
        tools: list[types.Tool] = []
        cursor = None
        while client.server_capabilities.tools is not None:
            page = await client.list_tools(cursor=cursor)
            tools += page.tools
            if not (cursor := page.next_cursor):
                break
        self._take_tools(tools)

    async def _subscribe(self, client: Client) -> None:
        """Since the protocol of July 2026, a server tells of changes only if it is asked to. Earlier ones refuse."""
        with suppress(Exception):
            async with client.listen(tools_list_changed=True) as changes:
                async for _ in changes:
                    self._changed.set()

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._changed.set()

    async def _follow_changes(self, client: Client) -> None:
        while await self._changed.wait():
            self._changed.clear()
            with suppress(Exception), anyio.fail_after(self._timeout):  # the old list stays, and a call will tell
                await self._list_tools(client)

    async def _note_status(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self._refusal = "" if response.is_success else f"{response.status_code} {response.reason_phrase}"

    @contextmanager
    def _error_log(self) -> Iterator[TextIO]:
        """Keeps the server's standard error off the user's terminal."""

        def read(descriptor: int) -> None:
            with os.fdopen(descriptor, encoding="utf-8", errors="replace") as pipe:
                while line := pipe.readline(1000):
                    if line := line.strip():
                        self._last_lines.append(line[:180])
                        _log.info("%s: %r", self._address.name, line)

        ours, theirs = os.pipe()
        reader = threading.Thread(target=read, args=(ours,), name="rabbet-mcp-log", daemon=True)
        reader.start()
        try:
            with os.fdopen(theirs, "w") as log:
                yield log
        finally:
            reader.join(1)  # for its last words

    def _describe(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, ConnectionClosedError):
            return "it has stopped"
        if isinstance(error, httpx2.HTTPStatusError):  # its message quotes the URL
            return f"HTTP {error.response.status_code} {error.response.reason_phrase}"
        cause = " ".join(str(error).split())[:1000] or type(error).__name__
        return f"{cause} (HTTP {self._refusal})" if self._refusal else cause


def _parameters(command: Command) -> StdioServerParameters:
    """On Windows the package has a job object, which does the supervisor's work."""
    supervisor = [sys.executable, "-I", "-S", _SUPERVISOR, str(os.getpid())] if os.name == "posix" else []
    program, *arguments = *supervisor, *command.words
    return StdioServerParameters(
        command=program, args=arguments, env=command.env, cwd=command.cwd, encoding_error_handler="replace"
    )
