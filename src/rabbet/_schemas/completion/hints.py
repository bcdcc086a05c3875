"""What the schema suggests writing at a place. Hints only order the search: a wrong one is refused there."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from functools import cache, cached_property, lru_cache
from itertools import accumulate, count, pairwise
from typing import Any

from rabbet._schemas.completion.cursor import Path
from rabbet._schemas.completion.samples import FORMATS, LONGEST, matches, pattern_samples
from rabbet._schemas.completion.sizes import ENDLESS, estimate_sizes, spell
from rabbet._schemas.graph.node import Node

Priced = tuple[tuple[Node, int], ...]
"""Subschemas that may apply, each with the size of the branches that lead to it: 0 if it applies for certain."""

_CONDITIONAL = 1000  # the price of a subschema that only a condition leads to
_BRACKETS = {"object": b"{", "array": b"["}
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")


class Hints:
    def __init__(self, nodes: Priced, size: Callable[[Node], int]) -> None:
        self.nodes = _expand(nodes, size)  # the cheapest first
        self._size = size

    def _all(self, keyword: str) -> list[Any]:
        return [node.keywords[keyword] for node, _ in self.nodes if keyword in node.keywords]

    @cached_property
    def lengths(self) -> list[int]:
        """That a string may have to reach."""
        return sorted({min(LONGEST, int(length)) for length in self._all("minLength")})

    @cached_property
    def most_items(self) -> int:
        """That an array may have to hold."""
        return int(max(self._all("minItems"), default=0))

    @cached_property
    def most_keys(self) -> int:
        """That an object may have to hold."""
        named = {name for name, _ in [*self.required, *self.optional]}
        needs_names = self.required or self._all("dependentRequired")
        return int(max([len(named) if needs_names else 0, *self._all("minProperties")]))

    @cached_property
    def brackets(self) -> list[bytes]:
        kinds = [kind for kinds in self._all("type") if len(kinds) == 1 for kind in kinds if kind in _BRACKETS]
        return _unique(_BRACKETS[kind] for kind in [*kinds, *_BRACKETS])

    @cached_property
    def constants(self) -> list[bytes]:
        priced = [
            (price, text)
            for node, price in self.nodes
            for value in node.keywords.get("enum", ())
            for text in (_decimal(Fraction(str(value))) if isinstance(value, float) else [spell(value)])
        ]
        return _unique(text for price, text in sorted(priced, key=lambda pair: pair[0] + len(pair[1])))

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
        return _unique(spell(sample)[1:] for sample in [*samples, *padded])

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
        """Those that lie so many steps from zero or a bound."""
        steps = self._fractions("multipleOf")[:8]
        steps += map(Fraction, accumulate([step.numerator for step in steps], math.lcm, initial=1))  # common ones
        starts = dict.fromkeys([Fraction(0), *self._fractions(*_BOUNDS)])
        return [(start // step + far) * step for start in starts for step in dict.fromkeys(steps) for far in distances]

    @cached_property
    def required(self) -> list[tuple[str, bytes]]:
        names = [name for names in self._all("required") for name in names]
        names += [name for value in self._enumerated() if isinstance(value, dict) for name in value]
        return _spelled(names)

    def needed_by(self, present: set[str]) -> list[tuple[str, bytes]]:
        found = self._all("dependentRequired")
        return _spelled(name for needs in found for key, names in needs.items() if key in present for name in names)

    @cached_property
    def optional(self) -> list[tuple[str, bytes]]:
        members = [member for named in self._all("properties") for member in named.items()]
        return _spelled(name for name, _ in sorted(members, key=lambda pair: len(pair[0]) + self._size(pair[1])))

    @cached_property
    def for_keys(self) -> "Hints":
        members = [member for named in self._all("patternProperties") for member in named.items()]
        patterns = [(Node("", {"pattern": pattern}), self._size(node)) for pattern, node in members]
        return Hints((*((node, 0) for node in self._all("propertyNames")), *patterns), self._size)

    def within(self, step: str | int) -> Priced:
        inner = [
            (child, price)
            for node, price in self.nodes
            for child in (_items(node.keywords, step) if isinstance(step, int) else _members(node.keywords, step))
        ]
        for value in self._enumerated():
            members = dict(enumerate(value)) if isinstance(value, list) else value
            inner += [(Node("", {"enum": [members[step]]}), 0)] if step in members else []
        return tuple((node, price - inner[0][1]) for node, price in inner)

    def _enumerated(self) -> list[Any]:
        return [value for values in self._all("enum") for value in values if isinstance(value, list | dict)]


def hints_by_path(root: Node) -> Callable[[Path], Hints]:
    sizes = cache(lambda: estimate_sizes(root))

    @lru_cache(maxsize=1024)
    def shared(nodes: Priced) -> Hints:
        return Hints(nodes, lambda node: sizes()[node])

    @lru_cache(maxsize=1024)
    def at(path: Path) -> Hints:
        for depth in range(64, len(path), 64):  # so that a deep path does not recurse deeply
            at(path[:depth])
        return shared(at(path[:-1]).within(path[-1]) if path else ((root, 0),))

    return at


def _expand(nodes: Priced, size: Callable[[Node], int]) -> Priced:
    """Adds the subschemas that apply to the same value."""
    order = count()
    waiting = sorted((price, next(order), node) for node, price in nodes)
    prices: dict[Node, int] = {}
    while waiting:
        price, _, node = heapq.heappop(waiting)
        if node not in prices:
            prices[node] = price
            for part, more in _parts(node.keywords, size):
                heapq.heappush(waiting, (min(price + more, ENDLESS), next(order), part))
    return tuple(prices.items())


def _parts(keywords: Mapping[str, Any], size: Callable[[Node], int]) -> Iterator[tuple[Node, int]]:
    yield from ((part, 0) for part in keywords.get("allOf", ()))
    yield from ((part, size(part)) for part in [*keywords.get("anyOf", ()), *keywords.get("oneOf", ())])
    yield from ((part, _CONDITIONAL) for part in keywords.get("dependentSchemas", {}).values())
    yield from ((keywords[key], _CONDITIONAL) for key in ("then", "else") if key in keywords)
    yield from ((keywords[key], 2 * _CONDITIONAL) for key in ("if", "not") if key in keywords)


def _items(keywords: Mapping[str, Any], index: int) -> list[Node]:
    first = keywords.get("prefixItems", [])[index : index + 1]
    others = ("contains",) if first else ("items", "contains", "unevaluatedItems")
    return [*first, *(keywords[key] for key in others if key in keywords)]


def _members(keywords: Mapping[str, Any], name: str) -> list[Node]:
    found = [node for pattern, node in keywords.get("patternProperties", {}).items() if matches(pattern)(name)]
    found += [keywords["properties"][name]] if name in keywords.get("properties", ()) else []
    return found or [keywords[key] for key in ("additionalProperties", "unevaluatedProperties") if key in keywords]


def _decimal(number: Fraction) -> list[bytes]:
    """With an exponent too, where Python would write one: few digits are allowed."""
    if number.denominator == 1 and abs(number) < 10**19:
        return [b"%d" % number.numerator]
    if abs(number) > 1e308:
        return []
    return [b"%r" % float(number), (b"%.20f" % float(number)).rstrip(b"0").rstrip(b".")]


def _spelled(names: Iterable[str]) -> list[tuple[str, bytes]]:
    return [(name, spell(name)) for name in dict.fromkeys(names)]


def _unique(texts: Iterable[bytes]) -> list[bytes]:
    return list(dict.fromkeys(texts))
