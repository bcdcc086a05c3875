"""A job's input, as rows that are known by their id and content."""

import hashlib
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from rabbet._batch import records
from rabbet._batch.names import spelling, spellings
from rabbet._batch.records import Record
from rabbet._batch.table import Table, no_column
from rabbet._batch.template import PromptTemplate
from rabbet._chat.map import JOB_WIDE, messages_of
from rabbet._core.errors import InvalidRequest
from rabbet._core.messages import Message
from rabbet._openai.messages import to_openai
from rabbet._schemas.digits import dumps

Id = str | int
Kind = Literal["folder", "table", "parquet", "lines"]

_KINDS: dict[str, Kind] = {".csv": "table", ".tsv": "table", ".parquet": "parquet"}
_KINDS |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "lines")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_NO_VALUE = ("NaN", "nan", "NaT", "<NA>")  # pandas', in a cell


@dataclass(frozen=True, slots=True)
class Row:
    place: str
    id: Id | None
    digest: str
    messages: list[Message] = field(default_factory=list)
    problem: str = ""
    texts: dict[str, str] = field(default_factory=dict)  # of the fields that a template put into the prompt
    has_system: bool = False  # whether the first message is from a field of its own
    nameless: str = ""  # the digest that it would have without an id
    request: tuple[str, str] | None = None  # in place of messages: a path of the server's, and a body


