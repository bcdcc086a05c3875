"""What a sample of rows can show."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

_Z = 1.959964  # for 95%


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    spread = _Z * math.sqrt(right * (total - right) / total + _Z**2 / 4)
    centre, size = right + _Z**2 / 2, total + _Z**2
    return max(0.0, (centre - spread) / size), min(1.0, (centre + spread) / size)


def auroc(scored: Sequence[tuple[float, bool]]) -> float | None:
    """The chance that a right one scores above a wrong one, with a tie as half. It takes some of each."""
    rights = [score for score, right in scored if right]
    wrongs = sorted(score for score, right in scored if not right)
    if not rights or not wrongs:
        return None
    doubled = sum(bisect_left(wrongs, score) + bisect_right(wrongs, score) for score in rights)
    return doubled / (2 * len(rights) * len(wrongs))


def sign_test(better: int, worse: int) -> float:
    """The chance of a split this uneven, either way, between two that are equally good. It is McNemar's exact test."""
    total = better + worse
    base = math.lgamma(total + 1) - total * math.log(2)
    tail = (math.exp(base - math.lgamma(k + 1) - math.lgamma(total - k + 1)) for k in range(min(better, worse) + 1))
    return min(1.0, 2 * math.fsum(tail))
