"""Cuts the keys of a large object into several lexemes each, at their common prefixes.

The parser has an item for each kind of value that may follow a key, and its time grows with the square of their number.
After a prefix, only the few keys that begin so are left.

The lexer is greedy, and would run past a cut for any other lexeme that goes on from there. So the cuts belong to a
place, and hold for every object that may stand there. There are none where a key may be free, or where another
shape, which would cut its keys in its own way, may stand too.
"""

from collections.abc import Hashable, Iterator, Mapping
from itertools import groupby
from os.path import commonprefix

from rabbet._schemas.compiler.rules import MAX_TRACKED
from rabbet._schemas.shapes import Shape

Cuts = Mapping[str, tuple[str, ...]]
"""The parts of each key that is cut."""

MAX_KINDS = 8  # of values, among keys that need no further cut
MAX_CUTS = 6  # in one key: each adds to the chain of rules along which llguidance recurses


def cuts_at(shape: Shape) -> Cuts:
    if len(shape.keys) <= MAX_TRACKED or shape.mixed or not shape.closed:
        return {}
    kinds: dict[Hashable, int] = {}
    kind_of = {
        key: kinds.setdefault(tuple(option for rule in rules for option in rule.options), len(kinds))
        for key, rules in shape.keys.items()
    }
    return dict(_cut(shape.sorted_keys, kind_of, ()))


def _cut(keys: list[str], kind_of: Mapping[str, int], parts: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The sorted keys all begin with these parts, and go on after them."""
    start = sum(map(len, parts))
    is_mixed = len(parts) < MAX_CUTS and len({kind_of[key] for key in keys}) > MAX_KINDS
    for _, alike in groupby(keys, lambda key: key[start : start + 1]):
        group = list(alike)
        prefix = commonprefix(group)  # noqa: RUF071
        if is_mixed and (longer := [key for key in group if key != prefix]):
            yield from _cut(longer, kind_of, (*parts, prefix[start:]))
            group = group[: len(group) - len(longer)]
        yield from ((key, (*parts, key[start:])) for key in group if parts)
