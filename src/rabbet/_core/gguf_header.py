"""Reads a GGUF's header. The `gguf` package's reader takes seconds for a vocabulary, making an array of each string."""

import math
import mmap
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from rabbet._core.errors import ModelError

_VERSIONS = (2, 3)
_MAX_DIMENSIONS = 4
_STRING, _ARRAY = 8, 9
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}


@dataclass(frozen=True)
class Place:
    """Of a tensor's data in the file."""

    offset: int
    kind: int  # ggml's type
    rows: int
    row_bytes: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]  # without the arrays
    array_lengths: dict[str, int]
    tensors: dict[str, int]  # bytes, padding included
    places: dict[str, Place]
    shapes: dict[str, tuple[int, ...]]  # in NumPy's order
    size: int  # that the file must have at least


def read_header(path: Path) -> Header | None:
    """None for a version of the format that only llama.cpp may know."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        cursor = _Cursor(data)
        try:
            return _read(cursor) if cursor.number("I") in _VERSIONS else None
        except (struct.error, ArithmeticError, KeyError, TypeError, ValueError) as error:
            raise ModelError(f"{path} is cut short or damaged: its header cannot be read") from error


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self.offset = len(b"GGUF")

    def number(self, form: str) -> Any:
        (value,) = struct.unpack_from(f"<{form}", self._data, self.offset)
        self.offset += struct.calcsize(f"<{form}")
        return value

    def value(self, kind: int) -> Any:
        """An array is skipped, and gives the range of its indexes."""
        if kind == _STRING:
            length = self.number("Q")
            self.offset += length
            return self._data[self.offset - length : self.offset].decode(errors="replace")
        if kind != _ARRAY:
            return self.number(_SCALARS[kind])
        kind, count = self.number("I"), self.number("Q")
        if kind != _STRING:
            self.offset += count * struct.calcsize(f"<{_SCALARS[kind]}")
        for _ in range(count if kind == _STRING else 0):
            self.offset += 8 + struct.unpack_from("<Q", self._data, self.offset)[0]
        return range(count)


def _read(cursor: _Cursor) -> Header:
    from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT

    tensor_count, field_count = cursor.number("Q"), cursor.number("Q")
    fields = {cursor.value(_STRING): cursor.value(cursor.number("I")) for _ in range(field_count)}
    starts, layouts, shapes, end = {}, {}, {}, 0
    for _ in range(tensor_count):
        name = cursor.value(_STRING)
        if (dimensions := cursor.number("I")) > _MAX_DIMENSIONS:
            raise ValueError(dimensions)
        columns, *others = [cursor.number("Q") for _ in range(dimensions)] or [1]
        block, block_bytes = GGML_QUANT_SIZES.get(kind := cursor.number("I"), (1, 0))  # llama.cpp may know newer types
        rows, row_bytes = math.prod(others), columns // block * block_bytes
        layouts[name], shapes[name] = (kind, rows, row_bytes), (*reversed(others), columns)
        starts[name] = cursor.number("Q")
        end = max(end, starts[name] + rows * row_bytes)
    padding = -cursor.offset % fields.get("general.alignment", GGUF_DEFAULT_ALIGNMENT) if starts else 0
    next_start = dict(pairwise([*sorted(starts.values()), end]))
    return Header(
        metadata={key: value for key, value in fields.items() if not isinstance(value, range)},
        array_lengths={key: len(value) for key, value in fields.items() if isinstance(value, range)},
        tensors={name: next_start[start] - start for name, start in starts.items()},
        places={name: Place(cursor.offset + padding + start, *layouts[name]) for name, start in starts.items()},
        shapes=shapes,
        size=cursor.offset + padding + end,
    )
