"""What may stand at one place of a value, whichever branch of the schema is taken, and the near misses that may.

A near miss is a spelling that is not valid, but has one plain meaning. The grammar and the guards both ask here, so
the grammar allows just what the guards repair.
"""

import re
from functools import cached_property
from typing import TypeVar

from rabbet._json.values import Kind
from rabbet._schemas import separators
from rabbet._schemas.compiler.rules import Array, Constant, Number, Object, Option, Rule, Text, Words
from rabbet._schemas.formats import CLOCK, DATE, matches

T = TypeVar("T")
_Known = dict[object, "Shape"]

_SHORT_TIME = rf"({CLOCK})(:[0-5][0-9](?:\.[0-9]+)?)?([Zz]|[+-]{CLOCK})?"
_NEAR_FORMATS = {"time": f"^(){_SHORT_TIME}$", "date-time": f"^({DATE}[Tt ]){_SHORT_TIME}$"}
_KINDS: dict[type, Kind] = {Object: "object", Array: "array", Text: "string", Words: "string", Number: "number"}


def kind_of(option: Option) -> Kind:
    if isinstance(option, Constant):
        return "null" if option.value is None else "boolean"
    return _KINDS[type(option)]


class Shape:
    """`lenient` is whether near misses are taken here. Below a choice between rules none is, as it could be valid.

    While `generating`, an object that lists its properties gets only those. If `mixed`, the grammar may use other
    shapes at this place too.
    """

    def __init__(
        self,
        rules: tuple[Rule, ...],
        *,
        lenient: bool,
        generating: bool = True,
        mixed: bool = False,
        known: _Known | None = None,
    ) -> None:
        self.rules, self.lenient, self.generating, self.mixed = rules, lenient, generating, mixed
        self.options = [option for rule in rules for option in rule.options]
        self.objects, self.arrays, self.numbers = self._all(Object), self._all(Array), self._all(Number)
        self.texts = self._all(Text)
        self.quotes = any(text.quote for text in self.texts)
        self.only_quotes = self.quotes and all(text.quote for text in self.texts)
        self.kinds = set(map(kind_of, self.options))
        self.lenient_inside = lenient and len(rules) == 1
        self.takes_quoted = lenient and "string" not in self.kinds  # "36" for 36, and "true" for true
        self.takes_separators = lenient and bool(self.numbers)  # 1,250 for 1250
        self.whole = bool(self.numbers) and all(number.whole for number in self.numbers)  # 3.0 is written 3
        self._members: dict[str | None, Shape] = {}
        self._known = {} if known is None else known

    @cached_property
    def words(self) -> list[str]:
        return sorted({word for each in self._all(Words) for word in each.values})

    @cached_property
    def near_format(self) -> str:
        """The format for which seconds and a zone may be left out."""
        alone = self.lenient and len(self.texts) == 1 and not self.words
        return self.texts[0].format if alone and self.texts[0].format in _NEAR_FORMATS else ""

    @cached_property
    def spells_number(self) -> bool:
        """Whether a string here is only another way to write a number, as a decimal's is."""
        if not (self.takes_separators and len(self.texts) == 1) or self.words:
            return False
        return self.texts[0] == Text(self.texts[0].patterns) and self.fits_text("1000") and not self.fits_text("1,000")

    @cached_property
    def near_texts(self) -> tuple[Text, ...]:
        if self.spells_number:
            return (Text((f"^(?:{separators.SEPARATED})$",)),)
        return (Text((_NEAR_FORMATS[self.near_format],)),) if self.near_format else ()

    @cached_property
    def keys(self) -> dict[str, list[Rule]]:
        """The named keys in the schema's order, each with its rules."""
        keys: dict[str, list[Rule]] = {}
        for option in self.objects:
            for key, rule in option.named.items():
                if rule.options:
                    keys.setdefault(key, []).append(rule)
        return keys

    @cached_property
    def order(self) -> list[str]:
        return list(self.keys)

    @cached_property
    def places(self) -> dict[str | int, int]:
        return {key: index for index, key in enumerate(self.keys)}

    @cached_property
    def sorted_keys(self) -> list[str]:
        return sorted(self.keys)

    @cached_property
    def required(self) -> dict[str, None]:
        """The keys that every object here has, in order."""
        return dict.fromkeys(key for key in self.keys if all(key in each.required for each in self.objects))

    @cached_property
    def closed(self) -> bool:
        """Whether an object here has only named keys."""
        return bool(self.objects) and not self._open

    def fits_text(self, text: str) -> bool:
        """By the patterns alone."""
        return any(all(matches(pattern, text) for pattern in each.patterns) for each in self.texts)

    def go_together(self, key: str | int, other: str) -> bool:
        return key not in self.keys or any(key in each.named and other in each.named for each in self.objects)

    def member(self, key: str | None) -> "Shape":
        """None stands for any key without a name."""
        if key not in self.keys:
            return self._member(key)
        if key not in self._members:  # asked for most tokens of a reply
            self._members[key] = self._member(key)
        return self._members[key]

    def item(self, index: int) -> "Shape":
        rules = [each.item(index) for each in self.arrays if each.most is None or index < each.most]
        return self._shape(rules, mixed=len(self.arrays) > 1)

    def drops_null(self, key: str) -> bool:
        """Whether `null` for this key can only mean that it is left out."""
        member = self.member(key)
        return member.lenient and "null" not in member.kinds and key in self.keys and not self._counts_keys

    def completed(self, text: str) -> tuple[str, bool] | None:
        """What a string that is a near miss means, and whether that takes a guess, such as a time's zone."""
        if self.spells_number and not self.fits_text(text) and (number := separators.meaning(text)):
            return number, separators.is_ambiguous(text)
        if not (self.near_format and (found := re.match(_NEAR_FORMATS[self.near_format], text))):
            return None
        day, clock, seconds, zone = found.groups()
        whole = f"{day.replace(' ', 'T')}{clock}{seconds or ':00'}{zone or 'Z'}"
        return (whole, not zone) if whole != text else None

    @cached_property
    def _open(self) -> list[Object]:
        return [option for option in self.objects if not option.closed and not (option.listed and self.generating)]

    @cached_property
    def _counts_keys(self) -> bool:
        return any(option.least or option.most is not None for option in self.objects)

    def _member(self, key: str | None) -> "Shape":
        free = [each for each in self._open if key not in each.named]
        rules = [rule for each in free for rule in (*each.patterned.values(), each.others) if rule.options]
        # The grammar has one rule for all keys without a name, so it cannot treat some of them differently.
        mixed = bool(free) and (len(self.objects) > 1 or bool(free[0].patterned))
        return self._shape([*(self.keys.get(key, ()) if key is not None else ()), *rules], mixed=mixed)

    def _shape(self, rules: list[Rule], *, mixed: bool) -> "Shape":
        key = tuple(dict.fromkeys(rules)), self.lenient_inside and not mixed, mixed
        if key not in self._known:
            self._known[key] = Shape(key[0], lenient=key[1], generating=self.generating, mixed=mixed, known=self._known)
        return self._known[key]

    def _all(self, kind: type[T]) -> list[T]:
        return [option for option in self.options if isinstance(option, kind)]
