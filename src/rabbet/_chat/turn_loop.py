"""The loop behind one `send`: the model generates, its calls run, and it generates again, until there is a reply.

Its generators yield events, and a `Wait` for whatever would block. So plain and async callers share it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

from rabbet._backends.backend import Backend, EventQueue, Turn
from rabbet._chat.attempt import Attempt
from rabbet._chat.drivers import Steps, Wait, in_thread, with_salt
from rabbet._chat.history import Commit, HistoryTransaction, pending_calls
from rabbet._chat.reply import Accumulator, Reply, Rounds
from rabbet._chat.retry import RetryPolicy
from rabbet._chat.tools import Toolbox, result_of, run_call
from rabbet._constraints.decoder import DeadEnd
from rabbet._core.errors import ContextOverflow, InvalidOutput, SchemaError
from rabbet._core.events import Event, Finish, FinishReason, OutputEvent, ToolResult, Usage
from rabbet._core.messages import ToolCall
from rabbet._core.options import Options
from rabbet._core.salt import salted
from rabbet._schemas.quotes.passages import Passages

_INTERRUPTED = "Error: the call was interrupted while it ran, so it may or may not have taken effect."


class TurnLoop:
    """The turn's first `known` messages are those that the chat already has. `commit` takes the new history."""

    def __init__(
        self, backend: Backend, turn: Turn, toolbox: Toolbox, known: int, commit: Commit | None = None
    ) -> None:
        self.reply: Reply | None = None
        self.history = HistoryTransaction(turn.messages, known, commit, keep_partial=turn.options.keep_partial)
        self.rounds = Rounds()
        self.reply_only = False  # nobody needs an event before its generation has ended
        self.append_only = False  # the reader cannot take text back, and must get none that may be retried
        self.client = ""
        self.generations = 0  # that the backend has begun
        self.on_generated: Callable[[], None] | None = None  # called at the end of each
        self._backend = backend
        self._turn = turn
        self._toolbox = toolbox
        self._retries = RetryPolicy(turn, backend.capabilities)
        self._attempt = Attempt(turn, Accumulator())
        self._whole = Accumulator()  # of all rounds
        self._withheld: list[Event] | None = None
        self._queue = EventQueue()

    def steps(self) -> Steps[None]:
        return with_salt(self._run(), self._turn.options.cache_salt)

    def cancel(self) -> None:
        self.history.abort()
        self._queue.cancel()

    def _run(self) -> Steps[None]:
        options = self._turn.options
        try:
            self._retries.check_support()
            yield from self._run_tools()  # calls that an earlier reply left waiting
            for rounds in count():
                reason = yield from self._answer(options)
                if reason != "tool_calls" or rounds == options.max_tool_rounds:
                    break
                yield from self._run_tools()
                if pending_calls(self.history.messages):  # those are for the caller to run
                    break
                options = options.replace(tool_choice="auto")  # or a model that must call could never answer
            yield self._finish(reason)
        finally:
            self.cancel()

    def _answer(self, options: Options) -> Steps[FinishReason]:
        """One assistant message, in as many attempts as the retry policy allows."""
        while True:
            earlier = self._whole.copy()
            try:
                yield from self._generate(options)
            except SchemaError:
                if self._retries.give_up_grammar():
                    continue
                raise
            except ContextOverflow as error:
                if failure := self._retries.last_error:
                    raise InvalidOutput(f"{failure}, and the context has no room for a retry", failure.text) from error
                raise
            attempt = self._attempt
            if not attempt.validation.failed or options.fallback == "raw" or self.history.aborted:
                break
            self.history.discard_answer()
            self.rounds.discard(attempt.finish)
            self._whole = earlier
            yield self._retries.retry(attempt.message, attempt.validation)
            if not self.append_only:  # the reader has discarded the text of earlier rounds too
                yield from earlier.replay()
        self._retries.accept()
        self.rounds.end(attempt.finish)
        self.history.close_answer()
        yield from self._withheld or ()
        return attempt.finish.reason

    def _generate(self, options: Options) -> Steps[None]:
        """One attempt: starts the backend, and passes its events on until `Finish`."""
        # First, so that a cancel is either seen below or reaches this queue.
        self._queue = queue = EventQueue(
            buffered=self.reply_only and not options.keep_partial, on_end=self.on_generated
        )
        self._attempt, self._withheld = Attempt(self._turn, Accumulator()), None
        if self.history.aborted:
            return
        turn = yield from in_thread(lambda: self._start(options, queue))
        self._attempt = attempt = Attempt(turn, self.history.open_answer())
        try:
            while not isinstance(event := (yield Wait(queue.get, queue.aget)), Finish):
                if not self.history.aborted:
                    yield from self._emit(attempt.take(event))
        except InvalidOutput as dead_end:
            rest = attempt.end(Finish("stop", dead_end.usage if isinstance(dead_end, DeadEnd) else Usage()), dead_end)
        else:
            rest = attempt.end(replace(event, reason="cancelled") if self.history.aborted else event)
        yield from self._emit(rest, last=True)

    def _start(self, options: Options, queue: EventQueue) -> Turn:
        retries = self._retries
        with salted(options.cache_salt):  # a `Wait` runs between the steps
            turn = replace(retries.turn(self.history.messages, options), client=self.client)
            self._backend.start(turn, queue)
            self.generations += 1
            if self.append_only and (retries.last_error or retries.expects_retries):
                self._withheld = []
            elif self.append_only:
                retries.retries_forbidden = True
        return turn

    def _emit(self, output: Sequence[OutputEvent], *, last: bool = False) -> Steps[None]:
        """Adds events to the reply, and yields them with the `ValueUpdate`s that they cause."""
        events: list[Event] = []
        with_values = not (self.reply_only or self.append_only)
        for each in output:
            for event in self.rounds.join(each):
                self._whole.add(event)
                events.append(event)
            events += self._attempt.updates(each) if with_values else ()
        events += self._attempt.updates(None) if last and with_values else ()
        if self._withheld is None:
            yield from events
        else:
            self._withheld += events

    def _run_tools(self) -> Steps[None]:
        for call in pending_calls(self.history.messages):
            runnable = call.name in self._toolbox.functions and not self.history.aborted
            if runnable and (event := (yield from self._run_tool(call))):
                self._whole.add(event)
                yield event

    def _run_tool(self, call: ToolCall) -> Steps[ToolResult | None]:
        messages = self.history.messages
        asked = max(index for index, message in enumerate(messages) if message.role == "assistant")
        work = yield from self._toolbox.admit(call, Passages.of(messages[:asked]))
        if isinstance(work, str):
            self.history.add_result(result_of(call, work))
            return ToolResult(call, work, failed=True)
        result = result_of(call, _INTERRUPTED)
        if not self.history.start_call():
            return None
        try:
            result, failed = yield from run_call(call, work)
        finally:
            self.history.add_result(result)
        return ToolResult(call, result.text, failed=failed)

    def _finish(self, reason: FinishReason) -> Finish:
        """Commits the history, and makes the reply."""
        attempt = self._attempt
        if not self.history.complete():
            reason, attempt = "cancelled", Attempt(self._turn, Accumulator())
        self._whole.add(finish := self.rounds.finish(reason))
        message = self._whole.message()
        self.reply = Reply(
            text=message.text,
            channels=message.channels,
            finish_reason=reason,
            usage=finish.usage,
            tool_calls=() if reason == "cancelled" else tuple(self._whole.calls.values()),
            relaxed=finish.relaxed,
            closed=finish.closed,
            overruled=finish.overruled,
            sources=attempt.sources,
            confidence=attempt.confidence,
            dropped=finish.dropped,
            logprobs=tuple(self._whole.logprobs),
            new_messages=self.history.new_messages,
            timings=finish.timings,
            _value=attempt.validation.value,
            problem=attempt.validation.problem,
            failed=attempt.validation.failed,
        )
        return finish
