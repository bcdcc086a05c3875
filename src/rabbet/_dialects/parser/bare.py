"""Parses values without quotes, which are bare strings and nested elements, and writes them as JSON."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count

from rabbet._core.errors import InvalidOutput
from rabbet._dialects.dialect import Calls
from rabbet._dialects.grammar.arguments import ITEM, TAG_NAME, left_out, takes_items
from rabbet._dialects.grammar.bare import MAX_BREAKS
from rabbet._dialects.parser.lexer import TOKEN, Delimiters, Parse, ParseError, typed
from rabbet._dialects.parser.values import MAX_DEPTH, ValueParser
from rabbet._json.values import Kind
from rabbet._schemas import separators
from rabbet._schemas.compiler.rules import Text
from rabbet._schemas.shapes import Shape

_NULLS = ("null", "None")
_BREAKS = re.compile(r"\n*")
_NAME, _TAG_END, _ITEM = re.compile(f"{TAG_NAME}*"), Delimiters(">"), Delimiters([f"{ITEM}>"])


@dataclass(frozen=True)
class ValueSchema:
    """The compiled schema of one value. Without quotes, only it tells the string `2` from the number."""

    shape: Shape
    validate: Callable[..., bool]  # whether a value fits a rule's terms
    droppable: bool = False  # `null` leaves its key out

    def member(self, key: str) -> "ValueSchema":
        droppable = self.shape.drops_null(key) and key not in self.shape.required
        return replace(self, shape=self.shape.member(key), droppable=droppable)

    def item(self, index: int) -> "ValueSchema":
        return replace(self, shape=self.shape.item(index), droppable=False)

    @property
    def kinds(self) -> set[Kind]:
        """With null if that leaves the key out, unless any text is a string here."""
        kinds = self.shape.kinds
        return kinds | {"null"} if self.droppable and kinds == {"string"} and Text() not in self.shape.texts else kinds

    def fits(self, value: object) -> bool:
        return any(self.validate(value, rule.terms) for rule in self.shape.rules)

    def parse(
        self, values: ValueParser, text: Callable[[Callable[[str], None]], Parse[None]], kinds: set[Kind]
    ) -> Parse[None]:
        """Writes a bare text as the JSON value that it stands for. A string streams once it is known to be one."""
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
            values.write(self._to_json(values, held))

    def _to_json(self, values: ValueParser, text: str) -> str:
        """The value that the text parses as, unless the schema allows the text as a string and not that value."""
        as_string = json.dumps(text, ensure_ascii=False)
        only_as_number = self.shape.takes_separators and not self.shape.spells_number
        if only_as_number and separators.meaning(text) and not self.fits(text):
            return text  # a near miss, which is repaired later
        try:
            parsed = values.to_json(text)
        except ValueError:
            return as_string
        if (value := json.loads(parsed)) is None and self.shape.only_quotes:
            return parsed if "null" in self.kinds else as_string
        return as_string if isinstance(value, str) or (self.fits(text) and not self.fits(value)) else parsed


class BareParser:
    """Parses what `BareRules` allows: a string between tags, and the markup that follows a value there."""

    def __init__(self, values: ValueParser, calls: Calls) -> None:
        syntax, symbols = values.syntax, values.symbols
        self._values = values
        self._lexer = values.lexer
        self._marks = cache(symbols.delimiters)
        self._end = end = syntax.string_end
        self._quoting_tag = syntax.quoting_tag(symbols.vocabulary)
        rests = calls.followers[:2] or [mark.removeprefix(end) for mark in (syntax.separator, syntax.closer)]
        self._separator, self._closer = map(symbols.delimiter, rests)
        self._heads = calls.heads
        self._followers = Delimiters(filter(None, [*self._heads, self._separator, self._closer]))

    def value(self, assign: str, schema: ValueSchema) -> Parse[None]:
        """From `assign`, which has just been taken, through the closing tag."""
        values, syntax = self._values, self._values.syntax
        kinds: set[Kind] = {"string"} if "string" in syntax.typed else schema.kinds
        if "string" in kinds and assign == values.symbols.delimiter(syntax.assign_for("string")):
            wrapped = syntax.wrapper and (yield from self._lexer.sees(self._marks(syntax.wrapper.opener)))
            yield from schema.parse(values, self._text, {"string"} if wrapped else kinds)
        else:
            yield from values.value()
            yield from self._lexer.expect(self._marks(self._end))

    def _text(self, emit: Callable[[str], None]) -> Parse[None]:
        lexer, wrapper = self._lexer, self._values.syntax.wrapper
        tag = self._quoting_tag if lexer.taken and not TOKEN.split(lexer.taken)[-1] else ""
        if wrapper and (yield from lexer.take(self._marks(wrapper.opener))):
            yield from self._segment(wrapper.closer + self._end, tag, emit)
        elif not (yield from lexer.take(self._marks(self._end.lstrip("\n")))):
            yield from self._segment(self._end, tag, emit)
        while self._heads:
            closing = typed(lexer.taken)
            breaks = yield from lexer.run(_BREAKS)
            if len(breaks) <= MAX_BREAKS and (yield from lexer.sees(self._followers)):
                return
            if lexer.ended and (not lexer.pending or self._followers.begins(lexer.pending)):
                raise ParseError
            lexer.put_back(breaks)
            emit(closing)
            yield from self._segment(self._end, tag, emit)

    def has_next(self) -> Parse[bool]:
        """Takes what follows a closing tag, and tells whether that begins another argument."""
        lexer = self._lexer
        while True:
            if self._heads:
                yield from lexer.run(_BREAKS)
            take = lexer.expect if self._separator and self._closer else lexer.take
            if (found := (yield from take(self._followers)) or "") not in self._heads:
                return found == self._separator

    def _segment(self, end: str, tag: str, emit: Callable[[str], None]) -> Parse[None]:
        """Up to and including `end`. Once the text has quoted `tag`, a typed `end` is quoted too."""
        lexer, closing, quoting = self._lexer, self._values.symbols.delimiter(end), False
        marks = Delimiters(filter(None, [tag, closing]))
        while (found := (yield from lexer.through(marks, emit))) != closing or (
            quoting and not TOKEN.search(lexer.taken)
        ):
            quoting = quoting or found == tag
            emit(lexer.taken)


class ElementParser:
    """Parses what `ElementRules` allows."""

    def __init__(self, values: ValueParser) -> None:
        syntax, symbols = values.syntax, values.symbols
        self._lexer = values.lexer
        self._values = values
        self._fence = symbols.delimiters(syntax.fence)
        self._closer = symbols.delimiters(syntax.closer)
        self._opening, self._closing = (symbols.delimiter(syntax.fence + start) for start in ("<", "</"))
        self._tags, self._closings = Delimiters([self._opening, self._closing]), Delimiters([self._closing])

    def arguments(self, schema: ValueSchema) -> Parse[None]:
        yield from self._members(schema, 1, opened=(yield from self._opens()))
        yield from self._lexer.expect(self._closer)

    def _opens(self) -> Parse[bool]:
        """Takes the start of an opening tag, or else leaves a closing one."""
        tag = yield from self._lexer.expect(self._tags)
        if self._lexer.ended and not self._lexer.pending:
            raise ParseError
        if tag == self._closing:
            self._lexer.put_back(tag)
        return tag == self._opening

    def _members(self, schema: ValueSchema, depth: int, *, opened: bool) -> Parse[None]:
        lexer, write, written = self._lexer, self._values.write, set[str]()
        with_bracket = Delimiters(key for key in schema.shape.keys if ">" in key)

        def write_key(key: str) -> None:
            write(f"{', ' if written else ''}{json.dumps(key, ensure_ascii=False)}: ")
            written.add(key)

        write("{")
        while opened:
            parts = [(yield from lexer.take(with_bracket)) or ""]
            yield from lexer.through(_TAG_END, parts.append)
            write_key(key := "".join(parts))
            yield from self._element(schema.member(key), key, depth)
            opened = yield from self._opens()
        for key in left_out(schema.shape):
            if key not in written:
                write_key(key)
                write("null")
        write("}")

    def _items(self, schema: ValueSchema, depth: int) -> Parse[None]:
        for index in count():
            self._values.write(", " if index else "[")
            yield from self._lexer.expect(_ITEM)
            yield from self._element(schema.item(index), ITEM, depth)
            if not (yield from self._opens()):
                break
        self._values.write("]")

    def _element(self, schema: ValueSchema, key: str, depth: int) -> Parse[None]:
        """From the end of its opening tag to that of its closing one."""
        lexer, kinds = self._lexer, schema.kinds
        if depth >= MAX_DEPTH:
            raise InvalidOutput(f"a call's arguments nest deeper than {MAX_DEPTH} levels")
        tagged = kinds - {"string"} and (yield from lexer.sees(self._tags))
        if tagged and kinds & {"array", "object"} and (yield from self._opens()):
            listed = takes_items(schema.shape) and (yield from lexer.sees(_ITEM))
            yield from self._items(schema, depth + 1) if listed else self._members(schema, depth + 1, opened=True)
        elif tagged and not ("string" in kinds and schema.fits("")) and (yield from lexer.sees(self._closings)):
            empties: tuple[object, ...] = ([], dict.fromkeys(left_out(schema.shape)), None)
            self._values.write(json.dumps(next(filter(schema.fits, empties), None), ensure_ascii=False))
        elif "string" in kinds:
            yield from schema.parse(self._values, partial(self._text, key), kinds)
            return
        else:
            yield from self._values.value()
        yield from self._text(key, lambda _: None)

    def _text(self, key: str, emit: Callable[[str], None]) -> Parse[None]:
        """Through the first closing tag that another tag follows."""
        lexer, own = self._lexer, Delimiters([f"{key}>"])
        while True:
            start = yield from lexer.through(self._closings, emit)
            name = (yield from lexer.take(own)) or (yield from lexer.run(_NAME))
            if name and not name.endswith(">"):
                name += (yield from lexer.take(_TAG_END)) or ""
            if name.endswith(">") and (yield from lexer.sees(self._fence)):
                return
            if lexer.ended and (not lexer.pending or self._fence.begins(lexer.pending)):
                raise ParseError
            emit(typed(start) + name)
