"""Scores labels by having the model write each of them."""

from collections.abc import Sequence
from contextlib import ExitStack
from queue import SimpleQueue

from rabbet._backends.local.prompt import TokenizedPrompt
from rabbet._core.errors import ContextOverflow
from rabbet._core.events import Finish
from rabbet._engine.request import Owner, Request
from rabbet._engine.sampler import Scores
from rabbet._engine.scheduler import Engine


class LabelProcessor:
    def __init__(self, tokens: list[int], ends: SimpleQueue[Finish | Exception]) -> None:
        self.logprobs: list[float] = []
        self.ends = ends
        self._tokens = tokens

    def process_token(self, token: int, scores: Scores | None) -> bool:
        assert scores
        self.logprobs.append(scores.logprob)
        return len(self.logprobs) < len(self._tokens)

    def forced_tokens(self) -> list[int]:
        return self._tokens[len(self.logprobs) :]

    def finish(self, finish: Finish) -> None:
        self.ends.put(finish)

    def fail(self, error: Exception) -> None:
        self.ends.put(error)


def label_logprobs(engine: Engine, prompt: TokenizedPrompt, replies: Sequence[list[int]], owner: Owner) -> list[float]:
    """They run side by side, on one prefill of the prompt."""
    context, longest = engine.runtime.capacity.context, len(prompt.tokens) + max(map(len, replies))
    if longest > context:
        raise ContextOverflow(longest, context)
    ends = SimpleQueue[Finish | Exception]()
    labels = [LabelProcessor(tokens, ends) for tokens in replies]
    with ExitStack() as running:
        for label in labels:
            request = Request(
                prompt=prompt.tokens, images=prompt.images, output_processor=label, logprobs=0, owner=owner
            )
            running.callback(engine.submit(request))
        for _ in labels:
            if isinstance(end := ends.get(), Exception):
                raise end
    return [sum(label.logprobs) for label in labels]
