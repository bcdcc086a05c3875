"""The KV cache with prefix caching: knows which tokens have state and where it is, so that none is computed twice.

A running sequence has a slot in the runtime, and one cell for each token. Sequences with a common prefix share its
cells. When a sequence finishes, its entry turns idle and is offloaded, until it is reused or evicted.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from time import monotonic
from typing import NamedTuple

from rabbet._engine.eviction import next_to_evict
from rabbet._engine.kv.offload import Block, clip, offload, reload, size_of, trimmed
from rabbet._engine.kv.snapshot import Snapshot
from rabbet._engine.request import Owner
from rabbet._engine.runtime import Runtime, State
from rabbet._engine.token_buffer import TokenBuffer, token_bytes

WORTH_A_PASS = 8  # tokens. Computing fewer costs about as much as the extra pass that sharing or a checkpoint takes
_MAX_IDLE = 256
_ONE_SHOTS_KEPT = 16  # however large they are
_ONE_SHOT_TOKENS = 512  # an entry with this many tokens of its own is worth keeping like any other
_MAX_CHECKPOINTS = 8  # for each entry
_TURN_CHECKPOINTS = 3  # before the user's message, after it, and before the prompt's last token
_ROLLBACK_SPAN = 32  # tokens. A rollback seldom goes further back than the one before it by more


class Cells(NamedTuple):
    """A range of cells in the runtime."""

    filled_by: object  # an entry's key
    start: int
    end: int


@dataclass(eq=False)
class CacheEntry:
    tokens: TokenBuffer
    owner: Owner
    num_computed: int = 0  # how many of the tokens have KV state
    slot: int | None = None  # None while it is offloaded
    num_held: int = 0  # tokens in the slot; until `commit`, these include rejected ones
    blocks: list[Block] = field(default_factory=list)  # the offloaded state
    checkpoints: dict[int, State] = field(default_factory=dict)  # by length, for models that overwrite old state
    shared: list[Cells] = field(default_factory=list)  # of a prefix that other entries computed
    branch: int = 0  # the checkpoint after which other prompts differ, which is never dropped
    rollback_point: int | None = None  # the checkpoint within a reply that has had to go back, kept while it runs
    reply_from: int = 0  # where the prompt's last turn begins
    num_reused: int = 0  # tokens that it found in the cache
    multi_turn: bool = False  # whether it is a later turn of a conversation
    preempted: bool = False
    used_at: float = field(default_factory=monotonic)
    key: object = field(default_factory=object)  # stands for this entry without keeping its state alive

    def advance(self, count: int) -> None:
        """The runtime has computed `count` more tokens. Those beyond `tokens` are a draft, and do not count yet."""
        self.num_held = self.num_computed + count
        self.num_computed = min(self.num_held, len(self.tokens.ids))

    def move_rollback_point(self, length: int | None) -> None:
        if self.rollback_point is not None:
            self.checkpoints.pop(self.rollback_point, None)
        self.rollback_point = length

    @property
    def turn_checkpoints(self) -> list[int]:
        """Their lengths, in order."""
        return sorted(at for at in self.checkpoints if at not in (self.branch, self.rollback_point))

    def cells(self) -> list[Cells]:
        return [*self.shared, Cells(self.key, self.shared[-1].end if self.shared else 0, self.num_computed)]

    @property
    def is_one_shot(self) -> bool:
        """Short, and not part of a conversation so far. A busy server makes these without end."""
        return not (self.multi_turn or self.preempted) and self.num_computed - self.num_reused < _ONE_SHOT_TOKENS


@dataclass(frozen=True)
class PrefixMatch:
    """The first `length` tokens of `entry` spell the first `covered` of the prompt: a text splits in many ways."""

    entry: CacheEntry | None = None
    length: int = 0
    covered: int = 0


class KVCache:
    def __init__(self, runtime: Runtime) -> None:
        self.running: list[CacheEntry] = []
        self.idle: list[CacheEntry] = []  # the least recently used first
        self.new_buffer = TokenBuffer(token_bytes(runtime.vocabulary), ()).with_ids
        self._runtime = runtime
        self._capacity = runtime.capacity
        self._latest: object = None  # the key of the entry that last started or ended, which may exceed the budget

    # When a sequence is admitted

    def match(self, prompt: TokenBuffer, salt: str | None, adapter: str | None = None) -> PrefixMatch:
        """The longest cached prefix. It never covers the last token, which must be computed to get logits."""
        entries = [entry for entry in [*self.running, *reversed(self.idle)] if entry.owner.scope == (salt, adapter)]
        matches = (self._match_entry(entry, prompt) for entry in entries)
        return max(matches, key=lambda match: match.covered, default=PrefixMatch())

    def _match_entry(self, entry: CacheEntry, prompt: TokenBuffer) -> PrefixMatch:
        for length, covered in zip(*map(reversed, entry.tokens.common_prefixes(prompt)), strict=True):
            fits = length + len(prompt) - covered < self._capacity.context
            has_state = length == entry.num_computed or length in entry.checkpoints
            has_state = has_state or (length < entry.num_computed and self._is_intact(entry))
            if length and covered < len(prompt) and fits and has_state:
                return PrefixMatch(entry, length, covered)
        return PrefixMatch()

    def _is_intact(self, entry: CacheEntry) -> bool:
        """Whether the state of every token is still there, so that any prefix can be reused."""
        window = self._capacity.window
        return not self._capacity.recurrent and (not window or entry.num_computed <= window)

    def free_cells(self) -> int:
        """Idle entries take none: they are offloaded before anything else runs."""
        filled: dict[object, int] = {}
        for entry in self.running:
            for key, start, end in entry.cells():
                filled[key] = max(filled.get(key, 0), end - start)
        return self._capacity.cells - sum(filled.values())

    def cells_needed(self, prompt: TokenBuffer, match: PrefixMatch) -> int:
        pending = len(prompt) - match.covered
        if match.entry is None:
            return pending
        if match.entry in self.running:
            copied = self._capacity.copied_cells
            return max(min(match.length, copied) + pending, min(match.entry.num_computed, copied))
        return max(match.length + pending, match.entry.num_computed if self._capacity.needs_checkpoints else 0)

    def allocate(self, prompt: TokenBuffer, match: PrefixMatch, owner: Owner) -> CacheEntry:
        """A running entry for the prompt, in a slot that already holds the matched prefix."""
        cached, rest = match.entry, prompt.ids[match.covered :]
        if cached and cached in self.idle:
            # Without shared blocks, a regenerated or rewritten reply would cost a copy of its whole chat.
            only_reply_differs = self._capacity.needs_checkpoints and match.length >= cached.reply_from
            if match.length == cached.num_computed or only_reply_differs:  # the new entry supersedes it
                self.idle.remove(cached)
        self._latest = None  # so that the previous one evicts no others as it is offloaded
        self._offload_idle(keep_in_slot=cached)
        taken = {entry.slot for entry in self.running}
        entry = CacheEntry(prompt, owner, slot=min(set(range(self._capacity.slots)) - taken))
        if cached and self._load_prefix(entry, cached, match.length):
            entry.tokens = self.new_buffer(cached.tokens.ids[: match.length] + rest)
            entry.num_computed = entry.num_held = entry.num_reused = match.length
            adds_turn = not self._runtime.vocabulary.ends.isdisjoint(rest)
            entry.multi_turn = match.length >= cached.reply_from and (adds_turn or cached.multi_turn)
        self.running.append(entry)
        self._latest = entry.key
        self._trim()
        return entry

    def _load_prefix(self, entry: CacheEntry, cached: CacheEntry, length: int) -> bool:
        """Puts the state of the first `length` cached tokens in the entry's slot. False if the runtime refuses."""
        runtime, whole, position = self._runtime, self._capacity.needs_checkpoints, cached.tokens.position
        assert entry.slot is not None
        if cached.slot is None:
            loaded = reload(runtime, entry.slot, cached.tokens, cached.blocks if whole else clip(cached.blocks, length))
        elif cached in self.running:
            loaded = runtime.share(cached.slot, entry.slot, 0, position(cached.num_computed if whole else length))
            end = length - self._capacity.copied_cells
            entry.shared = [cells._replace(end=min(cells.end, end)) for cells in cached.cells() if cells.start < end]
        else:  # idle and not yet moved out, so its slot is taken over
            entry.slot, cached.slot, loaded = cached.slot, None, True
        if loaded and length < cached.num_computed and not self._is_intact(cached):
            loaded = runtime.restore(entry.slot, cached.checkpoints[length], checkpoint=True)
        if not (loaded and runtime.rewind(entry.slot, position(length))):
            runtime.rewind(entry.slot, 0)
            entry.shared = []
            return False
        entry.blocks = [] if whole else clip(cached.blocks, length)
        entry.checkpoints = {at: state for at, state in cached.checkpoints.items() if at <= length}
        entry.branch = cached.branch if cached.branch <= length else 0
        return True

    # After each pass, and when a sequence finishes

    def commit(self, entry: CacheEntry, *, finished: bool, settled: int | None = None) -> None:
        """Drops the state of rejected draft tokens, and of tokens that were rolled back.

        If that loses more, a checkpoint is planned on the way forward again, or each rollback would recompute the whole
        reply. No rollback goes before `settled`.
        """
        if not finished:  # one token must be pending, since only computing it gives logits
            entry.num_computed = min(entry.num_computed, len(entry.tokens.ids) - 1)
        if (wanted := entry.num_computed) < entry.num_held:
            self._rewind(entry)
            point = 0 if settled is None else max(settled - 1, wanted - _ROLLBACK_SPAN)
            if entry.num_computed + WORTH_A_PASS <= point <= wanted:
                entry.move_rollback_point(point)

    def free(self, entry: CacheEntry, *, preempted: bool = False) -> None:
        """The entry turns idle. If nothing else runs it stays in its slot, as the next prompt often continues it."""
        self.running.remove(entry)
        entry.tokens.truncate(entry.num_computed)
        entry.move_rollback_point(None)
        entry.preempted, entry.used_at = preempted, monotonic()
        self.idle.append(entry)
        if entry.num_computed:
            self._latest = entry.key
        if self.running or not entry.num_computed:
            self._offload_idle()
            self._trim()

    # Rarer cases: rewinding, checkpoints, snapshots and failure

    def _rewind(self, entry: CacheEntry) -> None:
        """To `num_computed`. Where the model cannot, to the last checkpoint before that, or else to the start."""
        runtime, slot, position = self._runtime, entry.slot, entry.tokens.position
        assert slot is not None
        length = entry.num_computed
        entry.checkpoints = {at: state for at, state in entry.checkpoints.items() if at <= length}
        if not runtime.rewind(slot, position(length)):
            length = max(entry.checkpoints, default=0)
            restored = length and runtime.restore(slot, entry.checkpoints[length], checkpoint=True)
            if not (restored and runtime.rewind(slot, position(length))):
                runtime.rewind(slot, 0)
                length, entry.checkpoints = 0, {}
        entry.num_computed = entry.num_held = length
        if entry.blocks and entry.blocks[-1].end > length:
            entry.blocks = clip(entry.blocks, length)
        entry.shared = [cells for cells in entry.shared if cells.end <= length]

    def checkpoint(self, entry: CacheEntry) -> None:
        assert entry.slot is not None
        entry.checkpoints[entry.num_computed] = self._runtime.save(entry.slot, checkpoint=True)
        if len(entry.checkpoints) > _MAX_CHECKPOINTS:
            # The first ends the system prompt, and the last are this turn's. Of the rest, the least useful goes.
            older = entry.turn_checkpoints[:-_TURN_CHECKPOINTS]
            del entry.checkpoints[min((end - start, end) for start, end in pairwise(older))[1]]
        self._trim()

    def snapshot(self, prompt: TokenBuffer, salt: str | None, adapter: str | None = None) -> Snapshot | None:
        """The state that `prompt` would start from, and nothing of any other conversation's."""
        match = self.match(prompt, salt, adapter)
        if not (cached := match.entry) or not self._make_room(cached):
            return None
        self._offload_idle()
        runtime, prefix = self._runtime, self.new_buffer(cached.tokens.ids[: match.length])
        if not self._capacity.needs_checkpoints:
            blocks = clip(cached.blocks, match.length)
            blocks = blocks if cached.slot is None else offload(runtime, cached.slot, prefix, blocks)
            blocks = trimmed(runtime, prefix, blocks)
            return Snapshot(prefix.ids[: blocks[-1].end], blocks, {}, 0) if blocks else None
        copy = CacheEntry(prefix, cached.owner, slot=(scratch := self._capacity.slots))
        blocks = offload(runtime, scratch, prefix, []) if self._load_prefix(copy, cached, match.length) else []
        runtime.rewind(scratch, 0)
        return Snapshot(prefix.ids, blocks, copy.checkpoints, min(cached.reply_from, match.length)) if blocks else None

    def adopt(self, snapshot: Snapshot, salt: str | None, adapter: str | None = None) -> None:
        entry = CacheEntry(self.new_buffer(snapshot.tokens), Owner("", salt, adapter), len(snapshot.tokens))
        entry.blocks, entry.checkpoints = snapshot.blocks, snapshot.checkpoints
        entry.reply_from, entry.multi_turn = snapshot.reply_from, True
        self.idle.append(entry)
        self._latest = entry.key
        self._trim()

    def discard(self, entry: CacheEntry) -> None:
        assert entry.slot is not None
        self.running.remove(entry)
        self._runtime.rewind(entry.slot, 0)

    def reset(self) -> None:
        """After a failure nothing in the runtime can be trusted. What was offloaded still can."""
        self.running.clear()
        self.idle = [entry for entry in self.idle if entry.slot is None]
        for slot in range(self._capacity.slots + 1):
            self._runtime.rewind(slot, 0)

    # Offloading and eviction

    def _offload_idle(self, keep_in_slot: CacheEntry | None = None) -> None:
        for entry in [entry for entry in self.idle if entry.slot is not None]:
            assert entry.slot is not None
            if self._make_room(entry):
                entry.blocks = offload(self._runtime, entry.slot, entry.tokens, entry.blocks)
            else:
                self.idle.remove(entry)
            if entry is not keep_in_slot:
                self._runtime.rewind(entry.slot, 0)
                entry.slot = None

    def _make_room(self, entry: CacheEntry) -> bool:
        """For a copy of the entry's state, which can be larger than all free memory. Only the latest evicts others."""
        if entry.slot is None:
            return True
        copied = size_of(block.state for block in entry.blocks)
        room = self._capacity.offload_limit - max(0, self._runtime.state_size(entry.slot) - copied)
        offloaded = [other for other in self.idle if other.slot is None]
        while bytes_of([*self.idle, *self.running]) > room:
            in_slots = [other for other in [*self.idle, *self.running] if other.slot is not None]
            if entry.key is not self._latest or bytes_of(in_slots) > room:
                return False
            self._evict(offloaded, bytes_of)
        return True

    def _trim(self) -> None:
        """Evicts by the number of entries, by the budget for one-shot entries, and then by the whole budget."""
        self.idle = [entry for entry in self.idle if entry.num_computed]
        while len(self.idle) > _MAX_IDLE:
            self._evict(self.idle[:], len)
        one_shots = [entry for entry in self.idle if entry.is_one_shot]
        while len(one_shots) > _ONE_SHOTS_KEPT and bytes_of(one_shots) > self._capacity.one_shot_budget:
            self._evict(one_shots, len)
        counted, budget = [*self.idle, *self.running], self._capacity.offload_budget
        offloaded = [entry for entry in self.idle if entry.slot is None]
        while offloaded and bytes_of(counted) > budget:
            offloaded.remove(entry := next_to_evict(offloaded, bytes_of))
            counted.remove(entry)  # even the latest, which stays, so that it evicts nothing of other clients'
            if entry.key is self._latest:
                self._shrink(entry, counted)
            else:
                self.idle.remove(entry)
        if bytes_of(counted) > budget:
            for entry in counted:
                self._shrink(entry, counted)

    def _shrink(self, entry: CacheEntry, others: list[CacheEntry]) -> None:
        """Drops state while the budget is exceeded, but never what the next turn resumes from."""

        def is_over_budget() -> bool:
            return bytes_of([entry, *others]) > self._capacity.offload_budget

        if entry.slot is not None and is_over_budget():
            entry.blocks = []
        lengths = entry.turn_checkpoints
        # The latest also keeps what lets its last message be edited and its system prompt be shared.
        for length in lengths[1:-_TURN_CHECKPOINTS] if entry.key is self._latest else lengths[: 1 - _TURN_CHECKPOINTS]:
            if is_over_budget():
                del entry.checkpoints[length]

    def _evict(self, among: list[CacheEntry], weigh: Callable[[list[CacheEntry]], int]) -> None:
        among.remove(entry := next_to_evict(among, weigh))
        self.idle.remove(entry)


def bytes_of(entries: list[CacheEntry]) -> int:
    """The memory that they take outside the runtime."""
    blocks = [block.state for entry in entries for block in entry.blocks]
    return size_of(blocks + [state for entry in entries for state in entry.checkpoints.values()])
