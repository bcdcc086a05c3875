"""Finds the name that a misspelt one stands for, so that no field or keyword is silently ignored."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import Any

from rabbet._core.errors import InvalidRequest

_SHORT = 4  # letters, up to which one more or one less makes another word: `uid`, `data`, `mime`
_LONG = 10  # letters, from which two may be wrong
_LONGEST = 100


def refuse_misspellings(owner: Mapping[Any, object], known: Collection[str], where: str = "") -> None:
    """A key that is empty, or repeats what stands under the right one, loses nothing and is let through."""
    for key, value in owner.items():
        if key in known or value in (None, "", [], {}) or not (meant := closest(str(key), known)):
            continue
        if owner.get(meant) != value:
            raise misplaced(f"{where}.{key}".lstrip("."), f"{where}.{meant}".lstrip("."))


def misplaced(path: str, meant: str) -> InvalidRequest:
    return InvalidRequest(f"{path!r:.200} is not a field here: did you mean {meant}?", path[:200])


def closest(key: str, known: Iterable[str]) -> str | None:
    """For a request's field. A longer key may have more typos, and a very short one none."""
    letters = _letters(key[:_LONGEST])
    names = {_known_letters(name): name for name in known}
    for typos in range(1 if len(letters) < _SHORT else 2 if len(letters) < _LONG else 3):
        if found := next((name for name in names if _within(letters, name, typos)), None):
            return names[found]
    return None


def nearest(written: str, words: Iterable[str]) -> str | None:
    """For a schema's keyword. It is stricter, since schemas hold short keys of their authors' own."""
    letters = _letters(written)
    if not letters or len(letters) > _LONGEST:
        return None
    found = [(typos, word) for word in words if (typos := _typos(letters, _letters(word))) is not None]
    return min(found)[1] if found else None


def _typos(written: str, word: str) -> int | None:
    if len(word) <= _SHORT and sorted(written) != sorted(word):
        return None
    return next((count for count in range(3 if len(word) >= _LONG else 2) if _within(written, word, count)), None)


def _letters(name: str) -> str:
    """Case and punctuation count for nothing."""
    return re.sub(r"[\W_]", "", name.casefold())


_known_letters = cache(_letters)  # only of rabbet's own names, so that nothing of a request is kept


def _within(first: str, second: str, typos: int) -> bool:
    """A typo adds, drops or changes a letter, or swaps two."""
    if first == second or not typos or abs(len(first) - len(second)) > typos:
        return first == second
    while first[:1] == second[:1]:
        first, second = first[1:], second[1:]
    swapped = first[1::-1] + first[2:]
    corrected = ((first[1:], second), (first, second[1:]), (first[1:], second[1:]), (swapped, second))
    return any(_within(*pair, typos - 1) for pair in corrected)
