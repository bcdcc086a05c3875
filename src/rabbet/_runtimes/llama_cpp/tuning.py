"""Times a model once on this machine, to choose a weight layout and an attention kernel, and to learn pass costs."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeVar

import numpy as np
import psutil

from rabbet._core.errors import BackendError, ModelError
from rabbet._engine.runtime import TILE, Capacity, Costs, Feed
from rabbet._runtimes.llama_cpp import disk_cache
from rabbet._runtimes.llama_cpp.context import Context, Kernel, capacity_of
from rabbet._runtimes.llama_cpp.library import create
from rabbet._runtimes.llama_cpp.weights import Weights

K = TypeVar("K")
T = TypeVar("T")
Layout = Literal["repacked", "plain", "both"]  # of the weights. With too little memory for both, they are repacked

_SEED = 16  # tokens whose KV cache is repeated to make a history
_DEEP, _SHALLOW = 1904, 192  # tokens of history
_PASS_MIX = {1: 100, 4: 8, TILE: 4, 64: 6}  # how often a pass of each size comes up in a turn, in proportion
# Costs rise evenly between these sizes. They jump where a kernel changes, and where a tile begins or is full.
_COST_SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48)
_SLOW_PASS = 1.5  # seconds, after which no larger pass of the mix is timed
_ROUNDS, _ROUNDS_SECONDS = 4, 1.5  # each timing is repeated so often, or for so long
_LAYOUT_SECONDS, _COSTS_SECONDS = 4.0, 12.0  # longer, since those timings cannot take turns with a rival
_CLEAR_WIN = 0.97
_LOAD_SAMPLES, _LOAD_SAMPLE_SECONDS = 5, 0.1
_TOLERATED_LOAD = 0.3  # of a core, that other programs may take from the timed threads


@dataclass(frozen=True)
class Tuning:
    kernel: Kernel
    costs: Costs


def choose_layout(identity: str, load: Callable[[bool], Weights], threads: int) -> Layout:
    """Repacking speeds up small passes. But it rules out the tiled kernel, which can be faster for prefill.

    Unless timing shows that, they are repacked, as in llama.cpp. `load` takes whether to.
    """
    run, key = partial(_measure_layouts, load, threads), repr((identity, threads))
    return disk_cache.cached("layouts", key, Layout, lambda: _if_undisturbed(run, threads)) or "repacked"


def tune(identity: str, weights: Weights, capacity: Capacity, kernels: Sequence[Kernel], threads: int) -> Tuning | None:
    """From the disk cache if this setup has been timed before. None if the machine is too busy for timing."""
    key = repr(
        (identity, weights.placement, weights.repacked, bool(weights.layouts), kernels, threads, capacity.rollback)
    )
    run = partial(measure, weights, capacity, kernels, threads)
    return disk_cache.cached("speeds", key, Tuning, lambda: _if_undisturbed(run, threads))


def _if_undisturbed(run: Callable[[threading.Event], T], threads: int) -> T | None:
    if not any(_is_quiet(threads) for _ in range(_LOAD_SAMPLES)):
        return None
    from rich.console import Console  # slow to import, and most loads measure nothing

    began, spare, stop = time.perf_counter(), _idle_seconds() + time.process_time(), threading.Event()
    try:
        with Console(stderr=True).status("Measuring the model on this machine, once"):
            # On a thread of its own, whose OpenMP workers end with it.
            result = create(run, stop, free=lambda _: None, abort=stop.set)
    except (ModelError, BackendError):  # the real context may still work, and otherwise says what is wrong
        return None
    return result if _had_cores(threads, _idle_seconds() + time.process_time() - spare, began) else None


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


def _measure_layouts(load: Callable[[bool], Weights], threads: int, stop: threading.Event) -> Layout:
    """One layout is loaded at a time, since memory may not hold both."""
    times: list[dict[int, float]] = []
    for repack in (True, False):
        with closing(load(repack)) as weights:
            if repack and not weights.repacked:  # this CPU has no layout of its own for the model's types
                return "repacked"
            capacity = capacity_of(weights, context=_DEEP, cells=_DEEP)
            with _timer(weights, capacity, Kernel("f16", flash=True), threads, _SHALLOW, stop) as timer:
                times.append(_best_times({size: partial(timer.seconds, size) for size in _PASS_MIX}, _LAYOUT_SECONDS))
    repacked, plain = times
    if _turn_seconds(plain) < _CLEAR_WIN * _turn_seconds(repacked):
        return "plain"
    return "both" if plain[max(plain)] < _CLEAR_WIN * repacked[max(plain)] else "repacked"


def measure(
    weights: Weights, capacity: Capacity, kernels: Sequence[Kernel], threads: int, stop: threading.Event
) -> Tuning:
    """The first kernel is chosen unless another works and is clearly faster. Setting `stop` ends this early."""
    timer_for = partial(_timer, weights, capacity, threads=threads, stop=stop)
    kernel, *others = kernels
    deep: dict[int, float] = {}
    if others or not kernel.flash:
        with ExitStack() as stack:
            timers = {kernel: stack.enter_context(timer_for(kernel, depth=_DEEP))}
            for other in others:
                with suppress(ModelError, BackendError):
                    timers[other] = stack.enter_context(timer_for(other, depth=_DEEP))
            times = _mix_times(timers)
        kernel = _fastest(times)
        deep = {} if kernel.flash else times[kernel]  # flash attention skips the cells of other sequences
    with timer_for(kernel, depth=_SHALLOW) as timer:
        return Tuning(kernel, _costs(timer, deep))


@contextmanager
def _timer(
    weights: Weights, capacity: Capacity, kernel: Kernel, threads: int, depth: int, stop: threading.Event
) -> Iterator["_PassTimer"]:
    small = replace(capacity, cells=depth + max(_PASS_MIX), slots=1, outputs=TILE)
    with closing(Context(weights, small, kernel, threads)) as context:
        yield _PassTimer(context, depth, stop)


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


def _mix_times(timers: Mapping[Kernel, _PassTimer]) -> dict[Kernel, dict[int, float]]:
    """For each kernel, the seconds by the size of the pass."""
    times: dict[Kernel, dict[int, float]] = {kernel: {} for kernel in timers}
    for size in _PASS_MIX:
        best = _best_times({kernel: partial(timer.seconds, size) for kernel, timer in timers.items()})
        for kernel in timers:
            times[kernel][size] = best[kernel]
        if min(best.values()) >= _SLOW_PASS:
            break
    return times


def _turn_seconds(times: Mapping[int, float]) -> float:
    return sum(_PASS_MIX[size] * seconds for size, seconds in times.items())


def _fastest(times: Mapping[Kernel, Mapping[int, float]]) -> Kernel:
    totals = {kernel: _turn_seconds(each) for kernel, each in times.items()}
    default, best = next(iter(totals)), min(totals, key=totals.__getitem__)
    return best if totals[best] < _CLEAR_WIN * totals[default] else default


def _costs(timer: _PassTimer, deep: Mapping[int, float]) -> Costs:
    """`deep` has the times after a long history, if other sequences' cells cost as much as a sequence's own."""
    shapes = [*((size, 1) for size in (*_COST_SIZES, 4 * TILE)), (TILE, TILE)]
    times = _best_times({shape: partial(timer.seconds, *shape) for shape in shapes}, _COSTS_SECONDS)
    # llama.cpp reuses its graph while the shape stays the same, as it does in plain decoding.
    one = times[1, 1] = min(times[1, 1], *(timer.seconds(1) for _ in range(_ROUNDS)))
    passes = np.interp(range(1, max(_COST_SIZES) + 1), _COST_SIZES, [times[size, 1] / one for size in _COST_SIZES])
    token = max(0, times[4 * TILE, 1] - times[TILE, 1]) / (3 * TILE)
    row = max(0, times[TILE, TILE] - times[TILE, 1]) / (TILE - 1)
    cell = max(0, sum(deep[size] - times[size, 1] for size in deep)) / (sum(deep) or 1) / (_DEEP - _SHALLOW)
    return Costs(tuple(passes.tolist()), token / one, row / one, cell / one, seconds=one)


def _best_times(timings: Mapping[K, Callable[[], float]], seconds: float = _ROUNDS_SECONDS) -> dict[K, float]:
    """Taking turns, so that a disturbance hits all alike. It can only make a pass slower, so the least time counts."""
    best, deadline = dict.fromkeys(timings, float("inf")), time.perf_counter() + seconds
    for _ in range(_ROUNDS):
        best = {key: min(best[key], timing()) for key, timing in timings.items()}
        if time.perf_counter() > deadline:
            break
    return best
