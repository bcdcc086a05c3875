"""One `send`: the model writes, its calls run, and it writes again, until there is a reply."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

from rabbet._backends.backend import Backend, EventQueue, Turn
from rabbet._chat.attempt import Attempt
from rabbet._chat.drivers import Steps, Wait, in_thread, with_salt
from rabbet._chat.history import Commit, HistoryTransaction, pending_calls
from rabbet._chat.reply import Fold, Reply
from rabbet._chat.retry import RetryPolicy
from rabbet._chat.rounds import Rounds
from rabbet._chat.tools import Toolbox, perform, result_of
from rabbet._constraints.decoder import DeadEnd
from rabbet._core.errors import ContextOverflow, InvalidOutput, SchemaError
from rabbet._core.events import Event, Finish, FinishReason, OutputEvent, ToolResult, Usage
from rabbet._core.messages import ToolCall
from rabbet._core.options import Options
from rabbet._core.salt import salted
from rabbet._schemas.quotes.passages import Passages

_INTERRUPTED = "Error: the call was interrupted while it ran, so it may or may not have taken effect."


class TurnLoop:
    """The turn's first `known` messages are those that the chat already has."""

    def __init__(self, backend: Backend, turn: Turn, toolbox: Toolbox, known: int, commit: Commit) -> None:
        self.reply: Reply | None = None
        self.ledger = HistoryTransaction(turn.messages, known, commit, keep_partial=turn.options.keep_partial)
        self.reads_values = True  # whether anybody would see a `ValueUpdate`
        self.reads_early = True  # whether anybody needs an event before its generation has ended
        self.irrevocable = False  # whether the reader cannot take text back, and must get none that may be retried
        self.client = ""
        self.generations = 0  # that the backend has begun
        self.on_written: Callable[[], None] | None = None  # hears of the end of each
        self._policy = RetryPolicy(turn, backend.capabilities)
        self._attempt = Attempt(turn, Fold())
        self._withheld: list[Event] | None = None
        self._backend = backend
        self._turn = turn
        self._toolbox = toolbox
        self.rounds = Rounds()
        self._fold = Fold()
        self._queue = EventQueue()

    def steps(self) -> Steps[None]:
        return with_salt(self._steps(), self._turn.options.cache_salt)

    def cancel(self) -> None:
        self.ledger.abandon()
        self._queue.cancel()

    def _steps(self) -> Steps[None]:
        try:
            reason = yield from self._converse()
            yield self._conclude(reason)
        finally:
            self.cancel()

    def _converse(self) -> Steps[FinishReason]:
        options = self._turn.options
        self._policy.check_support()
        yield from self._run_functions()
        for done in count():
            reason = yield from self._answer(options)
            if reason != "tool_calls" or done == options.max_tool_rounds:
                break
            yield from self._run_functions()
            if pending_calls(self.ledger.messages):
                break
            options = options.replace(tool_choice="auto")  # or a model that must call could never answer
        return reason

    def _answer(self, options: Options) -> Steps[FinishReason]:
        """One answer of the model's, in as many attempts as the policy allows."""
        while True:
            earlier = self._fold.copy()
            yield from self._generate(options)
            attempt = self._attempt
            if not attempt.verdict.failed or options.fallback == "raw" or self.ledger.abandoned:
                break
            self.ledger.discard_answer()
            self.rounds.discard(attempt.finish)
            self._fold = earlier
            yield self._policy.retry(attempt.answer, attempt.verdict)
            if not self.irrevocable:  # the reader has discarded the text of earlier rounds too
                yield from earlier.replay()
        self._policy.accept()
        self.rounds.end(attempt.finish)
        self.ledger.close_answer()
        yield from self._withheld or ()
        return attempt.finish.reason

    def _generate(self, options: Options) -> Steps[None]:
        try:
            yield from self._write(options)
        except SchemaError:
            if not self._policy.give_up_grammar():
                raise
            yield from self._generate(options)
        except ContextOverflow as error:
            if failure := self._policy.last_error:
                raise InvalidOutput(f"{failure}, and the context has no room for a retry", failure.text) from error
            raise

    def _write(self, options: Options) -> Steps[None]:
        # First, so that a cancel is either seen below or reaches this queue.
        self._queue = queue = EventQueue(prompt=self.reads_early or options.keep_partial, on_end=self.on_written)
        self._attempt, self._withheld = Attempt(self._turn, Fold()), None
        if self.ledger.abandoned:
            return
        turn = yield from in_thread(lambda: self._start(options, queue))
        self._attempt = attempt = Attempt(turn, self.ledger.open_answer())
        try:
            while not isinstance(written := (yield Wait(queue.get, queue.aget)), Finish):
                if not self.ledger.abandoned:
                    yield from self._pass_on(attempt.take(written))
        except InvalidOutput as dead_end:
            rest = attempt.end(Finish("stop", dead_end.usage if isinstance(dead_end, DeadEnd) else Usage()), dead_end)
        else:
            rest = attempt.end(replace(written, reason="cancelled") if self.ledger.abandoned else written)
        yield from self._pass_on(rest, last=True)

    def _start(self, options: Options, queue: EventQueue) -> Turn:
        policy = self._policy
        with salted(options.cache_salt):  # a `Wait` runs between the steps
            turn = replace(policy.turn(self.ledger.messages, options), client=self.client)
            self._backend.start(turn, queue)
            self.generations += 1
            if self.irrevocable and (policy.last_error or policy.expects_retries):
                self._withheld = []
            elif self.irrevocable:
                policy.retries_forbidden = True
        return turn

    def _pass_on(self, written: Sequence[OutputEvent], *, last: bool = False) -> Steps[None]:
        events: list[Event] = []
        for each in written:
            for event in self.rounds.join(each):
                self._fold.add(event)
                events.append(event)
            events += self._attempt.updates(each) if self.reads_values else ()
        events += self._attempt.updates(None) if last and self.reads_values else ()
        if self._withheld is None:
            yield from events
        else:
            self._withheld += events

    def _run_functions(self) -> Steps[None]:
        for call in self._toolbox.runnable(pending_calls(self.ledger.messages)):
            if not self.ledger.abandoned and (event := (yield from self._run(call))):
                self._fold.add(event)
                yield event

    def _run(self, call: ToolCall) -> Steps[ToolResult | None]:
        messages = self.ledger.messages
        asked = max(index for index, message in enumerate(messages) if message.role == "assistant")
        work = yield from self._toolbox.admit(call, Passages.of(messages[:asked]))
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
        attempt = self._attempt
        if not self.ledger.complete():
            reason, attempt = "cancelled", Attempt(self._turn, Fold())
        self._fold.add(finish := self.rounds.finish(reason))
        whole = self._fold.message()
        self.reply = Reply(
            text=whole.text,
            channels=whole.channels,
            finish_reason=reason,
            usage=finish.usage,
            tool_calls=() if reason == "cancelled" else tuple(self._fold.calls.values()),
            relaxed=finish.relaxed,
            closed=finish.closed,
            overruled=finish.overruled,
            sources=attempt.sources,
            confidence=attempt.confidence,
            dropped=finish.dropped,
            logprobs=tuple(self._fold.logprobs),
            new_messages=self.ledger.new_messages,
            timings=finish.timings,
            _value=attempt.verdict.value,
            problem=attempt.verdict.problem,
            failed=attempt.verdict.failed,
        )
        return finish
