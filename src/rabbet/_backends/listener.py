"""Takes a reply's tokens from the engine and posts them as events."""

from collections.abc import Iterable
from dataclasses import replace

from rabbet._backends.mailbox import Mailbox
from rabbet._backends.speech import Speech
from rabbet._constraints.steering import ANSWER
from rabbet._engine.sampler import Scores
from rabbet._events import Dropped, Finish, Logprob, Written
from rabbet._vocabulary import Vocabulary


class ReplyListener:
    """`drops_space`: SentencePiece opens a text with a space that is no part of it."""

    def __init__(
        self, vocabulary: Vocabulary, speech: Speech, mailbox: Mailbox, dropped: Dropped, *, drops_space: bool
    ) -> None:
        self._vocabulary = vocabulary
        self._speech = speech
        self._parser = speech.parser
        self._mailbox = mailbox
        self._dropped = dropped
        self._drops_space = drops_space
        self._heard = self._reasoning_tokens = 0
        self._logprobs: list[Logprob] = []  # of tokens that have given no event yet

    def hear(self, token: int, scores: Scores | None) -> bool:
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
        self._post(self._speech.mending.of(self._parser.feed([piece])))
        return not self._parser.stopped

    def dictate(self) -> list[int]:
        parser, speech = self._parser, self._speech
        over, late = (
            self._reasoning_tokens - speech.budget if parser.in_reasoning else -1,
            self._heard - speech.deadline,
        )
        if not parser.closer or max(over, late) < 0:
            return []
        closing = self._vocabulary.encode_pieces(self._vocabulary.parse(parser.closer))
        # A closer that the model has begun by itself, or half a character, gets a few tokens to end.
        waits = parser.holding and over < len(parser.closer) + 3 and late < len(closing) + 3
        return [] if waits else closing

    def finish(self, finish: Finish) -> None:
        parser, reason, mending, steering = self._parser, finish.reason, self._speech.mending, self._speech.steering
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
                    _timings=replace(finish._timings, compiling=self._speech.compiling),
                    _stopped_short=parser.stopped_short,
                    dropped=dropped,
                    _written=mending.written,
                    overruled=tuple(dict.fromkeys(steering.overruled.get(ANSWER, ()))) if steering else (),
                    relaxed=self._speech.relaxed,
                )
            ]
        )

    def fail(self, error: Exception) -> None:
        self._mailbox.put(error)

    def _post(self, events: Iterable[Written | Finish]) -> None:
        for event in events:
            if self._logprobs:
                event, self._logprobs = replace(event, logprobs=tuple(self._logprobs)), []
            self._mailbox.put(event)

    def _logprob(self, token: int, logprob: float) -> Logprob:
        piece = self._vocabulary.pieces[token]
        spelling = piece if isinstance(piece, bytes) else piece.text.encode()
        return Logprob(spelling.decode(errors="replace"), spelling, logprob)
