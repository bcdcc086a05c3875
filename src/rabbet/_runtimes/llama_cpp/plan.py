"""Plans memory: the context's length, the cache's size and each layer's device. Sizes are in bytes."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from rabbet._core.errors import InvalidRequest
from rabbet._core.options import LoadOptions
from rabbet._runtimes.llama_cpp.machine import Gpu

HOST = "CPU"
EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"  # in a tensor's name
MARGIN = 1 << 30  # left free on each device, as llama.cpp does
_LONG_CACHE = 4 << 30  # at most, for a default context beyond an agent's
_OFFLOAD = 8 << 30  # at most, unless the cache itself is large
_SMALLEST, _USABLE, _LONGEST = 2048, 8192, 1 << 20  # contexts
_AGENT_PROMPT, _AGENT = 32768, 40960  # what a coding agent's first prompt needs, and with room for a reply
_SMALLEST_POOL = 4096  # cells, so that short chats can run side by side
_ROUND_SIZES = [quarters << power for power in range(6, 23) for quarters in range(4, 8)]
_ROUNDS = 3
_CHECKPOINTS = 4  # that the latest chat keeps
IMAGE_CACHE, BOUNDED_IMAGE_CACHE = 512 << 20, 32 << 20


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What llama.cpp would allocate for a model and a context. The lists go by layer, and end with the output layer."""

    weights: Sequence[int]
    experts: Sequence[int]  # of those weights
    cache: Sequence[int]
    embeddings: int  # which stay in system memory
    tied: int  # of those, what the output layer uses too
    compute: Mapping[str, int]  # by device, for the placement that it was measured with
    trained_context: int
    slots: int
    rollback: int = 0  # tokens. `cache` has a copy of the recurrent state for each

    def compute_on(self, device: str) -> int:
        return self.compute.get(device, max(self.compute.values()))


@dataclass(frozen=True)
class Placement:
    """The GPUs take the last layers, in this order, and the CPU takes those before."""

    runs: tuple[tuple[Gpu, int], ...] = ()  # with how many layers each takes
    host_experts: int = 0  # the first layers, whose experts stay in system memory

    @property
    def layers(self) -> int:
        return sum(count for _, count in self.runs)

    def devices(self, layers: int) -> list[str]:
        return [HOST] * (layers - self.layers) + [gpu.name for gpu, count in self.runs for _ in range(count)]


@dataclass(frozen=True)
class FreeMemory:
    system: int
    gpus: tuple[Gpu, ...] = ()
    reserved: int = 0  # of `system`, for other models. Defaults leave it alone, but what a user asks for may take it
    bounded: bool = False  # whether this is a share of a pool's budget, which even the latest chat must stay within
    strict: bool = False  # whether a user set that budget. Weights are then not mapped, or repacked ones count twice
    frugal: bool = False  # whether to leave out what only adds speed, to learn the least that a model needs

    def without(self, size: int, gpu: Gpu | None) -> "FreeMemory":
        """Once `size` is taken on that GPU, or else of system memory."""
        gpus = tuple(replace(each, free=each.free - size) if each == gpu else each for each in self.gpus)
        return replace(self, system=self.system if gpu and not gpu.unified else max(0, self.system - size), gpus=gpus)


