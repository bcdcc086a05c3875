"""Writes rules out as one schema for llguidance, without those that no value fits."""

from collections.abc import Iterator
from typing import Any

from rabbet._errors import SchemaError
from rabbet._schemas.compiler.rules import Json, Rule

MAX_NESTING = 500  # llguidance recurses along references, and overflows the stack on a long chain of them
_MAX_INLINE_DEPTH = 12  # its JSON parser has a limit too


def write(rules: list[Rule]) -> Json:
    """The first rule is the root. Raises SchemaError if no value fits it."""
    possible = _possible(rules)
    if rules[0] not in possible:
        path = _culprit(rules[0], possible).path
        raise SchemaError(f"the schema is unsatisfiable: no value fits at {path or '/'}", path)
    if len(rules) > MAX_NESTING:
        _check_nesting(rules[0])
    names: dict[Rule, str] = {}
    pending: list[Rule] = []

    def subschema(rule: Rule, depth: int) -> Any:
        if rule not in possible:
            return False
        if (rule.uses == 1 and depth < _MAX_INLINE_DEPTH) or _is_tiny(rule):
            return body(rule, depth + 1)
        if rule not in names:
            names[rule] = str(len(names))
            pending.append(rule)
        return {"$ref": f"#/$defs/{names[rule]}"}

    def option(schema: Json, depth: int) -> Json:
        if schema.get("type") not in ("object", "array"):
            return schema
        written = dict(schema)
        for keyword, value in schema.items():
            if isinstance(value, Rule):
                written[keyword] = subschema(value, depth)
            elif keyword == "prefixItems":
                written[keyword] = [subschema(rule, depth) for rule in value]
            elif isinstance(value, dict):
                written[keyword] = {name: subschema(rule, depth) for name, rule in value.items()}
        return written

    def body(rule: Rule, depth: int) -> Json:
        options = rule.options
        if len(options) == 1:
            return option(options[0], depth)
        return {"anyOf": [option(each, depth) for each in options if possible.issuperset(_needs(each))]}

    schema = subschema(rules[0], 0)
    definitions = {names[rule]: body(rule, 0) for rule in pending}
    return {**schema, "$defs": definitions} if definitions else dict(schema)


def _is_tiny(rule: Rule) -> bool:
    return len(rule.options) == 1 and rule.options[0].keys() <= {"type"}


def _needs(option: Json) -> list[Rule]:
    """The rules that every value of the option has a part for."""
    if "required" in option:
        return [option["properties"][key] for key in option["required"]]
    if fewest := option.get("minItems", 0):
        leading: list[Rule] = option.get("prefixItems", [])
        return leading[:fewest] + ([option["items"]] if fewest > len(leading) and "items" in option else [])
    return []


def _possible(rules: list[Rule]) -> set[Rule]:
    """The rules that a finite value fits."""
    waiting: dict[Rule, list[tuple[Rule, set[Rule]]]] = {}
    ready: list[Rule] = []
    for rule in rules:
        for option in rule.options:
            needs = set(_needs(option))
            for need in needs:
                waiting.setdefault(need, []).append((rule, needs))
            if not needs:
                ready.append(rule)
    for rule in ready:
        for user, needs in waiting.pop(rule, ()):
            needs.discard(rule)
            if not needs:
                ready.append(user)
    return set(ready)


def _culprit(rule: Rule, possible: set[Rule]) -> Rule:
    passed = {rule}
    while len(rule.options) == 1:
        below = next(need for need in _needs(rule.options[0]) if need not in possible)
        if below in passed or not below.path:
            break
        passed.add(rule := below)
    return rule


def _parts(rule: Rule) -> Iterator[Rule]:
    for option in rule.options:
        for value in option.values():
            values = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
            yield from (each for each in values if isinstance(each, Rule))


def _check_nesting(root: Rule) -> None:
    seen, stack = {root}, [_parts(root)]
    while stack:
        rule = next((part for part in stack[-1] if part not in seen), None)
        if rule is None:
            stack.pop()
            continue
        if len(stack) >= MAX_NESTING:
            raise SchemaError(f"references nest the schema deeper than {MAX_NESTING} values at {rule.path}", rule.path)
        seen.add(rule)
        stack.append(_parts(rule))
