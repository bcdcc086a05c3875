"""A draft model: a small one with the target's vocabulary, and a KV cache of its own that follows the sequences.

It sees a sequence without its images, and computes nothing for one until it is asked to draft.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from rabbet._engine.kv.cache import CacheEntry, KVCache, PrefixMatch
from rabbet._engine.runtime import Costs, Feed, Logits, Runtime
from rabbet._engine.sequence import Sequence
from rabbet._engine.token_buffer import TokenBuffer

_HEADROOM = 32  # cells for each sequence's draft. So many pending tokens are no prefill either


@dataclass
class _Follower:
    """A sequence's entry. Its tokens may be split in another way than the target's, so only new ones are compared."""

    entry: CacheEntry
    seen: int  # of the sequence's tokens
    length: int  # of the entry's tokens, without the draft that follows them


class DraftModel:
    """Implements `Drafter`, which documents the methods. The runtime's vocabulary is the start of the target's."""

    def __init__(self, runtime: Runtime, costs: Costs) -> None:
        self.costs = costs
        self._runtime = runtime
        self._capacity = runtime.capacity
        self._size = len(runtime.vocabulary.pieces)
        self._cache = KVCache(runtime)
        self._followers: dict[Sequence, _Follower] = {}
        self._cached: dict[Sequence, int] = {}  # for those with no entry yet: how many tokens need no computing

    def num_pending(self, sequence: Sequence) -> int | None:
        if follower := self._followers.get(sequence):
            self._follow(sequence, follower)
            return _num_pending(follower.entry)
        if not self._fits(sequence):
            return None
        if sequence not in self._cached:
            prompt, match = self._match(sequence)
            self._cached[sequence] = len(sequence.tokens) - len(prompt) + match.covered
        return len(sequence.tokens) - self._cached[sequence]

    def logits(self, drafts: Mapping[Sequence, list[int]]) -> dict[Sequence, Logits]:
        self._admit(drafts)
        entries = {each: self._with_draft(each, draft) for each, draft in drafts.items() if each in self._followers}
        if not (feeds := self._batch(entries)):
            return {}
        results = {}
        for (sequence, feed), rows in zip(feeds.items(), self._runtime.decode(list(feeds.values())), strict=True):
            entries[sequence].advance(len(feed.tokens))
            if rows:
                results[sequence] = rows[0][: self._size]
            if len(feed.tokens) > _HEADROOM:  # a prefill, which others may now share
                self._cached.clear()
        return results

    def release(self, sequence: Sequence) -> None:
        self._cached.pop(sequence, None)
        if follower := self._followers.pop(sequence, None):
            entry = follower.entry
            entry.num_computed = min(entry.num_computed, follower.length)
            self._cache.commit(entry, finished=True)
            self._cache.free(entry)

    def close(self) -> None:
        """The runtime is closed by its owner."""
        self._cache.idle.clear()

    def _admit(self, sequences: Collection[Sequence]) -> None:
        """One is prefilled at a time, so that the next can share its prefix."""
        for sequence in sequences:
            if sequence in self._followers or not self._fits(sequence):
                continue
            pending = [_num_pending(self._followers[each].entry) for each in sequences if each in self._followers]
            if max(pending, default=0) > _HEADROOM:
                return
            prompt, match = self._match(sequence)
            if self._cache.cells_needed(prompt, match) + _HEADROOM * (len(pending) + 1) <= self._cache.free_cells():
                entry = self._cache.allocate(prompt, match, sequence.owner)
                self._followers[sequence] = _Follower(entry, len(sequence.tokens), len(entry.tokens))

    def _with_draft(self, sequence: Sequence, draft: list[int]) -> CacheEntry:
        """The sequence's entry, with the draft as its last tokens."""
        follower = self._followers[sequence]
        entry = follower.entry
        if not draft:
            self._follow(sequence, follower)
        elif self._capacity.recurrent and entry.num_computed == follower.length:
            entry.checkpoints.clear()
            self._cache.checkpoint(entry)  # the only way back from a rejected draft
        for token in self._known(draft)[len(entry.tokens) - follower.length :]:
            entry.tokens.append(token)
        return entry

    def _batch(self, entries: dict[Sequence, CacheEntry]) -> dict[Sequence, Feed]:
        """A prefill gets what the others leave of one batch, and goes on at the next step, so no stream stalls."""
        feeds, free = {}, self._cache.free_cells()
        room = min(self._capacity.batch, free)
        for sequence, entry in sorted(entries.items(), key=lambda item: _num_pending(item[1])):
            if free <= 0 or len(entry.tokens) >= self._capacity.context:
                self.release(sequence)
            elif tokens := entry.tokens.ids[entry.num_computed : entry.num_computed + room]:
                assert entry.slot is not None
                outputs = [len(tokens) - 1] if len(tokens) == _num_pending(entry) else []
                feeds[sequence], room = Feed(entry.slot, entry.num_computed, tokens, outputs), room - len(tokens)
        return feeds

    def _follow(self, sequence: Sequence, follower: _Follower) -> None:
        """Puts the sequence's new tokens in the last draft's place, and keeps the state of what was accepted."""
        entry, new = follower.entry, self._known(sequence.tokens.ids[follower.seen :])
        kept = follower.length
        for drafted, token in zip(entry.tokens.ids[kept:], new, strict=False):
            if drafted != token:
                break
            kept += 1
        entry.tokens.truncate(follower.length)
        for token in new:
            entry.tokens.append(token)
        entry.num_computed = min(entry.num_computed, kept)
        follower.seen, follower.length = len(sequence.tokens), len(entry.tokens)
        self._cache.commit(entry, finished=False)

    def _fits(self, sequence: Sequence) -> bool:
        capacity = self._capacity
        return len(self._followers) < capacity.slots and len(sequence.tokens) + _HEADROOM < capacity.context

    def _match(self, sequence: Sequence) -> tuple[TokenBuffer, PrefixMatch]:
        prompt = self._cache.new_buffer(self._known(sequence.tokens.ids))
        return prompt, self._cache.match(prompt, *sequence.owner.scope) if sequence.request.reuse else PrefixMatch()

    def _known(self, tokens: Iterable[int]) -> list[int]:
        return [token for token in tokens if 0 <= token < self._size]


def _num_pending(entry: CacheEntry) -> int:
    return len(entry.tokens) - entry.num_computed
