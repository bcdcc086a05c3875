"""The GBNF grammar allows every valid value, as `json.dumps` writes it with the keys in the schema's order.

Comments at its top name the keywords that it does not enforce.
"""

import json
import math
from fractions import Fraction
from typing import Any

from rabbet._schemas import compiler, regex
from rabbet._schemas.compiler.cases import BOUNDS, Case, all_sites
from rabbet._schemas.compiler.rules import Array, Constant, Number, Object, Option, Rule, Text, Words
from rabbet._schemas.errors import display_path
from rabbet._schemas.formats import BARE_EMAIL, FORMAT_REGEXES, matches
from rabbet._schemas.gbnf.numbers import HUGE, Numbers, Range
from rabbet._schemas.gbnf.strings import Strings
from rabbet._schemas.gbnf.syntax import NEVER, Expression, Grammar, literal, sequence
from rabbet._schemas.graph.node import QUOTE, Node, Site

_MAX_WORK = 300_000  # options and keys that are printed; the rules after that allow any value
_MAX_KEY = 200  # characters of a string that other strings are kept from equalling
_MAX_PATTERN = 10_000  # characters
_MAX_UNORDERED = 4  # required keys that may come in any order, which takes a rule for each subset of them
_PREFACE = "# JSON that fits a schema, with its keys in the schema's order.\n"
_NOT_ALL = "# Not enforced, or only in part. Validate the result:\n"


def export(compiled: compiler.Compiled) -> str:
    printer = _Printer()
    rules = printer.text(compiled.rule)
    sites = compiler.without_negations(compiled.root, printer.loose | compiled.loose)
    names = sorted({f"#   {keyword} at {display_path(node.path)}\n" for node, keyword in sites})
    return "".join([_PREFACE, _NOT_ALL if names else "", *names, "\n", rules])


