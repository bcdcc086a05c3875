"""The frame that chat completions and text completions share: a heading, choices and usage."""

import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from rabbet._chat.reply import Reply
from rabbet._chat.stream import Stream
from rabbet._core.arguments import check_flag
from rabbet._core.errors import InvalidRequest, RabbetError
from rabbet._core.events import Event, Finish
from rabbet._core.misspellings import refuse_misspellings
from rabbet._server.body import without_nulls
from rabbet._server.encoder import frame
from rabbet._server.errors import Json, failure
from rabbet._server.fields import blame, flag
from rabbet._server.usage import Positions, caveats, completion_usage


class Spelling(Protocol):
    """How one route writes a choice, less its index and finish reason."""

    prompt_field: str
    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, index: int, reply: Reply) -> Json: ...

    def opening(self, index: int) -> Json | None: ...

    def piece(self, index: int, event: Event) -> Json | None: ...


@dataclass
class Choices:
    """A `Job`."""

    streams: Sequence[Stream]
    spelling: Spelling
    name: str
    body: Json
    positions: Positions | None = None
    _id: str = field(default_factory=lambda: secrets.token_hex(12))
    _created: int = field(default_factory=lambda: int(time.time()))

    def __post_init__(self) -> None:
        self.streamed = flag(self.body, "stream")
        self.choices: int = self.body.get("n", 1)
        if not isinstance(options := self.body.get("stream_options", {}), dict):
            raise InvalidRequest("stream_options must be an object", "stream_options")
        refuse_misspellings(options, ["include_usage"], "stream_options")
        self._reports_usage = without_nulls(options).get("include_usage", False)
        check_flag("stream_options.include_usage", self._reports_usage)

    def whole(self) -> Json:
        replies = [stream.reply for stream in self.streams]
        choices = [
            {"index": index, **self.spelling.whole(index, reply), "finish_reason": reply.finish_reason}
            | caveats(reply, self.positions)
            for index, reply in enumerate(replies)
        ]
        return {**self._heading(self.spelling.whole_object), "choices": choices, "usage": self._usage()}

    def opening(self) -> Iterator[str]:
        for index in range(len(self.streams)):
            if opening := self.spelling.opening(index):
                yield self._chunk([{"index": index, **opening, "finish_reason": None}])

    def frames(self, index: int, event: Event) -> Iterator[str]:
        if piece := self.spelling.piece(index, event):
            ending = caveats(self.streams[index].reply, self.positions) if isinstance(event, Finish) else {}
            reason = event.reason if isinstance(event, Finish) else None
            yield self._chunk([{"index": index, **piece, "finish_reason": reason, **ending}])

    def closing(self) -> Iterator[str]:
        if self._reports_usage:
            yield self._chunk([], usage=self._usage())
        yield "data: [DONE]\n\n"

    def failing(self, error: Exception) -> Iterable[str]:
        return [frame({"type": "error", **failure(error)[1]})]  # opencode reads the code only beside that type

    def restate(self, error: RabbetError) -> RabbetError:
        return blame(error, self.body, self.spelling.prompt_field)

    def _chunk(self, choices: list[Json], **more: Json) -> str:
        return frame({**self._heading(self.spelling.chunk_object), "choices": choices, **more})

    def _heading(self, kind: str) -> Json:
        return {"id": self.spelling.id_prefix + self._id, "object": kind, "created": self._created, "model": self.name}

    def _usage(self) -> Json:
        return completion_usage([stream.reply for stream in self.streams], self.choices)
