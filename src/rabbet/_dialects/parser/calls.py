"""Reads a block of calls, and streams each one's arguments as JSON, whatever their encoding.

The turn's grammar has let this text through, so it is well formed, although it may end anywhere.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial

from rabbet._core.events import OutputEvent, ToolCallDelta, ToolCallEnd, ToolCallStart
from rabbet._core.messages import Tool, ToolCall
from rabbet._dialects.dialect import Arguments, Calls
from rabbet._dialects.grammar.rules import ID_CHARACTERS
from rabbet._dialects.markup import FIELD, ID, INDEX, NAME
from rabbet._dialects.parser.bare import BareReader
from rabbet._dialects.parser.elements import ElementReader
from rabbet._dialects.parser.scanner import Cut, Delimiters, Reading, Scanner, marks_of
from rabbet._dialects.parser.values import ValueReader
from rabbet._dialects.place import Place
from rabbet._dialects.symbols import Symbols
from rabbet._schemas.arguments import arguments_of
from rabbet._schemas.separators import respelled
from rabbet._schemas.shapes import Kind

_FIELDS = {ID: re.compile(f"{ID_CHARACTERS}*"), INDEX: re.compile("[0-9]*")}


class CallReader:
    def __init__(self, symbols: Symbols, tools: Sequence[Tool], emit: Callable[[OutputEvent], None]) -> None:
        self.count = 0
        self.writes_json = False  # whether the latest call's arguments are JSON as they stand
        self.expected = ""  # the markup that would lead to the schema's next key
        self._symbols = symbols
        self._tools = {tool.name: tool for tool in tools}
        self._names = Delimiters(self._tools)
        self._emit = emit
        self._marks = cache(partial(marks_of, symbols))
        self._scanner = Scanner()
        self._text: list[str] = []

    def block(self, scanner: Scanner, calls: Calls) -> Reading[None]:
        """Raises `Cut` if the text ends inside."""
        self._scanner = scanner
        yield from self._pass(calls.opener)
        while True:
            yield from self._call(calls)
            yield from self._pass(calls.trailer)
            marks = self._marks(calls.separator, calls.closer)
            found = yield from (scanner.expect(marks) if calls.closer else scanner.take(marks))
            if calls.separator is None or found != self._symbols.delimiter(calls.separator):
                return

    def _call(self, calls: Calls) -> Reading[None]:
        before, _, after = calls.header.partition(NAME)
        yield from self._pass(before)
        tool = self._tools[(yield from self._name(after))]
        index, call_id, self._text = self.count, f"call_{secrets.token_hex(8)}", []
        self.count, self.writes_json = self.count + 1, calls.arguments.is_json
        self._emit(ToolCallStart(index, call_id, tool.name))
        try:
            keys = _Keys(tool, calls.arguments)
            self.expected = keys.next(FIELD.split(after)[-1] + calls.arguments.opener)
            yield from self._pass(after.replace(NAME, tool.name))
            yield from self._arguments(calls, keys)
        except Cut:
            self._emit(ToolCallEnd(index, ToolCall(call_id, tool.name, {}, complete=False, text="".join(self._text))))
            raise
        finally:
            self.expected = ""
        text = "".join(self._text)
        self._emit(ToolCallEnd(index, ToolCall(call_id, tool.name, json.loads(respelled(text)), text=text)))

    def _name(self, after: str) -> Reading[str]:
        """The longest, unless it has run into the markup `after` a shorter one, as `a:1` does for `a` and its index."""
        scanner, names, mark = self._scanner, self._names, FIELD.split(after)[0]
        while True:
            name = yield from scanner.expect(names)
            shorter = [other for other in self._tools if mark and name.startswith(other + mark)]
            if not shorter or (yield from scanner.sees(self._marks(mark))):
                return name
            scanner.put_back(name)
            names = Delimiters(shorter)

    def _arguments(self, calls: Calls, keys: "_Keys") -> Reading[None]:
        scanner, syntax = self._scanner, calls.arguments
        values = ValueReader(scanner, self._symbols, syntax, self._write, keys.awkward)

        def value_after(key: str) -> Reading[None]:
            keys.written.add(key)
            self.expected = ""  # inside a quoted value, what looks like a separator is none
            yield from values.value()
            self.expected = keys.next(syntax.separator)

        if syntax.notation == "elements":
            yield from ElementReader(scanner, self._symbols, syntax, values).arguments(keys.place)
            return
        if syntax.is_json:
            yield from values.members(value_after)
            return
        if (yield from scanner.take(self._marks(syntax.empty))):
            self._write("{}")
            return
        yield from self._pass(syntax.opener)
        bare = BareReader(scanner, self._symbols, calls) if syntax.bare_strings else None
        assigns, before = self._marks(syntax.assign, *syntax.typed.values()), "{"
        while before:
            parts = [(yield from scanner.take(keys.awkward)) or ""]
            assign = yield from scanner.through(assigns, parts.append)
            self._write(f"{before}{json.dumps(key := ''.join(parts), ensure_ascii=False)}: ")
            if bare:
                keys.written.add(key)
                self.expected = keys.next(syntax.separator) or syntax.closer
                yield from self._bare_value(bare, syntax, assign, keys.place.member(key), values)
                more = yield from bare.goes_on()
            else:
                yield from value_after(key)
                mark = yield from scanner.expect(self._marks(syntax.separator, syntax.closer))
                more = mark == self._symbols.delimiter(syntax.separator)
            before = ", " if more else ""
        self._write("}")

    def _bare_value(
        self, bare: BareReader, syntax: Arguments, assign: str, place: Place, values: ValueReader
    ) -> Reading[None]:
        kinds: set[Kind] = {"string"} if "string" in syntax.typed else place.kinds
        if "string" in kinds and assign == self._symbols.delimiter(syntax.assign_for("string")):
            wrapped = syntax.wrapper and (yield from self._scanner.sees(self._marks(syntax.wrapper.opener)))
            yield from place.read(values, bare.text, {"string"} if wrapped else kinds)
        else:
            yield from values.value()
            yield from bare.close()

    def _pass(self, markup: str) -> Reading[None]:
        for part in filter(None, FIELD.split(markup)):
            yield from self._scanner.run(_FIELDS[part]) if part in _FIELDS else self._scanner.expect(self._marks(part))

    def _write(self, text: str) -> None:
        self._text.append(text)
        self._emit(ToolCallDelta(self.count - 1, text))


class _Keys:
    """What the schema says of one call's keys."""

    def __init__(self, tool: Tool, syntax: Arguments) -> None:
        self.written: set[str] = set()
        self._syntax = syntax
        decoder = arguments_of(tool).decoder
        self.place = Place(decoder.shape, decoder.compiled.fits)
        # A declared key may hold what looks like the end of one.
        self.awkward = Delimiters(key for key in _all_keys(tool.parameters) if syntax.assign[:1] in key)

    def next(self, mark: str) -> str:
        key = next((key for key in self.place.shape.keys if key not in self.written), None)
        if key is None or self._syntax.notation == "elements":
            return ""
        kinds = self.place.member(key).kinds
        kind = next(iter(kinds)) if len(kinds) == 1 else None
        opens = '"' if kind == "string" and self._syntax.is_json else ""
        return mark + key + (self._syntax.assign_for(kind) if kind else self._syntax.assign) + opens


def _all_keys(data: object) -> Iterator[str]:
    if isinstance(data, Mapping):
        yield from data
    for child in data.values() if isinstance(data, Mapping) else data if isinstance(data, list) else ():
        yield from _all_keys(child)
