"""A llama.cpp context: its setup, forward passes, and the KV cache that they fill."""

import ctypes
import mmap
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rabbet._core.arguments import CacheType
from rabbet._core.errors import BackendError, ModelError
from rabbet._engine.kv.offload import BLOCK
from rabbet._engine.runtime import Capacity, Costs, Feed, Logits, State
from rabbet._runtimes.llama_cpp.lazy_clear import clearing_lazily
from rabbet._runtimes.llama_cpp.library import capture_log, create, llama, release_workers, setup_error, take_errors
from rabbet._runtimes.llama_cpp.memory_views import logits_of
from rabbet._runtimes.llama_cpp.mtp import Head
from rabbet._runtimes.llama_cpp.weights import Weights

_KV_STREAMS = re.compile(r"llama_kv_cache: size = .*/(\d+) seqs")
_CPU_BATCH, _GPU_BATCH = 128, 512  # on a CPU a larger one makes no token cheaper, and other requests wait longer
_CPU_COSTS, _GPU_COSTS = Costs.linear(0.3, 0.04), Costs.linear(0.03, 0.005)
_MAX_OUTPUTS = 64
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
    """Implements the engine's `Runtime`, which documents the methods. A slot is one of llama.cpp's sequence ids."""

    def __init__(self, weights: Weights, capacity: Capacity, kernel: Kernel, threads: int, min_batch: int = 0) -> None:
        self.weights, self.capacity = weights, capacity
        with capture_log() as log, clearing_lazily():
            self._context = new_context(weights, capacity, kernel, threads, min_batch)
        self._memory = llama.llama_get_memory(self._context)
        self._batch = llama.llama_batch_init(capacity.batch, 0, 1)
        self._vocabulary_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(weights.pointer))
        self._saved_sizes: dict[int, int] = {}  # of the saved states that are still in use
        self._rewindable: set[int] = set()  # slots whose earlier recurrent states are those of their last feed
        # llama.cpp reports a window's size, but not whether it slides or starts afresh at each multiple of that.
        self._chunked = weights.metadata("general.architecture") == "llama4"
        self._unified = _has_unified_cache(weights, log)
        self.head: Head | None = None
        try:
            if not self._unified and not capacity.needs_checkpoints:  # only whole sequences could be shared
                raise ModelError("this build of llama.cpp does not say that chats can share its cache")
            if weights.mtp:
                with clearing_lazily():
                    context = new_context(weights, capacity, kernel, threads, of_head=True)
                self.head = Head(context, self._context, weights)
        except BaseException:
            Context.close(self)
            raise

    def decode(self, feeds: Sequence[Feed]) -> list[list[Logits]]:
        drafted = [feed for feed in feeds if len(feed.outputs) > 1 and len(feed.tokens) <= self.capacity.rollback + 1]
        if not drafted or len(feeds) == 1:
            return self._forward(feeds)
        # To run sequences together llama.cpp moves their recurrent states about, and leaves the earlier ones behind.
        # So drafts run last, and alone.
        logits = {}
        for group in filter(None, [[feed for feed in feeds if feed not in drafted], *([feed] for feed in drafted)]):
            for feed, rows in zip(group, self._forward(group), strict=True):
                logits[feed.slot] = [row.copy() for row in rows]
        return [logits[feed.slot] for feed in feeds]

    def _forward(self, feeds: Sequence[Feed]) -> list[list[Logits]]:
        # Over either limit, llama.cpp would abort the process.
        assert sum(len(feed.tokens) for feed in feeds) <= self.capacity.batch
        assert sum(len(feed.outputs) for feed in feeds) <= self.capacity.outputs
        batch, size, rows = self._batch, 0, []
        for feed in feeds:
            rows.append([size + index for index in feed.outputs])
            for index, token in enumerate(feed.tokens):
                batch.token[size], batch.pos[size] = token, feed.position + index
                batch.n_seq_id[size], batch.seq_id[size][0], batch.logits[size] = 1, feed.slot, index in feed.outputs
                size += 1
        batch.n_tokens = size
        self.weights.use_layout_for(size)
        if len(feeds) > 1 or self.capacity.window:
            self._rewindable.clear()
        if len(feeds) == 1:
            self._rewindable.add(feeds[0].slot)
        if code := llama.llama_decode(self._context, batch):
            raise BackendError(f"llama.cpp could not decode: {'its cache is full' if code == 1 else take_errors()}")
        if self.head:
            self.head.follow(feeds)
        return [[logits_of(self._context, row, self._vocabulary_size) for row in each] for each in rows]

    def rewind(self, slot: int, position: int) -> bool:
        # llama.cpp would also go back to recurrent states that are stale, or another sequence's.
        is_stale = self.capacity.recurrent and slot not in self._rewindable
        if is_stale and 0 < position <= llama.llama_memory_seq_pos_max(self._memory, slot):
            return False
        self._rewindable.discard(slot)
        if not llama.llama_memory_seq_rm(self._memory, slot, position, -1):
            return False
        if self.head:
            self.head.rewind(slot, position)
        window = self.capacity.window
        if not position or not window or self.capacity.recurrent:
            return True
        # With a sliding window, removal succeeds even when cells that the next token attends to are gone.
        first_kept: int = llama.llama_memory_seq_pos_min(self._memory, slot)
        first_needed = position - position % window if self._chunked else max(0, position - window + 1)
        return 0 <= first_kept <= first_needed

    def share(self, source: int, target: int, start: int, end: int) -> bool:
        if not self._unified:
            # llama.cpp would put the copy off until the next pass, by when either sequence may have changed.
            return self.restore(target, self.save(source))
        if self.capacity.needs_checkpoints:
            start = end = -1  # some models abort on a range, even one that holds everything
        llama.llama_memory_seq_cp(self._memory, source, target, start, end)
        if self.head:
            self.head.share(source, target, start, end)
        # llama.cpp never recycles the cells of a window while they are shared, and shares recurrent state as it was
        # before a rewind. So the target gets its own.
        copies = self.capacity.window or self.capacity.rollback
        return not copies or self.restore(target, self.save(source, checkpoint=True), checkpoint=True)

    def state_size(self, slot: int) -> int:
        return sum(llama.llama_state_seq_get_size_ext(context, slot, 0) for context in self._saved_contexts(False))

    def save(self, slot: int, *, checkpoint: bool = False) -> State:
        """The bytes are in llama.cpp's private layout, so nothing but `restore` may interpret them."""
        flags, contexts = _state_flags(checkpoint), self._saved_contexts(checkpoint)
        sizes = [llama.llama_state_seq_get_size_ext(context, slot, flags) for context in contexts]
        rest = state = self._new_state(sum(sizes))
        for context, size in zip(contexts, sizes, strict=True):
            if llama.llama_state_seq_get_data_ext(context, _address(rest), size, slot, flags) != size:
                raise BackendError(f"llama.cpp could not save its state: {take_errors()}")
            rest = rest[size:]
        return state

    def _saved_contexts(self, checkpoint: bool) -> list[Any]:
        """Those whose states are saved, one after the other. A head overwrites nothing, so no checkpoint has it."""
        return [self._context, self.head.context] if self.head and not checkpoint else [self._context]

    def _new_state(self, size: int) -> State:
        """In pages of its own, which go back to the system as soon as it is dropped. The heap would keep them."""
        pages = mmap.mmap(-1, size or 1, access=mmap.ACCESS_COPY)
        self._saved_sizes[id(pages)] = size
        weakref.finalize(pages, self._saved_sizes.pop, id(pages))
        return np.frombuffer(pages, np.uint8, size)

    def saved_bytes(self) -> int:
        """What saved states take now, for the memory budget. Any thread may ask."""
        return sum(self._saved_sizes.copy().values())

    def restore(self, slot: int, state: State, *, checkpoint: bool = False) -> bool:
        flags = _state_flags(checkpoint)
        if self.head and not checkpoint:
            self.head.rewind(slot, 0)
        for context in self._saved_contexts(checkpoint):
            if not (read := llama.llama_state_seq_set_data_ext(context, _address(state), len(state), slot, flags)):
                take_errors()  # or they would be given as the cause of the next failure
                return False
            state = state[read:]
        return True

    def warm_up(self) -> None:
        size, scratch = min(self.capacity.outputs, self.capacity.context), self.capacity.slots
        self.decode([Feed(scratch, 0, [0] * size, range(size))])
        self.rewind(scratch, 0)

    def rest(self) -> None:
        release_workers()

    def close(self) -> None:
        if self._context:
            if self.head:
                self.head.close()
            llama.llama_batch_free(self._batch)
            llama.llama_free(self._context)
            self._context = None


