"""Writes a response, whole or as numbered events."""

import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import count

from rabbet._chat.reply import Reply
from rabbet._chat.stream import Stream
from rabbet._core.errors import RabbetError
from rabbet._core.events import (
    ChannelDelta,
    Event,
    Finish,
    Logprob,
    TextDelta,
    ToolCallDelta,
    ToolCallEnd,
    ToolCallStart,
)
from rabbet._core.messages import REASONING
from rabbet._openai.chunks import write_extra_usage
from rabbet._openai.errors import write_error
from rabbet._openai.values import Json, without_empty
from rabbet._server.api import HUNG_UP, Encoder, status_of
from rabbet._server.openai.extras import Positions, call_extras, reply_extras
from rabbet._server.openai.fields import name_field
from rabbet._server.openai.responses.conversation import Conversation
from rabbet._server.openai.responses.inputs import History
from rabbet._server.openai.responses.items import CALLS, Item, Reasoning, Text
from rabbet._server.openai.responses.tools import Callee
from rabbet._server.sse import frame


class ResponseEncoder(Encoder):
    def __init__(self, stream: Stream, body: Json, heading: Json, conversation: Conversation, history: History) -> None:
        """`heading` has the fields that are the same in every state of the response."""
        self.streams, self.streamed = [stream], body.get("stream", False)
        self._body, self._heading, self._conversation = body, heading, conversation
        self._tools, self._positions = history.tools, history.positions
        encrypted = "reasoning.encrypted_content" in body.get("include", ())
        self._output = _Output(history.tools.offered, history.positions, encrypted=encrypted)
        self._numbers = count()

    def whole(self, events: Sequence[Sequence[Event]]) -> Json:
        for event in events[0]:  # a reply no longer knows the order of its parts
            self._output.take(event)
        return self._ended()

    def start(self) -> list[str]:
        begun = self._state("in_progress")
        return self._frames({"type": kind, "response": begun} for kind in ("created", "in_progress"))

    def encode(self, index: int, event: Event) -> list[str]:
        return self._frames(self._output.take(event))

    def end(self) -> list[str]:
        ended = self._ended()
        return self._frames([{"type": ended["status"], "response": ended}])

    def fail(self, error: RabbetError) -> list[str]:
        """OpenAI's clients raise on the key `error`, and Codex reads only `response.failed`."""
        self._output.abandon()
        if (status := status_of(error)) == HUNG_UP:  # a client whose user has pressed Stop still refers to the items
            self._conversation.keep(self._state("cancelled"))
            return []
        payload = write_error(error, status)
        details = {name: payload["error"][name] for name in ("code", "message", "param")}
        first = frame({"type": "error", **details, **payload, "sequence_number": next(self._numbers)}, "error")
        cause = details | {"code": "server_error" if status >= 500 else "invalid_prompt"}  # the API allows few codes
        failed = self._conversation.keep(self._state("failed") | {"error": cause})
        return [first, *self._frames([{"type": "failed", "response": failed}])]

    def name_field(self, error: RabbetError) -> RabbetError:
        return name_field(error, self._body, "input")

    def _frames(self, events: Iterable[Json]) -> list[str]:
        named = (event | {"type": f"response.{event['type']}"} for event in events)
        return [frame(event | {"sequence_number": next(self._numbers)}, event["type"]) for event in named]

    def _state(self, status: str) -> Json:
        unknown = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return self._heading | unknown | {"status": status, "output": self._output.whole()}

    def _ended(self) -> Json:
        [reply] = self.replies
        if reply.finish_reason in ("stop", "tool_calls"):
            state = self._state("completed") | {"completed_at": int(time.time())}
        else:
            reason = "max_output_tokens" if reply.finish_reason == "length" else None
            state = self._state("incomplete") | {"incomplete_details": {"reason": reason}}
        channels = {name: text for name, text in reply.channels.items() if name != REASONING}
        extras = reply_extras(reply, self._positions)
        extras |= without_empty({"relaxed": self._tools.relaxed(reply.relaxed), "channels": channels})
        return self._conversation.keep(state | extras | {"usage": _write_usage(reply)})


class _Output:
    """Sorts a reply's events into output items, of which one is open at a time."""

    def __init__(self, callees: Mapping[str, Callee], positions: Positions, *, encrypted: bool) -> None:
        self._callees = callees
        self._positions = positions
        self._encrypted = encrypted
        self._items: list[Item] = []
        self._open: Item | None = None

    def whole(self) -> list[Json]:
        return [item.whole() for item in self._items]

    def take(self, event: Event) -> list[Json]:
        """The stream's events for one of the library's, not yet numbered."""
        match event:
            case TextDelta(text):
                opening = [] if isinstance(self._open, Text) else self._begin(Text())
                return opening + self._add(text, event.logprobs)
            case ChannelDelta(channel, text) if channel == REASONING:
                goes_on = isinstance(self._open, Reasoning)
                return ([] if goes_on else self._begin(Reasoning(encrypted=self._encrypted))) + self._add(text)
            case ToolCallStart(_, call_id, name):
                callee = self._callees[name]
                return self._begin(CALLS[callee.kind](call_id, callee))
            case ToolCallDelta(_, text):
                return self._add(text)
            case ToolCallEnd(_, call):
                self._items[-1].extras = call_extras(call, self._positions)
                return self._end("completed" if call.complete else "incomplete")
            case Finish("stop") if all(isinstance(item, Reasoning) for item in self._items):
                return self._begin(Text()) + self._end("completed")  # clients look for a message, even an empty one
            case Finish(reason):
                return self._end("completed" if reason in ("stop", "tool_calls") else "incomplete")
        return []

    def abandon(self) -> None:
        """With no event, since agents act on every item that they are told is done."""
        if self._open:
            self._open.status, self._open = "incomplete", None

    def _begin(self, item: Item) -> list[Json]:
        ended = self._end("completed")
        self._items.append(item)
        self._open = item
        return [*ended, self._about("output_item.added"), *self._within(item.begin())]

    def _add(self, text: str, logprobs: Sequence[Logprob] = ()) -> list[Json]:
        return self._within(self._items[-1].add(text, logprobs))

    def _end(self, status: str) -> list[Json]:
        if not (item := self._open):
            return []
        item.status, self._open = status, None
        return [*self._within(item.end()), self._about("output_item.done")]

    def _about(self, kind: str) -> Json:
        return {"type": kind, "output_index": len(self._items) - 1, "item": self._items[-1].whole()}

    def _within(self, events: list[Json]) -> list[Json]:
        return [event | {"item_id": self._items[-1].id, "output_index": len(self._items) - 1} for event in events]


def _write_usage(reply: Reply) -> Json:
    usage = reply.usage
    fresh = usage.prompt_tokens - usage.cached_tokens
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": fresh},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "extra": write_extra_usage([usage], [reply.timings]),
    }
