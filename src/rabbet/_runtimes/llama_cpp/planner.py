"""Plans a model's memory before it is loaded, from the probe's sizes and a budget that models share."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from rabbet._core.errors import InvalidRequest, ModelError, Unsupported
from rabbet._core.options import LoadOptions
from rabbet._runtimes.llama_cpp.context import Kernel
from rabbet._runtimes.llama_cpp.devices import gpus
from rabbet._runtimes.llama_cpp.draft import DraftProbe
from rabbet._runtimes.llama_cpp.library import AllocationError
from rabbet._runtimes.llama_cpp.machine import Gpu, free_memory
from rabbet._runtimes.llama_cpp.mtp import check_head
from rabbet._runtimes.llama_cpp.plan import HOST, MARGIN, Footprint, FreeMemory, Placement, Plan, plan_memory
from rabbet._runtimes.llama_cpp.probe import Probe, projector_size
from rabbet._runtimes.llama_cpp.rollback import SHORTEST, with_rollback
from rabbet._runtimes.llama_cpp.vision import read_tiling
from rabbet._runtimes.llama_cpp.weights import sample_digest

_FALLBACKS = (0.8, 0.7, 0.5, 0)  # each a share of the plan that failed
_IMAGE_BATCH = 1024  # which some projectors need, as is known only once they are loaded
_EXTRA_SHARE, _EXTRA_BYTES = 0.15, 64 << 20  # what a faster kernel may add to a plan's memory


@dataclass(frozen=True)
class ModelParts:
    """What is planned and loaded together, as one model."""

    weights: Sequence[Path]
    projector: Path | None = None
    adapters: Mapping[str, Path] = field(default_factory=dict, hash=False)
    draft: Sequence[Path] = ()  # a draft model's weights
    mtp: bool = False  # whether the model's own head drafts


class MemoryBudget:
    """What the system reports as free, less what loaded models have reserved of that.

    Nothing is reserved on a GPU, whose driver counts all that a model takes there.
    """

    def __init__(self, free: Callable[[], int] = free_memory) -> None:
        self.loading = threading.Lock()  # held from plan to reservation, or two loads would plan for the same memory
        # Each gives the bytes that a model holds now. No lock guards the list, as a model may close during a load.
        self.reservations: list[Callable[[], int]] = []
        self._free = free
        self.share: FreeMemory | None = None

    def with_share(self, share: FreeMemory) -> "MemoryBudget":
        """For one model of a pool, which is planned for its share whatever is free. It still reserves here."""
        (budget := copy(self)).share = share
        return budget

    def available(self, gpus: tuple[Gpu, ...] = ()) -> FreeMemory:
        """What to plan the next model for."""
        if self.share:
            return self.share if gpus else replace(self.share, gpus=())
        return FreeMemory(self._free(), gpus, reserved=sum(each() for each in self.reservations.copy()))


PROCESS_BUDGET = MemoryBudget()  # shared by all models that are loaded without one


def free_for(options: LoadOptions, budget: MemoryBudget) -> FreeMemory:
    """What the budget has free on the devices that the options allow."""
    free = budget.available(() if options.gpu_layers == 0 else tuple(gpus()))
    if options.gpu_layers and not free.gpus:
        raise Unsupported("gpu_layers is set, but this build of llama.cpp sees no GPU; `rabbet doctor` says why")
    return free


def identity_of(files_digest: str) -> str:
    """Measurements and saved state hold only for the same files on the same llama.cpp."""
    return f"llama-cpp-python {version('llama-cpp-python')} {files_digest}"


def kernel_margin(plan: Plan) -> int:
    """The most that tuning can add to a plan."""
    return int(plan.taken.total() * _EXTRA_SHARE) + _EXTRA_BYTES


def plan_model(parts: ModelParts, options: LoadOptions, budget: MemoryBudget = PROCESS_BUDGET) -> Plan:
    """What loading would take now (`total`), and whether there is room for it (`fits`). No weights are loaded."""
    with closing(Planner(parts, options)) as planner:
        return next(planner.plans(budget))


class Planner:
    def __init__(self, parts: ModelParts, options: LoadOptions) -> None:
        projector, draft, mtp = parts.projector, parts.draft, parts.mtp
        if mtp:
            check_head(parts.weights)
        if projector:
            read_tiling(projector)  # to reject a bad file before anything else reads it
        self.files_digest = sample_digest([*parts.weights, *filter(None, [projector])])
        self.identity = identity_of(self.files_digest) + " mtp" * mtp
        self.default_kernel = Kernel(options.cache_type or "f16", flash=options.cache_type != "f32")
        self._options, self._projector = options, projector
        self._probe = Probe(parts.weights, self.identity, list(parts.adapters.values()), mtp=mtp)
        self._least_rollback = SHORTEST if draft or mtp else 0  # drafts that were asked for come before context
        self.draft = DraftProbe(draft, identity_of(sample_digest(draft)), self.default_kernel) if draft else None

    def plans(self, budget: MemoryBudget) -> Iterator[Plan]:
        """The best plan, and then ever smaller ones, since a device can have less to give than it reports."""
        free = free_for(self._options, budget)
        free, projector = _place_projector(self._projector, free) if self._projector else (free, Counter[str]())
        plan = replace(self._plan(free), projector=projector)
        if not free.frugal and (drafting := self._with_rollback(plan)) != plan:
            yield drafting
        yield plan
        with suppress(InvalidRequest):  # the options rule out a smaller one
            for share in _FALLBACKS:
                smaller = self._plan(plan.free_for_share(share))
                if not smaller.placement.runs:
                    projector = Counter({HOST: projector.total()})
                if (smaller.placement, smaller.cells) != (plan.placement, plan.cells):
                    yield (plan := replace(smaller, projector=projector))

    def _plan(self, free: FreeMemory) -> Plan:
        return plan_memory(self._measure(free), free, self._options)

    def _with_rollback(self, plan: Plan) -> Plan:
        measure = partial(self._measure(plan.free), plan.placement, plan.cells)
        return with_rollback(plan, measure, self._options.cache_memory)

    def _measure(self, free: FreeMemory) -> Callable[..., Footprint]:
        return partial(self._footprint, self.default_kernel, _IMAGE_BATCH if self._projector and free.gpus else 0)

    def _footprint(
        self, kernel: Kernel, min_batch: int, placement: Placement, cells: int, rollback: int = 0
    ) -> Footprint:
        footprint = self._probe.footprint(kernel, min_batch, placement, cells, max(rollback, self._least_rollback))
        return self.draft.added_to(footprint, placement, cells) if self.draft else footprint

    def with_kernel(self, plan: Plan, kernel: Kernel, min_batch: int) -> Plan:
        footprint = self._footprint(kernel, min_batch, plan.placement, plan.cells, plan.footprint.rollback)
        return replace(plan, footprint=footprint)

    def other_kernels(self, plan: Plan, min_batch: int) -> list[Kernel]:
        """Those without flash attention that the options allow, llama.cpp accepts and memory has room for.

        They hold the attention scores of a whole batch at once.
        """
        cache_type, base = self._options.cache_type, self.with_kernel(plan, self.default_kernel, min_batch)
        plain, mixed = Kernel("f16", flash=False), Kernel("f16", flash=False, bf16_keys=True)
        allowed = [plain, mixed] if not cache_type else [plain] if cache_type == "f16" else []
        room = min(kernel_margin(base), max(base.left // 2, 0 if plan.free.bounded else _EXTRA_BYTES))
        kernels = []
        for kernel in allowed:
            with suppress(ModelError):  # such as for keys and values of two types, with latent attention
                if base.left - self.with_kernel(plan, kernel, min_batch).left <= room:
                    kernels.append(kernel)
        return kernels

    def close(self) -> None:
        self._probe.close()
        if self.draft:
            self.draft.close()


def _place_projector(path: Path, free: FreeMemory) -> tuple[FreeMemory, Counter[str]]:
    """What is free beside the projector, and what that takes of which device. mtmd can use only the first GPU."""
    for gpu in free.gpus[:1]:
        room = gpu.free - MARGIN
        with suppress(AllocationError):
            if path.stat().st_size <= room and (size := projector_size(path, gpu)) <= room:
                return free.without(size, gpu), Counter({gpu.name: size})
    size = projector_size(path, None)
    return free.without(size, None), Counter({HOST: size})
