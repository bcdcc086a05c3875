"""Cuts markup at places that no token or tag spans."""

import re
from collections.abc import Sequence
from itertools import takewhile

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


def _alike(rows: Sequence[list[str]]) -> list[str]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))]
