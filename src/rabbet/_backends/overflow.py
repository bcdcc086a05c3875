"""Drops a conversation's oldest turns until it fits the context. Both backends cut it at the same places."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from rabbet._backends.backend import CHARACTERS_PER_TOKEN, Turn
from rabbet._core.errors import ContextOverflow
from rabbet._core.events import Dropped
from rabbet._core.messages import Message

_FRAMING = 4  # about the tokens that a template adds to a message


def prompt_limit(context: int) -> int:
    """A quarter of the context is left to the reply. Going by `max_tokens` would move the cut between turns."""
    return context - max(1, context // 4)


def drop_turns(turn: Turn, context: int, count: Callable[[Turn], int]) -> tuple[Turn, Dropped]:
    """For a server, where only whole prompts can be counted, and each count takes a request."""
    if (whole := count(turn)) <= prompt_limit(context):
        return turn, Dropped()
    sizes = [len(message.text) // CHARACTERS_PER_TOKEN for message in turn.messages]
    kept, dropped = cut_turns(turn, sizes, count, prompt_limit(context), context // 4)
    return kept, replace(dropped, tokens=whole - count(kept))


def cut_turns(
    turn: Turn, sizes: list[int], count: Callable[[Turn], int], limit: int, step: int
) -> tuple[Turn, Dropped]:
    """`sizes` are the messages' tokens, and `count` gives a whole prompt's."""
    messages = turn.messages

    def kept_from(cut: int) -> Turn:
        return replace(turn, messages=(*filter(is_instruction, messages[:cut]), *messages[cut:]))

    def fits(cut: int) -> bool:
        try:
            return count(kept_from(cut)) <= limit
        except ContextOverflow:
            return False

    cuts = _cuts(messages, sizes, max(1, step))
    cut = cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)]
    lost = [index for index in range(cut) if not is_instruction(messages[index])]
    return kept_from(cut), Dropped(tuple(messages[index] for index in lost), sum(sizes[index] for index in lost))


def _cuts(messages: tuple[Message, ...], sizes: list[int], step: int) -> list[int]:
    """Turns that the prompt may begin with. They lie a step apart, so that later prompts begin alike."""
    before = list(accumulate((size + _FRAMING for size in sizes), initial=0))
    cuts, last, unanswered = [0], 0, 0
    for index, message in enumerate(messages):
        if message.role == "user" and not unanswered:
            last = index
            if before[index] >= before[cuts[-1]] + step:
                cuts.append(index)
        if message.role in ("assistant", "tool"):
            unanswered = len(message.tool_calls) if message.role == "assistant" else max(0, unanswered - 1)
    return cuts if cuts[-1] == last else [*cuts, last]


def is_instruction(message: Message) -> bool:
    return message.role in ("system", "developer")
