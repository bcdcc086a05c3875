"""What has been learned of how replies go: hit rates, and what came up where."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from time import monotonic
from typing import Generic, TypeVar

from rabbet._engine.eviction import next_to_go
from rabbet._engine.request import Owner

T = TypeVar("T")

_REMEMBERED = 8192  # of each kind of lesson
MAX_LESSONS = 16 * _REMEMBERED  # for all salts together
_PER_SALT = 512  # lessons that a salt counts for by itself, which bounds how many there are
_FADING = 0.97  # at each try, so that guesses back off soon when they begin to miss
_PRIOR_WEIGHT = 2  # tries
_LONGEST_STREAK = 4


@dataclass(frozen=True, slots=True)
class Usual(Generic[T]):
    """What mostly comes up. A streak grows with each repeat, and must be worn down before something else takes over."""

    thing: T
    streak: int


class _Latest(OrderedDict[Hashable, T]):
    def put(self, key: Hashable, value: T) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > _REMEMBERED:
            self.popitem(last=False)


class Tally(_Latest[Usual[T]]):
    def add(self, key: Hashable, thing: T) -> None:
        usual = self.get(key)
        if usual and usual.thing == thing:
            self.put(key, Usual(thing, min(usual.streak + 1, _LONGEST_STREAK)))
        elif usual and usual.streak > 1:
            self.put(key, Usual(usual.thing, usual.streak - 1))
        else:
            self.put(key, Usual(thing, 0 if usual else 1))


class Rates(_Latest[tuple[float, float]]):
    def chance(self, prior: float, situations: Iterable[Hashable]) -> float:
        """The situations go from general to particular, and each is the prior of the next."""
        for situation in situations:
            hits, tries = self.get(situation, (0, 0))
            prior = (hits + _PRIOR_WEIGHT * prior) / (tries + _PRIOR_WEIGHT)
        return prior

    def record(self, situations: Iterable[Hashable], hit: bool) -> None:
        for situation in situations:
            hits, tries = self.get(situation, (0, 0))
            self.put(situation, (hits * _FADING + hit, tries * _FADING + 1))


@dataclass(frozen=True, slots=True)
class Anchor:
    """Where in its prompt a value was found."""

    before: bytes
    ahead: bool  # of where the value before it was found
    capitalised: bool  # the value has a capital where the prompt has none


class Lessons:
    """Used on the engine's thread alone."""

    def __init__(self) -> None:
        self.rates = Rates()
        self.capabilities = Tally[int]()  # the token that follows a field and the start of its value
        self.endings = Tally[int]()  # the token that ends a field's value
        self.anchors = _Latest[Anchor]()

    @property
    def size(self) -> int:
        return len(self.rates) + len(self.capabilities) + len(self.endings) + len(self.anchors)


@dataclass(eq=False)
class _Learned:
    lessons: Lessons
    owner: Owner
    used_at: float


class LessonsBySalt:
    """Whether a guess was right shows in a reply's usage, and would tell of other clients' values."""

    def __init__(self) -> None:
        self._learned: dict[str | None, _Learned] = {}  # the least recently used first

    def of(self, owner: Owner) -> Lessons:
        known = self._learned.pop(owner.salt, None)
        latest = _Learned(known.lessons if known else Lessons(), owner, monotonic())
        others = list(self._learned.values())
        while others and _weight([*others, latest]) > MAX_LESSONS:
            others.remove(self._learned.pop(next_to_go(others, _weight).owner.salt))
        self._learned[owner.salt] = latest
        return latest.lessons


def _weight(learned: list[_Learned]) -> int:
    return sum(each.lessons.size + _PER_SALT for each in learned)
