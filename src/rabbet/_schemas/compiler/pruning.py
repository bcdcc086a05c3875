"""Drops the options that no finite value fits."""

from collections.abc import Iterator

from rabbet._core.errors import SchemaError
from rabbet._schemas.compiler.rules import Array, Object, Option, Rule

MAX_NESTING = 500  # llguidance recurses along rules, and overflows the stack on a long chain of them


def prune(rules: list[Rule], possible: set[Rule]) -> None:
    """The first rule is the root."""
    for rule in rules:
        rule.options = [option for option in rule.options if possible.issuperset(needs_of(option))]
    if len(rules) > MAX_NESTING:
        _check_nesting(rules[0])


def needs_of(option: Option) -> list[Rule]:
    """The rules that every value of the option has a part for."""
    return option.needs() if isinstance(option, Array | Object) else []


def satisfiable(rules: list[Rule]) -> set[Rule]:
    waiting: dict[Rule, list[tuple[Rule, set[Rule]]]] = {}
    ready: list[Rule] = []
    for rule in rules:
        for option in rule.options:
            needs = set(needs_of(option))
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


def _parts(rule: Rule) -> Iterator[Rule]:
    return (part for option in rule.options if isinstance(option, Array | Object) for part in option.parts())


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
