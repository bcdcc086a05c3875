"""A sequence's state as a file. llama.cpp trusts the state that it is given, so it is checked here."""

import hashlib
import json
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from rabbet._engine.parking import Block
from rabbet._engine.runtime import State


@dataclass(frozen=True)
class Snapshot:
    tokens: list[int]
    blocks: list[Block]
    checkpoints: dict[int, State]
    reply_from: int


def write_snapshot(file: BinaryIO, snapshot: Snapshot, fingerprint: str) -> None:
    """Three lines (the runtime's fingerprint, a checksum of the rest, the layout), and then the state itself."""
    layout = {
        "tokens": snapshot.tokens,
        "blocks": [(block.end, len(block.state)) for block in snapshot.blocks],
        "checkpoints": [(read, len(state)) for read, state in snapshot.checkpoints.items()],
        "reply_from": snapshot.reply_from,
    }
    states = [*(block.state for block in snapshot.blocks), *snapshot.checkpoints.values()]
    parts = [memoryview(json.dumps(layout).encode() + b"\n"), *(state.data for state in states)]
    checksum = hashlib.sha256()
    for part in parts:
        checksum.update(part)
    file.writelines([f"{fingerprint}\n{checksum.hexdigest()}\n".encode(), *parts])


def read_snapshot(file: BinaryIO, fingerprint: str) -> Snapshot | None:
    """None if there is none, if it is damaged, or if another model or runtime wrote it."""
    if file.readline(1024) != f"{fingerprint}\n".encode():
        return None
    checksum, start = file.readline(1024).strip(), file.tell()
    if hashlib.file_digest(file, "sha256").hexdigest().encode() != checksum:  # type: ignore[call-overload]
        return None
    file.seek(start)
    layout = json.loads(file.readline())
    return Snapshot(
        tokens=layout["tokens"],
        blocks=[Block(np.frombuffer(file.read(size), np.uint8), end) for end, size in layout["blocks"]],
        checkpoints={read: np.frombuffer(file.read(size), np.uint8) for read, size in layout["checkpoints"]},
        reply_from=layout["reply_from"],
    )
