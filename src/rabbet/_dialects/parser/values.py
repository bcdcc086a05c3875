"""Parses a value in JSON's, Python's or the fenced notation, and writes it as JSON while it arrives."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from rabbet._core.errors import InvalidOutput
from rabbet._dialects.dialect import Arguments
from rabbet._dialects.parser.lexer import TOKEN, Delimiters, Lexer, Parse, ParseError, Symbols
from rabbet._json.extract import is_json

MAX_DEPTH = 128
_SPACE, _SCALAR = re.compile(r"\s*"), re.compile(r"[A-Za-z0-9.+-]*")
_WITH_COMMAS, _COMMA_AND_DIGIT = re.compile(r"[0-9.,eE+-]*"), Delimiters(f",{digit}" for digit in range(10))
_WORDS = {"True": "true", "False": "false", "None": "null"}
_LITERALS = Delimiters([*_WORDS, *_WORDS.values()])
_OPENERS, _COLON = Delimiters("{["), Delimiters(":")
_MARKS = {closer: (Delimiters(closer), Delimiters("," + closer)) for closer in "}]"}
_NUMBER_STARTS = Delimiters("-0123456789")
_QUOTES = Delimiters("\"'")
_STRING_MARKS = {quote: Delimiters(quote + "\\") for quote in "\"'"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


@dataclass
class ValueParser:
    lexer: Lexer
    symbols: Symbols
    syntax: Arguments
    write: Callable[[str], None]
    keys: Delimiters  # those that hold a colon, which would otherwise end a bare one

    def __post_init__(self) -> None:
        self._fence = self.symbols.delimiters(self.syntax.fence if self.syntax.notation == "fenced" else "")
        self._depth = 0

    def to_json(self, text: str) -> str:
        """The JSON of the value that a whole text holds. Raises ValueError if it holds none."""
        lexer, parts = Lexer(), list[str]()
        lexer.push(text, last=True)
        try:
            next(replace(self, lexer=lexer, write=parts.append).value(), None)
        except (ParseError, InvalidOutput) as error:
            raise ValueError(text) from error
        if lexer.pending or not is_json("".join(parts)):
            raise ValueError(text)
        return "".join(parts)

    def value(self) -> Parse[None]:
        lexer = self.lexer
        if (yield from lexer.take(self._fence)):
            yield from self._fenced_string()
        elif quote := (yield from lexer.take(_QUOTES)):
            yield from self._quoted_string(quote, self.write)
        elif opener := (yield from lexer.take(_OPENERS)):
            lexer.put_back(opener)
            yield from self.members(lambda _: self.value()) if opener == "{" else self._items("[", "]", self.value)
        elif start := (yield from lexer.take(_NUMBER_STARTS)):
            self.write(start)
            alone = (self.syntax.bare_strings and not self._depth) or self.syntax.notation == "elements"
            yield from lexer.run(_WITH_COMMAS if alone else _SCALAR, self.write)
        elif word := (yield from lexer.take(_LITERALS)) or (yield from lexer.run(_SCALAR)):
            self.write(_WORDS.get(word, word))
        else:
            raise ParseError

    def members(self, value_after: Callable[[str], Parse[None]]) -> Parse[None]:
        """An object. `value_after` parses each value, given its key."""

        def member() -> Parse[None]:
            parts: list[str] = []
            if self.syntax.notation == "fenced":
                parts.append((yield from self.lexer.take(self.keys)) or "")
                yield from self.lexer.through(_COLON, parts.append)
                key = "".join(parts)
            else:
                yield from self._quoted_string((yield from self.lexer.expect(_QUOTES)), parts.append)
                yield from self.lexer.run(_SPACE)
                yield from self.lexer.expect(_COLON)
                key = json.loads("".join(parts))
            self.write(f"{json.dumps(key, ensure_ascii=False)}: ")
            yield from self.lexer.run(_SPACE)
            yield from value_after(key)
            # A number may have thousands separators, which are repaired later.
            while self.syntax.is_json and (group := (yield from self.lexer.take(_COMMA_AND_DIGIT))):
                self.write(group + (yield from self.lexer.run(_SCALAR)))

        yield from self._items("{", "}", member)

    def write_characters(self, text: str) -> None:
        """Writes more of a string whose opening quote is written."""
        self.write(self._escaped(text))

    def _fenced_string(self) -> Parse[None]:
        lexer, after = self.lexer, self.symbols.delimiters(*self.syntax.after_fence)
        self.write('"')
        while True:
            yield from lexer.through(self._fence, self.write_characters)
            if TOKEN.search(lexer.taken) or (yield from lexer.sees(after)) or not lexer.pending:
                break
            self.write_characters(lexer.taken)
        self.write('"')

    def _items(self, opener: str, closer: str, item: Callable[[], Parse[None]]) -> Parse[None]:
        lexer, (only_closer, marks) = self.lexer, _MARKS[closer]
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise InvalidOutput(f"a call's arguments nest deeper than {MAX_DEPTH} levels")
        yield from lexer.expect(_OPENERS)
        self.write(opener)
        if self.syntax.notation != "fenced":
            yield from lexer.run(_SPACE)
        mark = yield from lexer.take(only_closer)
        while mark != closer:
            self.write(", " if mark else "")
            if self.syntax.notation != "fenced" or self.syntax.comma.endswith(" "):
                yield from lexer.run(_SPACE)
            yield from item()
            yield from lexer.run(_SPACE)
            mark = yield from lexer.expect(marks)
        self.write(closer)
        self._depth -= 1

    def _quoted_string(self, quote: str, write: Callable[[str], None]) -> Parse[None]:
        lexer = self.lexer
        write('"')
        while (yield from lexer.through(_STRING_MARKS[quote], lambda text: write(self._escaped(text)))) != quote:
            letter = yield from lexer.characters(1)
            digits = yield from lexer.characters(_HEX_DIGITS.get(letter, 0))
            if letter in "xU":
                write(self._escaped(chr(int(digits, 16))))
            elif letter in '"\\/bfnrtu':
                write(f"\\{letter}{digits}")
            else:  # Python keeps the backslash of an escape that it does not know
                write("'" if letter == "'" else self._escaped(f"\\{letter}"))
        write('"')

    def _escaped(self, symbols: str) -> str:
        return json.dumps(self.symbols.text(symbols), ensure_ascii=False)[1:-1]