@dataclass(frozen=True)
class Plan:
    free: FreeMemory
    footprint: Footprint
    placement: Placement
    context: int
    cells: int
    projector: Counter[str] = field(default_factory=Counter)  # by device; `free` is what it leaves

    @property
    def cache(self) -> int:
        return sum(self.footprint.cache)

    def cache_on(self, device: str) -> int:
        layers = zip(self.placement.devices(len(self.footprint.cache)), self.footprint.cache, strict=True)
        return sum(size for where, size in layers if where == device)

    @property
    def taken(self) -> Counter[str]:
        """By device: the weights, the cache and the compute buffers."""
        return _weights_by_device(self.footprint, self.placement) + _context_by_device(self.footprint, self.placement)

    @property
    def total(self) -> Counter[str]:
        return self.taken + self.projector

    @property
    def charged(self) -> Counter[str]:
        """`total`, with what an integrated GPU takes also counted as system memory."""
        return Counter({**self.total, HOST: self._of_system(self.total)})

    @property
    def image_cache(self) -> int:
        return BOUNDED_IMAGE_CACHE if self.free.bounded else IMAGE_CACHE

    @property
    def spare(self) -> int:
        """System memory beside the weights. Mapped ones count as free, but would page if a cache took their place."""
        runs = self.placement.runs
        twice = self.footprint.tied if runs and runs[-1][0].maps_files else 0
        weights = self._of_system(_weights_by_device(self.footprint, self.placement)) - twice
        return self.free.system - self.free.reserved - weights

    @property
    def system_context(self) -> int:
        """What the cache and the compute buffers take of system memory."""
        return self._of_system(_context_by_device(self.footprint, self.placement))

    @property
    def left(self) -> int:
        """Of system memory. Below 0, the weights page."""
        return self.spare - self.system_context

    @property
    def fits_gpus(self) -> bool:
        return all(self.taken[gpu.name] <= gpu.free - MARGIN for gpu, _ in self.placement.runs)

    @property
    def fits(self) -> bool:
        return self.fits_gpus and self.left >= 0

    @property
    def all_on_gpus(self) -> bool:
        """Apart from experts."""
        return self.placement.layers == len(self.footprint.weights)

    def offload(self, cache_memory: int | None) -> int:
        """For the KV cache of idle chats and for checkpoints, which are in system memory wherever the cache is."""
        if self.free.bounded:
            return max(0, min(self.left, cache_memory - self.cache if cache_memory else self.cache))
        if cache_memory:
            return max(0, cache_memory - self.cache)
        return min(max(0, self.left) // 2, max(_OFFLOAD, 2 * self.cache))

    def offload_limit(self, cache_memory: int | None) -> int:
        """What even the latest chat must stay within, or the process would be killed."""
        if self.free.bounded:
            return self.offload(cache_memory)
        return max(self.offload(cache_memory), self.left - MARGIN // 2, MARGIN // 2)

    def free_for_share(self, share: float) -> FreeMemory:
        """As much free memory as would make a plan of that share of this one's size."""
        if not self.placement.runs:
            size = int(share * self.system_context)
            return replace(self.free, system=self.free.system - self.spare + size + min(size, MARGIN), gpus=())
        most = {gpu: int(share * self.taken[gpu.name]) + MARGIN for gpu, _ in self.placement.runs}
        gpus = (replace(gpu, free=min(gpu.free, most.get(gpu, gpu.free))) for gpu in self.free.gpus)
        return replace(self.free, gpus=tuple(gpus))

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
        is_long = self.context >= min(_AGENT_PROMPT, self.footprint.trained_context)
        if options.context or options.cache_memory or is_long:
            return notice
        if self.all_on_gpus and options.gpu_layers is None and not any(gpu.unified for gpu in self.free.gpus):
            return f"{notice} A longer one would move layers to the CPU."
        return f"{notice} Memory is short for a longer one."

    def _of_system(self, taken: Counter[str]) -> int:
        return taken[HOST] + sum(taken[gpu.name] for gpu in self.free.gpus if gpu.unified)


def plan_memory(measure: Callable[[Placement, int], Footprint], free: FreeMemory, options: LoadOptions) -> Plan:
    """`measure` takes a placement and a number of cells.

    Compute buffers depend on the placement, so each plan is measured with its own, and made again if need be.
    """
    placement = Placement()
    for _ in range(_ROUNDS):
        plan = _choose(partial(measure, placement), free, options)
        placement = plan.placement
        plan = replace(plan, footprint=measure(placement, plan.cells))
        if plan.fits_gpus:
            break
    return plan


def _choose(measure: Callable[[int], Footprint], free: FreeMemory, options: LoadOptions) -> Plan:
    def plan_for(cells: int) -> Plan:
        footprint, room = measure(cells), {gpu: gpu.free - MARGIN for gpu in free.gpus}
        return Plan(free, footprint, _place(footprint, room, options.gpu_layers), cells, cells)

    cache_limit = options.cache_memory
    context = options.context or _default_context(plan_for, cache_limit)
    if options.context or cache_limit:
        for cells in (min(context, _LONGEST), context):  # even measuring a far longer one takes much memory
            _check(plan_for(cells), cache_limit)
    least = plan_for(context)
    pool = min(least.footprint.slots * context, _LONGEST) if cache_limit else _SMALLEST_POOL
    cells = _largest(context, pool, lambda cells: _is_affordable(plan_for(cells), least, cache_limit))
    return replace(plan_for(cells), context=context)


def _default_context(plan_for: Callable[[int], Plan], cache_limit: int | None) -> int:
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
        if cache_limit:
            return plan.cache <= cache_limit // 2
        return plan.system_context <= plan.spare // 2 or (context >= prompt and plan.left >= MARGIN + checkpoints())

    if suits(agent):
        return _largest(agent, trained, lambda context: _is_affordable(plan_for(context), plan_for(agent), cache_limit))
    if suits(prompt):
        return prompt
    if cache_limit:
        smallest = _largest(min(_ROUND_SIZES[0], trained), smallest, lambda size: plan_for(size).cache <= cache_limit)
    return _largest(smallest, prompt, suits)


def _is_affordable(plan: Plan, least: Plan, cache_limit: int | None) -> bool:
    """Whether more cells than `least` has can be had without taking what anything else needs."""
    new, old = plan.placement, least.placement
    if (new.layers, new.host_experts) != (old.layers, old.host_experts) or not plan.fits_gpus:
        return False
    if cache_limit:
        return plan.cache <= cache_limit // 2 and plan.system_context <= plan.free.system - plan.free.reserved
    return plan.cache <= _LONG_CACHE and plan.system_context <= plan.spare // 4


def _largest(low: int, high: int, suits: Callable[[int], bool]) -> int:
    """`high` or a round size, so that the choice stays while free memory varies. `low` if no larger one suits."""
    if high <= low or suits(high):
        return max(low, high)
    sizes = [low, *(size for size in _ROUND_SIZES if low < size < high)]
    return sizes[bisect_left(sizes, True, lo=1, key=lambda size: not suits(size)) - 1]


def _check(plan: Plan, cache_limit: int | None) -> None:
    limits = [(plan.cache, cache_limit, "cache_memory allows")] if cache_limit else []
    for size, limit, source in [*limits, (plan.system_context, plan.free.system, "is free")]:
        if size > limit:
            needs = f"a context of {plan.context} tokens needs {-(-size >> 20)} MiB"
            raise InvalidRequest(f"{needs}, more than the {limit >> 20} MiB that {source}", "context")


def _place(footprint: Footprint, room: Mapping[Gpu, int], asked: int | None) -> Placement:
    """As many layers as fit, or as were asked for. Experts move to the CPU first, since a token uses few of them."""
    count = len(footprint.weights)
    if asked is not None:
        wanted, step = count if asked < 0 else min(asked, count), 1 + max(footprint.weights) // 4
        while (placement := _fill(footprint, room, wanted)).layers < wanted and room:
            room = {gpu: size + step for gpu, size in room.items()}  # to be tried all the same, evenly
        return placement
    for host_experts in [0, *(layer + 1 for layer, size in enumerate(footprint.experts) if size)]:
        if (placement := _fill(footprint, room, count, host_experts)).layers == count:
            break
    return placement


def _fill(footprint: Footprint, room: Mapping[Gpu, int], wanted: int, host_experts: int = 0) -> Placement:
    """From the last layer back, the roomiest GPU first."""
    sizes = [
        weights + footprint.cache[layer] - (footprint.experts[layer] if layer < host_experts else 0)
        for layer, weights in enumerate(footprint.weights)
    ][len(footprint.weights) - wanted :]
    runs = []
    for gpu in sorted(room, key=room.__getitem__, reverse=True):
        left, before = room[gpu] - footprint.compute_on(gpu.name), len(sizes)
        while sizes and sizes[-1] <= left:
            left -= sizes.pop()
        if len(sizes) < before:
            runs.append((gpu, before - len(sizes)))
    return Placement(tuple(reversed(runs)), host_experts if runs else 0)


def _weights_by_device(footprint: Footprint, placement: Placement) -> Counter[str]:
    taken = Counter({HOST: footprint.embeddings - (0 if placement.runs else footprint.tied)})
    for layer, device in enumerate(placement.devices(len(footprint.weights))):
        left = footprint.experts[layer] if layer < placement.host_experts else 0
        taken[device] += footprint.weights[layer] - left
        taken[HOST] += left
    return taken


def _context_by_device(footprint: Footprint, placement: Placement) -> Counter[str]:
    """The cache and the compute buffers."""
    devices = placement.devices(len(footprint.cache))
    taken = Counter({device: footprint.compute_on(device) for device in {HOST, *devices}})
    for device, size in zip(devices, footprint.cache, strict=True):
        taken[device] += size
    return taken
