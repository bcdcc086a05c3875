"""Reads a file of labelled rows, and splits each into the model's input and the expected value."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import jsonschema_rs

from rabbet._batch.csv import CsvReader
from rabbet._batch.fields import Each, Field, Shape, fold_name, name_of
from rabbet._batch.records import Record, matching_names
from rabbet._batch.source import Id, PromptTemplate, Source
from rabbet._core.errors import InvalidRequest
from rabbet._eval.values import CellParser, is_empty, parse_comparable, preview, walk
from rabbet._schemas.digits import dumps
from rabbet._schemas.schema import Schema
from rabbet._schemas.validator import cause_of, graph_validator, validate

_PREFIX = re.compile(r"expected[._ ]", re.IGNORECASE)
# These can refuse a value only because a part of it is left out.
_WHOLE_VALUE_KEYWORDS = {"required", "dependentRequired", "minProperties", "minItems", "uniqueItems", "contains"}
_WHOLE_VALUE_KEYWORDS |= {"oneOf", "not", "if", "unevaluatedProperties"}
_EXAMPLES = {"date": "2024-03-15", "date-time": "2024-03-15T14:30:00Z", "time": "14:30:00Z"}
_MAX_EXPONENT = 1000  # the validator writes a number out in full


@dataclass(frozen=True, slots=True)
class Case:
    id: Id
    record: Record  # without the expected value, so that no prompt can hold that
    expected: Any


@dataclass(frozen=True)
class Dataset:
    rows: list[Case]
    sources: dict[str | None, Source]  # by prompt template
    unscored: set[Field]
    notes: list[str]  # on how the file was read


class BadRows(InvalidRequest):
    """To leave them out would change the score in silence."""

    def __init__(self, path: Path, problems: list[str], rows: int) -> None:
        super().__init__(f"{len(problems):,} of the {rows:,} rows of {path} cannot be used, so nothing was run")
        self.problems = problems


def read_dataset(
    path: Path,
    schemas: Sequence[Schema],
    prompts: Sequence[str | None],
    id_field: str | None,
    ignored: Sequence[str],
    system_field: str | None = None,
    quoted: bool | None = None,
) -> Dataset:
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
        raise source.unusable(f"{records[0].place}: {records[0].problem}")
    columns, read = _open_columns(source, records, shape, _inputs(prompts, system_field), id_field)
    unscored |= _without_column(columns.values(), shape)

    problems: dict[int, str] = {}
    cases: dict[int, Case] = {}
    taken: dict[Id, str] = {}
    for position, record in enumerate(records):
        with _collect_problem(problems, position, record.place):
            inputs = Record(record.place, {k: v for k, v in record.fields.items() if k not in columns}, record.problem)
            row_id, *_ = (_checked_id(each, inputs) for each in sources.values())  # checked under each prompt
            if taken.setdefault(row_id, record.place) != record.place:
                raise InvalidRequest(f"the id {row_id!r:.80} is already that of {taken[row_id]}")
            cases[position] = Case(row_id, inputs, read(record))
    unscored |= _unlabelled((case.expected for case in cases.values()), shape)
    validators = [_Validator(schema, unscored) for schema in schemas]
    for position, case in cases.items():
        with _collect_problem(problems, position, case.record.place):
            expected, *_ = (validator.normalise(case.expected) for validator in validators)
            cases[position] = replace(case, expected=expected)
    if problems:
        raise BadRows(path, [problem for _, problem in sorted(problems.items())], len(records))
    if shape.properties and all((name,) in unscored for name in shape.properties):
        raise InvalidRequest(f"no field is left to score: each is ignored, or has no value in {path}")
    notes = dict.fromkeys(note for each in (source, *sources.values()) for note in each.notes)
    return Dataset(list(cases.values()), sources, unscored, list(notes))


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
    table = source.reader if isinstance(source.reader, CsvReader) else None
    names = table.columns if table else dict.fromkeys(name for record in records for name in record.fields)
    try:
        columns = _find_columns(names, shape, inputs, id_field)
    except InvalidRequest as error:
        raise InvalidRequest(f"{source.path} {error}") from None
    if not table:
        return columns, partial(_from_json, columns, shape)
    parsers = {
        name: CellParser(shape.at(field), [record.fields.get(name, "") for record in records], table.separator)
        for name, field in columns.items()
    }
    return columns, partial(_from_cells, columns, parsers)


def _find_columns(
    names: Iterable[str], shape: Shape, inputs: Collection[str], id_field: str | None
) -> dict[str, Field]:
    """`expected` has the whole value. Without it `expected.FIELD`s have its fields, and without those `FIELD`s."""
    names = [name for name in names if name]
    ids = matching_names(names, id_field) if id_field else []
    whole: list[tuple[str, Field]] = [(name, ()) for name in names if fold_name(name) == "expected"]
    prefixed = [(name, name[mark.end() :]) for name in names if (mark := _PREFIX.match(name)) and not shape.find(name)]
    columns = (
        whole
        or _fields_named(prefixed, shape)
        or _fields_named([(name, name) for name in names if name not in ids], shape)
    )
    if not columns:
        cause = f"has no `expected`, and nothing named after a field of the schema: it has {names!r:.300}"
        raise InvalidRequest(cause)
    shown = set(map(fold_name, inputs))
    for name, field in columns:
        advice = f": name the expected one expected.{name_of(field)}, and the others likewise" if field else ""
        if fold_name(name) in shown:
            raise InvalidRequest(
                f"has {name!r} as an expected value, and the prompt would show it to the model{advice}"
            )
        if id_field is None and name in matching_names(names, "id"):
            raise InvalidRequest(
                f"has {name!r}, and so has the schema: add --id {name} if it names the row, or else --id ''"
            )
    _refuse_overlap(columns)
    return dict(columns)


def _fields_named(names: list[tuple[str, str]], shape: Shape) -> list[tuple[str, Field]]:
    columns = []
    for column, name in names:
        field, head = shape.find(name), shape.find(re.split(r"[.\[]", name)[0])
        if field and field[-1] is Each.ITEM:
            field = field[:-1]
        if field and all(isinstance(step, str) for step in field):
            columns.append((column, field))
        elif head and shape.at(head).types & {"array", "object"}:
            cause = f"has {column!r:.80}, which is no field of the schema that a column can hold"
            raise InvalidRequest(f"{cause}: an array or a map goes whole into one column, as JSON")
    return columns


def _refuse_overlap(columns: list[tuple[str, Field]]) -> None:
    for index, (name, field) in enumerate(columns):
        for other, earlier in columns[:index]:
            if field[: len(earlier)] == earlier[: len(field)]:
                shared = name_of(max(field, earlier, key=len))
                raise InvalidRequest(f"has both {other!r:.80} and {name!r:.80} for {shared}: keep one of them")


def _from_json(columns: dict[str, Field], shape: Shape, record: Record) -> Any:
    try:
        fields = parse_comparable(record.line or dumps({name: record.fields[name] for name in columns}))
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
    parts = {field: fields[name] for name, field in columns.items() if isinstance(fields, dict) and name in fields}
    if not parts:
        raise InvalidRequest(f"the row has no {' or '.join(map(repr, columns)):.200}")
    if isinstance(whole := parts.get(()), str) and "string" not in shape.types:  # a table that was saved as JSON
        return CellParser(shape, (), ",").parse(whole)
    return _assemble(dict.fromkeys(columns.values()) | parts)


def _from_cells(columns: dict[str, Field], parsers: dict[str, CellParser], record: Record) -> Any:
    parts = {}
    for name, field in columns.items():
        try:
            parts[field] = parsers[name].parse(record.fields.get(name, ""))
        except InvalidRequest as error:
            raise InvalidRequest(f"{name_of(field) if field else name}: {error}") from None
    return _assemble(parts)


def _assemble(parts: Mapping[Field, Any]) -> Any:
    if () in parts:
        return parts[()]
    value: dict[Any, Any] = {}
    for (*parents, last), part in parts.items():
        parent = value
        for name in parents:
            parent = parent.setdefault(name, {})
        parent[last] = part
    return value


def _without_column(columns: Collection[Field], shape: Shape) -> set[Field]:
    parents = {field[:length] for field in columns for length in range(len(field))}
    siblings = {(*parent, name) for parent in parents for name in shape.at(parent).properties}
    return siblings - parents - set(columns)


def _checked_id(source: Source, inputs: Record) -> Id:
    row = source.row(inputs)
    if row.problem:
        raise InvalidRequest(row.problem.removeprefix(f"{inputs.place}: "))
    if row.messages[-1].role == "assistant":
        raise InvalidRequest("its last message is the assistant's, and would show the model its answer: take it out")
    return inputs.place if row.id is None else row.id


@contextmanager
def _collect_problem(problems: dict[int, str], position: int, place: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        problems[position] = f"{place}: {error}"


def _unlabelled(values: Iterable[Any], shape: Shape) -> set[Field]:
    """The fields that the schema requires, and that no row mentions."""
    mentioned, required = set[Field](), set[Field]()
    for value in values:
        for field, _, part in walk(value, shape):
            mentioned.add(field)
            if isinstance(part, dict) and not (field and is_empty(part)):
                here = shape.at(field)
                required.update((*field, name) for name in here.required if here.step(name) == name)
    return required - mentioned


class _Validator:
    """Validates expected values: the model could never be right about one that does not fit the schema."""

    def __init__(self, schema: Schema, unscored: set[Field]) -> None:
        self._shape, self._unscored = Shape.of(schema), unscored
        self._validator = graph_validator(schema.compiled.root, _WHOLE_VALUE_KEYWORDS if unscored else ())

    def normalise(self, value: Any) -> Any:
        """The value without what is not scored, and with "no value" written as the schema has it in each place."""
        if value is None and "null" not in self._shape.types:
            raise InvalidRequest("the expected value is empty")
        normalised = self._normalise(value, self._shape, ())
        try:
            if self._unscored or not self._validator.is_valid(value):  # it may need its empty parts to fit
                validate(self._validator, normalised)
        except jsonschema_rs.ValidationError as error:
            raise InvalidRequest(self._explain(error)) from None
        except ValueError as error:  # half of a surrogate pair
            raise InvalidRequest(f"the expected value cannot be checked: {error}") from None
        return normalised

    def _explain(self, error: jsonschema_rs.ValidationError) -> str:
        cause, shape = cause_of(error), self._shape
        if error.kind.name == "anyOf":
            cause = f"{preview(error.instance)} is none of what is allowed there"
        for key in error.instance_path:
            shape = shape.child(shape.step(key))
        advice = "".join(f": write it like {like}" for name, like in _EXAMPLES.items() if name in shape.formats)
        return f"{name_of(tuple(error.instance_path))} does not fit the schema: {cause:.300}{advice}"

    def _normalise(self, value: Any, shape: Shape, field: Field) -> Any:
        if is_empty(value) and not (value and isinstance(value, list)):
            blanks: dict[str, Any] = {"null": None, "string": "", "array": [], "object": {}}
            if not (kinds := [kind for kind in blanks if kind in shape.types]):
                raise InvalidRequest(f"{name_of(field)} has no value, but the schema requires one")
            value = blanks[kinds[0]]
        if isinstance(value, Decimal) and not (value.is_finite() and abs(value.adjusted()) <= _MAX_EXPONENT):
            raise InvalidRequest(f"{name_of(field)} is {value}, which is no number that a reply can hold")
        if isinstance(value, dict):
            return self._normalise_object(value, shape, field)
        if isinstance(value, list):
            steps = map(shape.step, range(len(value)))
            return [self._normalise(item, shape.child(s), (*field, s)) for s, item in zip(steps, value, strict=True)]
        return value

    def _normalise_object(self, value: dict[str, Any], shape: Shape, field: Field) -> dict[str, Any]:
        normalised: dict[str, Any] = {}
        for key in dict.fromkeys([*value, *shape.required]):
            step, member = shape.step(key), value.get(key)
            if (*field, step) in self._unscored:
                continue
            if is_empty(member) and key not in shape.required:
                if key in shape.defaults and "null" in shape.child(step).types:  # left out, it would be the default
                    normalised[key] = None
            elif shape.closed and key not in shape.properties:
                listed = ", ".join(shape.properties)
                raise InvalidRequest(f"the schema has no field {name_of((*field, key)):.80}, only {listed:.200}")
            else:
                normalised[key] = self._normalise(member, shape.child(step), (*field, step))
        return normalised
