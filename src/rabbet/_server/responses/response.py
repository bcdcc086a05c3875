"""A response, whole or as numbered events."""

import time
from collections.abc import Iterable
from itertools import count

from starlette.requests import ClientDisconnect

from rabbet._chat.reply import Reply
from rabbet._chat.stream import Stream
from rabbet._chat.turn_loop import TurnLoop
from rabbet._core.errors import RabbetError
from rabbet._core.events import Event, Retry
from rabbet._core.messages import REASONING
from rabbet._server.encoder import frame
from rabbet._server.errors import Json, failure
from rabbet._server.fields import flag
from rabbet._server.responses.items import new_id
from rabbet._server.responses.output import Output
from rabbet._server.responses.request import Request, restated
from rabbet._server.usage import caveats, extra


class _Recording(Stream):
    """Keeps the events of the last attempt, since a reply no longer knows the order of its parts."""

    def __init__(self, exchange: TurnLoop) -> None:
        super().__init__(exchange)
        self.events: list[Event] = []

    async def __anext__(self) -> Event:
        self.events.append(event := await super().__anext__())
        if isinstance(event, Retry):
            self.events.clear()
        return event


class Response:
    choices = 1

    def __init__(self, request: Request, name: str, client: str) -> None:
        self.streamed = flag(request.body, "stream")
        self._request, self._client = request, client
        self._head = {"id": new_id("resp"), "object": "response", "created_at": int(time.time()), "model": name}
        self._head |= request.echo() | ({"skipped": request.skipped} if request.skipped else {})
        self._output = Output(
            request.tools.offered, request.positions, packs_reasoning="reasoning.encrypted_content" in request.included
        )
        self._numbers = count()
        self._stream = _Recording(request.chat.stream(**request.options).turn_loop)
        self.streams = [self._stream]

    def whole(self) -> Json:
        for event in self._stream.events:
            self._output.take(event)
        return self._ended()

    def opening(self) -> list[str]:
        begun = self._state("in_progress")
        return self._frames({"type": kind, "response": begun} for kind in ("created", "in_progress"))

    def frames(self, index: int, event: Event) -> list[str]:
        return self._frames(self._output.take(event))

    def closing(self) -> list[str]:
        ended = self._ended()
        return self._frames([{"type": ended["status"], "response": ended}])

    def failing(self, error: Exception) -> list[str]:
        """OpenAI's clients raise on the key `error`, and Codex reads only `response.failed`."""
        self._output.abandon()
        if isinstance(error, ClientDisconnect):  # a client whose user has pressed Stop still refers to the items
            self._keep(self._state("cancelled"))
            return []
        status, payload = failure(error)
        details = {name: payload["error"][name] for name in ("code", "message", "param")}
        told = frame({"type": "error", **details, **payload, "sequence_number": next(self._numbers)}, "error")
        cause = details | {"code": "server_error" if status >= 500 else "invalid_prompt"}  # the API allows few codes
        failed = self._keep(self._state("failed") | {"error": cause})
        return [told, *self._frames([{"type": "failed", "response": failed}])]

    def restate(self, error: RabbetError) -> RabbetError:
        return restated(error, self._request.body)

    def _frames(self, events: Iterable[Json]) -> list[str]:
        named = (event | {"type": f"response.{event['type']}"} for event in events)
        return [frame(event | {"sequence_number": next(self._numbers)}, event["type"]) for event in named]

    def _state(self, status: str) -> Json:
        unknown = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return self._head | unknown | {"status": status, "output": self._output.whole()}

    def _keep(self, response: Json) -> Json:
        return self._request.conversation.keep(response, self._client)

    def _ended(self) -> Json:
        reply = self._stream.reply
        if reply.finish_reason in ("stop", "tool_calls"):
            state = self._state("completed") | {"completed_at": int(time.time())}
        else:
            reason = "max_output_tokens" if reply.finish_reason == "length" else None
            state = self._state("incomplete") | {"incomplete_details": {"reason": reason}}
        added = {
            "relaxed": self._request.tools.relaxed(reply.relaxed),
            "channels": {name: text for name, text in reply.channels.items() if name != REASONING},
        }
        return self._keep(
            state
            | caveats(reply, self._request.positions)
            | {key: value for key, value in added.items() if value}
            | {"usage": _usage(reply)}
        )


def _usage(reply: Reply) -> Json:
    usage = reply.usage
    fresh = usage.prompt_tokens - usage.cached_tokens
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": fresh},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "extra": extra([reply]),
    }
