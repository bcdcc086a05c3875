"""Runs a plain BERT embedding model on the CPU: llama.cpp's operations and kernels, but in a graph that is built here.

llama.cpp builds its graph anew for each pass, and pads every layer's keys and values to 256 tokens. For a short query
that is much of the work.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import PoolingType
from numpy.typing import NDArray

from rabbet._core.errors import BackendError
from rabbet._core.gguf_header import Header
from rabbet._engine.encoder import Floats, Tokens
from rabbet._runtimes.llama_cpp.library import ggml
from rabbet._runtimes.llama_cpp.memory_views import MappedFile

Tensor = int  # its address

_SIZES = ("vocab_size", "context_length", "embedding_length", "feed_forward_length", "block_count")
_KEYS = {*_SIZES, "pooling_type", "attention.head_count", "attention.layer_norm_epsilon", "attention.causal"}
_ATTENTION = ("attn_q", "attn_k", "attn_v")
_MODULES = (*_ATTENTION, "attn_output", "attn_output_norm", "ffn_up", "ffn_down", "layer_output_norm")
_TYPES = "token_types.weight"
_CPU = 0  # ggml's type of device
_KEPT_GRAPHS = 32
_LEAST_PART = 24  # tokens, since each thread reads all the weights for its part
_EVENNESS = 0.85  # the smallest part, as a share of the largest
_TENSORS_PER_LAYER = 32  # at most
_TENSOR_BYTES = 512  # at most, with its place in a graph's lists
# What ggml's functions for building a graph take after the context. Each gives a pointer.
_OPERATIONS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("add", "mul", "mul_mat", "get_rows"), (c_void_p, c_void_p)),
    "gelu": (c_void_p,),
    "norm": (c_void_p, c_float),
    "flash_attn_ext": (*[c_void_p] * 4, *[c_float] * 3),
    "reshape_2d": (c_void_p, c_int64, c_int64),
    "view_1d": (c_void_p, c_int64, c_size_t),
    "view_3d": (c_void_p, *[c_int64] * 3, *[c_size_t] * 3),
    "new_tensor_2d": (c_int, c_int64, c_int64),
    "new_graph_custom": (c_size_t, c_bool),
}


def is_plain_bert(header: Header, context: int) -> bool:
    """Any other key or tensor may change the arithmetic. Quantised weights are left to llama.cpp, to repack."""
    metadata = header.metadata
    if metadata.get("general.architecture") != "bert":
        return False
    layers = (f"blk.{layer}.{module}" for layer in range(metadata["bert.block_count"]) for module in _MODULES)
    tensors = {f"{module}.{part}" for module in ("token_embd_norm", *layers) for part in ("weight", "bias")}
    return (
        header.places.keys() - {_TYPES} == {*tensors, "token_embd.weight", "position_embd.weight"}
        and all(place.kind in (Type.F32, Type.F16) for place in header.places.values())
        and all(key.removeprefix("bert.") in _KEYS for key in metadata if key.startswith("bert."))
        and not any(key.startswith("bert.") for key in header.array_lengths)
        and context <= metadata["bert.context_length"]
    )


@dataclass(frozen=True)
class _Graph:
    memory: NDArray[np.uint8]  # which holds it and its tensors, but not their data
    pointer: int
    ids: NDArray[np.int32]  # from here on, views of the compute buffer
    positions: NDArray[np.int32]
    mask: NDArray[np.float16] | None
    hidden: Floats


class BertPasses:
    """llama.cpp must have checked the shapes of the file's tensors, since ggml aborts on a wrong one.

    Threads that share a graph meet after each operation, so all stall while the server or a client takes a core from
    one. A pass of many short sequences is therefore divided, and each thread runs a graph of its own.
    """

    def __init__(self, path: Path, header: Header, threads: int) -> None:
        with ExitStack() as resources:
            weights = resources.enter_context(closing(_MappedWeights(path, header))).tensors
            self._together = resources.enter_context(closing(_Runner(header, weights, threads, _KEPT_GRAPHS)))
            self._apart = [resources.enter_context(closing(_Runner(header, weights, 1, 0))) for _ in range(threads)]
            self.close = resources.pop_all().close

    def encode(self, sequences: Sequence[Tokens]) -> Floats:
        parts = _divide([len(sequence.ids) for sequence in sequences], len(self._apart))
        if not parts:
            return self._together.encode(sequences)
        first, *others = ([sequences[index] for index in part] for part in parts)
        running: list[Future[Floats]] = []
        try:
            running.extend(map(_start, self._apart[1:], others))  # a later thread may fail to start
            rows = [self._apart[0].encode(first), *(each.result() for each in running)]
        finally:
            wait(running)  # since the next pass uses the same runners
        return np.concatenate(rows)[np.argsort(np.concatenate(parts))]


def _start(runner: "_Runner", sequences: Sequence[Tokens]) -> Future[Floats]:
    """Not in an executor, which would refuse once the program's main thread has ended."""

    def run() -> None:
        try:
            rows.set_result(runner.encode(sequences))
        except Exception as error:
            rows.set_exception(error)

    rows: Future[Floats] = Future()
    threading.Thread(target=run, name="rabbet-encoder-part", daemon=True).start()
    return rows


