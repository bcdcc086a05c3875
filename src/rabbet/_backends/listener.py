"""Takes a reply's tokens from the engine and posts them as events."""

from dataclasses import replace

from rabbet._backends.mailbox import Mailbox
from rabbet._dialects.parser import Parser
from rabbet._engine.sampler import Scores
from rabbet._events import Dropped, Event, Finish, FinishReason, Logprob, Usage
from rabbet._vocabulary import Vocabulary


class ReplyListener:
    """`drops_space`: SentencePiece opens a text with a space that is no part of it."""

    def __init__(
        self, vocabulary: Vocabulary, parser: Parser, mailbox: Mailbox, dropped: Dropped, *, drops_space: bool
    ) -> None:
        self._pieces = vocabulary.pieces
        self._parser = parser
        self._mailbox = mailbox
        self._dropped = dropped
        self._drops_space = drops_space
        self._logprobs: list[Logprob] = []  # of tokens that have given no event yet

    def hear(self, token: int, scores: Scores | None) -> bool:
        piece = self._pieces[token]
        if self._drops_space and isinstance(piece, bytes):
            piece = piece.removeprefix(b" ")
        self._drops_space = False
        if scores:
            top = tuple(self._logprob(*alternative) for alternative in scores.top)
            self._logprobs.append(replace(self._logprob(token, scores.logprob), top=top))
        self._post(self._parser.feed([piece]))
        return not self._parser.stopped

    def finish(self, reason: FinishReason, usage: Usage, slid: int) -> None:
        self._post(self._parser.finish())
        dropped = replace(self._dropped, tokens=self._dropped.tokens + slid)
        self._post([Finish("stop" if self._parser.stopped else reason, usage, dropped=dropped)])

    def fail(self, error: Exception) -> None:
        self._mailbox.put(error)

    def _post(self, events: list[Event]) -> None:
        for event in events:
            if self._logprobs:
                event, self._logprobs = replace(event, logprobs=tuple(self._logprobs)), []
            self._mailbox.put(event)

    def _logprob(self, token: int, logprob: float) -> Logprob:
        piece = self._pieces[token]
        spelling = piece if isinstance(piece, bytes) else piece.text.encode()
        return Logprob(spelling.decode(errors="replace"), spelling, logprob)
