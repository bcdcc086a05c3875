"""`McpServer`: a server's tools as tools of a chat."""

import asyncio
import logging
import os
import re
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from rabbet._chat.functions import CallContext, ToolFailure
from rabbet._chat.mcp.address import Command, Source, Url, address_of
from rabbet._chat.mcp.content import parts_of
from rabbet._core.arguments import check_number
from rabbet._core.errors import BackendError, InvalidRequest, RabbetError
from rabbet._core.messages import Image, Tool, ToolCall
from rabbet._openai.tools import checked_name, checked_parameters
from rabbet._schemas.arguments import arguments_of
from rabbet._schemas.graph.references import LATEST_URI

if TYPE_CHECKING:
    from mcp import types

    from rabbet._chat.mcp.connection import Connection

TIMEOUT = 60
_log = logging.getLogger("rabbet.mcp")


def mcp(
    source: Source,
    /,
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    headers: Mapping[str, str] | None = None,
    only: Collection[str] | None = None,
    prefix: str = "",
    timeout: float = TIMEOUT,
) -> "McpServer":
    """Starts an MCP server, or connects to one, for a chat's `tools`. Returns at once.

    Args:
        source: A URL, or a command, as a list of words or as a string. No shell reads it.
        env: Variables for the command. Of yours it gets only a few, such as `PATH` and `HOME`.
        cwd: The folder in which the command runs.
        headers: Sent to the URL with each request, such as `Authorization`.
        only: The server's names of the tools to offer. By default, all.
        prefix: Goes before the name of each tool, to tell it from another server's.
        timeout: The seconds that starting may take, and each call.
    """
    return McpServer(address_of(source, env, cwd, headers), only, prefix, timeout)


class McpServer:
    """An MCP server, as `rabbet.mcp` returns it. Any number of chats, threads and event loops can share it.

    `with` and `async with` wait until it is ready, and close it afterwards. It is also closed when it is dropped.
    """

    def __init__(
        self,
        address: Command | Url,
        only: Collection[str] | None,
        prefix: str,
        timeout: float,
        excluded: Collection[str] = (),
    ) -> None:
        check_number("timeout", timeout, 0.001, 86400)
        if (
            isinstance(only, str)
            or not isinstance(only, Collection | None)
            or not all(isinstance(n, str) for n in only or ())
        ):
            raise InvalidRequest("only must be a list of the names of tools", "only")
        if prefix != "":
            checked_name(prefix, "prefix")
        from rabbet._chat.mcp.connection import Connection

        self.name = address.name
        self._only, self._prefix = None if only is None else frozenset(only), prefix
        self._excluded = frozenset(excluded)
        self._connection = Connection(address, timeout)
        self._known: tuple[Sequence[types.Tool] | None, tuple[McpTool, ...]] = None, ()
        weakref.finalize(self, self._connection.stop)

    @property
    def tool_names(self) -> list[str]:
        """As the model sees them. Waits until the server is ready, and raises `BackendError` if it cannot start."""
        return [each.tool.name for each in self.functions()]

    def functions(self) -> tuple["McpTool", ...]:
        """The same tuple, until the server changes its tools."""
        first = self._connection.started.result()
        if missing := (self._only or frozenset[str]()) - {tool.name for tool in first}:
            names = ", ".join(tool.name for tool in first)
            cause = f"the MCP server {self.name} has no tool {min(missing)!r:.140}: it has {names!r:.500}"
            raise InvalidRequest(cause, "only")
        if (listed := self._connection.tools) is not self._known[0]:
            allowed = (tool for tool in listed if tool.name not in self._excluded)
            wanted = (tool for tool in allowed if self._only is None or tool.name in self._only)
            self._known = listed, tuple(filter(None, map(self._function, wanted)))
        return self._known[1]

    def close(self) -> None:
        """Ends the server's processes, or the connection. A later call is an error for the model."""
        self._connection.stop()
        self._connection.join()

    def __enter__(self) -> Self:
        try:
            self.functions()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            return await asyncio.to_thread(self.__enter__)
        except BaseException:
            self._connection.stop()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._connection.stop()
        await asyncio.to_thread(self._connection.join)

    def __repr__(self) -> str:
        return f"<MCP server {self.name}>"

    def _function(self, listed: "types.Tool") -> "McpTool | None":
        """The user cannot mend a server's mistake, so it costs only that tool."""
        try:
            name = checked_name(self._prefix + plain_name(listed.name), "its name")
            schema = checked_parameters(listed.input_schema, name, "tools")
            shown = {key: value for key, value in schema.items() if key != "$schema"}
            # MCP's default draft. Under a declared draft, keywords of the server's own are no mistakes.
            tool = Tool(name, shown, (listed.description or "").strip(), as_validated={"$schema": LATEST_URI} | schema)
            arguments_of(tool)
        except RabbetError as error:
            _log.warning("The tool %.140r of the MCP server %s is left out: %r", listed.name, self.name, str(error))
            return None
        return McpTool(tool, listed.name, self._connection)


@dataclass(frozen=True)
class McpTool:
    """Like a `Function`, but it runs on a server."""

    tool: Tool
    server_name: str  # the server's name for it
    connection: "Connection"

    def bind(self, call: ToolCall, context: CallContext) -> Callable[[], Any]:
        return partial(self._run, call.arguments, context.images)

    async def _run(self, arguments: dict[str, Any], images: bool) -> object:
        try:
            result = await asyncio.wrap_future(self.connection.call(self.server_name, arguments))
        except BackendError as error:
            raise ToolFailure(str(error)) from None
        parts = parts_of(result, images=images and not result.is_error)
        text = "\n".join(part for part in parts if isinstance(part, str))
        if result.is_error:
            raise ToolFailure(text or "the call failed")
        return parts if any(isinstance(part, Image) for part in parts) else text


def plain_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_./:@-]", "_", name)
