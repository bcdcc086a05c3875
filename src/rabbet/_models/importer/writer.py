"""Write a GGUF, converting its tensors on the way."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFWriter, quantize
from rich.console import Console
from rich.progress import Progress

from rabbet._models.importer.source import CannotImport
from rabbet._models.importer.tensors import Tensor

_FLOAT16_MAX, _FLOAT32_MAX = 65504.0, float(np.finfo(np.float32).max)
# The largest magnitude that each type holds: Q8_0 is a byte times a float16 scale.
_LIMITS = {
    GGMLQuantizationType.F32: _FLOAT32_MAX,
    GGMLQuantizationType.BF16: _FLOAT32_MAX,
    GGMLQuantizationType.F16: _FLOAT16_MAX,
    GGMLQuantizationType.Q8_0: _FLOAT16_MAX * 127,
}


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
