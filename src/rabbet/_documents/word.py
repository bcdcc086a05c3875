"""Reads a Word document with docx2python: its headers, body, text boxes, notes, footers and comments."""

import io
import re
from collections.abc import Iterator
from zipfile import ZipFile

from docx2python import docx2python
from docx2python.iterators import iter_at_depth

from rabbet._documents.document import Document, Unreadable
from rabbet._documents.word_numbering import Numbering
from rabbet._documents.word_xml import parse, simplified

MAX_XML = 64 << 20  # all of it is held as a tree
_CONTENT = re.compile(r"word/(document|header|footer|footnotes|endnotes|comments)\w*\.xml")
_DIAGRAM = re.compile(r"word/diagrams/data\d*\.xml")
_PICTURE = re.compile(r"(?:----Image alt text---->[^<]*<)?----\S{1,500}?\.\w{3,4}----|----Image alt text---->[^<]*<")


def read_word(package: io.BytesIO) -> Document:
    if sum(member.file_size for member in ZipFile(package).infolist()) > MAX_XML:
        raise Unreadable(f"it unpacks to more than {MAX_XML >> 20} MiB: split it")
    with docx2python(_simplified(package), duplicate_merged_cells=False) as word:
        headers, footers = (dict.fromkeys(_blocks(each)) for each in (word.header, word.footer))  # one for each section
        blocks = [*headers, *_blocks(word.body), *_diagrams(package)]
        blocks += [*_blocks(word.footnotes), *_blocks(word.endnotes), *footers]
        comments = word.docx_reader.files_of_type("comments")
        runs = (each for file in comments for each in iter_at_depth(file.text, 4))
        blocks += [f"[Comment: {text}]" for text in map("".join, runs) if text.strip()]
    text = "\n\n".join(blocks)
    if not _PICTURE.sub("", text).strip():
        raise Unreadable("it has no text. If its pictures are scans, save it as PDF")
    return Document(_PICTURE.sub("[picture]", text))


def _simplified(package: io.BytesIO) -> io.BytesIO:
    with ZipFile(package) as given, ZipFile(copy := io.BytesIO(), "w") as changed:
        parts = {name: given.read(name) for name in given.namelist()}
        numbering = Numbering(*(parse(parts.get(f"word/{name}.xml", b"<none/>")) for name in ("numbering", "styles")))
        for name, xml in parts.items():
            changed.writestr(name, simplified(xml, numbering) if _CONTENT.fullmatch(name) else xml)
    return copy


def _diagrams(package: io.BytesIO) -> Iterator[str]:
    """SmartArt, whose text is in files of its own."""
    with ZipFile(package) as archive:
        for name in filter(_DIAGRAM.fullmatch, archive.namelist()):
            paragraphs = parse(archive.read(name)).iter("{*}p")
            texts = ("".join(run.text or "" for run in each.iter("{*}t")) for each in paragraphs)
            if text := "; ".join(filter(None, texts)):
                yield f"[Diagram: {text}]"


def _blocks(tables: list[list[list[list[str]]]]) -> Iterator[str]:
    """To the library all is tables, rows, cells and paragraphs. Plain text is a table of one cell."""
    for table in tables:
        if block := "\n".join(filter(None, map(_row, table))):
            yield block


def _row(cells: list[list[str]]) -> str:
    joint = "\n" if len(cells) == 1 else " "
    texts = [joint.join(filter(str.strip, paragraphs)) for paragraphs in cells]
    return " | ".join(texts) if any(texts) else ""
