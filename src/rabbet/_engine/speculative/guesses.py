"""The ways to guess one token, each with the situations under which its hits are counted.

Under a grammar, a reply alternates between dictated text and values that the model chooses. The dictated text before
a value is its field. Values of one field tend to be alike, or to be copied from like places in their prompts.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from rabbet._engine.speculative.lessons import Lessons
from rabbet._engine.speculative.sources import Sources

HABIT_TOKENS = 6  # of a value; after these it is unlikely to be one that has come up before

# Hit rates to start from. Values in a structure are mostly copied, and prose mostly is not.
_PROSE_PRIORS = {1: 0.1, 2: 0.25, 3: 0.4, 4: 0.55, 8: 0.8, 16: 0.9}  # by the tokens that have matched
_VALUE_PRIORS = {1: 0.65, 2: 0.8, 3: 0.85, 4: 0.85, 8: 0.9, 16: 0.9}
_HABIT_PRIORS = (0.2, 0.4, 0.6, 0.75, 0.85)  # by streak
_BREAKS = {
    "word": (1, 0.02),
    "capital": (1, 0.1),
    "joint": (0.9, 0.1),
    "space": (0.6, 0.4),
    "title": (0.5, 0.4),  # a space, where the copy gives the next word a capital
    "stop": (0.2, 0.8),
}
"""By what follows in the source: a factor for the chance that a copy goes on, and the chance that the value ends."""


@dataclass(frozen=True, slots=True)
class Place:
    """Where a reply stands."""

    cursor: int  # how far into the source it has copied
    field: bytes = b""  # the end of all dictated text, without its whitespace
    due: bytes = b""  # the part of that which is yet to be written
    value: bytes = b""  # the start of what has been chosen since
    size: int = 0  # of the whole value
    tokens: int = 0
    last: int = -1  # the value's last token
    source: int | None = None  # where a copy would go on
    matched: int = 0  # tokens of the copy so far
    capitals: int = 0  # that the copy has put in so far
    reached: int | None = None  # the end of the value's last copied token in the source
    broke_off: int | None = None  # where in the source the last long copy was left


@dataclass(frozen=True, slots=True)
class Guess:
    token: int
    prior: float
    situations: tuple[Hashable, ...]


def guesses(place: Place, sources: Sources, lessons: Lessons, due_token: int | None) -> list[Guess]:
    """`due_token` is how the tokenizer would begin the text that is due."""
    found = [_habit(place, lessons)]
    if place.due:
        found.append(None if due_token is None else Guess(due_token, 0.85, ("due", habit_key(place))))
    elif not place.tokens:
        found.append(_opening(place, sources, lessons))
    else:
        token = None if place.source is None else sources.token_at(place.source)
        following = None if place.source is None else _break_at(sources.text, place.source)
        found += [_copy(place, token, following), _ending(place, lessons, token, following)]
        if place.capitals and place.source is not None and following == "space":
            found.append(_copy(place, sources.token_at(place.source, capitalised=True), "title"))
    return [guess for guess in found if guess]


def _habit(place: Place, lessons: Lessons) -> Guess | None:
    if place.tokens >= HABIT_TOKENS or not (habit := lessons.capabilities.get(habit_key(place))):
        return None
    kind = "habit", habit.streak, bool(place.due or place.value)
    return Guess(habit.thing, _HABIT_PRIORS[habit.streak], (kind, (place.field, *kind, place.value)))


def _opening(place: Place, sources: Sources, lessons: Lessons) -> Guess | None:
    if not ((anchor := lessons.anchors.get(place.field)) and (start := sources.locate(anchor, place.cursor))):
        return None
    if (token := sources.token_at(start[0], capitalised=anchor.capitalised)) is None:
        return None
    return Guess(token, 0.3 + 0.03 * start[1], (("anchor", start[1]), (place.field, "anchor")))


def _copy(place: Place, token: int | None, following: str | None) -> Guess | None:
    if token is None or following is None:
        return None
    strength = max(length for length in _VALUE_PRIORS if length <= place.matched)
    if not place.field:
        return Guess(token, _PROSE_PRIORS[strength], (strength,))
    kind = following, min(place.capitals, 2)
    situations = ("copy", strength, *kind), (place.field, "copy", *kind), (place.field, token)
    return Guess(token, _VALUE_PRIORS[strength] * _BREAKS[following][0], situations)


def _ending(place: Place, lessons: Lessons, token: int | None, following: str | None) -> Guess | None:
    field = place.field
    if not field or not (ending := lessons.endings.get(field) or lessons.endings.get(field[-1:])):
        return None
    kind = "end", following or min(place.tokens, HABIT_TOKENS)
    situations = kind, (field, *kind), (field, *kind, token)
    return Guess(ending.thing, _BREAKS[following][1] if following else 0.25, situations)


def habit_key(place: Place) -> Hashable:
    return place.field, len(place.due), place.due[:1], place.value


def locate(place: Place, sources: Sources, lessons: Lessons) -> tuple[int, int] | None:
    anchor = lessons.anchors.get(place.field)
    return sources.locate(anchor, place.cursor) if anchor else None


def _break_at(text: bytearray, place: int) -> str:
    first, second = text[place : place + 1], text[place + 1 : place + 2]
    if first.isalnum() or b"\x80" <= first < b"\xff":
        return "word"
    if first == b" ":
        return "space" if second.islower() else "capital"
    return "joint" if second.isalnum() and first not in b"\n\xff" else "stop"
