"""Write a GGUF, quantising its tensors on the way."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFWriter, quantize
from rich.console import Console
from rich.progress import Progress

from rabbet._errors import ModelError
from rabbet._models.importer.tensors import Tensor

_FLOAT16_MAX = 65504.0
# The largest magnitude that each type holds: Q8_0 is a byte times a float16 scale.
_LIMITS = {
    GGMLQuantizationType.F32: float(np.finfo(np.float32).max),
    GGMLQuantizationType.F16: _FLOAT16_MAX,
    GGMLQuantizationType.Q8_0: _FLOAT16_MAX * 127,
}


def write_header(
    path: Path, architecture: str, describe: Callable[[GGUFWriter], None], tensors: Sequence[Tensor] = ()
) -> None:
    """Without tensors this is a whole GGUF, from which llama.cpp can load a vocabulary."""
    with closing(GGUFWriter(path, architecture)) as writer:
        describe(writer)
        for tensor in tensors:
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), _size(tensor), _type(tensor))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    with path.open("ab") as file:
        file.write(_padding(file.tell()))


def append_tensors(path: Path, tensors: Sequence[Tensor], model_name: str) -> None:
    """GGUFWriter wants each tensor whole in memory, so the data bypasses it."""
    progress = Progress(console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False)
    with path.open("ab") as file, progress:
        task = progress.add_task("Importing", total=sum(map(_size, tensors)))
        for tensor in tensors:
            kind = _type(tensor)
            for block in tensor.blocks:
                if not np.abs(block).max() <= _LIMITS[kind]:
                    raise ModelError(f"cannot import {model_name}: {tensor.name} holds NaN or huge values")
                progress.advance(task, file.write(quantize(block, kind).tobytes()))
            file.write(_padding(file.tell()))


def _type(tensor: Tensor) -> GGMLQuantizationType:
    if tensor.exact or len(tensor.shape) == 1:
        return GGMLQuantizationType.F32
    block_values, _ = GGML_QUANT_SIZES[GGMLQuantizationType.Q8_0]
    return GGMLQuantizationType.F16 if tensor.shape[-1] % block_values else GGMLQuantizationType.Q8_0


def _size(tensor: Tensor) -> int:
    block_values, block_bytes = GGML_QUANT_SIZES[_type(tensor)]
    return math.prod(tensor.shape) // block_values * block_bytes


def _padding(position: int) -> bytes:
    return bytes(-position % GGUF_DEFAULT_ALIGNMENT)
