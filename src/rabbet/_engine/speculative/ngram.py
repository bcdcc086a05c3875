"""Drafts without a model: by prompt lookup, from the caller's prediction, and from what a field held before."""

import re
from collections.abc import Hashable, Iterator
from functools import reduce

from rabbet._constraints.lookahead import Lookahead
from rabbet._core.vocabulary import Vocabulary
from rabbet._engine.sequence import Sequence, Status
from rabbet._engine.speculative.acceptance import Statistics, StatisticsBySalt
from rabbet._engine.speculative.candidates import USUAL_TOKENS, ReplyState, candidates, usual_start
from rabbet._engine.speculative.prediction import Alignment, Prediction
from rabbet._engine.speculative.proposer import Proposer, Run
from rabbet._engine.speculative.search import TextSearch
from rabbet._engine.token_buffer import NOT_TEXT

_FIELD = 16  # bytes of expected text that tell fields apart
_VALUE = 96  # bytes of a value that are kept
_MARKUP_CHANCE = 0.9
_LONG_COPY = 8  # tokens
_EDIT = 32  # bytes
_WORDS = re.compile(rb"[\w -]*")
_Start = tuple[Hashable, ...]  # the kind of request, and the reply's tokens so far; empty after the first few


class NgramProposer(Proposer):
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._statistics = StatisticsBySalt()
        self._trackers: dict[Sequence, _Tracker] = {}

    def propose(self, sequence: Sequence, lookahead: Lookahead) -> Iterator[Run]:
        return self._trackers[sequence].propose(lookahead, sequence.decoder.likely_markup())

    def observe(self, sequence: Sequence, expected: bytes) -> None:
        self._trackers[sequence].observe(sequence.tokens.ids[-1], expected, sampled=not sequence.appended[-1].forced)

    def reset(self, sequence: Sequence) -> None:
        tokens, request, encode = sequence.tokens, sequence.request, self._vocabulary.encode
        prompt = max(0, len(tokens) - len(sequence.appended))
        cached = min(prompt, sequence.entry.num_reused)
        search = TextSearch(tokens, encode, tokens.offsets[prompt], tokens.offsets[cached])
        if tracker := self._trackers.get(sequence):
            tracker.reset(search)
            return
        statistics = Statistics() if request.repeatable else self._statistics.of(sequence.owner)
        predicted = TextSearch(tokens.with_ids(request.prediction), encode, 0) if request.prediction else None
        kind = bool(request.matcher), bool(request.guard_plan and request.guard_plan.opening)
        self._trackers[sequence] = _Tracker(self._vocabulary, search, statistics, predicted, kind)

    def release(self, sequence: Sequence) -> None:
        tracker = self._trackers.pop(sequence, None) if sequence.status is Status.FINISHED else None
        if tracker and sequence.decoder.finished:
            tracker.end_value()

    def close(self) -> None:
        self._trackers.clear()


