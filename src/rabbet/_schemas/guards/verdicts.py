"""Judges a rule on what is known of one value so far: it holds, it is broken, or it is too soon to say."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from rabbet._schemas.guards.log import Log
from rabbet._schemas.guards.rules import ABOUT, UNEVALUATED, Rule
from rabbet._schemas.guards.values import SCALAR_TESTS


@dataclass(frozen=True, slots=True)
class Fault:
    rule: Rule
    keyword: str
    cut_short: int | None = None  # the offset of a closing bracket, if going on instead could have mended this


Verdict = Literal[True] | Fault | None


@dataclass(slots=True)
class Facts:
    """What is known of a value. Its containers are replaced, never changed, so that a shallow copy is enough."""

    kind: str | None  # None before its first byte
    verdicts: dict[Rule, Verdict]  # those that are in, which are final
    keys: Log
    contained: dict[Rule, int]  # how many items fit each rule's `contains`
    # For each member that does not fit a rule's `unevaluated*`: the rules that could excuse it by evaluating it.
    strays: frozenset[tuple[Rule, frozenset[Rule]]] = frozenset()
    member_cut_short: int | None = None  # the latest `cut_short` among its members' faults
    count: int = 0  # of members, with one that a comma has promised
    complete: bool = False
    end: int = 0  # the offset of its last byte, once complete
    value: Hashable = None  # once complete, and only if some rule needs it
    annotated: bool = False  # whether `unevaluatedItems` needs to know of every item that fits `contains`


def judge(rule: Rule, facts: Facts) -> Verdict:
    """The verdict of a rule's own keywords. What it asks of members is heard from their evaluations."""
    verdict: Verdict = True
    for word, argument in rule.keywords.items():
        if facts.kind and ABOUT.get(word, facts.kind) != facts.kind:
            continue
        if word in _COMBINATORS:
            found = _COMBINATORS[word](rule, argument, facts)
        elif facts.kind is None:
            found = Fault(rule, word) if word == "enum" and not argument else None
        else:
            found = _assert(rule, word, argument, facts)
        if isinstance(found, Fault):
            if found.cut_short is None:
                return found
            verdict = found
        elif found is None and verdict is True:
            verdict = None
    return verdict


def _assert(rule: Rule, word: str, argument: Any, facts: Facts) -> Verdict:
    so_far: Verdict = True if facts.complete else None
    match word:
        case "type":
            if facts.kind == "number" and "number" not in argument and "integer" in argument:
                number: Any = facts.value
                return so_far and (number % 1 == 0 or Fault(rule, word))
            return facts.kind in argument or Fault(rule, word)
        case "enum":
            kinds, values = rule.choices
            return so_far and (facts.value in values or Fault(rule, word)) if facts.kind in kinds else Fault(rule, word)
        case "required":
            met = facts.keys.size >= len(set(argument)) and all(name in facts.keys for name in argument)
            return _enough(met, rule, word, facts)
        case "dependentRequired":
            met = all(name in facts.keys for key, names in argument.items() if key in facts.keys for name in names)
            return so_far and _enough(met, rule, word, facts)
        case "minProperties" | "minItems":
            return _enough(facts.count >= argument, rule, word, facts)
        case "maxProperties" | "maxItems":
            return so_far if facts.count <= argument else Fault(rule, word)
        case "properties":
            return so_far or (facts.keys.size >= len(argument) and all(name in facts.keys for name in argument)) or None
        case "prefixItems":
            return so_far or facts.count >= len(argument) or None
        case "contains":
            return _contains(rule, facts)
        case "minContains" | "maxContains":
            return True
        case "uniqueItems":
            return so_far if argument else True
        case "unevaluatedProperties" | "unevaluatedItems":
            # At the end, it is for want of some member that the branch which would excuse a stray has failed.
            cut_short = facts.end if facts.complete else facts.member_cut_short
            return Fault(rule, word, cut_short) if _has_stray(rule, facts) else so_far
        case _ if word in SCALAR_TESTS:
            return so_far and (SCALAR_TESTS[word][1](facts.value, argument) or Fault(rule, word))
    return so_far


def _enough(met: bool, rule: Rule, word: str, facts: Facts) -> Verdict:
    return met or (Fault(rule, word, facts.end) if facts.complete else None)


