"""Reads a PDF's text, and renders the pages that have none, with PDFium."""

import hashlib
import io
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from rabbet._core.messages import Image
from rabbet._documents.document import Document, Unreadable, scan_line
from rabbet._documents.text import MAX_ROW, TOO_LONG

MAX_PAGES = 10_000
_BREAK = "\n\n"
_STAMP = 100  # characters: a scanner or a fax adds a line of text to its picture
_EDGE, _THUMBNAIL = 2000, 200  # pixels
_RENDERED = 16  # pages that are kept, since a part is counted before it is sent
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\uffff]")
_pdfium = threading.Lock()  # it is not thread-safe, even across documents


def read_pdf(data: bytes) -> Document:
    texts, scans, length = [], [], 0
    with _opened(data) as pdf:
        if len(pdf) > MAX_PAGES:
            raise Unreadable(f"it has {len(pdf):,} pages, and the limit is {MAX_PAGES:,}: split it")
        if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:
            raise Unreadable("it is an XFA form, whose content is not in its pages: print it to a PDF")
        for number in range(1, len(pdf) + 1):
            with closing(_flattened(pdf, number)) as page:
                text = _text_of(page)
                if _is_scan(page, text):
                    scans.append(number)
                    text = f"{scan_line(number)}\n{text}".strip()
            texts.append(text)
            if (length := length + len(text)) > MAX_ROW:
                raise Unreadable(TOO_LONG)
    return Document(
        _BREAK.join(texts),
        pages=tuple(accumulate((len(text) + len(_BREAK) for text in texts[:-1]), initial=0)),
        scans=tuple(scans),
        render=lru_cache(_RENDERED)(partial(_render, data)) if scans else None,
        scans_digest=hashlib.sha256(data).hexdigest() if scans else "",
    )


@contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    with _pdfium:
        try:
            pdf = pdfium.PdfDocument(data)
        except pdfium.PdfiumError as error:
            if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                raise Unreadable("it is encrypted: save a copy without the password") from error
            raise
        with closing(pdf):
            if pdf.get_formtype() == raw.FORMTYPE_ACRO_FORM:
                pdf.init_forms()
            yield pdf


def _flattened(pdf: Any, number: int) -> Any:
    """What was typed into a form is no part of a page's text until it is flattened, and the page loaded again."""
    page = pdf[number - 1]
    if raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) != raw.FLATTEN_SUCCESS:
        return page
    page.close()
    return pdf[number - 1]


def _text_of(page: Any) -> str:
    """PDFium marks a hyphen at the end of a line, and leaves the break out. It may be a real one, as in a code."""
    with closing(page.get_textpage()) as characters:
        text = characters.get_text_range()
    text = _CONTROLS.sub("", re.sub("[\x02\ufffe]", "-", text)).strip()
    return text if re.search(r"[^\s\ufffd]", text) else ""  # unknown characters alone are no text


def _is_scan(page: Any, text: str) -> bool:
    if len(text) > _STAMP:
        return False
    pictures = [each.get_bounds() for each in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])]
    if text:
        width, height = page.get_size()
        return bool(sum((right - left) * (top - bottom) for left, bottom, right, top in pictures) > width * height / 2)
    return bool(pictures) or len(_pixels(page, _THUMBNAIL).convert("L").getcolors()) > 1  # letters can be drawings


def _render(data: bytes, number: int) -> Image:
    with _opened(data) as pdf, closing(pdf[number - 1]) as page:
        _pixels(page, _EDGE).save(file := io.BytesIO(), "JPEG", quality=90)
    return Image(file.getvalue(), "image/jpeg")


def _pixels(page: Any, longest_edge: int) -> Any:
    with closing(page.render(scale=longest_edge / max(page.get_size()))) as bitmap:
        return bitmap.to_pil().convert("RGB")
