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

Totals = SimpleQueue[tuple[int, float] | Exception]


class LabelProcessor:
    def __init__(self, index: int, tokens: list[int], totals: Totals) -> None:
        self.totals = totals
        self._index = index
        self._tokens = tokens
        self._logprobs: list[float] = []

    def process_token(self, token: int, scores: Scores | None) -> bool:
        assert scores
        self._logprobs.append(scores.logprob)
        return len(self._logprobs) < len(self._tokens)

    def forced_tokens(self) -> list[int]:
        return self._tokens[len(self._logprobs) :]

    def finish(self, finish: Finish) -> None:
        self.totals.put((self._index, sum(self._logprobs)))

    def fail(self, error: Exception) -> None:
        self.totals.put(error)


def label_logprobs(engine: Engine, prompt: TokenizedPrompt, replies: Sequence[list[int]], owner: Owner) -> list[float]:
    """They run side by side, on one prefill of the prompt."""
    context, longest = engine.runtime.capacity.context, len(prompt.tokens) + max(map(len, replies))
    if longest > context:
        raise ContextOverflow(longest, context)
    totals, logprobs = Totals(), [0.0] * len(replies)
    with ExitStack() as running:
        for index, tokens in enumerate(replies):
            output_processor = LabelProcessor(index, tokens, totals)
            request = Request(
                prompt=prompt.tokens, images=prompt.images, output_processor=output_processor, logprobs=0, owner=owner
            )
            running.callback(engine.submit(request))
        for _ in replies:
            if isinstance(result := totals.get(), Exception):
                raise result
            logprobs[result[0]] = result[1]
    return logprobs
