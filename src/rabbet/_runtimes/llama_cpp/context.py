"""A llama.cpp context. Its asserts abort the process, so limits are checked before each call."""

import ctypes
import mmap
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from rabbet._core.errors import BackendError
from rabbet._engine.runtime import Capacity, Feed, Logits, State
from rabbet._runtimes.llama_cpp.layout import has_one_stream
from rabbet._runtimes.llama_cpp.library import llama, release_workers, take_errors
from rabbet._runtimes.llama_cpp.parameters import Kernel, context_parameters, new_context
from rabbet._runtimes.llama_cpp.weights import Weights


class Context:
    def __init__(self, weights: Weights, capacity: Capacity, kernel: Kernel, threads: int, min_batch: int = 0) -> None:
        self.capacity = capacity
        self._largest_batch = max(capacity.batch, min_batch)
        self._vocabulary_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(weights.pointer))
        self._context = new_context(weights, context_parameters(capacity, kernel, threads, min_batch))
        self._memory = llama.llama_get_memory(self._context)
        self._batch = llama.llama_batch_init(capacity.batch, 0, 1)
        self._shares_cells = has_one_stream(Context.save(self, 0))  # a subclass is not ready yet
        # llama.cpp tells a window's size, but not whether it slides or starts afresh at each multiple of that.
        self._chunked = weights.metadata("general.architecture") == "llama4"

    def decode(self, feeds: Sequence[Feed]) -> list[list[Logits]]:
        capacity, size = self.capacity, sum(len(feed.tokens) for feed in feeds)
        assert size <= capacity.batch and sum(len(feed.outputs) for feed in feeds) <= capacity.outputs
        scratch, filler = capacity.slots, [0] * (min(capacity.costs.padded(size), capacity.batch) - size)
        if not filler or capacity.recurrent or not self._shares_cells or feeds[0].slot == scratch:
            return self._decode(feeds)
        try:
            return self._decode([*feeds, Feed(scratch, 0, filler)])[:-1]
        finally:
            llama.llama_memory_seq_rm(self._memory, scratch, 0, -1)

    def rewind(self, slot: int, position: int) -> bool:
        if not llama.llama_memory_seq_rm(self._memory, slot, position, -1):
            return False
        window = self.capacity.window
        if not position or not window or self.capacity.recurrent:
            return True
        # Removal succeeds even when cells that the next token has to see are gone.
        first: int = llama.llama_memory_seq_pos_min(self._memory, slot)
        return 0 <= first <= (position - position % window if self._chunked else max(0, position - window + 1))

    def share(self, source: int, target: int, start: int, end: int) -> bool:
        if not self._shares_cells:
            # llama.cpp would put the copy off until the next pass, by when either sequence may have changed.
            return self.restore(target, self.save(source))
        if self.capacity.needs_checkpoints:
            start = end = -1  # some abort on a range, even one that holds everything
        llama.llama_memory_seq_cp(self._memory, source, target, start, end)
        # llama.cpp never recycles the cells of a window while they are shared, so the target gets its own.
        return not self.capacity.window or self.restore(target, self.save(source, checkpoint=True), checkpoint=True)

    def state_size(self, slot: int) -> int:
        return int(llama.llama_state_seq_get_size_ext(self._context, slot, 0))

    def save(self, slot: int, *, checkpoint: bool = False) -> State:
        flags = _state_flags(checkpoint)
        state = _new_state(llama.llama_state_seq_get_size_ext(self._context, slot, flags))
        if llama.llama_state_seq_get_data_ext(self._context, _address(state), len(state), slot, flags) != len(state):
            raise BackendError(f"llama.cpp could not save its state: {take_errors()}")
        return state

    def restore(self, slot: int, state: State, *, checkpoint: bool = False) -> bool:
        flags = _state_flags(checkpoint)
        if llama.llama_state_seq_set_data_ext(self._context, _address(state), len(state), slot, flags):
            return True
        take_errors()  # or they would be given as the cause of the next failure
        return False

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
