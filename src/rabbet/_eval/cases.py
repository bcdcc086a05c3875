"""The rows of a file, each parted into what the model is asked and what it should answer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rabbet._batch.fields import Field, Shape, name_of
from rabbet._batch.records import Record
from rabbet._batch.source import Id, Source
from rabbet._batch.template import PromptTemplate
from rabbet._core.errors import InvalidRequest
from rabbet._eval.cells import Column
from rabbet._eval.columns import assemble, find_columns, without_column
from rabbet._eval.expected import Fitter, unlabelled
from rabbet._eval.values import loads
from rabbet._schemas.digits import dumps
from rabbet._schemas.schema import Schema


@dataclass(frozen=True, slots=True)
class Case:
    id: Id
    asked: Record  # without the expected value, so that no prompt can hold that
    expected: Any


@dataclass(frozen=True)
class Cases:
    rows: list[Case]
    sources: dict[str | None, Source]  # by prompt template
    unscored: set[Field]
    notes: list[str]  # on how the file was read


class BadRows(InvalidRequest):
    """To leave them out would change the score in silence."""

    def __init__(self, path: Path, problems: list[str], rows: int) -> None:
        super().__init__(f"{len(problems):,} of the {rows:,} rows of {path} cannot be used, so nothing was run")
        self.problems = problems


def read_cases(
    path: Path,
    schemas: Sequence[Schema],
    prompts: Sequence[str | None],
    id_field: str | None,
    ignored: Sequence[str],
    system_field: str | None = None,
    quoted: bool | None = None,
) -> Cases:
    """The values are read by the first schema, and must fit them all."""
    if path.is_dir():
        raise InvalidRequest(f"{path} is a folder, which has no place for expected values: give JSON Lines or CSV")
    shape = Shape.of(schemas[0])
    unscored = {_ignored(name, shape) for name in ignored}
    opened = partial(Source, path, id_field=id_field, system_field=system_field, quoted=quoted)
    sources = {prompt: opened(prompt) for prompt in prompts}
    source = sources[None] if None in sources else opened(" ".join(filter(None, prompts)))
    records = list(source.records())
    if not records:
        raise InvalidRequest(f"{path} has no rows")
    if all(record.problem for record in records):
        cause = f"{records[0].place}: {records[0].problem}"
        raise InvalidRequest(f"no row of {path}{source.guessed} can be used; {cause}")
    columns, read = _open_columns(source, records, shape, _inputs(prompts, system_field), id_field)
    unscored |= without_column(columns.values(), shape)

    problems: dict[int, str] = {}
    cases: dict[int, Case] = {}
    taken: dict[Id, str] = {}
    for position, record in enumerate(records):
        with _noting(problems, position, record.place):
            asked = Record(record.place, {k: v for k, v in record.fields.items() if k not in columns}, record.problem)
            row_id = [_checked_id(each, asked) for each in sources.values()][0]  # noqa: RUF015 (each one is checked)
            if taken.setdefault(row_id, record.place) != record.place:
                raise InvalidRequest(f"the id {row_id!r:.80} is already that of {taken[row_id]}")
            cases[position] = Case(row_id, asked, read(record))
    unscored |= unlabelled((case.expected for case in cases.values()), shape)
    fitters = [Fitter(schema, unscored) for schema in schemas]
    for position, case in cases.items():
        with _noting(problems, position, case.asked.place):
            fitted, *_ = (fitter.fit(case.expected) for fitter in fitters)
            cases[position] = replace(case, expected=fitted)
    if problems:
        raise BadRows(path, [problem for _, problem in sorted(problems.items())], len(records))
    if shape.properties and all((name,) in unscored for name in shape.properties):
        raise InvalidRequest(f"no field is left to score: each is ignored, or has no value in {path}")
    notes = dict.fromkeys(note for each in (source, *sources.values()) for note in each.notes)
    return Cases(list(cases.values()), sources, unscored, list(notes))


def _ignored(name: str, shape: Shape) -> Field:
    field = shape.find(name.removesuffix("[]"))
    if not field or not isinstance(field[-1], str):
        cause = f"--ignore names {name!r:.80}, which is no field of the schema"
        raise InvalidRequest(f"{cause}: write it like name, address.city or lines[].price")
    return field


def _inputs(prompts: Sequence[str | None], system_field: str | None) -> set[str]:
    fields = (["prompt", "messages"] if prompt is None else PromptTemplate(prompt).fields for prompt in prompts)
    return {"images", *filter(None, [system_field])}.union(*fields)


def _open_columns(
    source: Source, records: list[Record], shape: Shape, inputs: set[str], id_field: str | None
) -> tuple[dict[str, Field], Callable[[Record], Any]]:
    """The names that hold expected values, and what reads those from a row."""
    table = source.table
    names = table.names if table else dict.fromkeys(name for record in records for name in record.fields)
    try:
        columns = find_columns(names, shape, inputs, id_field)
    except InvalidRequest as error:
        raise InvalidRequest(f"{source.path} {error}") from None
    if not table:
        return columns, partial(_from_json, columns, shape)
    readers = {
        name: Column(shape.at(field), [record.fields.get(name, "") for record in records], table.separator)
        for name, field in columns.items()
    }
    return columns, partial(_from_cells, columns, readers)


def _from_json(columns: dict[str, Field], shape: Shape, record: Record) -> Any:
    try:
        fields = loads(record.line or dumps({name: record.fields[name] for name in columns}))
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
    parts = {field: fields[name] for name, field in columns.items() if isinstance(fields, dict) and name in fields}
    if not parts:
        raise InvalidRequest(f"the row has no {' or '.join(map(repr, columns)):.200}")
    if isinstance(whole := parts.get(()), str) and "string" not in shape.types:  # a table that was saved as JSON
        return Column(shape, (), ",").read(whole)
    return assemble(dict.fromkeys(columns.values()) | parts)


def _from_cells(columns: dict[str, Field], readers: dict[str, Column], record: Record) -> Any:
    parts = {}
    for name, field in columns.items():
        try:
            parts[field] = readers[name].read(record.fields.get(name, ""))
        except InvalidRequest as error:
            raise InvalidRequest(f"{name_of(field) if field else name}: {error}") from None
    return assemble(parts)


def _checked_id(source: Source, asked: Record) -> Id:
    row = source.row(asked)
    if row.problem:
        raise InvalidRequest(row.problem.removeprefix(f"{asked.place}: "))
    if row.messages[-1].role == "assistant":
        raise InvalidRequest("its last message is the assistant's, and would show the model its answer: take it out")
    return asked.place if row.id is None else row.id


@contextmanager
def _noting(problems: dict[int, str], position: int, place: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        problems[position] = f"{place}: {error}"
