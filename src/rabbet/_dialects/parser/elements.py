"""Reads arguments that are nested elements, as `element_rules` allows them, and writes them as JSON."""

import json
import re
from collections.abc import Callable
from functools import partial
from itertools import count

from rabbet._core.errors import InvalidOutput
from rabbet._dialects.dialect import Arguments
from rabbet._dialects.elements import ITEM, TAG_NAME, left_out, takes_items
from rabbet._dialects.parser.scanner import Cut, Delimiters, Reading, Scanner, marks_of
from rabbet._dialects.parser.values import MAX_DEPTH, ValueReader
from rabbet._dialects.place import Place
from rabbet._dialects.symbols import Symbols, typed

_NAME, _TAG_END, _ITEM = re.compile(f"{TAG_NAME}*"), Delimiters(">"), Delimiters([f"{ITEM}>"])


class ElementReader:
    def __init__(self, scanner: Scanner, symbols: Symbols, syntax: Arguments, values: ValueReader) -> None:
        self._scanner = scanner
        self._values = values
        self._fence = marks_of(symbols, syntax.fence)
        self._closer = marks_of(symbols, syntax.closer)
        self._opening, self._closing = (symbols.delimiter(syntax.fence + start) for start in ("<", "</"))
        self._tags, self._closings = Delimiters([self._opening, self._closing]), Delimiters([self._closing])

    def arguments(self, place: Place) -> Reading[None]:
        yield from self._members(place, 1, opened=(yield from self._opens()))
        yield from self._scanner.expect(self._closer)

    def _opens(self) -> Reading[bool]:
        """Takes the start of an opening tag, or else leaves a closing one."""
        tag = yield from self._scanner.expect(self._tags)
        if self._scanner.ended and not self._scanner.pending:
            raise Cut
        if tag == self._closing:
            self._scanner.put_back(tag)
        return tag == self._opening

    def _members(self, place: Place, depth: int, *, opened: bool) -> Reading[None]:
        scanner, write, written = self._scanner, self._values.write, set[str]()
        awkward = Delimiters(key for key in place.shape.keys if ">" in key)

        def write_key(key: str) -> None:
            write(f"{', ' if written else ''}{json.dumps(key, ensure_ascii=False)}: ")
            written.add(key)

        write("{")
        while opened:
            parts = [(yield from scanner.take(awkward)) or ""]
            yield from scanner.through(_TAG_END, parts.append)
            write_key(key := "".join(parts))
            yield from self._element(place.member(key), key, depth)
            opened = yield from self._opens()
        for key in left_out(place.shape):
            if key not in written:
                write_key(key)
                write("null")
        write("}")

    def _items(self, place: Place, depth: int) -> Reading[None]:
        for index in count():
            self._values.write(", " if index else "[")
            yield from self._scanner.expect(_ITEM)
            yield from self._element(place.item(index), ITEM, depth)
            if not (yield from self._opens()):
                break
        self._values.write("]")

    def _element(self, place: Place, key: str, depth: int) -> Reading[None]:
        """From the end of its opening tag to that of its closing one."""
        scanner, kinds = self._scanner, place.kinds
        if depth >= MAX_DEPTH:
            raise InvalidOutput(f"a call's arguments nest deeper than {MAX_DEPTH} levels")
        tagged = kinds - {"string"} and (yield from scanner.sees(self._tags))
        if tagged and kinds & {"array", "object"} and (yield from self._opens()):
            listed = takes_items(place.shape) and (yield from scanner.sees(_ITEM))
            yield from self._items(place, depth + 1) if listed else self._members(place, depth + 1, opened=True)
            yield from self._text(key, lambda _: None)
        elif tagged and not ("string" in kinds and place.fits("")) and (yield from scanner.sees(self._closings)):
            empties: tuple[object, ...] = ([], dict.fromkeys(left_out(place.shape)), None)
            self._values.write(json.dumps(next(filter(place.fits, empties), None), ensure_ascii=False))
            yield from self._text(key, lambda _: None)
        elif "string" in kinds:
            yield from place.read(self._values, partial(self._text, key), kinds)
        else:
            yield from self._values.value()
            yield from self._text(key, lambda _: None)

    def _text(self, key: str, emit: Callable[[str], None]) -> Reading[None]:
        """Through the first closing tag that another tag follows."""
        scanner, own = self._scanner, Delimiters([f"{key}>"])
        while True:
            start = yield from scanner.through(self._closings, emit)
            name = (yield from scanner.take(own)) or (yield from scanner.run(_NAME))
            if name and not name.endswith(">"):
                name += (yield from scanner.take(_TAG_END)) or ""
            if name.endswith(">") and (yield from scanner.sees(self._fence)):
                return
            if scanner.ended and (not scanner.pending or self._fence.begins(scanner.pending)):
                raise Cut
            emit(typed(start) + name)
