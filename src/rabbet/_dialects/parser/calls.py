"""Parses a block of tool calls, and streams each one's arguments as JSON, whatever their notation.

The turn's grammar has let this text through, so it is well formed, although it may end anywhere. A call ends with
its `text` but no `arguments`: the text may hold near misses such as `1,250`, so it is parsed once they are repaired.
"""

import json
import re
import secrets
from collections.abc import Callable, Sequence
from functools import cache

from rabbet._core.events import OutputEvent, ToolCallDelta, ToolCallEnd, ToolCallStart
from rabbet._core.messages import Tool, ToolCall
from rabbet._dialects.dialect import FIELD, ID, INDEX, NAME, Arguments, Calls
from rabbet._dialects.grammar.rules import ID_CHARACTERS
from rabbet._dialects.parser.bare import BareParser, ElementParser, ValueSchema
from rabbet._dialects.parser.lexer import Delimiters, Lexer, Parse, ParseError, Symbols
from rabbet._dialects.parser.values import ValueParser
from rabbet._schemas.arguments import arguments_of
from rabbet._schemas.compiler.rules import Object, Rule
from rabbet._schemas.graph.node import reachable

_FIELDS = {ID: re.compile(f"{ID_CHARACTERS}*"), INDEX: re.compile("[0-9]*")}


class CallParser:
    def __init__(self, symbols: Symbols, tools: Sequence[Tool], emit: Callable[[OutputEvent], None]) -> None:
        self.count = 0
        self.writes_json = False
        self.expected = ""  # the markup that would lead to the schema's next key
        self._symbols = symbols
        self._tools = {tool.name: tool for tool in tools}
        self._names = Delimiters(self._tools)
        self._emit = emit
        self._marks = cache(symbols.delimiters)
        self._lexer = Lexer()
        self._text: list[str] = []

    def block(self, lexer: Lexer, calls: Calls) -> Parse[None]:
        """Raises `ParseError` if the text ends inside."""
        self._lexer = lexer
        yield from self._skip(calls.opener)
        while True:
            yield from self._call(calls)
            yield from self._skip(calls.trailer)
            marks = self._marks(calls.separator, calls.closer)
            found = yield from (lexer.expect(marks) if calls.closer else lexer.take(marks))
            if calls.separator is None or found != self._symbols.delimiter(calls.separator):
                return

    def _call(self, calls: Calls) -> Parse[None]:
        before, _, after = calls.header.partition(NAME)
        yield from self._skip(before)
        tool = self._tools[(yield from self._name(after))]
        index, call_id, self._text = self.count, f"call_{secrets.token_hex(8)}", []
        self.count, self.writes_json = self.count + 1, calls.arguments.is_json
        self._emit(ToolCallStart(index, call_id, tool.name))
        try:
            keys = _Keys(tool, calls.arguments)
            self.expected = keys.next(FIELD.split(after)[-1] + calls.arguments.opener)
            yield from self._skip(after.replace(NAME, tool.name))
            yield from self._arguments(calls, keys)
        except ParseError:
            self._emit(ToolCallEnd(index, ToolCall(call_id, tool.name, {}, complete=False, text="".join(self._text))))
            raise
        finally:
            self.expected = ""
        self._emit(ToolCallEnd(index, ToolCall(call_id, tool.name, {}, text="".join(self._text))))

    def _name(self, after: str) -> Parse[str]:
        """The longest, unless it has run into the markup `after` a shorter one, as `a:1` does for `a` and its index."""
        lexer, names, mark = self._lexer, self._names, FIELD.split(after)[0]
        while True:
            name = yield from lexer.expect(names)
            shorter = [other for other in self._tools if mark and name.startswith(other + mark)]
            if not shorter or (yield from lexer.sees(self._marks(mark))):
                return name
            lexer.put_back(name)
            names = Delimiters(shorter)

    def _arguments(self, calls: Calls, keys: "_Keys") -> Parse[None]:
        lexer, syntax = self._lexer, calls.arguments
        values = ValueParser(lexer, self._symbols, syntax, self._write, keys.ambiguous)

        def value_after(key: str) -> Parse[None]:
            keys.written.add(key)
            self.expected = ""  # inside a quoted value, what looks like a separator is none
            yield from values.value()
            self.expected = keys.next(syntax.separator)

        if syntax.notation == "elements":
            yield from ElementParser(values).arguments(keys.schema)
            return
        if syntax.is_json:
            yield from values.members(value_after)
            return
        if (yield from lexer.take(self._marks(syntax.empty))):
            self._write("{}")
            return
        yield from self._skip(syntax.opener)
        bare = BareParser(values, calls) if syntax.bare_strings else None
        assigns, before = self._marks(syntax.assign, *syntax.typed.values()), "{"
        while before:
            parts = [(yield from lexer.take(keys.ambiguous)) or ""]
            assign = yield from lexer.through(assigns, parts.append)
            self._write(f"{before}{json.dumps(key := ''.join(parts), ensure_ascii=False)}: ")
            if bare:
                keys.written.add(key)
                self.expected = keys.next(syntax.separator) or syntax.closer
                yield from bare.value(assign, keys.schema.member(key))
                more = yield from bare.has_next()
            else:
                yield from value_after(key)
                mark = yield from lexer.expect(self._marks(syntax.separator, syntax.closer))
                more = mark == self._symbols.delimiter(syntax.separator)
            before = ", " if more else ""
        self._write("}")

    def _skip(self, markup: str) -> Parse[None]:
        for part in filter(None, FIELD.split(markup)):
            yield from self._lexer.run(_FIELDS[part]) if part in _FIELDS else self._lexer.expect(self._marks(part))

    def _write(self, text: str) -> None:
        self._text.append(text)
        self._emit(ToolCallDelta(self.count - 1, text))


class _Keys:
    def __init__(self, tool: Tool, syntax: Arguments) -> None:
        self.written: set[str] = set()
        self._syntax = syntax
        decoder = arguments_of(tool).decoder
        self.schema = ValueSchema(decoder.shape, decoder.compiled.fits)
        # A declared key, at any depth, may hold what looks like the end of one.
        options = (option for rule in reachable(decoder.shape.rules, Rule.parts) for option in rule.options)
        keys = {key for option in options if isinstance(option, Object) for key in option.named}
        self.ambiguous = Delimiters(key for key in keys if syntax.assign[:1] in key)

    def next(self, mark: str) -> str:
        """The markup from `mark` through the first key that has not been written."""
        key = next((key for key in self.schema.shape.keys if key not in self.written), None)
        if key is None or self._syntax.notation == "elements":
            return ""
        kinds = self.schema.member(key).kinds
        kind = next(iter(kinds)) if len(kinds) == 1 else None
        opens = '"' if kind == "string" and self._syntax.is_json else ""
        return mark + key + (self._syntax.assign_for(kind) if kind else self._syntax.assign) + opens
