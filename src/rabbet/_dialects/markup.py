"""Cuts markup at places that no token or tag spans."""

import re
from collections.abc import Sequence
from itertools import takewhile

from rabbet._core.vocabulary import Special, Vocabulary

NAME, ID, INDEX = "$name", "$id", "$index"  # fields of a header
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_][A-Z_ ]+\]")
FIELD = re.compile("(" + "|".join(map(re.escape, (NAME, ID, INDEX))) + ")")
_ATOM = re.compile(rf"{TAG.pattern}|\$?\w+|.", re.DOTALL)


def atoms(markup: str) -> list[str]:
    return _ATOM.findall(markup)


def common_start(*markups: str) -> str:
    return "".join(_alike([atoms(markup) for markup in markups]))


def common_end(*markups: str) -> str:
    return "".join(reversed(_alike([atoms(markup)[::-1] for markup in markups])))


def first_atom(markup: str) -> str:
    """With the whitespace before it."""
    rest = markup.lstrip()
    return markup[: len(markup) - len(rest)] + "".join(atoms(rest)[:1])


def quoting_tag(vocabulary: Vocabulary, assign: str, end: str) -> str:
    """The special token that opens a bare string, if one closes it too. Typed inside, it begins a quote."""
    last = vocabulary.parse(assign)[-1]
    closes = any(isinstance(piece, Special) for piece in vocabulary.parse(end))
    return last.text if closes and isinstance(last, Special) else ""


def _alike(rows: Sequence[list[str]]) -> list[str]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))]
