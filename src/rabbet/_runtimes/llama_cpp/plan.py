"""Chooses what `load` leaves open, from what the model takes and what the machine has. Sizes are in bytes."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from rabbet._core.errors import InvalidRequest
from rabbet._core.options import LoadOptions
from rabbet._runtimes.llama_cpp.machine import Gpu
from rabbet._runtimes.llama_cpp.placement import HOST, Footprint, Placement, context_by_device, place, weights_by_device

Measure = Callable[[Placement, int], Footprint]  # with a cache of so many cells

MARGIN = 1 << 30  # left free on each device, as llama.cpp does
_LONG_CACHE = 4 << 30  # at most, for a default context beyond an agent's
_PARKING = 8 << 30
_SMALLEST, _USABLE, _LONGEST = 2048, 8192, 1 << 20  # contexts
_AGENT_PROMPT, _AGENT = 32768, 40960  # what a coding agent's first prompt needs, and with room for a reply
_SMALLEST_POOL = 4096  # cells, so that short chats can run side by side
_ROUND_SIZES = [quarters << power for power in range(6, 23) for quarters in range(4, 8)]
_ROUNDS = 3
_CHECKPOINTS = 4  # that the latest chat keeps


@dataclass(frozen=True)
class Machine:
    free: int  # of system memory
    gpus: tuple[Gpu, ...] = ()

    def without(self, size: int, gpu: Gpu | None) -> "Machine":
        """Once `size` is taken on that GPU, or else of system memory."""
        gpus = tuple(replace(each, free=each.free - size) if each == gpu else each for each in self.gpus)
        return Machine(self.free if gpu and not gpu.unified else max(0, self.free - size), gpus)


@dataclass(frozen=True)
class Plan:
    machine: Machine
    footprint: Footprint
    placement: Placement
    context: int
    cells: int

    @property
    def cache(self) -> int:
        return sum(self.footprint.cache)

    @property
    def taken(self) -> Counter[str]:
        return weights_by_device(self.footprint, self.placement) + context_by_device(self.footprint, self.placement)

    @property
    def spare(self) -> int:
        """System memory beside the weights. Mapped ones count as free, but would page if a cache took their place."""
        runs = self.placement.runs
        twice = self.footprint.tied if runs and runs[-1][0].maps_files else 0
        return self.machine.free - self._of_system(weights_by_device(self.footprint, self.placement)) + twice

    @property
    def system_context(self) -> int:
        """What the cache and the compute buffers take of system memory."""
        return self._of_system(context_by_device(self.footprint, self.placement))

    @property
    def left(self) -> int:
        """Of system memory. Below 0, the weights page."""
        return self.spare - self.system_context

    @property
    def fits_gpus(self) -> bool:
        return all(self.taken[gpu.name] <= gpu.free - MARGIN for gpu, _ in self.placement.runs)

    @property
    def all_on_gpus(self) -> bool:
        """But for experts."""
        return self.placement.layers == len(self.footprint.weights)

    def parking(self, cache_memory: int | None) -> int:
        """For idle chats and checkpoints, which are in system memory wherever the cache is."""
        if cache_memory:
            return max(0, cache_memory - self.cache)
        return min(max(0, self.left) // 2, max(_PARKING, 2 * self.cache))

    def parking_limit(self, cache_memory: int | None) -> int:
        """What even the latest chat must stay within, or the process would be killed."""
        return max(self.parking(cache_memory), self.left - MARGIN // 2, MARGIN // 2)

    def smaller_machine(self, share: float) -> Machine:
        """One with room for a share of this plan. Devices can have less to give than they say."""
        if not self.placement.runs:
            size = int(share * self.system_context)
            return Machine(self.machine.free - self.spare + size + min(size, MARGIN))
        most = {gpu: int(share * self.taken[gpu.name]) + MARGIN for gpu, _ in self.placement.runs}
        gpus = (replace(gpu, free=min(gpu.free, most.get(gpu, gpu.free))) for gpu in self.machine.gpus)
        return Machine(self.machine.free, tuple(gpus))

    def summary(self) -> str:
        placement, layers = self.placement, len(self.footprint.weights)
        where = " and ".join(gpu.description or gpu.name for gpu, _ in placement.runs) or "the CPU"
        if placement.runs and not self.all_on_gpus:
            where += f" ({placement.layers} of {layers} layers) and the CPU"
        elif placement.host_experts:
            where += f" and the CPU (the experts of {placement.host_experts} of {layers} layers)"
        return f"on {where}, with a context of {self.context:,} tokens"

    def notice(self, options: LoadOptions) -> str:
        """For a user, who should know why a default context holds no coding agent's prompt."""
        notice = f"Running {self.summary()}."
        if (
            options.context
            or options.cache_memory
            or self.context >= min(_AGENT_PROMPT, self.footprint.trained_context)
        ):
            return notice
        if self.all_on_gpus and options.gpu_layers is None and not any(gpu.unified for gpu in self.machine.gpus):
            return f"{notice} A longer one would move layers to the CPU."
        return f"{notice} Memory is short for a longer one."

    def _of_system(self, taken: Counter[str]) -> int:
        return taken[HOST] + sum(taken[gpu.name] for gpu in self.machine.gpus if gpu.unified)


