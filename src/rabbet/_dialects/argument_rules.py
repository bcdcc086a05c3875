"""The grammar of one tool's arguments, in any encoding."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Any

from rabbet._dialects.description import Arguments
from rabbet._dialects.rules import ANY, Rules, quoted
from rabbet._dialects.shapes import WRAPPED, Path, Shape, Shapes, compiled
from rabbet._schemas.patterns import string_terminal
from rabbet._schemas.pointers import steps_of
from rabbet._schemas.schema import Schema

MAX_UNORDERED = 64  # llguidance keeps the keys that have been written as bits of one word
_JSON_CHARACTER = r'([^"\\\x00-\x1f]|\\["\\nrt])'
# Some families write every character beyond ASCII as an escape, which llguidance's own strings do not allow.
_ESCAPE = r"\\u(?i:[0-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2})"
_JSON_STRING = rf'/"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|{_ESCAPE})*"/'
_PYTHON_STRINGS = [
    rf"/{quote}([^{quote}\\]|\\[^xuUN0-9]|\\x[0-9a-f]{{2}}|\\U000[1-9a-f][0-9a-f]{{4}}|{_ESCAPE})*{quote}/"
    for quote in "'\""
]
_BARE_KEY = r"""/[^\s<>"'=:,(){}\[\]\\]([^\n<>"'=:,(){}\[\]\\]{0,127})/"""
_INTEGER = r"-?(0|[1-9][0-9]{0,19})"
_NUMBERS = {"integer": f"/{_INTEGER}/", "number": rf"/{_INTEGER}(\.[0-9]{{1,24}})?([eE][+-]?[0-9]{{1,2}})?/"}
_INTERSECTED_LENGTH = 50  # a longer bound on a string, crossed with a pattern, exhausts the lexer
_WORDS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}


@dataclass(frozen=True)
class _Form:
    """How an object is spelled. The fields are rules, and `entry` gives one from a key's end through the next mark."""

    opener: str
    empty: str
    key: Callable[[str], str]
    any_key: str
    entry: Callable[[Any, Path], tuple[str, str] | None]  # before another key, and as the last


