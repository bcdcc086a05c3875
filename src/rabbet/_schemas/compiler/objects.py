"""A case's objects, in keywords that llguidance enforces exactly."""

from typing import NamedTuple

from rabbet._schemas.compiler.cases import NEVER, Case, Terms, conjoin
from rabbet._schemas.compiler.rules import Json, Lowering
from rabbet._schemas.compiler.scalars import counts
from rabbet._schemas.formats import matches
from rabbet._schemas.patterns import escape, with_ecma_classes

MAX_COUNTED = 16  # choices of optional keys that are listed to meet a count
_ABOUT_OTHER_KEYS = ("patternProperties", "additionalProperties", "unevaluatedProperties")
_NOTHING: Terms = (NEVER,)


class _Layout(NamedTuple):
    named: dict[str, Terms]  # in order; the rest follow in any order
    required: frozenset[str]
    patterned: dict[str, Terms]
    others: Terms

    @property
    def closed(self) -> bool:
        return self.others == _NOTHING and all(terms == _NOTHING for terms in self.patterned.values())


def lower_object(case: Case, lowering: Lowering) -> list[Json]:
    if any(isinstance(value, dict) for value in case.excluded):
        lowering.loosen(case, "enum")
    layout = _layout(case, lowering)
    limits = counts(case, "Properties", lowering)
    counted = _counted(layout, limits) if limits else [(layout, {})]
    if counted is None or any(lowering.refusal(_outline(each) | extra) for each, extra in counted if extra):
        lowering.loosen(case, "minProperties", "maxProperties")
        counted = [(layout, {})]
    return [_schema(_unordered(each, case) if not extra else each, lowering) | extra for each, extra in counted]


def _layout(case: Case, lowering: Lowering) -> _Layout:
    keys = [*case.order, *(key for part in case.members for key in part.named), *case.required]
    named = {key: case.member(key) for key in dict.fromkeys(keys)}
    patterned = {
        pattern: conjoin([part.patterned.get(pattern, part.others) for part in case.members])
        for each in case.members
        for pattern in each.patterned
    }
    layout = _Layout(named, frozenset(case.required), patterned, conjoin([part.others for part in case.members]))
    if len(patterned) == 1 and _matches_all(*patterned):
        [others] = patterned.values()
        layout = layout._replace(patterned={}, others=others)
    elif patterned and lowering.wary and (lowering.refusal(_outline(layout)) or _is_tangled(layout, lowering)):
        lowering.loosen(case, *_ABOUT_OTHER_KEYS)
        union = "|".join(f"(?:{pattern})" for pattern in patterned)
        layout = layout._replace(patterned={union: ()})
        if lowering.refusal(_outline(layout)):
            layout = layout._replace(patterned={}, others=())
    return _with_names(layout, case, lowering) if conjoin(list(case.names)) else layout


def _matches_all(pattern: str) -> bool:
    """It is found at the start of the empty string, and does not look at what follows."""
    return matches(pattern, "") and not any(part in pattern for part in ("$", "(?", "\\"))


def _is_tangled(layout: _Layout, lowering: Lowering) -> bool:
    """llguidance merges a named key's subschema with a pattern's, and gives up where those are deep or recursive."""
    return any(
        any(matches(pattern, key) for key in layout.named)
        and any(case.members or case.items for case in lowering.cases(terms))
        for pattern, terms in layout.patterned.items()
    )


def _with_names(layout: _Layout, case: Case, lowering: Lowering) -> _Layout:
    names = conjoin(list(case.names))
    named = {key: terms if lowering.judge.fits(key, names) else _NOTHING for key, terms in layout.named.items()}
    layout = layout._replace(named=named)
    if layout.closed:
        return layout
    if (values := lowering.values(names)) is not None:
        listed = {key: case.member(key) for key in values if isinstance(key, str) and key not in named}
        return _Layout(named | listed, layout.required, {}, _NOTHING)
    if not layout.patterned and (pattern := _name_pattern(lowering.cases(names))):
        narrowed = layout._replace(patterned={pattern: layout.others}, others=_NOTHING)
        # llguidance would hold named keys to the pattern's subschema, and to nothing else if they do not match.
        if (not named or not layout.others) and not lowering.refusal(_outline(narrowed)):
            return narrowed
    lowering.loosen(case, "propertyNames")
    return layout


