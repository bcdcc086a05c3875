"""Reads strings that stand between tags, and what follows a value there, as `bare_rules` allows them."""

import re
from collections.abc import Callable
from functools import cache, partial

from rabbet._dialects.dialect import Calls
from rabbet._dialects.grammar.bare import MAX_BREAKS
from rabbet._dialects.markup import quoting_tag
from rabbet._dialects.parser.scanner import Cut, Delimiters, Reading, Scanner, marks_of
from rabbet._dialects.symbols import TOKEN, Symbols, typed

_BREAKS = re.compile(r"\n*")


class BareReader:
    def __init__(self, scanner: Scanner, symbols: Symbols, calls: Calls) -> None:
        syntax = calls.arguments
        self._scanner = scanner
        self._symbols = symbols
        self._marks = cache(partial(marks_of, symbols))
        self._wrapper = syntax.wrapper
        self._end = end = syntax.string_end
        self._quoting_tag = quoting_tag(symbols.vocabulary, syntax.assign_for("string"), end)
        self._looks_ahead = bool(calls.followers)
        rests = calls.followers[:2] or [mark.removeprefix(end) for mark in (syntax.separator, syntax.closer)]
        self._separator, self._closer = map(symbols.delimiter, rests)
        self._heads = [tag[:-1] for tag in calls.followers]
        self._followers = Delimiters(filter(None, [*self._heads, self._separator, self._closer]))

    def text(self, emit: Callable[[str], None]) -> Reading[None]:
        """From just after the opening tag, through the closing one."""
        scanner, wrapper = self._scanner, self._wrapper
        tag = self._quoting_tag if scanner.taken and not TOKEN.split(scanner.taken)[-1] else ""
        if wrapper and (yield from scanner.take(self._marks(wrapper.opener))):
            yield from self._stretch(wrapper.closer + self._end, tag, emit)
        elif not (yield from scanner.take(self._marks(self._end.lstrip("\n")))):
            yield from self._stretch(self._end, tag, emit)
        while self._looks_ahead:
            closing = typed(scanner.taken)
            breaks = yield from scanner.run(_BREAKS)
            if len(breaks) <= MAX_BREAKS and (yield from scanner.sees(self._followers)):
                return
            if scanner.ended and (not scanner.pending or self._followers.begins(scanner.pending)):
                raise Cut
            scanner.put_back(breaks)
            emit(closing)
            yield from self._stretch(self._end, tag, emit)

    def close(self) -> Reading[None]:
        """The closing tag of a value that is no bare text."""
        yield from self._scanner.expect(self._marks(self._end))

    def goes_on(self) -> Reading[bool]:
        """Takes what follows a closing tag, and tells whether that begins another argument."""
        scanner = self._scanner
        while True:
            if self._looks_ahead:
                yield from scanner.run(_BREAKS)
            take = scanner.expect if self._separator and self._closer else scanner.take
            if (found := (yield from take(self._followers)) or "") not in self._heads:
                return found == self._separator

    def _stretch(self, end: str, tag: str, emit: Callable[[str], None]) -> Reading[None]:
        """Up to and including `end`. Once the text has quoted `tag`, a typed `end` is quoted too."""
        scanner, closing, quoting = self._scanner, self._symbols.delimiter(end), False
        marks = Delimiters(filter(None, [tag, closing]))
        while (found := (yield from scanner.through(marks, emit))) != closing or (
            quoting and not TOKEN.search(scanner.taken)
        ):
            quoting = quoting or found == tag
            emit(scanner.taken)
