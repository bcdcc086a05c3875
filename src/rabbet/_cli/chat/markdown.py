"""Markdown becomes rows of the screen, with none of its words lost."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderableType
from rich.markdown import CodeBlock, Heading, Markdown, MarkdownElement
from rich.syntax import Syntax
from rich.text import Text

# Left out, so that they show as written: HTML, links, images, entities, backslashes and indented code.
_BLOCK_RULES = ["blockquote", "fence", "heading", "hr", "list", "table"]
_PARSER = MarkdownIt("zero").enable([*_BLOCK_RULES, "backticks", "emphasis", "newline", "strikethrough"])
_BLOCK_PARSER = MarkdownIt("zero").enable(_BLOCK_RULES).disable("inline")
_OPERAND = re.compile(r"[A-Za-z0-9)]")


def split_blocks(source: str) -> list[str]:
    """Parts that each look the same on their own, and together are the source. Each item of a list is one."""
    lines = source.split("\n")
    starts = {
        token.map[0]
        for token in _BLOCK_PARSER.parse(source)
        if token.map and (token.level == 0 or (token.level == 1 and token.type == "list_item_open"))
    }
    blocks = ["\n".join(lines[start:end]) for start, end in pairwise([0, *sorted(starts)[1:], len(lines)])]
    return [f"{block}\n" for block in blocks[:-1]] + blocks[-1:]


def markdown_rows(console: Console, source: str) -> list[Text]:
    return [row for block in split_blocks(source) if block.strip() for row in _block_rows(console, block)]


def text_rows(console: Console, text: str, style: str = "") -> list[Text]:
    return _rows(console, Text(text.removesuffix("\n"), style)) if text else []


def _block_rows(console: Console, block: str) -> list[Text]:
    source = block.rstrip()
    rows = _rows(console, _Markdown(source))
    filled = [index for index, row in enumerate(rows) if row.plain]
    # Surplus cells, narrow columns, deep nesting and renumbered lists all cost text. Such a block stays as written.
    if filled and _letters(source) <= _letters("".join(row.plain for row in rows)):
        rows = rows[filled[0] : filled[-1] + 1]
    else:
        rows = text_rows(console, source)
    return [*rows, Text()] if block[len(source) :].count("\n") > 1 else rows


def _letters(text: str) -> Counter[str]:
    return Counter(filter(str.isalnum, text))


def _rows(console: Console, content: RenderableType) -> list[Text]:
    rows = []
    for line in console.render_lines(content, pad=False):
        rows.append(row := Text.assemble(*((segment.text, segment.style or "") for segment in line)))
        row.rstrip()
    return rows


class _Heading(Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        yield self.text


class _Code(CodeBlock):
    """No margin and no background, so that it can be copied, and suits the terminal's own colours."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        yield Text("───" if self.lexer_name == "text" else f"─── {self.lexer_name}", "dim")
        yield Syntax(self.text.plain.rstrip(), self.lexer_name, theme=self.theme, word_wrap=True)
        yield Text("───", "dim")


class _Markdown(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = {
        **Markdown.elements,
        "fence": _Code,
        "heading_open": _Heading,
    }

    def __init__(self, source: str) -> None:
        super().__init__("", code_theme="ansi_dark")
        self.parsed = _PARSER.parse(source)
        for token in self.parsed:
            _keep_as_written(token.children or [])


def _keep_as_written(tokens: list[Token]) -> None:
    """Line breaks stay, and so do the marks in `2*3*4` and `__init__`."""
    literal: list[bool] = []  # for each emphasis that is open
    for before, token in pairwise([Token("text", "", 0), *tokens]):
        if token.type == "softbreak":
            token.type = "hardbreak"
        elif token.tag in ("em", "strong"):
            if token.nesting == 1:
                literal.append(token.markup == "__" or bool(_OPERAND.fullmatch(before.content[-1:])))
            if literal[-1] if token.nesting == 1 else literal.pop():
                token.type, token.content = "text", token.markup
