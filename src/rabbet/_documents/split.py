"""Splits a document into parts that overlap, so that a record which one part cuts is whole in the next."""

import re
from collections.abc import Callable, Iterator

from rabbet._documents.document import Document, Span, scan_line

MIN_PART = 100  # characters
MAX_SCANS = 8  # in a part
_OVERLAP = 0.2  # of a part, at most; and at least a third of that
_MARGIN = 0.95
# The best first: a paragraph, a line that ends a sentence, any line, a sentence, a word.
_BOUNDARIES = [re.compile(each) for each in (r"\n\s*\n", r"[.!?。]\n", r"\n", r"[.!?] |[。！？]", r"\s")]


def split(document: Document, whole: Span, size: int, load: Callable[[Span], float]) -> Iterator[Span]:
    """Parts of up to `size` characters. `load` is the share of its room that a part takes."""
    start = whole.start
    while True:
        part = _fitting(document, start, whole.end, max(size, MIN_PART), load)
        if document.text[part.start : part.end].strip():
            yield part
        if part.end == whole.end:
            return
        start = _next_start(document, part)


def _fitting(document: Document, start: int, stop: int, size: int, load: Callable[[Span], float]) -> Span:
    end = _end(document.text, start, stop, size)
    while True:
        scans = document.scans_in(part := document.span(start, end))
        if len(scans) > MAX_SCANS:
            end = document.pages[scans[MAX_SCANS] - 1]
        elif (share := load(part)) <= 1:
            return part
        elif len(scans) > 1:
            end = document.pages[scans[max(1, int(len(scans) / share))] - 1]
        elif end - start > MIN_PART:
            end = _end(document.text, start, end, max(MIN_PART, int((end - start) * _MARGIN / share)))
        else:
            return part


def _end(text: str, start: int, stop: int, size: int) -> int:
    if start + size >= stop:
        return stop
    return (_boundaries(text, start + size * 2 // 3, start + size) or [start + size])[-1]


def _next_start(document: Document, part: Span) -> int:
    """A scan is shown only once, since nothing tells which values are from it."""
    overlap = int((part.end - part.start) * _OVERLAP)
    start = (_boundaries(document.text, part.end - overlap, part.end - overlap // 3) or [part.end - overlap])[0]
    after_scans = (document.pages[page - 1] + len(scan_line(page)) for page in document.scans_in(part))
    return min(part.end, max([start, *after_scans]))


def _boundaries(text: str, low: int, high: int) -> list[int]:
    """Those of the best kind that there is."""
    return next(filter(None, ([found.end() for found in kind.finditer(text, low, high)] for kind in _BOUNDARIES)), [])
