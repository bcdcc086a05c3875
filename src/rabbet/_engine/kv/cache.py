"""Knows which tokens have been read and where their state is, so that nothing is read twice."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from time import monotonic

from rabbet._engine.eviction import next_to_go
from rabbet._engine.kv.offload import Block, clip, park, size_of, trimmed, unpark
from rabbet._engine.kv.snapshot import Snapshot
from rabbet._engine.request import Owner
from rabbet._engine.runtime import Runtime, State
from rabbet._engine.transcript import Transcript, spell_all

MAX_IDLE = 256
_FLEETING_KEPT = 16  # however large they are
_LONG = 512  # tokens of its own
MAX_CHECKPOINTS = 8  # for each sequence
_OF_A_TURN = 3  # checkpoints: before the user's message, after it, and before the prompt's last token


@dataclass(frozen=True)
class Loan:
    """Cells in the runtime that another sequence filled."""

    lender: object
    start: int
    end: int


@dataclass(eq=False)
class Entry:
    transcript: Transcript
    read: int = 0  # how many of the tokens have state
    slot: int | None = None  # None while parked
    blocks: list[Block] = field(default_factory=list)
    checkpoints: dict[int, State] = field(default_factory=dict)  # by the number of tokens read
    loans: list[Loan] = field(default_factory=list)
    reply_from: int = 0  # the last turn boundary of the prompt
    inherited: int = 0  # tokens that it found in the cache
    continued: bool = False  # whether it is a later turn of a conversation
    awaited: bool = False  # whether its reply is to go on
    owner: Owner = field(default_factory=Owner)
    used_at: float = field(default_factory=monotonic)
    mark: object = field(default_factory=object)  # stands for this entry in loans, without keeping its state alive

    @property
    def fleeting(self) -> bool:
        """Short, and nobody has gone on from it. A busy server makes these without end."""
        return not (self.continued or self.awaited) and self.read - self.inherited < _LONG

    def cells(self) -> list[Loan]:
        return [*self.loans, Loan(self.mark, self.loans[-1].end if self.loans else 0, self.read)]


@dataclass(frozen=True)
class Match:
    """`source`'s first `kept` tokens spell the same as the prompt's first `covered`."""

    source: Entry | None = None
    kept: int = 0
    covered: int = 0


class Cache:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._capacity = runtime.capacity
        self._spellings = spell_all(runtime.vocabulary)
        self.running: list[Entry] = []
        self.idle: list[Entry] = []  # the least recently used first
        self._latest: object = None  # the mark of the entry that last began or ended, which stays beyond the budget

    def transcribe(self, tokens: Sequence[int]) -> Transcript:
        return Transcript(self._spellings, tokens)

    def free_cells(self) -> int:
        """Idle entries do not count: they are parked before anything else runs."""
        filled: dict[object, int] = {}
        for entry in self.running:
            for cells in entry.cells():
                filled[cells.lender] = max(filled.get(cells.lender, 0), cells.end - cells.start)
        return self._capacity.cells - sum(filled.values())

    def find(self, prompt: Transcript, salt: str | None) -> Match:
        """The best start for `prompt`. Its last token is always left to read, since that gives the first logits."""
        entries = [entry for entry in [*self.running, *reversed(self.idle)] if entry.owner.salt == salt]
        return max((self._match(entry, prompt) for entry in entries), key=lambda m: m.covered, default=Match())

    def cells_to_open(self, prompt: Transcript, match: Match) -> int:
        unread = len(prompt) - match.covered
        if match.source is None:
            return unread
        if match.source in self.running:
            copied = self._capacity.copied_cells
            return max(min(match.kept, copied) + unread, min(match.source.read, copied))
        return max(match.kept + unread, match.source.read if self._capacity.needs_checkpoints else 0)

    def open(self, prompt: Transcript, match: Match, owner: Owner) -> Entry:
        """A running entry for the prompt, in a slot that holds all that could be reused."""
        source = match.source
        if source in self.idle and self._supersedes(match):
            self.idle.remove(source)
        self._latest = None
        self.park_idle(keep_in_place=source)
        taken = {entry.slot for entry in self.running}
        entry = Entry(prompt, slot=next(slot for slot in range(self._capacity.slots) if slot not in taken), owner=owner)
        if source and self._resume(entry, source, match.kept):
            entry.transcript = self.transcribe(source.transcript.tokens[: match.kept] + prompt.tokens[match.covered :])
            entry.read = entry.inherited = match.kept
            later_turn = not self._runtime.vocabulary.ends.isdisjoint(prompt.tokens[match.covered :])
            entry.continued = match.kept >= source.reply_from and (later_turn or source.continued)
        self.running.append(entry)
        self._latest = entry.mark
        self._trim()
        return entry

    def close(self, entry: Entry, *, resumes: bool = False) -> None:
        """The entry turns idle. It stays in its slot for now, since the next prompt most often continues it."""
        self.running.remove(entry)
        entry.transcript.truncate(entry.read)
        entry.awaited, entry.used_at = resumes, monotonic()
        self.idle.append(entry)
        if entry.read:
            self._latest = entry.mark
        if self.running or not entry.read:
            self.park_idle()
            self._trim()

    def discard(self, entry: Entry) -> None:
        assert entry.slot is not None
        self.running.remove(entry)
        self._runtime.rewind(entry.slot, 0)

    def checkpoint(self, entry: Entry) -> None:
        assert entry.slot is not None
        entry.checkpoints[entry.read] = self._runtime.save(entry.slot, checkpoint=True)
        if len(entry.checkpoints) > MAX_CHECKPOINTS:
            # The first ends the system prompt, and the last are this turn's. Of the rest, the least useful goes.
            _, needless = min((end - start, end) for start, end in pairwise(sorted(entry.checkpoints)[:-_OF_A_TURN]))
            del entry.checkpoints[needless]
        self._trim()

    def park_idle(self, keep_in_place: Entry | None = None) -> None:
        for entry in [entry for entry in self.idle if entry.slot is not None]:
            assert entry.slot is not None
            if self._make_room(entry):
                entry.blocks = park(self._runtime, entry.slot, entry.transcript, entry.blocks)
            else:
                self.idle.remove(entry)
            if entry is not keep_in_place:
                self._runtime.rewind(entry.slot, 0)
                entry.slot = None

    def snapshot(self, prompt: Transcript, salt: str | None) -> Snapshot | None:
        """The state that `prompt` would start from, and nothing of any other conversation's."""
        match = self.find(prompt, salt)
        if not (source := match.source) or not self._make_room(source):
            return None
        self.park_idle()
        runtime, kept = self._runtime, self.transcribe(source.transcript.tokens[: match.kept])
        if not self._capacity.needs_checkpoints:
            blocks = clip(source.blocks, match.kept)
            blocks = trimmed(runtime, kept, blocks if source.slot is None else park(runtime, source.slot, kept, blocks))
            return Snapshot(kept.tokens[: blocks[-1].end], blocks, {}, 0) if blocks else None
        copy = Entry(kept, slot=(scratch := self._capacity.slots))
        blocks = park(runtime, scratch, kept, []) if self._resume(copy, source, match.kept) else []
        runtime.rewind(scratch, 0)
        return Snapshot(kept.tokens, blocks, copy.checkpoints, min(source.reply_from, match.kept)) if blocks else None

    def adopt(self, snapshot: Snapshot, salt: str | None) -> None:
        entry = Entry(self.transcribe(snapshot.tokens), len(snapshot.tokens), reply_from=snapshot.reply_from)
        entry.blocks, entry.checkpoints, entry.continued = snapshot.blocks, snapshot.checkpoints, True
        entry.owner = Owner(salt=salt)
        self.idle.append(entry)
        self._latest = entry.mark
        self._trim()

    def reset(self) -> None:
        """After a failure nothing in the runtime can be trusted. What was parked still can."""
        self.running.clear()
        self.idle = [entry for entry in self.idle if entry.slot is None]
        for slot in range(self._capacity.slots + 1):
            self._runtime.rewind(slot, 0)

    def _match(self, entry: Entry, prompt: Transcript) -> Match:
        for kept, covered in zip(*map(reversed, entry.transcript.meetings(prompt)), strict=True):
            fits = kept + len(prompt) - covered < self._capacity.context
            if kept and covered < len(prompt) and fits and self._can_resume(entry, kept):
                return Match(entry, kept, covered)
        return Match()

    def _can_resume(self, entry: Entry, length: int) -> bool:
        return length == entry.read or length in entry.checkpoints or (length < entry.read and self._intact(entry))

    def _intact(self, entry: Entry) -> bool:
        """Whether the state of every token is still there."""
        window = self._capacity.window
        return not self._capacity.recurrent and (not window or entry.read <= window)

    def _supersedes(self, match: Match) -> bool:
        """Whether the source is not worth keeping beside the prompt that goes on from it."""
        assert match.source
        # Without shared blocks, a reply that was regenerated or rewritten would cost a copy of its whole chat.
        only_reply_differs = self._capacity.needs_checkpoints and match.kept >= match.source.reply_from
        return match.kept == match.source.read or only_reply_differs

    def _resume(self, entry: Entry, source: Entry, length: int) -> bool:
        runtime, whole = self._runtime, self._capacity.needs_checkpoints
        position = source.transcript.position
        assert entry.slot is not None
        if source in self.running:
            assert source.slot is not None
            placed = runtime.share(source.slot, entry.slot, 0, position(source.read if whole else length))
            lent = length - self._capacity.copied_cells
            entry.loans = [Loan(c.lender, c.start, min(c.end, lent)) for c in source.cells() if c.start < lent]
        elif source.slot is not None:
            entry.slot, source.slot, placed = source.slot, None, True
        else:
            placed = unpark(
                runtime, entry.slot, source.transcript, source.blocks if whole else clip(source.blocks, length)
            )
        if placed and length < source.read and not self._intact(source):
            placed = runtime.restore(entry.slot, source.checkpoints[length], checkpoint=True)
        if not (placed and runtime.rewind(entry.slot, position(length))):
            runtime.rewind(entry.slot, 0)
            entry.loans = []
            return False
        entry.blocks = [] if whole else clip(source.blocks, length)
        entry.checkpoints = {read: state for read, state in source.checkpoints.items() if read <= length}
        return True

    def _make_room(self, entry: Entry) -> bool:
        """For a copy of the entry's state, which can be larger than all free memory. Others give way to the latest."""
        if entry.slot is None:
            return True
        copied = size_of(block.state for block in entry.blocks)
        room = self._capacity.parking_limit - max(0, self._runtime.state_size(entry.slot) - copied)
        parked = [other for other in self.idle if other.slot is None]
        while _bytes_of([*self.idle, *self.running]) > room:
            in_slots = [other for other in [*self.idle, *self.running] if other.slot is not None]
            if entry.mark is not self._latest or _bytes_of(in_slots) > room:
                return False
            self._evict(parked, _bytes_of)
        return True

    def _trim(self) -> None:
        self.idle = [entry for entry in self.idle if entry.read]
        while len(self.idle) > MAX_IDLE:
            self._evict(self.idle[:], len)
        fleeting = [entry for entry in self.idle if entry.fleeting]
        while len(fleeting) > _FLEETING_KEPT and _bytes_of(fleeting) > self._capacity.fleeting:
            self._evict(fleeting, len)
        self._fit_budget()

    def _fit_budget(self) -> None:
        """Parked entries go first, and then what the others can spare."""
        counted, budget = [*self.idle, *self.running], self._capacity.parking
        parked = [entry for entry in self.idle if entry.slot is None]
        while parked and _bytes_of(counted) > budget:
            parked.remove(entry := next_to_go(parked, _bytes_of))
            counted.remove(entry)  # even the latest, so that it pushes out nothing of other clients'
            if entry.mark is self._latest:
                self._keep_essentials(entry, counted)
            else:
                self.idle.remove(entry)
        for entry in counted if _bytes_of(counted) > budget else ():
            self._keep_essentials(entry, counted)

    def _keep_essentials(self, entry: Entry, others: list[Entry]) -> None:
        """Drops state while it is over the budget, but never what the next turn goes on from."""

        def over() -> bool:
            return _bytes_of([entry, *others]) > self._capacity.parking

        if entry.slot is not None and over():
            entry.blocks = []
        lengths = sorted(entry.checkpoints)
        # The latest can also have its last message edited, and lend its system message.
        for length in lengths[1:-_OF_A_TURN] if entry.mark is self._latest else lengths[: 1 - _OF_A_TURN]:
            if over():
                del entry.checkpoints[length]

    def _evict(self, among: list[Entry], weigh: Callable[[list[Entry]], int]) -> None:
        among.remove(entry := next_to_go(among, weigh))
        self.idle.remove(entry)


def _bytes_of(entries: list[Entry]) -> int:
    blocks = [block.state for entry in entries for block in entry.blocks]
    return size_of(blocks + [state for entry in entries for state in entry.checkpoints.values()])