def capacity_of(weights: Weights, *, context: int, cells: int, rollback: int = 0) -> Capacity:
    """Without room for offloading, and with typical costs."""
    model, on_gpu = weights.pointer, bool(weights.placement.runs)
    recurrent = llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model)
    window = llama.llama_model_n_swa(model)
    # With a unified cache or without flash attention, llama.cpp would silently make its sparse attention dense.
    separate = weights.metadata("general.architecture") == "minimax-m3"
    return Capacity(
        context=context,
        cells=cells,
        offload_budget=0,
        slots=4 if recurrent or window or separate else 16,  # there each slot costs memory, used or not
        batch=_GPU_BATCH if on_gpu else _CPU_BATCH,
        outputs=_MAX_OUTPUTS,
        costs=_GPU_COSTS if on_gpu else _CPU_COSTS,
        window=window,
        recurrent=recurrent,
        rollback=rollback,
        separate=separate,
    )


def new_context(
    weights: Weights, capacity: Capacity, kernel: Kernel, threads: int, min_batch: int = 0, *, of_head: bool = False
) -> Any:
    batch = max(capacity.batch, min_batch)
    params = llama.llama_context_default_params()
    # An offloaded block is restored whole, and then trimmed.
    params.n_ctx = max(capacity.cells + BLOCK, batch) * (capacity.slots + 1 if capacity.separate else 1)
    params.n_batch = params.n_ubatch = batch
    params.n_outputs_max = capacity.outputs
    params.n_seq_max = capacity.slots + 1
    params.n_rs_seq = capacity.rollback
    if of_head:
        params.ctx_type, params.n_rs_seq, params.n_outputs_max = llama.LLAMA_CONTEXT_TYPE_MTP, 0, params.n_seq_max
    params.n_threads = params.n_threads_batch = threads
    params.type_k = _GGML_TYPES["bf16" if kernel.bf16_keys else kernel.cache_type]
    params.type_v = _GGML_TYPES[kernel.cache_type]
    params.kv_unified = not capacity.separate  # or the cells are divided among the slots, and none can be shared
    params.swa_full = False
    if not (kernel.flash or capacity.separate):
        params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    if context := create(llama.llama_init_from_model, weights.pointer, params, free=llama.llama_free):
        return context
    raise setup_error("cannot set up the cache", take_errors())


def _has_unified_cache(weights: Weights, log: list[str]) -> bool:
    """Whether sequences can share cells. DeepSeek V4 ignores `kv_unified`, and only the log says so."""
    streams = {found[1] for found in map(_KV_STREAMS.match, log) if found}
    return streams == {"1"} or bool(llama.llama_model_is_recurrent(weights.pointer))


def _state_flags(checkpoint: bool) -> int:
    return llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if checkpoint else 0


def _address(state: State) -> Any:
    return state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