def _divide(lengths: Sequence[int], threads: int) -> list[list[int]]:
    """For each thread, the indexes of its sequences. Empty if those are few, or the parts would be small or uneven."""
    if threads == 1 or len(lengths) < 2 * threads:
        return []
    parts: list[list[int]] = [[] for _ in range(threads)]
    sizes = [0] * threads
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        parts[least := sizes.index(min(sizes))].append(index)
        sizes[least] += lengths[index]
    return parts if min(sizes) >= max(_LEAST_PART, _EVENNESS * max(sizes)) else []


class _Runner:
    """Builds graphs, and computes one at a time."""

    def __init__(self, header: Header, weights: Mapping[str, Tensor], threads: int, kept_graphs: int) -> None:
        self._metadata, self._weights = header.metadata, weights
        self._vocabulary_size = header.places["token_embd.weight"].rows
        self._width: int = header.metadata["bert.embedding_length"]
        self._layers: int = header.metadata["bert.block_count"]
        self._graph = lru_cache(kept_graphs)(self._new_graph)
        self._backend = _cpu_backend(threads)
        self._allocator = _new_allocator()

    def close(self) -> None:
        self._graph.cache_clear()
        ggml("ggml_gallocr_free", None, c_void_p)(self._allocator)
        ggml("ggml_backend_free", None, c_void_p)(self._backend)

    def encode(self, sequences: Sequence[Tokens]) -> Floats:
        graph = self._graph(sum(len(sequence.ids) for sequence in sequences), len(sequences) > 1)
        if graph.mask is not None:
            graph.mask.fill(-np.inf)
        spans, end = [], 0
        for sequence in sequences:
            spans.append(span := slice(end, end + len(sequence.ids)))
            end = span.stop
            graph.ids[span], graph.positions[span] = sequence.ids, np.arange(len(sequence.ids))
            if graph.mask is not None:
                graph.mask[span, span] = 0
        if graph.ids.max() >= self._vocabulary_size:
            raise BackendError("the model's tokenizer gives tokens that its weights do not have")
        if ggml("ggml_backend_graph_compute", c_int, c_void_p, c_void_p)(self._backend, graph.pointer):
            raise BackendError("llama.cpp could not encode")
        return np.array([self._pooled(graph.hidden[span]) for span in spans])

    def _pooled(self, hidden: Floats) -> Any:
        pooling = self._metadata["bert.pooling_type"]
        if pooling == PoolingType.MEAN:
            return hidden.sum(axis=0) / len(hidden)
        return hidden[0 if pooling == PoolingType.CLS else -1]

    def _new_graph(self, tokens: int, masked: bool) -> _Graph:
        size = _TENSORS_PER_LAYER * (self._layers + 1)
        with _building(size) as (memory, op):
            ids, positions = (op("new_tensor_2d", Type.I32, tokens, 1) for _ in range(2))
            mask = op("new_tensor_2d", Type.F16, tokens, tokens) if masked else None
            for each in filter(None, (ids, positions, mask)):
                ggml("ggml_set_input", None, c_void_p)(each)
            hidden, graph = self._forward(op, tokens, ids, positions, mask), op("new_graph_custom", size, False)
        ggml("ggml_build_forward_expand", None, c_void_p, c_void_p)(graph, hidden)
        self._allocate(graph)
        return _Graph(
            memory,
            graph,
            _view(ids, np.int32, tokens),
            _view(positions, np.int32, tokens),
            _view(mask, np.float16, tokens, tokens) if mask else None,
            _view(hidden, np.float32, tokens, self._width),
        )

    def _forward(
        self, op: Callable[..., Tensor], tokens: int, ids: Tensor, positions: Tensor, mask: Tensor | None
    ) -> Tensor:
        weights, width, heads = self._weights, self._width, self._metadata["bert.attention.head_count"]
        head, epsilon = width // heads, self._metadata["bert.attention.layer_norm_epsilon"]

        def linear(module: str, x: Tensor) -> Tensor:
            return op("add", op("mul_mat", weights[f"{module}.weight"], x), weights[f"{module}.bias"])

        def norm(module: str, x: Tensor) -> Tensor:
            return op("add", op("mul", op("norm", x, epsilon), weights[f"{module}.weight"]), weights[f"{module}.bias"])

        def attention(layer: str, x: Tensor) -> Tensor:
            by_head = (head, tokens, heads, 4 * width, 4 * head, 0)  # sizes, strides and offset
            qkv = [op("view_3d", linear(f"{layer}.{module}", x), *by_head) for module in _ATTENTION]
            return op("reshape_2d", op("flash_attn_ext", *qkv, mask, head**-0.5, 0, 0), width, tokens)

        x = op("get_rows", weights["token_embd.weight"], ids)
        if _TYPES in weights:
            x = op("add", x, op("view_1d", weights[_TYPES], width, 0))
        x = norm("token_embd_norm", op("add", x, op("get_rows", weights["position_embd.weight"], positions)))
        for layer in map("blk.{}".format, range(self._layers)):
            x = norm(f"{layer}.attn_output_norm", op("add", linear(f"{layer}.attn_output", attention(layer, x)), x))
            inner = op("gelu", linear(f"{layer}.ffn_up", x))
            x = norm(f"{layer}.layer_output_norm", op("add", linear(f"{layer}.ffn_down", inner), x))
        return x

    def _allocate(self, graph: int) -> None:
        """All graphs share one compute buffer, which moves when it grows."""
        buffer_size = ggml("ggml_gallocr_get_buffer_size", c_size_t, c_void_p, c_int)
        before = buffer_size(self._allocator, 0)
        allocated = ggml("ggml_gallocr_alloc_graph", c_bool, c_void_p, c_void_p)(self._allocator, graph)
        if buffer_size(self._allocator, 0) != before:
            self._graph.cache_clear()
        if not allocated:  # it has lost its buffer, but would still place a smaller graph there
            ggml("ggml_gallocr_free", None, c_void_p)(self._allocator)
            self._allocator = _new_allocator()
            raise BackendError("there is not enough memory to encode this")


