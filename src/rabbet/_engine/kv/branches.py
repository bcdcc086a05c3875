"""Finds where prompts that begin alike branch. Without a checkpoint there, each would prefill what they share."""

from collections.abc import Collection, Iterable

from rabbet._engine.kv.cache import WORTH_A_PASS, CacheEntry
from rabbet._engine.request import Owner
from rabbet._engine.token_buffer import TokenBuffer

Prompts = list[tuple[TokenBuffer, int]]  # each with where its reply begins


def prompts_of(entries: Iterable[CacheEntry], owner: Owner) -> Prompts:
    """Those that the owner may share with. Without their state, which must be freed as soon as they are evicted."""
    alike = (entry for entry in entries if entry.owner.scope == owner.scope)
    return [(entry.tokens, entry.reply_from or len(entry.tokens)) for entry in alike]


def shared_lengths(tokens: TokenBuffer, others: Prompts) -> list[int]:
    """How many of the tokens each other prompt has too. One whose reply they continue is no branch."""
    common = ((*tokens.common_prefixes(other), reply_from) for other, reply_from in others)
    return [ours[-1] for ours, theirs, reply_from in common if theirs[-1] <= reply_from]


def best_branch(lengths: Iterable[int], checkpoints: Collection[int]) -> int:
    """The length at which a new checkpoint saves the most tokens. If none is worth it, the checkpoint that serves."""
    options = []
    for sharers, length in enumerate(sorted(lengths, reverse=True), 1):
        before = max((at for at in checkpoints if at <= length), default=0)
        options.append((sharers * (length - before), length) if length - before >= WORTH_A_PASS else (0, before))
    return max(options, default=(0, 0))[1]
