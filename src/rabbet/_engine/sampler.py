"""Picks a token from logits."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rabbet._engine.runtime import Logits
from rabbet._errors import BackendError
from rabbet._options import Sampling

REPETITION_WINDOW = 64  # tokens, the prompt's included, as in llama.cpp
_LOWEST_LOGPROB = -9999.0  # stands for an impossible token, since JSON has no infinity


@dataclass(frozen=True, slots=True)
class Scores:
    logprob: float
    top: Sequence[tuple[int, float]]


class Sampler:
    """One sequence's choices. It draws one random number for each, so drafts cannot change what a seed gives."""

    def __init__(self, options: Sampling, prompt: Sequence[int], suppressed: Sequence[int] = ()) -> None:
        self._options = options
        self._random = np.random.default_rng(None if options.seed is None else options.seed % (1 << 64))
        bias = {**options.logit_bias, **dict.fromkeys(suppressed, -math.inf)}
        self._biased, self._bias = np.array(list(bias), np.intp), np.array(list(bias.values()), np.float32)
        self._recent = [token for token in prompt[-REPETITION_WINDOW:] if token >= 0]
        self._counts: Counter[int] = Counter()

    def note(self, token: int) -> None:
        self._recent.append(token)
        self._counts[token] += 1

    def forget(self, tokens: Sequence[int]) -> None:
        """The last ones noted."""
        self._counts -= Counter(tokens)
        del self._recent[-len(tokens) :]

    def pick(self, logits: Logits, allowed: NDArray[np.bool_] | None = None) -> int | None:
        """`None` if no token is possible."""
        scores = logits.copy() if allowed is None else np.where(allowed, logits, np.float32(-np.inf))
        self._penalise(scores)
        scores[self._biased] += self._bias
        best = int(scores.argmax())
        if scores[best] == -np.inf:
            return None
        if not np.isfinite(scores[best]):
            raise BackendError("the model's output is not a number; its weights may be damaged")
        return best if self._options.temperature < 1e-6 else self._draw(scores, float(scores[best]))

    def _penalise(self, scores: Logits) -> None:
        options = self._options
        if options.repetition_penalty != 1:
            recent = np.array(list(set(self._recent[-REPETITION_WINDOW:])), np.intp)
            scores[recent] *= np.where(scores[recent] > 0, 1 / options.repetition_penalty, options.repetition_penalty)
        if options.presence_penalty or options.frequency_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            scores[np.fromiter(self._counts, np.intp)] -= options.presence_penalty + options.frequency_penalty * counts

    def _draw(self, scores: Logits, best: float) -> int:
        """Temperature comes first, then top-k, top-p and min-p."""
        options = self._options
        # Below e^-50 of the best a token has no chance worth the arithmetic.
        tokens = np.flatnonzero(scores >= best - 50 * options.temperature)
        weights = np.exp((scores[tokens] - np.float32(best)) / np.float32(options.temperature))
        if 0 < options.top_k < len(tokens):
            kept = np.sort(np.argpartition(weights, -options.top_k)[-options.top_k :])
            tokens, weights = tokens[kept], weights[kept]
        kept = np.flatnonzero(weights >= max(options.min_p, _nucleus_floor(weights, options.top_p, options.min_p)))
        totals = np.cumsum(weights[kept], dtype=np.float64)
        return int(tokens[kept[np.searchsorted(totals, self._random.random() * totals[-1])]])


def score(logits: Logits, tokens: Collection[int], alternatives: int) -> Scores:
    """Of writing any of `tokens`: a model has several ways to end its turn."""
    shifted = logits - logits.max()
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), _LOWEST_LOGPROB)
    top = np.argpartition(logprobs, -alternatives)[-alternatives:].tolist() if alternatives else []
    logprob = float(np.logaddexp.reduce(logprobs[list(tokens)]))
    return Scores(logprob, sorted(((t, float(logprobs[t])) for t in top), key=lambda pair: -pair[1]))


def _nucleus_floor(weights: Logits, top_p: float, min_p: float) -> float:
    """The smallest weight among the likeliest tokens that make up `top_p` of the whole."""
    if top_p >= 1:
        return 0
    total = float(weights.sum(dtype=np.float64))
    # Tokens below this bound add up to less than what is cut, so only the others need sorting.
    bound = min(max((1 - top_p) * total / len(weights), min_p), 1)
    ranked = np.sort(weights[weights >= bound])[::-1]
    last = int(np.searchsorted(np.cumsum(ranked, dtype=np.float64), top_p * total))
    return float(ranked[min(last, len(ranked) - 1)])