class _Printer:
    def __init__(self) -> None:
        self.loose: set[Site] = set()  # keywords that the rules express and GBNF cannot
        self._grammar = Grammar()
        self._strings, self._numbers = Strings(self._grammar), Numbers(self._grammar)
        self._names: dict[Rule, Expression] = {}
        self._pending: list[Rule] = []
        self._work = 0
        self._open_object, self._open_array = self._mark("open-object", "{"), self._mark("open-array", "[")
        self._comma, self._colon = self._mark("comma", ", "), self._mark("colon", ": ")
        self._any = self._value(compiler.compile(Node("")).rule)

    def text(self, root: Rule) -> str:
        start = self._value(root)
        for rule in self._pending:  # grows as it is read
            self._grammar.define(self._names[rule], self._body(rule))
        return self._grammar.text(start)

    def _mark(self, hint: str, text: str) -> Expression:
        """Punctuation. llguidance makes one greedy lexeme of any rule without recursion, and such lexemes would steal
        each other's beginnings. So the rule names itself, after text that cannot occur."""
        name = self._grammar.reserve(hint)
        self._grammar.define(name, Expression(f"{literal(text).text} | {NEVER.text} {name.text}"))
        return name

    def _value(self, rule: Rule) -> Expression:
        """A rule with arrays or objects is defined later, since it may refer to itself."""
        if not rule.options:
            return NEVER
        if not rule.terms and self._names:
            return self._any
        if rule not in self._names:
            if any(isinstance(option, Array | Object) for option in rule.options):
                self._names[rule] = self._grammar.reserve(_hint(rule))
                self._pending.append(rule)
            else:
                self._names[rule] = self._grammar.name(_hint(rule), self._body(rule))
        return self._names[rule]

    def _body(self, rule: Rule) -> Expression:
        if self._work > _MAX_WORK:
            self.loose.update(all_sites(rule.terms))
            return self._any
        self._work += len(rule.exact)
        return self._grammar.choice(*(self._option(option, case, _hint(rule)) for option, case in rule.exact))

    def _option(self, option: Option, case: Case, hint: str) -> Expression:
        match option:
            case Object():
                return self._object(option, case, hint)
            case Array():
                return self._array(option, case, hint)
            case Text():
                return self._string(option, case)
            case Constant(value):
                return _constant(value)
            case Number(values=()):
                return self._number(option, case)
        self._work += len(option.values)
        integers = [int(value) for value in option.values if isinstance(value, float) and value.is_integer()]
        return self._grammar.choice(*map(_constant, (*option.values, *integers)))

    def _object(self, option: Object, case: Case, hint: str) -> Expression:
        grammar, required = self._grammar, option.required
        self._work += len(option.named)
        members = {
            key: sequence(_constant(key), self._colon, self._value(rule))
            for key, rule in option.named.items()
            if rule.options or key in required
        }
        # Keys that only a condition names have no place in the schema's order, so they stand among the other keys.
        ordered = set(case.order)
        unordered = {key: members.pop(key) for key in list(members) if key not in ordered}
        needed = [member for key, member in unordered.items() if key in required]
        other = grammar.name(f"{hint} other", grammar.choice(*unordered.values(), *self._other_members(option, case)))
        if len(needed) > _MAX_UNORDERED:
            self.loose.update(case.sites("required", "properties", "dependentRequired", "dependentSchemas"))
        if option.least > max(len(required), 1):  # a grammar cannot keep a key from coming twice
            self.loose.update(case.sites("minProperties"))
        if option.most is not None and option.most <= regex.MAX_COUNT and required == members.keys():
            others = self._several(other, 1, option.most - len(required))
        else:
            others = self._in_any_order(needed[:_MAX_UNORDERED], other, hint)
            if option.most is not None and not (option.closed and option.most >= len(members) + len(unordered)):
                self.loose.update(case.sites("maxProperties"))
        inside = self._members(members, required, others, hint, may_end=not needed)
        return sequence(
            self._open_object, inside if required or option.least else grammar.optional(inside), literal("}")
        )

    def _other_members(self, option: Object, case: Case) -> list[Expression]:
        """Those whose keys are not named. GBNF cannot intersect, so a key is held to one constraint only."""
        keys = {
            self._strings.matching(self._regex(pattern, case)): rule
            for pattern, rule in option.patterned.items()
            if rule.options
        }
        overlaps = option.others.options or any(matches(each, key) for each in option.patterned for key in option.named)
        if option.patterned and overlaps:
            self.loose.update(case.sites("patternProperties"))
        members = [sequence(key, self._colon, self._value(rule)) for key, rule in keys.items()]
        if option.names and not option.closed and (option.named or option.patterned):
            self.loose.update(case.sites("propertyNames"))
        if not option.others.options:
            return members
        if option.names and not option.named:
            names = (self._option(*each, "") for each in option.names.exact if isinstance(each[0], Text | Words))
            key = self._grammar.name("key", self._grammar.choice(*names))
        else:
            key = self._other_than(list(option.named), case.sites("properties", "required"))
        return [*members, sequence(key, self._colon, self._value(option.others))]

    def _in_any_order(self, needed: list[Expression], other: Expression, hint: str) -> Expression:
        """One or more members, among which are all that are needed."""
        grammar = self._grammar
        if not needed:
            return self._several(other, 1, None)
        orders = []
        for first in needed:
            rest = [member for member in needed if member is not first]
            orders.append(self._followed(first, self._in_any_order(rest, other, hint), may_end=not rest))
        before = grammar.repeat(sequence(other, self._comma))
        return grammar.name(f"{hint} rest", sequence(before, grammar.choice(*orders)))

    def _members(
        self, members: dict[str, Expression], required: frozenset[str], rest: Expression, hint: str, *, may_end: bool
    ) -> Expression:
        """From the last key back, one rule for what may stand from each optional key on."""
        # llama.cpp refuses a long chain of rules that each begin with the next, so now and then one is written out.
        stride, skipped, landing = max(64, math.isqrt(len(members))), list[Expression](), NEVER
        for key, member in reversed(members.items()):
            if key in required:
                rest, may_end, skipped = self._followed(member, rest, may_end=may_end), False, []
                continue
            rest = self._grammar.name(f"{hint} rest", rest)
            landing = landing if skipped else rest
            skipped.append(self._followed(member, rest, may_end=may_end))
            if len(skipped) < stride:
                rest = self._grammar.choice(skipped[-1], rest)
            else:
                rest, skipped = self._grammar.choice(*reversed(skipped), landing), []
        return rest

    def _array(self, option: Array, case: Case, hint: str) -> Expression:
        least, most = self._counts(option, case, "Items")
        fixed = len(option.leading)
        if most is not None and most <= fixed:
            fixed, items = most, NEVER
        else:
            items = self._several(self._value(option.others), least - fixed, None if most is None else most - fixed)
        for index in reversed(range(fixed)):
            may_end = index + 1 >= least
            rest = self._grammar.name(f"{hint} rest", items) if may_end else items
            items = self._followed(self._value(option.item(index)), rest, may_end=may_end)
        return sequence(self._open_array, items if least else self._grammar.optional(items), literal("]"))

    def _several(self, item: Expression, least: int, most: int | None) -> Expression:
        """At least one, with commas between."""
        more = self._grammar.repeat(sequence(self._comma, item), max(least - 1, 0), None if most is None else most - 1)
        return sequence(item, more)

    def _followed(self, item: Expression, rest: Expression, *, may_end: bool) -> Expression:
        more = sequence(self._comma, rest)
        return sequence(item, self._grammar.optional(more) if may_end else more)

    def _counts(self, option: Array | Text, case: Case, what: str) -> tuple[int, int | None]:
        if max(option.least, option.most or 0) <= regex.MAX_COUNT:
            return option.least, option.most
        return case.counts(what, regex.MAX_COUNT, self.loose)

    def _string(self, option: Text, case: Case) -> Expression:
        """GBNF cannot intersect, so one pattern or format is enforced, and the lengths where they fold into it."""
        self.loose.update(case.sites(QUOTE))
        trees = {pattern: self._regex(pattern, case) for pattern in option.patterns}
        enforced = next((pattern for pattern, tree in trees.items() if tree != regex.ANYTHING), "")
        if len(trees) > 1:
            sites = case.sites("pattern", "format")
            self.loose.update((node, keyword) for node, keyword in sites if node.keywords.get(keyword) != enforced)
        tree = trees.get(enforced, regex.ANYTHING)
        least, most = self._counts(option, case, "Length")
        fitted = regex.within(tree, least, math.inf if most is None else most)
        if fitted == regex.ANYTHING:
            return self._other_than(list(option.excluded), case.sites("enum"))
        if not fitted:
            low, high = regex.lengths(tree)
            too_long = most is not None and most < high
            self.loose.update(case.sites(*["minLength"] * (least > low), *["maxLength"] * too_long))
        if option.excluded:
            self.loose.update(case.sites("enum"))
        return self._strings.matching(fitted or tree)

    def _regex(self, pattern: str, case: Case) -> regex.Regex:
        # Any text could begin a display name, and without guards nothing would keep a model from writing on.
        pattern = pattern.replace(FORMAT_REGEXES["email"], BARE_EMAIL)
        if len(pattern) <= _MAX_PATTERN:
            return regex.parse(pattern)[0]
        self.loose.update(case.sites("pattern", "patternProperties"))
        return regex.ANYTHING

    def _other_than(self, words: list[str], sites: list[Site]) -> Expression:
        """Any other string. The sites are loose if a word is too long to rule out."""
        short = [word for word in words if len(word) <= _MAX_KEY]
        if short != words:
            self.loose.update(sites)
        self._work += sum(map(len, short)) // 4
        return self._strings.other_than(dict.fromkeys(short))

    def _number(self, option: Number, case: Case) -> Expression:
        if option.factor not in (None, 1):
            self.loose.update(case.sites("multipleOf"))
        lows, highs = (
            [(Fraction(str(bound)), name != inclusive) for name, bound in option.bounds if inclusive[1:] in name]
            for inclusive in ("minimum", "maximum")
        )
        low, above = max(lows, default=(None, False))
        high, below = min(highs, key=lambda bound: (bound[0], not bound[1]), default=(None, False))
        # A huge bound either lies beyond the digits that are allowed, or leaves no number that has so few.
        if (low or 0) > HUGE or (high or 0) < -HUGE:
            self.loose.update(case.sites(*BOUNDS, "type", "multipleOf"))
            return self._numbers.reals(Range())[0]
        bounds = Range(low, high, above, below)
        if option.factor and option.factor.denominator == 1:
            return self._numbers.integers(bounds)
        reals, exact = self._numbers.reals(bounds)
        if not exact:
            self.loose.update(case.sites(*BOUNDS))
        return reals


def _constant(value: Any) -> Expression:
    return literal(json.dumps(value, ensure_ascii=False))


def _hint(rule: Rule) -> str:
    return rule.path.rpartition("/")[2] or "schema" if rule.terms else "value"
