"""An immutable sequence that grows, and finds a member, in constant time."""

from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass(slots=True)
class Log:
    """Longer versions share its storage. Only growing an old version in a new way, after a rollback, copies it."""

    size: int = 0
    _items: list[Hashable] = field(default_factory=list)
    _first_seen: dict[Hashable, int] = field(default_factory=dict)

    def __contains__(self, item: Hashable) -> bool:
        return self._first_seen.get(item, self.size) < self.size

    def items(self) -> list[Hashable]:
        return self._items[: self.size]

    def plus(self, item: Hashable) -> "Log":
        items, first_seen, size = self._items, self._first_seen, self.size
        if size < len(items) and items[size] != item:
            items, first_seen = items[:size], first_seen.copy()
            for dropped in self._items[size:]:
                if first_seen.get(dropped, -1) >= size:
                    del first_seen[dropped]
        if size == len(items):
            items.append(item)
            first_seen.setdefault(item, size)
        return Log(size + 1, items, first_seen)
