"""Incremental validation of one value. From what is written so far, a rule holds, has failed, or is undecided."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from rabbet._json.scanner import PersistentList
from rabbet._json.values import comparable
from rabbet._schemas.guards.rules import APPLIES_TO, IN_PLACE, SCALAR_TESTS, UNEVALUATED, Rule, for_member

# A rule with only these keywords is known to hold as soon as it does, so its closing bracket reveals nothing.
_EARLY = {"type", "required", "minProperties", "minItems", "contains", "minContains", "allOf", "anyOf"}
_MINIMUMS = {"required", "dependentRequired", "minProperties", "minItems", "contains"}  # more members may meet them


@dataclass(frozen=True, slots=True)
class Failure:
    rule: Rule
    keyword: str
    cut_short: int | None = None  # the offset of a closing bracket, if more members could have prevented this


Result = Literal[True] | Failure | None
"""None while it is undecided."""


class _Dependency(NamedTuple):
    """The result of `owner` depends on whether the open member fits `rule`."""

    owner: Rule
    role: str  # "member", "contains" or "unevaluated"
    rule: Rule


@dataclass(slots=True)
class Evaluation:
    """The state of one value's validation. A public method returns the next state, and leaves this one as it is.

    Its collections are replaced and never changed, so that a shallow copy is enough.
    """

    kind: str | None  # None before the value's first byte
    results: dict[Rule, Result]  # of the decided rules, which are final
    keys: PersistentList
    contained: dict[Rule, int]  # how many items fit each rule's `contains`
    # For each member that does not fit a rule's `unevaluated*`: that rule, and those that would evaluate the member.
    unevaluated: frozenset[tuple[Rule, frozenset[Rule]]] = frozenset()
    member_cut_short: int | None = None  # the latest `cut_short` among its members' failures
    count: int = 0  # of members, including one whose comma is written
    complete: bool = False
    end: int = 0  # the offset of its last byte, once complete
    value: Any = None  # once complete, and only if some rule needs it
    annotated: bool = False  # whether `unevaluatedItems` needs to know of every item that fits `contains`
    roots: tuple[Rule, ...] = ()
    undecided: tuple[Rule, ...] = ()  # each after those that it depends on
    dependencies: tuple[_Dependency, ...] = ()
    step: str | int = 0  # the key or index of the open member

    @staticmethod
    def begin(roots: Iterable[Rule], kind: str | None) -> "Evaluation":
        roots = tuple(roots)
        rules = tuple(dict.fromkeys(member for rule in roots for member in rule.in_place))
        annotated = kind == "array" and any("unevaluatedItems" in rule.keywords for rule in rules)
        first = Evaluation(kind, {}, PersistentList(), {}, annotated=annotated, roots=roots, undecided=rules)
        return first._decide()

    def add_member(self) -> "Evaluation":
        after: Evaluation = replace(self, count=self.count + 1)
        return after._enter(self.count) if self.kind == "array" else after._decide()

    def add_key(self, key: str) -> "Evaluation":
        after: Evaluation = replace(self, keys=self.keys.plus(key), results=self.results.copy())
        for rule in self.undecided:
            if names := rule.keywords.get("propertyNames"):
                result = Evaluation.begin([names], "string").finish(key, 0).results.get(names)
                if isinstance(result, Failure):
                    after.results[rule] = Failure(rule, "propertyNames")
        return after._enter(key)

    def with_member_results(self, results: dict[Rule, Result]) -> "Evaluation":
        """Returns itself if the open member's results say nothing new."""
        if not any(dependency.rule in results for dependency in self.dependencies):
            return self
        after: Evaluation = replace(self)
        return after._apply(results)

    def with_repeated_item(self) -> "Evaluation":
        broken = {rule: Failure(rule, "uniqueItems") for rule in self.undecided if rule.keywords.get("uniqueItems")}
        after: Evaluation = replace(self, results=self.results | broken)
        return after._decide()

    def finish(self, value: Hashable, end: int) -> "Evaluation":
        after: Evaluation = replace(self, complete=True, value=value, end=end)
        return after._decide()

    def member_rules(self) -> list[Rule]:
        """The rules to evaluate on the open member."""
        return [dependency.rule for dependency in self.dependencies]

    def uses(self, word: str) -> bool:
        return any(rule.keywords.get(word) for rule in self.undecided)

    def viable(self, branches: Iterable[Rule]) -> list[Rule]:
        return [branch for branch in branches if not isinstance(self.results.get(branch), Failure)]

    def may_fail_at_end(self) -> bool:
        """Whether the closing bracket may show that the value as a whole has to be written again."""
        for rule in self.undecided:
            words = rule.keywords
            viable = self.viable(words.get("oneOf", ()))
            must_fail = [*(viable if len(viable) > 1 else ()), *([words["not"]] if "not" in words else ())]
            if "enum" in words or ("if" in words and words["if"] not in self.results):
                return True
            if any(r not in self.results and not r.keywords.keys() <= _EARLY for f in must_fail for r in f.in_place):
                return True
        return False

    # The methods below change the evaluation, so they are only called on a new copy.

    def _enter(self, step: str | int) -> "Evaluation":
        dependencies = []
        rest = UNEVALUATED[self.kind or ""]
        for owner in self.undecided:
            rules = for_member(owner.keywords, step)
            dependencies += [_Dependency(owner, "member", rule) for rule in rules if rule.keywords]
            if self.kind == "array" and "contains" in owner.keywords:
                dependencies.append(_Dependency(owner, "contains", owner.keywords["contains"]))
            if not rules and rest in owner.keywords:
                dependencies.append(_Dependency(owner, "unevaluated", owner.keywords[rest]))
        self.dependencies, self.step = tuple(dependencies), step
        # If no value can fit, the failure is reported at the key or the comma.
        return self._apply(Evaluation.begin(self.member_rules(), None).results) if dependencies else self._decide()

    def _apply(self, found: dict[Rule, Result]) -> "Evaluation":
        self.results = self.results.copy()
        # Whether an item is unevaluated depends on every `contains`, so those results are taken together.
        linked = self.annotated and any(dependency.role == "contains" for dependency in self.dependencies)
        unsure = linked and any(d.role != "member" and d.rule not in found for d in self.dependencies)
        waiting = []
        for dependency in self.dependencies:
            owner, role, rule = dependency
            result = found.get(rule)
            if isinstance(result, Failure) and result.cut_short is not None:
                self.member_cut_short = result.cut_short
            if result is None or (unsure and role != "member"):
                waiting.append(dependency)
            elif role == "contains" and result is True:
                self.contained = self.contained | {owner: self.contained.get(owner, 0) + 1}
            elif role == "member" and result is not True:
                self.results.setdefault(owner, result)
            elif role == "unevaluated" and result is not True:
                self.unevaluated |= {(owner, self._evaluators(owner, found))}
        self.dependencies = tuple(waiting)
        return self._decide()

    def _evaluators(self, owner: Rule, found: dict[Rule, Result]) -> frozenset[Rule]:
        """The rules that, if they hold, have evaluated the open member. `found` are that member's results."""
        return frozenset(
            rule
            for rule in owner.in_place
            if for_member(words := rule.keywords, self.step)
            or (rule is not owner and UNEVALUATED[self.kind or ""] in words)
            or (self.kind == "array" and "contains" in words and found.get(words["contains"]) is True)
        )

    def _decide(self) -> "Evaluation":
        self.results = results = self.results.copy()
        waiting = {dependency.owner for dependency in self.dependencies}
        for rule in self.undecided:
            if rule not in results and (result := _validate(rule, self)) and not (result is True and rule in waiting):
                results[rule] = result
        done = all(rule in results for rule in self.roots)
        self.undecided = () if done else tuple(rule for rule in self.undecided if rule not in results)
        self.dependencies = () if done else tuple(each for each in self.dependencies if each.owner not in results)
        return self


