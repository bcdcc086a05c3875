"""How sure the model was of each part of a value."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from rabbet._core.events import Logprob
from rabbet._json.partial import Span, spans


def confidence(text: str, logprobs: Sequence[Logprob], offset: int) -> dict[str, float]:
    """A probability for each path of the JSON `text`, which begins `offset` bytes into the tokens.

    The offset is negative if the caller began the text. Values that the model had no part in are left out.
    """
    data = text.encode(errors="replace")
    bounds = list(accumulate((len(token.bytes) for token in logprobs), initial=-offset))
    spelling = [0.0] * len(logprobs)  # the logprobs of the tokens that spell values
    ranges = {}
    for span in spans(text):
        start, end, is_leaf = _content(data, span)
        if end > bounds[0]:
            first, last = max(0, bisect_right(bounds, start) - 1), min(bisect_left(bounds, end), len(logprobs))
            ranges[span.path] = first, last
            if is_leaf:
                spelling[first:last] = [token.logprob for token in logprobs[first:last]]
    sums = list(accumulate(spelling, initial=0.0))
    return {path: math.exp(sums[last] - sums[first]) for path, (first, last) in ranges.items()}


def _content(data: bytes, span: Span) -> tuple[int, int, bool]:
    """What lies between the quotes or brackets. If nothing does, the closing one is what the model chose."""
    if data[span.start] not in b'"[{':
        return span.start, span.end, True
    is_string = data[span.start] == ord('"')
    inside = data[span.start + 1 : span.end - 1]
    if not (inside if is_string else inside.strip()):
        return span.end - 1, span.end, True
    return span.start + 1, span.end - 1, is_string
