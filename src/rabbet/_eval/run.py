"""Asks models for every row, and scores their replies."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from rabbet._batch.answers import incomplete_reason
from rabbet._batch.fields import Shape
from rabbet._batch.job import Progress, Reporter
from rabbet._batch.source import Id
from rabbet._chat.model import Model
from rabbet._chat.reply import Reply
from rabbet._core.arguments import AnswerArguments
from rabbet._core.errors import InvalidOutput, RabbetError
from rabbet._eval.compare import Check, Comparison, Rules
from rabbet._eval.dataset import Case, Dataset
from rabbet._eval.values import members, parse_comparable, walk
from rabbet._schemas.digits import dumps
from rabbet._schemas.python_types.dump import dump
from rabbet._schemas.schema import Schema


@dataclass(frozen=True)
class Result:
    """Of one row. If it failed, the comparison is with a reply with nothing in it."""

    id: Id
    comparison: Comparison
    value: Any = None
    error: str | None = None
    text: str = ""  # what the model wrote, where that is no value
    confidence: dict[str, float] = field(default_factory=dict)  # of the scored values, by pointer
    overruled: tuple[str, ...] = ()

    @property
    def mistakes(self) -> list[Check]:
        return [check for check in self.comparison.checks if self.error is None and check.outcome != "right"]

    @property
    def right(self) -> bool:
        return self.error is None and not self.mistakes

    @property
    def lowest_confidence(self) -> float | None:
        return min(self.confidence.values(), default=None)


@dataclass(kw_only=True)
class Run:
    """One model with one way of asking it."""

    name: str
    model: str
    load: Callable[[], Model]
    schema_name: str
    schema: Schema
    system: str | None
    prompt: str | None
    adapter: str | None = None
    logprobs: bool = True
    results: dict[int, Result] = field(default_factory=dict)  # by position; they stay if the run is cut short


def evaluate(runs: Sequence[Run], dataset: Dataset, rules: Rules, options: AnswerArguments, reporter: Reporter) -> None:
    """Only one model is in memory at a time."""
    progress = Progress(len(runs) * len(dataset.rows), 0, 0)
    for load, its_runs in groupby(runs, lambda run: run.load):
        with load() as model:
            for run in its_runs:
                shape = Shape.of(run.schema)
                for position, outcome in _answers(model, run, dataset, options):
                    result = run.results[position] = _score(dataset.rows[position], outcome, run.schema, shape, rules)
                    progress.done = progress.answered = progress.done + 1
                    progress.failed += result.error is not None
                    reporter.update(progress)


def _answers(
    model: Model, run: Run, dataset: Dataset, options: AnswerArguments
) -> Iterator[tuple[int, Reply | RabbetError]]:
    """A server may claim logprobs, and then refuse them or send none. That must not count against its answers."""
    run.logprobs = model.capabilities["logprobs"]
    while True:
        rows = (
            {"id": position, "messages": dataset.sources[run.prompt].row(case.record).messages}
            for position, case in enumerate(dataset.rows)
            if position not in run.results
        )
        arguments: AnswerArguments = {**options, "logprobs": run.logprobs, "adapter": run.adapter}
        try:
            with closing(model.chat(system=run.system).map(rows, schema=run.schema, **arguments)) as outcomes:
                for position, outcome in outcomes:
                    if isinstance(outcome, RabbetError) and run.logprobs and _about_logprobs(outcome):
                        raise outcome
                    yield position, outcome
            return
        except RabbetError as error:
            if not (run.logprobs and _about_logprobs(error)):
                raise
            run.logprobs = False


def _about_logprobs(error: RabbetError) -> bool:
    return not isinstance(error, InvalidOutput) and "logprob" in str(error).lower()


def _score(case: Case, outcome: Reply | RabbetError, schema: Schema, shape: Shape, rules: Rules) -> Result:
    try:
        if isinstance(outcome, RabbetError):
            raise outcome
        value = _value_of(outcome, schema)
    except RabbetError as error:
        text = error.text if isinstance(error, InvalidOutput) else ""
        return Result(case.id, Comparison(case.expected, None, shape, rules), error=str(error), text=text)
    parts = [*walk(value, shape)]
    left_out = {pointer for path, pointer, _ in parts if any(path[: len(each)] == each for each in rules.unscored)}
    leaves = [pointer for _, pointer, part in parts if not any(members(part)) and pointer not in left_out]
    return Result(
        case.id,
        Comparison(case.expected, value, shape, rules),
        value,
        confidence={pointer: outcome.confidence[pointer] for pointer in leaves if pointer in outcome.confidence},
        overruled=tuple(pointer for pointer in outcome.overruled if pointer not in left_out),
    )


def _value_of(reply: Reply, schema: Schema) -> Any:
    """From the text, so that no number passes through a float."""
    if not reply.valid:
        raise InvalidOutput(reply.problem, reply.text)
    if problem := incomplete_reason(reply):  # what was filled in could be right by chance
        raise InvalidOutput(problem, reply.text)
    try:
        return parse_comparable(dumps(dump(schema.adapter, reply.value)) if schema.adapter else reply.text)
    except ValueError as error:
        raise InvalidOutput(f"the reply cannot be scored: {error}", reply.text) from error
