"""Reads a Word document with docx2python: its headers, body, text boxes, notes, footers and comments."""

import io
import re
from collections.abc import Iterator
from typing import Any
from zipfile import ZipFile

from docx2python import docx2python
from docx2python.iterators import iter_at_depth

from rabbet._documents.document import Document, Unreadable

MAX_XML = 64 << 20  # all of it is held as a tree
_MAX_COLUMNS = 63  # Word's own limit
# A text box is stored twice, for new and for old programs. So is text that was moved with tracked changes.
_REPEATS = ("{*}Fallback", "{*}moveFrom", "{*}del")
_CHARACTERS = {b"noBreakHyphen": b"-", b"cr": b"\n", b"ptab": b"\t"}  # elements that the library would drop
_CHARACTER = re.compile(rb"<w:(%b)\b[^<>]*/>" % b"|".join(_CHARACTERS))
_PICTURE = re.compile(r"(?:----Image alt text---->[^<]*<)?----\S{1,500}?\.\w{3,4}----|----Image alt text---->[^<]*<")
_NOTE_MARK = re.compile(r"----((?:foot|end)note)(\d+)----")
_NOTE = re.compile(r"^((?:foot|end)note)(\d+)\)\s*", re.MULTILINE)


def read_word(package: io.BytesIO) -> Document:
    if sum(member.file_size for member in ZipFile(package).infolist()) > MAX_XML:
        raise Unreadable(f"it unpacks to more than {MAX_XML >> 20} MiB: split it")
    with docx2python(_with_characters(package), duplicate_merged_cells=False) as word:
        for file in word.docx_reader.content_files():
            _remove_repeats(file.root_element)
        headers, footers = (dict.fromkeys(_blocks(each)) for each in (word.header, word.footer))  # one for each section
        blocks = [*headers, *_blocks(word.body), *_blocks(word.footnotes), *_blocks(word.endnotes), *footers]
        comments = word.docx_reader.files_of_type("comments")
        runs = (each for file in comments for each in iter_at_depth(file.text, 4))
        blocks += [f"[Comment: {text}]" for text in map("".join, runs) if text.strip()]
    text = _NOTE.sub(r"[\1 \2] ", _NOTE_MARK.sub(r"[\1 \2]", "\n\n".join(blocks)))
    if not _PICTURE.sub("", text).strip():
        raise Unreadable("it has no text. If its pictures are scans, save it as PDF")
    return Document(_PICTURE.sub("[picture]", text))


def _with_characters(package: io.BytesIO) -> io.BytesIO:
    """As text, and before the library parses the XML, since it then joins the text on either side of them."""
    with ZipFile(package) as given, ZipFile(copy := io.BytesIO(), "w") as changed:
        for name in given.namelist():
            changed.writestr(name, _CHARACTER.sub(lambda at: b"<w:t>%b</w:t>" % _CHARACTERS[at[1]], given.read(name)))
    return copy


def _remove_repeats(root: Any) -> None:
    for element in list(root.iter(*_REPEATS)):
        element.getparent().remove(element)
    if any(int(value) > _MAX_COLUMNS for span in root.iter("{*}gridSpan") for value in span.values()):
        raise Unreadable(f"it is damaged: a cell spans more than {_MAX_COLUMNS} columns")


def _blocks(tables: list[list[list[list[str]]]]) -> Iterator[str]:
    """To the library all is tables, rows, cells and paragraphs. Plain text is a table of one cell."""
    for table in tables:
        if block := "\n".join(filter(None, map(_row, table))):
            yield block


def _row(cells: list[list[str]]) -> str:
    joint = "\n" if len(cells) == 1 else " "
    texts = [joint.join(filter(str.strip, paragraphs)) for paragraphs in cells]
    return " | ".join(texts) if any(texts) else ""
