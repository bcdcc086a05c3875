"""Fits a conversation into the context, by the policy that its caller picked."""

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from itertools import accumulate, takewhile

from rabbet._backends.backend import Turn
from rabbet._backends.prompts import MAX_CHARACTERS_PER_TOKEN, Prompter, Tokenized
from rabbet._engine.window import slide
from rabbet._errors import InvalidRequest
from rabbet._events import Dropped
from rabbet._messages import Message

_SINKS = 4  # models lean on their very first tokens, whatever those say
_FRAMING = 4  # about what a template adds to a message


@dataclass(frozen=True)
class Fitted:
    prompt: Tokenized
    dropped: Dropped = field(default_factory=Dropped)
    head: int | None = None  # the tokens that a sliding window keeps


def fit(prompter: Prompter, turn: Turn) -> Fitted:
    """A policy leaves the reply `max_tokens` of room, or a quarter of the context if that is less or not given."""
    reserve = min(turn.options.max_tokens or prompter.context, max(1, prompter.context // 4))
    if turn.overflow == "drop_turns":
        return _drop_turns(prompter, turn, prompter.context - reserve)
    if turn.overflow == "slide":
        return _slide(prompter, turn, prompter.context - reserve)
    return Fitted(prompter.tokenize(turn))


def _drop_turns(prompter: Prompter, turn: Turn, limit: int) -> Fitted:
    messages = turn.messages
    sizes = [len(prompter.vocabulary.encode(m.text.encode(errors="replace"))) for m in messages]

    def prompt_from(cut: int) -> Tokenized:
        return prompter.tokenize(replace(turn, messages=(*filter(_instructs, messages[:cut]), *messages[cut:])))

    def fits(cut: int) -> bool:
        surely_not = sum(len(message.text) for message in messages[cut:]) > MAX_CHARACTERS_PER_TOKEN * limit
        return not surely_not and len(prompt_from(cut).tokens) <= limit

    cuts = _cuts(messages, sizes, max(1, prompter.context // 4))
    cut = cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)]
    lost = [index for index in range(cut) if not _instructs(messages[index])]
    return Fitted(prompt_from(cut), Dropped(tuple(messages[i] for i in lost), sum(sizes[i] for i in lost)))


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
    prompt = prompter.tokenize(turn)
    opening = next((index for index, message in enumerate(turn.messages) if not _instructs(message)), 0)
    # The head is what the prompt begins with whatever is said: the system message and the template's framing.
    probes = [replace(turn, messages=(*turn.messages[:opening], Message("user", text))) for text in "AB"]
    columns = zip(prompt.tokens, *(prompter.tokenize(probe).tokens for probe in probes), strict=False)
    head = max(
        sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns)), min(_SINKS, prompter.context // 4)
    )
    while head < len(prompt.tokens) and prompt.tokens[head - 1] < 0 and prompt.tokens[head] < 0:
        head += 1
    if head > prompter.context // 2:
        cause = f"the system message takes {head} tokens, more than half of a context of {prompter.context}"
        raise InvalidRequest(f"{cause}, which leaves a window no room to slide", "overflow")
    tokens = slide(prompt.tokens, head, limit, prompter.context)
    return Fitted(replace(prompt, tokens=tokens), Dropped(tokens=len(prompt.tokens) - len(tokens)), head)


def _instructs(message: Message) -> bool:
    return message.role in ("system", "developer")
