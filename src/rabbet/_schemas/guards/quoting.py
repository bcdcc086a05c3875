"""Holds a string to the user's text while it is written."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast
from weakref import WeakKeyDictionary

import numpy as np

from rabbet._constraints.guard import Guard
from rabbet._constraints.matcher import Mask, Matchers
from rabbet._core.vocabulary import Vocabulary
from rabbet._schemas.compiler.rules import Text
from rabbet._schemas.formats import matches
from rabbet._schemas.guards.values import Invented
from rabbet._schemas.quotes.cursor import Cursor
from rabbet._schemas.quotes.passages import Passages
from rabbet._schemas.shapes import Shape

if TYPE_CHECKING:
    from rabbet._schemas.guards.tracker import Tracker

_DELIMITERS: WeakKeyDictionary[Vocabulary, Mask] = WeakKeyDictionary()


def passage(string: str, shape: Shape, passages: Passages) -> str:
    """The string, or the passage that it is a careless copy of if it must be one, or else the string as `Invented`."""
    if string in passages or string in shape.words:
        return string
    nearest = passages.nearest(string) if shape.only_quotes else None
    return nearest if nearest and any(_fits(nearest, text) for text in shape.texts) else Invented(string)


@dataclass(frozen=True)
class Copying:
    """A `Restriction` to the tokens that go on with a passage, or end it."""

    passages: Passages
    lexemes: int  # before the string

    def mask(self, matchers: Matchers, guard: Guard, *, first: bool, verbatim: bool) -> Mask | None:
        at = cast("Tracker", guard)
        if at.lexemes > self.lexemes or (at.in_string and at.lexemes < self.lexemes):
            return None
        if not verbatim and not (first and at.in_string):  # the guard may lag behind the tokens
            return None
        marks = 3 if at.lexeme == "key" else 2
        cursor = at.cursor and at.cursor.feed(at.tail) if at.in_string else Cursor.start(self.passages.folded, marks)
        if not cursor:
            return None
        allowed = cursor.without_padding().mask(matchers.vocabulary)
        return allowed if verbatim else allowed | _delimiters(matchers.vocabulary)


def _delimiters(vocabulary: Vocabulary) -> Mask:
    """The tokens that may end a string in some notation."""
    if vocabulary not in _DELIMITERS:
        ends = [not isinstance(piece, bytes) or piece[:1] in b"\n\"'<[" for piece in vocabulary.pieces]
        _DELIMITERS[vocabulary] = np.array(ends)
    return _DELIMITERS[vocabulary]


def _fits(string: str, text: Text) -> bool:
    counted = text.least <= len(string) and (text.most is None or len(string) <= text.most)
    return counted and string not in text.excluded and all(matches(pattern, string) for pattern in text.patterns)
