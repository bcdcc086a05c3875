"""Has a model timed once, while the machine is quiet."""

import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import psutil
from rich.console import Console

from rabbet._core.errors import BackendError, ModelError
from rabbet._engine.runtime import Costs
from rabbet._runtimes.llama_cpp import records
from rabbet._runtimes.llama_cpp.library import create
from rabbet._runtimes.llama_cpp.measure import SMALLEST_BATCH, Kernels, Tuning
from rabbet._runtimes.llama_cpp.parameters import Kernel

Measure = Callable[[threading.Event], Tuning]  # which stops early once the event is set

_GLANCE, _GLANCES = 0.1, 5  # seconds for each look at how busy the machine is
_SHORTFALL = 0.3  # of a core, that others may take from the measurement's threads


def untuned(kernel: Kernel, *, on_gpu: bool) -> Tuning:
    """A guess, for when nothing can be measured."""
    if on_gpu:
        return Tuning(kernel, 4 * SMALLEST_BATCH, Costs.linear(0.03, 0.005))
    return Tuning(kernel, SMALLEST_BATCH, Costs.linear(0.3, 0.04))


def tuned(setting: str, kernels: Kernels, threads: int, measure: Measure) -> Tuning | None:
    """`setting` names the model and how it is run. None if the machine is too busy for measuring."""
    question = repr((setting, threads, kernels))
    if not (tuning := records.read("speeds", question, _tuning)) and (tuning := _undisturbed(measure, threads)):
        records.write("speeds", question, asdict(tuning))
    return tuning


def _tuning(kernel: dict[str, Any], batch: int, costs: dict[str, Any], detour: int) -> Tuning:
    return Tuning(Kernel(**kernel), batch, Costs(tuple(costs.pop("passes")), **costs), detour)


def _undisturbed(measure: Measure, threads: int) -> Tuning | None:
    if not any(_is_quiet_after(_GLANCE, threads) for _ in range(_GLANCES)):
        return None
    load, stop = _Load(lambda: _idle_seconds() + time.process_time()), threading.Event()
    try:
        with Console(stderr=True).status("Measuring the model on this machine, once"):
            # On a thread of its own, whose OpenMP workers end with it.
            tuning = create(measure, stop, free=lambda _: None, abort=stop.set)
    except (ModelError, BackendError):  # the real context may still work, and otherwise says what is wrong
        return None
    return tuning if load.leaves(threads) else None


def _is_quiet_after(seconds: float, threads: int) -> bool:
    load = _Load(_idle_seconds)
    time.sleep(seconds)
    return load.leaves(threads)


class _Load:
    """From now on, by a clock of the CPU time that is to be had."""

    def __init__(self, spare_seconds: Callable[[], float]) -> None:
        self._spare_seconds = spare_seconds
        self._began, self._spare = time.perf_counter(), spare_seconds()

    def leaves(self, threads: int) -> bool:
        cores = (self._spare_seconds() - self._spare) / (time.perf_counter() - self._began)
        return cores >= min(threads, psutil.cpu_count() or 1) - _SHORTFALL


def _idle_seconds() -> float:
    times = psutil.cpu_times()
    return times.idle + float(getattr(times, "iowait", 0) + getattr(times, "steal", 0))
