"""The engine's runtime on llama.cpp: weights, vocabulary, and a context that suits the model and the machine."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from rabbet._core.errors import InvalidRequest, ModelError, Unsupported
from rabbet._core.options import LoadOptions
from rabbet._engine.images import ImageChunk
from rabbet._engine.kv.offload import BLOCK
from rabbet._engine.runtime import Capacity
from rabbet._runtimes.llama_cpp import records
from rabbet._runtimes.llama_cpp.detour import DetouringContext
from rabbet._runtimes.llama_cpp.devices import gpus
from rabbet._runtimes.llama_cpp.framing import read_framing
from rabbet._runtimes.llama_cpp.machine import free_memory, usable_cores
from rabbet._runtimes.llama_cpp.measure import BATCHES, Kernels, Tuning, measure
from rabbet._runtimes.llama_cpp.parameters import Kernel, capacity_of
from rabbet._runtimes.llama_cpp.plan import MARGIN, Machine, Plan, plan_memory
from rabbet._runtimes.llama_cpp.probe import Probe, projector_size
from rabbet._runtimes.llama_cpp.refusal import AllocationError
from rabbet._runtimes.llama_cpp.tuning import tuned, untuned
from rabbet._runtimes.llama_cpp.vision import Projector
from rabbet._runtimes.llama_cpp.vocabulary import Tokenizer
from rabbet._runtimes.llama_cpp.weights import Weights, sample_digest

_SPARE_SHARE, _SPARE_BYTES = 0.15, 64 << 20  # of weights and cache together: what a faster kernel may add
_FLEETING_TOKENS = 2048
_RETRIES = (0.8, 0.7, 0.5, 0)  # shares of the plan that failed
_logger = logging.getLogger("rabbet.llama")
_loading = threading.Lock()  # or two loads would each plan for the same free memory


class LlamaRuntime(DetouringContext):
    def __init__(self, paths: Sequence[Path], options: LoadOptions, projector: Path | None = None) -> None:
        self._paths, self._options, self._projector_path = paths, options, projector
        self.threads = options.threads or usable_cores()
        if projector:
            read_framing(projector)
        # Now, since the files may be replaced or deleted while the model is loaded.
        self.files_digest = sample_digest([*paths, *filter(None, [projector])])
        self._identity = f"llama-cpp-python {version('llama-cpp-python')} {self.files_digest}"
        self._usual = Kernel(options.cache_type or "f16", flash=options.cache_type != "f32")
        with _loading, closing(Probe(paths, self._identity)) as self._probe:
            machine, self._projector_on_gpu = _machine(options, projector)
            self._load_what_fits(self._plan_for(machine))

    def prefill_image(self, slot: int, position: int, picture: ImageChunk) -> None:
        assert self.projector
        self.come_back()
        self.projector.read(self._context, slot, position, picture, self._largest_batch)

    def close(self) -> None:
        self._resources.close()

    def _plan_for(self, machine: Machine) -> Plan:
        guess = untuned(self._usual, on_gpu=bool(machine.gpus))
        # Some projectors need a large batch, which is known only once they are loaded.
        min_batch = BATCHES[-1] if self._projector_path and machine.gpus else 0
        return plan_memory(partial(self._probe.footprint, guess, min_batch), machine, self._options)

    def _load_what_fits(self, plan: Plan) -> None:
        shares = iter(_RETRIES)
        while True:
            try:
                return self._load(plan)
            except AllocationError as error:
                if not (smaller := self._smaller(plan, shares)):
                    raise
                _logger.warning("%s; trying again %s", error, (plan := smaller).summary())
                self._projector_on_gpu &= bool(plan.placement.runs)

    def _smaller(self, plan: Plan, shares: Iterator[float]) -> Plan | None:
        with suppress(InvalidRequest):
            for share in shares:
                smaller = self._plan_for(plan.smaller_machine(share))
                if (smaller.placement, smaller.cells) != (plan.placement, plan.cells):
                    return smaller
        return None

    def _load(self, plan: Plan) -> None:
        with ExitStack() as resources:
            # Mapped weights that do not fit are paged. For a repacked copy of them the process would be killed.
            self.weights = resources.enter_context(closing(Weights(self._paths, plan.placement, repack=plan.left >= 0)))
            self.vocabulary = resources.enter_context(closing(Tokenizer(self.weights))).vocabulary()
            self.projector: Projector | None = None
            if path := self._projector_path:
                self.projector = Projector(path, self.weights, threads=self.threads, on_gpu=self._projector_on_gpu)
                resources.callback(self.projector.close)
            min_batch = self.projector.min_batch if self.projector else 0

            def plan_with(tuning: Tuning) -> Plan:
                return replace(plan, footprint=self._probe.footprint(tuning, min_batch, plan.placement, plan.cells))

            tuning = self._tuning(plan_with)
            self.plan, self.kernel = plan_with(tuning), tuning.kernel
            self.fingerprint = f"{self._identity} {tuning.kernel}"
            self._probe.close()
            capacity = self._capacity(self.plan, tuning)
            super().__init__(
                self.weights, capacity, self.kernel, self.threads, until=tuning.detour, min_batch=min_batch
            )
            resources.callback(super().close)
            self._resources = resources.pop_all()

    def _tuning(self, plan_with: Callable[[Tuning], Plan]) -> Tuning:
        guess = untuned(self._usual, on_gpu=bool(self.weights.placement.runs))
        if not records.enabled():
            return guess
        plan = plan_with(guess)
        capacity = self._capacity(plan, guess)
        kernels = self._kernels(plan_with, guess, plain=not (capacity.needs_checkpoints or plan.placement.runs))
        measuring = partial(measure, self.weights, capacity, kernels, self.threads)
        setting = f"{self._identity} {plan.placement}{' mapped' * (not self.weights.repacked)}"
        return tuned(setting, kernels, self.threads, measuring) or guess

    def _kernels(self, plan_with: Callable[[Tuning], Plan], guess: Tuning, *, plain: bool) -> Kernels:
        """Those that llama.cpp takes and that fit. Without flash attention, a whole batch's scores are held at once."""
        options, least = self._options, plan_with(guess)
        most = least.taken.total() * (1 + _SPARE_SHARE) + _SPARE_BYTES
        least_left = least.left - max(least.left // 2, _SPARE_BYTES)
        candidates = [self._usual]
        if plain and options.cache_type in (None, "f16"):
            candidates.append(Kernel("f16", flash=False))
        if plain and not options.cache_type:
            candidates.append(Kernel("f16", flash=False, bf16_keys=True))
        if plain and not (options.cache_type or options.cache_memory):
            candidates.append(Kernel("f32", flash=False))
        kernels = {self._usual: guess.batch}
        for kernel in candidates:
            with suppress(ModelError):  # such as for keys and values of two types, with latent attention
                for batch in (size for size in BATCHES if size > kernels.get(kernel, 0)):
                    plan = plan_with(replace(guess, kernel=kernel, batch=batch))
                    too_large = kernel != self._usual and plan.taken.total() > most
                    if too_large or not plan.fits_gpus or plan.left < least_left:
                        break
                    kernels[kernel] = batch
        return kernels

    def _capacity(self, plan: Plan, tuning: Tuning) -> Capacity:
        return replace(
            capacity_of(self.weights, context=plan.context, cells=plan.cells, batch=tuning.batch, costs=tuning.costs),
            parking=plan.parking(self._options.cache_memory),
            parking_limit=plan.parking_limit(self._options.cache_memory),
            fleeting=_FLEETING_TOKENS * plan.cache // (plan.cells + BLOCK),
        )


def _machine(options: LoadOptions, projector: Path | None) -> tuple[Machine, bool]:
    """What is free beside the projector, and whether that goes on a GPU. mtmd takes the first."""
    machine = Machine(free_memory(), () if options.gpu_layers == 0 else tuple(gpus()))
    if options.gpu_layers and not machine.gpus:
        raise Unsupported("gpu_layers is set, but this build of llama.cpp sees no GPU; `rabbet doctor` says why")
    if not projector:
        return machine, False
    for gpu in machine.gpus[:1]:
        with suppress(AllocationError):
            if (
                projector.stat().st_size <= (room := gpu.free - MARGIN)
                and (size := projector_size(projector, gpu)) <= room
            ):
                return machine.without(size, gpu), True
    return machine.without(projector_size(projector, None), None), False
