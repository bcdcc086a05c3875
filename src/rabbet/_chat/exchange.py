"""One `send`, from the new message to the reply, and what it leaves in the history."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from rabbet._backends.backend import Backend, Turn
from rabbet._backends.mailbox import Mailbox
from rabbet._chat.reply import Fold, Reply
from rabbet._chat.steps import Steps, Wait, in_thread
from rabbet._errors import InvalidOutput
from rabbet._events import Finish
from rabbet._messages import Message

_UNFINISHED = {"length": "the reply was cut off at its token limit", "cancelled": "the reply was cancelled"}


class Exchange:
    """The history changes once, through `commit`, so that a failure or a cancel has nothing to undo.

    The turn's first `known` messages are those that the chat already has.
    """

    def __init__(self, backend: Backend, turn: Turn, known: int, commit: Callable[[Sequence[Message]], None]) -> None:
        self.reply: Reply | None = None
        self.settled = False
        self._backend = backend
        self._turn = turn
        self._known = known
        self._commit = commit
        self._committed: Sequence[Message] = ()
        self._fold = Fold()
        self._mailbox = Mailbox()
        self._settling = threading.Lock()

    def steps(self) -> Steps[None]:
        try:
            yield from in_thread(lambda: self._backend.start(self._turn, self._mailbox))
            while not isinstance(event := (yield Wait(self._mailbox.get, self._mailbox.aget)), Finish):
                if not self.settled:
                    self._fold.add(event)
                    yield event
            self._fold.add(event)
            yield self._conclude(event)
        finally:
            self.cancel()

    def cancel(self) -> None:
        self._settle(keep=self._turn.options.keep_partial and self._fold.has_content)
        self._mailbox.cancel()

    def _conclude(self, finish: Finish) -> Finish:
        answer, history = self._fold.message(), self._history()
        value, problem = self._judge(history[-1].text, finish.reason)
        if not self._settle(keep=True):
            finish = replace(finish, reason="cancelled")
            value, problem = self._judge("", "cancelled")
        self.reply = Reply(
            text=answer.text,
            channels=answer.channels,
            finish_reason=finish.reason,
            usage=finish.usage,
            tool_calls=tuple(self._fold.calls),
            relaxed=finish.relaxed,
            dropped=finish.dropped,
            logprobs=tuple(self._fold.logprobs),
            new_messages=tuple(self._committed[self._known - bool(self._turn.prefill) :]),
            _value=value,
            _problem=problem,
        )
        return finish

    def _judge(self, text: str, reason: str) -> tuple[Any, str]:
        """The value, or why there is none."""
        if not self._turn.schema:
            return None, "no schema was given, so the reply has no value"
        if reason in _UNFINISHED:
            return None, f"{_UNFINISHED[reason]}, so it has no value"
        try:
            return self._turn.schema._parse(text), ""
        except InvalidOutput as error:
            return None, str(error)

    def _history(self) -> list[Message]:
        messages, answer = self._turn.messages, self._fold.message()
        return [*messages[:-1], _continued(messages[-1], answer)] if self._turn.prefill else [*messages, answer]

    def _settle(self, *, keep: bool) -> bool:
        """Only the first outcome counts: another thread may cancel while this one finishes."""
        with self._settling:
            if self.settled:
                return False
            if keep:
                self._committed = self._history()
                self._commit(self._committed)
            self.settled = True
            return True


def _continued(begun: Message, rest: Message) -> Message:
    names = {**begun.channels, **rest.channels}
    channels = {name: begun.channels.get(name, "") + rest.channels.get(name, "") for name in names}
    content = begun.content + rest.text if isinstance(begun.content, str) else (*begun.content, rest.text)
    return replace(begun, content=content, channels=channels)
