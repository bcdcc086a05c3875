"""Times forward passes, to learn which attention kernel, batch size and draft length suit this machine."""

import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from rabbet._core.errors import BackendError, ModelError
from rabbet._engine.runtime import TILE, Capacity, Costs, Feed
from rabbet._runtimes.llama_cpp.context import Context
from rabbet._runtimes.llama_cpp.detour import LONGEST
from rabbet._runtimes.llama_cpp.layout import transposed
from rabbet._runtimes.llama_cpp.parameters import Kernel
from rabbet._runtimes.llama_cpp.weights import Weights

K = TypeVar("K")
Kernels = Mapping[Kernel, int]  # each with the largest batch that memory allows it

BATCHES = (128, 256, 512, 1024)
SMALLEST_BATCH = BATCHES[0]
_LONGEST_PASS = 0.5  # seconds: what others must wait for, and cancelling too
_SEED = 16  # tokens whose state is repeated to make a history
_KERNEL_DEPTH, _COST_DEPTH = 896, 192  # tokens of history
_TURN = {1: 8, TILE: 4, 64: 1}  # how often a pass of each size comes up, in proportion
_ROUNDS, _PATIENCE = 4, 3.0  # of each series, as long as they fit in these seconds
_CROSSING_PASSES = 36
_CLEAR_WIN = 0.97


@dataclass(frozen=True)
class Tuning:
    kernel: Kernel
    batch: int
    costs: Costs
    detour: int = 0  # the length up to which flash attention is faster than `kernel`, for one token at a time


class _Bench:
    """A context with a history, which is copied and not computed."""

    def __init__(self, context: Context, depth: int, stop: threading.Event) -> None:
        self._context = context
        self._stop = stop
        context.decode([Feed(0, 0, range(_SEED))])
        self.state, self._depth = context.save(0), _SEED
        self.deepen(depth)

    def deepen(self, depth: int) -> None:
        context, scratch = self._context, self._context.capacity.slots
        while self._depth < depth and not context.capacity.needs_checkpoints:
            context.restore(scratch, self.state)
            context.share(scratch, 0, 0, _SEED)
            context.rewind(scratch, 0)
            self._depth += _SEED

    def seconds(self, tokens: int, rows: int = 1) -> float:
        if self._stop.is_set():
            raise BackendError("measuring was interrupted")
        began = time.perf_counter()
        self._context.decode([Feed(0, _SEED, [index % _SEED for index in range(tokens)], range(tokens - rows, tokens))])
        took = time.perf_counter() - began
        if not self._context.rewind(0, _SEED):
            self._context.restore(0, self.state)
        return took


def measure(weights: Weights, capacity: Capacity, kernels: Kernels, threads: int, stop: threading.Event) -> Tuning:
    """The first kernel stays unless another works and is clearly faster."""

    @contextmanager
    def bench_of(kernel: Kernel, depth: int, batch: int = SMALLEST_BATCH) -> Iterator[_Bench]:
        small = replace(capacity, cells=_KERNEL_DEPTH + batch, slots=1, batch=batch, outputs=4 * TILE)
        with closing(Context(weights, small, kernel, threads)) as context:
            yield _Bench(context, depth, stop)

    kernel, *others = kernels
    if others:
        with ExitStack() as stack:
            benches = {kernel: stack.enter_context(bench_of(kernel, _KERNEL_DEPTH))}
            for other in others:
                with suppress(ModelError, BackendError):
                    benches[other] = stack.enter_context(bench_of(other, _KERNEL_DEPTH))
            kernel = _fastest(benches)
    with bench_of(kernel, _COST_DEPTH, kernels[kernel]) as bench:
        costs, one = _costs(bench)
        batch, detour = _batch(bench, one * costs.of(SMALLEST_BATCH), kernels[kernel]), 0
        if not kernel.flash and kernel.cache_type == "f16" and _CROSSING_PASSES * one < _PATIENCE:
            with suppress(ModelError), bench_of(replace(kernel, flash=True), _SEED) as flash:
                detour = _crossing(bench, flash)
    return Tuning(kernel, batch, costs, detour)


def _fastest(benches: dict[Kernel, _Bench]) -> Kernel:
    totals, longest = dict.fromkeys(benches, 0.0), 0.0
    for size, share in _TURN.items():
        if longest < _LONGEST_PASS:
            times = _least((kernel, partial(bench.seconds, size)) for kernel, bench in benches.items())
            totals, longest = {kernel: totals[kernel] + share * times[kernel] for kernel in times}, min(times.values())
    usual, best = next(iter(totals)), min(totals, key=totals.__getitem__)
    return best if totals[best] < _CLEAR_WIN * totals[usual] else usual


def _costs(bench: _Bench) -> tuple[Costs, float]:
    """With the seconds that a pass of one token takes."""
    listed, many = 2 * TILE, 4 * TILE
    shapes = [*((size, 1) for size in range(1, listed + 1)), (many, 1), (many, many)]
    times = _least((shape, partial(bench.seconds, *shape)) for shape in shapes)
    # llama.cpp reuses its graph while the shape stays, as it does when nothing is drafted.
    one = times[1, 1] = min(times[1, 1], *(bench.seconds(1) for _ in range(_ROUNDS)))
    token = max(0, times[many, 1] - times[TILE, 1]) / (many - TILE)
    row = max(0, times[many, many] - times[many, 1]) / (many - 1)
    return Costs(tuple(times[size, 1] / one for size in range(1, listed + 1)), token / one, row / one), one


def _crossing(plain: _Bench, flash: _Bench) -> int:
    """Up to `LONGEST`, plain attention takes the same time at any length, and flash attention's grows in a line."""
    try:
        if not np.array_equal(transposed(transposed(plain.state)), plain.state):
            return 0
    except BackendError:
        return 0
    shares = []
    for depth in (_SEED, LONGEST - _SEED):
        flash.deepen(depth)
        shares.append(statistics.median(flash.seconds(1) / plain.seconds(1) for _ in range(_CROSSING_PASSES // 4)))
    short, long = shares
    return 0 if short >= 1 else LONGEST if long <= 1 else round(LONGEST * (1 - short) / (long - short))


def _batch(bench: _Bench, expected: float, largest: int) -> int:
    """Doubles for as long as a token gets cheaper and a pass stays short."""
    size = SMALLEST_BATCH
    while 2 * size <= largest and 2 * expected < _LONGEST_PASS:
        times = _least((each, partial(bench.seconds, each)) for each in (size, 2 * size))
        if times[2 * size] > _CLEAR_WIN * 2 * times[size]:
            break
        size, expected = 2 * size, times[2 * size]
    return size


def _least(series: Iterable[tuple[K, Callable[[], float]]]) -> dict[K, float]:
    """Taking turns, so that a disturbance hits all alike. It can only make a pass slower, so the least time counts."""
    timers, deadline = dict(series), time.perf_counter() + _PATIENCE
    least = dict.fromkeys(timers, float("inf"))
    for _ in range(_ROUNDS):
        least = {key: min(least[key], timer()) for key, timer in timers.items()}
        if time.perf_counter() > deadline:
            break
    return least
