"""A schema's graph as a GBNF grammar that allows at least every valid value, in rabbet's spelling."""

import json
import math
from collections.abc import Iterable
from typing import Any

from rabbet._core.errors import SchemaError
from rabbet._schemas.formats import matches
from rabbet._schemas.gbnf import scalars
from rabbet._schemas.gbnf.numbers import Numbers
from rabbet._schemas.gbnf.rules import NEVER, Rules, Term, literal, sequence
from rabbet._schemas.gbnf.shapes import Shape, alternatives, merged
from rabbet._schemas.gbnf.strings import Strings
from rabbet._schemas.node import Node, Site

_MAX_WORK = 300_000  # by `_cost`; merged shapes can multiply without end, so they cost most
_MAX_DEPTH = 30  # deeper values wait their turn, to spare Python's stack
_MAX_KEY = 200  # characters of a key that other keys are kept from spelling
_PREFACE = "# JSON that fits a schema, with its keys in the schema's order.\n"
_NOT_ALL = "# Not enforced, or only in part. Validate the result:\n"
_WORDS = (("null", "null"), ("boolean", "true"), ("boolean", "false"))
_STRING = Node("", {"type": ["string"]})


def export(root: Node) -> str:
    exporter = _Exporter()
    rules = exporter.grammar(root)
    missed = sorted({f"#   {keyword} at {_quoted(node.path or '/')}\n" for node, keyword in exporter.missed})
    return "".join([_PREFACE, _NOT_ALL if missed else "", *missed, "\n", rules])


