"""A llama.cpp context. Its asserts abort the process, so limits are checked before each call."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from rabbet._engine.parking import BLOCK
from rabbet._engine.pictures import Picture
from rabbet._engine.runtime import Capacity, Feed, Logits, State
from rabbet._errors import BackendError, ModelError, Unsupported
from rabbet._options import CacheType, LoadOptions
from rabbet._runtimes.library import create, free_gpu_memory, llama, take_errors
from rabbet._runtimes.plan import Shape, free_memory, layers_that_fit, plan_memory, usable_cores
from rabbet._runtimes.vision import Projector
from rabbet._runtimes.vocabulary import Tokenizer
from rabbet._runtimes.weights import Weights, sample_digest

_GGML_TYPES: dict[CacheType, int] = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8}
_MAX_OUTPUTS = 64


class LlamaRuntime:
    def __init__(self, paths: Sequence[Path], options: LoadOptions, projector: Path | None = None) -> None:
        model_bytes = sum(path.stat().st_size for path in paths)
        gpu_layers = _gpu_layers(paths, model_bytes, options.gpu_layers)
        with ExitStack() as resources:
            self.weights = Weights(paths, gpu_layers=gpu_layers)
            resources.callback(self.weights.close)
            _check_generates_text(self.weights, paths[0])
            tokenizer = Tokenizer(self.weights)
            resources.callback(tokenizer.close)
            self.vocabulary = tokenizer.vocabulary()
            self.threads = options.threads or usable_cores()
            self.projector: Projector | None = None
            if projector:
                self.projector = Projector(projector, self.weights, threads=self.threads, on_gpu=gpu_layers != 0)
                resources.callback(self.projector.close)
            self.cache_type = options.cache_type or "f16"
            # Now, since the files may be replaced or deleted while the model is loaded.
            files = sample_digest([*paths, *filter(None, [projector])])
            self.fingerprint = f"llama-cpp-python {version('llama-cpp-python')} {self.cache_type} {files}"
            self.capacity = _capacity(self.weights, options, self.cache_type, model_bytes, gpu_layers)
            self._largest_batch = max(self.capacity.batch, self.projector.min_batch if self.projector else 0)
            self._context = self._new_context()
            resources.callback(llama.llama_free, self._context)
            self._memory = llama.llama_get_memory(self._context)
            self._batch = llama.llama_batch_init(self.capacity.batch, 0, 1)
            resources.callback(llama.llama_batch_free, self._batch)
            self._resources = resources.pop_all()

    def read_picture(self, slot: int, position: int, picture: Picture) -> None:
        assert self.projector
        self.projector.read(self._context, slot, position, picture, self._largest_batch)

    def decode(self, feeds: Sequence[Feed]) -> list[list[Logits]]:
        batch, size = self._batch, 0
        assert sum(len(feed.tokens) for feed in feeds) <= self.capacity.batch
        assert sum(len(feed.outputs) for feed in feeds) <= self.capacity.outputs
        wanted = []
        for feed in feeds:
            wanted.append([size + index for index in feed.outputs])
            for index, token in enumerate(feed.tokens):
                batch.token[size], batch.pos[size] = token, feed.position + index
                batch.n_seq_id[size], batch.seq_id[size][0], batch.logits[size] = 1, feed.slot, index in feed.outputs
                size += 1
        batch.n_tokens = size
        if code := llama.llama_decode(self._context, batch):
            raise BackendError(f"llama.cpp could not decode: {'its cache is full' if code == 1 else take_errors()}")
        return [[self._logits(index) for index in indexes] for indexes in wanted]

    def rewind(self, slot: int, position: int) -> bool:
        if not llama.llama_memory_seq_rm(self._memory, slot, position, -1):
            return False
        if not position or not self.capacity.window or self.capacity.recurrent:
            return True
        # Removal succeeds even when cells that the next token has to see are gone.
        first: int = llama.llama_memory_seq_pos_min(self._memory, slot)
        return 0 <= first <= max(0, position - self.capacity.window + 1)

    def share(self, source: int, target: int, start: int, end: int) -> None:
        llama.llama_memory_seq_cp(self._memory, source, target, start, end)
        # llama.cpp never recycles the cells of a window while they are shared, so the target gets its own.
        if self.capacity.window and not self.restore(target, self.save(source, checkpoint=True), checkpoint=True):
            self.rewind(target, 0)

    def save(self, slot: int, *, checkpoint: bool = False) -> State:
        flags = _state_flags(checkpoint)
        state = np.empty(llama.llama_state_seq_get_size_ext(self._context, slot, flags), np.uint8)
        if llama.llama_state_seq_get_data_ext(self._context, _address(state), len(state), slot, flags) != len(state):
            raise BackendError(f"llama.cpp could not save its state: {take_errors()}")
        return state

    def restore(self, slot: int, state: State, *, checkpoint: bool = False) -> bool:
        flags = _state_flags(checkpoint)
        return bool(llama.llama_state_seq_set_data_ext(self._context, _address(state), len(state), slot, flags))

    def warm_up(self) -> None:
        size, scratch = min(self.capacity.outputs, self.capacity.context), self.capacity.slots
        self.decode([Feed(scratch, 0, [0] * size, range(size))])
        self.rewind(scratch, 0)

    def close(self) -> None:
        self._resources.close()

    def _logits(self, index: int) -> Logits:
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, index), (len(self.vocabulary.pieces),))

    def _new_context(self) -> Any:
        capacity = self.capacity
        params = llama.llama_context_default_params()
        # A parked block is restored whole, and then trimmed.
        params.n_ctx = max(capacity.cells + BLOCK, self._largest_batch)
        params.n_batch = params.n_ubatch = self._largest_batch
        params.n_outputs_max = capacity.outputs
        params.n_seq_max = capacity.slots + 1
        params.n_threads = params.n_threads_batch = self.threads
        params.type_k = params.type_v = _GGML_TYPES[self.cache_type]
        params.kv_unified = True  # or the cells would be divided among the slots, and none could be shared
        params.swa_full = False
        if self.cache_type == "f32":
            params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        take_errors()
        if context := create(llama.llama_init_from_model, self.weights.pointer, params, free=llama.llama_free):
            return context
        raise ModelError(f"cannot set up a {self.cache_type} cache of {capacity.cells} tokens: {take_errors()}")


def _gpu_layers(paths: Sequence[Path], model_bytes: int, asked: int | None) -> int:
    free = free_gpu_memory()
    if asked and not free:
        raise Unsupported("gpu_layers is set, but this build of llama.cpp sees no GPU; the README lists GPU builds")
    if asked is not None or not free:
        return asked or 0
    header = Weights(paths, vocabulary_only=True)
    layers = header.dimension("block_count")
    header.close()
    return layers_that_fit(layers, model_bytes, free)


def _check_generates_text(weights: Weights, path: Path) -> None:
    architecture = weights.metadata("general.architecture")
    causal = weights.metadata(f"{architecture}.attention.causal") != "false"
    if llama.llama_model_has_encoder(weights.pointer) or llama.llama_model_is_diffusion(weights.pointer) or not causal:
        raise ModelError(f"{path} is a {architecture} model, which does not write text token by token")


def _capacity(
    weights: Weights, options: LoadOptions, cache_type: CacheType, model_bytes: int, gpu_layers: int
) -> Capacity:
    model = weights.pointer
    recurrent = llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model)
    window = llama.llama_model_n_swa(model)
    slots = 4 if recurrent or window else 16  # there each slot costs memory, used or not
    on_gpu, layers = gpu_layers != 0, llama.llama_model_n_layer(model)
    # Mapped weights count as free memory, but a cache that took their place would make them page.
    mapped = 0 if gpu_layers < 0 else model_bytes * max(layers - gpu_layers, 0) // layers
    free = free_memory() if mapped else free_gpu_memory()
    shape = replace(_shape(weights), exact=not recurrent and not window)
    plan = plan_memory(shape, options, cache_type, slots=slots, free=free, mapped=mapped)
    return Capacity(
        context=plan.context,
        cells=plan.cells,
        parking=plan.parking,
        fleeting=plan.fleeting,
        slots=slots,
        # A CPU gains little from a larger batch, and a small one keeps cancelling quick.
        batch=512 if on_gpu else 128,
        outputs=_MAX_OUTPUTS,
        draft_cost=0.05 if on_gpu else 0.35,
        window=window,
        recurrent=recurrent,
    )


def _shape(weights: Weights) -> Shape:
    """Counts every layer as full attention, which overstates hybrid and sliding-window models."""
    model = weights.pointer
    heads = max(llama.llama_model_n_head(model), 1)
    usual_width = llama.llama_model_n_embd(model) // heads
    widths = [weights.dimension(f"attention.{part}_length") or usual_width for part in ("key", "value")]
    per_layer = (
        0 if llama.llama_model_is_recurrent(model) else (llama.llama_model_n_head_kv(model) or heads) * sum(widths)
    )
    return Shape(
        trained_context=llama.llama_model_n_ctx_train(model) or 4096,
        values_per_token=per_layer * llama.llama_model_n_layer(model),
    )


def _state_flags(checkpoint: bool) -> int:
    return llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if checkpoint else 0


def _address(state: State) -> Any:
    return state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
