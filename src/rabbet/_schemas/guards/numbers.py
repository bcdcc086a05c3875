"""Numbers in guards: their exact values, their limits, and the mask under which an invalid one is written again."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, cast

from rabbet._constraints.guard import Guard
from rabbet._constraints.matcher import BYTES, Mask, Matchers
from rabbet._core.errors import SchemaError
from rabbet._core.salt import salted_cache
from rabbet._schemas import separators
from rabbet._schemas.compiler.rules import Number
from rabbet._schemas.shapes import Shape

if TYPE_CHECKING:
    from rabbet._schemas.guards.tracker import Tracker

MAX_DIGITS = 400  # on each side of the point: any float can be written out in full
MAX_EXPONENT = 999
MAX_LENGTH = 3 * MAX_DIGITS  # more than any number has
_MAX_SEPARATED = 64  # characters of a number that has commas
_EXPONENT_DIGITS = 6
_MAX_MANTISSA = 20
_MAX_FACTOR = 1024  # its digits without the point: llguidance keeps a state for each remainder
_NUMBER = re.compile(rb"-?(\d*)\.?(\d*)[eE]?([+-]?)(\d*)")


def exact(number: bytes) -> int | Fraction:
    if number.isdigit():
        return int(number)
    value = Fraction(number.decode())
    return value.numerator if value.denominator == 1 else value


def without_commas(number: bytes) -> bytes:
    """Empty if the commas make no sense."""
    return (separators.meaning(number.decode()) or "").encode() if b"," in number else number


def is_ambiguous(number: bytes, shape: Shape) -> bool:
    """Whether its commas could also be a decimal point, or separate the items of a list."""
    if b"," not in number:
        return False
    return "array" in shape.kinds or (not shape.whole and separators.is_ambiguous(number.decode()))


def has_stray_comma(number: bytes, *, whole: bool) -> bool:
    return b"," in number[:-1] and (len(number) > _MAX_SEPARATED or (whole and not without_commas(number)))


def overflow_at(number: bytes) -> int | None:
    """The index of the first digit that makes a number, whole or begun, too long or infinite."""
    if len(number) < 300 and b"e" not in number and b"E" not in number:
        return None
    parts = _NUMBER.match(number)
    assert parts  # every part is optional
    for group, most in ((1, MAX_DIGITS), (2, MAX_DIGITS), (4, _EXPONENT_DIGITS)):
        if len(parts[group]) > most:
            return parts.start(group) + most
    for end in range(*parts.span(4 if parts[4] else 2)):
        exponent = int(number[parts.start(4) : end + 1]) if parts[4] else 0
        if exponent > MAX_EXPONENT or (parts[3] != b"-" and math.isinf(float(number[: end + 1]))):
            return end
    return None


def is_runaway(begun: bytes, options: Sequence[Number]) -> bool:
    """Whether it has more digits than any model writes ahead of an exponent, and is far beyond all bounds."""
    if len(begun) <= _MAX_MANTISSA or not begun.lstrip(b"-").isdigit():
        return False
    side = "inimum" if begun.startswith(b"-") else "aximum"
    limits = (option.values or [at for name, at in option.bounds if name.endswith(side)] for option in options)
    return bool(options) and all(limit and abs(int(begun)) > max(map(abs, limit)) for limit in limits)


@dataclass(frozen=True)
class NumberRestriction:
    """A `Restriction` to numbers without an exponent, whose bounds a grammar can enforce digit by digit."""

    options: tuple[Number, ...]
    lexemes: int  # before the number

    def mask(self, matchers: Matchers, guard: Guard, *, first: bool, verbatim: bool) -> Mask | None:
        at, vocabulary = cast("Tracker", guard), matchers.vocabulary
        if at.lexemes != self.lexemes or at.expects != "value" or at.lexeme not in ("", "number") or not self.options:
            return None
        # A token may span either end of the number, so any text is allowed there, except quotes and inner commas.
        number = " | ".join(dict.fromkeys(map(_lark_rule, self.options)))
        matcher = matchers.start(f'start: /[^0-9"-]+/? ({number}) /(?s:[^0-9.eE+,-].*|,([^0-9].*)?)/?')
        if not matcher.consume(vocabulary.encode(at.tail)):
            return None
        allowed = matcher.mask()
        allowed[[special.id for special in vocabulary.specials.values()]] = True
        if first and not verbatim:  # or a banned digit could come after whitespace
            allowed[vocabulary.blanks] = False
        return allowed


@salted_cache(256)
def _lark_rule(option: Number) -> str:
    """A Lark rule for as much of the option as llguidance takes. The guard still validates the number."""
    kind = {"type": "integer" if option.whole else "number"}
    bounded = kind | dict(option.bounds)
    schemas: list[object] = [{"enum": option.values}] if option.values else []
    if option.factor and option.factor != 1 and max(option.factor.as_integer_ratio()) <= _MAX_FACTOR:
        schemas.append(bounded | {"multipleOf": float(option.factor)})
    for schema in [*schemas, bounded]:
        with suppress(SchemaError):
            BYTES.start(f"start: {(rule := f'%json {json.dumps(schema)}')}")
            return rule
    return f"%json {json.dumps(kind)}"
