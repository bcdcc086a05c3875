"""Strings as JSON spells them. Each character has one spelling, so no escape can slip past a pattern or a count."""

import json
from collections.abc import Collection
from itertools import groupby

from rabbet._schemas.gbnf.syntax import EMPTY, NEVER, Expression, Grammar, literal, one_of, sequence
from rabbet._schemas.regex import (
    LAST,
    Alternation,
    Characters,
    Concat,
    Ranges,
    Regex,
    Repeat,
    invert,
    lengths,
    ranges_of,
    without,
)

QUOTE = literal('"')
_RUN = 32  # optional parts to a rule: llama.cpp refuses a long chain of rules that each may begin with the next
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in (*range(0x20), ord('"'), ord("\\"))}
_ESCAPED = ranges_of(map(chr, _ESCAPES))


class Strings:
    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._known: dict[Ranges, Expression] = {}
        self._rest = grammar.name("string-end", sequence(grammar.repeat(self._character(((0, LAST),))), QUOTE))
        self.any = grammar.name("string", sequence(QUOTE, self._rest))

    def matching(self, regex: Regex) -> Expression:
        return self._grammar.name("text", sequence(QUOTE, self._spell(regex), QUOTE))

    def other_than(self, words: Collection[str]) -> Expression:
        """Any string that leaves the tree of the words' beginnings, or stops where no word does."""
        following: dict[str, list[str]] = {word[:size]: [] for word in words for size in range(len(word) + 1)}
        for beginning in filter(None, following):
            following[beginning[:-1]].append(beginning[-1])
        rests: dict[str, Expression] = {}
        for beginning, letters in reversed(following.items()):
            stay = (sequence(literal(_escaped(letter)), rests.pop(beginning + letter)) for letter in letters)
            leave = sequence(self._character(invert(ranges_of(letters))), self._rest)
            rests[beginning] = self._grammar.choice(*stay, leave, NEVER if beginning in words else QUOTE)
        return self._grammar.name("other-key", sequence(QUOTE, rests[""])) if words else self.any

    def _spell(self, regex: Regex) -> Expression:
        match regex:
            case Characters(ranges):
                return self._character(ranges)
            case Concat(parts):
                return sequence(*map(self._spell, parts))
            case Alternation(options):
                return self._grammar.choice(*map(self._spell, options))
            case Repeat(part, least, most):
                return self._grammar.repeat(self._filled(part), least if lengths(part)[0] else 0, most)
        return EMPTY

    def _filled(self, regex: Regex) -> Expression:
        """Every match but the empty one."""
        if lengths(regex)[0]:
            return self._spell(regex)
        match regex:
            case Concat(parts):
                options, after = [], EMPTY
                for count, part in enumerate(reversed(parts), 1):
                    first = self._grammar.name("part", self._filled(part))
                    options.append(sequence(first, after))
                    after = sequence(self._grammar.optional(first), after)
                    if count % _RUN == 0:
                        after = self._grammar.name("part", after)
                return self._grammar.choice(*reversed(options))
            case Alternation(alternatives):
                return self._grammar.choice(*map(self._filled, alternatives))
            case Repeat(part, _, most):
                return self._grammar.repeat(self._filled(part), 1, most)
        return NEVER

    def _character(self, ranges: Ranges) -> Expression:
        if ranges not in self._known:
            plain = one_of(_off_surrogates(without(ranges, _ESCAPED)))
            held = sorted(text for code, text in _ESCAPES.items() if any(low <= code <= high for low, high in ranges))
            stems = groupby(sorted(held, key=len), key=lambda text: text[:-1])
            escapes = [sequence(literal(stem), one_of(ranges_of(t[-1] for t in texts))) for stem, texts in stems]
            escape = self._grammar.name("escape", self._grammar.choice(*escapes))
            self._known[ranges] = self._grammar.name("char", self._grammar.choice(plain, escape))
        return self._known[ranges]


def _escaped(character: str) -> str:
    return _ESCAPES.get(ord(character), character)


def _off_surrogates(ranges: Ranges) -> Ranges:
    """UTF-8 has no surrogates, so a range may span them but not end on one."""
    moved = ((0xE000 if low >> 11 == 0x1B else low, 0xD7FF if high >> 11 == 0x1B else high) for low, high in ranges)
    return tuple((low, high) for low, high in moved if low <= high)
