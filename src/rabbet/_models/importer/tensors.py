"""Reads tensors from safetensors files and writes them to a GGUF, a few rows at a time."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFWriter, quantize
from numpy.typing import NDArray
from pydantic import BaseModel
from rich.console import Console
from rich.progress import Progress
from safetensors import SafetensorError, safe_open

from rabbet._core.errors import ModelError
from rabbet._models.files import CONFIG, first_line
from rabbet._models.importer.source import BrokenFile, CannotImport, Source, unsupported

Floats = NDArray[np.float32]
Layout = dict[str, tuple[str, tuple[int, ...]]]  # Each tensor's GGUF name and shape, by its name in transformers.

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_STORAGE = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}  # numpy has no bfloat16.
_BLOCK_VALUES = 1 << 16  # Small enough that quantising a block stays in the processor's cache.
_FLOAT16_MAX, _FLOAT32_MAX = 65504.0, float(np.finfo(np.float32).max)
# The largest magnitude that each type holds: Q8_0 is a byte times a float16 scale.
_LIMITS = {
    GGMLQuantizationType.F32: _FLOAT32_MAX,
    GGMLQuantizationType.BF16: _FLOAT32_MAX,
    GGMLQuantizationType.F16: _FLOAT16_MAX,
    GGMLQuantizationType.Q8_0: _FLOAT16_MAX * 127,
}


@dataclass(frozen=True)
class Tensor:
    """A tensor on its way into a GGUF."""

    name: str
    shape: tuple[int, ...]
    blocks: Iterable[Floats]  # Runs of whole rows, read on demand.
    exact: bool = False  # Whether it must stay float32.


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def blocks(self, row_multiple: int = 1) -> Iterator[Floats]:
        storage = np.dtype(_STORAGE[self.dtype])
        rows, row_values = self.shape[0], math.prod(self.shape[1:])
        step = math.ceil(_BLOCK_VALUES / row_values / row_multiple) * row_multiple
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, rows, step):
                size = min(step, rows - start) * row_values * storage.itemsize
                data = file.read(size)
                if len(data) < size:
                    raise ModelError(f"{self.path} was cut short while it was being imported")
                raw = np.frombuffer(data, storage).reshape(-1, *self.shape[1:])
                yield (raw.astype(np.uint32) << 16).view(np.float32) if self.dtype == "BF16" else raw.astype(np.float32)


class _Index(BaseModel):
    weight_map: dict[str, str]


def index_tensors(source: Source) -> dict[str, StoredTensor]:
    return {name: tensor for shard in _shard_names(source) for name, tensor in read_shard(source, shard)}


def take_tensors(layout: Layout, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The stored tensors in the layout's order, if they are just those that it names."""
    for name, (_, shape) in layout.items():
        if name not in stored:
            raise BrokenFile("the weights", f"the tensor {name} is missing")
        if (found := stored[name].shape) != shape:
            raise BrokenFile("the weights", f"{name} has the shape {found}, but {CONFIG} implies {shape}")
    if unknown := stored.keys() - layout.keys():
        raise unsupported(f"its architecture has no place for its tensor {min(unknown)}")
    return {name: stored[name] for name in layout}


def _shard_names(source: Source) -> list[str]:
    if _SINGLE_FILE in source.filenames:
        return [_SINGLE_FILE]
    if _INDEX not in source.filenames:
        raise unsupported(f"it has neither {_SINGLE_FILE} nor {_INDEX}")
    return sorted(set(source.settings(_Index, _INDEX).weight_map.values()))


def read_shard(source: Source, shard: str) -> Iterator[tuple[str, StoredTensor]]:
    path = source.path(shard)
    # The library checks the header against the file, but it reveals no offsets and gives numpy no bfloat16.
    try:
        with safe_open(path, framework="numpy") as checked:
            names = checked.keys()
    except SafetensorError as error:
        raise BrokenFile(shard, f"it is cut short or damaged ({first_line(error)})") from error
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    for name in names:
        fields = header[name]
        if name.endswith((".position_ids", ".token_type_ids")):  # Counters, which older BERTs were saved with.
            continue
        if fields["dtype"] not in _STORAGE:
            raise unsupported(f"its tensor {name} is {fields['dtype']}, not {', '.join(_STORAGE)}")
        yield name, StoredTensor(path, data_start + fields["data_offsets"][0], fields["dtype"], tuple(fields["shape"]))


def write_header(path: Path, writer: GGUFWriter) -> None:
    """Without tensors this is a whole GGUF, from which llama.cpp can load a vocabulary."""
    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    with path.open("ab") as file:
        file.write(_padding(file.tell()))


def write_gguf(
    path: Path,
    writer: GGUFWriter,
    tensors: Sequence[Tensor],
    matrices: GGMLQuantizationType = GGMLQuantizationType.Q8_0,
) -> None:
    """GGUFWriter wants each tensor whole in memory, so the data bypasses it."""
    typed = [(tensor, _type(tensor, matrices)) for tensor in tensors]
    for tensor, kind in typed:
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), _size(tensor, kind), kind)
    write_header(path, writer)
    with path.open("ab") as file, progress("Importing", sum(_size(*each) for each in typed)) as advance:
        for tensor, kind in typed:
            for block in tensor.blocks:
                if not np.abs(block).max() <= _LIMITS[kind]:
                    raise CannotImport(f"{tensor.name} holds NaN or huge values")
                advance(file.write(quantize(block, kind).tobytes()))
            file.write(_padding(file.tell()))


@contextmanager
def progress(doing: str, total: int) -> Iterator[Callable[[int], None]]:
    with Progress(console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False) as bar:
        yield partial(bar.advance, bar.add_task(doing, total=total))


def _type(tensor: Tensor, matrices: GGMLQuantizationType) -> GGMLQuantizationType:
    if tensor.exact or len(tensor.shape) == 1:
        return GGMLQuantizationType.F32
    block_values, _ = GGML_QUANT_SIZES[matrices]
    return GGMLQuantizationType.F16 if tensor.shape[-1] % block_values else matrices


def _size(tensor: Tensor, kind: GGMLQuantizationType) -> int:
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    return math.prod(tensor.shape) // block_values * block_bytes


def _padding(position: int) -> bytes:
    return bytes(-position % GGUF_DEFAULT_ALIGNMENT)