class _Tracker:
    """Follows one reply: which field it is in, and where it is copying from."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        search: TextSearch,
        shared: Statistics,
        predicted: TextSearch | None,
        kind: Hashable,
    ) -> None:
        self._vocabulary = vocabulary
        self._search = search
        self._shared = shared
        self._own = Statistics()  # for free text, which may be a copy in one reply and not in the next
        self._state = ReplyState(search.own_start)
        self._start: _Start = (kind,)
        self._prediction, self._alignment = predicted and Prediction(predicted), Alignment()

    def propose(self, lookahead: Lookahead, markup: list[int]) -> Iterator[Run]:
        """Chains the likeliest candidates that the grammar allows. `markup` is what the dialect usually has next."""
        state, prediction, alignment, start = self._state, self._prediction, self._alignment, self._start
        while True:
            state = _expecting(state, lookahead.likely_text())
            statistics = self._statistics(state)
            found = candidates(state, self._search, statistics)
            rated = [(statistics.rates.chance(each.prior, each.keys), each.token) for each in found]
            if start and (usual := usual_start(start, self._shared)):
                rated.append((self._shared.rates.chance(usual.prior, usual.keys), usual.token))
            if prediction and (predicted := prediction.candidate(alignment)):
                rated.append(predicted)
            if markup:
                rated.append((_MARKUP_CHANCE, markup[0]))
            best = next((each for each in sorted(rated, reverse=True) if lookahead.take(each[1])), None)
            if not best or lookahead.finished:
                return
            run = [best[1], *lookahead.take_forced()]
            if lookahead.finished:  # a reply's last tokens need no pass
                return
            yield Run(run, best[0])
            state, start = self._after(state, run[0]), _extended(start, run)
            for token in run[1:]:
                state = self._after(_expecting(state, state.expected or self._piece(token)), token)
            if prediction:
                alignment = reduce(prediction.after, map(self._piece, run), alignment)
            markup = markup[len(run) :] if markup[: len(run)] == run else []

    def observe(self, token: int, expected: bytes, *, sampled: bool) -> None:
        """Records which candidates would have been accepted, drafted or not, and moves past the token."""
        state, piece = self._state, self._piece(token)
        if self._start and sampled and token not in self._vocabulary.ends:
            if usual := usual_start(self._start, self._shared):
                self._shared.rates.record(usual.keys, usual.token == token)
            self._shared.next_tokens.add(self._start, token)
        self._start = _extended(self._start, [token])
        if self._prediction:
            if sampled:
                self._prediction.record(self._alignment, token)
            self._alignment = self._prediction.after(self._alignment, piece)
        if not sampled:
            expected = state.expected or piece
        if expected and state.tokens:
            state = self.end_value(expected)
        state = _expecting(state, expected)
        if sampled:
            statistics = self._statistics(state)
            for candidate in candidates(state, self._search, statistics):
                statistics.rates.record(candidate.keys, candidate.token == token)
            if state.field and state.tokens < USUAL_TOKENS and token not in self._vocabulary.ends:
                statistics.next_tokens.add(state.key, token)
        state = self._after(state, token)
        self._state = self._looked_up(state) if state.tokens and state.copy_at is None else state

    def end_value(self, expected: bytes = b"") -> ReplyState:
        """Records how the value ended, and where in the prompt it came from."""
        state, statistics = self._state, self._shared
        if not (state.field and state.tokens):
            return state
        if (last := self._piece(state.last)).isalnum():  # it is one of an enum, and the rest of it is expected
            copied = state.value + _WORDS.findall(expected)[0]
            statistics.choices.add(state.field, copied[:_VALUE])
        else:
            statistics.endings.add(state.field, state.last)
            statistics.endings.add(state.field[-1:], state.last)
            copied = state.value[: max(0, state.size - len(last.lstrip(b".")))]
        if copied and (found := self._search.anchor_of(copied, state.cursor)):
            statistics.anchors.put(state.field, found[0])
            return state._replace(reached=found[1])
        return state

    def reset(self, search: TextSearch) -> None:
        search.own_start = min(self._search.own_start, search.prompt_end)  # after preemption, all of it is cached
        self._search, self._start = search, ()
        self._state = ReplyState(min(self._state.cursor, search.prompt_end), self._state.field)
        self._alignment = Alignment(None, 0, self._alignment.left)

    def _after(self, state: ReplyState, token: int) -> ReplyState:
        piece, expected = self._piece(token), state.expected
        if not (piece.startswith(expected) or expected.startswith(piece)):
            return state._replace(field=state.field.removesuffix(_field(expected)) + _field(piece), expected=b"")
        chosen, start = piece[len(expected) :], state.copy_at
        if not chosen:
            return state._replace(expected=expected[len(piece) :])
        anchor = None if state.tokens else self._shared.anchors.get(state.field)
        if anchor and (found := self._search.locate(anchor, state.cursor)):
            start = found[0]
        original = b"" if start is None else self._search.text[start : start + len(chosen)]
        copies = original == chosen or (bool(state.field) and original == chosen.lower())
        end = start + len(chosen) if start is not None and copies else None
        return ReplyState(
            cursor=state.cursor if state.field or start is None else start,
            field=state.field,
            value=(state.value + chosen)[:_VALUE],
            size=state.size + len(chosen),
            tokens=state.tokens + 1,
            last=token,
            copy_at=end,
            matched=(state.matched + 1 if state.tokens else 2) if copies else 0,  # an anchor is as good as a token
            capitals=state.capitals + (original != chosen) if copies else 0,
            reached=end if end and end <= self._search.prompt_end else state.reached,
            left_at=start if not copies and state.matched >= _LONG_COPY else state.left_at,
        )

    def _looked_up(self, state: ReplyState) -> ReplyState:
        """Finds the reply's last tokens in the text. Most edits are small, so a match just past one counts as long."""
        left = state.left_at
        if not (found := self._search.find_suffix(state.tokens, state.size, state.cursor if left is None else left)):
            return state
        resumes = left is not None and left < found[0] <= left + _EDIT
        return state._replace(copy_at=found[0], matched=_LONG_COPY if resumes else found[1])

    def _statistics(self, state: ReplyState) -> Statistics:
        return self._shared if state.field else self._own

    def _piece(self, token: int) -> bytes:
        piece = self._vocabulary.pieces[token]
        return piece if isinstance(piece, bytes) else NOT_TEXT


def _extended(start: _Start, tokens: list[int]) -> _Start:
    return (*start, *tokens) if start and len(start) + len(tokens) <= USUAL_TOKENS else ()


def _expecting(state: ReplyState, expected: bytes) -> ReplyState:
    """The state once `expected` is known to be likely. That mostly begins with what was expected before."""
    if expected == state.expected:
        return state
    if not expected:
        return state._replace(expected=b"")
    added = expected.removeprefix(state.expected)
    return ReplyState(state.reached or state.cursor, _field(state.field + added), expected)


def _field(text: bytes) -> bytes:
    """Without whitespace, so that statistics from one layout hold in another."""
    return b"".join(text.split())[-_FIELD:]
