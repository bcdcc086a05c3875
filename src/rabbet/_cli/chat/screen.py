"""Where the chat is shown: replies on standard output, and all else on standard error."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from rabbet._cli import terminal
from rabbet._cli.chat.pages import LivePage, PlainPage
from rabbet._core.messages import Message


class Screen:
    def __init__(self) -> None:
        self._output = Console()
        self._remarks = Console(stderr=True, soft_wrap=True)
        self._live = sys.stdout.isatty() and not (self._output.is_dumb_terminal or self._output.legacy_windows)

    @contextmanager
    def reply(self, *, markdown: bool) -> Iterator[LivePage | PlainPage]:
        page = LivePage(self._output, markdown=markdown) if self._live else PlainPage()
        try:
            yield page
        finally:
            page.close()

    def recall(self, messages: Sequence[Message]) -> None:
        """Reminds a person where the chat stood. A pipe gets only new replies."""
        for message in messages if self._live else ():
            if message.role == "user":
                self._remark(f"> {message.text}", "bold")
            elif message.role == "assistant":
                with self.reply(markdown=True) as page:
                    page.add(message.text, aside=False)

    def note(self, line: str) -> None:
        self._remark(" ".join(line.split()), "dim")

    def complain(self, cause: str) -> None:
        self._remark(" ".join(["rabbet:", *cause.split()]), "red")

    def table(self, rows: Mapping[str, str]) -> None:
        width = max(map(len, rows)) + 2
        for name, meaning in rows.items():
            self._remarks.print(Text.assemble((name.ljust(width), "cyan"), meaning))

    def space(self) -> None:
        self._remarks.line()

    def _remark(self, text: str, style: str) -> None:
        self._remarks.print(Text(terminal.harmless(text), style))
