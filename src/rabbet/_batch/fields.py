"""The fields of a record, and what its schema says of each."""

import re
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cached_property
from typing import Any, Self

from rabbet._schemas.graph.node import TYPES, Node, reachable
from rabbet._schemas.schema import Schema


class Each(Enum):
    """Stands for any index of an array, or any key of a map."""

    ITEM = "[]"
    KEY = ".*"


Step = str | int | Each  # an int is a position in a tuple
Field = tuple[Step, ...]

_KINDS = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


def name_of(field: Field) -> str:
    """Such as `lines[].price`."""
    steps = (s.value if isinstance(s, Each) else f"[{s}]" if isinstance(s, int) else f".{s}" for s in field)
    return "".join(steps).removeprefix(".") or "(value)"


def scope_of(field: Field) -> Field:
    """What the field occurs once in: an array's item, a map's entry, or else the record."""
    return field[: max((index for index, step in enumerate(field, 1) if isinstance(step, Each)), default=0)]


def fold_name(name: str) -> str:
    """The column "First Name" is the field `first_name`."""
    return re.sub(r"[\s_-]", "", name).casefold()


def kind_of(value: object) -> str:
    return _KINDS.get(type(value), "number")


class Shape:
    """All that a schema may ask of one place in a value, whichever branch applies. The validator has the last word."""

    def __init__(self, roots: list[Node]) -> None:
        self.roots = roots
        self._nodes = [node for root in roots for node in reachable([root], _branches)]
        self._children: dict[Step, Shape] = {}

    @classmethod
    def of(cls, schema: Schema) -> Self:
        return cls([schema.compiled.root])

    def child(self, step: Step) -> "Shape":
        if step not in self._children:
            self._children[step] = Shape([part for node in self._nodes for part in _below(node.keywords, step)])
        return self._children[step]

    def at(self, field: Field) -> "Shape":
        return self.child(field[0]).at(field[1:]) if field else self

    def step(self, key: str | int) -> Step:
        """A key or an index, as it is in a field."""
        if isinstance(key, int):
            return key if key < self.positions else Each.ITEM
        is_map = any(node.keywords for node in self.child(Each.KEY).roots if node.keywords != {"enum": []})
        return Each.KEY if is_map and key not in self.properties else key

    @cached_property
    def choices(self) -> list[Any]:
        return [choice for choices in self._values("enum") for choice in choices]

    @cached_property
    def types(self) -> set[str]:
        named = {name for names in self._values("type") for name in names} | set(map(kind_of, self.choices))
        return named or ({"object"} if self.properties else set(TYPES))

    @cached_property
    def formats(self) -> set[str]:
        return set(self._values("format"))

    @cached_property
    def properties(self) -> dict[str, int]:
        """Each with its place in the schema's order."""
        names = dict.fromkeys(name for listed in self._values("properties") for name in listed)
        return {name: place for place, name in enumerate(names)}

    @cached_property
    def positions(self) -> int:
        """How many of an array's items have a meaning by their place."""
        return max(map(len, self._values("prefixItems")), default=0)

    @cached_property
    def closed(self) -> bool:
        """Whether the model can write no key but those that are listed."""
        branches = (branch for union in ("anyOf", "oneOf") for each in self._values(union) for branch in each)
        objects = [Shape([each]) for each in branches if "object" in each.keywords.get("type", ())]
        named = all(shape.properties for shape in (self, *objects)) and set(self.required) <= self.properties.keys()
        return named and all(node.keywords == {"enum": []} for node in self.child(Each.KEY).roots)

    @cached_property
    def required(self) -> list[str]:
        """The keys that every object here must have."""
        return sorted(self._required_by_all(self.roots))

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """What it means that a key is left out. The graph has only assertions, so this is read from its source."""
        given = {name: roots[0].source for name in self.properties if len(roots := self.child(name).roots) == 1}
        found = {name: part.get("default") for name, part in given.items() if isinstance(part, dict)}
        return {name: default for name, default in found.items() if default is not None}

    def find(self, name: str) -> Field | None:
        """The field that a column or a flag names."""
        if not name:
            return ()
        if mark := re.match(r"\[\]|\.?\*|\[(\d{1,4})\]", name):
            step: Step = int(mark[1]) if mark[1] else Each.ITEM if mark[0] == "[]" else Each.KEY
            rest = self.child(step).find(name[mark.end() :]) if self.child(step).roots else None
            return None if rest is None else (step, *rest)
        for end in [len(name), *(found.start() for found in re.finditer(r"(?<=.)[.\[]", name))]:
            key = self._named(name[:end]) or self._named(name[:end].removeprefix("."))
            if key and (rest := self.child(key).find(name[end:])) is not None:
                return key, *rest
        return None

    def order(self, field: Field) -> list[tuple[int, str]]:
        """Sorts fields as the schema has them."""
        if not field:
            return []
        step = field[0]
        place = self.properties.get(step, len(self.properties)) if isinstance(step, str) else len(self.properties)
        return [(step if isinstance(step, int) else place, str(step)), *self.child(step).order(field[1:])]

    def _named(self, name: str) -> str | None:
        similar = [key for key in self.properties if fold_name(key) == fold_name(name)]
        return name if name in self.properties else similar[0] if len(similar) == 1 else None

    def _values(self, keyword: str) -> list[Any]:
        return [node.keywords[keyword] for node in self._nodes if keyword in node.keywords]

    def _required_by_all(self, branches: list[Node]) -> set[str]:
        objects = [node for node in branches if "object" in Shape([node]).types]
        return set.intersection(*map(self._required_by, objects)) if objects else set()

    def _required_by(self, node: Node) -> set[str]:
        keywords = node.keywords
        unions = (self._required_by_all(keywords.get(union, [])) for union in ("anyOf", "oneOf"))
        return set(keywords.get("required", ())).union(*map(self._required_by, keywords.get("allOf", ())), *unions)


def _branches(node: Node) -> Iterator[Node]:
    for keyword in ("allOf", "anyOf", "oneOf"):
        yield from node.keywords.get(keyword, ())
    yield from (node.keywords[keyword] for keyword in ("then", "else") if keyword in node.keywords)
    yield from node.keywords.get("dependentSchemas", {}).values()


def _below(keywords: Mapping[str, Any], step: Step) -> list[Node]:
    if isinstance(step, str):
        return [keywords["properties"][step]] if step in keywords.get("properties", ()) else []
    if isinstance(step, int):
        return list(keywords.get("prefixItems", ())[step : step + 1])
    if step is Each.ITEM:
        return [keywords[keyword] for keyword in ("items", "unevaluatedItems") if keyword in keywords]
    others = [keywords[keyword] for keyword in ("additionalProperties", "unevaluatedProperties") if keyword in keywords]
    return [*keywords.get("patternProperties", {}).values(), *others]
