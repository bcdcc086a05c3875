"""The rules of a grammar in the making, one for each set of terms that a value must fit."""

import json
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from rabbet._constraints.matcher import BYTES
from rabbet._errors import SchemaError
from rabbet._schemas.compiler.cases import Case, Terms
from rabbet._schemas.compiler.expansion import Expander, whole_term
from rabbet._schemas.compiler.values import Judge
from rabbet._schemas.node import Site

Json = dict[str, Any]

# With only one way to spell the punctuation, the grammar dictates it, and whitespace cannot run away.
_SPELLING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(eq=False)
class Rule:
    terms: Terms
    options: list[Json] = field(default_factory=list)  # schemas for llguidance, with a `Rule` for each subschema
    uses: int = 0

    @property
    def path(self) -> str:
        return self.terms[0][0].path if self.terms else ""


class Lowering:
    """What the passes from cases to rules share. Only a `wary` one asks llguidance about each doubtful part."""

    def __init__(self, *, wary: bool) -> None:
        self.judge = Judge()
        self.rules: list[Rule] = []
        self.loose: set[Site] = set()
        self.wary = wary
        self._expander = Expander(self.judge)
        self._by_terms: dict[Terms, Rule] = {}
        self._cases: dict[Terms, list[Case]] = {}

    def rule(self, terms: Terms) -> Rule:
        """Its options are filled in later, so that it can refer to itself."""
        rule = self._by_terms.get(terms)
        if rule is None:
            rule = self._by_terms[terms] = Rule(terms)
            self.rules.append(rule)
        rule.uses += 1
        return rule

    def cases(self, terms: Terms) -> list[Case]:
        if terms not in self._cases:
            self._cases[terms] = self._expander.cases(terms)
        return self._cases[terms]

    def values(self, terms: Terms) -> list[Any] | None:
        """Every value that fits, if the schema lists them."""
        cases = self.cases(terms)
        if any(case.values is None for case in cases):
            return None
        return [value for case in cases for value in case.values or () if self.judge.fits(value, terms)]

    def loosen(self, case: Case, *keywords: str) -> None:
        self.loose.update(case.sites(*keywords))

    def loosen_all(self, terms: Terms) -> None:
        self.loose.update(site for term in terms for site in whole_term(term))

    def refusal(self, schema: Json) -> str:
        return _refusal(as_rule(schema)) if self.wary else ""


def as_rule(schema: Json) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _SPELLING})}"


@lru_cache(maxsize=1024)
def _refusal(rule: str) -> str:
    try:
        BYTES.start(f"start: {rule}")
    except SchemaError as error:
        return str(error)
    return ""
