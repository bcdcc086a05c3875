"""A draft model on llama.cpp. It is planned and loaded as a part of its target, the model that it drafts for."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from rabbet._core.errors import InvalidRequest
from rabbet._core.vocabulary import Vocabulary
from rabbet._engine.images import ImageChunk
from rabbet._engine.runtime import Capacity, Costs
from rabbet._runtimes.llama_cpp import disk_cache
from rabbet._runtimes.llama_cpp.context import Context, Kernel, capacity_of
from rabbet._runtimes.llama_cpp.library import llama
from rabbet._runtimes.llama_cpp.plan import Footprint, Placement, Plan
from rabbet._runtimes.llama_cpp.probe import Probe
from rabbet._runtimes.llama_cpp.tuning import tune
from rabbet._runtimes.llama_cpp.vocabulary import Tokenizer
from rabbet._runtimes.llama_cpp.weights import Weights

# For models that have not been timed. Only the ratio of two models' times matters.
_CPU_BANDWIDTH, _GPU_BANDWIDTH, _LAYER_SECONDS = 20e9, 400e9, 50e-6
_FEW_CELLS = 256


class DraftProbe:
    """The whole draft model goes on the device of its target's output layer, which is the first to go on a GPU."""

    def __init__(self, paths: Sequence[Path], identity: str, kernel: Kernel) -> None:
        self.paths, self.identity, self.kernel = paths, identity, kernel
        self._probe = Probe(paths, identity)

    def placement(self, target: Placement) -> Placement:
        return Placement(tuple((gpu, self._layers) for gpu, _ in target.runs[-1:]))

    def footprint(self, target: Placement, cells: int) -> Footprint:
        return self._probe.footprint(self.kernel, 0, self.placement(target), cells)

    def added_to(self, target: Footprint, placement: Placement, cells: int) -> Footprint:
        """Both models as one, so that the context and the layers on a GPU are chosen for what they take together."""
        own = self.footprint(placement, cells)
        return replace(
            target,
            weights=[*target.weights[:-1], target.weights[-1] + sum(own.weights)],
            cache=[*target.cache[:-1], target.cache[-1] + sum(own.cache)],
            embeddings=target.embeddings + own.embeddings,
            tied=target.tied + own.tied,
            compute={device: size + own.compute.get(device, 0) for device, size in target.compute.items()},
        )

    def close(self) -> None:
        self._probe.close()

    @cached_property
    def _layers(self) -> int:
        return len(self._probe.footprint(self.kernel, 0, Placement(), _FEW_CELLS).weights)


class DraftRuntime(Context):
    """`target` is the capacity of both models. Room for idle chats is divided as their caches are."""

    def __init__(self, probe: DraftProbe, plan: Plan, target: Capacity, vocabulary: Vocabulary, threads: int) -> None:
        if target.recurrent and not target.rollback:
            cause = "it is recurrent, and llama.cpp cannot roll its state back"
            raise InvalidRequest(f"draft cannot be used with this model: {cause}", "draft")
        footprint = probe.footprint(plan.placement, plan.cells)
        probe.close()
        self._share = sum(footprint.cache) / plan.cache
        self.fingerprint = f"{probe.identity} {probe.kernel}"
        with ExitStack() as resources:
            placement = probe.placement(plan.placement)
            weights = Weights(probe.paths, placement, repack=plan.left >= 0, mapped=not plan.free.strict)
            resources.callback(weights.close)
            self.vocabulary = common_vocabulary(vocabulary, Tokenizer(weights).vocabulary())
            capacity = capacity_of(weights, context=min(plan.context, footprint.trained_context), cells=plan.cells)
            if disk_cache.enabled() and (tuning := tune(probe.identity, weights, capacity, [probe.kernel], threads)):
                capacity = replace(capacity, costs=tuning.costs)
            super().__init__(weights, _with_idle_room(capacity, target, self._share), probe.kernel, threads)
            resources.callback(super().close)
            self._resources = resources.pop_all()

    def rest_of(self, target: Capacity) -> Capacity:
        """What the target keeps."""
        return _with_idle_room(target, target, 1 - self._share)

    def costs_beside(self, weights: Weights, target: Costs) -> Costs:
        """Where the target's pass of one token takes 1."""
        own = self.capacity.costs
        if own.seconds and target.seconds:
            return own.scaled(own.seconds / target.seconds)
        return own.scaled(_typical_seconds(self.weights) / _typical_seconds(weights))

    def prefill_image(self, slot: int, position: int, image: ImageChunk) -> None:
        raise AssertionError("a draft model is shown no images")

    def close(self) -> None:
        self._resources.close()


def common_vocabulary(target: Vocabulary, draft: Vocabulary) -> Vocabulary:
    """The target's tokens that the draft model has too. Within a family, only special and unused ones differ."""
    for token, (ours, theirs) in enumerate(zip(target.pieces, draft.pieces, strict=False)):
        if isinstance(ours, bytes) and isinstance(theirs, bytes) and ours and theirs and ours != theirs:
            texts = [repr(piece.decode(errors="replace")[:40]) for piece in (theirs, ours)]
            cause = f"token {token} is {texts[0]} to it and {texts[1]} to the model"
            advice = "choose a smaller model of the same family"
            raise InvalidRequest(f"draft has another vocabulary than the model ({cause}): {advice}", "draft")
    return replace(target, pieces=target.pieces[: len(draft.pieces)])


def _with_idle_room(capacity: Capacity, whole: Capacity, share: float) -> Capacity:
    return replace(
        capacity,
        offload_budget=int(share * whole.offload_budget),
        offload_limit=int(share * whole.offload_limit),
        one_shot_budget=int(share * whole.one_shot_budget),
    )


def _typical_seconds(weights: Weights) -> float:
    """Of a pass of one token, which reads each weight once, but only some of the experts."""
    used, experts = weights.experts()
    layers = llama.llama_model_n_layer(weights.pointer) + 1
    size = llama.llama_model_size(weights.pointer) * used / experts
    on_gpu = min(1, weights.placement.layers / layers)
    return float(size * (on_gpu / _GPU_BANDWIDTH + (1 - on_gpu) / _CPU_BANDWIDTH) + layers * _LAYER_SECONDS)