def plan_memory(measure: Measure, machine: Machine, options: LoadOptions) -> Plan:
    """Compute buffers depend on the placement, so each plan is measured with its own, and made again if need be."""
    placement = Placement()
    for _ in range(_ROUNDS):
        plan = _choose(partial(measure, placement), machine, options)
        placement = plan.placement
        plan = replace(plan, footprint=measure(placement, plan.cells))
        if plan.fits_gpus:
            break
    return plan


def _choose(measure: Callable[[int], Footprint], machine: Machine, options: LoadOptions) -> Plan:
    def plan_for(cells: int) -> Plan:
        footprint, room = measure(cells), {gpu: gpu.free - MARGIN for gpu in machine.gpus}
        return Plan(machine, footprint, place(footprint, room, options.gpu_layers), cells, cells)

    budget = options.cache_memory
    context = options.context or _default_context(plan_for, budget)
    if options.context or budget:
        for cells in (min(context, _LONGEST), context):  # even measuring a far longer one takes much memory
            _check(plan_for(cells), budget)
    least = plan_for(context)
    pool = min(least.footprint.slots * context, _LONGEST) if budget else _SMALLEST_POOL
    cells = _largest(context, pool, lambda cells: _is_ample(plan_for(cells), least, budget))
    return replace(plan_for(cells), context=context)


def _default_context(plan_for: Callable[[int], Plan], budget: int | None) -> int:
    usable = plan_for(_USABLE)
    trained = min(usable.footprint.trained_context, _LONGEST)
    smallest, prompt, agent = (min(size, trained) for size in (_SMALLEST, _AGENT_PROMPT, _AGENT))

    def checkpoints() -> int:
        """Each is one slot's share of the part of the cache that does not grow with the context."""
        return _CHECKPOINTS * max(0, 2 * usable.cache - plan_for(2 * _USABLE).cache) // (usable.footprint.slots + 1)

    def suits(context: int) -> bool:
        plan = plan_for(context)
        # A model that leaves the GPU is several times slower, which a default must not cause.
        if not plan.fits_gpus or (usable.all_on_gpus and not plan.all_on_gpus):
            return False
        if budget:
            return plan.cache <= budget // 2
        return plan.system_context <= plan.spare // 2 or (context >= prompt and plan.left >= MARGIN + checkpoints())

    if suits(agent):
        return _largest(agent, trained, lambda context: _is_ample(plan_for(context), plan_for(agent), budget))
    if suits(prompt):
        return prompt
    if budget:
        smallest = _largest(min(_ROUND_SIZES[0], trained), smallest, lambda size: plan_for(size).cache <= budget)
    return _largest(smallest, prompt, suits)


def _is_ample(plan: Plan, least: Plan, budget: int | None) -> bool:
    """Whether more cells than `least` has can be had without taking what anything else needs."""
    kept = (plan.placement.layers, plan.placement.host_experts) == (
        least.placement.layers,
        least.placement.host_experts,
    )
    if not (kept and plan.fits_gpus):
        return False
    if budget:
        return plan.cache <= budget // 2 and plan.system_context <= plan.machine.free
    return plan.cache <= _LONG_CACHE and plan.system_context <= plan.spare // 4


def _largest(low: int, high: int, suits: Callable[[int], bool]) -> int:
    """`high` or a round size, so that the choice stays while free memory wavers. `low` if no larger one suits."""
    if high <= low or suits(high):
        return max(low, high)
    sizes = [low, *(size for size in _ROUND_SIZES if low < size < high)]
    return sizes[bisect_left(sizes, True, lo=1, key=lambda size: not suits(size)) - 1]


def _check(plan: Plan, budget: int | None) -> None:
    limits = [(plan.cache, budget, "cache_memory allows")] if budget else []
    for size, limit, source in [*limits, (plan.system_context, plan.machine.free, "is free")]:
        if size > limit:
            needs = f"a context of {plan.context} tokens needs {-(-size >> 20)} MiB"
            raise InvalidRequest(f"{needs}, more than the {limit >> 20} MiB that {source}", "context")
