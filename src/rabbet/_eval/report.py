"""The metrics as text, for a person."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.cells import cell_len

from rabbet._eval.metrics import ConfidenceMetrics, Metrics, Mistake, RunMetrics, SignTest, in_order
from rabbet._eval.run import Result, Run
from rabbet._eval.values import preview

_SIGNIFICANT = 0.05


def as_text(metrics: Metrics, runs: Sequence[Run], *, with_rows: bool) -> str:
    blocks: list[list[str]] = []
    for run, raw in zip(metrics.runs, runs, strict=False):
        blocks.append([_title(run, runs)])
        if with_rows:
            blocks.append([line for result in in_order(raw) for line in _row(result)])
        blocks += _accuracy(run, metrics.rows), _mistakes(run), _confidence(run), _overruled(run)
    if len(metrics.runs) > 1:
        blocks += [_title(each, runs) for each in metrics.runs], _side_by_side(metrics), [*_comparisons(metrics)]
    if metrics.unscored:
        blocks.append([f"Not scored, as they are ignored or the file lacks them: {', '.join(metrics.unscored)}"])
    if not metrics.complete:
        answered = sum(each.answered for each in metrics.runs)
        blocks.append([f"Unfinished: these are {answered:,} of {metrics.rows * len(runs):,} answers."])
    return "\n".join("".join(f"{_printable(line)}\n" for line in block) for block in blocks if block)


def _title(run: RunMetrics, runs: Sequence[Run]) -> str:
    """With what sets it apart from the others."""
    parts = [f"{run.name}: {run.model}" if len(runs) > 1 else run.model]
    if len({each.schema_name for each in runs}) > 1:
        parts.append(f"--schema {run.schema}")
    for flag in ("system", "prompt"):
        texts = list(dict.fromkeys(getattr(each, flag) for each in runs))
        if len(texts) > 1:
            parts.append(f"{flag} {texts.index(getattr(run, flag)) + 1} {preview(getattr(run, flag) or '')}")
    return ", ".join(parts)


def _row(result: Result) -> Iterator[str]:
    lowest = result.lowest_confidence
    status = f"failed: {result.error}" if result.error is not None else "right" if result.right else "wrong"
    yield f"{result.id!s:.80}: {status}" + ("" if lowest is None else f" (confidence {lowest:.2f})")
    for check in result.mistakes:
        yield f"  {check.pointer or '/'}: {_mistake(check.outcome, check.expected, check.got)}"


def _accuracy(run: RunMetrics, rows: int) -> list[str]:
    low, high = run.interval
    lines = [
        f"Whole records: {run.right:,} of {run.answered:,} right, {_share(run.right, run.answered)}"
        f" (95% interval: {low:.0%} to {high:.0%})"
    ]
    if run.failed:
        lines.append(f"Rows with no valid reply, which count as wrong in every field: {run.failed:,}")
    if run.answered < rows:
        lines.append(f"Rows that were not reached: {rows - run.answered:,}")
    table = [["Field", "Right", "", "Wrong", "Missing", "Invented", "Failed", "AUROC"]]
    for name, field in run.fields.items():
        counts = (f"{count:,}" for count in (field.wrong, field.missing, field.invented, field.failed))
        right = _share(field.right, field.total), f"{field.right:,}/{field.total:,}"
        table.append([name, *right, *counts, _auroc(field.auroc)])
    shown = [True] * 6 + [bool(run.failed), bool(run.confidence)]
    return [*lines, "", *_table([[cell for cell, kept in zip(row, shown, strict=True) if kept] for row in table])]


def _mistakes(run: RunMetrics) -> list[str]:
    def line(mistake: Mistake) -> str:
        ids = ", ".join(f"{each!s:.30}" for each in mistake.ids) + (", …" if mistake.count > len(mistake.ids) else "")
        if mistake.field is None:
            return f"failed: {mistake.got} ({ids})"
        text = "missing" if mistake.kind == "missing" else _mistake(mistake.kind, mistake.expected, mistake.got)
        return f"{mistake.field}: {text} ({ids})"

    lines = [f"{mistake.count:5,}  {line(mistake)}" for mistake in run.mistakes]
    return ["Commonest mistakes", *lines] if lines else []


def _mistake(kind: str, expected: Any, got: Any) -> str:
    if kind == "wrong":
        return f"{preview(got)} instead of {preview(expected)}"
    return f"{kind} {preview(expected if got is None else got)}"


def _confidence(run: RunMetrics) -> list[str]:
    if not run.confidence:
        cause = "no reply was valid" if run.failed == run.answered else "this model gave no logprobs"
        return [f"Confidence was not measured: {cause}."]
    records, values = run.confidence["records"], run.confidence["values"]
    table = [["Confidence", "Records kept", "Right", "Values kept", "Right"]]
    for record, value in zip(records.thresholds, values.thresholds, strict=True):
        kept = _share(record.kept, run.answered), _share(value.kept, values.total)
        least = f"{record.at_least} or more" if record.at_least else "any"
        table.append([least, kept[0], _share(record.right, record.kept), kept[1], _share(value.right, value.kept)])
    areas = f"AUROC: {_auroc_or_cause(records)} for records, {_auroc_or_cause(values)} for values"
    return [*_table(table), f"{areas} (0.5 is chance, 1 is perfect)"]


def _auroc_or_cause(confidence: ConfidenceMetrics) -> str:
    if confidence.auroc is not None:
        return _auroc(confidence.auroc)
    return f"undefined (none {'wrong' if confidence.thresholds[0].right else 'right'})"


def _overruled(run: RunMetrics) -> list[str]:
    values, wrong = run.overruled["values"], run.overruled["wrong"]
    return [f"Values where the schema overruled the model: {values:,}, of which {wrong:,} wrong"] if values else []


def _side_by_side(metrics: Metrics) -> list[str]:
    runs = metrics.runs
    table = [["", *(run.name for run in runs)], ["Whole records", *(_share(run.right, run.answered) for run in runs)]]
    table += ([name, *(_share(r.fields[name].right, r.fields[name].total) for r in runs)] for name in runs[0].fields)
    if any(run.failed for run in runs):
        table.append(["Failed rows", *(f"{run.failed:,}" for run in runs)])
    if any(run.confidence for run in runs):
        table.append(["AUROC, values", *(_auroc(r.confidence["values"].auroc if r.confidence else None) for r in runs)])
    return _table(table)


def _comparisons(metrics: Metrics) -> Iterator[str]:
    first = metrics.runs[0].name
    for run in metrics.runs:
        if paired := run.paired:
            records, mistakes = paired.records, paired.mistakes
            yield f"{run.name} against {first}, row by row ({paired.rows:,} in both)"
            yield f"  Whole records: {records.better:,} gained, {records.worse:,} lost: {_significance(records)}"
            yield f"  Mistakes: fewer in {mistakes.better:,}, more in {mistakes.worse:,}: {_significance(mistakes)}"


def _significance(test: SignTest) -> str:
    if not (test.better or test.worse):
        return "no difference"
    text = "could be chance" if test.p >= _SIGNIFICANT else "better" if test.better > test.worse else "worse"
    return f"{text} (p {'< 0.001' if test.p < 0.001 else f'= {test.p:.3f}'})"


def _share(part: int, whole: int) -> str:
    """Never 100% for nearly all, nor 0% for nearly none."""
    if not whole:
        return "-"
    return f"{min(max(part / whole, 0.001), 0.999) if 0 < part < whole else part / whole:.1%}"


def _auroc(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _table(rows: list[list[str]]) -> list[str]:
    """The first column is names, and the others are numbers."""
    rows = [[*map(_printable, row)] for row in rows]
    first, *widths = (max(map(cell_len, column)) for column in zip(*rows, strict=True))
    lines = ([name + " " * (first - cell_len(name)), *map(str.rjust, cells, widths)] for name, *cells in rows)
    return ["  ".join(line).rstrip() for line in lines]


def _printable(text: str) -> str:
    """Users' and models' text can neither control the terminal, nor start a line, nor turn one round."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
