"""Notices a file that changes while a model is loaded, which reads it several times."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rabbet._core.errors import ModelError


class Stamps:
    def __init__(self, paths: Iterable[Path | None]) -> None:
        self._stamps = {path: _stamp(path) for path in paths if path}

    def check(self) -> None:
        """Or the plan, the tuning, the fingerprint or one of two layouts would be another file's."""
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise ModelError(f"{path} changed while it was being loaded: load it again")


def _stamp(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):  # a missing file is reported by what reads it
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None
