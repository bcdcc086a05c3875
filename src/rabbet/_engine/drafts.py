"""Guesses the next tokens from text that is already there. A right guess saves a forward pass.

Guesses never choose a token. Each position is sampled as usual, and a guess only counts if it matches.
"""

from collections.abc import Callable
from dataclasses import dataclass

from rabbet._engine.transcript import NOT_TEXT, Transcript

MAX_DRAFT = 16
_LONGEST_MATCH = 4  # tokens; a longer match says little more
_SEARCHED = 1 << 16  # bytes, so that a step costs the same however long the history is
# Hit rates to start from, by the match's length. Values in a structure are mostly copied, and prose mostly is not.
_PROSE_PRIORS = (0.1, 0.3, 0.45, 0.65)
_STRUCTURE_PRIORS = (0.45, 0.7, 0.7, 0.8)
_PRIOR_WEIGHT = 4


@dataclass
class _Record:
    hits: float
    tries: float


class Drafter:
    """Drafts as far as its record in this reply makes worthwhile. No record is shared, so a seed stays repeatable."""

    def __init__(self, encode: Callable[[bytes], list[int]], cost: float, *, structured: bool) -> None:
        self._encode = encode
        self._cost = cost
        priors = _STRUCTURE_PRIORS if structured else _PROSE_PRIORS
        self._records = [_Record(rate * _PRIOR_WEIGHT, _PRIOR_WEIGHT) for rate in priors]
        self._guess: list[int] = []
        self._matched = 0

    def propose(self, transcript: Transcript, chosen: int) -> list[int]:
        """`chosen` counts the tokens at the end that the model chose freely. Dictated text is no sign of copying."""
        self._guess, self._matched = self._look_up(transcript, min(chosen, _LONGEST_MATCH))
        chance = 1.0
        for index in range(len(self._guess)):
            record = self._record(self._matched + index)
            chance *= record.hits / record.tries
            if chance <= self._cost:
                return self._guess[:index]
        return self._guess[:]

    def observe(self, token: int) -> None:
        """Learns from the model's choice, also where the guess was not thought worth drafting."""
        if self._guess:
            hit = self._guess[0] == token
            record = self._record(self._matched)
            record.hits += hit
            record.tries += 1
            self._guess, self._matched = self._guess[1:] if hit else [], self._matched + 1

    def _record(self, matched: int) -> _Record:
        return self._records[min(matched, _LONGEST_MATCH) - 1]

    def _look_up(self, transcript: Transcript, longest: int) -> tuple[list[int], int]:
        """What followed the transcript's end the last time it occurred. By bytes: a copy is often split anew."""
        spelling = transcript.spelling
        for length in range(longest, 0, -1):
            tail = spelling[transcript.offsets[-1 - length] :]
            found = _find_last(spelling, tail, word_start=length == longest < _LONGEST_MATCH)
            if found >= 0:
                following = spelling[found + len(tail) : found + len(tail) + 8 * MAX_DRAFT].partition(NOT_TEXT)[0]
                return self._encode(following.decode(errors="ignore").encode())[:MAX_DRAFT], length
        return [], 0


def _find_last(spelling: bytearray, tail: bytearray, *, word_start: bool) -> int:
    end = len(spelling) - 1
    while (found := spelling.rfind(tail, max(0, len(spelling) - _SEARCHED), end)) > 0:
        if not (word_start and spelling[found - 1 : found + 1].isalnum()):
            break
        end = found + len(tail) - 1
    return found
