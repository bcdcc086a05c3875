"""Numbers between two bounds, digit by digit."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from fractions import Fraction

from rabbet._schemas.gbnf.syntax import EMPTY, NEVER, Expression, Grammar, literal, one_of, sequence

DIGITS = 24  # on each side of the point
HUGE = 10**309  # beyond every double
_MINUS, _POINT = literal("-"), literal(".")
# Only magnitudes in these ranges are written with an exponent, as Python writes them.
_EXPONENTS = {"e-": range(-323, -4), "e+": range(16, 308)}
_TEN = Fraction(10)


@dataclass(frozen=True)
class Range:
    """None stands for no bound."""

    low: Fraction | None = None
    high: Fraction | None = None
    above: bool = False  # `low` itself is out
    below: bool = False

    def magnitudes(self, sign: int) -> "Range":
        """Of the numbers on one side of zero. Zero is on the positive side."""
        low, high, above, below = self.low, self.high, self.above, self.below
        if sign < 0:
            low, high, above, below = high and -high, low and -low, below, above
        if low is None or low < 0 or (low == 0 and sign < 0):
            low, above = Fraction(0), sign < 0
        return Range(low, high, above, below)

    def holds(self, number: Fraction) -> bool:
        over = self.low is None or number > self.low or (number == self.low and not self.above)
        return over and (self.high is None or number < self.high or (number == self.high and not self.below))


class Numbers:
    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar

    def integers(self, bounds: Range) -> Expression:
        positive, negative = (self._whole(bounds.magnitudes(sign)) for sign in (1, -1))
        return self._grammar.name("integer", self._grammar.choice(positive, sequence(_MINUS, negative)))

    def reals(self, bounds: Range) -> tuple[Expression, bool]:
        """The expression, and whether it is exact: a bound among the numbers that take an exponent is not."""
        if bounds == Range():
            return self._any_real(), True
        options, exact = [literal("-0.0")] if bounds.holds(Fraction(0)) else [], True
        for sign, mark in ((1, EMPTY), (-1, _MINUS)):
            side = bounds.magnitudes(sign)
            options.append(sequence(mark, self._decimals(side)))
            for letter, candidates in _EXPONENTS.items():
                exponents, whole = _exponents(side, candidates)
                exact &= whole
                if exponents:
                    first, last = sorted((abs(exponents[0]), abs(exponents[-1])))
                    options.append(sequence(mark, self._scientific(letter, first, last)))
        return self._grammar.name("number", self._grammar.choice(*options)), exact

    def _any_real(self) -> Expression:
        grammar = self._grammar
        exponent = sequence(
            Expression("[eE]"), grammar.optional(Expression(r"[+\x2d]")), self._between(0, 308, padded=True)
        )
        parts = (
            grammar.optional(_MINUS),
            self._whole(Range(Fraction(0))),
            self._any_fraction(),
            grammar.optional(exponent),
        )
        return grammar.name("number", sequence(*parts))

    def _scientific(self, letter: str, first: int, last: int) -> Expression:
        return sequence(_digit(1, 9), self._any_fraction(), literal(letter), self._between(first, last, padded=True))

    def _any_fraction(self) -> Expression:
        digits = self._grammar.repeat(_digit(0, 9), 1, DIGITS)
        return self._grammar.optional(self._grammar.name("fraction", sequence(_POINT, digits)))

    def _whole(self, side: Range) -> Expression:
        low = side.low or Fraction(0)
        first, last = math.floor(low) + 1 if side.above else math.ceil(low), _ceiling(side)
        if side.high is not None:
            last = min(last, math.ceil(side.high) - 1 if side.below else math.floor(side.high))
        return self._between(first, last)

    def _decimals(self, side: Range) -> Expression:
        first = math.floor(side.low or 0)
        last = _ceiling(side) if side.high is None else min(_ceiling(side), math.floor(side.high))
        options = [sequence(self._between(first + 1, last - 1), self._any_fraction())]
        for whole in sorted({first, last}) if first <= last else ():
            rest = _zoomed(side, 1, whole)
            fraction = sequence(_POINT, self._fraction(rest, DIGITS))
            ending = self._grammar.choice(fraction, EMPTY if rest.holds(Fraction(0)) else NEVER)
            options.append(sequence(literal(str(whole)), ending))
        return self._grammar.choice(*options)

    def _fraction(self, bounds: Range, room: int) -> Expression:
        """One to `room` digits that, after a point, are within the bounds."""
        if not room or (bounds.high is not None and bounds.high <= 0 and not bounds.holds(Fraction(0))):
            return NEVER
        if bounds in (Range(), Range(None, Fraction(0))):
            return self._grammar.repeat(_digit(0, 9 if bounds.high is None else 0), 1, room)
        first = math.floor((bounds.low or 0) * 10)
        last = 9 if bounds.high is None else math.floor(bounds.high * 10)
        options = [sequence(_digit(first + 1, last - 1), self._grammar.repeat(_digit(0, 9), 0, room - 1))]
        for digit in sorted({first, last}) if first <= last else ():
            rest = _zoomed(bounds, 10, digit)
            ending = self._grammar.choice(self._fraction(rest, room - 1), EMPTY if rest.holds(Fraction(0)) else NEVER)
            options.append(sequence(literal(str(digit)), ending))
        return self._grammar.choice(*options)

    def _between(self, first: int, last: int, *, padded: bool = False) -> Expression:
        """Whole numbers, neither of them negative. `padded` lets a zero stand before a single digit."""
        options, round_sizes = [sequence(literal("0"), _digit(first, min(last, 9)))] if padded else [], []
        for size in range(len(str(first)), len(str(last)) + 1) if first <= last else ():
            low, high = max(first, 10 ** (size - 1) if size > 1 else 0), min(last, 10**size - 1)
            if (low, high) == (10 ** (size - 1), 10**size - 1):
                round_sizes.append(size - 1)
            else:
                options.append(self._same_size(str(low), str(high)))
        if round_sizes:
            options.append(sequence(_digit(1, 9), self._grammar.repeat(_digit(0, 9), round_sizes[0], round_sizes[-1])))
        return self._grammar.choice(*options)

    def _same_size(self, low: str, high: str) -> Expression:
        if low == high:
            return literal(low)
        size, first, last = len(low) - 1, int(low[0]), int(high[0])
        if first == last:
            return sequence(literal(low[0]), self._same_size(low[1:], high[1:]))
        cut_low, cut_high = low[1:] != "0" * size, high[1:] != "9" * size
        return self._grammar.choice(
            sequence(literal(low[0]), self._same_size(low[1:], "9" * size)) if cut_low else NEVER,
            sequence(_digit(first + cut_low, last - cut_high), self._grammar.repeat(_digit(0, 9), size, size)),
            sequence(literal(high[0]), self._same_size("0" * size, high[1:])) if cut_high else NEVER,
        )


def _digit(first: int, last: int) -> Expression:
    return one_of(((48 + first, 48 + last),) if first <= last else ())


def _ceiling(side: Range) -> int:
    """The greatest whole part: digits are bounded, but leave room to get past the bounds."""
    bound = min(max(side.low or 0, side.high or 0), HUGE)
    return int("9" * max(DIGITS, len(str(math.floor(bound))) + 1))


def _zoomed(bounds: Range, scale: int, start: int) -> Range:
    """What is asked of the rest of a number, from 0 up to 1, that begins with `start` once it is scaled."""
    low = None if bounds.low is None else bounds.low * scale - start
    high = None if bounds.high is None else bounds.high * scale - start
    if low is not None and (low < 0 or (low == 0 and not bounds.above)):
        low = None
    if high is not None and high >= 1:
        high = None
    return Range(low, high, bounds.above and low is not None, bounds.below and high is not None)


def _exponents(side: Range, candidates: range) -> tuple[range, bool]:
    """Those with which some number is in range, and whether every number with them is."""
    low, high = side.low or 0, math.inf if side.high is None else side.high
    start = bisect_right(candidates, low, key=lambda exponent: _TEN ** (exponent + 1))
    found = candidates[start : bisect_right(candidates, high, key=lambda exponent: _TEN**exponent)]
    return found, not found or (side.holds(_TEN ** found[0]) and _TEN ** (found[-1] + 1) <= high)
