"""The fastest that this CPU runs a model, timed on llama.cpp's forward passes with nothing around them."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from rabbet._engine.runtime import Feed
from rabbet._runtimes.llama_cpp.context import Context, Kernel, capacity_of
from rabbet._runtimes.llama_cpp.library import llama
from rabbet._runtimes.llama_cpp.weights import Weights

PROMPT, PROMPTS, PASSES = 128, 2, 8
READ_BYTES, READS = 1 << 30, 5


def measure(gguf: Path, threads: int) -> dict[str, float]:
    """Each time is the least, with the weights repacked or not and with flash attention or without."""
    prompt_token = one_pass = float("inf")
    for repack in (True, False):
        with closing(Weights([gguf], repack=repack)) as weights:
            size = llama.llama_model_size(weights.pointer)
            capacity = capacity_of(weights, context=2 * PROMPT, cells=2 * PROMPT)
            for flash in (True, False):
                with closing(Context(weights, capacity, Kernel("f16", flash), threads)) as context:
                    one_pass = min(one_pass, *(pass_seconds(context, 1) for _ in range(PASSES)))
                    prompt_token = min(prompt_token, *(pass_seconds(context, PROMPT) / PROMPT for _ in range(PROMPTS)))
    return {
        "prompt_token_ms": round(1000 * prompt_token, 3),
        "pass_ms": round(1000 * one_pass, 3),
        "weights_gb": round(size / 1e9, 3),
        "pass_gb_per_s": round(size / one_pass / 1e9, 1),
        "read_gb_per_s": round(READ_BYTES / read_seconds(threads) / 1e9, 1),
    }


def pass_seconds(context: Context, tokens: int) -> float:
    began = time.perf_counter()
    context.decode([Feed(0, 0, range(tokens), [tokens - 1])])
    seconds = time.perf_counter() - began
    context.rewind(0, 0)
    return seconds


def read_seconds(threads: int) -> float:
    """numpy finds a maximum with vector instructions and without the GIL, so memory sets the pace."""
    parts, times = np.array_split(np.ones(READ_BYTES, np.uint8), threads), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(READS):
            began = time.perf_counter()
            list(pool.map(np.max, parts))
            times.append(time.perf_counter() - began)
    return min(times)
