"""Asks llama.cpp what a model and a context take, by setting them up without allocating.

Its function for that returns a C++ map, so the sizes are read from its log, whose wording the pinned version fixes.
"""

import math
import re
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_void_p
from dataclasses import replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path

from rabbet._core.errors import ModelError
from rabbet._core.gguf_header import Header, read_header
from rabbet._runtimes.llama_cpp import disk_cache
from rabbet._runtimes.llama_cpp.context import Kernel, capacity_of, new_context
from rabbet._runtimes.llama_cpp.encoder_context import SLOTS, new_encoder_context
from rabbet._runtimes.llama_cpp.library import capture_log, ggml, llama, logged_bytes
from rabbet._runtimes.llama_cpp.machine import Gpu
from rabbet._runtimes.llama_cpp.mtmd import Encoder
from rabbet._runtimes.llama_cpp.plan import EXPERTS, HOST, Footprint, Placement
from rabbet._runtimes.llama_cpp.vision import read_tiling
from rabbet._runtimes.llama_cpp.weights import Weights, sample_digest

_EMBEDDINGS = re.compile(r"(per_layer_)?token_embd\.|position_embd\.|token_types\.")
_LAYER = re.compile(r"load_tensors: layer +\d+ assigned")
_UNUSED = re.compile(r"model has unused tensor (\S+)")
_CACHE_LAYER = re.compile(r"\w+[:,] layer +(\d+): dev = ")
_CACHE_SIZE = re.compile(r"\w+: size = +([\d.,]+) MiB")
# DeepSeek V4's compressor logs a size only if it is allocated. It has two float32 tensors of this shape in each layer.
_COMPRESSOR = re.compile(r"\w+: .* state = (\d+) x (\d+), streams = (\d+), rs_seq = (\d+)")
_COMPUTE = re.compile(r"\w+: +(\S+) compute buffer size = +([\d.,]+) MiB")


class Probe:
    """`identity` names the files. Results are cached under it, so that later loads need not ask."""

    def __init__(
        self, paths: Sequence[Path], identity: str, adapters: Sequence[Path] = (), *, mtp: bool = False
    ) -> None:
        self._paths, self._identity = paths, f"{identity} {sample_digest(adapters)}" if adapters else identity
        self._adapters = list(filter(None, map(read_header, adapters)))
        self._mtp = mtp
        self._footprints: dict[str, Footprint] = {}
        self._weights: Weights | None = None

    def footprint(
        self, kernel: Kernel, min_batch: int, placement: Placement, cells: int, rollback: int = 0
    ) -> Footprint:
        """It has no rollback unless the model is recurrent, and llama.cpp can roll that architecture back."""
        key = repr((self._identity, kernel, min_batch, placement, cells, rollback))
        return self._cached(key, partial(self._measure, kernel, min_batch, placement, cells, rollback))

    def encoder_footprint(self, placement: Placement, max_length: int, *, reranks: bool) -> Footprint:
        def measure() -> Footprint:
            weights = self._load(placement)
            with capture_log() as log:
                llama.llama_free(new_encoder_context(weights, max_length, 1, reranks=reranks))
            footprint = self._read(weights, log, SLOTS, (_COMPUTE,))
            outputs = 4 * max_length * llama.llama_model_n_embd_out(weights.pointer)
            return replace(footprint, compute={**footprint.compute, HOST: footprint.compute[HOST] + outputs})

        return self._cached(repr((self._identity, placement, max_length)), measure)

    def _cached(self, key: str, measure: Callable[[], Footprint]) -> Footprint:
        if key not in self._footprints:
            self._footprints[key] = disk_cache.cached("footprints", key, Footprint, measure)
        return self._footprints[key]

    def close(self) -> None:
        if self._weights:
            self._weights.close()
            self._weights = None

    def _measure(
        self, kernel: Kernel, min_batch: int, placement: Placement, cells: int, rollback: int = 0
    ) -> Footprint:
        weights = self._load(placement)
        weights.check_generates_text()
        capacity = capacity_of(weights, context=cells, cells=cells, rollback=rollback)
        with capture_log() as log:
            context = new_context(weights, capacity, kernel, 1, min_batch)
            rollback = llama.llama_n_rs_seq(context) if capacity.recurrent else 0
            llama.llama_free(context)
            if self._mtp:
                llama.llama_free(new_context(weights, capacity, kernel, 1, of_head=True))
        footprint = self._read(weights, log, capacity.slots, (_CACHE_LAYER, _CACHE_SIZE, _COMPUTE))
        extra = _adapter_compute(self._adapters, weights, max(capacity.batch, min_batch), capacity.outputs)
        compute = {device: size + extra for device, size in footprint.compute.items()}
        return replace(footprint, compute=compute, rollback=rollback)

    def _read(self, weights: Weights, log: list[str], slots: int, expected: Sequence[re.Pattern[str]]) -> Footprint:
        layers = sum(1 for line in weights.log if _LAYER.match(line))
        if not (layers and all(any(map(line.match, log)) for line in expected)):
            raise ModelError("this build of llama.cpp does not say what memory it needs; `rabbet install` replaces it")
        sizes, experts, embeddings, tied = self._tensor_sizes(weights, layers)
        return Footprint(
            weights=sizes,
            experts=experts,
            cache=_cache_by_layer(log, layers),
            embeddings=embeddings,
            tied=tied,
            compute=_compute_by_device(log, weights.placement),
            trained_context=llama.llama_model_n_ctx_train(weights.pointer) or 4096,
            slots=slots,
        )

    def _tensor_sizes(self, weights: Weights, layers: int) -> tuple[list[int], list[int], int, int]:
        """`Footprint`'s weights, experts, embeddings and tied."""
        unused = {found[1] for line in weights.log if (found := _UNUSED.match(line))}
        tensors = {
            name: size for header in self._headers for name, size in header.tensors.items() if name not in unused
        }
        tied = 0 if "output.weight" in tensors else tensors.get("token_embd.weight", 0)
        sizes, experts, embeddings = [0] * (layers - 1) + [tied], [0] * layers, 0
        # An adapter's matrices are named after the weight that they change, and go on its device.
        for name, size in [*tensors.items(), *(each for header in self._adapters for each in header.tensors.items())]:
            if _EMBEDDINGS.match(name):
                embeddings += size
                continue
            layer = min(int(block[1]), layers - 1) if (block := re.match(r"blk\.(\d+)\.", name)) else -1
            sizes[layer] += size
            experts[layer] += size if re.search(EXPERTS, name) else 0
        return sizes, experts, embeddings, tied

    def _load(self, placement: Placement) -> Weights:
        if self._weights and self._weights.placement == placement:
            return self._weights
        self.close()
        load = partial(Weights, self._paths, placement, allocate=False, mtp=self._mtp)
        try:
            self._weights = load(overrides=self._without_vocabulary())
        except ModelError:
            self._weights = load()
        return self._weights

    def _without_vocabulary(self) -> dict[str, str | int]:
        """The metadata that makes llama.cpp skip the vocabulary, which takes most of the time."""
        for header in self._headers:
            if size := header.array_lengths.get("tokenizer.ggml.tokens"):
                architecture = str(header.metadata.get("general.architecture"))[:64].encode("ascii", "ignore").decode()
                return {"tokenizer.ggml.model": "none", f"{architecture}.vocab_size": size}
        return {}

    @cached_property
    def _headers(self) -> list[Header]:
        return list(filter(None, map(read_header, self._paths)))


