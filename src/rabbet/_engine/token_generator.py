"""Chooses one reply's tokens: from the logits, by dictation, or as a guess."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from rabbet._constraints.decoder import ConstrainedDecoder, DeadEnd
from rabbet._core.events import FinishReason
from rabbet._engine.request import Request
from rabbet._engine.runtime import Logits, Runtime
from rabbet._engine.sampler import Sampler, Scores, score
from rabbet._engine.speculative.drafter import Drafter, Offer
from rabbet._engine.speculative.lessons import Lessons
from rabbet._engine.speculative.prediction import Prediction
from rabbet._engine.speculative.sources import Sources
from rabbet._engine.transcript import Transcript


@dataclass(slots=True)
class Written:
    token: int
    scores: Scores | None
    forced: bool
    drafted: bool = False


class TokenGenerator:
    """The course may run ahead of what is written: with logprobs, a dictated token waits for its logits."""

    def __init__(self, request: Request, transcript: Transcript, runtime: Runtime) -> None:
        self.transcript = transcript
        self.reason: FinishReason | None = None
        self.reachable = 0  # what was written before this has left a sliding window
        self.dead_end: DeadEnd | None = None
        self.written: list[Written] = []
        self.shortest = len(transcript)  # the least that the transcript has been, since its owner last set this
        self.course = ConstrainedDecoder(runtime.vocabulary, request.matcher, request.guard_plan)
        self._request = request
        self._ends = runtime.vocabulary.ends
        self._context = runtime.capacity.context
        # A sliding window never fills up, so something else has to end a reply that goes on and on.
        self._max_tokens = request.max_tokens or self._context
        self._sampler = Sampler(request.sampling, request.prompt, runtime.vocabulary.suppressed, request.next_sampling)
        self._runtime = runtime
        self._drafter: Drafter | None = None
        predicted = transcript.of(request.prediction)
        self._prediction = Prediction(Sources(predicted, runtime.vocabulary.encode, 0)) if predicted else None
        self._due = b""  # what the grammar dictated when the last token was chosen
        self._heard = 0

    def resume(self, transcript: Transcript, cached: int, lessons: Lessons) -> None:
        """Goes on in a transcript that has its place in the cache."""
        self.transcript, self.shortest = transcript, len(transcript)
        runtime, prompt_end = self._runtime, transcript.offsets[max(0, len(transcript) - len(self.written))]
        sources = Sources(transcript, runtime.vocabulary.encode, prompt_end)
        if self._drafter:
            self._drafter.restart(sources)
        elif not runtime.capacity.recurrent:  # such state cannot take a wrong guess back
            # What the cache lacked is this request's own text, where its values are likeliest to be.
            self._drafter = Drafter(
                runtime.vocabulary,
                runtime.capacity.costs,
                sources,
                lessons,
                transcript.offsets[cached],
                self._prediction,
            )
        self.follow()

    def end(self) -> None:
        self.release(0 if self.dead_end else len(self.written))
        if self._drafter and self.course.finished:
            self._drafter.close_value()

    def ahead(self, offer: Offer) -> list[list[int]]:
        """Runs of tokens to feed after the transcript, each of which saves a pass if it proves right."""
        tokens = min(offer.tokens, self._room() - 1)
        if owed := self.course.tokens[len(self.written) :]:
            return [[token] for token in owed[: min(tokens, offer.rows)]]
        if not self._drafter or tokens < 1:
            return []
        runs = self._drafter.propose(self.course, self.course.guess(), replace(offer, tokens=tokens))
        return runs if self._request.logprobs is None else [[token] for run in runs for token in run][: offer.rows]

    def write_next(self, logits: Logits) -> None:
        owed = len(self.course.tokens) > len(self.written)
        if not owed:
            with self._until_dead_end():
                self._choose(logits)
        if not self._take_back() and not self.reason and len(self.course.tokens) > len(self.written):
            token, alternatives = self.course.tokens[len(self.written)], self._request.logprobs
            alike = self._ends if token in self._ends else {token}
            self._write(None if alternatives is None else score(logits, alike, alternatives), forced=owed)
        self.follow()

    def follow(self) -> None:
        """Writes what is dictated. It rides in the next batch, and costs no pass of its own."""
        course = self.course
        while not self.reason:
            if len(course.tokens) > len(self.written):
                if self._request.logprobs is not None:
                    return
                self._write(None, forced=True)
            elif course.finished:
                self.reason = "stop" if course.closed is None else "length"
            elif not self._room():
                if self._request.window_head is not None and len(self.written) < self._max_tokens:
                    return
                with self._until_dead_end():
                    self.reason = None if course.close() else "length"
            elif forced := self._dictated():
                with self._until_dead_end():
                    all(course.add(token, chosen=False) for token in forced)
            else:
                return
            self._take_back()

    def release(self, count: int) -> None:
        while self._heard < count:
            written, self._heard = self.written[self._heard], self._heard + 1
            if not self._request.output_processor.process_token(written.token, written.scores):
                self.reason = "stop"
                del self.written[self._heard :]
                return

    @contextmanager
    def _until_dead_end(self) -> Iterator[None]:
        """It ends the reply in the ordinary way, so that a retry finds the prompt in the cache."""
        try:
            yield
        except DeadEnd as error:
            self.dead_end, self.reason = error, "stop"

    def _choose(self, logits: Logits) -> None:
        course, position = self.course, len(self.written)
        favourite = int(logits.argmax()) if self._request.guard_plan else None
        while len(course.tokens) == position and not course.finished and course.lowest >= position:
            self._due = course.due()
            mask = course.mask(favourite)
            if (token := self._sampler.pick(logits, mask)) is None:
                course.back_up()
            else:
                course.add(
                    token,
                    chosen=True,
                    wanted=None if mask is None or favourite is None or mask[favourite] else favourite,
                )

    def _write(self, scores: Scores | None, *, forced: bool) -> None:
        token = self.course.tokens[len(self.written)]
        self.written.append(Written(token, scores, forced))
        self._sampler.note(token)
        self.transcript.extend([token])
        if self._drafter:
            self._drafter.observe(token, self._due, chosen=not forced)
        self.release(min(self.course.settled, len(self.written)))
        if token in self._ends:
            self.reason = "stop"

    def _take_back(self) -> bool:
        lowest, self.course.lowest = self.course.lowest, len(self.course.tokens)
        if lowest < self.reachable:
            self.dead_end, self.reason = DeadEnd("the reply would have to go back further than its window"), "stop"
            return True
        if gone := self.written[lowest:]:
            self._sampler.forget([written.token for written in gone])
            self.transcript.truncate(len(self.transcript) - len(gone))
            self.shortest = min(self.shortest, len(self.transcript))
            if self._drafter:
                self._drafter.restart()
            del self.written[lowest:]
        return bool(gone)

    def _dictated(self) -> list[int]:
        tokens, matcher = self._request.output_processor.forced_tokens(), self.course.matcher
        if matcher and not (tokens and matcher.allows(tokens) == len(tokens)):
            tokens = self.course.forced()
        return tokens[: self._room()]

    def _room(self) -> int:
        return min(self._context - len(self.transcript), self._max_tokens - len(self.written))
