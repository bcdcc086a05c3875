"""The n-gram proposer's candidates for one token, each with the keys under which its acceptance rate is counted.

Under a grammar, a reply alternates between expected text and values that the model chooses. The expected text before
a value is its field. Values of one field tend to be alike, or to be copied from like places in their prompts.
"""

from collections.abc import Hashable
from typing import NamedTuple

from rabbet._engine.speculative.acceptance import Statistics
from rabbet._engine.speculative.search import TextSearch

USUAL_TOKENS = 6  # of a value; after these it is unlikely to be one that has come up before

# Acceptance rates to start from. Values in a structure are mostly copied, and prose mostly is not.
_PROSE_PRIORS = {1: 0.1, 2: 0.25, 3: 0.4, 4: 0.55, 8: 0.8, 16: 0.9}  # by the tokens that have matched
_VALUE_PRIORS = {1: 0.65, 2: 0.8, 3: 0.85, 4: 0.85, 8: 0.9, 16: 0.9}
_USUAL_PRIORS = (0.2, 0.4, 0.6, 0.75, 0.85)  # by streak
# By what follows in the copied text: a factor for the chance that a copy goes on, and the chance that the value ends.
_BREAKS = {
    "word": (1, 0.02),
    "capital": (1, 0.1),
    "joint": (0.9, 0.1),  # punctuation within a word
    "space": (0.6, 0.4),
    "title": (0.5, 0.4),  # a space, where the copy gives the next word a capital
    "stop": (0.2, 0.8),
}


class ReplyState(NamedTuple):
    """Where a reply stands. Places are byte offsets into the sequence's text."""

    cursor: int  # where searches begin: how far it has copied
    field: bytes = b""  # the end of all expected text, without its whitespace
    expected: bytes = b""  # the part of that which is still to come
    value: bytes = b""  # the start of what has been chosen since
    size: int = 0  # bytes in the whole value
    tokens: int = 0  # in the whole value
    last: int = -1  # the value's last token
    copy_at: int | None = None  # where a copy would go on
    matched: int = 0  # tokens of the copy so far
    capitals: int = 0  # that the copy has put in so far
    reached: int | None = None  # the end of the value's last copied token in the prompt
    left_at: int | None = None  # where the last long copy broke off

    @property
    def key(self) -> Hashable:
        """Equal for replies at the same point of the same field."""
        return self.field, len(self.expected), self.expected[:1], self.value


class Candidate(NamedTuple):
    token: int
    prior: float
    keys: tuple[Hashable, ...]  # from general to particular


def candidates(state: ReplyState, search: TextSearch, statistics: Statistics) -> list[Candidate]:
    found = [_usual(state, statistics)]
    if state.expected:
        token = search.first_token(state.expected)
        found.append(None if token is None else Candidate(token, 0.85, ("expected", ("expected", token), state.key)))
    elif not state.tokens:
        found += [_opening(state, search, statistics), _mentioned(state, search, statistics)]
    elif state.copy_at is None:
        found.append(_ending(state, statistics, None, None))
    else:
        token, following = search.token_at(state.copy_at), _break_at(search.text, state.copy_at)
        found += [_copy(state, token, following), _ending(state, statistics, token, following)]
        if state.capitals and following == "space":
            found.append(_copy(state, search.token_at(state.copy_at, capitalised=True), "title"))
    return [candidate for candidate in found if candidate]


def usual_start(start: Hashable, statistics: Statistics) -> Candidate | None:
    """The token that mostly came after this start of a reply, as a call's markup or a code fence does."""
    if not (usual := statistics.next_tokens.get(start)):
        return None
    return Candidate(usual.token, _USUAL_PRIORS[usual.streak], (("start", usual.streak), (start, usual.token)))


def _usual(state: ReplyState, statistics: Statistics) -> Candidate | None:
    """The token that mostly came at this point of this field."""
    if state.tokens >= USUAL_TOKENS or not (usual := statistics.next_tokens.get(state.key)):
        return None
    kind = "usual", usual.streak, bool(state.expected or state.value)
    return Candidate(usual.token, _USUAL_PRIORS[usual.streak], (kind, (state.field, *kind, state.value)))


def _opening(state: ReplyState, search: TextSearch, statistics: Statistics) -> Candidate | None:
    """The start of a value, from the place in this prompt that is like where the field's last value was."""
    if not ((anchor := statistics.anchors.get(state.field)) and (found := search.locate(anchor, state.cursor))):
        return None
    start, alike = found
    if (token := search.token_at(start, capitalised=anchor.capitalised)) is None:
        return None
    return Candidate(token, 0.3 + 0.03 * alike, (("anchor", alike), (state.field, "anchor")))


def _mentioned(state: ReplyState, search: TextSearch, statistics: Statistics) -> Candidate | None:
    """The start of a value of the field's enum that the request's own text names."""
    values = [value for value in statistics.choices.get(state.field, ()) if search.mentions(value)]
    if not values or (token := search.first_token(values[0])) is None:
        return None
    kind = "mentioned", len(values) == 1
    return Candidate(token, 0.7 / len(values), (kind, (state.field, *kind)))


def _copy(state: ReplyState, token: int | None, following: str) -> Candidate | None:
    """The next token of the text that is being copied."""
    if token is None:
        return None
    strength = max(length for length in _VALUE_PRIORS if length <= state.matched)
    if not state.field:
        return Candidate(token, _PROSE_PRIORS[strength], (strength,))
    kind = following, min(state.capitals, 2)
    keys = ("copy", strength, *kind), (state.field, "copy", *kind), (state.field, token)
    return Candidate(token, _VALUE_PRIORS[strength] * _BREAKS[following][0], keys)


def _ending(state: ReplyState, statistics: Statistics, token: int | None, following: str | None) -> Candidate | None:
    """The token that mostly ends this field's value, in place of the copy's next `token`."""
    field = state.field
    if not field or not (ending := statistics.endings.get(field) or statistics.endings.get(field[-1:])):
        return None
    kind = "end", following or min(state.tokens, USUAL_TOKENS)
    keys = kind, (field, *kind), (field, *kind, token)
    return Candidate(ending.token, _BREAKS[following][1] if following else 0.25, keys)


def _break_at(text: bytearray, at: int) -> str:
    first, second = text[at : at + 1], text[at + 1 : at + 2]
    if first.isalnum() or b"\x80" <= first < b"\xff":
        return "word"
    if first == b" ":
        return "space" if second.islower() else "capital"
    return "joint" if second.isalnum() and first not in b"\n\xff" else "stop"
