"""Text that waits, because what follows decides what it is."""

from collections.abc import Callable
from typing import Literal

from rabbet._core.vocabulary import Piece
from rabbet._dialects.symbols import Symbols

Judge = Callable[[list[Piece]], Literal["whole", "begun", "no"]]
"""Whether text is a block of valid calls, or the beginning of one."""


class Trimmer:
    """Holds back trailing whitespace, which may turn out to be framing."""

    def __init__(self, emit: Callable[[str], None], spaces: str, *, at_start: bool = False) -> None:
        self._emit = emit
        self._spaces = spaces
        self._at_start = at_start  # whether leading whitespace is framing too
        self._held: list[str] = []

    def add(self, text: str) -> None:
        if self._at_start:
            text = text.lstrip(self._spaces)
            self._at_start = not text
        if body := text.rstrip(self._spaces):
            self._held.append(body)
            self.flush()
        self._held.append(text[len(body) :])

    def flush(self) -> None:
        self._emit("".join(self._held))
        self.drop()

    def drop(self) -> None:
        self._held = []


class HeldCalls:
    """The end of a reasoning block, from the first trigger that may still begin valid calls."""

    def __init__(self, symbols: Symbols, judge: Judge | None, emit: Callable[[str], None]) -> None:
        self._symbols = symbols
        self._judge = judge
        self._emit = emit
        self._parts: list[list[str]] = []  # each begins with a trigger
        self._size = self._judged_size = 0

    def __bool__(self) -> bool:
        return bool(self._parts)

    def open(self, trigger: str) -> None:
        self._parts.append([])
        self.add(trigger)

    def add(self, text: str) -> None:
        if not self._parts:
            self._emit(text)
            return
        self._parts[-1].append(text)
        self._size += len(text)
        if self._size > self._judged_size * 5 // 4:  # not at every token, or the cost would be quadratic
            self._release(("whole", "begun"))

    def settle(self, *, promote: bool) -> str:
        """Returns the calls, if they are to be promoted, and emits all else."""
        self._release(("whole",) if promote else ())
        return self._text()

    def _release(self, keep: tuple[str, ...]) -> None:
        while self._parts and not (keep and self._judge and self._judge(self._symbols.pieces(self._text())) in keep):
            self._emit("".join(self._parts.pop(0)))
        self._size = self._judged_size = len(self._text())

    def _text(self) -> str:
        return "".join(map("".join, self._parts)).rstrip()
