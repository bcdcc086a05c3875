"""The figures as text, for a person."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.cells import cell_len

from rabbet._eval.figures import Figures, Mistake, RunFigures, Separation, Split, in_order
from rabbet._eval.run import Result, Run
from rabbet._eval.values import brief

_SIGNIFICANT = 0.05


def as_text(figures: Figures, runs: Sequence[Run], *, with_rows: bool) -> str:
    blocks: list[list[str]] = []
    for summed, run in zip(figures.runs, runs, strict=False):
        blocks.append([_title(summed, runs)])
        if with_rows:
            blocks.append([line for result in in_order(run) for line in _row(result)])
        blocks += _accuracy(summed, figures.rows), _mistakes(summed), _confidence(summed), _overruled(summed)
    if len(figures.runs) > 1:
        blocks += [_title(summed, runs) for summed in figures.runs], _side_by_side(figures), [*_verdicts(figures)]
    if figures.unscored:
        blocks.append([f"Not scored, as they are ignored or the file lacks them: {', '.join(figures.unscored)}"])
    if not figures.complete:
        answered = sum(summed.answered for summed in figures.runs)
        blocks.append([f"Unfinished: these are {answered:,} of {figures.rows * len(runs):,} answers."])
    return "\n".join("".join(f"{_printable(line)}\n" for line in block) for block in blocks if block)


def _title(summed: RunFigures, runs: Sequence[Run]) -> str:
    """With what sets it apart from the others."""
    parts = [f"{summed.name}: {summed.model}" if len(runs) > 1 else summed.model]
    if len({run.schema_name for run in runs}) > 1:
        parts.append(f"--schema {summed.schema}")
    for flag in ("system", "prompt"):
        texts = list(dict.fromkeys(getattr(run, flag) for run in runs))
        if len(texts) > 1:
            parts.append(f"{flag} {texts.index(getattr(summed, flag)) + 1} {brief(getattr(summed, flag) or '')}")
    return ", ".join(parts)


def _row(result: Result) -> Iterator[str]:
    lowest = result.lowest_confidence
    verdict = f"failed: {result.error}" if result.error is not None else "right" if result.right else "wrong"
    yield f"{result.id!s:.80}: {verdict}" + ("" if lowest is None else f" (confidence {lowest:.2f})")
    for check in result.mistakes:
        yield f"  {check.pointer or '/'}: {_mistake(check.outcome, check.expected, check.got)}"


def _accuracy(summed: RunFigures, rows: int) -> list[str]:
    low, high = summed.interval
    lines = [
        f"Whole records: {summed.right:,} of {summed.answered:,} right, {_share(summed.right, summed.answered)}"
        f" (95% interval: {low:.0%} to {high:.0%})"
    ]
    if summed.failed:
        lines.append(f"Rows with no valid reply, which count as wrong in every field: {summed.failed:,}")
    if summed.answered < rows:
        lines.append(f"Rows that were not reached: {rows - summed.answered:,}")
    table = [["Field", "Right", "", "Wrong", "Missing", "Invented", "Failed", "AUROC"]]
    for name, field in summed.fields.items():
        counts = (f"{count:,}" for count in (field.wrong, field.missing, field.invented, field.failed))
        right = _share(field.right, field.total), f"{field.right:,}/{field.total:,}"
        table.append([name, *right, *counts, _auroc(field.auroc)])
    shown = [True] * 6 + [bool(summed.failed), bool(summed.confidence)]
    return [*lines, "", *_table([[cell for cell, kept in zip(row, shown, strict=True) if kept] for row in table])]


def _mistakes(summed: RunFigures) -> list[str]:
    def line(mistake: Mistake) -> str:
        ids = ", ".join(f"{each!s:.30}" for each in mistake.ids) + (", …" if mistake.count > len(mistake.ids) else "")
        if mistake.field is None:
            return f"failed: {mistake.got} ({ids})"
        said = "missing" if mistake.kind == "missing" else _mistake(mistake.kind, mistake.expected, mistake.got)
        return f"{mistake.field}: {said} ({ids})"

    lines = [f"{mistake.count:5,}  {line(mistake)}" for mistake in summed.mistakes]
    return ["Commonest mistakes", *lines] if lines else []


def _mistake(kind: str, expected: Any, got: Any) -> str:
    if kind == "wrong":
        return f"{brief(got)} instead of {brief(expected)}"
    return f"{kind} {brief(expected if got is None else got)}"


def _confidence(summed: RunFigures) -> list[str]:
    if not summed.confidence:
        cause = "no reply was valid" if summed.failed == summed.answered else "this model gave no logprobs"
        return [f"Confidence was not measured: {cause}."]
    records, values = summed.confidence["records"], summed.confidence["values"]
    table = [["Confidence", "Records kept", "Right", "Values kept", "Right"]]
    for record, value in zip(records.thresholds, values.thresholds, strict=True):
        kept = _share(record.kept, summed.answered), _share(value.kept, values.total)
        least = f"{record.at_least} or more" if record.at_least else "any"
        table.append([least, kept[0], _share(record.right, record.kept), kept[1], _share(value.right, value.kept)])
    separated = f"AUROC: {_separated(records)} for records, {_separated(values)} for values"
    return [*_table(table), f"{separated} (0.5 is chance, 1 is perfect)"]


def _separated(separation: Separation) -> str:
    if separation.auroc is not None:
        return _auroc(separation.auroc)
    return f"undefined (none {'wrong' if separation.thresholds[0].right else 'right'})"


def _overruled(summed: RunFigures) -> list[str]:
    values, wrong = summed.overruled["values"], summed.overruled["wrong"]
    return [f"Values where the schema overruled the model: {values:,}, of which {wrong:,} wrong"] if values else []


def _side_by_side(figures: Figures) -> list[str]:
    runs = figures.runs
    table = [["", *(run.name for run in runs)], ["Whole records", *(_share(run.right, run.answered) for run in runs)]]
    table += ([name, *(_share(r.fields[name].right, r.fields[name].total) for r in runs)] for name in runs[0].fields)
    if any(run.failed for run in runs):
        table.append(["Failed rows", *(f"{run.failed:,}" for run in runs)])
    if any(run.confidence for run in runs):
        table.append(["AUROC, values", *(_auroc(r.confidence["values"].auroc if r.confidence else None) for r in runs)])
    return _table(table)


def _verdicts(figures: Figures) -> Iterator[str]:
    first = figures.runs[0].name
    for run in figures.runs:
        if paired := run.paired:
            records, mistakes = paired.records, paired.mistakes
            yield f"{run.name} against {first}, row by row ({paired.rows:,} in both)"
            yield f"  Whole records: {records.better:,} gained, {records.worse:,} lost: {_verdict(records)}"
            yield f"  Mistakes: fewer in {mistakes.better:,}, more in {mistakes.worse:,}: {_verdict(mistakes)}"


def _verdict(split: Split) -> str:
    if not (split.better or split.worse):
        return "no difference"
    said = "could be chance" if split.p >= _SIGNIFICANT else "better" if split.better > split.worse else "worse"
    return f"{said} (p {'< 0.001' if split.p < 0.001 else f'= {split.p:.3f}'})"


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
