"""Reads Parquet as records, and writes a job's table as Parquet."""

import base64
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from datetime import date, time
from decimal import Decimal, InvalidOperation
from functools import reduce
from itertools import count, islice
from pathlib import Path
from typing import Any, BinaryIO

from rabbet._batch.records import Reader, ReadOptions, Record, as_text, unique_names
from rabbet._core.errors import InvalidRequest, Unsupported
from rabbet._schemas.digits import Written

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError as error:
    raise Unsupported(
        "Parquet needs the package pyarrow: `pip install pyarrow`, or rabbet's extra `parquet`"
    ) from error

_ROWS = 4096  # in memory at once
_MAX_KEYS = 100  # of a struct: an object with more is a map

# What a column holds: nothing so far, a JSON type, a list with the kind of its items, or those of a struct's members.
# "long" is an integer that a float would round. "string" takes any value, as its JSON.
Kind = str | list["Kind"] | dict[str, "Kind"] | None
_TYPES = {"boolean": pa.bool_(), "integer": pa.int64(), "long": pa.int64(), "number": pa.float64()}
_WIDER = {frozenset(("integer", "long")): "long", frozenset(("integer", "number")): "number"}


class ParquetReader(Reader):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        with _reading(path) as file:
            self.columns = tuple(file.schema_arrow.names)

    def records(self) -> Iterator[Record]:
        with _reading(self.path) as file:
            keys, numbers = unique_names(file.schema_arrow.names), count(1)
            for batch in file.iter_batches(_ROWS):
                for values in zip(*(_microseconds(column).to_pylist() for column in batch.columns), strict=True):
                    yield Record(f"row {next(numbers)}", dict(zip(keys, map(_as_json, values), strict=True)))


def write_parquet(
    target: BinaryIO, types: Mapping[str, set[str]], read_rows: Callable[[], Iterator[list[Any]]], beside: Path | None
) -> None:
    """`types` has the JSON types of each column. The columns of the Parquet file `beside` come first, unchanged."""
    kinds: list[Kind] = list(map(_declared, types.values()))
    for row in read_rows():
        kinds = list(map(_widened, kinds, row))
    fields = [pa.field(_encodable(name), _type(kind)) for name, kind in zip(types, kinds, strict=True)]
    rows = read_rows()

    def arrays(chunk: list[list[Any]]) -> list[Any]:
        columns = zip(zip(*chunk, strict=True), kinds, fields, strict=True)
        return [pa.array([_cast(cell, kind) for cell in cells], field.type) for cells, kind, field in columns]

    with _reading(beside) if beside else nullcontext() as file:
        if file:
            batches = filter(len, file.iter_batches(_ROWS))
            parts = ([*batch.columns, *arrays(list(islice(rows, len(batch))))] for batch in batches)
        else:
            parts = (arrays(chunk) for chunk in iter(lambda: list(islice(rows, _ROWS)), []))
        with pq.ParquetWriter(target, schema := pa.schema([*(file.schema_arrow if file else ()), *fields])) as writer:
            for columns in parts:
                writer.write_batch(pa.record_batch(columns, schema=schema))


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:  # pyarrow would take some names for URLs
            yield pq.ParquetFile(file)
    except (pa.ArrowException, OverflowError, ValueError) as error:
        raise InvalidRequest(f"{path} cannot be read as Parquet: {error!s:.300}") from error


def _microseconds(column: Any) -> Any:
    """pandas writes nanoseconds, which Python's datetime cannot hold."""
    return column.cast(pa.timestamp("us", column.type.tz), safe=False) if pa.types.is_timestamp(column.type) else column


def _as_json(value: Any) -> Any:
    match value:
        case float() if not math.isfinite(value):
            return None if math.isnan(value) else str(Decimal(value))
        case None | str() | int() | float():
            return value
        case dict():
            return {key: _as_json(member) for key, member in value.items()}
        case list() | tuple():
            return list(map(_as_json, value))
        case Decimal():
            return Written(f"{value:f}") if value.as_tuple().exponent else int(value)
        case date() | time():
            return value.isoformat()
        case bytes():
            with suppress(UnicodeDecodeError):  # older writers do not mark their strings
                return value.decode()
            return f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"
    return str(value)


def _declared(types: set[str]) -> Kind:
    """So that a column has its field's type, whatever the values of this job."""
    if (types := types - {"null"}) in ({"number"}, {"integer", "number"}):
        return "number"
    return min(types) if types in ({"boolean"}, {"integer"}) else None


def _widened(kind: Kind, value: Any) -> Kind:
    """The narrowest kind that holds this value too."""
    if value is None or kind == "string":
        return kind
    if isinstance(value, list) and isinstance(kind, list | None):
        return [reduce(_widened, value, kind[0] if kind else None)]
    if isinstance(value, dict) and isinstance(kind, dict | None):
        known = kind or {}
        members = known | {key: _widened(known.get(key), member) for key, member in value.items()}
        return members if len(members) <= _MAX_KEYS else "string"
    own = _scalar_kind(value)
    if kind is None or kind == own:
        return own
    return _WIDER.get(frozenset((kind, own)), "string") if isinstance(kind, str) else "string"


def _scalar_kind(value: Any) -> str:
    match value:
        case bool():
            return "boolean"
        case int() if abs(value) < 1 << 63:
            return "integer" if abs(value) <= 1 << 53 else "long"
        case Written(digits):
            with suppress(InvalidOperation):
                return "number" if Decimal(repr(float(digits))) == Decimal(digits) else "string"
    return "string"


def _type(kind: Kind) -> Any:
    if isinstance(kind, list):
        return pa.list_(_type(kind[0]))
    if isinstance(kind, dict):  # Parquet has no empty struct
        return pa.struct({_encodable(key): _type(member) for key, member in kind.items()}) if kind else pa.string()
    return _TYPES.get(kind or "", pa.string())


def _cast(value: Any, kind: Kind) -> Any:
    if value is None or kind in ("boolean", "integer", "long"):
        return value
    if isinstance(kind, list):
        return [_cast(item, kind[0]) for item in value]
    if isinstance(kind, dict) and kind:
        return {_encodable(key): _cast(member, kind[key]) for key, member in value.items()}
    if kind == "number":
        return float(value.text if isinstance(value, Written) else value)
    return _encodable(as_text(value))


def _encodable(text: str) -> str:
    """Half of a surrogate pair becomes its escape."""
    return text.encode(errors="backslashreplace").decode()
