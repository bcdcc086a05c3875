"""Sets up the llama.cpp context of an embedding model or a reranker."""

from typing import Any

from rabbet._runtimes.llama_cpp.library import create, llama, setup_error, take_errors
from rabbet._runtimes.llama_cpp.weights import Weights

SLOTS = 32
# Attention runs over a whole pass, rounded up to 256 tokens, and masks what belongs to other sequences.
# So on a CPU a pass of that size is the cheapest: a larger one only adds to what is masked.
_CPU_BATCH, _GPU_BATCH = 256, 2048


def batch_size(weights: Weights) -> int:
    return _GPU_BATCH if weights.placement.runs else _CPU_BATCH


def new_encoder_context(weights: Weights, max_length: int, threads: int, *, reranks: bool) -> Any:
    params = llama.llama_context_default_params()
    # llama.cpp pools within one pass, so no sequence may be split.
    params.n_ctx = params.n_batch = params.n_ubatch = max(max_length, batch_size(weights))
    params.n_seq_max = SLOTS
    params.n_threads = params.n_threads_batch = threads
    params.embeddings = params.kv_unified = True
    if reranks:
        params.pooling_type = llama.LLAMA_POOLING_TYPE_RANK
    if context := create(llama.llama_init_from_model, weights.pointer, params, free=llama.llama_free):
        return context
    raise setup_error("cannot set up the model's buffers", take_errors())
