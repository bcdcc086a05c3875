"""Rules as a grammar for llguidance, which takes a valid value in any order of keys and any spelling."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from rabbet._constraints.lark import Lark
from rabbet._schemas import regex
from rabbet._schemas.compiler.rules import MAX_TRACKED, Array, Constant, Number, Object, Option, Rule, Text, Words
from rabbet._schemas.llguidance import strings
from rabbet._schemas.llguidance.keys import Cuts, cuts_at
from rabbet._schemas.separators import SEPARATED
from rabbet._schemas.shapes import Shape

NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
GAP = r"[ \t]{0,4}(?:(?:\r?\n){1,2}[ \t]{0,128})?"  # any layout that models use, but none that runs away
_ANY_GAP = r"[ \t\r\n]*"
_GROUP = r"/,[0-9]+(\.[0-9]+)?/"
_WORDS = {True: "true", False: "false", None: "null"}
STRICT = Shape((), lenient=False)


@dataclass(frozen=True)
class Form:
    """How an object is spelled. The fields are rules, or give them."""

    opener: str
    empty: str
    separator: str
    closer: str
    key: Callable[[Text | Words], str]  # a terminal
    value: Callable[[Rule, Shape, bool], str]  # from a key's end on; the flag is whether `null` leaves the key out
    quoting: strings.Quoting = "raw"  # of a key that is cut


class _Member(NamedTuple):
    parts: tuple[str, ...]  # of its key
    value: str  # a rule


def answer_rule(shape: Shape, *, whole_keys: bool = False) -> str:
    """A grammar of its own for a whole JSON text, which stands in another as one rule."""
    lark = Lark()
    grammar = JsonGrammar(lark, generating=shape.generating, whole_keys=whole_keys)
    value = grammar.value(shape.rules[0], shape)
    # Only what follows a bare number ends it, and a model may want that to be a new line.
    separated = grammar.separated(shape.rules[0], shape)
    bare = [lark.terminal(f"/{NUMBER}/"), *separated] if shape.numbers else []
    ways = [value, *separated, *(f"{number} /\\r?\\n/" for number in bare)]
    grammar.finish()
    return f"%lark {{\n{lark.grammar(lark.any_of(ways))}\n}}"


class JsonGrammar:
    """While `generating`, an object that lists its properties gets only those. Other notations are subclasses."""

    def __init__(self, lark: Lark, *, generating: bool = True, whole_keys: bool = False) -> None:
        self._lark = lark
        self._cuts: Callable[[Shape], Cuts] = (lambda _: {}) if whole_keys else cache(cuts_at)
        self._generating = generating
        self._gap = GAP if generating else _ANY_GAP
        self._names: dict[object, str] = {}
        self._pending: list[tuple[str, Iterator[str]]] = []

    def value(self, rule: Rule, shape: Shape) -> str:
        """A name that `finish` defines. The shape is that of the place where the rule stands."""
        alike = not any(isinstance(option, Array | Object) for option in rule.options)
        inside = shape if not alike and (shape.lenient_inside or self._cuts(shape)) else None
        key = tuple(rule.options) if alike else rule, shape.takes_quoted, shape.near_texts, inside
        return self._later(key, (way for option in rule.options for way in self.ways(option, shape)))

    def _later(self, key: object, ways: Iterator[str]) -> str:
        """The name of a rule whose ways `finish` will ask for, so that they can refer to it."""
        if key not in self._names:
            self._names[key] = self._lark.new_name()
            self._pending.append((self._names[key], ways))
        return self._names[key]

    def finish(self) -> None:
        while self._pending:
            name, ways = self._pending.pop()
            self._lark.define(name, dict.fromkeys(ways))

    def ways(self, option: Option, shape: Shape) -> list[str]:
        inside = shape if shape.lenient_inside else STRICT
        match option:
            case Object():
                return self.object(option, inside, self._form(), self._cuts(shape))
            case Array():
                return self._array(option, inside)
            case Number():
                quoted = [self._quoted(f"{NUMBER}|{SEPARATED}")] if shape.takes_quoted else []
                return [self._lark.terminal(f"/{NUMBER}/"), *quoted]
            case Constant(value):
                quoted = [self._quoted(_WORDS[value])] if shape.takes_quoted and value is not None else []
                return [self._lark.terminal(f"/{self._word(value)}/"), *quoted]
        return [self._string(each) for each in (option, *shape.near_texts)]

    def separated(self, rule: Rule, shape: Shape) -> list[str]:
        """A bare number with commas. As one lexeme, it would take the comma that ends a member and not give it back."""
        if not (shape.takes_separators and rule.has_number):
            return []
        return [f"{self._lark.terminal(f'/{NUMBER}/')} {self._lark.terminal(_GROUP)}+"]

    def object(self, option: Object, shape: Shape, form: Form, cuts: Cuts) -> list[str]:
        """The first named keys have a bit each, which is set once it is written. The required ones come first."""
        lark, needed = self._lark, min(len(option.required), MAX_TRACKED)
        # A key that only another branch allows may still be left out by a `null`.
        keys = [key for key, rule in option.named.items() if rule.options or shape.drops_null(key)]
        keys.sort(key=lambda key: key not in option.required)
        named = [
            _Member(
                cuts.get(key, (key,)),
                form.value(option.named[key], shape.member(key), key not in option.required and shape.drops_null(key)),
            )
            for key in keys
        ]
        # A guard sees to it that the keys without a bit are not repeated.
        tracked, free = named[:MAX_TRACKED], self._free_members(option, shape, form)
        free += self._any_member(named[MAX_TRACKED:], form)
        empty = [form.empty] if not (option.required or option.least) else []
        if option.most == 0 or not (tracked or free):
            return empty or [lark.terminal("/a/ & /b/")]
        run = self._run_of(free, form.separator) if free else ""
        if not tracked:
            return [f"{form.opener} {run} {form.closer}", *empty]
        member, rest = lark.new_name(), lark.new_name()
        room = _fewer(needed, len(tracked), None if option.most is None else option.most - needed)
        members = [
            f"{self._whole_key(parts, form)} {value} {rest}::set_bit({bit})"
            + _only_if(f"bit_clear({bit})", *(room if bit >= needed else ()))
            for bit, (parts, value) in enumerate(tracked)
        ]
        lark.define(f"{member}::_", members)
        most = len(tracked) if option.most is None else min(option.most, len(tracked))
        more = [] if free else _fewer(0, len(tracked), most)
        enough = [f"is_ones([0:{needed}])"] if needed else []
        if option.least > max(1, len(option.required)):
            enough += [f"not({few})" for few in _fewer(0, len(tracked), option.least)]
        onward = [f"{form.separator} {member}::_{_only_if(*more)}", form.closer + _only_if(*enough)]
        starts = [f"{form.opener} {member}::0x0"]
        if run:
            lark.define(f"{(after_run := lark.new_name())}::_", onward)
            onward.append(f"{form.separator} {run} {after_run}::_")
            starts.append(f"{form.opener} {run} {after_run}::0x0")
        lark.define(f"{rest}::_", onward)
        return [*starts, *empty]

    def _run_of(self, members: list[str], separator: str) -> str:
        """It recurses to the left, or each member would cost the parser as much as all that came before."""
        run, member = self._lark.new_name(), self._lark.any_of(members)
        self._lark.define(run, [member, f"{run} {separator} {member}"])
        return run

    def _any_member(self, members: list[_Member], form: Form, level: int = 0) -> list[str]:
        """From this part of their keys on. Keys that end here and have the same value are one lexeme."""
        ending, going_on = defaultdict[str, list[str]](list), defaultdict[str, list[_Member]](list)
        for member in members:
            if len(member.parts) == level + 1:
                ending[member.value].append(member.parts[level])
            else:
                going_on[member.parts[level]].append(member)
        ways = [f"{self._key_part(parts, form, level, last=True)} {value}" for value, parts in ending.items()]
        for part, group in going_on.items():
            rest = self._lark.any_of(self._any_member(group, form, level + 1))
            ways.append(f"{self._key_part([part], form, level, last=False)} {rest}")
        return ways

    def _whole_key(self, parts: Sequence[str], form: Form) -> str:
        return " ".join(self._key_part([part], form, at, last=at == len(parts) - 1) for at, part in enumerate(parts))

    def _key_part(self, texts: list[str], form: Form, level: int, *, last: bool) -> str:
        lark, words = self._lark, Words(tuple(texts))
        if last and not level:
            return lark.terminal(form.key(words))
        part = lark.terminal(strings.listed(lark, words, form.quoting, opens=not level, closes=last))
        return part if last else lark.any_of([part])  # each mention of a terminal would take a symbol

    def _free_members(self, option: Object, shape: Shape, form: Form) -> list[str]:
        if option.listed and self._generating:
            return []
        limits = [f"~({form.key(Words(tuple(option.named)))})"] if option.named else []
        if option.names:
            names = [f"({form.key(each)})" for each in option.names.options if isinstance(each, Text | Words)]
            if not names:
                return []
            limits.append(f"({' | '.join(names)})")
        patterned = {pattern: f"({form.key(Text((pattern,)))})" for pattern in option.patterned}
        others = [form.key(Text()), *(f"~{key}" for pattern, key in patterned.items() if regex.parse(pattern)[1])]
        kinds = [([patterned[pattern]], rule) for pattern, rule in option.patterned.items()] + [(others, option.others)]
        return [
            f"{self._lark.terminal(' & '.join([*key, *limits]))} {form.value(rule, shape.member(None), False)}"
            for key, rule in kinds
            if rule.options
        ]

    def _array(self, option: Array, shape: Shape) -> list[str]:
        opener, comma, closer = map(self._mark, "[,]")
        most = option.longest
        ways = [] if option.least else [f'{opener} "]"']
        if most == 0:
            return ways
        count = max(1, len(option.leading[:most]))
        items = [self.value(option.item(index), shape.item(index)) for index in range(count + (most != count))]
        more = f"{{{max(0, option.least - count)},{'' if most is None else most - count}}}"
        rest = f"({comma} {items[count]}){more}" if most != count else ""
        for index in range(count - 1, max(0, option.least - 1), -1):
            rest = self._lark.any_of([f"{comma} {items[index]} {rest}", ""])
        return [*ways, f"{opener} {f' {comma} '.join(items[: max(1, min(count, option.least))])} {rest} {closer}"]

    def _form(self) -> Form:
        opener, colon, comma, closer = map(self._mark, "{:,}")

        def value(rule: Rule, shape: Shape, droppable: bool) -> str:
            ways = [self.value(rule, shape)] if rule.options else []
            ways += self.separated(rule, shape) + ([self._null()] if droppable else [])
            return f"{colon} {self._lark.any_of(ways)}"

        return Form(opener, f'{opener} "}}"', comma, closer, self._key, value, "json")

    def _null(self) -> str:
        return self._lark.terminal(f"/{self._word(None)}/")

    def _mark(self, mark: str) -> str:
        """With its whitespace. An empty container ends in a bare bracket, so that no gap commits a model to it."""
        before, after = ("" if mark in ends else self._gap for ends in ("[{", "]}"))
        return self._lark.terminal(f"/{before}[\\{mark}]{after}/" if mark in "[]" else f"/{before}[{mark}]{after}/")

    def _key(self, option: Text | Words) -> str:
        return self._spelled(option, "json")

    def _spelled(self, option: Text | Words, quoting: strings.Quoting) -> str:
        if isinstance(option, Words):
            return strings.listed(self._lark, option, quoting)
        return strings.terminal(option, quoting)

    def _string(self, option: Text | Words) -> str:
        return self._lark.terminal(self._spelled(option, "json"))

    def _quoted(self, spelled: str) -> str:
        return self._lark.terminal(f'/"(?:{spelled})"/')

    def _word(self, value: bool | None) -> str:
        return _WORDS[value]


def _fewer(start: int, end: int, count: int | None) -> list[str]:
    """The condition that fewer than so many of these bits are set."""
    if count is None or start == end or count > end - start:
        return []
    # llguidance takes no count of 64.
    return [f"not(is_ones([{start}:{end}]))" if count == end - start else f"bit_count_lt([{start}:{end}], {count})"]


def _only_if(*conditions: str) -> str:
    return f" %if {_both(conditions)}" if conditions else ""


def _both(conditions: Sequence[str]) -> str:
    return conditions[0] if len(conditions) == 1 else f"and({conditions[0]}, {_both(conditions[1:])})"