def _validate(rule: Rule, state: Evaluation) -> Result:
    """The result of a rule's own keywords. Those of its members come from their own evaluations."""
    result: Result = True
    for word, argument in rule.keywords.items():
        if state.kind and APPLIES_TO.get(word, state.kind) != state.kind:
            continue
        if word in IN_PLACE:
            found = _combine(rule, word, argument, state)
        elif state.kind is None:
            found = Failure(rule, word) if word == "enum" and not argument else None
        else:
            found = _assert(rule, word, argument, state)
        if isinstance(found, Failure):
            if found.cut_short is None:
                return found
            result = found
        elif found is None and result is True:
            result = None
    return result


def _combine(rule: Rule, word: str, argument: Any, state: Evaluation) -> Result:
    """The result of a keyword whose branches apply to the same value."""
    result_of = state.results.get
    match word:
        case "allOf":
            return _all(map(result_of, argument))
        case "dependentSchemas":
            return _all(result_of(argument[key]) if key in state.keys else state.complete or None for key in argument)
        case "not":
            return Failure(rule, word) if result_of(argument) is True else result_of(argument) and True
        case "anyOf" | "oneOf":
            found = list(map(result_of, argument))
            if word == "oneOf" and found.count(True) > 1:
                return Failure(rule, word)
            if None in found:
                return (word == "anyOf" and True in found) or None
            return True in found or _all_failed(rule, word, found)
        case "if":
            then, otherwise = (result_of(rule.keywords[w]) if w in rule.keywords else True for w in ("then", "else"))
            if condition := result_of(argument):
                return then if condition is True else otherwise
            if isinstance(then, Failure) and isinstance(otherwise, Failure):
                return _all_failed(rule, word, [then, otherwise])
            return (then is True and otherwise is True) or None
    return True  # `if` decides `then` and `else`


