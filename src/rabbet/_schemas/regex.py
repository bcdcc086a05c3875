"""An ECMA regex as a tree that matches whole strings: at least those in which the regex finds a match."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from rabbet._core.salt import salted_cache
from rabbet._schemas.formats import matches

Ranges = tuple[tuple[int, int], ...]
"""A set of characters: sorted, separate ranges of code points, with both ends included."""

LAST = 0x10FFFF
MAX_COUNT = 1_000_000


@dataclass(frozen=True)
class Characters:
    ranges: Ranges


@dataclass(frozen=True)
class Concat:
    parts: tuple["Regex", ...] = ()


@dataclass(frozen=True)
class Alternation:
    options: tuple["Regex", ...]


@dataclass(frozen=True)
class Repeat:
    part: "Regex"
    least: int
    most: int | None


@dataclass(frozen=True)
class Assertion:
    """An anchor, a word boundary or a look around. Grammars have none, so one that stays in a tree is taken to hold."""

    sign: str


Regex = Characters | Concat | Alternation | Repeat | Assertion
ANYTHING = Repeat(Characters(((0, LAST),)), 0, None)


def merge(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def invert(ranges: Ranges) -> Ranges:
    gaps = zip((0, *(high + 1 for _, high in ranges)), (*(low - 1 for low, _ in ranges), LAST), strict=True)
    return tuple((low, high) for low, high in gaps if low <= high)


def ranges_of(characters: Iterable[str]) -> Ranges:
    return merge((ord(c), ord(c)) for c in characters)


def without(ranges: Ranges, others: Ranges) -> Ranges:
    return invert(merge([*invert(ranges), *others]))


def find_ranges(
    some: Callable[[str], bool], every: Callable[[str], bool], last: int = LAST
) -> Iterator[tuple[int, int]]:
    """A class's characters, from tests of whether some or all of a text is in it. They come in runs, so it bisects."""
    waiting, run = [_alphabet()[: last + 1]], None
    while waiting:
        if not some(part := waiting.pop()):
            yield from [run] if run else []
            run = None
        elif len(part) == 1 or every(part):
            run = (run[0] if run else ord(part[0])), ord(part[-1])
        else:
            waiting += [part[len(part) // 2 :], part[: len(part) // 2]]
    yield from [run] if run else []


@cache
def _alphabet() -> str:
    """Every character, in order. Surrogates are none."""
    return str(np.r_[:0xD800, 0xE000 : LAST + 1].astype("<u4").tobytes(), "utf-32-le")


_MAX_GROUP_DEPTH = 30
_MAX_PATTERN = 100_000
_MAX_ASKED = 64  # different classes in one pattern that only the validator can read
_ESCAPE = r"\\(?:[pP]\{[^}]*\}|[pP]\w|[ux]\{[0-9a-fA-F]+\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[a-zA-Z]|.)"
_CLASS = r"\[(?:\\.|\[:\^?[a-z]+:\]|[^\]\\])*\]"
_TOKEN = re.compile(rf"{_ESCAPE}|{_CLASS}|\(\?(?:[is]*:|[=!]|<[=!]|P?<\w+>)?|\{{\d+,?\d*\}}|.", re.DOTALL)
_FLAGS = re.compile(r"(\^?)\(\?([is]+)\)")
_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_COUNT = re.compile(r"\{(\d+)(,?)(\d*)\}")
_SHORT_COUNTS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_CONTROLS = {"t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r", "0": "\0"}
_CLASSES = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": merge([(9, 13), (0x2000, 0x200A), *ranges_of(" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")]),
}


class _Untranslatable(Exception):
    pass


@salted_cache(1024)
def parse(pattern: str) -> tuple[Regex, bool]:
    """The tree, and whether it matches no more than the pattern does."""
    flagged = _FLAGS.match(pattern)
    tokens = _TOKEN.findall(flagged[1] + pattern[flagged.end() :] if flagged else pattern[:_MAX_PATTERN])[::-1]
    asked = {token for token in tokens if _is_asked(token, "i" * ("(?i" in pattern or "(?si" in pattern))}
    if len(pattern) > _MAX_PATTERN or len(asked) > _MAX_ASKED:
        return ANYTHING, False
    try:
        tree = _pad(_pad(_alternation(tokens, 0, flagged[2] if flagged else ""), "^"), "$")
    except _Untranslatable:
        return ANYTHING, False
    return (ANYTHING, False) if tokens else (tree, not _asserts(tree))


def lengths(regex: Regex) -> tuple[float, float]:
    """Of the shortest match and of the longest."""
    match regex:
        case Characters():
            return 1, 1
        case Concat(parts):
            spans = [lengths(part) for part in parts]
            return sum(low for low, _ in spans), sum(high for _, high in spans)
        case Alternation(options):
            spans = [lengths(option) for option in options]
            return min(low for low, _ in spans), max(high for _, high in spans)
        case Repeat(part, least, most):
            low, high = lengths(part)
            return low * least, 0 if 0 in (high, most) else high * (most or math.inf)
    return 0, 0


def within(regex: Regex, least: int, most: float) -> Regex | None:
    """The matches whose length is in the range, if the counts of a single repetition can say so."""
    low, high = lengths(regex)
    if least <= low and high <= most:
        return regex
    match regex:
        case Repeat(part, fewest, greatest) if lengths(part) == (1, 1):
            limit = min(most, math.inf if greatest is None else greatest)
            return Repeat(part, max(least, fewest), None if limit == math.inf else int(limit))
        case Concat(parts):
            varying = [i for i, part in enumerate(parts) if len(set(lengths(part))) > 1]
            if len(varying) == 1:
                [at] = varying
                fixed = int(low - lengths(parts[at])[0])
                fitted = within(parts[at], least - fixed, most - fixed)
                return fitted and Concat((*parts[:at], fitted, *parts[at + 1 :]))
    return None


def _alternation(tokens: list[str], depth: int, flags: str) -> Regex:
    rows: list[list[Regex]] = [[]]
    while tokens and tokens[-1] != ")":
        token = tokens.pop()
        if token == "|":
            rows.append([])
        else:
            rows[-1].append(_counted(_atom(token, tokens, depth, flags), tokens))
    options = [row[0] if len(row) == 1 else Concat(tuple(row)) for row in rows]
    return options[0] if len(options) == 1 else Alternation(tuple(options))


def _atom(token: str, tokens: list[str], depth: int, flags: str) -> Regex:
    if token in ("^", "$", r"\b", r"\B"):
        return Assertion(token)
    if token in ("(?", "[", *_SHORT_COUNTS) or _COUNT.match(token) or depth > _MAX_GROUP_DEPTH:
        raise _Untranslatable
    if token[0] == "(":
        inside = _alternation(tokens, depth + 1, flags + token[2:-1] if token[-1] == ":" else flags)
        if not tokens:
            raise _Untranslatable
        tokens.pop()
        return Assertion(token) if token[-1] in "=!" else inside
    if token == ".":
        return Characters(invert(ranges_of("" if "s" in flags else "\n\r\u2028\u2029")))
    if _is_asked(token, flags):
        return Characters(_asked(f"(?i:{token})" if "i" in flags else token))
    return Characters(_class(token[1:-1]) if token[0] == "[" else _member(token))


def _is_asked(token: str, flags: str) -> bool:
    """Whether it takes Unicode's tables to tell which characters the token matches."""
    if token[0] == "(" or token in (r"\b", r"\B"):
        return False
    if "i" in flags and (token[0] == "[" or token.lower() != token.upper()):
        return True
    return bool(re.match(r"\\[pP]|\[.*(?:\\[pP]|\[:.*:\].)", token))


@salted_cache(1024)
def _asked(token: str) -> Ranges:
    """The characters that the validator matches the token with."""
    if re.fullmatch(r"\(\?i:\\[1-9k]\)", token):
        raise _Untranslatable
    try:
        return tuple(find_ranges(partial(matches, token), partial(matches, f"^(?:{token})*$")))
    except ValueError as error:
        raise _Untranslatable from error


def _counted(part: Regex, tokens: list[str]) -> Regex:
    if tokens and (count := _COUNT.match(tokens[-1])):
        least, most = int(count[1]), int(count[3]) if count[3] else None if count[2] else int(count[1])
    elif tokens and tokens[-1] in _SHORT_COUNTS:
        least, most = _SHORT_COUNTS[tokens[-1]]
    else:
        return part
    if max(least, most or 0) > MAX_COUNT:
        raise _Untranslatable
    tokens.pop()
    if tokens[-1:] == ["?"]:  # a lazy count matches the same strings
        tokens.pop()
    return Repeat(part, least, most)


def _class(inside: str) -> Ranges:
    if re.search(r"(?<!\\)\[|&&|~~|^\^?\Z", inside):  # the validator and ECMA read these differently
        raise _Untranslatable
    ranges: list[tuple[int, int]] = []
    for first, last in _MEMBER.findall(inside.removeprefix("^")):
        low, high = _member(first), _member(last or first)
        if all(len(end) == 1 and end[0][0] == end[0][1] for end in (low, high)):
            if low > high:
                raise _Untranslatable
            ranges.append((low[0][0], high[0][0]))
        else:
            ranges += [*low, *high, *ranges_of("-" if last else "")]
    return invert(merge(ranges)) if inside.startswith("^") else merge(ranges)


def _member(token: str) -> Ranges:
    if len(token) == 1:
        return ranges_of(token)
    letter = token[1]
    if len(token) > 2:
        code = ord(token[2]) % 32 if letter == "c" else int(token[2:].strip("{}"), 16)
        if code > LAST or 0xD800 <= code <= 0xDFFF:
            raise _Untranslatable
        return ((code, code),)
    if letter in "dwsDWS":
        return _CLASSES[letter] if letter.islower() else invert(_CLASSES[letter.lower()])
    if letter not in _CONTROLS and (letter.isalnum() or letter in "<>"):  # back references, Unicode properties
        raise _Untranslatable
    return ranges_of(_CONTROLS.get(letter, letter))


def _pad(regex: Regex, anchor: str) -> Regex:
    """Lets any text stand at one end, wherever that end is not anchored."""
    at_start = anchor == "^"
    match regex:
        case Assertion(sign) if sign == anchor:
            return Concat()
        case Alternation(options):
            return Alternation(tuple(_pad(option, anchor) for option in options))
        case Concat((first, *rest)) if at_start:
            return Concat((_pad(first, anchor), *rest))
        case Concat((*rest, last)):
            return Concat((*rest, _pad(last, anchor)))
        case Repeat(part, 0, 1) if _asserts(part):
            return Alternation((ANYTHING, _pad(part, anchor)))
    return Concat((ANYTHING, regex) if at_start else (regex, ANYTHING))


def _asserts(regex: Regex) -> bool:
    match regex:
        case Concat(parts) | Alternation(parts):
            return any(map(_asserts, parts))
        case Repeat(part):
            return _asserts(part)
    return isinstance(regex, Assertion)
