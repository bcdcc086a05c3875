"""The metrics of runs, and their statistics. The fields of these classes are the keys that `--json` prints."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from rabbet._batch.fields import Field, Shape, name_of, scope_of
from rabbet._batch.source import Id
from rabbet._eval.dataset import Dataset
from rabbet._eval.run import Result, Run
from rabbet._schemas.digits import dumps

_THRESHOLDS = (0.0, 0.2, 0.5, 0.8, 0.9, 0.95, 0.99)
_MISTAKES, _EXAMPLES = 10, 3
_Z = 1.959964  # for 95%


@dataclass(frozen=True)
class FieldMetrics:
    total: int
    right: int
    wrong: int
    missing: int
    invented: int
    failed: int
    auroc: float | None


@dataclass(frozen=True)
class Mistake:
    count: int
    kind: str
    field: str | None  # None where rows failed, and `got` is then the error
    expected: Any  # both are those of the first row
    got: Any
    ids: list[Id]  # the first few


@dataclass(frozen=True)
class Threshold:
    at_least: float
    kept: int
    right: int


@dataclass(frozen=True)
class ConfidenceMetrics:
    total: int
    auroc: float | None
    thresholds: list[Threshold]


@dataclass(frozen=True)
class SignTest:
    better: int
    worse: int
    p: float


@dataclass(frozen=True, kw_only=True)
class Paired:
    """Against the first run, on the rows that both answered."""

    rows: int
    records: SignTest  # rows that only one of them has right
    mistakes: SignTest  # rows where one of them makes fewer


@dataclass(frozen=True, kw_only=True)
class RunMetrics:
    name: str
    model: str
    schema: str
    system: str | None
    prompt: str | None
    answered: int
    right: int
    failed: int
    interval: tuple[float, float]
    fields: dict[str, FieldMetrics]
    mistakes: list[Mistake]
    confidence: dict[str, ConfidenceMetrics] | None  # of "records" and of "values"
    overruled: dict[str, int]
    paired: Paired | None


@dataclass(frozen=True)
class Metrics:
    rows: int
    complete: bool
    unscored: list[str]
    runs: list[RunMetrics]


def compute_metrics(runs: Sequence[Run], dataset: Dataset) -> Metrics:
    """Of the runs that have begun."""
    shape = Shape.of(runs[0].schema)
    begun = [run for run in runs if run.results]
    seen = {check.field for run in begun for result in run.results.values() for check in result.comparison.checks}
    fields = sorted(seen, key=shape.order)
    return Metrics(
        rows=len(dataset.rows),
        complete=all(len(run.results) == len(dataset.rows) for run in runs),
        unscored=[name_of(field) for field in sorted(dataset.unscored, key=shape.order)],
        runs=[
            _run_metrics(run, fields, None if run is runs[0] else _paired(runs[0], run, len(runs) - 1)) for run in begun
        ],
    )


def as_json(metrics: Metrics, runs: Sequence[Run], *, with_rows: bool) -> str:
    """In ASCII, so that it holds nothing that a terminal would act on."""
    whole = asdict(metrics)
    for run_metrics, run in zip(whole["runs"], runs if with_rows else (), strict=False):
        run_metrics["results"] = [_row(result) for result in in_order(run)]
    return dumps(whole)


def in_order(run: Run) -> list[Result]:
    return [run.results[position] for position in sorted(run.results)]


def _row(result: Result) -> dict[str, Any]:
    if result.error is not None:
        return {"id": result.id, "right": False, "error": result.error, "text": result.text}
    mistakes = [
        {"field": name_of(c.field), "path": c.pointer, "kind": c.outcome, "expected": c.expected, "got": c.got}
        for c in result.mistakes
    ]
    row = {"id": result.id, "right": result.right, "value": result.value, "mistakes": mistakes}
    return row | {"confidence": result.confidence, "overruled": result.overruled}


def _run_metrics(run: Run, fields: list[Field], paired: Paired | None) -> RunMetrics:
    results = in_order(run)
    right = sum(result.right for result in results)
    values: defaultdict[Field, list[tuple[float, bool]]] = defaultdict(list)  # those that the model gave
    for result in results:
        for check in result.comparison.checks:
            if check.got is not None and check.pointer in result.confidence:
                values[check.field].append((result.confidence[check.pointer], check.outcome == "right"))
    records = [(result.lowest_confidence or 0.0, result.right) for result in results if result.error is None]
    confidence = {
        "records": _confidence_metrics(records),
        "values": _confidence_metrics([v for f in values.values() for v in f]),
    }
    return RunMetrics(
        name=run.name,
        model=run.model,
        schema=run.schema_name,
        system=run.system,
        prompt=run.prompt,
        answered=len(results),
        right=right,
        failed=len(results) - len(records),
        interval=wilson_interval(right, len(results)),
        fields=_by_field(results, fields, values),
        mistakes=_commonest(results),
        confidence=confidence if run.logprobs and any(result.confidence for result in results) else None,
        overruled=_overruled(results),
        paired=paired,
    )


def _by_field(
    results: list[Result], fields: list[Field], values: dict[Field, list[tuple[float, bool]]]
) -> dict[str, FieldMetrics]:
    """A field is right wherever it occurs with no mistake, also where it is rightly empty."""
    totals, failed = Counter[Field](), Counter[Field]()
    for result in results:
        for counts in (totals,) if result.error is None else (totals, failed):
            counts.update({(): 1, **result.comparison.items})
    mistakes = Counter((check.field, check.outcome) for result in results for check in result.mistakes)
    metrics = {}
    for field in fields:
        total, lost = totals[scope_of(field)], failed[scope_of(field)]
        wrong, missing, invented = mistakes[field, "wrong"], mistakes[field, "missing"], mistakes[field, "invented"]
        right = total - lost - wrong - missing - invented
        metrics[name_of(field)] = FieldMetrics(
            total, right, wrong, missing, invented, lost, auroc(values.get(field, []))
        )
    return metrics


def _commonest(results: list[Result]) -> list[Mistake]:
    """What is missing is one mistake, whatever its value was."""
    groups: defaultdict[object, list[Mistake]] = defaultdict(list)
    for result in results:
        if result.error is not None:
            groups[result.error].append(Mistake(1, "failed", None, None, result.error, [result.id]))
        for check in result.mistakes:
            values = "" if check.outcome == "missing" else dumps([check.expected, check.got])
            mistake = Mistake(1, check.outcome, name_of(check.field), check.expected, check.got, [result.id])
            groups[check.field, check.outcome, values].append(mistake)
    commonest = []
    for group in sorted(groups.values(), key=len, reverse=True)[:_MISTAKES]:
        ids = [*dict.fromkeys(each.ids[0] for each in group)]
        commonest.append(replace(group[0], count=len(group), ids=ids[:_EXAMPLES]))
    return commonest


def _confidence_metrics(scored: list[tuple[float, bool]]) -> ConfidenceMetrics:
    kept = {least: [right for score, right in scored if score >= least] for least in _THRESHOLDS}
    return ConfidenceMetrics(
        len(scored), auroc(scored), [Threshold(least, len(k), sum(k)) for least, k in kept.items()]
    )


def _overruled(results: list[Result]) -> dict[str, int]:
    wrong = [
        any(f"{check.pointer}/".startswith(f"{pointer}/") for check in result.mistakes)
        for result in results
        for pointer in result.overruled
    ]
    return {"values": len(wrong), "wrong": sum(wrong)}


def _paired(first: Run, run: Run, comparisons: int) -> Paired:
    """Among many runs one wins by chance, so each p is multiplied by their number (Bonferroni)."""

    def test(gains: list[float]) -> SignTest:
        better, worse = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
        return SignTest(better, worse, min(1.0, comparisons * sign_test(better, worse)))

    def cost(result: Result) -> float:
        return len(result.mistakes) if result.error is None else math.inf

    pairs = [(first.results[position], run.results[position]) for position in first.results.keys() & run.results]
    return Paired(
        rows=len(pairs),
        records=test([new.right - old.right for old, new in pairs]),
        mistakes=test([cost(old) - cost(new) for old, new in pairs if cost(old) != cost(new)]),
    )


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    spread = _Z * math.sqrt(right * (total - right) / total + _Z**2 / 4)
    centre, size = right + _Z**2 / 2, total + _Z**2
    return max(0.0, (centre - spread) / size), min(1.0, (centre + spread) / size)


def auroc(scored: Sequence[tuple[float, bool]]) -> float | None:
    """The chance that a right one scores above a wrong one, with a tie as half. It takes some of each."""
    rights = [score for score, right in scored if right]
    wrongs = sorted(score for score, right in scored if not right)
    if not rights or not wrongs:
        return None
    doubled = sum(bisect_left(wrongs, score) + bisect_right(wrongs, score) for score in rights)
    return doubled / (2 * len(rights) * len(wrongs))


def sign_test(better: int, worse: int) -> float:
    """The chance of a split this uneven, either way, between two that are equally good. It is McNemar's exact test."""
    total = better + worse
    base = math.lgamma(total + 1) - total * math.log(2)
    tail = (math.exp(base - math.lgamma(k + 1) - math.lgamma(total - k + 1)) for k in range(min(better, worse) + 1))
    return min(1.0, 2 * math.fsum(tail))
