"""What has been learned of how replies go: hit rates, and what came up where."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

_REMEMBERED = 8192  # of each kind of lesson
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
        self.habits = Tally[int]()  # the token that follows a field and the start of its value
        self.endings = Tally[int]()  # the token that ends a field's value
        self.anchors = _Latest[Anchor]()
