"""Where the chat is shown: replies on standard output, and all else on standard error."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from operator import eq

from rich.console import Console
from rich.text import Text

from rabbet._cli import terminal
from rabbet._cli.chat.markdown import markdown_rows, split_blocks, text_rows
from rabbet._core.messages import Message

_FRAME = 1 / 30  # seconds
_PAUSE = 10  # times as long as the last frame took: the model needs the processor more
_BLOCK_HEAD = 2  # lines, which say what kind of block it is: a fence, or a table's header


class Screen:
    def __init__(self) -> None:
        self._stdout = Console()
        self._stderr = Console(stderr=True, soft_wrap=True)
        self._live = sys.stdout.isatty() and not (self._stdout.is_dumb_terminal or self._stdout.legacy_windows)
        self._renderer: LiveRenderer | terminal.PlainRenderer | None = None

    @contextmanager
    def reply(self, *, markdown: bool) -> "Iterator[LiveRenderer | terminal.PlainRenderer]":
        renderer = LiveRenderer(self._stdout, markdown=markdown) if self._live else terminal.PlainRenderer()
        self._renderer = renderer
        try:
            yield renderer
        finally:
            self._renderer = None
            renderer.close()

    def replay(self, messages: Sequence[Message]) -> None:
        """Reminds a person where the chat stood. A pipe gets only new replies."""
        for message in messages if self._live else ():
            if message.role == "user":
                self._print(f"> {message.text}", "bold")
            elif message.role == "assistant":
                with self.reply(markdown=True) as renderer:
                    renderer.add(message.text, reasoning=False)

    def note(self, line: str) -> None:
        self._print(" ".join(line.split()), "dim")

    def show(self, text: str) -> None:
        """With its lines and spaces as they are."""
        self._print(text, "")

    def error(self, cause: str) -> None:
        self._print(" ".join(["rabbet:", *cause.split()]), "red")

    def table(self, rows: Mapping[str, str]) -> None:
        width = max(map(len, rows)) + 2
        for name, meaning in rows.items():
            self._stderr.print(Text.assemble((name.ljust(width), "cyan"), meaning))

    def blank_line(self) -> None:
        self._stderr.line()

    def _print(self, text: str, style: str) -> None:
        if self._renderer:  # or its next frame would erase this
            self._renderer.close()
        self._stderr.print(Text(terminal.escape_controls(text), style))


class LiveRenderer:
    """Finished blocks are printed once. Only the open one is redrawn, and no more of it than the cursor can reach."""

    def __init__(self, console: Console, *, markdown: bool) -> None:
        self._console = console
        self._markdown = markdown
        self._reasoning = False
        self._begun = False  # whether the text since the last change of channel has had anything but white space
        self._open = ""
        self._shown: list[str] = []  # the rows above the cursor that may still change
        self._due = 0.0
        self._draw([], [Text("…", "dim")])

    def add(self, text: str, *, reasoning: bool) -> None:
        if reasoning != self._reasoning:
            if self._begun:
                self._draw([*self._rows(self._open.rstrip()), Text()], [])
            self._reasoning, self._begun, self._open = reasoning, False, ""
        self._open += terminal.escape_controls(text)
        if not self._begun:
            self._open = self._open.lstrip("\n")
            self._begun = bool(self._open.strip())
        if self._begun and (began := time.monotonic()) >= self._due:
            self._advance()
            now = time.monotonic()
            self._due = now + max(_FRAME, _PAUSE * (now - began))

    def close(self) -> None:
        """Leaves the text on the screen. More can follow, as a new part."""
        self._draw(self._rows(self._open.rstrip()), [])
        self._begun, self._open = False, ""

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
        return self._markdown and not self._reasoning

    def _rows(self, source: str) -> list[Text]:
        if self._as_markdown:
            return markdown_rows(self._console, source)
        return text_rows(self._console, source, "dim italic" if self._reasoning else "")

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
