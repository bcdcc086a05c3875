"""Asks llama.cpp what a model and a context take, by setting them up without allocating.

Its function for that returns a C++ map, so the sizes are read from its log, whose wording the pinned version fixes.
"""

import ctypes
import os
import re
from collections.abc import Sequence
from ctypes import c_char_p, c_int64, c_size_t, c_void_p
from dataclasses import asdict
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from rabbet._core.errors import ModelError
from rabbet._runtimes.llama_cpp import records
from rabbet._runtimes.llama_cpp.framing import read_framing
from rabbet._runtimes.llama_cpp.library import ggml, llama, recording
from rabbet._runtimes.llama_cpp.machine import Gpu
from rabbet._runtimes.llama_cpp.measure import Tuning
from rabbet._runtimes.llama_cpp.mtmd import encoding_log
from rabbet._runtimes.llama_cpp.parameters import capacity_of, context_parameters, new_context
from rabbet._runtimes.llama_cpp.placement import EXPERTS, HOST, Footprint, Placement
from rabbet._runtimes.llama_cpp.weights import Weights, sample_digest

_MIB = 1 << 20
_EMBEDDINGS = re.compile(r"(per_layer_)?token_embd\.|position_embd\.|token_types\.")
_LAYER = re.compile(r"load_tensors: layer +\d+ assigned")
_UNUSED = re.compile(r"model has unused tensor (\S+)")
_CACHE_LAYER = re.compile(r"\w+[:,] layer +(\d+): dev = ")
_CACHE_SIZE = re.compile(r"\w+:(?: .* layers = \d+,)? size = +([\d.,]+) MiB")
_COMPUTE = re.compile(r"\w+: +(\S+) compute buffer size = +([\d.,]+) MiB")


