"""Lowers cases to the options of rules, and then relaxes those to what llguidance can enforce."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache
from itertools import combinations, permutations
from typing import Any

from rabbet._schemas import regex
from rabbet._schemas.compiler.cases import ANY, BOUNDS, NEVER, NUMBERS, Case, Terms, all_sites, conjoin, kind_of
from rabbet._schemas.compiler.expansion import Evaluator, Expander
from rabbet._schemas.compiler.rules import MAX_TRACKED, Array, Constant, Number, Object, Option, Rule, Text, Words
from rabbet._schemas.formats import FORMAT_REGEXES, is_loose
from rabbet._schemas.graph.node import QUOTE, Node, Site, in_place, reachable
from rabbet._schemas.llguidance import strings

MAX_COUNT = 2**31 - 1
MAX_ARRANGED = 4  # different items, whose 65 arrangements are listed
MAX_DISJOINT = 8  # patterns for keys, each pair of which is tried for overlap
MAX_EXCLUDED_TEXT = 5000  # characters
MAX_LENGTH = 20_000  # llguidance makes a state for each character that it counts
MAX_CROSSED_LENGTH = 64  # and with a pattern beside the count, many
MAX_PATTERNS = 4  # for one string: llguidance takes exponential time to intersect them

_ABOUT_OTHER_KEYS = ("patternProperties", "additionalProperties", "unevaluatedProperties")
_NOTHING: Terms = (NEVER,)


class Lowering:
    def __init__(self) -> None:
        self.evaluator = Evaluator()
        self.rules: list[Rule] = []
        self.loose: set[Site] = set()  # keywords that the rules allow more than
        self.relaxed: set[Site] = set()  # those that are beyond llguidance's limits
        self.guarded: set[Site] = set()  # those about numbers and quotes, which its grammar does not try to enforce
        self.counted: set[Site] = set()  # those that it enforces only for strings in quotes
        self.cases = cache(Expander(self.evaluator).cases)
        self._by_terms: dict[Terms, Rule] = {}
        self._constants: dict[str, Node] = {}

    def rule(self, terms: Terms) -> Rule:
        """Its options are filled in later, so that it can refer to itself."""
        rule = self._by_terms.get(terms)
        if rule is None:
            rule = self._by_terms[terms] = Rule(terms)
            self.rules.append(rule)
        return rule

    def lower(self, terms: Terms) -> Rule:
        """A rule with its options, apart from those in `rules`."""
        options: list[Option] = []
        exact: list[tuple[Option, Case]] = []
        values = []
        for case in self.cases(terms):
            if case.values is not None:
                values += [value for value in case.values if self.evaluator.fits(value, terms)]
                continue
            for option in self._options(case):
                if relaxed := self._relax(option, case):
                    self.loose.update(case.loose)
                    options.append(relaxed)
                    exact.append((option, case))
        listed = self._values(values, terms)
        exact += [(option, Case(order=tuple(option.named)) if isinstance(option, Object) else ANY) for option in listed]
        return Rule(terms, list(dict.fromkeys(options + listed)), exact)

    def _options(self, case: Case) -> Iterator[Option]:
        kinds = case.possible_kinds()
        if kinds.intersection(map(kind_of, case.excluded)) - {"string", "boolean", "null"}:
            self.loose.update(case.sites("enum"))  # no grammar rules out one number, array or object
        if "object" in kinds:
            yield from self._object(case)
        if "array" in kinds:
            yield from self._array(case)
        if "string" in kinds:
            yield self._string(case)
        if not NUMBERS.isdisjoint(kinds):
            yield from self._number(case)
        for kind, value in (("boolean", True), ("boolean", False), ("null", None)):
            if kind in kinds and not any(value is each for each in case.excluded):
                yield Constant(value)

    def _object(self, case: Case) -> list[Option]:
        listed = listed_keys(case)
        keys = [*case.order, *(key for part in case.members for key in part.named), *case.required, *listed]
        patterned, others = self._patterned(case), conjoin([part.others for part in case.members])
        names = conjoin(list(case.names))
        allowed = self._enumerated(names) if names else None
        if allowed is not None:
            keys, patterned, others = [*keys, *(key for key in allowed if isinstance(key, str))], {}, _NOTHING
        named = {key: case.member(key) if self.evaluator.fits(key, names) else _NOTHING for key in dict.fromkeys(keys)}
        possible = sum(terms != _NOTHING for terms in named.values())
        least, most = case.counts("Properties", MAX_COUNT, self.loose)
        found = Object(
            named={key: self.rule(terms) for key, terms in named.items()},
            required=frozenset(case.required),
            others=self.rule(others),
            patterned={pattern: self.rule(terms) for pattern, terms in patterned.items()},
            names=self.rule(names) if names and allowed is None else None,
            least=least,
            most=most,
            listed=bool(listed) and least <= possible,
        )
        return [] if least > possible and _is_closed(found) else [found]

    def _patterned(self, case: Case) -> dict[str, Terms]:
        patterns = list(dict.fromkeys(pattern for part in case.members for pattern in part.patterned))
        if (
            len(patterns) <= MAX_DISJOINT
            and all(regex.parse(pattern)[1] for pattern in patterns)
            and all(strings.is_empty(Text(pair)) for pair in combinations(patterns, 2))
        ):
            return {each: conjoin([p.patterned.get(each, p.others) for p in case.members]) for each in patterns}
        # A key may then take the subschema of any one pattern that it seems to match.
        self.loose.update(case.sites(*_ABOUT_OTHER_KEYS))
        return {each: conjoin([p.patterned[each] for p in case.members if each in p.patterned]) for each in patterns}

    def _enumerated(self, terms: Terms) -> list[Any] | None:
        """Every value that fits, if the schema lists them."""
        cases = self.cases(terms)
        if any(case.values is None for case in cases):
            return None
        return [value for case in cases for value in case.values or () if self.evaluator.fits(value, terms)]

    def _array(self, case: Case) -> list[Option]:
        least, most = case.counts("Items", MAX_COUNT, self.loose)
        leading = max((len(part.leading) for part in case.items), default=0)
        if case.unique and (most is None or most > 1):
            values = None if leading else self._distinct_items(case.item(0))
            if values is not None:
                most = len(values) if most is None else min(most, len(values))
                if least > most:
                    return []
                if len(values) <= MAX_ARRANGED:
                    arrays = [list(each) for size in range(least, most + 1) for each in permutations(values, size)]
                    return self._values(arrays, case.applied)
            self.loose.update(case.sites("uniqueItems"))
        *rules, others = (self.rule(case.item(index)) for index in range(leading + 1))
        return [Array(tuple(rules), others, least, most)]

    def _distinct_items(self, terms: Terms) -> list[str | int | None] | None:
        """Every possible item, if all are listed strings, integers, booleans or null."""
        values = self._enumerated(terms)
        if values is None and all(each.kinds <= {"boolean", "null"} for each in self.cases(terms)):
            values = [value for value in (True, False, None) if self.evaluator.fits(value, terms)]
        if values is None or not all(isinstance(value, str | int | None) for value in values):
            return None
        return [value for _, value in dict.fromkeys((type(value), value) for value in values)]

    def _string(self, case: Case) -> Text:
        formats = (f"^(?:{FORMAT_REGEXES[name]})$" for name in case.formats if name in FORMAT_REGEXES)
        patterns = tuple(dict.fromkeys((*case.patterns, *formats)))
        if any(map(is_loose, case.formats)):
            self.loose.update(case.sites("format"))
        if not all(regex.parse(pattern)[1] for pattern in case.patterns):
            self.loose.update(case.sites("pattern"))
        excluded = tuple(value for value in case.excluded if isinstance(value, str))
        if sum(map(len, excluded)) > MAX_EXCLUDED_TEXT:
            excluded = ()
            self.loose.update(case.sites("enum"))
        quoting = [(node, QUOTE) for node, holds in case.applied if holds and QUOTE in node.keywords]
        self.guarded.update(quoting)
        return Text(patterns, excluded, *case.counts("Length", MAX_COUNT, self.loose), quote=bool(quoting))

    def _number(self, case: Case) -> list[Option]:
        whole = "fraction" not in case.kinds
        if "integer" not in case.kinds:
            self.loose.update(case.sites("type"))
        factor = None
        if ratios := [Fraction(repr(factor)) for factor in case.factors] + [Fraction(1)] * whole:
            factor = Fraction(math.lcm(*(r.numerator for r in ratios)), math.gcd(*(r.denominator for r in ratios)))
        bounds = {name: case.limits[name] for name in BOUNDS if name in case.limits}
        if factor and not _has_multiple(factor, bounds):
            return []
        self.guarded.update(case.sites(*BOUNDS, "multipleOf", *["type"] * whole))
        return [Number(whole, tuple(bounds.items()), factor)]

    def _values(self, values: Sequence[Any], terms: Terms) -> list[Option]:
        options: list[Option] = []
        if words := tuple(dict.fromkeys(value for value in values if isinstance(value, str))):
            options.append(Words(words))
        if numbers := tuple(value for value in values if kind_of(value) in NUMBERS):
            options.append(Number(whole=all(number % 1 == 0 for number in numbers), values=numbers))
        for value in values:
            if value is None or isinstance(value, bool):
                options.append(Constant(value))
            elif isinstance(value, list):
                options.append(Array(tuple(map(self._constant, value)), self.rule(_NOTHING), len(value), len(value)))
            elif isinstance(value, dict):
                named = {key: self._constant(member) for key, member in value.items()}
                options.append(Object(named, frozenset(named), self.rule(_NOTHING)))
        if any(map(_needs_guard, values)):
            self.guarded.update(all_sites(terms))
        return options

    def _constant(self, value: Any) -> Rule:
        return self.rule(((self._constants.setdefault(repr(value), Node("", {"enum": [value]})), True),))

    def _relax(self, option: Option, case: Case) -> Option | None:
        """The option within llguidance's limits. None if its lexer finds that no string fits."""
        if isinstance(option, Text):
            return self._relax_string(option, case)
        return self._relax_object(option, case) if isinstance(option, Object) else option

    def _relax_object(self, option: Object, case: Case) -> Object:
        if len(option.required) > MAX_TRACKED:
            self.relaxed.update(case.sites("required", "dependentRequired", "dependentSchemas"))
        # The grammar counts the bits of the named keys. Of other keys it knows only whether there are any.
        needs_count = option.most or option.least > max(1, len(option.required))
        if not needs_count or (_is_closed(option) and len(option.named) <= MAX_TRACKED):
            return option
        self.relaxed.update(case.sites("minProperties", "maxProperties"))
        return replace(option, least=min(option.least, 1), most=None)

    def _relax_string(self, exact: Text, case: Case) -> Text | None:
        for pattern in exact.patterns[MAX_PATTERNS:]:
            self.relaxed.update(case.sites("pattern" if pattern in case.patterns else "format"))
        least, most = case.counts("Length", MAX_LENGTH, self.relaxed)
        text: Text | None = Text(exact.patterns[:MAX_PATTERNS], exact.excluded, least, most)
        if len(case.formats) == 1 and text == Text(exact.patterns[:1]) and not case.patterns:
            text = Text(exact.patterns, format=case.formats[0])
        if text and (text.patterns or text.excluded):
            text = self._within_lexer(text, case)
        if text and strings.loses_counts(text):
            self.counted.update(case.sites("pattern", "format", "minLength", "maxLength"))
        return text and replace(text, quote=exact.quote)

    def _within_lexer(self, text: Text, case: Case) -> Text | None:
        """Gives up the lengths, and then the patterns, if together they are too much for the lexer."""
        spans = [regex.lengths(regex.parse(pattern)[0]) for pattern in text.patterns]
        if any(high < text.least or (text.most is not None and low > text.most) for low, high in spans):
            return None
        crossed = len(strings.with_lengths(text)) > len(text.patterns) > 0
        affordable = not crossed or max(text.least, text.most or 0) <= MAX_CROSSED_LENGTH
        if affordable and (empty := strings.is_empty(text)) is not None:
            return None if empty else text
        if text.least or text.most is not None:
            self.relaxed.update(case.sites("minLength", "maxLength"))
            return self._within_lexer(replace(text, least=0, most=None), case)
        self.relaxed.update(case.sites("pattern", "format", "enum"))
        return Text()


