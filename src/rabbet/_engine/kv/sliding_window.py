"""A sliding window with a kept head. What stays is prefilled again: shifting cells would move other sequences' too."""


def slide(tokens: list[int], head: int, limit: int, context: int) -> list[int]:
    """At most `limit` tokens. It cuts in whole steps, so that later turns cut at the same place and stay cached."""
    if len(tokens) <= limit:
        return tokens
    step = max(1, (context - head) // 4)
    cut = head + -(-(len(tokens) - limit) // step) * step
    while cut < len(tokens) - 1 and tokens[cut] < 0:  # an image goes whole
        cut += 1
    return tokens[:head] + tokens[cut:]
