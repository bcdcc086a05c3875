"""A compiled schema: a rule for each place in a value, which lists the ways to be valid there.

Nothing here says how a value is spelled, so the same rules serve llguidance, GBNF and every dialect's arguments.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from rabbet._schemas.compiler.cases import Case, Terms

MAX_TRACKED = 64  # keys of one object: llguidance keeps those that have been written as the bits of a word


@dataclass(eq=False, repr=False)
class Rule:
    terms: Terms
    options: list["Option"] = field(default_factory=list)  # within llguidance's limits; none if no value fits
    exact: list[tuple["Option", Case]] = field(default_factory=list)  # before those limits, each with its source

    @property
    def path(self) -> str:
        return self.terms[0][0].path if self.terms else ""

    @property
    def has_number(self) -> bool:
        return any(isinstance(option, Number) for option in self.options)

    def parts(self) -> Iterator["Rule"]:
        return (part for option in self.options if isinstance(option, Array | Object) for part in option.parts())


@dataclass(frozen=True)
class Constant:
    value: bool | None


@dataclass(frozen=True)
class Words:
    """The strings of an `enum`."""

    values: tuple[str, ...]


@dataclass(frozen=True)
class Text:
    """A string that matches all the patterns. `least` and `most` are its lengths."""

    patterns: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()
    least: int = 0
    most: int | None = None
    format: str = ""  # if a format is all that it asks
    quote: bool = False  # it must be a passage of the user's text, which a guard sees to


@dataclass(frozen=True)
class Number:
    """No regex can bound a number that has an exponent, so a grammar allows any, and a guard holds it to this."""

    whole: bool = False
    bounds: tuple[tuple[str, float], ...] = ()  # by keyword
    factor: Fraction | None = None
    values: tuple[float, ...] = ()  # if they are listed


@dataclass(frozen=True, eq=False)
class Array:
    leading: tuple[Rule, ...]
    others: Rule
    least: int = 0
    most: int | None = None

    @property
    def longest(self) -> int | None:
        """`most`, or less if some item has no valid value."""
        limits = [index for index, rule in enumerate(self.parts()) if not rule.options]
        return min(limits if self.most is None else [*limits, self.most], default=None)

    def item(self, index: int) -> Rule:
        return self.leading[index] if index < len(self.leading) else self.others

    def needs(self) -> list[Rule]:
        return [self.item(index) for index in range(min(self.least, len(self.leading) + 1))]

    def parts(self) -> Iterator[Rule]:
        yield from (*self.leading, self.others)


@dataclass(frozen=True, eq=False)
class Object:
    named: Mapping[str, Rule]  # in the schema's order
    required: frozenset[str]
    others: Rule
    patterned: Mapping[str, Rule] = field(default_factory=dict)
    names: Rule | None = None  # for the keys that are not named
    least: int = 0
    most: int | None = None
    listed: bool = False  # it lists its properties and is silent on others, so a model is given only those

    @property
    def closed(self) -> bool:
        """Whether only the named keys are valid."""
        return not any(rule.options for rule in (self.others, *self.patterned.values()))

    def needs(self) -> list[Rule]:
        return [rule for key, rule in self.named.items() if key in self.required]

    def parts(self) -> Iterator[Rule]:
        yield from (*self.named.values(), *self.patterned.values(), self.others)


Option = Constant | Words | Text | Number | Array | Object
