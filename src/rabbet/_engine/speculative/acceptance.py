"""Acceptance statistics: how often each kind of candidate was right, and what each field held."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple, TypeVar

from rabbet._engine.eviction import next_to_evict
from rabbet._engine.request import Owner
from rabbet._engine.speculative.search import Anchor

T = TypeVar("T")

_TABLE_SIZE = 8192
MAX_ENTRIES = 16 * _TABLE_SIZE  # for all salts together
_PER_SALT = 512  # entries that a salt counts for by itself, which bounds the number of salts
_DECAY = 0.97  # at each trial, so that drafts back off soon when they begin to be rejected
_PRIOR_WEIGHT = 2  # trials
_LONGEST_STREAK = 4
_RECENT_VALUES = 8


class Statistics:
    def __init__(self) -> None:
        self.rates = AcceptanceRates()
        self.next_tokens = _UsualTokens()  # by a field and the start of its value
        self.endings = _UsualTokens()  # by field: the token that ends its value
        self.anchors = _Table[Anchor]()  # by field
        self.choices = _RecentValues()  # by field: the values of its enum that have come up

    @property
    def size(self) -> int:
        return len(self.rates) + len(self.next_tokens) + len(self.endings) + len(self.anchors) + len(self.choices)


class _Table(OrderedDict[Hashable, T]):
    """Keeps the entries that were put last."""

    def put(self, key: Hashable, value: T) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > _TABLE_SIZE:
            self.popitem(last=False)


class AcceptanceRates(_Table[tuple[float, float]]):
    def chance(self, prior: float, keys: Iterable[Hashable]) -> float:
        """The keys go from general to particular, and the rate under each is the prior of the next."""
        for key in keys:
            accepted, trials = self.get(key, (0, 0))
            prior = (accepted + _PRIOR_WEIGHT * prior) / (trials + _PRIOR_WEIGHT)
        return prior

    def record(self, keys: Iterable[Hashable], is_accepted: bool) -> None:
        for key in keys:
            accepted, trials = self.get(key, (0, 0))
            self.put(key, (accepted * _DECAY + is_accepted, trials * _DECAY + 1))


class _Usual(NamedTuple):
    token: int
    streak: int  # grows with each repeat, and other tokens must wear it down before they take over


class _UsualTokens(_Table[_Usual]):
    def add(self, key: Hashable, token: int) -> None:
        usual = self.get(key)
        if usual and usual.token == token:
            self.put(key, _Usual(token, min(usual.streak + 1, _LONGEST_STREAK)))
        elif usual and usual.streak > 1:
            self.put(key, _Usual(usual.token, usual.streak - 1))
        else:
            self.put(key, _Usual(token, 0 if usual else 1))


class _RecentValues(_Table[tuple[bytes, ...]]):
    def add(self, key: Hashable, value: bytes) -> None:
        self.put(key, tuple(dict.fromkeys([value, *self.get(key, ())]))[:_RECENT_VALUES])


@dataclass(eq=False)
class _Owned:
    statistics: Statistics
    owner: Owner
    used_at: float


class StatisticsBySalt:
    """Kept apart, since accepted drafts show in a reply's usage, and would tell of other clients' values."""

    def __init__(self) -> None:
        self._by_scope: dict[object, _Owned] = {}  # the least recently used first

    def of(self, owner: Owner) -> Statistics:
        known = self._by_scope.pop(owner.scope, None)
        latest = _Owned(known.statistics if known else Statistics(), owner, monotonic())
        others = list(self._by_scope.values())
        while others and _size([*others, latest]) > MAX_ENTRIES:
            others.remove(self._by_scope.pop(next_to_evict(others, _size).owner.scope))
        self._by_scope[owner.scope] = latest
        return latest.statistics


def _size(owned: list[_Owned]) -> int:
    return sum(each.statistics.size + _PER_SALT for each in owned)
