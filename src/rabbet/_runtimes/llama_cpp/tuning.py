"""Times a model's forward passes once on this machine, to choose an attention kernel and to learn what passes cost."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import psutil
from rich.console import Console

from rabbet._core.errors import BackendError, ModelError
from rabbet._engine.runtime import TILE, Capacity, Costs, Feed
from rabbet._runtimes.llama_cpp import disk_cache
from rabbet._runtimes.llama_cpp.context import Context, Kernel
from rabbet._runtimes.llama_cpp.library import create
from rabbet._runtimes.llama_cpp.weights import Weights

K = TypeVar("K")

_SEED = 16  # tokens whose KV cache is repeated to make a history
_KERNEL_DEPTH, _COST_DEPTH = 896, 192  # tokens of history
_PASS_MIX = {1: 8, TILE: 4, 64: 1}  # how often a pass of each size comes up in a turn, in proportion
_SLOW_PASS = 0.5  # seconds, after which no larger pass is timed
_ROUNDS, _ROUNDS_SECONDS = 4, 3.0  # each timing is repeated so often, or for so long
_CLEAR_WIN = 0.97
_LOAD_SAMPLES, _LOAD_SAMPLE_SECONDS = 5, 0.1
_TOLERATED_LOAD = 0.3  # of a core, that other programs may take from the timed threads


@dataclass(frozen=True)
class Tuning:
    kernel: Kernel
    costs: Costs


def tune(identity: str, weights: Weights, capacity: Capacity, kernels: Sequence[Kernel], threads: int) -> Tuning | None:
    """From the disk cache if this setup has been timed before. None if the machine is too busy for timing."""
    key = repr((identity, weights.placement, weights.repacked, kernels, threads))
    run = partial(measure, weights, capacity, kernels, threads)
    return disk_cache.cached("speeds", key, Tuning, lambda: _if_undisturbed(run, threads))


def _if_undisturbed(run: Callable[[threading.Event], Tuning], threads: int) -> Tuning | None:
    if not any(_is_quiet(threads) for _ in range(_LOAD_SAMPLES)):
        return None
    began, spare, stop = time.perf_counter(), _idle_seconds() + time.process_time(), threading.Event()
    try:
        with Console(stderr=True).status("Measuring the model on this machine, once"):
            # On a thread of its own, whose OpenMP workers end with it.
            tuning = create(run, stop, free=lambda _: None, abort=stop.set)
    except (ModelError, BackendError):  # the real context may still work, and otherwise says what is wrong
        return None
    return tuning if _had_cores(threads, _idle_seconds() + time.process_time() - spare, began) else None


def _is_quiet(threads: int) -> bool:
    began, idle = time.perf_counter(), _idle_seconds()
    time.sleep(_LOAD_SAMPLE_SECONDS)
    return _had_cores(threads, _idle_seconds() - idle, began)


def _had_cores(threads: int, spare_seconds: float, since: float) -> bool:
    """Whether the CPU time that other programs left over would have given each thread a core."""
    return spare_seconds / (time.perf_counter() - since) >= min(threads, psutil.cpu_count() or 1) - _TOLERATED_LOAD


def _idle_seconds() -> float:
    times = psutil.cpu_times()
    return times.idle + float(getattr(times, "iowait", 0) + getattr(times, "steal", 0))


def measure(
    weights: Weights, capacity: Capacity, kernels: Sequence[Kernel], threads: int, stop: threading.Event
) -> Tuning:
    """The first kernel is chosen unless another works and is clearly faster. Setting `stop` ends this early."""

    @contextmanager
    def timer_for(kernel: Kernel, depth: int) -> Iterator[_PassTimer]:
        small = replace(capacity, cells=_KERNEL_DEPTH + 128, slots=1, outputs=4 * TILE)
        with closing(Context(weights, small, kernel, threads)) as context:
            yield _PassTimer(context, depth, stop)

    kernel, *others = kernels
    if others:
        with ExitStack() as stack:
            timers = {kernel: stack.enter_context(timer_for(kernel, _KERNEL_DEPTH))}
            for other in others:
                with suppress(ModelError, BackendError):
                    timers[other] = stack.enter_context(timer_for(other, _KERNEL_DEPTH))
            kernel = _fastest(timers)
    with timer_for(kernel, _COST_DEPTH) as timer:
        return Tuning(kernel, _costs(timer))


class _PassTimer:
    """Times passes after a history of `depth` tokens, whose KV cache is copied since computing it would take long."""

    def __init__(self, context: Context, depth: int, stop: threading.Event) -> None:
        self._context, self._stop = context, stop
        context.decode([Feed(0, 0, range(_SEED))])
        self._seed, scratch = context.save(0), context.capacity.slots
        for _ in range(0 if context.capacity.needs_checkpoints else depth // _SEED - 1):
            context.restore(scratch, self._seed)
            context.share(scratch, 0, 0, _SEED)
            context.rewind(scratch, 0)

    def seconds(self, tokens: int, rows: int = 1) -> float:
        if self._stop.is_set():
            raise BackendError("measuring was interrupted")
        began = time.perf_counter()
        self._context.decode([Feed(0, _SEED, [index % _SEED for index in range(tokens)], range(tokens - rows, tokens))])
        took = time.perf_counter() - began
        if not self._context.rewind(0, _SEED):
            self._context.restore(0, self._seed)
        return took


def _fastest(timers: Mapping[Kernel, _PassTimer]) -> Kernel:
    totals = dict.fromkeys(timers, 0.0)
    for size, share in _PASS_MIX.items():
        times = _best_times({kernel: partial(timer.seconds, size) for kernel, timer in timers.items()})
        totals = {kernel: totals[kernel] + share * times[kernel] for kernel in times}
        if min(times.values()) >= _SLOW_PASS:
            break
    default, best = next(iter(totals)), min(totals, key=totals.__getitem__)
    return best if totals[best] < _CLEAR_WIN * totals[default] else default


def _costs(timer: _PassTimer) -> Costs:
    listed, many = 2 * TILE, 4 * TILE
    shapes = [*((size, 1) for size in range(1, listed + 1)), (many, 1), (many, many)]
    times = _best_times({shape: partial(timer.seconds, *shape) for shape in shapes})
    # llama.cpp reuses its graph while the shape stays the same, as it does in plain decoding.
    one = times[1, 1] = min(times[1, 1], *(timer.seconds(1) for _ in range(_ROUNDS)))
    token = max(0, times[many, 1] - times[TILE, 1]) / (many - TILE)
    row = max(0, times[many, many] - times[many, 1]) / (many - 1)
    return Costs(tuple(times[size, 1] / one for size in range(1, listed + 1)), token / one, row / one)


def _best_times(timings: Mapping[K, Callable[[], float]]) -> dict[K, float]:
    """Taking turns, so that a disturbance hits all alike. It can only make a pass slower, so the least time counts."""
    best, deadline = dict.fromkeys(timings, float("inf")), time.perf_counter() + _ROUNDS_SECONDS
    for _ in range(_ROUNDS):
        best = {key: min(best[key], timing()) for key, timing in timings.items()}
        if time.perf_counter() > deadline:
            break
    return best
