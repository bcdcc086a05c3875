"""Writes a message, whole or as events. The whole one is made of the same blocks."""

import secrets
from collections.abc import Iterable, Sequence

from rabbet._chat.stream import Stream
from rabbet._core.errors import RabbetError
from rabbet._core.events import ChannelDelta, Event, Finish, TextDelta, ToolCallDelta, ToolCallEnd, ToolCallStart, Usage
from rabbet._core.messages import REASONING
from rabbet._openai.chunks import write_extra_usage
from rabbet._openai.values import Json
from rabbet._server.anthropic.errors import write_error
from rabbet._server.api import Context, Encoder, status_of
from rabbet._server.generation.extras import Positions, call_extras, reply_extras
from rabbet._server.generation.reasoning import encode_reasoning
from rabbet._server.sse import frame

_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "cancelled": "pause_turn"}


class MessageEncoder(Encoder):
    def __init__(self, stream: Stream, body: Json, context: Context, positions: Positions) -> None:
        self.streams, self.streamed = [stream], body.get("stream", False)
        self._positions = positions
        self._max_tokens, self._context = body.get("max_tokens"), context.model.backend.capabilities.context
        self._shows_thinking = body.get("thinking", {}).get("display", "summarized") == "summarized"
        self._heading = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": context.model_name,
        }
        self._blocks: list[Json] = []
        self._open = ""  # the type of the last block, until it has ended
        self._pieces: list[str] = []  # of its text
        self._stop_string: str | None = None

    def whole(self, events: Sequence[Sequence[Event]]) -> Json:
        for event in events[0]:  # a reply no longer knows the order of its parts
            self._take(event)
        return self._heading | {"content": self._blocks} | self._ending() | self._totals()

    def start(self) -> list[str]:
        """Many clients read the prompt's counts only here."""
        usage = _write_usage(self.streams[0].turn_loop.prompt_usage)
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return _frames([{"type": "message_start", "message": self._heading | empty}])

    def encode(self, index: int, event: Event) -> list[str]:
        return _frames(self._take(event))

    def end(self) -> list[str]:
        return _frames([{"type": "message_delta", "delta": self._ending(), **self._totals()}, {"type": "message_stop"}])

    def fail(self, error: RabbetError) -> list[str]:
        """The open block gets no end, since agents run each call that they are told is whole."""
        return _frames([write_error(error, status_of(error))])

    def _ending(self) -> Json:
        [reply] = self.replies
        usage, reason = reply.usage, "max_tokens" if self._max_tokens == 0 else _STOP_REASONS[reply.finish_reason]
        if reason == "end_turn" and self._stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": self._stop_string}
        is_full = self._context and usage.prompt_tokens + usage.completion_tokens >= self._context
        if (
            reason == "max_tokens"
            and is_full
            and (self._max_tokens is None or usage.completion_tokens < self._max_tokens)
        ):
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _totals(self) -> Json:
        [reply] = self.replies
        usage = _write_usage(reply.usage) | {"extra": write_extra_usage([reply.usage], [reply.timings])}
        return {"usage": usage} | reply_extras(reply, self._positions)

    def _take(self, event: Event) -> list[Json]:
        """Sorts the library's events into blocks, and gives the API's events for them."""
        if self._max_tokens == 0:
            return []
        match event:
            case TextDelta(text):
                return [*self._add(text, {"type": "text", "text": ""}), self._delta("text", text=text)]
            case ChannelDelta(channel, text) if channel == REASONING:
                begun = self._add(text, {"type": "thinking", "thinking": "", "signature": ""})
                return [*begun, self._delta("thinking", thinking=text)] if self._shows_thinking else begun
            case ToolCallStart(_, call_id, name):
                return self._begin({"type": "tool_use", "id": call_id, "name": name, "input": {}})
            case ToolCallDelta(_, text):
                return [self._delta("input_json", partial_json=text)]
            case ToolCallEnd(_, call):
                extras = call_extras(call, self._positions)
                self._blocks[-1] |= {"input": call.arguments} | extras
                return [ended | extras for ended in self._close()]
            case Finish():
                self._stop_string = event.stop_string
                return self._close()
        return []

    def _add(self, text: str, empty: Json) -> list[Json]:
        """To the open block, or else to a new one like `empty`."""
        events = [] if self._open == empty["type"] else self._begin(empty)
        self._pieces.append(text)
        return events

    def _begin(self, block: Json) -> list[Json]:
        events = self._close()
        self._blocks.append(dict(block))
        self._open, self._pieces = block["type"], []
        return [*events, self._event("start", content_block=block)]

    def _close(self) -> list[Json]:
        kind, self._open, text = self._open, "", "".join(self._pieces)
        if kind == "text":
            self._blocks[-1]["text"] = text
        elif kind == "thinking":  # the signature holds the text, so that it comes back even where it was not shown
            signature = encode_reasoning(text)
            self._blocks[-1] |= {"thinking": text if self._shows_thinking else "", "signature": signature}
            return [self._delta("signature", signature=signature), self._event("stop")]
        return [self._event("stop")] if kind else []

    def _delta(self, kind: str, **fields: str) -> Json:
        return self._event("delta", delta={"type": f"{kind}_delta", **fields})

    def _event(self, kind: str, **fields: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks) - 1, **fields}


def _frames(events: Iterable[Json]) -> list[str]:
    return [frame(event, event["type"]) for event in events]


def _write_usage(usage: Usage) -> Json:
    """The three counts of input add up to the prompt. All of it is cached, unasked, so none counts as written."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
