"""Shows one reply while it is written."""

import sys
import time
from itertools import takewhile
from operator import eq

from rich.console import Console
from rich.text import Text

from rabbet._cli import terminal
from rabbet._cli.chat.markdown import markdown_rows, split_blocks, text_rows

_FRAME = 1 / 30  # seconds
_REST = 10  # times as long as the last frame took: the model needs the processor more
_BLOCK_HEAD = 2  # lines, which say what kind of block it is: a fence, or a table's header


class PlainPage:
    """The reply as the model wrote it. Reasoning is no part of the result, so it goes to standard error."""

    def __init__(self) -> None:
        self._aside: bool | None = None

    def add(self, text: str, *, aside: bool) -> None:
        if self._aside and not aside:
            terminal.write("\n", sys.stderr)
        self._aside = aside
        terminal.write(text, sys.stderr if aside else sys.stdout)

    def close(self) -> None:
        if self._aside is not None:
            terminal.write("\n", sys.stderr if self._aside else sys.stdout)


class LivePage:
    """Finished blocks are printed once. Only the open one is redrawn, and no more of it than the cursor can reach."""

    def __init__(self, console: Console, *, markdown: bool) -> None:
        self._console = console
        self._markdown = markdown
        self._aside = False
        self._begun = False  # whether the text since the last change of channel has had anything but white space
        self._open = ""
        self._shown: list[str] = []  # the rows above the cursor that may still change
        self._due = 0.0
        self._draw([], [Text("…", "dim")])

    def add(self, text: str, *, aside: bool) -> None:
        if aside != self._aside:
            if self._begun:
                self._draw([*self._rows(self._open.rstrip()), Text()], [])
            self._aside, self._begun, self._open = aside, False, ""
        self._open += terminal.harmless(text)
        if not self._begun:
            self._open = self._open.lstrip("\n")
            self._begun = bool(self._open.strip())
        if self._begun and (began := time.monotonic()) >= self._due:
            self._advance()
            now = time.monotonic()
            self._due = now + max(_FRAME, _REST * (now - began))

    def close(self) -> None:
        self._draw(self._rows(self._open.rstrip()), [])

    def _advance(self) -> None:
        # Half a line cannot tell whether it begins a block.
        lines = self._open[: self._open.rfind("\n") + 1]
        blocks = split_blocks(lines) if self._as_markdown else [*lines.rstrip().rpartition("\n")]
        finished = "".join(blocks[:-1])
        rest = self._open[len(finished) :]
        height = max(1, self._console.height - 2)
        tail = rest.rstrip().split("\n")
        del tail[_BLOCK_HEAD:-height]
        rows = self._rows(finished), self._rows("\n".join(tail))[-height:]
        self._open = rest
        self._draw(*rows)

    @property
    def _as_markdown(self) -> bool:
        return self._markdown and not self._aside

    def _rows(self, source: str) -> list[Text]:
        if self._as_markdown:
            return markdown_rows(self._console, source)
        return text_rows(self._console, source, "dim italic" if self._aside else "")

    def _draw(self, finished: list[Text], changing: list[Text]) -> None:
        with self._console.capture() as captured:
            for row in [*finished, *changing]:
                self._console.print(row, soft_wrap=True)
        rows = captured.get().split("\n")[:-1]
        same = sum(takewhile(bool, map(eq, rows, self._shown)))
        stale, self._shown = len(self._shown) - same, rows[len(finished) :]
        erase = "\x1b[A\x1b[2K" * stale
        self._console.file.write(erase + "".join(f"{row}\n" for row in rows[same:]))
        self._console.file.flush()
