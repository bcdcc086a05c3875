"""A llama.cpp context. Its asserts abort the process, so limits are checked before each call."""

import ctypes
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from rabbet._engine.parking import BLOCK
from rabbet._engine.runtime import Capacity, Feed, Logits, State
from rabbet._errors import BackendError, ModelError
from rabbet._options import CacheType
from rabbet._runtimes.library import create, llama, release_workers, take_errors
from rabbet._runtimes.weights import Weights

_GGML_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}


@dataclass(frozen=True)
class Kernel:
    """How attention is computed."""

    cache_type: CacheType
    flash: bool  # where the device has it
    bf16_keys: bool = False  # in place of f16, which on a CPU misses the fast matrix product

    def __str__(self) -> str:
        return f"{'flash' if self.flash else 'plain'}, {self.cache_type}{' with bf16 keys' * self.bf16_keys}"


class Context:
    def __init__(self, weights: Weights, capacity: Capacity, kernel: Kernel, threads: int, min_batch: int = 0) -> None:
        self.capacity = capacity
        self._largest_batch = max(capacity.batch, min_batch)
        self._vocabulary_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(weights.pointer))
        self._context = self._new_context(weights, kernel, threads)
        self._memory = llama.llama_get_memory(self._context)
        self._batch = llama.llama_batch_init(capacity.batch, 0, 1)

    def decode(self, feeds: Sequence[Feed]) -> list[list[Logits]]:
        capacity, size = self.capacity, sum(len(feed.tokens) for feed in feeds)
        assert size <= capacity.batch and sum(len(feed.outputs) for feed in feeds) <= capacity.outputs
        scratch, filler = capacity.slots, [0] * (min(capacity.costs.padded(size), capacity.batch) - size)
        if not filler or capacity.recurrent or feeds[0].slot == scratch:
            return self._decode(feeds)
        try:
            return self._decode([*feeds, Feed(scratch, 0, filler)])[:-1]
        finally:
            llama.llama_memory_seq_rm(self._memory, scratch, 0, -1)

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
        state = _new_state(llama.llama_state_seq_get_size_ext(self._context, slot, flags))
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

    def rest(self) -> None:
        release_workers()

    def close(self) -> None:
        if self._context:
            llama.llama_batch_free(self._batch)
            llama.llama_free(self._context)
            self._context = None

    def _decode(self, feeds: Sequence[Feed]) -> list[list[Logits]]:
        batch, size = self._batch, 0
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

    def _logits(self, index: int) -> Logits:
        return _floats_at(
            ctypes.addressof(llama.llama_get_logits_ith(self._context, index).contents), self._vocabulary_size
        )

    def _new_context(self, weights: Weights, kernel: Kernel, threads: int) -> Any:
        capacity = self.capacity
        params = llama.llama_context_default_params()
        # A parked block is restored whole, and then trimmed.
        params.n_ctx = max(capacity.cells + BLOCK, self._largest_batch)
        params.n_batch = params.n_ubatch = self._largest_batch
        params.n_outputs_max = capacity.outputs
        params.n_seq_max = capacity.slots + 1
        params.n_threads = params.n_threads_batch = threads
        params.type_k = _GGML_TYPES["bf16" if kernel.bf16_keys else kernel.cache_type]
        params.type_v = _GGML_TYPES[kernel.cache_type]
        params.kv_unified = True  # or the cells would be divided among the slots, and none could be shared
        params.swa_full = False
        if not kernel.flash:
            params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        take_errors()
        if context := create(llama.llama_init_from_model, weights.pointer, params, free=llama.llama_free):
            return context
        raise ModelError(f"cannot set up a {kernel.cache_type} cache of {capacity.cells} tokens: {take_errors()}")


@lru_cache(maxsize=256)
def _floats_at(address: int, count: int) -> Logits:
    """A view, which is slow to make. Each pass puts its logits in the same places."""
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


def _new_state(size: int) -> State:
    """In pages of its own, which go back to the system as soon as the cache drops it. The heap would keep them."""
    return np.frombuffer(mmap.mmap(-1, size or 1, access=mmap.ACCESS_COPY), np.uint8, size)


def _state_flags(checkpoint: bool) -> int:
    return llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if checkpoint else 0


def _address(state: State) -> Any:
    return state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
