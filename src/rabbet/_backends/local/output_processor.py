"""Takes a reply's tokens from the engine and posts them as events."""

from collections.abc import Iterable
from dataclasses import replace

from rabbet._backends.backend import EventQueue
from rabbet._backends.local.output_plan import OutputPlan
from rabbet._constraints.guard_runner import ANSWER
from rabbet._core.events import Dropped, Finish, Logprob, OutputEvent
from rabbet._core.vocabulary import Vocabulary
from rabbet._engine.sampler import Scores


class ReplyProcessor:
    """`drops_space`: SentencePiece opens a text with a space that is no part of it."""

    def __init__(
        self, vocabulary: Vocabulary, plan: OutputPlan, queue: EventQueue, dropped: Dropped, *, drops_space: bool
    ) -> None:
        self._vocabulary = vocabulary
        self._plan = plan
        self._parser = plan.parser
        self._queue = queue
        self._dropped = dropped
        self._drops_space = drops_space
        self._heard = self._reasoning_tokens = 0
        self._logprobs: list[Logprob] = []  # of tokens that have given no event yet

    def process_token(self, token: int, scores: Scores | None) -> bool:
        if token in self._vocabulary.ends:
            return False
        piece = self._vocabulary.pieces[token]
        if self._drops_space and isinstance(piece, bytes):
            piece = piece.removeprefix(b" ")
        self._drops_space = False
        if scores:
            top = tuple(self._logprob(*alternative) for alternative in scores.top)
            self._logprobs.append(replace(self._logprob(token, scores.logprob), top=top))
        self._heard += 1
        self._reasoning_tokens += self._parser.in_reasoning
        self._post(self._plan.mending.of(self._parser.feed([piece])))
        return not self._parser.stopped

    def forced_tokens(self) -> list[int]:
        parser, plan = self._parser, self._plan
        over, late = (
            self._reasoning_tokens - plan.budget if parser.in_reasoning else -1,
            self._heard - plan.deadline,
        )
        if not parser.closer or max(over, late) < 0:
            return []
        closing = self._vocabulary.encode_pieces(self._vocabulary.parse(parser.closer))
        # A closer that the model has begun by itself, or half a character, gets a few tokens to end.
        waits = parser.holding and over < len(parser.closer) + 3 and late < len(closing) + 3
        return [] if waits else closing

    def finish(self, finish: Finish) -> None:
        parser, reason, mending, guard_plan = self._parser, finish.reason, self._plan.mending, self._plan.guard_plan
        self._post(mending.of(parser.finish(whole=reason == "stop")))
        self._post(mending.rest(whole=reason == "stop" or bool(finish.closed)))
        if parser.stopped or reason == "stop":
            reason = "length" if parser.cut else "tool_calls" if parser.calls else "stop"
        dropped = replace(self._dropped, tokens=self._dropped.tokens + finish.dropped.tokens)
        usage = replace(finish.usage, reasoning_tokens=self._reasoning_tokens)
        self._post(
            [
                replace(
                    finish,
                    reason=reason,
                    usage=usage,
                    timings=replace(finish.timings, compiling=self._plan.compiling),
                    stopped_short=parser.stopped_short,
                    dropped=dropped,
                    raw_answer=mending.written,
                    overruled=tuple(dict.fromkeys(guard_plan.overruled.get(ANSWER, ()))) if guard_plan else (),
                    relaxed=self._plan.relaxed,
                )
            ]
        )

    def fail(self, error: Exception) -> None:
        self._queue.put(error)

    def _post(self, events: Iterable[OutputEvent | Finish]) -> None:
        for event in events:
            if self._logprobs:
                event, self._logprobs = replace(event, logprobs=tuple(self._logprobs)), []
            self._queue.put(event)

    def _logprob(self, token: int, logprob: float) -> Logprob:
        piece = self._vocabulary.pieces[token]
        spelling = piece if isinstance(piece, bytes) else piece.text.encode()
        return Logprob(spelling.decode(errors="replace"), spelling, logprob)
