"""A sequence's state as a file. llama.cpp trusts the state that it is given, so only our own is read back."""

import hmac
import io
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import BinaryIO, TypeVar

import numpy as np

from rabbet._core.home import installation_key
from rabbet._engine.kv.offload import Block
from rabbet._engine.runtime import State

T = TypeVar("T")


@dataclass(frozen=True)
class Snapshot:
    tokens: list[int]
    blocks: list[Block]
    checkpoints: dict[int, State]
    reply_from: int


def write_snapshot(file: BinaryIO, snapshot: Snapshot, fingerprint: str) -> None:
    """Three lines (the runtime's fingerprint, a signature of all else, the layout), and then the state itself."""
    layout = {
        "tokens": snapshot.tokens,
        "blocks": [(block.end, len(block.state)) for block in snapshot.blocks],
        "checkpoints": [(length, len(state)) for length, state in snapshot.checkpoints.items()],
        "reply_from": snapshot.reply_from,
    }
    states = [*(block.state for block in snapshot.blocks), *snapshot.checkpoints.values()]
    parts = [memoryview(json.dumps(layout).encode() + b"\n"), *(state.data for state in states)]
    if key := installation_key():
        file.writelines([f"{fingerprint}\n".encode(), _signature(key, fingerprint, parts), *parts])


def read_snapshot(file: BinaryIO, fingerprints: Mapping[T, str]) -> tuple[Snapshot, list[T]] | None:
    """With the keys of its fingerprint. None if there is none, if it is damaged, or if it was written elsewhere."""
    fingerprint = file.readline(1024).decode(errors="replace").removesuffix("\n")
    readers = [reader for reader, theirs in fingerprints.items() if theirs == fingerprint]
    if not readers or not (key := installation_key()):
        return None
    # Read once, so that the bytes that are checked are those that are used, even if the file changes meanwhile.
    signature, line, rest = file.readline(1024), file.readline(), file.read()
    if not hmac.compare_digest(signature, _signature(key, fingerprint, [line, rest])):
        return None
    layout, source = json.loads(line), io.BytesIO(rest)

    def state(size: int) -> State:
        return np.frombuffer(source.read(size), np.uint8)

    snapshot = Snapshot(
        tokens=layout["tokens"],
        blocks=[Block(state(size), end) for end, size in layout["blocks"]],
        checkpoints={length: state(size) for length, size in layout["checkpoints"]},
        reply_from=layout["reply_from"],
    )
    return snapshot, readers


def _signature(key: bytes, fingerprint: str, parts: Iterable[bytes | memoryview]) -> bytes:
    signature = hmac.new(key, f"{fingerprint}\n".encode(), "sha256")
    for part in parts:
        signature.update(part)
    return f"{signature.hexdigest()}\n".encode()
