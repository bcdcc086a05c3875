"""The logits of fake models: those that follow a script, and random ones."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

import numpy as np

from rabbet._core.errors import BackendError
from rabbet._core.vocabulary import Piece, Special, Vocabulary
from rabbet._engine.runtime import Logits

LogitsFunction = Callable[[Sequence[int]], Logits]
"""Gives the logits that follow one reply's tokens so far."""

LogitsFactory = Callable[[Vocabulary], LogitsFunction]
"""Gives the next request's function."""

_RANK_GAP = 50  # in logits: wide enough that no temperature in use changes the order


def scripted_logits(replies: Iterable[str]) -> LogitsFactory:
    remaining = iter(replies)

    def factory(vocabulary: Vocabulary) -> LogitsFunction:
        if (reply := next(remaining, None)) is None:
            raise BackendError("the script has no reply left for this request")
        return Script(vocabulary.parse(reply), vocabulary)

    return factory


def noise_logits(seed: int) -> LogitsFactory:
    seeds = np.random.default_rng(seed)

    def factory(vocabulary: Vocabulary) -> LogitsFunction:
        own, size = int(seeds.integers(1 << 62)), len(vocabulary.pieces)
        # Seeded by the position, so that computing a position again gives the same logits, as with a real model.
        return lambda output: np.random.default_rng([own, len(output)]).standard_normal(size, np.float32)

    return factory


class Script:
    """Follows a text as closely as a grammar lets it, and otherwise heads for the end."""

    def __init__(self, pieces: Sequence[Piece], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        spellings = [_spelling(piece) for piece in pieces]
        self._text = b"".join(spellings)
        starts = accumulate(map(len, spellings), initial=0)
        self._specials = {
            start: piece for start, piece in zip(starts, pieces, strict=False) if isinstance(piece, Special)
        }
        self._exits = [min(vocabulary.ends), *(vocabulary.encode(exit.encode())[0] for exit in '"}],')]
        self._seen: list[int] = []
        self._places = [0]  # how far the script had got after each token seen

    def __call__(self, output: Sequence[int]) -> Logits:
        place = self._place_after(output)
        ranked = [*self._tokens_at(place), *self._tokens_at(self._past_spaces(place)), *self._exits]
        logits = np.zeros(len(self._vocabulary.pieces), np.float32)
        for rank, token in enumerate(reversed(ranked), 1):
            logits[token] = rank * _RANK_GAP
        return logits

    def _place_after(self, output: Sequence[int]) -> int:
        while self._seen != output[: len(self._seen)]:  # a wrong draft was rolled back
            del self._seen[-1], self._places[-1]
        for token in output[len(self._seen) :]:
            place, piece = self._places[-1], self._vocabulary.pieces[token]
            for part in [bytes([byte]) for byte in piece] if isinstance(piece, bytes) else [_spelling(piece)]:
                place = self._past(part, place) or self._past(part, self._past_spaces(place)) or place
            self._seen.append(token)
            self._places.append(place)
        return self._places[-1]

    def _past(self, part: bytes, place: int) -> int:
        """0 if it does not stand there. A letter that was forced is the same as its escape."""
        escape = b"\\u00" + part.hex().encode()
        if self._text.startswith(part, place):
            return place + len(part)
        return place + len(escape) if self._text[place : place + len(escape)].lower() == escape else 0

    def _past_spaces(self, place: int) -> int:
        while self._text[place : place + 1].isspace():
            place += 1
        return place

    def _tokens_at(self, place: int) -> list[int]:
        """The token that the tokenizer would pick, then ever smaller ones, for where the grammar allows no more."""
        end = next((at for at in range(place + 1, place + 32) if at in self._specials), place + 32)
        text, special = self._text[place:end], self._specials.get(place)
        if not text:
            return []
        first = [] if text[0] & 0xC0 == 0x80 else self._vocabulary.encode(text.decode(errors="ignore").encode())[:1]
        byte = (
            self._vocabulary.encode(text[:1]) if text[0] < 0x80 else first or [self._vocabulary.pieces.index(text[:1])]
        )
        return [*([special.id] if special else []), *first, *byte]


def _spelling(piece: Piece) -> bytes:
    return piece if isinstance(piece, bytes) else piece.text.encode()
