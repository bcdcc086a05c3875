"""How a llama.cpp context is set up."""

from dataclasses import dataclass
from typing import Any

from rabbet._core.arguments import CacheType
from rabbet._engine.kv.offload import BLOCK
from rabbet._engine.runtime import Capacity, Costs
from rabbet._runtimes.llama_cpp.errors import setup_error
from rabbet._runtimes.llama_cpp.library import create, llama, take_errors
from rabbet._runtimes.llama_cpp.weights import Weights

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


def capacity_of(weights: Weights, *, context: int, cells: int) -> Capacity:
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
        separate=separate,
    )


def context_parameters(capacity: Capacity, kernel: Kernel, threads: int, min_batch: int = 0) -> Any:
    batch = max(capacity.batch, min_batch)
    params = llama.llama_context_default_params()
    # An offloaded block is restored whole, and then trimmed.
    params.n_ctx = max(capacity.cells + BLOCK, batch) * (capacity.slots + 1 if capacity.separate else 1)
    params.n_batch = params.n_ubatch = batch
    params.n_outputs_max = capacity.outputs
    params.n_seq_max = capacity.slots + 1
    params.n_threads = params.n_threads_batch = threads
    params.type_k = _GGML_TYPES["bf16" if kernel.bf16_keys else kernel.cache_type]
    params.type_v = _GGML_TYPES[kernel.cache_type]
    params.kv_unified = not capacity.separate  # or the cells are divided among the slots, and none can be shared
    params.swa_full = False
    if not (kernel.flash or capacity.separate):
        params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    return params


def new_context(weights: Weights, params: Any) -> Any:
    take_errors()
    if context := create(llama.llama_init_from_model, weights.pointer, params, free=llama.llama_free):
        return context
    raise setup_error("cannot set up the cache", take_errors())