class _MappedWeights(MappedFile):
    def __init__(self, path: Path, header: Header) -> None:
        super().__init__(path)
        place_at = ggml("ggml_backend_tensor_alloc", c_int, c_void_p, c_void_p, c_void_p)
        with _building(len(header.places)) as (memory, op):
            self.tensors = {
                name: op("new_tensor_2d", place.kind, header.shapes[name][-1], place.rows)
                for name, place in header.places.items()
            }
        for name, tensor in self.tensors.items():
            place_at(self.buffer, tensor, self.start + header.places[name].offset)
        self._memory = memory  # which the tensors' pointers do not keep alive


def _new_allocator() -> Any:
    return ggml("ggml_gallocr_new", c_void_p, c_void_p)(ggml("ggml_backend_cpu_buffer_type", c_void_p)())


def _cpu_backend(threads: int) -> int:
    device = ggml("ggml_backend_dev_by_type", c_void_p, c_int)(_CPU)
    backend: int = ggml("ggml_backend_dev_init", c_void_p, c_void_p, c_char_p)(device, None)
    registry = ggml("ggml_backend_dev_backend_reg", c_void_p, c_void_p)(device)
    look_up = ggml("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    ctypes.CFUNCTYPE(None, c_void_p, c_int)(look_up(registry, b"ggml_backend_set_n_threads"))(backend, threads)
    return backend


class _ContextParameters(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


@contextmanager
def _building(tensors: int) -> Iterator[tuple[NDArray[np.uint8], Callable[..., Tensor]]]:
    """An array, and a function that does one of `_OPERATIONS` in it. The results last as long as the array."""
    memory = np.empty(tensors * _TENSOR_BYTES, np.uint8)
    context = ggml("ggml_init", c_void_p, _ContextParameters)(_ContextParameters(len(memory), memory.ctypes.data, True))
    try:
        yield memory, lambda name, *arguments: _operation(name)(context, *arguments)
    finally:
        ggml("ggml_free", None, c_void_p)(context)


@cache
def _operation(name: str) -> Any:
    """It keeps the interpreter's lock, or each of a graph's hundreds of calls could wait for another thread."""
    prototype = ctypes.PYFUNCTYPE(c_void_p, c_void_p, *_OPERATIONS[name])
    return ctypes.cast(ggml(f"ggml_{name}", None), prototype)


def _view(tensor: Tensor, kind: type[np.generic], *shape: int) -> Any:
    address, size = ggml("ggml_get_data", c_void_p, c_void_p)(tensor), ggml("ggml_nbytes", c_size_t, c_void_p)(tensor)
    return np.ndarray(shape, kind, (ctypes.c_char * size).from_address(address))
