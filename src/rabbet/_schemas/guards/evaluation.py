"""Follows the rules that apply to one value, as its members come and go."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from rabbet._schemas.guards.log import Log
from rabbet._schemas.guards.rules import UNEVALUATED, Rule
from rabbet._schemas.guards.verdicts import Facts, Fault, Verdict, evaluates, judge

# A rule made of these is seen to hold as soon as it does, so a closing bracket never reveals it.
_PROMPT = {"type", "required", "minProperties", "minItems", "contains", "minContains", "allOf", "anyOf"}
_NO_KEYS = Log()


class Demand(NamedTuple):
    """`owner` waits to hear whether the member being written fits `rule`."""

    owner: Rule
    role: str  # "member", "contains" or "unevaluated"
    rule: Rule


@dataclass(slots=True)
class Evaluation(Facts):
    """Every public method leaves this one as it is, and returns the next."""

    asked: tuple[Rule, ...] = ()
    undecided: tuple[Rule, ...] = ()  # each after those that it depends on
    demands: tuple[Demand, ...] = ()
    step: str | int = 0  # the key or index of the member being written

    @staticmethod
    def begin(asked: Iterable[Rule], kind: str | None) -> "Evaluation":
        asked = tuple(asked)
        rules = tuple(dict.fromkeys(member for rule in asked for member in rule.family))
        annotated = kind == "array" and any("unevaluatedItems" in rule.keywords for rule in rules)
        return Evaluation(kind, {}, _NO_KEYS, {}, annotated=annotated, asked=asked, undecided=rules)._judged()

    def promise(self) -> "Evaluation":
        """Another member is coming."""
        after = replace(self, count=self.count + 1)
        return after._enter(self.count) if self.kind == "array" else after._judged()

    def key(self, key: str, keys: Log) -> "Evaluation":
        after = replace(self, keys=keys, verdicts=self.verdicts.copy())
        for rule in self.undecided:
            if names := rule.keywords.get("propertyNames"):
                verdict = Evaluation.begin([names], "string").finish(key, 0).verdicts.get(names)
                if isinstance(verdict, Fault):
                    after.verdicts[rule] = Fault(rule, "propertyNames")
        return after._enter(key)

    def process_token(self, answers: dict[Rule, Verdict]) -> "Evaluation":
        """Takes in the verdicts on the member being written. Returns itself if they say nothing new."""
        if not any(demand.rule in answers for demand in self.demands):
            return self
        return replace(self)._heard(answers)

    def repeat(self) -> "Evaluation":
        """The item just written equals an earlier one."""
        broken = {rule: Fault(rule, "uniqueItems") for rule in self.undecided if rule.keywords.get("uniqueItems")}
        return replace(self, verdicts=self.verdicts | broken)._judged()

    def finish(self, value: Hashable, end: int) -> "Evaluation":
        return replace(self, complete=True, value=value, end=end)._judged() if self.undecided else self

    def uses(self, word: str) -> bool:
        return any(rule.keywords.get(word) for rule in self.undecided)

    def may_regret(self) -> bool:
        """Whether the closing bracket may show that the value as a whole has to be written again."""
        for rule in self.undecided:
            words = rule.keywords
            rivals = [branch for branch in words.get("oneOf", ()) if not isinstance(self.verdicts.get(branch), Fault)]
            feared = [*(rivals if len(rivals) > 1 else ()), *([words["not"]] if "not" in words else ())]
            if "enum" in words or ("if" in words and words["if"] not in self.verdicts):
                return True
            if any(r not in self.verdicts and not r.keywords.keys() <= _PROMPT for f in feared for r in f.family):
                return True
        return False

    # The methods below change the evaluation, so they are only called on a new copy.

    def _enter(self, step: str | int) -> "Evaluation":
        demands = []
        rest = UNEVALUATED[self.kind or ""]
        for owner in self.undecided:
            rules = owner.for_member(step)
            demands += [Demand(owner, "member", rule) for rule in rules if rule.keywords]
            if self.kind == "array" and "contains" in owner.keywords:
                demands.append(Demand(owner, "contains", owner.keywords["contains"]))
            if not rules and rest in owner.keywords:
                demands.append(Demand(owner, "unevaluated", owner.keywords[rest]))
        self.demands, self.step = tuple(demands), step
        # What no value can fit is the fault of its key, or of its comma.
        return self._heard(Evaluation.begin(self.wanted(), None).verdicts) if demands else self._judged()

    def wanted(self) -> list[Rule]:
        """The rules to evaluate on the member being written."""
        return [demand.rule for demand in self.demands]

    def _heard(self, answers: dict[Rule, Verdict]) -> "Evaluation":
        self.verdicts = self.verdicts.copy()
        # Whether an item is unevaluated depends on every `contains`, so those are heard together.
        linked = self.annotated and any(demand.role == "contains" for demand in self.demands)
        unsure = linked and any(d.role != "member" and d.rule not in answers for d in self.demands)
        waiting = []
        for demand in self.demands:
            owner, role, rule = demand
            answer = answers.get(rule)
            if isinstance(answer, Fault) and answer.cut_short is not None:
                self.member_cut_short = answer.cut_short
            if answer is None or (unsure and role != "member"):
                waiting.append(demand)
            elif role == "contains" and answer is True:
                self.contained = self.contained | {owner: self.contained.get(owner, 0) + 1}
            elif role == "member" and answer is not True:
                self.verdicts.setdefault(owner, answer)
            elif role == "unevaluated" and answer is not True:
                self.strays |= {(owner, self._excuses(owner, answers))}
        self.demands = tuple(waiting)
        return self._judged()

    def _excuses(self, owner: Rule, answers: dict[Rule, Verdict]) -> frozenset[Rule]:
        excuses = {rule for rule in owner.family[:-1] if evaluates(rule, self.step, answers)}
        if self.kind == "array" and "contains" in owner.keywords and answers.get(owner.keywords["contains"]) is True:
            excuses.add(owner)
        return frozenset(excuses)

    def _judged(self) -> "Evaluation":
        self.verdicts = verdicts = self.verdicts.copy()
        waiting = {demand.owner for demand in self.demands}
        for rule in self.undecided:
            if rule not in verdicts and (verdict := judge(rule, self)) and not (verdict is True and rule in waiting):
                verdicts[rule] = verdict
        done = all(rule in verdicts for rule in self.asked)
        self.undecided = () if done else tuple(rule for rule in self.undecided if rule not in verdicts)
        self.demands = () if done else tuple(demand for demand in self.demands if demand.owner not in verdicts)
        return self
