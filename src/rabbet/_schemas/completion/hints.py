"""What the schema suggests writing at a path. Hints only order the search, which rejects a wrong one."""

import heapq
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from functools import cache, cached_property, lru_cache
from itertools import accumulate, count, pairwise
from typing import Any

from rabbet._json.scanner import Path
from rabbet._schemas.completion.samples import FORMATS, LONGEST, pattern_samples
from rabbet._schemas.graph.node import Node, descendants
from rabbet._schemas.guards.rules import UNEVALUATED, for_member

Weighted = tuple[tuple[Node, int], ...]
"""Subschemas that may apply, each with the size of the branches that lead to it: 0 if it applies for certain."""

_ENDLESS = 1 << 30
_SCALAR_SIZES = {"integer": 1, "number": 1, "boolean": 4, "null": 4}
_CONDITIONAL = 1000  # the cost of a subschema that only a condition leads to
_BRACKETS = {"object": b"{", "array": b"["}
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")


class Hints:
    def __init__(self, nodes: Weighted, size: Callable[[Node], int]) -> None:
        self.nodes = _expand(nodes, size)  # the cheapest first
        self._size = size

    def _all(self, keyword: str) -> list[Any]:
        return [node.keywords[keyword] for node, _ in self.nodes if keyword in node.keywords]

    @cached_property
    def lengths(self) -> list[int]:
        """The lengths that a string may have to reach."""
        return sorted({min(LONGEST, int(length)) for length in self._all("minLength")})

    @cached_property
    def most_items(self) -> int:
        """How many items an array may have to hold."""
        return int(max(self._all("minItems"), default=0))

    @cached_property
    def most_keys(self) -> int:
        """How many keys an object may have to hold."""
        named = {name for name, _ in [*self.required, *self.optional]}
        needs_names = self.required or self._all("dependentRequired")
        return int(max([len(named) if needs_names else 0, *self._all("minProperties")]))

    @cached_property
    def brackets(self) -> list[bytes]:
        kinds = [kind for kinds in self._all("type") if len(kinds) == 1 for kind in kinds if kind in _BRACKETS]
        return _unique(_BRACKETS[kind] for kind in [*kinds, *_BRACKETS])

    @cached_property
    def constants(self) -> list[bytes]:
        weighted = [
            (cost, text)
            for node, cost in self.nodes
            for value in node.keywords.get("enum", ())
            for text in (_decimal(Fraction(str(value))) if isinstance(value, float) else [to_json(value)])
        ]
        return _unique(text for cost, text in sorted(weighted, key=lambda pair: pair[0] + len(pair[1])))

    @cached_property
    def strings(self) -> list[bytes]:
        """Without the opening quote."""
        length = max(self.lengths, default=0)
        samples = [sample for name in self._all("format") for sample in FORMATS.get(name, ())]
        by_pattern = [pattern_samples(pattern, length) for pattern in self._all("pattern")]
        samples += [sample for found in by_pattern for sample in found]
        firsts = [found[0] for found in by_pattern[:3] if found]
        samples += [one + other for one in samples[:4] for other in firsts] if len(samples) > 1 else []
        padded = [sample.ljust(least, "a") for sample in samples or [""] for least in self.lengths]
        padded += [sample.rjust(length, "a") for sample in samples]
        return _unique(to_json(sample)[1:] for sample in [*samples, *padded])

    @cached_property
    def numbers(self) -> list[bytes]:
        bounds = self._fractions(*_BOUNDS)
        between = [(low + high) / 2 for low, high in pairwise(sorted(bounds))]
        texts = [text for number in [*bounds, *self._multiples([0, 1, -1]), *between] for text in _decimal(number)]
        return _unique(sorted(texts, key=len))

    def further_numbers(self) -> Iterator[bytes]:
        """For items that must differ, and numbers that must not be some other thing."""
        for distance in range(2, 32):
            yield from (text for number in self._multiples([distance, -distance]) for text in _decimal(number))

    def _fractions(self, *keywords: str) -> list[Fraction]:
        return [Fraction(str(number)) for keyword in keywords for number in self._all(keyword)]

    def _multiples(self, distances: list[int]) -> list[Fraction]:
        """The multiples that lie so many steps from zero or a bound."""
        steps = self._fractions("multipleOf")[:8]
        steps += map(Fraction, accumulate([step.numerator for step in steps], math.lcm, initial=1))  # common ones
        starts = dict.fromkeys([Fraction(0), *self._fractions(*_BOUNDS)])
        return [(start // step + far) * step for start in starts for step in dict.fromkeys(steps) for far in distances]

    @cached_property
    def required(self) -> list[tuple[str, bytes]]:
        names = [name for names in self._all("required") for name in names]
        names += [name for value in self._enumerated() if isinstance(value, dict) for name in value]
        return _with_json(names)

    def needed_by(self, present: set[str]) -> list[tuple[str, bytes]]:
        found = self._all("dependentRequired")
        return _with_json(name for needs in found for key, names in needs.items() if key in present for name in names)

    @cached_property
    def optional(self) -> list[tuple[str, bytes]]:
        members = [member for named in self._all("properties") for member in named.items()]
        return _with_json(name for name, _ in sorted(members, key=lambda pair: len(pair[0]) + self._size(pair[1])))

    @cached_property
    def for_keys(self) -> "Hints":
        members = [member for named in self._all("patternProperties") for member in named.items()]
        patterns = [(Node("", {"pattern": pattern}), self._size(node)) for pattern, node in members]
        return Hints((*((node, 0) for node in self._all("propertyNames")), *patterns), self._size)

    def within(self, step: str | int) -> Weighted:
        inner = [(child, cost) for node, cost in self.nodes for child in _members(node.keywords, step)]
        for value in self._enumerated():
            members = dict(enumerate(value)) if isinstance(value, list) else value
            inner += [(Node("", {"enum": [members[step]]}), 0)] if step in members else []
        return tuple((node, cost - inner[0][1]) for node, cost in inner)

    def _enumerated(self) -> list[Any]:
        return [value for values in self._all("enum") for value in values if isinstance(value, list | dict)]


def hints_by_path(root: Node) -> Callable[[Path], Hints]:
    sizes = cache(lambda: _estimate_sizes(root))

    @lru_cache(maxsize=1024)
    def shared(nodes: Weighted) -> Hints:
        return Hints(nodes, lambda node: sizes()[node])

    @lru_cache(maxsize=1024)
    def at(path: Path) -> Hints:
        for depth in range(64, len(path), 64):  # so that a deep path does not recurse deeply
            at(path[:depth])
        return shared(at(path[:-1]).within(path[-1]) if path else ((root, 0),))

    return at


def _expand(nodes: Weighted, size: Callable[[Node], int]) -> Weighted:
    """Adds the subschemas that apply to the same value."""
    order = count()
    waiting = sorted((cost, next(order), node) for node, cost in nodes)
    costs: dict[Node, int] = {}
    while waiting:
        cost, _, node = heapq.heappop(waiting)
        if node not in costs:
            costs[node] = cost
            for part, more in _parts(node.keywords, size):
                heapq.heappush(waiting, (min(cost + more, _ENDLESS), next(order), part))
    return tuple(costs.items())


def _parts(keywords: Mapping[str, Any], size: Callable[[Node], int]) -> Iterator[tuple[Node, int]]:
    yield from ((part, 0) for part in keywords.get("allOf", ()))
    yield from ((part, size(part)) for part in [*keywords.get("anyOf", ()), *keywords.get("oneOf", ())])
    yield from ((part, _CONDITIONAL) for part in keywords.get("dependentSchemas", {}).values())
    yield from ((keywords[key], _CONDITIONAL) for key in ("then", "else") if key in keywords)
    yield from ((keywords[key], 2 * _CONDITIONAL) for key in ("if", "not") if key in keywords)


def _members(keywords: Mapping[str, Any], step: str | int) -> list[Node]:
    found, is_item = for_member(keywords, step), isinstance(step, int)
    others = ["contains"] * is_item + [UNEVALUATED["array" if is_item else "object"]] * (not found)
    return [*found, *(keywords[word] for word in others if word in keywords)]


def _decimal(number: Fraction) -> list[bytes]:
    """With an exponent too, where Python would write one: few digits are allowed."""
    if number.denominator == 1 and abs(number) < 10**19:
        return [b"%d" % number.numerator]
    if abs(number) > 1e308:
        return []
    return [b"%r" % float(number), (b"%.20f" % float(number)).rstrip(b"0").rstrip(b".")]


def _with_json(names: Iterable[str]) -> list[tuple[str, bytes]]:
    return [(name, to_json(name)) for name in dict.fromkeys(names)]


def _unique(texts: Iterable[bytes]) -> list[bytes]:
    return list(dict.fromkeys(texts))


def to_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def _estimate_sizes(root: Node) -> dict[Node, int]:
    """The length of each subschema's shortest value, which tells short branches from long and endless ones."""
    nodes = descendants(root)
    sizes = dict.fromkeys(nodes, _ENDLESS)
    # Sizes only fall, so a recursive branch ends up longer than its base case.
    falling = True
    while falling:
        falling = False
        for node in reversed(nodes):
            if (size := _size(node.keywords, sizes)) < sizes[node]:
                sizes[node], falling = size, True
    return sizes


def _size(keywords: Mapping[str, Any], sizes: Mapping[Node, int]) -> int:
    if "enum" in keywords:
        return min((len(str(value)) + 2 for value in keywords["enum"]), default=_ENDLESS)
    # What requires keys is meant for objects, even if it only says so elsewhere.
    kinds = keywords.get("type", ["object" if "required" in keywords else "integer"])
    size = min((_size_as(kind, keywords, sizes) for kind in kinds), default=_ENDLESS)
    size += sum(sizes[part] for part in keywords.get("allOf", ()))
    return size + sum(min(map(sizes.__getitem__, keywords[key])) for key in ("anyOf", "oneOf") if keywords.get(key))


def _size_as(kind: str, keywords: Mapping[str, Any], sizes: Mapping[Node, int]) -> int:
    if kind == "string":
        return 2 + max(int(keywords.get("minLength", 0)), 8 * ("pattern" in keywords or "format" in keywords))
    if kind == "array":
        count, first = int(keywords.get("minItems", 0)), keywords.get("prefixItems", [])
        rest = max(0, count - len(first)) * (2 + (sizes[keywords["items"]] if "items" in keywords else 1))
        return 2 + sum(2 + sizes[item] for item in first[:count]) + rest
    if kind == "object":
        named, required = keywords.get("properties", {}), keywords.get("required", ())
        missing = max(0, int(keywords.get("minProperties", 0)) - len(required))
        others = missing and missing * (8 + _cheapest_member(keywords, sizes))
        return 2 + others + sum(len(key) + 6 + (sizes[named[key]] if key in named else 1) for key in required)
    return _SCALAR_SIZES[kind]


def _cheapest_member(keywords: Mapping[str, Any], sizes: Mapping[Node, int]) -> int:
    if "additionalProperties" not in keywords:
        return 1
    named = [*keywords.get("properties", {}).values(), *keywords.get("patternProperties", {}).values()]
    return min(sizes[member] for member in [*named, keywords["additionalProperties"]])
