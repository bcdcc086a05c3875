"""What the engine is asked to generate, and where the tokens go."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from rabbet._constraints.guard_runner import GuardPlan
from rabbet._constraints.matcher import Matcher
from rabbet._core.events import Finish
from rabbet._core.options import Sampling
from rabbet._engine.images import ImageChunk
from rabbet._engine.sampler import Scores


class Owner(NamedTuple):
    client: str = ""  # who is owed a fair share
    salt: str | None = None
    adapter: str | None = None  # the LoRA adapter that it runs under

    @property
    def scope(self) -> tuple[str | None, str | None]:
        """Only requests with the same one share any state."""
        return self.salt, self.adapter


class OutputProcessor(Protocol):
    """Called on the engine's thread, so it must be quick and must not block."""

    def process_token(self, token: int, scores: Scores | None) -> bool:
        """Takes the reply's next token, once it can no longer be rolled back. False ends the reply there."""

    def forced_tokens(self) -> list[int]:
        """Tokens that must come next, whatever the model wants."""

    def finish(self, finish: Finish) -> None: ...

    def fail(self, error: Exception) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: Sequence[int]
    images: Mapping[int, ImageChunk] = field(default_factory=dict)  # by their first placeholder token
    output_processor: OutputProcessor
    on_start: Callable[[int], None] | None = None  # given the cached part of the prompt, on the engine's thread
    sampling: Sampling = field(default_factory=Sampling)
    next_sampling: Callable[[], Sampling] | None = None  # replaces it at each token, except for seed and bias
    max_tokens: int | None = None
    logprobs: int | None = None
    matcher: Matcher | None = None
    guard_plan: GuardPlan | None = None
    boundaries: Sequence[int] = ()  # lengths of the prompt at which a checkpoint would pay
    window_head: int | None = None  # if set, a full context slides, and keeps this many tokens at its start
    reuse: bool = True  # whether it may start from a cached prefix
    owner: Owner = field(default_factory=Owner)
    prediction: Sequence[int] = ()  # what the reply is expected to be like, to draft from
    background: bool = False  # for throughput: it waits while other background requests fill the passes

    @property
    def repeatable(self) -> bool:
        """Whether its batches must not depend on other replies, since their shapes change how sums are rounded."""
        return not self.reuse or (self.sampling.seed is not None and self.sampling.temperature > 0)
