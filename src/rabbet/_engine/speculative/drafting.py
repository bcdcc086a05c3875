"""Drafts from a model's logits, under each reply's grammar, and only while that is expected to save time.

Times are in passes of one token of the target, the model that is drafted for. They come from `Costs` and never from a
clock, so that the same request gets the same batches.
"""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from typing import Protocol

import numpy as np

from rabbet._constraints.lookahead import Lookahead
from rabbet._core.salt import salted
from rabbet._engine.runtime import Costs, Logits, Runtime
from rabbet._engine.sequence import Sequence, Status
from rabbet._engine.speculative.calibration import Calibration, confidence_level
from rabbet._engine.speculative.proposer import Proposer, Run
from rabbet._engine.throttle import charging

_MAX_RUNS = 15
_PRICE_SPAN = 4  # runs
_SCOPES = 256  # whose history is kept
_USUAL_STEPS = 48  # in a reply, to start from
_STEPS_DECAY = 0.7  # at each reply
_RECENT_DECAY = 0.7  # at each run
_logger = logging.getLogger("rabbet.engine")


class Drafter(Protocol):
    """Gives logits that are cheaper than the target's, for the target's tokens."""

    costs: Costs

    def num_pending(self, sequence: Sequence) -> int | None:
        """The tokens that it must compute before it can draft. None if it cannot now."""

    def logits(self, drafts: Mapping[Sequence, list[int]]) -> dict[Sequence, Logits]:
        """One pass, for what follows each sequence's tokens and then its draft. It may leave sequences out.

        In each step the drafts are empty at first, and then grow.
        """

    def release(self, sequence: Sequence) -> None:
        """The sequence has stopped running, or was rolled back."""

    def close(self) -> None: ...


@dataclass
class _History:
    """Of the replies under one salt and adapter."""

    calibrations: dict[Hashable, Calibration] = field(default_factory=lambda: defaultdict(Calibration))
    usual_steps: float = _USUAL_STEPS  # of a reply, at which drafting would pay
    missed: float = 0  # the gain that was passed up, to spare the prefill of prefixes that replies share


@dataclass
class _Reply:
    history: _History
    calibration: Calibration = field(default_factory=Calibration)  # for this step
    steps: int = 0  # at which drafting would have paid
    length: int = 0  # of the reply at the last step
    paid: float = 0  # of the history's missed gain, for a prefill that may take several steps
    recent_chance: float = 0.7  # of its latest runs, since easy text comes in stretches
    rival_chance: float = 0
    runs: list[Run] = field(default_factory=list)
    unchecked: deque[tuple[int, int | None]] = field(default_factory=deque)  # draft tokens; if not forced, with a level
    failed: bool = False


@dataclass
class _Draft:
    """One sequence's, while it grows."""

    lookahead: Lookahead
    room: int
    tokens: list[int] = field(default_factory=list)
    chance: float = 1  # that all of it is accepted
    progress: float = 1  # the sampled tokens that this step is expected to give
    spent: float = 0  # beyond a pass without it
    deficit: float = 0  # of its last runs, which are verified only if further ones make up for that


