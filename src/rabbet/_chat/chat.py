"""A conversation."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack, overload

from rabbet._backends.backend import Backend, Turn
from rabbet._chat.exchange import Exchange
from rabbet._chat.reply import Reply, T
from rabbet._chat.stream import Stream
from rabbet._errors import InvalidRequest
from rabbet._messages import Channel, Message
from rabbet._options import Options, SendArguments
from rabbet._schemas.schema import Schema


class Chat:
    """Made by `Model.chat`. One reply at a time; different chats can be answered at once."""

    def __init__(self, backend: Backend, messages: Sequence[Message], channels: Sequence[Channel]) -> None:
        self._backend = backend
        self._messages = list(messages)
        self._channels = tuple(channels)
        self._exchange: weakref.ref[Exchange] | None = None  # weak, so that a dropped stream frees the chat
        self._starting = threading.Lock()

    @property
    def messages(self) -> list[Message]:
        """A copy of the history."""
        return self._messages[:]

    @overload
    def send(
        self, text: str | None = None, *, schema: type[T] | Schema[T], **options: Unpack[SendArguments]
    ) -> Reply[T]: ...
    @overload
    def send(self, text: str | None = None, *, schema: object = None, **options: Unpack[SendArguments]) -> Reply: ...
    def send(self, text: str | None = None, *, schema: object = None, **options: Unpack[SendArguments]) -> Reply:
        """Adds a message and waits for the reply. With no text, answers the history as it stands."""
        return self.stream(text, schema=schema, **options).reply

    @overload
    async def asend(
        self, text: str | None = None, *, schema: type[T] | Schema[T], **options: Unpack[SendArguments]
    ) -> Reply[T]: ...
    @overload
    async def asend(
        self, text: str | None = None, *, schema: object = None, **options: Unpack[SendArguments]
    ) -> Reply: ...
    async def asend(self, text: str | None = None, *, schema: object = None, **options: Unpack[SendArguments]) -> Reply:
        """`send`, without blocking the event loop."""
        stream = self.stream(text, schema=schema, **options)
        async for _ in stream:
            pass
        return stream.reply

    @overload
    def stream(
        self, text: str | None = None, *, schema: type[T] | Schema[T], **options: Unpack[SendArguments]
    ) -> Stream[T]: ...
    @overload
    def stream(self, text: str | None = None, *, schema: object = None, **options: Unpack[SendArguments]) -> Stream: ...
    def stream(self, text: str | None = None, *, schema: object = None, **options: Unpack[SendArguments]) -> Stream:
        """`send`, as events."""
        settings = Options.of(options)
        compiled: Schema[Any] | None = schema if schema is None or isinstance(schema, Schema) else Schema(schema)
        if not isinstance(text, str | None):
            raise InvalidRequest(f"the message must be a string, not {type(text).__name__}", "text")
        with self._starting:
            self._check_idle()
            kept = len(self._messages)
            messages = [*self._messages, *([] if text is None else [Message("user", text)])]
            if not messages:
                raise InvalidRequest("there is no message to answer", "messages")
            if compiled and settings.include_schema_in_prompt:
                messages = _with_instruction(messages, compiled._instruction())
            turn = Turn(messages=tuple(messages), options=settings, schema=compiled, channels=self._channels)
            exchange = Exchange(self._backend, turn, messages[kept:], self._messages.extend)
            self._exchange = weakref.ref(exchange)
        return Stream(exchange)

    def _check_idle(self) -> None:
        if self._exchange and (exchange := self._exchange()) and not exchange.settled:
            raise InvalidRequest("this chat is still writing a reply: read its stream to the end, or cancel it")


def _with_instruction(messages: list[Message], instruction: str) -> list[Message]:
    """It leads the last user message: earlier turns stay cached, and jobs that differ only in their text share it."""
    index = max((i for i, message in enumerate(messages) if message.role == "user"), default=len(messages) - 1)
    return [*messages[:index], replace(messages[index], _preamble=instruction), *messages[index + 1 :]]
