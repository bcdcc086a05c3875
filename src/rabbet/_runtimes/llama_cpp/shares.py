"""Divides a pool's memory budget among its models. Sizes are in bytes, by device.

A model's share does not depend on which others happen to be loaded, so it has the same context each time. The share
leaves room for the two smallest other models, if they fit: an application uses a few models together, and the small
ones, such as an embedding model, between every two requests to the large one.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from rabbet._core.errors import ModelError, RabbetError
from rabbet._core.gguf_header import read_header
from rabbet._core.options import LoadOptions
from rabbet._runtimes.llama_cpp.devices import gpus
from rabbet._runtimes.llama_cpp.encoder import plan_encoder
from rabbet._runtimes.llama_cpp.plan import HOST, MARGIN, FreeMemory, Plan
from rabbet._runtimes.llama_cpp.planner import PROCESS_BUDGET, ModelParts, kernel_margin, plan_model

_COMPANIONS = 2
_SHORT = 4096  # tokens: no default context is made shorter than about this for the sake of another model
_PER_TOKEN = 1280  # of the vocabulary: llama.cpp's, llguidance's and rabbet's tables, and a batch's logits
_PLENTY = 1 << 60


@dataclass(frozen=True)
class Demand:
    """A model as it would be loaded."""

    parts: ModelParts
    options: LoadOptions
    is_encoder: bool = False  # an embedding model or a reranker, whose plan counts all that it ever holds

    def plan(self, free: FreeMemory, context: int | None = None) -> Plan:
        budget = PROCESS_BUDGET.with_share(free)
        if self.is_encoder:
            return plan_encoder(self.parts.weights, self.options, budget)
        options = self.options.replace(context=self.options.context or context)
        return plan_model(self.parts, options, budget)

    def overhead(self, plan: Plan) -> int:
        """What the model holds in system memory beside its plan. Tied embeddings are there twice if repacked."""
        if self.is_encoder:
            return 0
        tied = 0 if plan.placement.runs else plan.footprint.tied
        images = plan.image_cache if self.parts.projector else 0
        return _PER_TOKEN * self._vocabulary_size + tied + images

    @cached_property
    def _vocabulary_size(self) -> int:
        """With that of the draft model."""
        headers = filter(None, map(read_header, [self.parts.weights[0], *self.parts.draft[:1]]))
        return sum(header.array_lengths.get("tokenizer.ggml.tokens", 0) for header in headers)


@dataclass(frozen=True)
class Share:
    free: FreeMemory  # what the model is planned for
    size: Counter[str]  # the most that it then holds
    context: int


class Budget:
    """`memory` is of the system, up to what that has free. Each GPU has what is free on it now."""

    def __init__(self, memory: int | None, *, use_gpus: bool) -> None:
        now = PROCESS_BUDGET.available(tuple(gpus()) if use_gpus else ())
        free = max(0, now.system - now.reserved)
        system = min(memory, now.system) if memory else free - min(MARGIN, free // 4)
        self._whole = FreeMemory(system, now.gpus, bounded=True, strict=memory is not None)
        self.limits = Counter({HOST: system, **{gpu.name: max(0, gpu.free - MARGIN) for gpu in now.gpus}})
        self._least: dict[Demand, tuple[Counter[str], int]] = {}

    def share(self, model: Demand, others: Sequence[Demand]) -> Share:
        """`others` are the pool's other models, the smallest first."""
        least, overhead = self._least_size(model)
        allowed = self._allowance(least, others[:_COMPANIONS])
        room = tuple(replace(gpu, free=allowed[gpu.name] + MARGIN) for gpu in self._whole.gpus)
        free = replace(self._whole, system=max(0, allowed[HOST] - overhead), gpus=room)
        plan = model.plan(free)
        if plan.left < 0:
            return self._too_large(model, plan.charged[HOST] + overhead)
        growth = 0 if model.is_encoder else plan.offload(model.options.cache_memory) + kernel_margin(plan)
        size = (plan.charged + Counter({HOST: overhead + growth})) & allowed
        return Share(free, size, plan.context)

    def _allowance(self, least: Counter[str], others: Sequence[Demand]) -> Counter[str]:
        """What is left beside all those that fit is divided in proportion to their sizes."""
        together = least
        for other in others:
            with suppress(RabbetError, OSError):  # that is reported when the other one is used
                if (more := together + self._least_size(other)[0]) <= self.limits:
                    together = more
        shares = {device: least[device] / size for device, size in together.items()}
        return Counter({device: int(limit * shares.get(device, 1)) for device, limit in self.limits.items()})

    def _least_size(self, model: Demand) -> tuple[Counter[str], int]:
        """With a short context and room for one such idle chat; and the overhead within that."""
        if model not in self._least:
            plan = model.plan(replace(self._whole, system=_PLENTY, frugal=True), _SHORT)
            idle = (plan.cache + plan.footprint.compute_on(HOST)) * min(_SHORT, plan.cells) // plan.cells
            overhead = model.overhead(plan)
            self._least[model] = plan.charged + Counter({HOST: overhead + idle * (not model.is_encoder)}), overhead
        return self._least[model]

    def _too_large(self, model: Demand, needed: int) -> Share:
        """Unless a user has set the budget, it runs alone and pages its weights, as it would without a pool."""
        if self._whole.strict:
            sizes = f"{-(-needed >> 20)} MiB, and the memory budget has {self.limits[HOST] >> 20} MiB for models"
            raise ModelError(f"it needs {sizes}")
        free = replace(self._whole, bounded=False)
        plan = model.plan(free)
        return Share(free, self.limits, plan.context)
