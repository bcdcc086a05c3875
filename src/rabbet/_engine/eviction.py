"""Chooses what to evict when memory is short, so that one client's flood does not push out what others are using."""

from collections import defaultdict
from collections.abc import Callable
from time import monotonic
from typing import Protocol, TypeVar

from rabbet._engine.request import Owner

IN_USE = 600  # seconds after its last use. Without a limit, clients that have left would crowd out the one that has not


class Evictable(Protocol):
    owner: Owner
    used_at: float


T = TypeVar("T", bound=Evictable)


def next_to_evict(items: list[T], weigh: Callable[[list[T]], int]) -> T:
    """The least recently used, which is first. If even that is in use, the oldest of the client who holds most."""
    by_client = defaultdict[str, list[T]](list)
    for item in items:
        by_client[item.owner.client].append(item)
    if len(by_client) == 1 or monotonic() - items[0].used_at > IN_USE:
        return items[0]
    return max(by_client.values(), key=weigh)[0]
