"""What a model takes of each device's memory, and which of its layers go where. Sizes are in bytes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rabbet._runtimes.llama_cpp.machine import Gpu

HOST = "CPU"
EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"  # in a tensor's name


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


def weights_by_device(footprint: Footprint, placement: Placement) -> Counter[str]:
    taken = Counter({HOST: footprint.embeddings - (0 if placement.runs else footprint.tied)})
    for layer, device in enumerate(placement.devices(len(footprint.weights))):
        left = footprint.experts[layer] if layer < placement.host_experts else 0
        taken[device] += footprint.weights[layer] - left
        taken[HOST] += left
    return taken


def context_by_device(footprint: Footprint, placement: Placement) -> Counter[str]:
    """The cache and the compute buffers."""
    devices = placement.devices(len(footprint.cache))
    taken = Counter({device: footprint.compute_on(device) for device in {HOST, *devices}})
    for device, size in zip(devices, footprint.cache, strict=True):
        taken[device] += size
    return taken


def place(footprint: Footprint, room: Mapping[Gpu, int], asked: int | None) -> Placement:
    """As many layers as fit, or as were asked for. Experts give way first, since a token uses few of them."""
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