class ArgumentRules:
    def __init__(self, rules: Rules, syntax: Arguments, parameters: Mapping[str, Any]) -> None:
        self.relaxed: list[Path] = []  # what the rules do not enforce
        self._rules = rules
        self._syntax = syntax
        self._parameters = parameters
        self._shapes = Shapes(parameters)
        self._containers: dict[object, str] = {}
        self._indent = r"/\n {0,80}/?" if syntax.indented else ""
        self._comma = f"{quoted(',' if syntax.indented else syntax.comma)} {self._indent}"

    def arguments(self) -> str:
        syntax, literal = self._syntax, self._rules.literal
        shapes, left_out = self._shapes.of(self._parameters, ())
        if left_out and syntax.is_json and (whole := self._shapes.whole(())):
            return self._json(whole)
        self.relaxed += left_out
        key = (lambda name: json.dumps(name, ensure_ascii=False)[1:-1]) if syntax.is_json else str
        any_key = f"/{_JSON_CHARACTER}+/" if syntax.is_json else _BARE_KEY
        form = _Form(
            literal(syntax.opener), literal(syntax.empty), lambda name: quoted(key(name)), any_key, self._argument
        )
        objects = [shape for shape in shapes if shape.kind == "object" and "const" not in shape.keywords]
        self.relaxed += [] if objects else [()]
        return self._rules.any_of(self._object(shape, form) for shape in objects or [Shape("object", {}, ())])

    def _argument(self, node: Any, path: Path) -> tuple[str, str] | None:
        syntax, literal = self._syntax, self._rules.literal
        shapes, left_out = self._shapes.of(node, path)
        strings = [shape for shape in shapes if shape.kind == "string" and syntax.bare_strings]
        if "string" not in syntax.typed and any(shape.keywords == {"type": "string"} for shape in strings):
            shapes = strings  # free text spells every other value too, and the parser tells them apart
        if not strings and len({syntax.assign_for(shape.kind) for shape in shapes}) == 1:
            values = [f"{literal(syntax.assign_for(shapes[0].kind))} {self._value(node, path, outermost=True)}"]
        else:
            self.relaxed += left_out
            kinds = dict.fromkeys(shape.kind for shape in shapes if not (strings and shape.kind == "string"))
            groups = ([shape for shape in shapes if shape.kind == kind] for kind in kinds)
            values = [f"{literal(syntax.assign_for(g[0].kind))} {self._any_shape(g, outermost=True)}" for g in groups]
        bare = f"{literal(syntax.assign_for('string'))} {self._bare_strings(strings)}" if strings else ""

        def before(mark: str) -> str:
            ways = [f"{value} {literal(mark)}" for value in values]
            return self._rules.any_of(
                [*ways, *[f"{bare} {literal(mark.removeprefix(syntax.string_end))}"] * bool(bare)]
            )

        return (before(syntax.separator), before(syntax.closer)) if shapes else None

    def _value(self, node: Any, path: Path, *, outermost: bool = False) -> str:
        """An empty string if no value fits."""
        shapes, left_out = self._shapes.of(node, path)
        if left_out and self._syntax.notation != "fenced" and (whole := self._shapes.whole(path)):
            return self._json(whole)
        self.relaxed += left_out
        return self._any_shape(shapes, outermost=outermost) if shapes else ""

    def _any_shape(self, shapes: list[Shape], *, outermost: bool) -> str:
        """Listed strings and numbers make one lexeme, since the parser can weigh only so many alternatives at once."""
        rules, syntax = self._rules, self._syntax
        listed, others = _split_listed(shapes, ("string", "number"))
        ways = [self._shape(shape, outermost=outermost) for shape in others]
        if numbers := [quoted(json.dumps(value)) for value in listed if not isinstance(value, str)]:
            ways.append(rules.terminal(" | ".join(numbers)))
        if strings := [self._key(value) or '""' for value in listed if isinstance(value, str)]:
            fence = rules.literal(syntax.fence)
            ways.append(f"{fence} {rules.terminal(' | '.join(strings))} {fence}")
        return rules.any_of(ways)

    def _shape(self, shape: Shape, *, outermost: bool = False) -> str:
        # Templates that print values as Python does also say True and None.
        loose = self._syntax.notation != "json" or (outermost and not self._syntax.is_json)
        if "const" in shape.keywords:
            return self._constant(shape.keywords["const"], loose=loose)
        if shape.kind in ("boolean", "null"):
            values = (True, False) if shape.kind == "boolean" else (None,)
            return self._rules.any_of(self._constant(value, loose=loose) for value in values)
        if shape.kind == "string":
            return self._quoted_string(shape)
        if shape.kind != "number":
            return self._container(shape)
        plain = _NUMBERS[shape.keywords["type"]] if len(shape.keywords) == 1 else None
        return self._rules.terminal(plain) if plain else self._json_leaf(shape)

    def _constant(self, value: Any, *, loose: bool) -> str:
        syntax, rules = self._syntax, self._rules
        if value is None or isinstance(value, bool):
            return rules.any_of(map(quoted, _WORDS[value][: 1 + loose]))
        if isinstance(value, list):
            return f'"[" {f" {self._comma} ".join(self._constant(item, loose=loose) for item in value)} "]"'
        if isinstance(value, dict):
            entries = (
                f"{self._key(k)} {quoted(syntax.colon)} {self._constant(v, loose=loose)}" for k, v in value.items()
            )
            return f'"{{" {f" {self._comma} ".join(entries)} "}}"'
        if isinstance(value, str) and syntax.notation == "fenced":
            return f"{rules.literal(syntax.fence)} {quoted(value)} {rules.literal(syntax.fence)}"
        return rules.any_of([self._key(value) if isinstance(value, str) else quoted(json.dumps(value))])

    def _key(self, name: str) -> str:
        as_json = quoted(json.dumps(name, ensure_ascii=False))
        spellings = {"json": as_json, "python": f"({as_json} | {quoted(repr(name))})", "fenced": quoted(name)}
        return spellings[self._syntax.notation]

    def _json_leaf(self, shape: Shape) -> str:
        if not (schema := compiled(json.dumps(shape.keywords))):
            self.relaxed += [(*shape.path, key) for key in shape.keywords if key != "type"]
            schema = compiled(json.dumps({"type": shape.keywords["type"]}))
        assert schema
        return self._json(schema, shape.path)

    def _json(self, schema: Schema, path: Path = ()) -> str:
        """Guards do not run on arguments, so what they would enforce is relaxed."""
        for guarded in schema._guarded:
            self.relaxed.append((*path, *steps_of(guarded.removeprefix(WRAPPED))))
        return self._rules.any_of([schema._rule])

    def _quoted_string(self, shape: Shape) -> str:
        rules, syntax = self._rules, self._syntax
        if syntax.notation == "fenced":
            return f"{rules.literal(syntax.fence)} {self._raw_string(shape, syntax.fence)}"
        if shape.keywords == {"type": "string"}:
            return rules.any_of(map(rules.terminal, _PYTHON_STRINGS if syntax.notation == "python" else [_JSON_STRING]))
        spellings = [self._json_leaf(shape)]
        if syntax.notation == "python":
            text, left_out = string_terminal(shape.keywords)
            spellings += [] if left_out else [rules.terminal(rf""" "'" (({text}) & /[^'\\]*/) "'" """)]
        return rules.any_of(spellings)

    def _bare_strings(self, shapes: list[Shape]) -> str:
        rules, end = self._rules, self._syntax.string_end
        listed, others = _split_listed(shapes, ("string",))
        ways = [self._raw_string(shape, end) for shape in others]
        lead, rest = rules.split(end)
        if listed:
            values = " | ".join(quoted(value) or '""' for value in listed)
            ways.append(f"{rules.terminal(f'({values}) {quoted(lead)}')} {rest}")
        return rules.any_of(ways)

    def _raw_string(self, shape: Shape, end: str) -> str:
        """Text without escapes, and `end`. The parser stops at the first `end`, so the text must hold none."""
        rules = self._rules
        low, high = self._bounds(shape, "minLength", "maxLength")
        matched, left_out = string_terminal({k: v for k, v in shape.keywords.items() if not k.endswith("Length")})
        if matched and max(low, high or 0) > _INTERSECTED_LENGTH:
            left_out, low, high = [*left_out, "maxLength" if high else "minLength"], 0, None
        self.relaxed += [(*shape.path, key) for key in left_out]
        sized = f"/(?s:.{{{low},{'' if high is None else high}}})/"
        text = f"({matched}) & {sized}" if matched and (low or high is not None) else matched or sized
        body, unpadded = f"({text}) {quoted(end)}", quoted(end.lstrip("\n"))
        clean = f"& ~({ANY} {unpadded} {ANY})" if matched or low else ""  # or else the lazy lexeme ends it there
        ways = [f"{rules.terminal(f'(({text}) {quoted(lead)}) {clean}')} {rest}" for lead, rest in rules.splits(end)]
        if matched:
            return rules.any_of([*ways, rules.terminal(f"({body}) & ~({ANY} {unpadded} /(?s:.+)/)")])
        # Models write an empty string between padding as a single newline.
        early = f"& ~(/(?s:.{{0,{low - 1 + end.startswith(chr(10))}}})/ {unpadded} {ANY})" if low else f"| {unpadded}"
        return rules.any_of([*ways, rules.lazy(rules.terminal(f"({body}) {early}"))])

    def _container(self, shape: Shape) -> str:
        # Containers of anything are all alike, which ends the recursion through "any value".
        key = (shape.kind, shape.path if len(shape.keywords) > 1 else None)
        if key not in self._containers:
            name = self._containers[key] = self._rules.new_name()
            self._rules.define(
                name, [self._array(shape) if shape.kind == "array" else self._object(shape, self._nested())]
            )
        return self._containers[key]

    def _array(self, shape: Shape) -> str:
        item = self._value(shape.keywords.get("items", True), (*shape.path, "items"))
        low, high = self._bounds(shape, "minItems", "maxItems")
        if low and not item:
            self.relaxed.append((*shape.path, "minItems"))
        if not item or high == 0:
            return '"[" "]"'
        more = f"({self._comma} {item}){{{max(low - 1, 0)},{'' if high is None else high - 1}}}"
        items = f"{self._indent} {item} {'' if high == 1 else more} {self._indent}"
        return f'"[" ({items}){"" if low else "?"} "]"'

    def _bounds(self, shape: Shape, least: str, most: str) -> tuple[int, int | None]:
        low, high = self._count(shape, least) or 0, self._count(shape, most)
        if high is None or low <= high:
            return low, high
        self.relaxed.append((*shape.path, least))
        return 0, high

    def _count(self, shape: Shape, keyword: str) -> int | None:
        count = shape.keywords.get(keyword)
        if count is None or (type(count) is int and 0 <= count < 1 << 20):
            return count
        self.relaxed.append((*shape.path, keyword))
        return None

    def _nested(self) -> _Form:
        def entry(node: Any, path: Path) -> tuple[str, str] | None:
            value = self._value(node, path)
            start = f"{quoted(self._syntax.colon)} {value}"
            return (f"{start} {self._comma}", f'{start} {self._indent} "}}"') if value else None

        json_key = f'/"{_JSON_CHARACTER}*"/'
        any_keys = {"json": json_key, "python": rf"({json_key} | /'[^'\\]*'/)", "fenced": _BARE_KEY}
        return _Form(f'"{{" {self._indent}', '"{" "}"', self._key, any_keys[self._syntax.notation], entry)

    def _object(self, shape: Shape, form: _Form) -> str:
        """Keys that are declared, in any order, each once. Others only if the schema asks for them or declares none."""
        keywords, path = shape.keywords, shape.path
        properties, required = keywords.get("properties", {}), keywords.get("required", [])
        if not (
            isinstance(properties, Mapping) and isinstance(required, list) and all(type(k) is str for k in required)
        ):
            self.relaxed.append(path)
            properties, required, keywords = {}, [], {}
        others, others_path = keywords.get("additionalProperties", True), (*path, "additionalProperties")
        entries: dict[str, tuple[str, str]] = {}
        for name in dict.fromkeys([*required, *properties]):
            node = (properties[name], (*path, "properties", name)) if name in properties else (others, others_path)
            if entry := form.entry(*node):
                entries[name] = (f"{form.key(name)} {entry[0]}", f"{form.key(name)} {entry[1]}")
            elif name in required:
                self.relaxed.append((*path, "required"))
        free = None
        if ("additionalProperties" in keywords or "properties" not in keywords) and (
            entry := form.entry(others, others_path)
        ):
            declared = " | ".join(map(form.key, dict.fromkeys([*required, *properties])))
            key = self._rules.terminal(f"{form.any_key} & ~({declared})" if declared else form.any_key)
            free = (f"{key} {entry[0]}", f"{key} {entry[1]}")
        needed = sum(name in required for name in entries)
        members = _in_any_order if len(entries) <= MAX_UNORDERED else _in_order
        filled = (
            [f"{form.opener} {members(self._rules, list(entries.values()), needed, free)}"] if entries or free else []
        )
        return self._rules.any_of(filled if needed else [*filled, form.empty])


