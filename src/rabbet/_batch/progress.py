"""How far a job has got."""

import time
from dataclasses import dataclass, field
from typing import Protocol


@dataclass
class Progress:
    rows: int
    done: int  # with the failed ones
    failed: int
    fresh: int = 0  # the rows that the model has answered in this run
    began: float = field(default_factory=time.monotonic)

    def describe(self) -> str:
        parts = [f"{self.done:,} of {self.rows:,} rows", f"{self.failed:,} failed"]
        if self.fresh and (seconds := time.monotonic() - self.began):
            rate = self.fresh / seconds
            parts.append(f"{rate:,.0f} rows/s" if rate >= 100 else f"{rate:.3g} rows/s")
            left = self.rows - self.done
            parts.append(f"{_duration(left / rate)} left" if left else f"in {_duration(seconds)}")
        return ", ".join(parts)


class Watcher(Protocol):
    def advanced(self, progress: Progress) -> None: ...

    def failed(self, row_id: str | int, error: str) -> None: ...

    def note(self, line: str) -> None: ...


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
