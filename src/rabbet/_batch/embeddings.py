"""Embeds a job's rows, many at a time. A row that the model refuses fails alone."""

from collections.abc import Iterable, Iterator
from itertools import islice

from rabbet._batch.answers import Fields
from rabbet._batch.index import Entry, Results
from rabbet._batch.settings import Embedding
from rabbet._batch.source import Row
from rabbet._chat.encoding import written
from rabbet._chat.extract import name_pages
from rabbet._chat.model import Model
from rabbet._core.errors import ContextOverflow, InvalidRequest

_ROWS = 128  # at a time: enough to fill passes, and little to lose


def embeddings(model: Model, settings: Embedding, rows: Iterable[tuple[Entry, Row]]) -> Results:
    waiting = iter(rows)
    while chunk := list(islice(waiting, _ROWS)):
        texts = []
        for entry, row in chunk:
            if problem := _problem(row):
                yield entry, {"error": problem}
            else:
                texts.append((entry, row.messages[-1].text))
        if texts:
            yield from _embed(model, settings, texts)


def _problem(row: Row) -> str:
    if row.document and row.document.scans:
        return f"{name_pages(row.document.scans)} scanned, and only text is embedded: run OCR on the file"
    return "the row has images, and only text is embedded" if row.messages[-1].images else ""


def _embed(model: Model, settings: Embedding, rows: list[tuple[Entry, str]]) -> Iterator[tuple[Entry, Fields]]:
    try:
        vectors = model.embed([text for _, text in rows], **vars(settings))
    except (ContextOverflow, InvalidRequest) as error:
        if getattr(error, "field", None) in vars(settings):  # no row's fault
            raise
        if len(rows) == 1:
            cause = str(error).replace("texts[0]", "the text").replace("set truncate", "add --truncate")
            yield rows[0][0], {"error": cause}
        else:
            yield from _embed(model, settings, rows[: len(rows) // 2])
            yield from _embed(model, settings, rows[len(rows) // 2 :])
        return
    for (entry, _), vector in zip(rows, vectors, strict=True):
        yield entry, {"value": written(vector)}
