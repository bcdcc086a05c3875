"""The user's text, and where strings stand in it."""

import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from rabbet._core.messages import Message, Source
from rabbet._json.pointers import step
from rabbet._schemas.quotes.folding import FoldedText, is_wide
from rabbet._schemas.quotes.suffixes import Numbers, SuffixArray, by_character

_SCANS = 256  # of the whole text, which cost about as much as to index it


class Passages:
    """`texts` has one entry for each message. Nothing is read until it is needed."""

    def __init__(self, texts: Sequence[str] = ()) -> None:
        self.texts = texts
        self._found: dict[str, Numbers] = {}
        self._scans = 0.0

    @classmethod
    def of(cls, messages: Iterable[Message]) -> "Passages":
        return cls([message.text if message.role in ("user", "tool") else "" for message in messages])

    def __contains__(self, string: str) -> bool:
        return not string or len(self._best(string)) > 0

    def locate(self, strings: Mapping[str, str]) -> dict[str, Source]:
        """The source of each string that has one. Of equally good ones, the first after that of the string before."""
        sources: dict[str, Source] = {}
        reached: dict[int, int] = {}  # by message
        for path, string in strings.items():
            if string and len(starts := self._best(string)):
                message = int(self._message_at(starts[0]))
                chosen = min(int(np.searchsorted(starts, reached.get(message, 0))), len(starts) - 1)
                reached[message] = int(starts[chosen]) + len(string)
                start = int(starts[chosen] - self._starts[message])
                sources[path] = Source(message, start, start + len(string))
        return sources

    def nearest(self, string: str) -> str | None:
        """The passage that the string is an inexact copy of: see `folding`."""

        def rank(span: tuple[int, int]) -> tuple[bool, bool, int]:
            start, end = span
            return not (inside[start] or inside[end]), letters(self._text[start:end]) == written, start

        inside, written = self._inside_word, letters(string)
        best = max(self.folded.find_all(string), key=rank, default=None)
        return best and self._text[slice(*best)]

    @cached_property
    def folded(self) -> FoldedText:
        return FoldedText(self._text, (self._starts[1:] - 1).tolist())

    @cached_property
    def _text(self) -> str:
        return "".join(f"{text}\n" for text in self.texts)

    @cached_property
    def _starts(self) -> Numbers:
        return np.array([*accumulate((len(text) + 1 for text in self.texts), initial=0)])

    @cached_property
    def _index(self) -> SuffixArray:
        return SuffixArray(self._text)

    @cached_property
    def _inside_word(self) -> NDArray[np.bool_]:
        """By offset: whether it lies between two characters of one word."""
        in_word = by_character(f" {self._text} ", _is_word_character)
        return (in_word[:-1] & in_word[1:]).astype(np.bool_)

    def _message_at(self, offsets: Numbers) -> Numbers:
        return np.searchsorted(self._starts, offsets, side="right") - 1

    def _best(self, string: str) -> Numbers:
        """Where it starts: as whole words if it does anywhere, and then in the latest message."""
        if string not in self._found:
            starts = self._find_all(string)
            starts = starts[self._message_at(starts) == self._message_at(starts + len(string))]
            if len(starts) > 1:
                whole = starts[~(self._inside_word[starts] | self._inside_word[starts + len(string)])]
                starts = whole if len(whole) else starts
                starts = starts[starts >= self._starts[self._message_at(starts[-1])]]
            self._found[string] = starts
        return self._found[string]

    def _find_all(self, string: str) -> Numbers:
        """Scans until that has cost as much as an index, which most replies never need."""
        starts, text = [-1], self._text
        self._scans += 1
        while self._scans < _SCANS:
            if (start := text.find(string, starts[-1] + 1)) < 0:
                return np.array(starts[1:], np.int64)
            starts.append(start)
            self._scans += (_SCANS + len(string)) / max(len(text), 1 << 14)
        return self._index.find_all(string)


def strings_of(text: str) -> dict[str, str]:
    """The strings in a JSON text by their pointers, in the order in which they were written."""
    strings, waiting = {}, [("", json.loads(text, parse_int=float))]
    while waiting:
        path, part = waiting.pop()
        if isinstance(part, str):
            strings[path] = part
        elif isinstance(part, dict | list):
            members = part.items() if isinstance(part, dict) else enumerate(part)
            waiting += reversed([(path + step(name), member) for name, member in members])
    return strings


def letters(text: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text)))


def _is_word_character(character: str) -> bool:
    """Chinese and Japanese put no spaces between words, and Korean none before particles."""
    return unicodedata.category(character)[0] in "LMN" and not is_wide(character)
