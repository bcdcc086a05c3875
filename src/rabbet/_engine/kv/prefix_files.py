"""Snapshots of prompt prefixes in a folder, which any number of processes share. Any of the files can be deleted."""

import hashlib
import os
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rabbet._core.home import installation_key
from rabbet._engine.kv.offload import size_of
from rabbet._engine.kv.snapshot import Snapshot, read_snapshot, write_snapshot

_SUFFIX = ".kv"


def prefix_key(fingerprint: str, salt: str | None, tokens: list[int]) -> str:
    """A digest of all that the state depends on, so a file is never out of date: it only stops being asked for."""
    return hashlib.sha256(ascii((fingerprint, salt, tokens)).encode()).hexdigest()


@dataclass(frozen=True)
class PrefixFiles:
    folder: Path
    max_bytes: int = 2 << 30
    max_age: float = 30 * 24 * 3600  # seconds since a file was last used
    min_free: int = 1 << 30  # bytes of the disk that are left for others, such as the job's output

    def read(self, key: str) -> Snapshot | None:
        """None unless this installation wrote the file under this key, and it is whole."""
        path, found = self._path(key), None
        with suppress(OSError):
            if path.is_file() and path.stat().st_size <= self.max_bytes:
                with path.open("rb") as file:
                    found = read_snapshot(file, {key: key})
            if found:
                os.utime(path)
        return found[0] if found else None

    def write(self, key: str, snapshot: Snapshot) -> bool:
        """False if there is no room or no permission. It needs no fsync, since a torn file fails its signature."""
        size = size_of([*(block.state for block in snapshot.blocks), *snapshot.checkpoints.values()])
        size += len(str(snapshot.tokens)) + (1 << 16)  # more than its header
        if size > self.max_bytes or not installation_key():
            return False
        with suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.evict(size)
            if shutil.disk_usage(self.folder).free - size >= self.min_free:
                self._replace(key, snapshot)
                return True
        return False

    def evict(self, needed: int = 0) -> None:
        """Keeps the most recently used files that fit beside `needed` bytes. Others may be deleting them too."""
        files, room = {}, self.max_bytes - needed
        with suppress(OSError):
            for path in self.folder.glob(f"*{_SUFFIX}"):
                with suppress(FileNotFoundError):
                    files[path] = path.lstat()
        for path, status in sorted(files.items(), key=lambda each: -each[1].st_mtime):
            room -= status.st_size
            if room < 0 or status.st_mtime < time.time() - self.max_age:
                with suppress(OSError):
                    path.unlink()

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}{_SUFFIX}"

    def _replace(self, key: str, snapshot: Snapshot) -> None:
        """What a killed process leaves has the suffix too, and so is evicted in its turn."""
        descriptor, temporary = tempfile.mkstemp(_SUFFIX, "unfinished-", self.folder)  # readable by its owner alone
        try:
            with os.fdopen(descriptor, "wb") as file:
                write_snapshot(file, snapshot, key)
            Path(temporary).replace(self._path(key))
        finally:
            Path(temporary).unlink(missing_ok=True)
