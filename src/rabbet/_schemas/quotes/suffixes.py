"""A suffix array: finds a string in a text, or a longer one from there, in logarithmic time."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]


class Match(NamedTuple):
    """The suffixes, by rank, that begin with one string of this length."""

    low: int
    high: int
    length: int


class SuffixArray:
    def __init__(self, text: str) -> None:
        self.text = text
        self.everywhere = Match(0, len(text), 0)
        self._order = _sort_suffixes(code_points(text))
        self._starts = self._order.data  # gives plain integers, which is quicker

    def extend(self, match: Match, more: str) -> Match | None:
        key = self._next_characters(match, len(more))
        low = bisect_left(self._starts, more, match.low, match.high, key=key)
        if low == match.high or key(self._starts[low]) != more:
            return None
        return Match(low, bisect_right(self._starts, more, low, match.high, key=key), match.length + len(more))

    def following(self, match: Match) -> Iterator[str]:
        """Each character that follows the match somewhere."""
        key, low = self._next_characters(match, 1), match.low
        while low < match.high:
            yield from (character := key(self._starts[low]))  # none at the end of the text
            low = bisect_right(self._starts, character, low, match.high, key=key)

    def last(self, match: Match) -> str:
        return self.text[self._starts[match.low] + match.length - 1] if match.length else ""

    def find_all(self, string: str) -> Numbers:
        match = self.extend(self.everywhere, string)
        return np.sort(self._order[match.low : match.high]) if match else self._order[:0]

    def _next_characters(self, match: Match, count: int) -> Callable[[int], str]:
        text, skipped = self.text, match.length
        return lambda start: text[start + skipped : start + skipped + count]


def code_points(text: str) -> Numbers:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4").astype(np.int64)


def by_character(text: str, function: Callable[[str], int]) -> Numbers:
    """The function of each character of the text. It is called once for each distinct one."""
    alphabet = "".join(sorted(set(text)))
    values = np.array([function(character) for character in alphabet], np.int64)
    return values[np.searchsorted(code_points(alphabet), code_points(text))]


def _sort_suffixes(codes: Numbers) -> Numbers:
    """Prefix doubling. Each round sorts only the suffixes that are still tied."""
    size = len(codes)
    order, tied = np.arange(size, dtype=np.int64), np.arange(size)
    ranks, step = np.append(codes + 1, 0), 1
    while len(tied):
        starts = order[tied]
        keys = ranks[starts] << 32 | ranks[np.minimum(starts + step, size)]
        by_key = np.argsort(keys)
        order[tied], keys = starts[by_key], keys[by_key]
        leads = np.append(True, keys[1:] != keys[:-1])
        ranks[order[tied]] = np.maximum.accumulate(np.where(leads, tied, 0)) + 1
        tied, step = tied[~(leads & np.append(leads[1:], True))], step * 2
    return order
