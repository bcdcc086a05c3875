"""What fake models want to write."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from rabbet._engine.runtime import Logits
from rabbet._errors import BackendError
from rabbet._prompt import Piece, Special
from rabbet._vocabulary import Vocabulary

Writer = Callable[[Sequence[int]], Logits]
"""Gives the logits that follow one reply's tokens so far."""

Writers = Callable[[Vocabulary], Writer]
"""Gives the next request's writer."""

_RANK_GAP = 50  # in logits: wide enough that no temperature in use changes the order
_SPACES = (b" ", b"\n", b"\t", b"\r")


def script_writers(replies: Iterable[str]) -> Writers:
    remaining = iter(replies)

    def next_writer(vocabulary: Vocabulary) -> Writer:
        if (reply := next(remaining, None)) is None:
            raise BackendError("the script has no reply left for this request")
        return Script(vocabulary.parse(reply), vocabulary)

    return next_writer


def noise_writers(seed: int) -> Writers:
    seeds = np.random.default_rng(seed)

    def next_writer(vocabulary: Vocabulary) -> Writer:
        own, size = int(seeds.integers(1 << 62)), len(vocabulary.pieces)
        # Seeded by the position, so that reading a position again gives the same logits, as with a real model.
        return lambda written: np.random.default_rng([own, len(written)]).standard_normal(size, np.float32)

    return next_writer


class Script:
    """Follows a text as closely as a grammar lets it, and otherwise heads for the end."""

    def __init__(self, pieces: Sequence[Piece], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._atoms = [atom for piece in pieces for atom in _atoms(piece)]
        self._exits = [min(vocabulary.ends), *(vocabulary.encode(exit.encode())[0] for exit in '"}],')]
        self._seen: list[int] = []
        self._places = [0]  # how far the script had got after each token seen

    def __call__(self, written: Sequence[int]) -> Logits:
        place = self._place_after(written)
        ranked = [*self._token_at(place), *self._token_at(self._past_spaces(place)), *self._exits]
        logits = np.zeros(len(self._vocabulary.pieces), np.float32)
        for rank, token in enumerate(reversed(ranked), 1):
            logits[token] = rank * _RANK_GAP
        return logits

    def _place_after(self, written: Sequence[int]) -> int:
        while self._seen != written[: len(self._seen)]:  # a wrong draft was taken back
            del self._seen[-1], self._places[-1]
        for token in written[len(self._seen) :]:
            place = self._places[-1]
            for atom in _atoms(self._vocabulary.pieces[token]):
                candidates = (place, self._past_spaces(place))
                place = next((at + 1 for at in candidates if self._atoms[at : at + 1] == [atom]), place)
            self._seen.append(token)
            self._places.append(place)
        return self._places[-1]

    def _past_spaces(self, place: int) -> int:
        while place < len(self._atoms) and self._atoms[place] in _SPACES:
            place += 1
        return place

    def _token_at(self, place: int) -> list[int]:
        text = b""
        for atom in self._atoms[place : place + 32]:
            if isinstance(atom, Special):
                return self._first_token(text) if text else [atom.id]
            text += atom
        return self._first_token(text) if text else []

    def _first_token(self, text: bytes) -> list[int]:
        if text[0] & 0xC0 == 0x80:  # inside a character, which no tokenizer can start from
            return [self._vocabulary.pieces.index(text[:1])]
        return self._vocabulary.encode(text.decode(errors="ignore").encode())[:1]


def _atoms(piece: Piece) -> list[Piece]:
    return [piece] if isinstance(piece, Special) else [bytes([byte]) for byte in piece]
