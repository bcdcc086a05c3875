"""Shares the engine among clients, and a client's part among its salts, so that many salts gain it nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from rabbet._engine.request import Owner
from rabbet._engine.sequence import Sequence


class Loads:
    """How many sequences each client, and each of its salts, has running."""

    def __init__(self, running: list[Sequence]) -> None:
        self._running = running
        self._clients = Counter(sequence.owner.client for sequence in running)
        self._owners = Counter(sequence.owner for sequence in running)

    def of(self, sequence: Sequence) -> tuple[int, int]:
        return self._clients[sequence.owner.client], self._owners[sequence.owner]

    def heaviest(self) -> Sequence:
        """The one to preempt when cells run out: the youngest of whoever has most."""
        return max(reversed(self._running), key=self.of)

    def victim_for(self, waiting: Sequence) -> Sequence | None:
        """One to preempt for it."""
        ahead = (sequence for sequence in reversed(self._running) if self.exceeds_share(sequence, waiting))
        return max(ahead, key=self.of, default=None)

    def exceeds_share(self, running: Sequence, waiting: Sequence) -> bool:
        """Whether its owner would have no fewer running if the two traded places, so that they never trade back."""
        ours, theirs = waiting.owner, running.owner
        if ours.client == theirs.client:
            return self._owners[theirs] > self._owners[ours] + 1
        return self._clients[theirs.client] > self._clients[ours.client] + 1


def rotated(queue: Iterable[Sequence], served: Owner) -> list[Sequence]:
    """Whoever has had a turn goes to the back."""
    return sorted(queue, key=lambda sequence: (sequence.owner.client == served.client, sequence.owner == served))


def prefill_shares(tokens: int, sequences: list[Sequence], level: int = 0) -> dict[Sequence, int]:
    """What each may prefill beyond its first token: in equal parts by each field of its owner, then oldest first."""
    shares: dict[Sequence, int] = {}
    prefilling = [sequence for sequence in sequences if sequence.num_pending > 1]
    if level == len(Owner._fields):
        for sequence in prefilling:
            shares[sequence] = min(tokens, sequence.num_pending - 1)
            tokens -= shares[sequence]
        return shares
    groups = defaultdict[object, list[Sequence]](list)
    for sequence in prefilling:
        groups[sequence.owner[level]].append(sequence)
    # The smallest first, so that what it leaves goes to the rest.
    for served, group in enumerate(sorted(groups.values(), key=lambda each: sum(s.num_pending - 1 for s in each))):
        shares |= (part := prefill_shares(tokens // (len(groups) - served), group, level + 1))
        tokens -= sum(part.values())
    return shares
