"""Writes a response, whole or as numbered events."""

import time
from collections.abc import Iterable, Sequence
from itertools import count

from rabbet._chat.reply import Reply
from rabbet._chat.stream import Stream
from rabbet._core.errors import RabbetError
from rabbet._core.events import ChannelDelta, Event, Finish, TextDelta, ToolCallDelta, ToolCallEnd, ToolCallStart
from rabbet._core.messages import REASONING
from rabbet._openai.chunks import write_extra_usage
from rabbet._openai.errors import write_error
from rabbet._openai.values import Json, without_empty
from rabbet._server.api import HUNG_UP, Encoder, status_of
from rabbet._server.generation.extras import call_extras, reply_extras
from rabbet._server.openai.responses.inputs import Conversation, History
from rabbet._server.openai.responses.items import Item, Reasoning, Text, new_call
from rabbet._server.sse import frame


class ResponseEncoder(Encoder):
    def __init__(self, stream: Stream, body: Json, heading: Json, conversation: Conversation, history: History) -> None:
        """`heading` has the fields that are the same in every state of the response."""
        self.streams, self.streamed = [stream], body.get("stream", False)
        self._heading, self._conversation, self._history = heading, conversation, history
        self._encrypted = "reasoning.encrypted_content" in body.get("include", ())
        self._items: list[Item] = []
        self._open: Item | None = None  # the last one, until it has ended
        self._numbers = count()

    def whole(self, events: Sequence[Sequence[Event]]) -> Json:
        for event in events[0]:  # a reply no longer knows the order of its parts
            self._take(event)
        return self._ended()

    def start(self) -> list[str]:
        begun = self._state("in_progress")
        return self._frames({"type": kind, "response": begun} for kind in ("created", "in_progress"))

    def encode(self, index: int, event: Event) -> list[str]:
        return self._frames(self._take(event))

    def end(self) -> list[str]:
        ended = self._ended()
        return self._frames([{"type": ended["status"], "response": ended}])

    def fail(self, error: RabbetError) -> list[str]:
        """OpenAI's clients raise on the key `error`, and Codex reads only `response.failed`."""
        if self._open:  # with no event, since agents act on every item that they are told is done
            self._open.status = "incomplete"
        if (status := status_of(error)) == HUNG_UP:  # a client whose user has pressed Stop still refers to the items
            self._conversation.keep(self._state("cancelled"))
            return []
        payload = write_error(error, status)
        details = {name: payload["error"][name] for name in ("code", "message", "param")}
        first = frame({"type": "error", **details, **payload, "sequence_number": next(self._numbers)}, "error")
        cause = details | {"code": "server_error" if status >= 500 else "invalid_prompt"}  # the API allows few codes
        failed = self._conversation.keep(self._state("failed") | {"error": cause})
        return [first, *self._frames([{"type": "failed", "response": failed}])]

    def _frames(self, events: Iterable[Json]) -> list[str]:
        named = (event | {"type": f"response.{event['type']}"} for event in events)
        return [frame(event | {"sequence_number": next(self._numbers)}, event["type"]) for event in named]

    def _state(self, status: str) -> Json:
        unknown = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return self._heading | unknown | {"status": status, "output": [item.whole() for item in self._items]}

    def _ended(self) -> Json:
        [reply] = self.replies
        if reply.finish_reason in ("stop", "tool_calls"):
            state = self._state("completed") | {"completed_at": int(time.time())}
        else:
            reason = "max_output_tokens" if reply.finish_reason == "length" else None
            state = self._state("incomplete") | {"incomplete_details": {"reason": reason}}
        channels = {name: text for name, text in reply.channels.items() if name != REASONING}
        extras = reply_extras(reply, self._history.positions)
        extras |= without_empty({"relaxed": self._history.tools.relaxed(reply.relaxed), "channels": channels})
        return self._conversation.keep(state | extras | {"usage": _write_usage(reply)})

    def _take(self, event: Event) -> list[Json]:
        """Sorts the library's events into output items, and gives the API's events for them."""
        index = len(self._items)
        match event:
            case TextDelta(text):
                item = self._open if isinstance(self._open, Text) else Text(index)
                return self._enter(item) + item.add_tokens(text, event.logprobs)
            case ChannelDelta(channel, text) if channel == REASONING:
                thought = self._open if isinstance(self._open, Reasoning) else Reasoning(index, self._encrypted)
                return self._enter(thought) + thought.add(text)
            case ToolCallStart(_, call_id, name):
                return self._enter(new_call(index, call_id, self._history.tools.offered[name]))
            case ToolCallDelta(_, text):
                return self._items[-1].add(text)
            case ToolCallEnd(_, call):
                self._items[-1].fields |= call_extras(call, self._history.positions)
                return self._close(whole=call.complete)
            case Finish("stop") if all(isinstance(item, Reasoning) for item in self._items):
                return self._enter(Text(index)) + self._close()  # clients look for a message, even an empty one
            case Finish(reason):
                return self._close(whole=reason in ("stop", "tool_calls"))
        return []

    def _enter(self, item: Item) -> list[Json]:
        if item is self._open:
            return []
        events = self._close() + item.begin()
        self._items.append(item)
        self._open = item
        return events

    def _close(self, *, whole: bool = True) -> list[Json]:
        item, self._open = self._open, None
        return item.end("completed" if whole else "incomplete") if item else []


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
