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
    """The history changes once, through `commit`, so that a failure or a cancel has nothing to undo."""

    def __init__(
        self, backend: Backend, turn: Turn, added: Sequence[Message], commit: Callable[[Sequence[Message]], None]
    ) -> None:
        self.reply: Reply | None = None
        self.settled = False
        self._backend = backend
        self._turn = turn
        self._added = tuple(added)
        self._commit = commit
        self._mailbox = Mailbox()
        self._settling = threading.Lock()

    def steps(self) -> Steps[None]:
        try:
            yield from in_thread(lambda: self._backend.start(self._turn, self._mailbox))
            fold = Fold()
            while not isinstance(event := (yield Wait(self._mailbox.get, self._mailbox.aget)), Finish):
                if not self.settled:
                    fold.add(event)
                    yield event
            fold.add(event)
            yield self._conclude(fold, event)
        finally:
            self.cancel()

    def cancel(self) -> None:
        self._mailbox.cancel()
        self._settle(())

    def _conclude(self, fold: Fold, finish: Finish) -> Finish:
        answer = fold.message()
        reply: Reply[Any] = Reply(
            text=answer.text,
            channels=answer.channels,
            finish_reason=finish.reason,
            usage=finish.usage,
            logprobs=tuple(fold.logprobs),
            new_messages=(*self._added, answer),
        )
        reply = self._with_value(reply)
        if not self._settle(reply.new_messages):
            reply = self._with_value(replace(reply, finish_reason="cancelled", new_messages=()))
        self.reply = reply
        return replace(finish, reason=reply.finish_reason)

    def _with_value(self, reply: Reply) -> Reply:
        if not (schema := self._turn.schema):
            return reply
        if reply.finish_reason in _UNFINISHED:
            return replace(reply, _value=None, _problem=f"{_UNFINISHED[reply.finish_reason]}, so it has no value")
        try:
            return replace(reply, _value=schema._parse(reply.text), _problem="")
        except InvalidOutput as error:
            return replace(reply, _problem=str(error))

    def _settle(self, messages: Sequence[Message]) -> bool:
        """Only the first outcome counts: another thread may cancel while this one finishes."""
        with self._settling:
            if self.settled:
                return False
            self._commit(messages)
            self.settled = True
            return True
