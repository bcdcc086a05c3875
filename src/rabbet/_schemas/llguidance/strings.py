"""Terminals for the strings of a rule, in every way that a notation can spell their characters."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from os.path import commonprefix
from typing import Literal

from rabbet._constraints.lark import Lark
from rabbet._constraints.matcher import BYTES
from rabbet._core.errors import SchemaError
from rabbet._core.salt import salted_cache
from rabbet._schemas import regex
from rabbet._schemas.compiler.rules import Text, Words
from rabbet._schemas.regex import (
    LAST,
    Alternation,
    Characters,
    Concat,
    Ranges,
    Regex,
    Repeat,
    ranges_of,
    without,
)

Quoting = Literal["json", "python'", 'python"', "raw"]

PYTHON: tuple[Quoting, ...] = ("python'", 'python"')

_QUOTES: dict[Quoting, str] = {"json": '"', "python'": "'", 'python"': '"', "raw": ""}
_ALL = Characters(((0, LAST),))
_NOTHING = r"[^\x00-\x{10FFFF}]"
_MAX_COUNTED, _MAX_COUNTED_GROUPS = 32, 4  # repetitions that may hold a closing tag
_TRIE_DEPTH = 12  # llguidance limits how deep parentheses nest
_SURROGATES = ((0xD800, 0xDFFF),)
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))


def terminal(option: Text | Words, quoting: Quoting = "json") -> str:
    """With its quotes, if it has any."""
    if isinstance(option, Words):
        return f"/{_enclosed(_any_word(option.values, quoting), quoting)}/"
    return _all_of(with_lengths(option), option.excluded, quoting)


def between_tags(option: Text | Words) -> str:
    """Without quotes, escapes or long counts. The lexer cannot keep a closing tag out of one of those."""
    if isinstance(option, Text) and loses_counts(option):
        return _all_of(map(_uncounted, with_lengths(option)), option.excluded, "raw")
    return terminal(option, "raw")


def loses_counts(text: Text) -> bool:
    """Whether `between_tags` allows more than the text does."""
    return bool(text.patterns or text.excluded) and any(_uncounted(tree) != tree for tree in with_lengths(text))


def listed(lark: Lark, words: Words, quoting: Quoting, *, opens: bool = True, closes: bool = True) -> str:
    """As `terminal`, with a terminal for each letter, which is several times quicker to compile."""
    quote = f"/{_QUOTES[quoting]}/" if _QUOTES[quoting] else ""
    letters = {letter: lark.terminal(f"/{_letter(letter, quoting)}/") for letter in sorted({*"".join(words.values)})}
    spelled = _trie(sorted(words.values), lambda text: " ".join(map(letters.__getitem__, text)) or '""')
    return f"({quote * opens} ({spelled}) {quote * closes})"


def any_character(quoting: Quoting) -> str:
    return _character(_ALL.ranges, quoting)


def with_lengths(text: Text) -> list[Regex]:
    """Trees that a string must all match. The lengths are part of a pattern where they can be."""
    trees = [regex.parse(pattern)[0] for pattern in text.patterns]
    for index, tree in enumerate(trees):
        if fitted := regex.within(tree, text.least, float("inf") if text.most is None else text.most):
            return [*trees[:index], fitted, *trees[index + 1 :]]
    return [*trees, Repeat(_ALL, text.least, text.most)]


@salted_cache(1024)
def is_empty(text: Text) -> bool | None:
    """Whether no string fits. None if llguidance gives up."""
    try:
        matcher = BYTES.start(f'start: "0" | TEXT\nTEXT: {terminal(text)}')
    except SchemaError:
        return None
    allowed = matcher.mask()[ord('"')]
    if allowed and matcher.consume(b'"'):
        matcher.mask()
    return None if matcher.error else not allowed


def _all_of(trees: Iterable[Regex], excluded: tuple[str, ...], quoting: Quoting) -> str:
    parts = [f"/{_enclosed(_spelled(tree, quoting), quoting)}/" for tree in trees]
    return " & ".join([*parts, *([f"~{terminal(Words(excluded), quoting)}"] if excluded else [])])


def _uncounted(tree: Regex) -> Regex:
    match tree:
        case Concat(parts) | Alternation(parts):
            return type(tree)(tuple(map(_uncounted, parts)))
        case Repeat(part, least, most):
            limit = _MAX_COUNTED if isinstance(part, Characters) else _MAX_COUNTED_GROUPS
            long = max(least, most or 0) > limit and _may_hold_tag(part)
            return Repeat(_uncounted(part), min(least, 1) if long else least, None if long else most)
    return tree


def _may_hold_tag(tree: Regex) -> bool:
    match tree:
        case Characters(ranges):
            return any(low <= ord("<") <= high for low, high in ranges)
        case Concat(parts) | Alternation(parts):
            return any(map(_may_hold_tag, parts))
    return isinstance(tree, Repeat) and _may_hold_tag(tree.part)


def _enclosed(inside: str, quoting: Quoting) -> str:
    return f"{_QUOTES[quoting]}(?:{inside}){_QUOTES[quoting]}"


def _any_word(words: Iterable[str], quoting: Quoting) -> str:
    return _trie(sorted(words), lambda text: "".join(_letter(letter, quoting) for letter in text))


def _trie(words: Sequence[str], spell: Callable[[str], str], depth: int = _TRIE_DEPTH) -> str:
    """Any of the sorted words, each common prefix spelled once, or the lexer would try every word at every byte."""
    if not depth:
        return "|".join(map(spell, words))
    branches = []
    for _, alike in groupby(words, lambda word: word[:1]):
        prefix = commonprefix(group := list(alike))  # noqa: RUF071
        rests = [word[len(prefix) :] for word in group]
        branches.append(spell(prefix) + (f"({_trie(rests, spell, depth - 1)})" if len(rests) > 1 else ""))
    return "|".join(branches)


@salted_cache(8192)
def _letter(letter: str, quoting: Quoting) -> str:
    return _character(ranges_of(letter), quoting)


def _spelled(tree: Regex, quoting: Quoting) -> str:
    match tree:
        case Characters(ranges):
            return _character(ranges, quoting)
        case Concat(parts):
            return "".join(_spelled(part, quoting) for part in parts)
        case Alternation(options):
            return f"(?:{'|'.join(_spelled(option, quoting) for option in options)})"
        case Repeat(part, least, most):
            return f"(?:{_spelled(part, quoting)}){{{least},{'' if most is None else most}}}"
    return ""


@salted_cache(1024)
def _character(ranges: Ranges, quoting: Quoting) -> str:
    """One character of the set: as it is, or escaped."""
    ranges = without(ranges, _SURROGATES)
    if quoting == "raw":
        return _class(ranges)
    unquoted = ((0, 0x1F), *ranges_of('"\\')) if quoting == "json" else ranges_of("\\" + quoting[-1])
    escapes = _SHORT_ESCAPES if quoting == "json" else _SHORT_ESCAPES | {"'": "'"}
    short = ranges_of(escape for held, escape in escapes.items() if any(a <= ord(held) <= b for a, b in ranges))
    ways = [_class(short)] if short else []
    ways += [f"u{_hex(low, high, 4)}" for low, high in without(ranges, ((0x10000, LAST),))]
    ways += [pair for low, high in without(ranges, ((0, 0xFFFF),)) for pair in _surrogate_pairs(low, high)]
    if quoting != "json":
        ways += [f"x{_hex(low, high, 2)}" for low, high in without(ranges, ((0x100, LAST),))]
        ways += [f"U{_hex(low, high, 8)}" for low, high in ranges]
    if not ways:
        return _NOTHING
    escaped = ways[0] if len(ways) == 1 else f"(?:{'|'.join(ways)})"
    return rf"(?:{_class(plain)}|\\{escaped})" if (plain := without(ranges, unquoted)) else rf"\\{escaped}"


def _surrogate_pairs(low: int, high: int) -> Iterator[str]:
    (first, start), (last, end) = divmod(low - 0x10000, 0x400), divmod(high - 0x10000, 0x400)
    spans = [(first, first, start, 0x3FF), (first + 1, last - 1, 0, 0x3FF), (last, last, 0, end)]
    for lead, last_lead, trail, last_trail in [(first, last, start, end)] if first == last else spans:
        if lead <= last_lead:
            yield rf"u{_hex(0xD800 + lead, 0xD800 + last_lead, 4)}\\u{_hex(0xDC00 + trail, 0xDC00 + last_trail, 4)}"


def _hex(low: int, high: int, digits: int) -> str:
    """The numbers in a range, with so many digits of either case."""
    if not digits:
        return ""
    size = 16 ** (digits - 1)
    (first, start), (last, end) = divmod(low, size), divmod(high, size)
    if first == last or (start, end) == (0, size - 1):
        spelled = "0123456789abcdef"[first : last + 1]
        return _class(ranges_of(spelled + spelled.upper())) + _hex(start, end, digits - 1)
    cuts = sorted({low, (first + 1) * size if start else low, last * size if end < size - 1 else high + 1, high + 1})
    return f"(?:{'|'.join(_hex(cuts[index - 1], cuts[index] - 1, digits) for index in range(1, len(cuts)))})"


def _class(ranges: Ranges) -> str:
    spans = [_code(low) + (f"-{_code(high)}" if high > low else "") for low, high in ranges]
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return spans[0]
    return f"[{''.join(spans)}]" if spans else _NOTHING


def _code(code: int) -> str:
    return chr(code) if code < 0x80 and chr(code).isalnum() else f"\\x{{{code:X}}}"
