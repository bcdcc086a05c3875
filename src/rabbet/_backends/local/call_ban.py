"""Keeps calls out of a reply in which they are ruled out.

A grammar could refuse only the last character of a call's markup, and would leave the rest. So text that may become
markup waits. If it does, it is taken back, and the model goes on in words from where it began.
"""

from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Self

from rabbet._constraints.guard import Guard, Restriction, Violation
from rabbet._constraints.guard_runner import ValueStart
from rabbet._constraints.matcher import Mask, Matchers
from rabbet._core.events import ChannelDelta, TextDelta
from rabbet._core.messages import REASONING
from rabbet._core.vocabulary import Piece, Special, Vocabulary
from rabbet._dialects.call_markup import ENDS, OPENS, CallMarkup, call_markup, opening_tokens
from rabbet._dialects.layout import Layout
from rabbet._dialects.parser.stream import Parser

_PROSE = -2  # in place of a call's index
_CAUSE = "the model only writes calls, which tool_choice rules out"


@dataclass(frozen=True, eq=False)
class CallBan:
    """What is ruled out in one turn's layout."""

    later: CallMarkup
    first: CallMarkup  # while the reply has no text
    tokens: frozenset[Special]

    @classmethod
    def of(cls, vocabulary: Vocabulary, layout: Layout) -> Self:
        later = call_markup(vocabulary, layout, in_json=layout.answers_in_json)
        first = later if layout.answers_in_json else call_markup(vocabulary, layout, first=True)
        return cls(later, first, frozenset(opening_tokens(vocabulary, layout)))


@dataclass(frozen=True)
class _Words:
    """In place of a call: a word that begins no markup, or the end of a reply that has text."""

    ban: CallBan
    may_end: bool

    def mask(self, matchers: Matchers, guard: Guard, *, first: bool, verbatim: bool) -> Mask | None:
        if not first:
            return None
        letters, vocabulary = r"A-Za-z\x{C0}-\x{10FFFF}", matchers.vocabulary
        initials = "".join(sorted(filter(str.isalpha, self.ban.later.initials)))
        allowed = matchers.start(f"start: / ?[[{letters}]&&[^ {initials}]][{letters}]*/").mask()
        allowed[vocabulary.blanks] = False
        allowed[[token.id for token in vocabulary.specials.values() if token not in self.ban.tokens]] = self.may_end
        allowed[list(vocabulary.ends)] = self.may_end
        return allowed


@dataclass(frozen=True)
class _NoTag:
    """In place of a token that had other text before the markup, which the model may keep."""

    def mask(self, matchers: Matchers, guard: Guard, *, first: bool, verbatim: bool) -> Mask | None:
        return matchers.start("start: /[^<]+/").mask() if first else None


@dataclass(frozen=True)
class ProseGuard:
    """Follows prose for as long as it may be markup."""

    ban: CallBan
    has_text: bool = True
    settled: int = 0
    held: bytes = b""
    token_starts: frozenset[int] = frozenset()  # of the held text, not counting whitespace

    in_string = True  # so that nothing is forced
    content = 0
    likely = certain = b""
    overruled: tuple[str, ...] = ()

    @property
    def complete(self) -> bool:
        return not self.held

    def feed(self, text: bytes) -> Self | Violation:
        markup, held = self.ban.later if self.has_text or self.settled else self.ban.first, self.held + text
        end = self.settled + len(held)
        starts = self.token_starts | {end - len(text), end - len(text.lstrip())}
        if found := markup.whole.search(held):
            start = self.settled + found.start()
            return Violation(
                start, _CAUSE, restriction=_Words(self.ban, self.has_text) if start in starts else _NoTag()
            )
        settled = self.settled + begun.start() if (begun := markup.begun.search(held)) else end
        kept = frozenset(start for start in starts if settled <= start < end)
        return replace(self, settled=settled, held=held[settled - self.settled :], token_starts=kept)

    def note_refusal(self, wanted: bytes, *, lagging: bool) -> Self:
        return self

    def end(self) -> None:
        return None


class ProseFinder:
    """Opens a guard wherever the reply's text may begin a call. Reasoning and channels are free."""

    def __init__(self, vocabulary: Vocabulary, layout: Layout, ban: CallBan, *, has_text: bool) -> None:
        self._vocabulary = vocabulary
        self._parser = Parser(vocabulary, layout)
        self._ban = ban
        self._has_text = has_text
        self._guard: ProseGuard | None = None

    def read(self, piece: Piece) -> list[ValueStart | bytes]:
        parser, text, found = self._parser, self._bytes_of(piece), list[ValueStart | bytes]()
        in_text, has_text = not parser.closer, self._has_text or parser.holding
        events = [] if text == ENDS else parser.feed([piece])
        texts = [
            e for e in events if isinstance(e, TextDelta) or (isinstance(e, ChannelDelta) and e.channel != REASONING)
        ]
        self._has_text = self._has_text or any(event.text.strip() for event in texts)
        if not self._guard:
            if not (in_text or (texts and not parser.closer)):
                return []
            self._guard = ProseGuard(self._ban, has_text)
            found.append(ValueStart(self._guard, _PROSE, verbatim=False))
        after = self._guard.feed(text)
        self._guard = None if isinstance(after, Violation) or after.complete else after
        return [] if found and not (self._guard or isinstance(after, Violation)) else [*found, text]

    def likely_markup(self) -> list[int]:
        return self._vocabulary.encode_pieces(self._parser.propose())

    def _bytes_of(self, piece: Piece) -> bytes:
        if isinstance(piece, bytes):
            return piece
        return ENDS if piece.id in self._vocabulary.ends else piece.text.encode() + OPENS * (piece in self._ban.tokens)


@dataclass(frozen=True)
class AnswerGuard:
    """A schema's guard, which also keeps calls out of the answer's strings."""

    schema: Guard
    prose: ProseGuard

    @property
    def settled(self) -> int:
        return min(self.schema.settled, self.prose.settled)

    complete = property(attrgetter("schema.complete"))
    in_string = property(attrgetter("schema.in_string"))
    content = property(attrgetter("schema.content"))
    likely = property(attrgetter("schema.likely"))
    certain = property(attrgetter("schema.certain"))
    overruled = property(attrgetter("schema.overruled"))

    def feed(self, text: bytes) -> "AnswerGuard | Violation":
        schema, prose = self.schema.feed(text), self.prose.feed(text)
        if isinstance(schema, Violation):
            return _passed_on(schema)
        return replace(prose, restriction=_NoTag()) if isinstance(prose, Violation) else AnswerGuard(schema, prose)

    def note_refusal(self, wanted: bytes, *, lagging: bool) -> "AnswerGuard":
        return replace(self, schema=self.schema.note_refusal(wanted, lagging=lagging))

    def end(self) -> Violation | None:
        return _passed_on(violation) if (violation := self.schema.end()) else None


@dataclass(frozen=True)
class _OfSchema:
    restriction: Restriction

    def mask(self, matchers: Matchers, guard: Guard, *, first: bool, verbatim: bool) -> Mask | None:
        assert isinstance(guard, AnswerGuard)
        return self.restriction.mask(matchers, guard.schema, first=first, verbatim=verbatim)


def _passed_on(violation: Violation) -> Violation:
    return replace(violation, restriction=_OfSchema(violation.restriction)) if violation.restriction else violation
