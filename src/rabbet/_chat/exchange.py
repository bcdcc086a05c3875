"""One `send`: the model writes, its calls run, and it writes again, until there is a reply."""

from dataclasses import replace
from itertools import count
from typing import Any

from rabbet._backends.backend import Backend, Turn
from rabbet._backends.mailbox import Mailbox
from rabbet._chat.ledger import Commit, Ledger
from rabbet._chat.pending import pending_calls
from rabbet._chat.reply import Fold, Reply
from rabbet._chat.rounds import Rounds
from rabbet._chat.steps import Steps, Wait, in_thread
from rabbet._chat.toolbox import Toolbox, perform, result_of
from rabbet._errors import InvalidOutput
from rabbet._events import Finish, FinishReason, ToolResult
from rabbet._messages import ToolCall

_UNFINISHED = {
    "length": "the reply was cut off at its token limit",
    "cancelled": "the reply was cancelled",
    "tool_calls": "the reply ends in tool calls",
}
_INTERRUPTED = "Error: the call was interrupted while it ran, so it may or may not have taken effect."


class Exchange:
    """The turn's first `known` messages are those that the chat already has."""

    def __init__(self, backend: Backend, turn: Turn, toolbox: Toolbox, known: int, commit: Commit) -> None:
        self.reply: Reply | None = None
        self.ledger = Ledger(turn.messages, known, commit, keep_partial=turn.options.keep_partial)
        self._backend = backend
        self._turn = turn
        self._toolbox = toolbox
        self._rounds = Rounds()
        self._fold = Fold()
        self._mailbox = Mailbox()

    def steps(self) -> Steps[None]:
        try:
            reason = yield from self._converse()
            yield self._conclude(reason)
        finally:
            self.cancel()

    def cancel(self) -> None:
        self.ledger.abandon()
        self._mailbox.cancel()

    def _converse(self) -> Steps[FinishReason]:
        options = self._turn.options
        yield from self._run_functions()
        for done in count():
            reason = yield from self._generate(replace(self._turn, messages=(*self.ledger.messages,), options=options))
            if reason != "tool_calls" or done == options.max_tool_rounds:
                break
            yield from self._run_functions()
            if pending_calls(self.ledger.messages):
                break
            options = replace(options, tool_choice="auto")  # or a model that must call could never answer
        return reason

    def _generate(self, turn: Turn) -> Steps[FinishReason]:
        self._mailbox = mailbox = Mailbox()  # first, so that a cancel is either seen below or reaches this mailbox
        if self.ledger.abandoned:
            return "cancelled"
        answer = self.ledger.open_answer()
        yield from in_thread(lambda: self._backend.start(turn, mailbox))
        while not isinstance(written := (yield Wait(mailbox.get, mailbox.aget)), Finish):
            if not self.ledger.abandoned:
                answer.add(written)
                for event in self._rounds.join(written):
                    self._fold.add(event)
                    yield event
        self._rounds.end(written)
        self.ledger.close_answer()
        return written.reason

    def _run_functions(self) -> Steps[None]:
        for call in self._toolbox.runnable(pending_calls(self.ledger.messages)):
            if not self.ledger.abandoned and (event := (yield from self._run(call))):
                self._fold.add(event)
                yield event

    def _run(self, call: ToolCall) -> Steps[ToolResult | None]:
        work = yield from self._toolbox.admit(call)
        if isinstance(work, str):
            self.ledger.add_result(result_of(call, work))
            return ToolResult(call, work, failed=True)
        result = result_of(call, _INTERRUPTED)
        if not self.ledger.start_call():
            return None
        try:
            result, failed = yield from perform(call, work)
        finally:
            self.ledger.add_result(result)
        return ToolResult(call, result.text, failed=failed)

    def _conclude(self, reason: FinishReason) -> Finish:
        value, problem = self._judge(reason)
        if not self.ledger.complete():
            reason = "cancelled"
            value, problem = self._judge(reason)
        self._fold.add(finish := self._rounds.finish(reason))
        whole = self._fold.message()
        self.reply = Reply(
            text=whole.text,
            channels=whole.channels,
            finish_reason=reason,
            usage=finish.usage,
            tool_calls=() if reason == "cancelled" else tuple(self._fold.calls.values()),
            relaxed=finish.relaxed,
            dropped=finish.dropped,
            logprobs=tuple(self._fold.logprobs),
            new_messages=self.ledger.new_messages,
            _value=value,
            _problem=problem,
        )
        return finish

    def _judge(self, reason: FinishReason) -> tuple[Any, str]:
        """The last generation's value, or why there is none."""
        if not self._turn.schema:
            return None, "no schema was given, so the reply has no value"
        if reason in _UNFINISHED:
            return None, f"{_UNFINISHED[reason]}, so it has no value"
        try:
            return self._turn.schema._parse(self.ledger.messages[-1].text), ""
        except InvalidOutput as error:
            return None, str(error)
