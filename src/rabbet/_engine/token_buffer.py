"""Token ids together with their bytes, so that two tokenisations of one text can be matched."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from rabbet._core.vocabulary import Vocabulary
from rabbet._engine.images import takes_no_position

NOT_TEXT = b"\xff"  # begins the bytes of every special or image token; no UTF-8 holds this byte


def token_bytes(vocabulary: Vocabulary) -> list[bytes]:
    return [
        piece if isinstance(piece, bytes) and piece and NOT_TEXT not in piece else _by_number(token)
        for token, piece in enumerate(vocabulary.pieces)
    ]


class TokenBuffer:
    def __init__(self, pieces: Sequence[bytes], ids: Iterable[int]) -> None:
        """`pieces` is the result of `token_bytes`."""
        self._pieces = pieces
        self.ids = list(ids)
        spelled = [pieces[token] if token >= 0 else _by_number(token) for token in self.ids]
        self.text = bytearray().join(spelled)
        self.offsets = array("q", accumulate(map(len, spelled), initial=0))  # of each token in `text`, and of the end
        has_images = min(self.ids, default=0) < 0
        self._positionless = [at for at, token in enumerate(self.ids) if takes_no_position(token)] if has_images else []

    def __len__(self) -> int:
        return len(self.ids)

    def with_ids(self, ids: Iterable[int]) -> "TokenBuffer":
        """A new buffer in the same vocabulary."""
        return TokenBuffer(self._pieces, ids)

    def append(self, token: int) -> None:
        """A generated token, which is never part of an image."""
        self.ids.append(token)
        self.text += self._pieces[token]
        self.offsets.append(len(self.text))

    def truncate(self, length: int) -> None:
        del self.text[self.offsets[length] :], self.offsets[length + 1 :], self.ids[length:]
        del self._positionless[bisect_left(self._positionless, length) :]

    def position(self, index: int) -> int:
        """The position that the model gives the token at `index`."""
        return index - bisect_left(self._positionless, index)

    def common_prefixes(self, other: "TokenBuffer") -> tuple[list[int], list[int]]:
        """The lengths, here and in `other`, of all prefixes that have the same text. They rise from 0."""
        size = min(len(self.text), len(other.text))
        same = np.frombuffer(self.text, np.uint8, size) == np.frombuffer(other.text, np.uint8, size)
        agreed = size if same.all() else int(same.argmin())
        ours, theirs = _up_to(self.offsets, agreed), _up_to(other.offsets, agreed)
        _, here, there = np.intersect1d(ours, theirs, assume_unique=True, return_indices=True)
        return here.tolist(), there.tolist()


def _by_number(token: int) -> bytes:
    return b"%b%d\xfe" % (NOT_TEXT, token)


def _up_to(offsets: "array[int]", limit: int) -> NDArray[np.int64]:
    values = np.frombuffer(offsets, np.int64)
    return values[: np.searchsorted(values, limit, "right")].copy()
