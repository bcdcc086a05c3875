"""Loads a model: its weights, vocabulary and projector, and a context that suits the machine."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from rabbet._core.options import LoadOptions
from rabbet._engine.images import ImageChunk
from rabbet._engine.kv.offload import BLOCK
from rabbet._engine.runtime import Capacity
from rabbet._runtimes.llama_cpp import disk_cache
from rabbet._runtimes.llama_cpp.adapters import LlamaAdapters
from rabbet._runtimes.llama_cpp.context import Context, capacity_of
from rabbet._runtimes.llama_cpp.devices import has_accelerator
from rabbet._runtimes.llama_cpp.draft import DraftRuntime
from rabbet._runtimes.llama_cpp.lazy_clear import IS_LAZY
from rabbet._runtimes.llama_cpp.library import AllocationError
from rabbet._runtimes.llama_cpp.machine import usable_cores
from rabbet._runtimes.llama_cpp.mtp import HeadDrafter, relative_cost
from rabbet._runtimes.llama_cpp.plan import HOST, Plan
from rabbet._runtimes.llama_cpp.planner import PROCESS_BUDGET, MemoryBudget, ModelParts, Planner
from rabbet._runtimes.llama_cpp.stamps import Stamps
from rabbet._runtimes.llama_cpp.tuning import Layout, Tuning, choose_layout, tune
from rabbet._runtimes.llama_cpp.vision import Projector
from rabbet._runtimes.llama_cpp.vocabulary import Tokenizer
from rabbet._runtimes.llama_cpp.weights import Weights

_ONE_SHOT_TOKENS = 2048  # the offloaded KV cache that is kept for requests that nobody continues
_logger = logging.getLogger("rabbet.llama")


class LlamaRuntime(Context):
    def __init__(self, parts: ModelParts, options: LoadOptions, budget: MemoryBudget = PROCESS_BUDGET) -> None:
        self._parts, self._options = parts, options
        self._stamps = Stamps([*parts.weights, parts.projector, *parts.draft, *parts.adapters.values()])
        self.threads = options.threads or usable_cores()
        with closing(Planner(parts, options)) as planner, budget.loading:
            self.files_digest = planner.files_digest
            plans = planner.plans(budget)
            plan = next(plans)
            while True:
                try:
                    self._load(plan, planner, budget)
                    break
                except AllocationError as error:
                    if not (smaller := next(plans, None)):
                        raise
                    plan = smaller
                    _logger.warning("%s; trying again %s", error, plan.summary())

    def prefill_image(self, slot: int, position: int, chunk: ImageChunk) -> None:
        assert self.projector
        self.weights.use_layout_for(chunk.cells)
        self.projector.prefill(self._context, slot, position, chunk, self.capacity.batch)

    def head_drafter(self) -> HeadDrafter | None:
        if not self.head:
            return None
        return HeadDrafter(self.head, self.capacity.costs.scaled(relative_cost(self.weights, self.plan.footprint)))

    def warm_up(self) -> None:
        super().warm_up()
        if self.draft:
            self.draft.warm_up()

    def close(self) -> None:
        self._resources.close()

    def _load(self, plan: Plan, planner: Planner, budget: MemoryBudget) -> None:
        with ExitStack() as resources:
            self._load_parts(plan, planner, resources)
            self._stamps.check()  # before tuning is saved
            self._open_context(plan, planner, resources)
            self._stamps.check()
            self.reservation = self._reservation()
            budget.reservations.append(self.reservation)
            resources.callback(budget.reservations.remove, self.reservation)
            self._resources = resources.pop_all()

    def _load_parts(self, plan: Plan, planner: Planner, resources: ExitStack) -> None:
        self.weights = self._load_weights(plan, planner, resources)
        self.adapters = LlamaAdapters(self.weights, self._parts.adapters) if self._parts.adapters else None
        tokenizer = resources.enter_context(closing(Tokenizer(self.weights)))
        self.vocabulary = tokenizer.vocabulary()
        self.projector: Projector | None = None
        if path := self._parts.projector:
            self.projector = Projector(
                path, tokenizer, threads=self.threads, on_gpu=HOST not in plan.projector, cache_bytes=plan.image_cache
            )
            resources.callback(self.projector.close)

    def _load_weights(self, plan: Plan, planner: Planner, resources: ExitStack) -> Weights:
        paths = self._parts.weights
        load = partial(Weights, paths, plan.placement, mapped=not plan.free.strict, mtp=self._parts.mtp)
        # Mapped weights that do not fit are paged. For a repacked copy of them the process would be killed.
        layout: Layout = "repacked" if plan.left >= 0 else "plain"
        if layout == "repacked" and disk_cache.enabled() and not plan.placement.runs:
            layout = choose_layout(planner.identity, lambda repack: load(repack=repack), self.threads)
        room = 0 if plan.free.strict else plan.left - plan.offload(self._options.cache_memory)
        # A reused graph keeps the backends chosen for the other layout, so BLAS would read repacked weights as plain.
        if layout != "both" or room < sum(path.stat().st_size for path in paths) or has_accelerator():
            return resources.enter_context(closing(load(repack=layout != "plain")))
        weights = resources.enter_context(closing(load(mapped=False)))  # or the file would be resident twice
        weights.add_plain_layout(self.threads)
        return weights

    def _open_context(self, plan: Plan, planner: Planner, resources: ExitStack) -> None:
        """With the kernel that tuning chooses. The draft model's is opened too, since the two share their room."""
        min_batch = self.projector.min_batch if self.projector else 0
        capacity = capacity_of(self.weights, context=plan.context, cells=plan.cells, rollback=plan.footprint.rollback)
        tuning = self._tune(plan, planner, capacity, min_batch) or Tuning(planner.default_kernel, capacity.costs)
        self.kernel, self.fingerprint = tuning.kernel, f"{planner.identity} {tuning.kernel}"
        self.plan = planner.with_kernel(plan, self.kernel, min_batch)
        planner.close()  # to free the probe's memory before the cache is allocated

        capacity = self._with_offload_room(replace(capacity, costs=tuning.costs))
        self.draft: DraftRuntime | None = None
        if planner.draft:
            self.draft = DraftRuntime(planner.draft, self.plan, capacity, self.vocabulary, self.threads)
            resources.callback(self.draft.close)
            capacity = self.draft.rest_of(capacity)
        super().__init__(self.weights, capacity, self.kernel, self.threads, min_batch)
        resources.callback(super().close)
        if self.adapters:
            self.adapters.attach(self._context)

    def _tune(self, plan: Plan, planner: Planner, capacity: Capacity, min_batch: int) -> Tuning | None:
        if not disk_cache.enabled():
            return None
        kernels = [planner.default_kernel]
        if not (capacity.needs_checkpoints or plan.placement.runs):
            kernels += planner.other_kernels(plan, min_batch)
        return tune(planner.identity, self.weights, capacity, kernels, self.threads)

    def _with_offload_room(self, capacity: Capacity) -> Capacity:
        plan, cache_memory = self.plan, self._options.cache_memory
        return replace(
            capacity,
            offload_budget=plan.offload(cache_memory),
            offload_limit=plan.offload_limit(cache_memory),
            one_shot_budget=_ONE_SHOT_TOKENS * plan.cache // (plan.cells + BLOCK),
        )

    def _reservation(self) -> Callable[[], int]:
        """The system reports as free mapped weights, untouched buffers and unfilled room for offloading.

        How much of a buffer has been touched is not known, so all of it is reserved.
        """
        plan, path = self.plan, self._parts.projector
        projector_compute = max(0, plan.projector[HOST] - path.stat().st_size) if path else 0
        models: list[LlamaRuntime | DraftRuntime] = [self, *filter(None, [self.draft])]
        fixed = sum(each.weights.mapped_bytes for each in models) + plan.footprint.compute_on(HOST) + projector_compute
        fixed += plan.cache_on(HOST) if IS_LAZY else 0
        offload = min(sum(each.capacity.offload_budget for each in models), max(0, plan.left))
        return lambda: fixed + max(0, offload - sum(each.saved_bytes() for each in models))