def _assert(rule: Rule, word: str, argument: Any, state: Evaluation) -> Result:
    if word in UNEVALUATED.values() and _has_unevaluated(rule, state):
        # At the end, the branch that would have evaluated the member has failed because another member is missing.
        return Failure(rule, word, state.end if state.complete else state.member_cut_short)
    if word == "contains" and state.contained.get(rule, 0) > rule.keywords.get("maxContains", math.inf):
        return Failure(rule, "maxContains")
    if (holds := _holds(rule, word, argument, state)) is not False:
        return holds
    if word in _MINIMUMS:
        return Failure(rule, word, state.end) if state.complete else None
    return Failure(rule, word)


def _holds(rule: Rule, word: str, argument: Any, state: Evaluation) -> bool | None:
    at_end, value, keys = state.complete or None, state.value, state.keys
    match word:
        case "type" if state.kind == "number" and "number" not in argument and "integer" in argument:
            return at_end and value % 1 == 0
        case "type":
            return state.kind in argument
        case "enum":
            kinds, values = rule.choices
            return state.kind in kinds and at_end and value in values
        case "required":
            return keys.size >= len(set(argument)) and all(name in keys for name in argument)
        case "dependentRequired":
            return at_end and all(name in keys for key, names in argument.items() if key in keys for name in names)
        case "minProperties" | "minItems":
            return bool(state.count >= argument)
        case "maxProperties" | "maxItems":
            return at_end if state.count <= argument else False
        case "properties":
            return at_end or (keys.size >= len(argument) and all(name in keys for name in argument)) or None
        case "prefixItems":
            return at_end or state.count >= len(argument) or None
        case "contains" if at_end or not ("maxContains" in rule.keywords or state.annotated):
            return bool(state.contained.get(rule, 0) >= rule.keywords.get("minContains", 1))
        case "minContains" | "maxContains":  # `contains` decides them
            return True
        case "uniqueItems":
            return at_end if argument else True
        case _ if word in SCALAR_TESTS:
            return at_end and SCALAR_TESTS[word][1](value, comparable(argument))
    return at_end


def _has_unevaluated(rule: Rule, state: Evaluation) -> bool:
    evaluators, viable = [rules for owner, rules in state.unevaluated if owner is rule], {rule}
    for outer in reversed(rule.in_place) if evaluators else ():
        if outer in viable:
            viable.update(state.viable(_annotating(outer, state)))
    return any(viable.isdisjoint(rules) for rules in evaluators)


def _annotating(rule: Rule, state: Evaluation) -> list[Rule]:
    """The branches whose members count as evaluated if the branch holds."""
    words = rule.keywords
    branches = [branch for word in ("allOf", "anyOf", "oneOf") for branch in words.get(word, ())]
    if "if" in words:
        condition = state.results.get(words["if"])
        possible = ("if", "then", "else") if condition is None else ("if", "then") if condition is True else ("else",)
        branches += [words[word] for word in possible if word in words]
    if state.kind == "object":
        dependents = words.get("dependentSchemas", {}).items()
        branches += [branch for key, branch in dependents if key in state.keys or not state.complete]
    return branches


def _all(results: Iterable[Result]) -> Result:
    found = list(results)
    if failures := [result for result in found if isinstance(result, Failure)]:
        return min(failures, key=lambda failure: failure.cut_short is not None)
    return None if None in found else True


def _all_failed(rule: Rule, word: str, failures: list[Any]) -> Failure:
    latest = max((failure.cut_short for failure in failures if failure.cut_short is not None), default=None)
    return Failure(rule, word, latest)
