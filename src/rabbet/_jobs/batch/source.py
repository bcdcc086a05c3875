"""A job's input, as rows that are known by their id and content."""

import hashlib
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rabbet._backends.spelling import to_openai
from rabbet._chat.rows import messages_of
from rabbet._errors import InvalidRequest
from rabbet._jobs.batch import records
from rabbet._jobs.batch.records import Record
from rabbet._jobs.batch.template import PromptTemplate
from rabbet._messages import Message

Id = str | int


@dataclass(frozen=True, slots=True)
class Row:
    place: str
    id: Id | None
    digest: str
    messages: list[Message]
    problem: str = ""
    texts: dict[str, str] = field(default_factory=dict)  # of the fields that a template put into the prompt


class Source:
    """Can be read again and again. `skipped` are the job's own files, in case they are inside the input."""

    def __init__(
        self, path: Path, prompt: str | None = None, id_field: str | None = None, skipped: Collection[Path] = ()
    ) -> None:
        if not path.is_dir() and not path.is_file():
            cause = "a job reads its input twice, so it must be a file or a folder" if path.exists() else "no such file"
            raise InvalidRequest(f"cannot read {path}: {cause}")
        self.path = path
        self._is_table = path.is_file() and path.suffix.lower() in (".csv", ".tsv")
        known = self._is_table or path.is_dir() or path.suffix.lower() in (".jsonl", ".ndjson", ".json")
        self.guessed = "" if known else " (read as JSON Lines, since its name does not end in .csv or .tsv)"
        if prompt is None:
            prompt = "{text}" if path.is_dir() else "{prompt}" if self._is_table else None
        self._template = None if prompt is None else PromptTemplate(prompt)
        self._id_field = id_field
        self._needed = [*(self._template.fields if self._template else ()), *filter(None, [id_field])]  # columns
        self._skipped = skipped

    def records(self) -> Iterator[Record]:
        if self.path.is_dir():
            return records.folder(self.path, self._skipped)
        return records.table(self.path, self._needed) if self._is_table else records.json_lines(self.path)

    def header(self) -> tuple[str, list[str]] | None:
        return records.header(self.path, self._needed) if self._is_table else None

    def row(self, record: Record) -> Row:
        row_id = None
        try:
            row_id = self._id(record)
            if record.problem:
                raise InvalidRequest(record.problem)
            messages = messages_of(self._asked(record.fields))
        except InvalidRequest as error:
            return bad_row(record.place, row_id, str(error))
        digest = _digest(row_id, [to_openai(message) for message in messages])
        return Row(
            record.place, row_id, digest, messages, texts=self._template.texts(record.fields) if self._template else {}
        )

    def _id(self, record: Record) -> Id | None:
        if self._id_field == "":
            return None
        given = record.fields.get(self._id_field or "id")
        if isinstance(given, float) and given.is_integer() and abs(given) < 2**53:  # as pandas writes ids with gaps
            return int(given)
        if given is None or given == "":
            if self._id_field and not record.problem:
                raise InvalidRequest(f"the row has no {self._id_field!r:.80}, which is its id")
            return None
        if isinstance(given, bool) or not isinstance(given, str | int):
            raise InvalidRequest(f"an id must be a string or a whole number, not {json.dumps(given):.40}")
        return given

    def _asked(self, fields: dict[str, Any]) -> dict[str, Any]:
        if self._template and not self._template.fields and not fields.get("images"):
            raise InvalidRequest("the row has no images, and the prompt names no {field}, so nothing of it is asked")
        asked = {"prompt": self._template.fill(fields)} if self._template else fields
        if not (images := fields.get("images")):
            return {name: value for name, value in asked.items() if name != "images"}
        if isinstance(images, str):  # a cell has one on each line
            images = [line.strip() for line in images.splitlines() if line.strip()]
        return {**asked, "images": [*map(self._located, images)] if isinstance(images, list) else images}

    def _located(self, image: object) -> object:
        if not isinstance(image, str) or image.startswith(("data:", "~")) or "://" in image[:20]:
            return image
        return self.path.parent / image


def bad_row(place: str, row_id: Id | None, cause: str) -> Row:
    problem = f"{place}: {cause}"
    return Row(place, row_id, _digest(row_id, problem), [], problem)


def _digest(row_id: Id | None, content: object) -> str:
    """Stored in outputs: to change how it is made is to change their format."""
    return hashlib.blake2b(json.dumps([row_id, content]).encode(), digest_size=12).hexdigest()
