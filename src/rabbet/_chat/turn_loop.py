"""The loop behind one `send`: the model generates, its calls run, and it generates again, until there is a reply.

Its generators yield events, and a `Wait` for whatever would block. So plain and async callers share it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

from rabbet._backends.backend import CHARACTERS_PER_TOKEN, Backend, EventQueue, Turn
from rabbet._chat.attempt import Attempt
from rabbet._chat.functions import CallContext
from rabbet._chat.history import Commit, HistoryTransaction, pending_calls
from rabbet._chat.reply import Accumulator, Reply, Rounds
from rabbet._chat.retry import RetryPolicy, can_enforce
from rabbet._chat.tools import Toolbox, result_of, run_call
from rabbet._chat.waits import Steps, Wait, in_thread
from rabbet._constraints.decoder import DeadEnd
from rabbet._core.errors import ContextOverflow, InvalidOutput, SchemaError
from rabbet._core.events import Event, Finish, OutputEvent, ToolResult, Usage
from rabbet._core.messages import ToolCall
from rabbet._core.options import Options
from rabbet._core.salt import salted
from rabbet._schemas.quotes.passages import Passages

_INTERRUPTED = "Error: the call was interrupted while it ran, so it may or may not have taken effect."
_LARGE_SCHEMA = ". Much of it is the schema: give --no-schema-in-prompt or include_schema_in_prompt=False"


class TurnLoop:
    """The turn's first `known` messages are those that the chat already has. `commit` takes the new history."""

    def __init__(
        self, backend: Backend, turn: Turn, toolbox: Toolbox, known: int, commit: Commit | None = None
    ) -> None:
        self.turn = turn
        self.reply: Reply | None = None
        self.history = HistoryTransaction(turn.messages, known, commit, keep_partial=turn.options.keep_partial)
        self.rounds = Rounds()
        self.reply_only = False  # nobody needs an event before its generation has ended
        self.append_only = False  # the reader cannot take text back, and must get none that may be retried
        self.client = ""
        self.generations = 0  # that the backend has begun
        self.on_generated: Callable[[], None] | None = None  # called at the end of each
        self._backend = backend
        self._toolbox = toolbox
        self._retries = RetryPolicy(turn, backend.capabilities)
        self._whole = Accumulator()  # of all rounds
        self._withheld: list[Event] | None = None  # from an append-only reader, until the attempt is accepted
        self._queue = EventQueue()

    def run(self) -> Steps[None]:
        options = self.turn.options
        try:
            self._backend.capabilities.check_support(self.turn)
            yield from self._run_tools()  # calls that an earlier reply left waiting
            for rounds in count():
                attempt = yield from self._answer(options)
                if attempt.finish.reason != "tool_calls" or rounds == options.max_tool_rounds:
                    break
                yield from self._run_tools()
                if pending_calls(self.history.messages):  # those are for the caller to run
                    break
                options = options.replace(tool_choice="auto")  # or a model that must call could never answer
            yield self._finish(attempt)
        finally:
            self.cancel()

    def _answer(self, options: Options) -> Steps[Attempt]:
        """One assistant message, in as many attempts as the retry policy allows."""
        while True:
            earlier = self._whole.copy()
            try:
                attempt = yield from self._generate(options)
            except SchemaError:
                if self._retries.give_up_grammar():
                    continue
                raise
            except ContextOverflow as error:
                if failure := self._retries.last_error:
                    raise InvalidOutput(f"{failure}, and the context has no room for a retry", failure.text) from error
                if self._schema_crowds(error.context):
                    error.advice = _LARGE_SCHEMA
                raise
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
        return attempt

    def _schema_crowds(self, context: int) -> bool:
        schema, options = self.turn.schema, self.turn.options
        if not (schema and options.include_schema_in_prompt and can_enforce(options, self._backend.capabilities)):
            return False
        return len(schema.compiled.instruction) // CHARACTERS_PER_TOKEN > context // 2

    def _generate(self, options: Options) -> Steps[Attempt]:
        """One attempt: starts the backend, and passes its events on until `Finish`."""
        # First, so that a cancel is either seen below or reaches this queue.
        self._queue = queue = EventQueue(
            buffered=self.reply_only and not options.keep_partial, on_end=self.on_generated
        )
        self._withheld = None
        if self.history.aborted:
            return Attempt(self.turn, Accumulator())
        turn = yield from in_thread(lambda: self._start(options, queue))
        attempt = Attempt(turn, self.history.open_answer())
        try:
            while not isinstance(event := (yield Wait(queue.get, queue.aget)), Finish):
                if not self.history.aborted:
                    yield from self._emit(attempt, attempt.take(event))
        except InvalidOutput as dead_end:
            rest = attempt.end(Finish("stop", dead_end.usage if isinstance(dead_end, DeadEnd) else Usage()), dead_end)
        else:
            rest = attempt.end(replace(event, reason="cancelled") if self.history.aborted else event)
        yield from self._emit(attempt, rest, last=True)
        return attempt

    def _start(self, options: Options, queue: EventQueue) -> Turn:
        retries = self._retries
        with salted(options.cache_salt):  # the stream sets it only while the generator runs
            turn = replace(retries.turn(self.history.messages, options), client=self.client)
            self._backend.start(turn, queue)
            self.generations += 1
            if self.append_only and (retries.last_error or retries.expects_retries):
                self._withheld = []
            elif self.append_only:
                retries.retries_forbidden = True
        return turn

    def _emit(self, attempt: Attempt, output: Sequence[OutputEvent], *, last: bool = False) -> Steps[None]:
        """Adds events to the reply, and yields them with the `ValueUpdate`s that they cause."""
        events: list[Event] = []
        with_values = not (self.reply_only or self.append_only)
        for each in output:
            for event in self.rounds.join(each):
                self._whole.add(event)
                events.append(event)
            events += attempt.updates(each) if with_values else ()
        events += attempt.updates(None) if last and with_values else ()
        if self._withheld is None:
            yield from events
        else:
            self._withheld += events

    def _finish(self, attempt: Attempt) -> Finish:
        """Commits the history, and makes the reply."""
        reason = attempt.finish.reason
        if not self.history.complete():
            reason, attempt = "cancelled", Attempt(self.turn, Accumulator())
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

    @property
    def prompt_usage(self) -> Usage:
        """Of the latest generation, as far as the backend knows it yet."""
        return self._queue.prompt_usage

    def cancel(self) -> None:
        self.history.abort()
        self._queue.cancel()

    def _run_tools(self) -> Steps[None]:
        for call in pending_calls(self.history.messages):
            runnable = call.name in self._toolbox.functions and not self.history.aborted
            if runnable and (event := (yield from self._run_tool(call))):
                self._whole.add(event)
                yield event

    def _run_tool(self, call: ToolCall) -> Steps[ToolResult | None]:
        messages = self.history.messages
        asked = max(index for index, message in enumerate(messages) if message.role == "assistant")
        passages, images = Passages.of(messages[:asked]), self._backend.capabilities.images
        context = CallContext(passages, self.turn.options.validation_context, images)
        work = yield from self._toolbox.admit(call, context)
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