def _contains(rule: Rule, facts: Facts) -> Verdict:
    count, most = facts.contained.get(rule, 0), rule.keywords.get("maxContains")
    if most is not None and count > most:
        return Fault(rule, "maxContains")
    if not facts.complete and (most is not None or facts.annotated):
        return None
    return _enough(count >= rule.keywords.get("minContains", 1), rule, "contains", facts)


def _has_stray(rule: Rule, facts: Facts) -> bool:
    excuses = [excuse for owner, excuse in facts.strays if owner is rule]
    standing, waiting = {rule}, [rule] if excuses else []
    while waiting:
        fresh = {
            branch
            for branch in _annotating(waiting.pop(), facts)
            if branch not in standing and not isinstance(facts.verdicts.get(branch), Fault)
        }
        standing |= fresh
        waiting += fresh
    return any(standing.isdisjoint(excuse) for excuse in excuses)


def _annotating(rule: Rule, facts: Facts) -> list[Rule]:
    """The branches whose members count as evaluated if the branch holds."""
    words = rule.keywords
    branches = [branch for word in ("allOf", "anyOf", "oneOf") for branch in words.get(word, ())]
    if "if" in words:
        condition = facts.verdicts.get(words["if"])
        possible = ("if", "then", "else") if condition is None else ("if", "then") if condition is True else ("else",)
        branches += [words[word] for word in possible if word in words]
    if facts.kind == "object":
        dependents = words.get("dependentSchemas", {}).items()
        branches += [branch for key, branch in dependents if key in facts.keys or not facts.complete]
    return branches


def evaluates(rule: Rule, step: str | int, answers: dict[Rule, Verdict]) -> bool:
    """Whether a rule that holds has evaluated a member, given that member's verdicts."""
    if rule.for_member(step) or UNEVALUATED["array" if isinstance(step, int) else "object"] in rule.keywords:
        return True
    return isinstance(step, int) and "contains" in rule.keywords and answers.get(rule.keywords["contains"]) is True


def _all(verdicts: Iterable[Verdict]) -> Verdict:
    found = list(verdicts)
    if faults := [verdict for verdict in found if isinstance(verdict, Fault)]:
        return min(faults, key=lambda fault: fault.cut_short is not None)
    return None if None in found else True


def _none_left(rule: Rule, word: str, faults: list[Any]) -> Fault:
    latest = max((fault.cut_short for fault in faults if fault.cut_short is not None), default=None)
    return Fault(rule, word, latest)


def _all_of(rule: Rule, branches: list[Rule], facts: Facts) -> Verdict:
    return _all(map(facts.verdicts.get, branches))


def _any_of(rule: Rule, branches: list[Rule], facts: Facts) -> Verdict:
    found = list(map(facts.verdicts.get, branches))
    return True in found or (None if None in found else _none_left(rule, "anyOf", found))


def _one_of(rule: Rule, branches: list[Rule], facts: Facts) -> Verdict:
    found = list(map(facts.verdicts.get, branches))
    if found.count(True) > 1:
        return Fault(rule, "oneOf")
    return None if None in found else True in found or _none_left(rule, "oneOf", found)


def _not(rule: Rule, branch: Rule, facts: Facts) -> Verdict:
    found = facts.verdicts.get(branch)
    return Fault(rule, "not") if found is True else found and True


def _if(rule: Rule, condition: Rule, facts: Facts) -> Verdict:
    then, otherwise = (facts.verdicts.get(rule.keywords[w]) if w in rule.keywords else True for w in ("then", "else"))
    if (found := facts.verdicts.get(condition)) is not None:
        return then if found is True else otherwise
    if isinstance(then, Fault) and isinstance(otherwise, Fault):
        return _none_left(rule, "if", [then, otherwise])
    return (then is True and otherwise is True) or None


def _dependent(rule: Rule, branches: dict[str, Rule], facts: Facts) -> Verdict:
    return _all(
        facts.verdicts.get(branch) if key in facts.keys else facts.complete or None for key, branch in branches.items()
    )


def _with_if(rule: Rule, branch: Rule, facts: Facts) -> Verdict:
    return True


_COMBINATORS: dict[str, Any] = {
    "allOf": _all_of,
    "anyOf": _any_of,
    "oneOf": _one_of,
    "not": _not,
    "if": _if,
    "then": _with_if,
    "else": _with_if,
    "dependentSchemas": _dependent,
}
