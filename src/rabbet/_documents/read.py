"""Tells a file's format by its content, and hands it to that format's reader."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZipFile

from rabbet._core.errors import InvalidRequest, RabbetError, Unsupported
from rabbet._documents.document import Document, Unreadable
from rabbet._documents.office import OLE, ZIP, unpack
from rabbet._documents.text import MAX_ROW, NOT_UTF8, TOO_LONG, detect_encoding, text_problem

MAX_FILE = 256 << 20
WORKBOOKS = (".xlsx", ".xlsm", ".xls")
SUFFIXES = (".pdf", ".docx", ".docm", ".doc", *WORKBOOKS)
_PDF, _RTF = b"%PDF-", b"{\\rtf"
SIGNATURES = (_PDF, _RTF, ZIP, OLE)
_HEAD = 1024  # bytes, within which a PDF may begin


def read_document(path: str | os.PathLike[str]) -> Document:
    """Reads a PDF, a Word document, an Excel workbook or a text file. All but the last need the extra `documents`."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidRequest(f"a document is a path or a rabbet.Document, not {type(path).__name__}", "document")
    name = " ".join(f"{os.fspath(path):.200}".split())
    try:
        with naming(name):
            return read_file(Path(path).expanduser())
    except (OSError, ValueError, RuntimeError) as error:
        hint = " (for a text, give rabbet.Document(text))" * (isinstance(path, str) and " " in name)
        raise InvalidRequest(f"cannot read {name}: {getattr(error, 'strerror', error)}{hint}", "document") from error


@contextmanager
def naming(name: object) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise InvalidRequest(f"cannot read {name}: {error}", "document") from error


def read_file(path: Path) -> Document:
    if path.exists() and not path.is_file():
        raise Unreadable("it is a folder, or no regular file")
    with path.open("rb") as file:
        is_text = not file.read(_HEAD).startswith(SIGNATURES) and path.suffix.lower() not in SUFFIXES
    return _read_text(path) if is_text else parse(read_bytes(path))


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE:
        raise Unreadable(f"it is larger than {MAX_FILE >> 20} MiB: split it")
    return path.read_bytes()


def parse(data: bytes) -> Document:
    with explaining_errors():
        if data.startswith((ZIP, OLE)):
            document = _parse_office(unpack(data))
        elif _PDF in data[:_HEAD]:
            from rabbet._documents.pdf import read_pdf

            document = read_pdf(data)
        elif data.startswith(_RTF):
            raise Unreadable("it is in Rich Text Format: save it as .docx")
        else:
            raise Unreadable("it is damaged, or is no PDF, Word or Excel file" if data else "it is empty")
    if len(document.text) > MAX_ROW:
        raise Unreadable(TOO_LONG)
    if not document.text.strip():
        raise Unreadable("it has no text")
    return document


@contextmanager
def explaining_errors() -> Iterator[None]:
    """Around the formats' libraries, which are optional, and raise many kinds of error for a damaged file."""
    try:
        yield
    except ImportError as error:
        step = "`pip install pypdfium2 docx2python openpyxl`, or rabbet's extra `documents`"
        raise Unsupported(f"PDF, Word and Excel files need packages that are not installed: {step}") from error
    except RabbetError:
        raise
    except Exception as error:
        raise Unreadable(f"it is cut short or damaged ({' '.join(str(error).split()):.200})") from error


def _parse_office(package: io.BytesIO) -> Document:
    names = ZipFile(package).namelist()
    if "xl/workbook.xml" in names:
        from rabbet._documents.excel import read_workbook

        return read_workbook(package)
    if any(name.startswith("word/") for name in names):
        from rabbet._documents.word import read_word

        return read_word(package)
    raise Unreadable("it is an archive, or an office file of another kind: save it as PDF, .docx or .xlsx")


def _read_text(path: Path) -> Document:
    try:
        with path.open(encoding=detect_encoding(path), errors="surrogateescape") as file:
            text = file.read(MAX_ROW + 1)
    except UnicodeError as error:
        raise Unreadable(NOT_UTF8) from error
    if problem := TOO_LONG if len(text) > MAX_ROW else text_problem(text):
        raise Unreadable(problem)
    return Document(text.rstrip("\n"))
