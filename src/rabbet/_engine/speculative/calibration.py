"""What a drafter's confidence is worth: how often it is how sure, and how often it is then right."""

from bisect import bisect_right

import numpy as np

from rabbet._engine.runtime import Logits

_EDGES = (0.3, 0.5, 0.7, 0.85, 0.95)  # between levels of confidence
# To start from, by level: the trials that it counts for, and the acceptance rate.
_WEIGHTS = (2, 2, 2, 1.5, 1.5, 5)
_RATES = (0.25, 0.45, 0.65, 0.8, 0.9, 0.97)
_TRUST_WEIGHT = 3  # trials
_DECAY = 0.985  # at each trial
_IDLE_DECAY = 0.998  # at each step without one
_NEGLIGIBLE = 8  # logits below the best


def confidence_level(logits: Logits, best: int) -> int:
    """By the probability of the best token."""
    near = logits[logits > logits[best] - _NEGLIGIBLE]
    return bisect_right(_EDGES, 1 / max(1, float(np.exp(near - logits[best]).sum())))


class Calibration:
    def __init__(self) -> None:
        self._trials = [0.0] * len(_RATES)
        self._accepted = [0.0] * len(_RATES)

    def chances(self) -> list[float]:
        """By level. A drafter that is less often right than its levels suggest is also doubted at its rarer ones."""
        expected = sum(trials * rate for trials, rate in zip(self._trials, _RATES, strict=True))
        trust = min(1, (sum(self._accepted) + _TRUST_WEIGHT) / (expected + _TRUST_WEIGHT))
        counts = zip(self._accepted, self._trials, _WEIGHTS, _RATES, strict=True)
        return [(accepted + weight * trust * rate) / (trials + weight) for accepted, trials, weight, rate in counts]

    def expected_gain(self, reward: float, price: float) -> float:
        """Of the next token, whose level is not yet known. It is verified only if its chance covers the price."""
        weights = [trials + weight for trials, weight in zip(self._trials, _WEIGHTS, strict=True)]
        gains = [max(0, chance * reward - price) for chance in self.chances()]
        return sum(weight * gain for weight, gain in zip(weights, gains, strict=True)) / sum(weights)

    def record(self, level: int, is_accepted: bool) -> None:
        self._decay(_DECAY)
        self._trials[level] += 1
        self._accepted[level] += is_accepted

    def age(self) -> None:
        """A drafter that has backed off gives no evidence, so the old fades until it is tried again."""
        self._decay(_IDLE_DECAY)

    def _decay(self, factor: float) -> None:
        self._trials = [count * factor for count in self._trials]
        self._accepted = [count * factor for count in self._accepted]