class Source:
    """Can be read again and again. `skipped` are the job's own files, in case they are inside the input.

    Unless it is `strict`, it heeds no field that is named like the system message or an option.
    """

    def __init__(
        self,
        path: Path,
        prompt: str | None = None,
        id_field: str | None = None,
        skipped: Collection[Path] = (),
        *,
        system_field: str | None = None,
        quoted: bool | None = None,
        strict: bool = True,
    ) -> None:
        self.path, self.kind = path, _kind_of(path)
        if quoted is not None and self.kind != "table":
            raise InvalidRequest(f"--quoted and --no-quoted are for a .csv or .tsv, which {path} is not")
        guessed = self.kind == "lines" and path.suffix.lower() not in _KINDS
        self.guessed = " (read as JSON Lines, since its name does not end in .csv, .tsv or .parquet)" * guessed
        self._whole = prompt is None  # whether the row is the request, and not data for a template
        if prompt is None:
            prompt = {"folder": "{text}", "table": "{prompt}"}.get(self.kind)
        self._template = None if prompt is None else PromptTemplate(prompt)
        self._id_field, self._skipped, self._quoted, self._strict = id_field, skipped, quoted, strict
        shown = self._template.fields if self._template else ["prompt", "messages"]
        self._needed = [*(shown if self._template else ()), *filter(None, [id_field, system_field])]  # columns
        if system_field is None and not spelling(self._needed, "system"):
            system_field = "system"
        self._system_field = system_field if strict or not self._template else None
        self._unread_system = system_field != self._system_field
        used = [*shown, "images", "id" if id_field is None else id_field, self._system_field]
        self._used = tuple(filter(None, used))
        self._refused = (*sorted(JOB_WIDE), "image", "messages") if self._whole and strict else ()
        self.notes: list[str] = []  # how the file is read, where that is not plain to see
        self.has_ids = False  # whether a row that was read has a field for one

    @cached_property
    def table(self) -> Table | None:
        if self.kind != "table":
            return None
        table = Table(self.path, self._needed, self._quoted)
        self.notes += table.notes
        self._check_columns(table.names)
        return table

    def records(self) -> Iterator[Record]:
        if self.kind == "folder":
            return records.folder(self.path, self._skipped)
        if self.kind == "parquet":
            from rabbet._batch import parquet

            self._check_columns(parquet.names(self.path))
            return parquet.records(self.path)
        return self.table.records() if self.table else records.json_lines(self.path)

    def row(self, record: Record) -> Row:
        row_id = None
        try:
            fields = self._fields(record)
            row_id = self._id(fields, record.problem)
            if record.problem:
                raise InvalidRequest(record.problem)
            messages = messages_of(asked := self._asked(fields))
        except InvalidRequest as error:
            return bad_row(record.place, row_id, f"{error}{self._remedy(error.field)}")
        content = json.dumps([to_openai(message) for message in messages])
        return Row(
            record.place,
            row_id,
            digest(row_id, content),
            messages,
            texts=self._template.texts(fields) if self._template else {},
            has_system="system" in asked,
            nameless="" if row_id is None else digest(None, content),
        )

    def others(self, record: Record) -> dict[str, Any]:
        """The fields that are neither asked nor the id."""
        try:
            used = set(spellings(tuple(record.fields), self._used).values())
        except InvalidRequest:  # and so the row fails
            used = set()
        if self.kind == "folder" or used >= record.fields.keys():
            return {}
        return {name: value for name, value in record.exact().items() if name not in used}

    def changed(self) -> InvalidRequest:
        return InvalidRequest(f"{self.path} changed while the job ran: the same command goes on with it as it is")

    def _remedy(self, name: str | None) -> str:
        if name == "system":
            return ": if it is none, add --system-field ''"
        return ": give it as a flag, or if it is data, add --prompt '{prompt}'" if name in JOB_WIDE else ""

    def _check_columns(self, names: tuple[str, ...]) -> None:
        try:
            found = spellings(names, self._used)
        except InvalidRequest as error:
            raise InvalidRequest(f"in {self.path}, {error}") from None
        if missing := [name for name in self._needed if name not in found]:
            raise no_column(self.path, missing, f"it has {list(names)!r:.300}")

    def _fields(self, record: Record) -> dict[str, Any]:
        """Each that is wanted is there under the name by which it is wanted."""
        found = spellings(tuple(record.fields), self._used + self._refused)
        named = {wanted: record.fields[name] for wanted, name in found.items()}
        if self.kind == "table":
            named = {name: None if not cell or cell.strip() in _NO_VALUE else cell for name, cell in named.items()}
        self._note_system(record, found.get(self._system_field or ""))
        return record.fields | named

    def _note_system(self, record: Record, name: str | None) -> None:
        if self._unread_system and spellings(tuple(record.fields), ("system",)):
            note = "This job was begun without its rows' system messages, and goes on so. A new job would use them"
        elif name and not self._whole and self._system_field not in self._needed:
            note = f"The field {name!r:.80} is its row's system message. If it is not one, add --system-field ''"
        else:
            return
        self.notes += [note] * (note not in self.notes)

    def _id(self, fields: dict[str, Any], problem: str) -> Id | None:
        if self._id_field == "":
            return None
        self.has_ids |= (name := self._id_field or "id") in fields
        given = fields.get(name)
        if isinstance(given, float) and given.is_integer() and abs(given) < 2**53:  # as pandas writes ids with gaps
            return int(given)
        if given is None or given == "":
            if self._id_field and not problem:
                raise InvalidRequest(f"the row has no {self._id_field!r:.80}, which is its id")
            return None
        if isinstance(given, bool) or not isinstance(given, str | int):
            raise InvalidRequest(f"an id must be a string or a whole number, not {dumps(given):.40}")
        return given

    def _asked(self, fields: dict[str, Any]) -> dict[str, Any]:
        if self._template and not self._template.fields and not fields.get("images"):
            raise InvalidRequest("the row has no images, and the prompt names no {field}, so nothing of it is asked")
        if self._template:
            asked = {name: fields.get(name) for name in self._refused} | {"prompt": self._template.fill(fields)}
        else:
            asked = {name: value for name, value in fields.items() if name not in ("images", "system")}
        system, images = fields.get(self._system_field) if self._system_field else None, fields.get("images")
        if isinstance(images, str):  # a cell has one on each line
            images = [line.strip() for line in images.splitlines() if line.strip()]
        if images:
            asked["images"] = [*map(self._located, images if isinstance(images, list) else [images])]
        if system is not None and str(system).strip():
            asked["system"] = system
        return asked

    def _located(self, image: object) -> object:
        if isinstance(image, dict):  # as Hugging Face's data sets have them
            image = image.get("bytes") or image.get("path") or image
        if not isinstance(image, str) or image.startswith(("data:", "~")) or "://" in image[:20]:
            return image
        return self.path.parent / image


def bad_row(place: str, row_id: Id | None, cause: str) -> Row:
    problem = f"{place}: {cause}"
    return Row(place, row_id, digest(row_id, json.dumps(problem)), problem=problem)


def digest(row_id: Id | None, content: str) -> str:
    """Of content as JSON. Stored in outputs: to change how it is made is to change their format."""
    return hashlib.blake2b(f"[{json.dumps(row_id)}, {content}]".encode(), digest_size=12).hexdigest()


def _kind_of(path: Path) -> Kind:
    if path.is_dir():
        return "folder"
    if not path.is_file():
        cause = "a job reads its input twice, so it must be a file or a folder" if path.exists() else "no such file"
        raise InvalidRequest(f"cannot read {path}: {cause}")
    if path.suffix.lower() in _WORKBOOKS:
        raise InvalidRequest(f"cannot read {path}, which is a workbook: save its sheet as CSV")
    return _KINDS.get(path.suffix.lower(), "lines")
