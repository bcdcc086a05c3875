"""Picks a token from logits."""

import math
import random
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
_NEGLIGIBLE = -50  # the log of a weight that is not worth the arithmetic, where the best token's weight is 1
_BLOCK = 512  # weights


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
        scores = logits.copy() if allowed is None else _masked(logits, allowed)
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
        """Temperature comes first, then top-k, top-p and min-p.

        Top-p needs no sorting: a token is drawn as if there were no top-p, and if the likelier ones already fill the
        nucleus, another is drawn from among those. The nucleus is always within what is drawn from, so this is exact.
        """
        options = self._options
        tokens, weights = self._candidates(scores, best)
        chance = self._random.random()
        index = _locate(weights, chance)
        if options.top_p < 1:
            total, whole, further = float(weights.sum()), len(weights) in (len(scores), options.top_k), None
            while mass := float((likelier := weights * (weights > weights[index])).sum()):
                if mass >= options.top_p * total and not whole:  # only now does the rest of the vocabulary matter
                    total, whole = float(self._weights(_highest(scores, options.top_k), best).sum()), True
                if mass < options.top_p * total:
                    break
                further = further or random.Random(chance)
                index = _locate(likelier, further.random())
        return int(tokens[index])

    def _candidates(self, scores: Logits, best: float) -> tuple[NDArray[np.intp], Logits]:
        """The tokens that pass top-k and min-p and might pass top-p, with their weights."""
        options = self._options
        # Tokens below this add up to less than what top-p cuts.
        floor = max(options.min_p, (1 - options.top_p) / len(scores), math.exp(_NEGLIGIBLE))
        tokens = np.flatnonzero(scores >= best + options.temperature * math.log(floor))
        scores = scores.take(tokens)
        if 0 < options.top_k < len(tokens):
            kept = np.sort(np.argpartition(scores, -options.top_k)[-options.top_k :])
            tokens, scores = tokens[kept], scores[kept]
        return tokens, self._weights(scores, best)

    def _weights(self, scores: Logits, best: float) -> Logits:
        """Overwrites the scores."""
        scores -= best
        scores /= self._options.temperature
        return np.exp(scores, out=scores)


def score(logits: Logits, tokens: Collection[int], alternatives: int) -> Scores:
    """Of writing any of `tokens`: a model has several ways to end its turn."""
    shifted = logits - logits.max()
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), _LOWEST_LOGPROB)
    top = np.argpartition(logprobs, -alternatives)[-alternatives:].tolist() if alternatives else []
    logprob = float(np.logaddexp.reduce(logprobs[list(tokens)]))
    return Scores(logprob, sorted(((t, float(logprobs[t])) for t in top), key=lambda pair: -pair[1]))


def _masked(logits: Logits, allowed: NDArray[np.bool_]) -> Logits:
    """A mask allows few tokens or nearly all, and handling just the exceptions is several times faster than `where`."""
    if np.count_nonzero(allowed) < len(allowed) // 2:
        scores, tokens = np.full_like(logits, -np.inf), np.flatnonzero(allowed)
        scores[tokens] = logits[tokens]
    else:
        scores = logits.copy()
        scores[np.flatnonzero(~allowed)] = -np.inf
    return scores


def _highest(scores: Logits, count: int) -> Logits:
    return np.partition(scores, -count)[-count:] if 0 < count < len(scores) else scores


def _locate(weights: Logits, chance: float) -> int:
    """Where the running total passes `chance` of the whole. That is slow to add up, so a block is found first."""
    start = 0
    if len(weights) > _BLOCK:
        block, chance = _passing(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), chance)
        start = block * _BLOCK
    return start + _passing(weights[start : start + _BLOCK], chance)[0]


def _passing(weights: Logits, chance: float) -> tuple[int, float]:
    """An index, never of a zero, and how far into its weight `chance` falls. Both chances are below 1."""
    totals = weights.cumsum(dtype=np.float64)
    target = chance * totals[-1]
    index = int(totals.searchsorted(target, "right"))
    before = totals[index - 1] if index else 0
    return index, min(float((target - before) / (totals[index] - before)), math.nextafter(1, 0))
