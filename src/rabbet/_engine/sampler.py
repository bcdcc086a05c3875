"""Picks a token from logits."""

import math
import random
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rabbet._constraints.matcher import Mask
from rabbet._core.errors import BackendError
from rabbet._core.options import Sampling
from rabbet._engine.runtime import Logits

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

    def __init__(
        self,
        options: Sampling,
        prompt: Sequence[int],
        suppressed: Sequence[int] = (),
        next_options: Callable[[], Sampling] | None = None,
    ) -> None:
        self._options = options
        self._next_options = next_options
        self._random = np.random.default_rng(None if options.seed is None else options.seed % (1 << 64))
        bias = {**options.logit_bias, **dict.fromkeys(suppressed, -math.inf)}
        self._biased, self._bias = np.array(list(bias), np.intp), np.array(list(bias.values()), np.float32)
        self._prompt_end = [token for token in prompt[-REPETITION_WINDOW:] if token >= 0]
        self.reset()

    def reset(self) -> None:
        """The output was rolled back, so its tokens have to be counted again."""
        self._counts, self._num_counted = Counter[int](), 0

    def pick(self, logits: Logits, allowed: Mask | None = None, output: Sequence[int] = ()) -> int | None:
        """The token to follow `output`. `None` if no token is possible.

        A mask allows few tokens, which are then taken out, or nearly all, and then only the candidates are held to it.
        """
        if self._next_options:
            self._options = self._next_options()
        scores = self._adjusted(logits, output)
        if allowed is None:
            return self._choose(scores, int(scores.argmax()))
        if np.count_nonzero(allowed) > len(allowed) // 2 and allowed[best := int(scores.argmax())]:
            return self._choose(scores, best, allowed)
        if not len(scores := scores[tokens := np.flatnonzero(allowed)]):
            return None
        return None if (index := self._choose(scores, int(scores.argmax()))) is None else int(tokens[index])

    def _adjusted(self, logits: Logits, output: Sequence[int]) -> Logits:
        options = self._options
        repeats, counts = options.repetition_penalty != 1, options.presence_penalty or options.frequency_penalty
        if not (repeats or counts or len(self._biased)):
            return logits
        scores = logits.copy()
        if repeats:
            window = [*self._prompt_end, *output[-REPETITION_WINDOW:]][-REPETITION_WINDOW:]
            recent = np.array(list(set(window)), np.intp)
            scores[recent] *= np.where(scores[recent] > 0, 1 / options.repetition_penalty, options.repetition_penalty)
        if counts:
            self._counts.update(output[self._num_counted :])
            self._num_counted = len(output)
            times = np.fromiter(self._counts.values(), np.float32)
            scores[np.fromiter(self._counts, np.intp)] -= options.presence_penalty + options.frequency_penalty * times
        scores[self._biased] += self._bias
        return scores

    def _choose(self, scores: Logits, best: int, allowed: Mask | None = None) -> int | None:
        if (highest := float(scores[best])) == -math.inf:
            return None
        if not math.isfinite(highest):
            raise BackendError("the model's output is not a number; its weights may be damaged")
        return best if self._options.temperature < 1e-6 else self._draw(scores, highest, allowed)

    def _draw(self, scores: Logits, best: float, allowed: Mask | None) -> int:
        """Temperature comes first, then top-k, top-p and min-p.

        Top-p needs no sorting: a token is drawn as if there were no top-p, and if the likelier ones already fill the
        nucleus, another is drawn from among those. The nucleus is always within what is drawn from, so this is exact.
        """
        options = self._options
        tokens, weights = self._candidates(scores, best, allowed)
        chance = self._random.random()
        index = _locate(weights, chance)
        if options.top_p < 1:
            total, whole, further = float(weights.sum()), len(weights) in (len(scores), options.top_k), None
            while mass := float((likelier := weights * (weights > weights[index])).sum()):
                if mass >= options.top_p * total and not whole:  # only now does the rest of the vocabulary matter
                    rest = scores.copy() if allowed is None else scores[allowed]
                    total, whole = float(self._weights(_highest(rest, options.top_k), best).sum()), True
                if mass < options.top_p * total:
                    break
                further = further or random.Random(chance)
                index = _locate(likelier, further.random())
        return int(tokens[index])

    def _candidates(self, scores: Logits, best: float, allowed: Mask | None) -> tuple[NDArray[np.intp], Logits]:
        """The tokens that pass the mask, top-k and min-p and might pass top-p, with their weights."""
        options = self._options
        # Tokens below this add up to less than what top-p cuts.
        floor = max(options.min_p, (1 - options.top_p) / len(scores), math.exp(_NEGLIGIBLE))
        likely = scores >= best + options.temperature * math.log(floor)
        tokens = np.flatnonzero(likely if allowed is None else likely & allowed)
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
    """The logprob is that of any of `tokens`: a model has several ways to end its turn."""
    shifted = logits - logits.max()
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), _LOWEST_LOGPROB)
    top = np.argpartition(logprobs, -alternatives)[-alternatives:].tolist() if alternatives else []
    logprob = float(np.logaddexp.reduce(logprobs[list(tokens)]))
    return Scores(logprob, sorted(((t, float(logprobs[t])) for t in top), key=lambda pair: -pair[1]))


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
