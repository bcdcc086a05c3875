"""Asks the model for rows. A document that is too long for the context is read in parts, and is still one row."""

from collections.abc import Iterable
from contextlib import closing
from itertools import groupby
from typing import Any

from rabbet._batch.answers import Fields, extraction_fields, reply_fields
from rabbet._batch.index import Entry, Results
from rabbet._batch.settings import Settings
from rabbet._batch.source import Row
from rabbet._chat.chat import Chat
from rabbet._chat.extract import Extractor
from rabbet._core.errors import RabbetError


def replies(chat: Chat, settings: Settings, rows: Iterable[tuple[Entry, Row]]) -> Results:
    """Rows that fit run side by side, and so do the parts of one that does not."""
    extractor = chat.extractor(settings.schema, settings.options, settings.part_size, settings.skip_scans)
    for fit, group in groupby(rows, lambda each: _fits(extractor, each[1])):
        if fit:
            yield from _whole(chat, extractor, settings, group)
        else:
            yield from ((entry, _in_parts(extractor, row)) for entry, row in group)


def _fits(extractor: Extractor, row: Row) -> bool:
    return not row.document or (not _problem(extractor, row) and extractor.fits(row.document, row.ask))


def _problem(extractor: Extractor, row: Row) -> str:
    assert row.document
    try:
        extractor.check(row.document)
    except RabbetError as error:
        return f"{row.place}: {error}"
    return ""


def _whole(chat: Chat, extractor: Extractor, settings: Settings, rows: Iterable[tuple[Entry, Row]]) -> Results:
    def request(entry: Entry, row: Row) -> dict[str, Any]:
        return {"id": (entry, row), "messages": row.messages, "images": row.document and extractor.images(row.document)}

    shared = len(chat.messages)
    with closing(chat.map((request(*each) for each in rows), schema=settings.schema, **settings.options)) as results:
        for (entry, row), outcome in results:
            if row.document and extractor.needs_smaller_parts(outcome):
                yield entry, _in_parts(extractor, row, halved=True)
                continue
            fields = reply_fields(outcome, settings.schema, structured=settings.structured, row=row, shared=shared)
            skipped = row.document.scans if row.document and settings.skip_scans else ()
            yield entry, fields | ({"skipped_pages": skipped} if skipped else {})


def _in_parts(extractor: Extractor, row: Row, *, halved: bool = False) -> Fields:
    assert row.document
    if problem := _problem(extractor, row):
        return {"error": problem}
    return extraction_fields(extractor.in_parts(row.document, row.ask, halved=halved), extractor.schema)
