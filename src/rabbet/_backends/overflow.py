"""Fits a conversation into the context, by the policy that its caller picked."""

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from itertools import accumulate

from rabbet._backends.backend import Turn
from rabbet._backends.prompts import Prompter, Tokenized
from rabbet._engine.window import slide
from rabbet._errors import ContextOverflow, InvalidRequest
from rabbet._events import Dropped
from rabbet._messages import Message

_SINKS = 4  # models lean on their very first tokens, whatever those say
_NEAR = 8  # contexts
_FRAMING = 4  # about what a template adds to a message


@dataclass(frozen=True)
class Fitted:
    turn: Turn  # without the messages that were dropped
    prompt: Tokenized
    dropped: Dropped = field(default_factory=Dropped)
    head: int | None = None  # the tokens that a sliding window keeps


def fit(prompter: Prompter, turn: Turn) -> Fitted:
    """A policy leaves a quarter of the context to the reply. Going by `max_tokens` would move the cut between turns."""
    limit = prompter.context - max(1, prompter.context // 4)
    if turn.overflow == "drop_turns":
        return _drop_turns(prompter, turn, limit, step=prompter.context // 4)
    if turn.overflow == "slide":
        return _slide(prompter, turn, limit)
    return Fitted(turn, prompter.tokenize(turn))


def boundaries(prompter: Prompter, fitted: Fitted) -> list[int]:
    """Where later prompts are likely to part from this one: after the system message, and at the last user message."""
    if fitted.head is not None and fitted.dropped:
        return [fitted.head]
    users = [index for index, message in enumerate(fitted.turn.messages) if message.role == "user"]
    return [prompter.shared_length(fitted.turn, fitted.prompt.tokens, index) for index in {*users[:1], *users[-1:]}]


def _drop_turns(prompter: Prompter, turn: Turn, limit: int, *, step: int) -> Fitted:
    messages = turn.messages
    sizes = [prompter.size_of(message) for message in messages]

    def kept_from(cut: int) -> Turn:
        return replace(turn, messages=(*filter(_instructs, messages[:cut]), *messages[cut:]))

    def fits(cut: int) -> bool:
        try:
            return len(prompter.tokenize(kept_from(cut)).tokens) <= limit
        except ContextOverflow:
            return False

    cuts = _cuts(messages, sizes, max(1, step))
    cut = cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)]
    lost = [index for index in range(cut) if not _instructs(messages[index])]
    dropped = Dropped(tuple(messages[index] for index in lost), sum(sizes[index] for index in lost))
    return Fitted(kept_from(cut), prompter.tokenize(kept_from(cut)), dropped)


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


def _slide(prompter: Prompter, turn: Turn, limit: int) -> Fitted:
    # Turns that lie far outside the window go whole, so that the history can grow without end.
    near = _drop_turns(prompter, turn, _NEAR * prompter.context, step=_NEAR * prompter.context // 2)
    turn, prompt = near.turn, near.prompt
    opening = next((index for index, message in enumerate(turn.messages) if not _instructs(message)), 0)
    head = max(prompter.shared_length(turn, prompt.tokens, opening), min(_SINKS, prompter.context // 4))
    while head < len(prompt.tokens) and prompt.tokens[head - 1] < 0 and prompt.tokens[head] < 0:
        head += 1
    if head > prompter.context // 2:
        cause = f"the system message takes {head} tokens, more than half of a context of {prompter.context}"
        raise InvalidRequest(f"{cause}, which leaves a window no room to slide", "overflow")
    tokens = slide(prompt.tokens, head, limit, prompter.context)
    dropped = replace(near.dropped, tokens=near.dropped.tokens + len(prompt.tokens) - len(tokens))
    return Fitted(turn, replace(prompt, tokens=tokens), dropped, head)


def _instructs(message: Message) -> bool:
    return message.role in ("system", "developer")
