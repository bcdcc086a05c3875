"""A loaded model."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from rabbet._backends.backend import Backend
from rabbet._chat.chat import Chat
from rabbet._chat.openai import from_openai
from rabbet._errors import InvalidRequest
from rabbet._messages import Channel, Message

MAX_CHANNELS = 32


class Model:
    """Made by `load`. Any number of chats and threads can share it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def chat(
        self,
        *,
        system: str | None = None,
        messages: Iterable[Mapping[str, Any] | Message] = (),
        channels: Iterable[Channel] = (),
    ) -> Chat:
        """Starts a conversation. `messages` is its history so far, as OpenAI dicts."""
        if not isinstance(system, str | None):
            raise InvalidRequest(f"system must be a string, not {type(system).__name__}", "system")
        opening = [] if system is None else [Message("system", system)]
        return Chat(self._backend, opening + from_openai(messages), _checked(list(channels)))

    def close(self) -> None:
        """Ends the replies under way and frees the model's memory."""
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _checked(channels: list[Channel]) -> list[Channel]:
    if len(channels) > MAX_CHANNELS or not all(isinstance(channel, Channel) for channel in channels):
        raise InvalidRequest(f"channels must be a list of up to {MAX_CHANNELS} rabbet.Channel", "channels")
    if len({channel.opener for channel in channels}) < len(channels):
        raise InvalidRequest("two channels have the same opener", "channels")
    return channels