class _GgufParameters(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", c_void_p))


class Probe:
    """`identity` names the files. Answers are kept under it, so that later loads need not ask."""

    def __init__(self, paths: Sequence[Path], identity: str) -> None:
        self._paths, self._identity = paths, identity
        self._answers: dict[str, Footprint | None] = {}
        self._weights: Weights | None = None
        self._log: list[str] = []  # of loading those

    def footprint(self, tuning: Tuning, min_batch: int, placement: Placement, cells: int) -> Footprint:
        question = repr((self._identity, tuning.kernel, max(tuning.batch, min_batch), placement, cells))
        if not (answer := self._answers.get(question) or records.read("footprints", question, Footprint)):
            answer = self._measure(tuning, min_batch, placement, cells)
            records.write("footprints", question, asdict(answer))
        self._answers[question] = answer
        return answer

    def close(self) -> None:
        if self._weights:
            self._weights.close()
            self._weights = None

    def _measure(self, tuning: Tuning, min_batch: int, placement: Placement, cells: int) -> Footprint:
        weights = self._load(placement)
        capacity = capacity_of(weights, context=cells, cells=cells, batch=tuning.batch, costs=tuning.costs)
        with recording() as log:
            llama.llama_free(new_context(weights, context_parameters(capacity, tuning.kernel, 1, min_batch)))
        layers = sum(1 for line in self._log if _LAYER.match(line))
        if not (layers and all(any(map(line.match, log)) for line in (_CACHE_LAYER, _CACHE_SIZE, _COMPUTE))):
            raise ModelError("this build of llama.cpp does not say what memory it needs; `rabbet install` replaces it")
        unused = {found[1] for line in self._log if (found := _UNUSED.match(line))}
        tensors = {name: size for name, size in self._header[0].items() if name not in unused}
        tied = 0 if "output.weight" in tensors else tensors.get("token_embd.weight", 0)
        sizes, experts, embeddings = [0] * (layers - 1) + [tied], [0] * layers, 0
        for name, size in tensors.items():
            if _EMBEDDINGS.match(name):
                embeddings += size
                continue
            layer = min(int(block[1]), layers - 1) if (block := re.match(r"blk\.(\d+)\.", name)) else -1
            sizes[layer] += size
            experts[layer] += size if re.search(EXPERTS, name) else 0
        return Footprint(
            weights=sizes,
            experts=experts,
            cache=_cache(log, layers),
            embeddings=embeddings,
            tied=tied,
            compute=_compute(log, placement),
            trained_context=llama.llama_model_n_ctx_train(weights.pointer) or 4096,
            slots=capacity.slots,
        )

    def _load(self, placement: Placement) -> Weights:
        if self._weights and self._weights.placement == placement:
            return self._weights
        self.close()
        with recording() as self._log:
            try:  # without the vocabulary, which takes most of the time
                self._weights = Weights(self._paths, placement, allocate=False, overrides=self._header[1])
            except ModelError:
                self._log.clear()
                self._weights = Weights(self._paths, placement, allocate=False)
        self._weights.check_generates_text()
        return self._weights

    @cached_property
    def _header(self) -> tuple[dict[str, int], dict[str, str | int]]:
        """Each tensor's size, and the metadata that makes llama.cpp skip the vocabulary."""
        tensors: dict[str, int] = {}
        overrides: dict[str, str | int] = {}
        for path in self._paths:
            open_file = ggml("gguf_init_from_file", c_void_p, c_char_p, _GgufParameters)
            if not (file := open_file(os.fsencode(path), _GgufParameters(no_alloc=True))):
                continue  # loading will say why
            for index in range(ggml("gguf_get_n_tensors", c_int64, c_void_p)(file)):
                name = ggml("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)(file, index).decode(errors="replace")
                tensors[name] = ggml("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)(file, index)
            overrides = overrides or _without_vocabulary(file)
            ggml("gguf_free", None, c_void_p)(file)
        return tensors, overrides


def projector_size(path: Path, gpu: Gpu | None) -> int:
    """With its compute buffer, for an image of the size that mtmd reserves for."""
    max_tokens = read_framing(path).max_tokens
    question = repr((version("llama-cpp-python"), sample_digest([path]), gpu))
    answer: dict[str, int] | None = records.read("projectors", question, dict)
    if not answer:
        log = encoding_log(path, on_gpu=gpu is not None, max_tokens=max_tokens)
        answer = {"compute": sum(_bytes(found[2]) for found in map(_COMPUTE.match, log) if found)}
        records.write("projectors", question, answer)
    return path.stat().st_size + answer["compute"]


def _without_vocabulary(file: int) -> dict[str, str | int]:
    find, kind = (
        ggml("gguf_find_key", c_int64, c_void_p, c_char_p),
        ggml("gguf_get_kv_type", ctypes.c_int, c_void_p, c_int64),
    )
    name, tokens, string, array = find(file, b"general.architecture"), find(file, b"tokenizer.ggml.tokens"), 8, 9
    if min(name, tokens) < 0 or (kind(file, name), kind(file, tokens)) != (string, array):
        return {}
    architecture = ggml("gguf_get_val_str", c_char_p, c_void_p, c_int64)(file, name)[:64].decode("ascii", "ignore")
    count = ggml("gguf_get_arr_n", c_size_t, c_void_p, c_int64)(file, tokens)
    return {"tokenizer.ggml.model": "none", f"{architecture}.vocab_size": count}


def _cache(log: list[str], layers: int) -> list[int]:
    """A model has a cache for each kind of layer. Each lists its layers, and then its size."""
    sizes, members = [0] * layers, []
    for line in log:
        if found := _CACHE_LAYER.match(line):
            members.append(int(found[1]))
        elif found := _CACHE_SIZE.match(line):
            for layer in members:
                sizes[layer] += _bytes(found[1]) // len(members)
            members = []
    return sizes


def _compute(log: list[str], placement: Placement) -> dict[str, int]:
    buffer_of, name_of = (
        ggml("ggml_backend_dev_buffer_type", c_void_p, c_void_p),
        ggml("ggml_backend_buft_name", c_char_p, c_void_p),
    )
    devices = {name_of(buffer_of(gpu.pointer)).decode(): gpu.name for gpu, _ in placement.runs}
    sizes = dict.fromkeys([HOST, *devices.values()], 0)
    for found in filter(None, map(_COMPUTE.match, log)):
        sizes[devices.get(found[1], HOST)] += _bytes(found[2])
    return sizes


def _bytes(mebibytes: str) -> int:
    """C writes a decimal comma if the program has set such a locale."""
    return round(float(mebibytes.replace(",", ".")) * _MIB)