class _Exporter:
    def __init__(self) -> None:
        self.missed: list[Site] = []
        self._rules = Rules()
        self._strings, self._numbers = Strings(self._rules), Numbers(self._rules)
        self._terms: dict[Shape, Term] = {}
        self._waiting: list[tuple[Shape, Term]] = []
        self._depth = self._work = 0
        self._open_object, self._open_array = self._mark("open-object", "{"), self._mark("open-array", "[")
        self._comma, self._colon = self._mark("comma", ", "), self._mark("colon", ": ")

    def grammar(self, root: Node) -> str:
        self._value([])
        top = self._value([root])
        while self._waiting:
            self._define(*self._waiting.pop())
        if top == NEVER:
            raise SchemaError("no value fits the schema", "")
        return self._rules.text(top)

    def _mark(self, hint: str, text: str) -> Term:
        """Punctuation. llguidance makes one greedy lexeme of any rule without recursion, and such lexemes would steal
        each other's beginnings. So the rule names itself, after text that cannot occur."""
        name = self._rules.reserve(hint)
        self._rules.define(name, Term(f"{literal(text).text} | {NEVER.text} {name.text}"))
        return name

    def _value(self, nodes: Iterable[Node]) -> Term:
        shape = merged(nodes)
        if shape not in self._terms:
            if self._work > _MAX_WORK:
                self.missed += [(node, keyword) for node in shape.nodes for keyword in node.keywords]
                return self._value([])
            name = self._terms[shape] = self._rules.reserve(_hint(shape))
            if self._depth < _MAX_DEPTH:
                self._terms[shape] = self._define(shape, name)
            else:
                self._waiting.append((shape, name))
        return self._terms[shape]

    def _define(self, whole: Shape, name: Term) -> Term:
        shapes, missed = alternatives(whole)
        self.missed += missed
        self._work += sum(map(_cost, shapes))
        self._depth += 1
        body = self._rules.choice(*(term for shape in shapes for term in self._options(shape, name.text)))
        self._depth -= 1
        self._rules.define(name, body)
        return body if body.form == "atom" else name

    def _options(self, shape: Shape, hint: str) -> list[Term]:
        if shape.values is not None:
            self.missed += shape.unchecked()
            return [self._constant(value) for value in shape.values.values()]
        types = shape.types
        options = [literal(word) for kind, word in _WORDS if kind in types]
        scalar = [scalars.number(self._numbers, shape)] if "integer" in types else []
        for term, missed in scalar + ([scalars.string(self._strings, shape)] if "string" in types else []):
            options.append(term)
            self.missed += missed
        if "array" in types:
            options.append(self._array(shape, hint))
        if "object" in types:
            options.append(self._object(shape, hint))
        return options

    def _constant(self, value: Any) -> Term:
        if isinstance(value, list):
            return sequence(self._open_array, self._joined(map(self._constant, value)), literal("]"))
        if isinstance(value, dict):
            members = (self._member(self._constant(key), self._constant(item)) for key, item in value.items())
            return sequence(self._open_object, self._joined(members), literal("}"))
        spellings = [value, int(value)] if isinstance(value, float) and value.is_integer() else [value]
        return self._rules.choice(*(literal(json.dumps(spelling, ensure_ascii=False)) for spelling in spellings))

    def _joined(self, terms: Iterable[Term]) -> Term:
        return sequence(*[part for term in terms for part in (self._comma, term)][1:])

    def _member(self, key: Term, value: Term) -> Term:
        return sequence(key, self._colon, value)

    def _several(self, term: Term, least: int, most: int | None) -> Term:
        """At least one, with commas between."""
        more = self._rules.repeat(sequence(self._comma, term), max(least - 1, 0), None if most is None else most - 1)
        return sequence(term, more)

    def _followed(self, term: Term, rest: Term, *, may_end: bool) -> Term:
        more = sequence(self._comma, rest)
        return sequence(term, self._rules.optional(more) if may_end else more)

    def _array(self, shape: Shape, hint: str) -> Term:
        least, most = scalars.counts(shape, "Items", self.missed)
        if most is not None and least > most:
            return NEVER
        self.missed += shape.sites("contains", "unevaluatedItems")
        if most is None or most > 1:
            self.missed += [site for site in shape.sites("uniqueItems") if site[0].keywords["uniqueItems"]]
        fixed = max(map(len, shape.all("prefixItems")), default=0)
        if most is not None and most <= fixed:
            fixed, items = most, NEVER
        else:
            items = self._several(self._value(shape.at(fixed)), least - fixed, None if most is None else most - fixed)
        for index in reversed(range(fixed)):
            rest = self._rules.name(f"{hint} rest", items)
            items = self._followed(self._value(shape.at(index)), rest, may_end=index + 1 >= least)
        return sequence(self._open_array, items if least else self._rules.optional(items), literal("]"))

    def _object(self, shape: Shape, hint: str) -> Term:
        self.missed += shape.sites("dependentRequired", "dependentSchemas", "unevaluatedProperties")
        names, missed = alternatives(merged(shape.all("propertyNames")))
        self.missed += missed
        members = {
            key: self._member(self._constant(key), self._value(shape.under(key)))
            if any(name.admits(key) for name in names)
            else NEVER
            for key in shape.keys
        }
        members = {key: member for key, member in members.items() if member != NEVER or key in shape.required}
        other = self._rules.name(f"{hint} other", self._other_member(shape))
        least, most = max(shape.all("minProperties"), default=0), min(shape.all("maxProperties"), default=math.inf)
        room = most - len(shape.required)
        if least > max(len(shape.required), 1):  # a grammar cannot keep a key from coming twice
            self.missed += shape.sites("minProperties")
        if room < 0:
            return NEVER
        if len(members) == len(shape.required) and room <= _MAX_WORK:
            others = self._several(other, 1, int(room))
        else:
            others = self._several(other, 1, None)
            if most < (len(members) if other == NEVER else math.inf):
                self.missed += shape.sites("maxProperties")
        inside = self._members(members, shape.required, others, hint)
        inside = inside if shape.required or least else self._rules.optional(inside)
        return sequence(self._open_object, inside, literal("}"))

    def _members(self, members: dict[str, Term], required: set[str], others: Term, hint: str) -> Term:
        """From the last key back, one rule for what may stand from each optional key on."""
        rest, may_end = others, True
        # llama.cpp refuses a long chain of rules that each begin with the next, so now and then one is spelled out.
        stride, skipped, landing = max(64, math.isqrt(len(members))), list[Term](), NEVER
        for key, member in reversed(members.items()):
            if key in required:
                rest, may_end, skipped = self._followed(member, rest, may_end=may_end), False, []
                continue
            rest = self._rules.name(f"{hint} rest", rest)
            landing = landing if skipped else rest
            skipped.append(self._followed(member, rest, may_end=may_end))
            if len(skipped) < stride:
                rest = self._rules.choice(skipped[-1], rest)
            else:
                rest, skipped = self._rules.choice(*reversed(skipped), landing), []
        return rest

    def _other_member(self, shape: Shape) -> Term:
        """One whose key is not declared."""
        patterned = [node for node in shape.nodes if node.keywords.get("patternProperties")]
        common = [
            node.keywords["additionalProperties"]
            for node, _ in shape.sites("additionalProperties")
            if node not in patterned
        ]
        first = patterned[0].keywords if patterned else {}
        value = self._value([*common, *filter(None, [first.get("additionalProperties")])])
        options = [NEVER if value == NEVER else self._member(self._other_key(shape), value)]
        exact = len(patterned) == 1 and len(first["patternProperties"]) == 1 and value == NEVER
        for pattern, node in first.get("patternProperties", {}).items():
            tree, whole = scalars.pattern(pattern)
            options.append(self._member(self._strings.matching(tree), self._value([*common, node])))
            exact &= whole and not any(matches(pattern, key) for key in shape.keys)
        if patterned:
            self.missed += shape.sites("propertyNames", *[] if exact else ["patternProperties"])
        return self._rules.choice(*options)

    def _other_key(self, shape: Shape) -> Term:
        names = merged(shape.all("propertyNames"))
        if names.nodes and not shape.keys:
            return self._value([_STRING, *names.nodes])
        short = [key for key in shape.keys if len(key) <= _MAX_KEY]
        self.missed += shape.sites("propertyNames") if names.nodes else []
        self.missed += shape.sites("properties", "required") if short != shape.keys else []
        self._work += sum(map(len, short)) // 4
        return self._strings.other_than(dict.fromkeys(short))


def _cost(shape: Shape) -> int:
    return 1 + 20 * len(shape.nodes[1:]) + len(shape.keys) + len(shape.values or ())


def _hint(shape: Shape) -> str:
    return shape.nodes[0].path.rpartition("/")[2] or "schema" if shape.nodes else "value"


def _quoted(path: str) -> str:
    """On one line, whatever the keys hold."""
    return path if path.isprintable() else json.dumps(path)