def listed_keys(case: Case) -> list[str]:
    """Every key that the schema names for this object, if it lists properties and says nothing about other keys."""
    holding, ordered = [node for node, holds in case.applied if holds], set(case.order)
    if not any(ordered.intersection(node.keywords.get("properties", ())) for node in holding):
        return []

    def below(node: Node) -> Iterator[Node]:
        # The other branches of a plain union describe other objects.
        unions = (word for word in ("anyOf", "oneOf") if "properties" not in node.keywords)
        apart = {part for word in unions if (node, word) not in case.loose for part in node.keywords.get(word, ())}
        return (part for part in in_place(node) if part not in apart)

    nodes = [node.keywords for node in reachable(holding, below)]
    if any(word in words for words in nodes for word in (*_ABOUT_OTHER_KEYS, "propertyNames")):
        return []
    naming = ("properties", "required", "dependentRequired", "dependentSchemas")
    needed = (key for words in nodes for keys in words.get("dependentRequired", {}).values() for key in keys)
    return [*(key for words in nodes for word in naming for key in words.get(word, ())), *needed]


def _is_closed(option: Object) -> bool:
    """`Object.closed`, before its rules have their options."""
    return all(rule.terms == _NOTHING for rule in (option.others, *option.patterned.values()))


def _has_multiple(factor: Fraction, bounds: dict[str, float]) -> bool:
    steps = {name: Fraction(repr(bound)) / factor for name, bound in bounds.items()}
    lows = [math.ceil(at) if name == "minimum" else math.floor(at) + 1 for name, at in steps.items() if "inim" in name]
    highs = [math.floor(at) if name == "maximum" else math.ceil(at) - 1 for name, at in steps.items() if "axim" in name]
    return not (lows and highs) or max(lows) <= min(highs)


def _needs_guard(value: Any) -> bool:
    if isinstance(value, dict):
        return len(value) > MAX_TRACKED or any(map(_needs_guard, value.values()))
    return any(map(_needs_guard, value)) if isinstance(value, list) else kind_of(value) in NUMBERS
