"""Tokens together with what they spell, so that two tokenisations of one text can be matched."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate, islice

import numpy as np

from rabbet._core.vocabulary import Vocabulary
from rabbet._engine.images import takes_no_position

NOT_TEXT = b"\xff"  # begins the spelling of every token that is not text; no UTF-8 holds this byte


def spell_all(vocabulary: Vocabulary) -> list[bytes]:
    return [
        piece if isinstance(piece, bytes) and piece and NOT_TEXT not in piece else _by_number(token)
        for token, piece in enumerate(vocabulary.pieces)
    ]


class Transcript:
    def __init__(self, spellings: Sequence[bytes], tokens: Iterable[int] = ()) -> None:
        self._spellings = spellings
        self.tokens: list[int] = []
        self.spelling = bytearray()
        self.offsets = array("q", [0])  # where each token begins in `spelling`, and where the last one ends
        self._stalls: list[int] = []  # the indexes of tokens that take no position
        self.extend(tokens)

    def __len__(self) -> int:
        return len(self.tokens)

    def of(self, tokens: Iterable[int]) -> "Transcript":
        """Another, in the same vocabulary."""
        return Transcript(self._spellings, tokens)

    def extend(self, tokens: Iterable[int]) -> None:
        tokens = list(tokens)
        spelled = [self._spellings[token] if token >= 0 else _by_number(token) for token in tokens]
        if min(tokens, default=0) < 0:
            self._stalls += [index for index, token in enumerate(tokens, len(self)) if takes_no_position(token)]
        self.offsets.extend(islice(accumulate(map(len, spelled), initial=len(self.spelling)), 1, None))
        self.spelling += b"".join(spelled)
        self.tokens += tokens

    def truncate(self, length: int) -> None:
        del self.spelling[self.offsets[length] :], self.offsets[length + 1 :], self.tokens[length:]
        del self._stalls[bisect_left(self._stalls, length) :]

    def position(self, index: int) -> int:
        """Where the model has the token at `index`."""
        return index - bisect_left(self._stalls, index)

    def meetings(self, other: "Transcript") -> tuple[list[int], list[int]]:
        """The lengths, here and in `other`, at which both have spelled the same and both are between tokens."""
        size = min(len(self.spelling), len(other.spelling))
        same = np.frombuffer(self.spelling, np.uint8, size) == np.frombuffer(other.spelling, np.uint8, size)
        agreed = size if same.all() else int(same.argmin())
        ours, theirs = (_up_to(transcript.offsets, agreed) for transcript in (self, other))
        _, here, there = np.intersect1d(ours, theirs, assume_unique=True, return_indices=True)
        return here.tolist(), there.tolist()


def _by_number(token: int) -> bytes:
    return b"%b%d\xfe" % (NOT_TEXT, token)


def _up_to(offsets: "array[int]", limit: int) -> "np.ndarray":
    values = np.frombuffer(offsets, np.int64)
    return values[: np.searchsorted(values, limit, "right")].copy()