def _name_pattern(cases: list[Case]) -> str | None:
    """The one regex that says all that the cases say about a string, if there is one."""
    if len(cases) != 1 or "string" not in cases[0].kinds:
        return None
    [case] = cases
    regexes = list(case.patterns)
    if "minLength" in case.limits or "maxLength" in case.limits or not regexes:
        regexes.append(rf"^(?s:.){{{case.limits.get('minLength', 0)},{case.limits.get('maxLength', '')}}}$")
    return regexes[0] if len(regexes) == 1 and not (case.formats or case.excluded or case.loose) else None


def _counted(layout: _Layout, limits: Json) -> list[tuple[_Layout, Json]] | None:
    """llguidance counts only keys that have no name, so each optional key is decided until the count is certain."""
    fewest, most = limits.get("minProperties", 0), limits.get("maxProperties")
    decided: list[tuple[_Layout, Json]] = []
    pending = [layout]
    while pending:
        each = pending.pop()
        optional = [key for key, terms in each.named.items() if key not in each.required and terms != _NOTHING]
        low = len(each.required)
        high = low + len(optional) if each.closed else None
        if (most is not None and low > most) or (high is not None and high < fewest):
            continue
        if low >= fewest and (most is None or (high is not None and high <= most)):
            decided.append((each, {}))
        elif low == most:
            named = {key: terms for key, terms in each.named.items() if key in each.required}
            decided.append((_Layout(named, each.required, {}, _NOTHING), {}))
        elif not optional and len(each.named) == low:
            decided.append((each, limits))
        elif not optional or len(optional) > MAX_COUNTED:
            return None
        else:
            pending.append(each._replace(named=each.named | {optional[0]: _NOTHING}))
            pending.append(each._replace(required=each.required | {optional[0]}))
        if len(decided) > MAX_COUNTED:
            return None
    return decided


def _unordered(layout: _Layout, case: Case) -> _Layout:
    """Optional keys that only a condition mentions have no place in the order, so they may come in any."""
    placed = set(case.order)
    free = {key: terms for key, terms in layout.named.items() if key not in placed and terms != _NOTHING}
    if not free or layout.patterned or not layout.required.isdisjoint(free):
        return layout
    named = {key: terms for key, terms in layout.named.items() if key not in free}
    groups: dict[Terms, list[str]] = {}
    for key, terms in free.items():
        groups.setdefault(terms, []).append(escape(key))
    return layout._replace(named=named, patterned={f"^(?:{'|'.join(keys)})$": terms for terms, keys in groups.items()})


def _outline(layout: _Layout) -> Json:
    """Enough of the object for llguidance to say whether it takes its patterns and counts."""
    required = sorted(layout.required)
    patterned = dict.fromkeys(layout.patterned, True)
    return {
        "type": "object",
        "properties": dict.fromkeys(required, True),
        "required": required,
        "patternProperties": {with_ecma_classes(pattern, exact=True): rule for pattern, rule in patterned.items()},
    }


def _schema(layout: _Layout, lowering: Lowering) -> Json:
    schema: Json = {"type": "object"}
    if layout.named:
        schema["properties"] = {key: lowering.rule(terms) for key, terms in layout.named.items()}
    if layout.required:
        schema["required"] = [key for key in layout.named if key in layout.required]
    if layout.patterned:
        schema["patternProperties"] = {
            with_ecma_classes(pattern, exact=True): lowering.rule(terms) for pattern, terms in layout.patterned.items()
        }
    if layout.others:
        schema["additionalProperties"] = lowering.rule(layout.others)
    return schema