class DraftProposer(Proposer):
    """It goes before `rival` in the engine's list, and stands back wherever that one's free draft is as good."""

    def __init__(self, drafter: Drafter, target: Runtime, rival: Proposer) -> None:
        self._drafter = drafter
        self._target = target
        self._costs = target.capacity.costs
        self._rival = rival
        self._history_of = lru_cache(_SCOPES)(lambda _scope: _History())
        self._replies: dict[Sequence, _Reply] = {}
        self._width = 1  # sequences in the coming pass

    def prepare(self, sequences: list[Sequence]) -> None:
        self._width = len(sequences)
        try:
            with ExitStack() as lookaheads:
                wanted = [sequence for sequence in sequences if self._begin_step(sequence)]
                drafts = {
                    sequence: _Draft(lookaheads.enter_context(sequence.decoder.lookahead()), self._room(sequence))
                    for sequence in wanted
                }
                while drafts:
                    drafts = self._grow(drafts)
        except Exception:
            _logger.exception("drafting failed, and is off for the replies under way")
            for sequence in sequences:
                self._replies[sequence].failed = True
                self._drafter.release(sequence)

    def propose(self, sequence: Sequence, lookahead: Lookahead) -> list[Run]:
        reply = self._replies[sequence]
        return reply.runs if reply.runs and reply.runs[0].chance > reply.rival_chance else []

    def observe(self, sequence: Sequence, expected: bytes) -> None:
        """Draft tokens that were not worth verifying count too, as far as the reply shows them."""
        reply = self._replies[sequence]
        if reply.unchecked:
            token, level = reply.unchecked.popleft()
            is_right = token == sequence.tokens.ids[-1]
            if level is not None:
                reply.calibration.record(level, is_right)
            if not is_right:
                reply.unchecked.clear()

    def reset(self, sequence: Sequence) -> None:
        if reply := self._replies.get(sequence):
            reply.unchecked.clear()
            self._drafter.release(sequence)
        else:
            history = _History() if sequence.request.repeatable else self._history_of(sequence.owner.scope)
            self._replies[sequence] = _Reply(history)

    def release(self, sequence: Sequence) -> None:
        if sequence.status is Status.FINISHED and (reply := self._replies.pop(sequence, None)) and reply.steps:
            reply.history.usual_steps += (1 - _STEPS_DECAY) * (reply.steps - reply.history.usual_steps)
        self._drafter.release(sequence)

    def close(self) -> None:
        self._replies.clear()
        self._drafter.close()

    # Whether to draft

    def _begin_step(self, sequence: Sequence) -> bool:
        """Whether the drafter should run for this sequence. Never before a reply's first token, which would wait."""
        reply = self._replies[sequence]
        recent, reply.length = max(1, len(sequence.appended) - reply.length), len(sequence.appended)
        reply.runs = []
        reply.unchecked.clear()
        if reply.failed or not sequence.is_decoding or sequence.backlog or self._room(sequence) < 1:
            return False
        reply.calibration = reply.history.calibrations[_kind(sequence)]
        reward, price = self._pass_cost(0), self._price(0)
        gain = reply.calibration.expected_gain(reward, price) - self._drafter_cost(recent)
        if gain > 0:
            reply.rival_chance = self._rival_chance(sequence)
            if (gain := gain - max(0, reply.rival_chance * reward - price)) > 0:
                reply.steps += 1
                if self._is_worth_prefilling(sequence, gain, recent):
                    return True
        reply.calibration.age()
        return False

    def _rival_chance(self, sequence: Sequence) -> float:
        with salted(sequence.owner.salt), charging(sequence), sequence.decoder.lookahead() as lookahead:
            return next((run.chance for run in self._rival.propose(sequence, lookahead)), 0)

    def _is_worth_prefilling(self, sequence: Sequence, gain: float, recent: int) -> bool:
        """The rest of the reply must pay for it. One that has outlasted the usual ones likely goes on as long again.

        A prefix that the target had cached will likely come again, so earlier replies' missed gains pay for that too.
        """
        if (pending := self._drafter.num_pending(sequence)) is None:
            return False
        reply, behind, token = self._replies[sequence], max(0, pending - recent), self._drafter.costs.token
        history, own = reply.history, min(behind, len(sequence.tokens) - sequence.entry.num_reused)
        expected = gain * min(sequence.room, max(reply.steps, history.usual_steps - reply.steps))
        if own * token > expected:
            return False
        if (lacking := behind * token - expected - reply.paid) > history.missed:
            history.missed += gain
            return False
        if lacking > 0:
            history.missed, reply.paid = history.missed - lacking, reply.paid + lacking
        return True

    # The draft

    def _grow(self, drafts: dict[Sequence, _Draft]) -> dict[Sequence, _Draft]:
        """Adds a run to each, in one pass of the drafter. Returns those for which another is expected to pay."""
        growing = {}
        for sequence, logits in self._drafter.logits({each: draft.tokens for each, draft in drafts.items()}).items():
            reply, draft = self._replies[sequence], drafts[sequence]
            with salted(sequence.owner.salt), charging(sequence):
                if self._add_run(reply, draft, logits) and self._is_worth_growing(reply, draft):
                    growing[sequence] = draft
        return growing

    def _add_run(self, reply: _Reply, draft: _Draft, logits: Logits) -> bool:
        lookahead = draft.lookahead
        if not (choice := _choose(logits, lookahead, self._target.vocabulary.ends)):
            return False
        token, level = choice
        forced = lookahead.take_forced()
        reply.unchecked += [(token, level), *((each, None) for each in forced)]
        if lookahead.finished:  # a reply's last tokens need no pass
            return False
        reply.runs.append(Run([token, *forced], reply.calibration.chances()[level]))
        reply.recent_chance += (1 - _RECENT_DECAY) * (reply.runs[-1].chance - reply.recent_chance)
        draft.tokens += reply.runs[-1].tokens
        return True

    def _is_worth_growing(self, reply: _Reply, draft: _Draft) -> bool:
        """A further token must come cheaper than this step's others, or it had better wait for the next step."""
        count, last = len(reply.runs), reply.runs[-1]
        if count >= _MAX_RUNS or len(draft.tokens) >= draft.room or reply.runs[0].chance <= reply.rival_chance:
            return False
        draft.chance *= last.chance
        draft.progress += draft.chance
        draft.spent += self._drafter_cost(1) + (1 - draft.chance) * self._costs.token * (len(last.tokens) - 1)
        reward = draft.chance * (self._pass_cost(count) + draft.spent) / draft.progress
        draft.deficit = max(0, draft.deficit + self._price(count - 1) - reward)
        calibration, step = reply.calibration, self._drafter_cost(len(last.tokens))
        if calibration.expected_gain(reward, draft.deficit + self._price(count)) > step:
            return True
        # Costs rise in steps, so a token that is too dear alone may pay together with the next few.
        rewards = accumulate(reward * reply.recent_chance**more for more in range(1, _PRICE_SPAN + 1))
        return any(
            each > draft.deficit + self._price(count, more) + more * step for more, each in enumerate(rewards, 1)
        )

    # One sequence's share of what passes cost, if the others do as it does

    def _room(self, sequence: Sequence) -> int:
        """In tokens. On a recurrent target a draft would take the sequence out of a shared pass."""
        capacity, width = self._target.capacity, self._width
        if capacity.recurrent and width > 1:
            return 0
        shared = min(capacity.outputs // width - 1, capacity.batch // width - sequence.num_pending)
        return min(shared, capacity.draft_limit(sequence.num_pending, width), sequence.room - 1)

    def _pass_cost(self, runs: int) -> float:
        return self._costs.of(self._width * (1 + runs)) / self._width + self._costs.row * runs

    def _price(self, runs: int, more: int = 1) -> float:
        """Of verifying so many more runs."""
        return max(0, self._pass_cost(runs + more) - self._pass_cost(runs))

    def _drafter_cost(self, tokens: int) -> float:
        return self._drafter.costs.of(self._width * tokens) / self._width


def _kind(sequence: Sequence) -> Hashable:
    """Drafts are accepted less often at a temperature, and where the drafter cannot see an image."""
    request = sequence.request
    sampling = request.next_sampling() if request.next_sampling else request.sampling
    return sampling.temperature > 0, sequence.decoder.in_value, bool(request.images)


def _choose(logits: Logits, lookahead: Lookahead, ends: frozenset[int]) -> tuple[int, int] | None:
    """Takes the likeliest token that the grammar allows, and gives its level of confidence. None at the reply's end.

    The mask is computed only if the first choice is refused.
    """
    best = int(logits.argmax())
    if best in ends or not lookahead.take(best):
        if not lookahead.matcher:
            return None
        logits = np.where(lookahead.matcher.mask()[: len(logits)], logits, np.float32(-math.inf))
        if (best := int(logits.argmax())) in ends or not lookahead.take(best):
            return None
    return best, confidence_level(logits, best)
