"""What the schema makes of a value without quotes. Only it tells the string `2` from the number."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from rabbet._dialects.parser.scanner import Reading
from rabbet._dialects.parser.values import ValueReader
from rabbet._schemas import separators
from rabbet._schemas.compiler.rules import Text
from rabbet._schemas.shapes import Kind, Shape

_NULLS = ("null", "None")


@dataclass(frozen=True)
class Place:
    shape: Shape
    judge: Callable[..., bool]  # whether a value fits a rule's terms
    droppable: bool = False  # `null` leaves its key out

    def member(self, key: str) -> "Place":
        droppable = self.shape.drops_null(key) and key not in self.shape.required
        return replace(self, shape=self.shape.member(key), droppable=droppable)

    def item(self, index: int) -> "Place":
        return replace(self, shape=self.shape.item(index), droppable=False)

    @property
    def kinds(self) -> set[Kind]:
        """With null if that leaves the key out, unless any text is a string here."""
        kinds = self.shape.kinds
        return kinds | {"null"} if self.droppable and kinds == {"string"} and Text() not in self.shape.texts else kinds

    def fits(self, value: object) -> bool:
        return any(self.judge(value, rule.terms) for rule in self.shape.rules)

    def read(
        self, values: ValueReader, text: Callable[[Callable[[str], None]], Reading[None]], kinds: set[Kind]
    ) -> Reading[None]:
        """Writes what a bare text means. A string streams from when it is known to be one."""
        held: str | None = ""

        def take(part: str) -> None:
            nonlocal held
            if held is None:
                values.write_characters(part)
                return
            held += part
            if kinds == {"string"} or (kinds == {"string", "null"} and not any(n.startswith(held) for n in _NULLS)):
                values.write('"')
                values.write_characters(held)
                held = None

        take("")
        yield from text(take)
        if held is None:
            values.write('"')
        elif kinds == {"string", "null"}:
            values.write("null" if held in _NULLS else json.dumps(held))
        else:
            values.write(self._meaning(values, held))

    def _meaning(self, values: ValueReader, text: str) -> str:
        """As JSON: what the text spells if the schema allows that, or does not allow the text itself."""
        as_string = json.dumps(text, ensure_ascii=False)
        only_as_number = self.shape.takes_separators and not self.shape.spells_number
        if only_as_number and separators.meaning(text) and not self.fits(text):
            return text  # a near miss, which is put right later
        try:
            spelled = values.respell(text)
        except ValueError:
            return as_string
        if (value := json.loads(spelled)) is None and self.shape.only_quotes:
            return spelled if "null" in self.kinds else as_string
        return as_string if isinstance(value, str) or (self.fits(text) and not self.fits(value)) else spelled
