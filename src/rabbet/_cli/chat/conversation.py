"""A chat, what is set for its next message, and how its replies reach the screen."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rabbet._chat.model import Model
from rabbet._chat.reply import Reply
from rabbet._chat.stream import Stream
from rabbet._chat.tools import Approve, ToolSource
from rabbet._cli.chat.screen import Screen
from rabbet._cli.terminal import reply_warnings
from rabbet._core.arguments import AnswerArguments, Overflow
from rabbet._core.errors import ContextOverflow, InvalidRequest, Unsupported
from rabbet._core.events import ChannelDelta, Retry, TextDelta, ToolResult
from rabbet._core.messages import Image
from rabbet._core.options import Options
from rabbet._schemas.schema import Schema


class Conversation:
    def __init__(
        self,
        model: Model,
        screen: Screen,
        options: AnswerArguments,
        *,
        system: str | None = None,
        schema: Schema | None = None,
        overflow: Overflow | None = None,
        tools: Sequence[ToolSource] = (),
        approve: Approve | None = None,
    ) -> None:
        usual = Options()
        self._flags: dict[str, Any] = {name: value for name, value in options.items() if value != getattr(usual, name)}
        self.chat = model.chat(system=system, tools=tools, approve=approve, overflow=overflow or "error", **self._flags)
        self.screen = screen
        self.schema = schema
        self.images: list[Image] = []  # for the next message
        self.unanswered: str | None = None  # a message whose reply failed or was cancelled
        self.file: Path | None = None  # where the chat was last saved to or loaded from
        self._model = model
        self._overflow = overflow
        self._approve = approve
        self._retries = 0

    @property
    def status(self) -> str:
        """What goes with the next message."""
        images = [count(len(self.images), "image")] if self.images else []
        return ", ".join([*images, "schema"] if self.schema else images)

    def send(self, text: str) -> None:
        self.unanswered, known = text, len(self.chat.messages)
        try:
            self._show(self.chat.stream(text, images=self.images, schema=self.schema))
        except Unsupported as error:
            if self.images:
                raise Unsupported(f"{error} (/image alone removes what is attached)") from error
            raise
        finally:
            if len(self.chat.messages) > known:
                self.unanswered, self.images = None, []

    def retry(self) -> None:
        if self.unanswered is not None:
            self.send(self.unanswered)
            return
        self._retries += 1
        if (seed := self.chat.options.get("seed")) is not None:  # the same seed would give the same reply
            seed = (seed + self._retries) % (1 << 64)
        self._show(self.chat.stream_again(schema=self.schema, greedy_answer=False, seed=seed))

    def load(self, path: Path) -> None:
        flags = dict(self._flags)
        first = flags.pop("adapter", None)  # the flag has to name the saved adapter too, to have it loaded
        self.chat = self._model.load_chat(path, tools=self.chat.tools, approve=self._approve, **flags)
        if first and self.chat.options.get("adapter") not in self._model.capabilities["adapters"]:
            self.chat.options = {**self.chat.options, "adapter": first}
        self.file, self.unanswered = path, None
        if self._overflow:
            self.chat.settings = replace(self.chat.settings, overflow=self._overflow)

    def _show(self, stream: Stream) -> None:
        began = time.perf_counter()
        try:
            with self.screen.reply(markdown=not self.schema) as renderer, stream:
                for event in stream.append_only():
                    if isinstance(event, TextDelta | ChannelDelta):
                        renderer.add(event.text, reasoning=isinstance(event, ChannelDelta))
                    elif isinstance(event, Retry):
                        self.screen.note(f"Trying again, because {event.reason}")
                    elif isinstance(event, ToolResult):
                        self.screen.note(f"{event.call.name}: {event.text:.200}{'…' * (len(event.text) > 200)}")
        except KeyboardInterrupt:
            self.screen.note("Cancelled. /retry asks again.")
            raise
        except ContextOverflow as error:
            raise InvalidRequest(f"{error}: /undo or /reset makes room, and so does --overflow") from error
        for line in reply_warnings(stream.reply):
            self.screen.note(line)
        self.screen.note(_usage_line(stream.reply, time.perf_counter() - began))
        if self.schema:
            _ = stream.reply.value  # raises if there is none


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _usage_line(reply: Reply, seconds: float) -> str:
    usage, dropped = reply.usage, reply.dropped
    parts = [
        f"{count(usage.completion_tokens, 'token')} in {seconds:.1f} s",
        f"{usage.prompt_tokens + usage.completion_tokens} in the context",
    ]
    if reply.finish_reason == "length":
        parts.append("cut off at the limit")
    elif reply.finish_reason == "tool_calls":
        parts.append("stopped at max_tool_rounds")
    if dropped:
        unseen = count(len(dropped.messages), "old message") if dropped.messages else count(dropped.tokens, "old token")
        parts.append(f"{unseen} left out")
    return ", ".join(parts)
