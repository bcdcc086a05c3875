"""KV offload: moves idle state out of the runtime and back. Attention would otherwise run over it at every step."""

from collections.abc import Iterable
from dataclasses import dataclass

from rabbet._engine.runtime import Runtime, State
from rabbet._engine.token_buffer import TokenBuffer

BLOCK = 256  # tokens


@dataclass(frozen=True)
class Block:
    """Saved state, of which the tokens before `end` count. Sequences that begin alike share their first blocks."""

    state: State
    end: int


def offload(runtime: Runtime, slot: int, tokens: TokenBuffer, saved: list[Block]) -> list[Block]:
    """Blocks for the tokens that the slot holds. Only what `saved` lacks is copied."""
    start, length = saved[-1].end if saved else 0, len(tokens)
    if runtime.capacity.needs_checkpoints:
        return saved if start == length else [Block(runtime.save(slot), length)]
    scratch = runtime.capacity.slots
    blocks = saved[:]
    for first in range(start, length, BLOCK):
        end = min(first + BLOCK, length)
        runtime.share(slot, scratch, tokens.position(first), tokens.position(end))
        blocks.append(Block(runtime.save(scratch), end))
        runtime.rewind(scratch, 0)
    return blocks


def reload(runtime: Runtime, slot: int, tokens: TokenBuffer, blocks: list[Block]) -> bool:
    """Puts the blocks' state in the slot. False if the runtime refuses any."""
    if runtime.capacity.needs_checkpoints:
        return runtime.restore(slot, blocks[0].state)
    scratch = runtime.capacity.slots
    for block in blocks:
        if not runtime.restore(scratch, block.state):
            return False
        runtime.share(scratch, slot, 0, tokens.position(block.end))
        runtime.rewind(scratch, 0)
    return True


def clip(blocks: list[Block], length: int) -> list[Block]:
    """The blocks for the first `length` tokens, as far as they reach."""
    starts = [0, *(block.end for block in blocks)]
    return [Block(b.state, min(b.end, length)) for b, start in zip(blocks, starts, strict=False) if start < length]


def trimmed(runtime: Runtime, tokens: TokenBuffer, blocks: list[Block]) -> list[Block]:
    """Blocks that hold nothing past their ends. What lies there belongs to other conversations."""
    scratch, exact = runtime.capacity.slots, []
    for block in blocks:
        if not runtime.restore(scratch, block.state):
            break
        runtime.rewind(scratch, tokens.position(block.end))
        state = runtime.save(scratch)
        exact.append(block if len(state) == len(block.state) else Block(state, block.end))
    runtime.rewind(scratch, 0)
    return exact


def size_of(states: Iterable[State]) -> int:
    """Bytes, with shared state counted once."""
    return sum({id(state): state.nbytes for state in states}.values())
