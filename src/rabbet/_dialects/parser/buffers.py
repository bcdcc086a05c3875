"""Buffers for text that the parser cannot emit yet, since it may turn out to be markup."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from rabbet._core.vocabulary import Piece
from rabbet._dialects.parser.lexer import Symbols

CallCheck = Callable[[list[Piece]], Literal["complete", "partial", "invalid"]]
"""Whether text inside reasoning is a block of calls that the grammar allows, or the start of one."""


@dataclass
class Trimmer:
    """Holds back trailing whitespace, which may turn out to belong to the markup after it."""

    emit: Callable[[str], None]
    spaces: str
    at_start: bool = False  # whether leading whitespace is dropped too
    _held: list[str] = field(default_factory=list)

    def add(self, text: str) -> None:
        if self.at_start:
            text = text.lstrip(self.spaces)
            self.at_start = not text
        if body := text.rstrip(self.spaces):
            self._held.append(body)
            self.flush()
        self._held.append(text[len(body) :])

    def flush(self) -> None:
        self.emit("".join(self._held))
        self.drop()

    def drop(self) -> None:
        self._held = []


class HeldCalls:
    """Holds back the end of the reasoning, from the first trigger that may still begin valid calls."""

    def __init__(self, symbols: Symbols, check: CallCheck | None, emit: Callable[[str], None]) -> None:
        self._symbols = symbols
        self._check = check
        self._emit = emit
        self._parts: list[list[str]] = []  # each begins with a trigger
        self._size = self._checked_size = 0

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
        if self._size > self._checked_size * 5 // 4:  # not at every token, or the cost would be quadratic
            self._release(("complete", "partial"))

    def finish(self, *, promote: bool) -> str:
        """Returns the calls, if they are to be promoted, and emits all else."""
        self._release(("complete",) if promote else ())
        return self._text()

    def _release(self, keep: tuple[str, ...]) -> None:
        while self._parts and not (keep and self._check and self._check(self._symbols.pieces(self._text())) in keep):
            self._emit("".join(self._parts.pop(0)))
        self._size = self._checked_size = len(self._text())

    def _text(self) -> str:
        return "".join(map("".join, self._parts)).rstrip()