def projector_size(path: Path, gpu: Gpu | None) -> int:
    """With its compute buffer, for an image of the size that mtmd reserves for."""

    def measure() -> int:
        with capture_log() as log:
            Encoder(path, None, threads=1, on_gpu=gpu is not None, max_tokens=read_tiling(path).max_tokens).close()
        return sum(logged_bytes(found[2]) for found in map(_COMPUTE.match, log) if found)

    key = repr((version("llama-cpp-python"), sample_digest([path]), gpu))
    return path.stat().st_size + disk_cache.cached("projectors", key, int, measure)


def _adapter_compute(adapters: list[Header], weights: Weights, batch: int, outputs: int) -> int:
    """At most what an adapter adds to a compute buffer: the results of its two products for one weight, in float32.

    It is worked out, since llama.cpp reserves for an adapter only in a real pass.
    """
    experts, _ = weights.experts()
    sizes = (
        sum(shape[-2:]) * (outputs if name.startswith("output.") else batch) * (experts if len(shape) > 2 else 1)
        for header in adapters
        for name, shape in header.shapes.items()
        if name.endswith(".lora_b")
    )
    return 4 * max(sizes, default=0)


def _cache_by_layer(log: list[str], layers: int) -> list[int]:
    """A model has a cache for each kind of layer. Each lists its layers, and then its size."""
    sizes, members = [0] * layers, []
    for line in log:
        if found := _CACHE_LAYER.match(line):
            members.append(int(found[1]))
        elif found := _CACHE_SIZE.match(line):
            for layer in members:
                sizes[layer] += logged_bytes(found[1]) // len(members)
            members = []
        elif found := _COMPRESSOR.match(line):
            *shape, rollback = map(int, found.groups())
            for layer in members:
                sizes[layer] += 8 * math.prod(shape) * (1 + rollback)
            members = []
    return sizes


def _compute_by_device(log: list[str], placement: Placement) -> dict[str, int]:
    buffer_of, name_of = (
        ggml("ggml_backend_dev_buffer_type", c_void_p, c_void_p),
        ggml("ggml_backend_buft_name", c_char_p, c_void_p),
    )
    devices = {name_of(buffer_of(gpu.pointer)).decode(): gpu.name for gpu, _ in placement.runs}
    sizes = dict.fromkeys([HOST, *devices.values()], 0)
    for found in filter(None, map(_COMPUTE.match, log)):
        sizes[devices.get(found[1], HOST)] += logged_bytes(found[2])
    return sizes
