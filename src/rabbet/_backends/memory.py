"""Remembers recent replies, so that a history which a client sends back gives the prompt that is in the cache.

On the way through a client a history loses its date, the schema that was shown, the order of calls' arguments,
and often the whitespace around a reply.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from rabbet._messages import Message, ToolCall

MAX_REPLIES = 4096
MAX_CHARACTERS = 16 << 20


@dataclass(frozen=True)
class _Note:
    now: datetime
    preamble: str
    padding: tuple[str, str]  # the whitespace around the text
    calls: tuple[ToolCall, ...]
    size: int


class ReplyMemory:
    def __init__(self) -> None:
        self._notes: OrderedDict[bytes, _Note] = OrderedDict()  # the least recently used first
        self._size = 0
        self._lock = threading.Lock()

    def remember(self, messages: Sequence[Message], now: datetime) -> None:
        *_, key = _keys(messages)
        preamble = next((message._preamble for message in reversed(messages) if message.role == "user"), "")
        calls = messages[-1].tool_calls
        text = messages[-1].text
        before, _, after = text.partition(text.strip()) if text.strip() else (text, "", "")
        note = _Note(now, preamble, (before, after), calls, len(preamble + before + after) + len(repr(calls)))
        with self._lock:
            self._size += note.size - (self._notes.pop(key).size if key in self._notes else 0)
            self._notes[key] = note
            while len(self._notes) > MAX_REPLIES or self._size > MAX_CHARACTERS:
                self._size -= self._notes.popitem(last=False)[1].size

    def recall(self, messages: Sequence[Message]) -> tuple[list[Message], datetime | None]:
        recalled, now, asked = list(messages), None, None
        for index, (message, key) in enumerate(zip(messages, _keys(messages), strict=True)):
            if message.role == "user":
                asked = index
            elif note := self._use(key):
                now = note.now
                content = (
                    message.text.strip().join(note.padding) if isinstance(message.content, str) else message.content
                )
                recalled[index] = replace(
                    message, content=content, tool_calls=tuple(map(_as_written, message.tool_calls, note.calls))
                )
                if asked is not None and note.preamble:
                    recalled[asked] = replace(messages[asked], _preamble=note.preamble)
        return recalled, now

    def _use(self, key: bytes) -> _Note | None:
        with self._lock:
            if key in self._notes:
                self._notes.move_to_end(key)
            return self._notes.get(key)


def _keys(messages: Sequence[Message]) -> Iterator[bytes]:
    """A digest of the conversation up to each message."""
    digest = hashlib.sha256()
    for message in messages:
        digest.update(message._gist)
        yield digest.digest()


def _as_written(sent_back: ToolCall, written: ToolCall) -> ToolCall:
    return replace(sent_back, arguments=written.arguments) if sent_back.arguments == written.arguments else sent_back
