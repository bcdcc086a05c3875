"""Language-model conversations on your own machine.

What the manual's API reference shows of `__all__` and of `rabbet.testing` is public. All else may change.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from rabbet._core.errors import (
    BackendError,
    ContextOverflow,
    InvalidOutput,
    InvalidRequest,
    ModelError,
    RabbetError,
    SchemaError,
    TemplateError,
    Unsupported,
)
from rabbet._core.events import (
    ChannelDelta,
    Dropped,
    Event,
    Finish,
    Logprob,
    Retry,
    TextDelta,
    ToolCallDelta,
    ToolCallEnd,
    ToolCallStart,
    ToolResult,
    Usage,
    ValueUpdate,
)
from rabbet._core.messages import Channel, Image, Message, Source, ToolCall
from rabbet._documents.document import Document, Span

__all__ = [
    "BackendError",
    "Channel",
    "ChannelDelta",
    "Chat",
    "Conflict",
    "ContextOverflow",
    "Document",
    "Dropped",
    "Event",
    "Extraction",
    "Finish",
    "Image",
    "InvalidOutput",
    "InvalidRequest",
    "Logprob",
    "McpServer",
    "Message",
    "Model",
    "ModelError",
    "ModelPool",
    "Quote",
    "RabbetError",
    "Ranked",
    "Reply",
    "Results",
    "Retry",
    "Schema",
    "SchemaError",
    "Source",
    "Span",
    "Stream",
    "TemplateError",
    "TextDelta",
    "ToolCall",
    "ToolCallDelta",
    "ToolCallEnd",
    "ToolCallStart",
    "ToolResult",
    "Unsupported",
    "Usage",
    "ValueUpdate",
    "load",
    "mcp",
    "mcp_servers",
    "read_document",
    "testing",
]

# These pull in NumPy, Pydantic and more, which `rabbet --help` should not wait for.
_LAZY = {
    "Chat": "_chat.chat",
    "McpServer": "_chat.mcp.server",
    "Conflict": "_documents.merge",
    "Extraction": "_chat.extract",
    "Model": "_chat.model",
    "ModelPool": "_pool.pool",
    "Quote": "_schemas.quotes.keyword",
    "Ranked": "_chat.encoding",
    "Reply": "_chat.reply",
    "Results": "_chat.results",
    "Schema": "_schemas.schema",
    "Stream": "_chat.stream",
    "load": "_chat.load",
    "mcp": "_chat.mcp.server",
    "mcp_servers": "_chat.mcp.config",
    "read_document": "_documents.read",
}

if _TYPE_CHECKING:
    from rabbet import testing
    from rabbet._chat.chat import Chat
    from rabbet._chat.encoding import Ranked
    from rabbet._chat.extract import Extraction
    from rabbet._chat.load import load
    from rabbet._chat.mcp.config import mcp_servers
    from rabbet._chat.mcp.server import McpServer, mcp
    from rabbet._chat.model import Model
    from rabbet._chat.reply import Reply
    from rabbet._chat.results import Results
    from rabbet._chat.stream import Stream
    from rabbet._documents.merge import Conflict
    from rabbet._documents.read import read_document
    from rabbet._pool.pool import ModelPool
    from rabbet._schemas.quotes.keyword import Quote
    from rabbet._schemas.schema import Schema
else:

    def __getattr__(name: str) -> object:
        if name == "testing":
            return _import_module("rabbet.testing")
        if name not in _LAZY:
            raise AttributeError(f"module 'rabbet' has no attribute {name!r}")
        return getattr(_import_module(f"rabbet.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
