"""Finds a row's fields under the names that people give them."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import count

from rabbet._batch.fields import loose
from rabbet._core.errors import InvalidRequest

_SYNONYMS = {"id": ("customid",), "system": ("systemprompt", "systemmessage")}


def spelling(names: Sequence[str], wanted: str) -> list[str]:
    """The names that stand for the one that is wanted: "ID" is "id", unless another has that very name."""
    alike = [name for name in names if name == wanted]
    for each in (loose(wanted), *_SYNONYMS.get(wanted, ())):
        alike = alike or [name for name in names if loose(name) == each and not name.startswith("_")]  # no `_id`
    return alike


@lru_cache(256)
def spellings(names: tuple[str, ...], wanted: tuple[str, ...]) -> dict[str, str]:
    found = {}
    for each in wanted:
        if len(alike := spelling(names, each)) > 1:
            raise InvalidRequest(f"there is more than one column {each!r:.80} ({alike!r:.200}): rename the others")
        if alike:
            found[each] = alike[0]
    return found


def distinct(names: Iterable[str]) -> list[str]:
    """A name for each column, although a header may repeat one or leave it blank."""
    given = [name or f"column {number}" for number, name in enumerate(names, 1)]
    reserved, taken = set(given), dict[str, None]()
    for name in given:
        numbered = (other for number in count(2) if (other := f"{name} ({number})") not in reserved)
        reserved.add(name := next(numbered) if name in taken else name)
        taken[name] = None
    return list(taken)
