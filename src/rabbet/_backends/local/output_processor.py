"""Takes a reply's tokens on the engine's thread, parses them into events, and puts those in the reader's queue."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace

from rabbet._backends.backend import EventQueue, Turn
from rabbet._backends.local.output_plan import OutputPlan
from rabbet._backends.local.prompt import TokenizedPrompt
from rabbet._constraints.guard_runner import ANSWER
from rabbet._core.events import (
    Finish,
    Logprob,
    OutputEvent,
    TextDelta,
    ToolCallDelta,
    ToolCallEnd,
    ToolCallStart,
)
from rabbet._core.vocabulary import Vocabulary
from rabbet._engine.sampler import Scores
from rabbet._schemas.arguments import arguments_of
from rabbet._schemas.guards.repair import Repairer


class ReplyProcessor:
    """`drops_space`: SentencePiece opens a text with a space that is no part of it."""

    def __init__(
        self, vocabulary: Vocabulary, plan: OutputPlan, prompt: TokenizedPrompt, queue: EventQueue, *, drops_space: bool
    ) -> None:
        self._vocabulary = vocabulary
        self._plan = plan
        self._parser = plan.parser
        self._queue = queue
        self._dropped = prompt.dropped
        self._stops = prompt.turn.options.stop  # without the template's own
        self._repair = _NearMissRepair(plan, prompt.turn)
        self._drops_space = drops_space
        self._tokens = self._reasoning_tokens = 0
        self._logprobs: list[Logprob] = []  # of tokens that have given no event yet

    def process_token(self, token: int, scores: Scores | None) -> bool:
        """False ends the reply."""
        if token in self._vocabulary.ends:
            return False
        piece = self._vocabulary.pieces[token]
        if self._drops_space and isinstance(piece, bytes):
            piece = piece.removeprefix(b" ")
        self._drops_space = False
        if scores:
            top = tuple(self._logprob(*alternative) for alternative in scores.top)
            self._logprobs.append(replace(self._logprob(token, scores.logprob), top=top))
        self._tokens += 1
        self._reasoning_tokens += self._parser.in_reasoning
        events = self._parser.feed([piece])
        self._post(self._repair.of(events))
        return not self._parser.stopped

    def forced_tokens(self) -> list[int]:
        """The delimiter that closes reasoning or a channel, once its budget is spent."""
        parser, plan = self._parser, self._plan
        over, late = (
            self._reasoning_tokens - plan.reasoning_budget if parser.in_reasoning else -1,
            self._tokens - plan.deadline,
        )
        if not parser.closer or max(over, late) < 0:
            return []
        closing = self._vocabulary.encode_markup(parser.closer)
        # A closer that the model has begun by itself, or half a character, gets a few tokens to end.
        waits = parser.holding and over < len(parser.closer) + 3 and late < len(closing) + 3
        return [] if waits else closing

    def finish(self, finish: Finish) -> None:
        parser, reason, repair, guard_plan = self._parser, finish.reason, self._repair, self._plan.guard_plan
        self._post(repair.of(parser.finish(whole=reason == "stop")))
        self._post(repair.rest(whole=reason == "stop" or bool(finish.closed)))
        if parser.stopped or reason == "stop":
            reason = "length" if parser.cut else "tool_calls" if parser.calls else "stop"
        finish = replace(
            finish,
            reason=reason,
            usage=replace(finish.usage, reasoning_tokens=self._reasoning_tokens),
            timings=replace(finish.timings, compiling=self._plan.compile_seconds),
            stopped_short=parser.stopped_short,
            stop_string=parser.stop_string if parser.stop_string in self._stops else None,
            dropped=replace(self._dropped, tokens=self._dropped.tokens + finish.dropped.tokens),
            raw_answer="".join(repair.written),
            overruled=tuple(dict.fromkeys(guard_plan.overruled.get(ANSWER, ()))) if guard_plan else (),
            relaxed=self._plan.relaxed,
        )
        self._post([finish])

    def fail(self, error: Exception) -> None:
        self._queue.put(error)

    def _post(self, events: Iterable[OutputEvent | Finish]) -> None:
        for event in events:
            if self._logprobs:
                event, self._logprobs = replace(event, logprobs=tuple(self._logprobs)), []
            self._queue.put(event)

    def _logprob(self, token: int, logprob: float) -> Logprob:
        piece = self._vocabulary.pieces[token]
        data = piece if isinstance(piece, bytes) else piece.text.encode()
        return Logprob(data.decode(errors="replace"), data, logprob)


class _NearMissRepair:
    """Puts the near misses of a JSON answer and of calls right, such as `"36"` for 36. Other events pass through."""

    def __init__(self, plan: OutputPlan, turn: Turn) -> None:
        self._answer = plan.repairer
        self._tools = {tool.name: tool for tool in turn.tools}
        self._passages = turn.passages
        self._overruled = plan.guard_plan.overruled if plan.guard_plan else {}  # by call, kept up to date
        self._call: Repairer | None = None
        self._arguments: list[str] = []
        self.written: list[str] = []  # the answer as the model wrote it

    def of(self, events: Iterable[OutputEvent]) -> Iterator[OutputEvent]:
        for event in events:
            if isinstance(event, TextDelta) and self._answer:
                self.written.append(event.text)
                yield from _text(self._answer.feed(event.text))
            elif isinstance(event, ToolCallDelta) and self._call:
                yield from self._delta(event.index, self._call.feed(event.text))
            elif isinstance(event, ToolCallEnd) and self._call:
                yield from self._delta(event.index, self._call.finish(whole=False))
                text, overruled = "".join(self._arguments), self._overruled.get(event.index, ())
                arguments = json.loads(text) if event.call.complete else {}
                yield replace(event, call=replace(event.call, arguments=arguments, overruled=overruled, text=text))
            else:
                if isinstance(event, ToolCallStart):
                    shape = arguments_of(self._tools[event.name]).decoder.shape
                    self._call, self._arguments = Repairer(shape, self._passages), []
                yield event

    def rest(self, *, whole: bool) -> list[OutputEvent]:
        return _text(self._answer.finish(whole=whole) if self._answer else "")

    def _delta(self, index: int, text: str) -> list[OutputEvent]:
        self._arguments.append(text)
        return [ToolCallDelta(index, text)] if text else []


def _text(text: str) -> list[OutputEvent]:
    return [TextDelta(text)] if text else []