def _split_listed(shapes: list[Shape], kinds: tuple[str, ...]) -> tuple[list[Any], list[Shape]]:
    """The single values of these kinds, and all other shapes."""
    listed = [shape.kind in kinds and "const" in shape.keywords for shape in shapes]
    values = [shape.keywords["const"] for shape in compress(shapes, listed)]
    return values, [shape for shape, is_listed in zip(shapes, listed, strict=True) if not is_listed]


def _in_any_order(rules: Rules, entries: list[tuple[str, str]], needed: int, free: tuple[str, str] | None) -> str:
    """The first `needed` entries are required. Each has a bit, which is set once it has been written."""
    name, count = rules.new_name(), len(entries)
    complete = f"is_ones([0:{needed}])" if needed else "true"
    alternatives = [f"{free[0]} {name}::_", f"{free[1]} %if {complete}"] if free else []
    for bit, (more, last) in enumerate(entries):
        another = "true" if free else f"bit_count_lt([0:{count}], {count - 1})"
        completes = f"bit_count_ge([0:{needed}], {needed - 1})" if bit < needed else complete
        alternatives.append(f"{more} {name}::set_bit({bit}) %if and(bit_clear({bit}), {another})")
        alternatives.append(f"{last} %if and(bit_clear({bit}), {completes})")
    rules.define(f"{name}::_", alternatives)
    return f"{name}::0x0"


def _in_order(rules: Rules, entries: list[tuple[str, str]], needed: int, free: tuple[str, str] | None) -> str:
    rest = rules.any_of([f"({free[0]})* {free[1]}"]) if free else None
    for index, (more, last) in reversed(list(enumerate(entries))):
        going_on = [f"{more} {rest}", *([rest] if index >= needed else [])] if rest else []
        rest = rules.any_of([*going_on, *([last] if index >= needed - 1 else [])])
    assert rest
    return rest
