"""The envelope that chat completions and text completions share: a heading, choices and usage."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence

from rabbet._chat.reply import Reply
from rabbet._chat.stream import Stream
from rabbet._core.errors import RabbetError
from rabbet._core.events import Event, Finish
from rabbet._openai.chunks import write_extra_usage, write_usage
from rabbet._openai.errors import write_error
from rabbet._openai.values import Json
from rabbet._server.api import Encoder, status_of
from rabbet._server.generation.extras import Positions, reply_extras
from rabbet._server.sse import frame


class ChoicesEncoder(Encoder):
    """A subclass writes the choices, less their index and finish reason."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, streams: Sequence[Stream], body: Json, model_name: str, positions: Positions) -> None:
        self.streams, self.streamed, self.choices = streams, body.get("stream", False), body.get("n", 1)
        self.body, self.positions = body, positions
        self._heading = {
            "id": self.id_prefix + secrets.token_hex(12),
            "object": self.chunk_object if self.streamed else self.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }

    @abstractmethod
    def whole_choice(self, index: int, reply: Reply) -> Json: ...

    @abstractmethod
    def first_choice(self, index: int) -> Json | None: ...

    @abstractmethod
    def next_choice(self, index: int, event: Event) -> Json | None: ...

    def whole(self, events: Sequence[Sequence[Event]]) -> Json:
        choices = [
            {"index": index, **self.whole_choice(index, reply), "finish_reason": reply.finish_reason}
            | reply_extras(reply, self.positions)
            for index, reply in enumerate(self.replies)
        ]
        return {**self._heading, "choices": choices, "usage": self._write_usage()}

    def start(self) -> Iterator[str]:
        for index in range(len(self.streams)):
            if choice := self.first_choice(index):
                yield self._chunk([{"index": index, **choice, "finish_reason": None}])

    def encode(self, index: int, event: Event) -> Iterator[str]:
        if choice := self.next_choice(index, event):
            ending: Json = {"finish_reason": None}
            if isinstance(event, Finish):
                ending = {"finish_reason": event.reason} | reply_extras(self.streams[index].reply, self.positions)
            yield self._chunk([{"index": index, **choice, **ending}])

    def end(self) -> Iterator[str]:
        if self.body.get("stream_options", {}).get("include_usage"):
            yield self._chunk([], usage=self._write_usage())
        yield "data: [DONE]\n\n"

    def fail(self, error: RabbetError) -> Iterator[str]:
        # opencode reads the code only beside that type.
        yield frame({"type": "error", **write_error(error, status_of(error))})

    def _chunk(self, choices: list[Json], **more: Json) -> str:
        return frame({**self._heading, "choices": choices, **more})

    def _write_usage(self) -> Json:
        replies = self.replies
        extra = write_extra_usage([reply.usage for reply in replies], [reply.timings for reply in replies])
        return write_usage(self.usage, extra)
