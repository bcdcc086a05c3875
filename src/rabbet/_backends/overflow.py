"""Fits a conversation into the context, by the policy that its caller picked."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate

from rabbet._backends.backend import CHARACTERS_PER_TOKEN, Turn
from rabbet._backends.local.prompt import PromptBuilder, Tokenized
from rabbet._core.errors import ContextOverflow, InvalidRequest
from rabbet._core.events import Dropped
from rabbet._core.messages import Message
from rabbet._engine.kv.sliding_window import slide

_SINKS = 4  # models lean on their very first tokens, whatever those say
_NEAR = 8  # contexts
_FRAMING = 4  # about what a template adds to a message


@dataclass(frozen=True)
class Fitted:
    turn: Turn  # without the messages that were dropped
    prompt: Tokenized
    dropped: Dropped = field(default_factory=Dropped)
    head: int | None = None  # the tokens that a sliding window keeps


def fit(prompt_builder: PromptBuilder, turn: Turn) -> Fitted:
    """A policy leaves a quarter of the context to the reply. Going by `max_tokens` would move the cut between turns."""
    limit = _limit(prompt_builder.context)
    if turn.overflow == "drop_turns":
        return _drop_turns(prompt_builder, turn, limit, step=prompt_builder.context // 4)
    if turn.overflow == "slide":
        return _slide(prompt_builder, turn, limit)
    return Fitted(turn, prompt_builder.tokenize(turn))


def drop_turns(turn: Turn, context: int, count: Callable[[Turn], int]) -> tuple[Turn, Dropped]:
    """The same policy, where only whole prompts can be counted, and each count takes a request."""
    if (whole := count(turn)) <= _limit(context):
        return turn, Dropped()
    sizes = [len(message.text) // CHARACTERS_PER_TOKEN for message in turn.messages]
    kept, dropped = _cut(turn, sizes, count, _limit(context), context // 4)
    return kept, replace(dropped, tokens=whole - count(kept))


def boundaries(prompt_builder: PromptBuilder, fitted: Fitted) -> list[int]:
    """Where later prompts are likely to part from this one: after the system message, and at the last user message."""
    if fitted.head is not None and fitted.dropped:
        return [fitted.head]
    users = [index for index, message in enumerate(fitted.turn.messages) if message.role == "user"]
    return [
        prompt_builder.shared_length(fitted.turn, fitted.prompt.tokens, index) for index in {*users[:1], *users[-1:]}
    ]


def _limit(context: int) -> int:
    return context - max(1, context // 4)


def _drop_turns(prompt_builder: PromptBuilder, turn: Turn, limit: int, *, step: int) -> Fitted:
    sizes = [prompt_builder.size_of(index, message) for index, message in enumerate(turn.messages)]
    kept, dropped = _cut(turn, sizes, lambda each: len(prompt_builder.tokenize(each).tokens), limit, step)
    return Fitted(kept, prompt_builder.tokenize(kept), dropped)


def _cut(turn: Turn, sizes: list[int], count: Callable[[Turn], int], limit: int, step: int) -> tuple[Turn, Dropped]:
    messages = turn.messages

    def kept_from(cut: int) -> Turn:
        return replace(turn, messages=(*filter(_instructs, messages[:cut]), *messages[cut:]))

    def fits(cut: int) -> bool:
        try:
            return count(kept_from(cut)) <= limit
        except ContextOverflow:
            return False

    cuts = _cuts(messages, sizes, max(1, step))
    cut = cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)]
    lost = [index for index in range(cut) if not _instructs(messages[index])]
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


def _slide(prompt_builder: PromptBuilder, turn: Turn, limit: int) -> Fitted:
    # Turns that lie far outside the window go whole, so that the history can grow without end.
    near = _drop_turns(prompt_builder, turn, _NEAR * prompt_builder.context, step=_NEAR * prompt_builder.context // 2)
    turn, prompt = near.turn, near.prompt
    opening = next((index for index, message in enumerate(turn.messages) if not _instructs(message)), 0)
    head = max(prompt_builder.shared_length(turn, prompt.tokens, opening), min(_SINKS, prompt_builder.context // 4))
    while head < len(prompt.tokens) and prompt.tokens[head - 1] < 0 and prompt.tokens[head] < 0:
        head += 1
    if head > prompt_builder.context // 2:
        cause = f"the system message takes {head} tokens, more than half of a context of {prompt_builder.context}"
        raise InvalidRequest(f"{cause}, which leaves a window no room to slide", "overflow")
    tokens = slide(prompt.tokens, head, limit, prompt_builder.context)
    dropped = replace(near.dropped, tokens=near.dropped.tokens + len(prompt.tokens) - len(tokens))
    return Fitted(turn, replace(prompt, tokens=tokens), dropped, head)


def _instructs(message: Message) -> bool:
    return message.role in ("system", "developer")
