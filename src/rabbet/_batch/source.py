"""Turns an input's records into rows: the messages to send, with an id and a digest of their content."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from rabbet._batch.csv import CsvReader, missing_column
from rabbet._batch.records import FolderReader, JsonLinesReader, Reader, ReadOptions, Record, as_text, matching_names
from rabbet._batch.workbook import WorkbookReader
from rabbet._chat.map import JOB_WIDE, messages_of
from rabbet._core.errors import InvalidRequest
from rabbet._core.messages import Message
from rabbet._documents.document import Document
from rabbet._documents.read import SUFFIXES, WORKBOOKS
from rabbet._openai.messages import to_openai
from rabbet._schemas.digits import dumps

Id = str | int

_NO_VALUE = ("NaN", "nan", "NaT", "<NA>")  # pandas', in a cell
_PLACEHOLDER = re.compile(r'\{\{([^{}"\n]+)\}\}|\{([^{}"\n]+)\}')  # without quotes, so that a JSON example is text


@dataclass(frozen=True, slots=True)
class Row:
    place: str
    id: Id | None
    digest: str
    messages: list[Message] = field(default_factory=list)
    problem: str = ""
    texts: dict[str, str] = field(default_factory=dict)  # of the fields that a template put into the prompt
    has_system: bool = False  # whether the first message is from a field of its own
    digest_without_id: str = ""
    request: tuple[str, str] | None = None  # in place of messages: a path of the server's, and a body
    document: Document | None = None  # a file whose text is in the prompt
    ask: Callable[[str], str] = str  # makes the prompt anew, for a part of that text


class Source:
    """With `first_format`, no field is taken for the system message or an option, as in jobs of format 1."""

    def __init__(
        self,
        path: Path,
        prompt: str | None = None,
        id_field: str | None = None,
        skipped: Collection[Path] = (),
        *,
        system_field: str | None = None,
        quoted: bool | None = None,
        first_format: bool = False,
    ) -> None:
        self.path, self.reader_type = path, reader_type(path)
        if quoted is not None and self.reader_type is not CsvReader:
            raise InvalidRequest(f"--quoted and --no-quoted are for a .csv or .tsv, which {path} is not")
        self._row_is_request = prompt is None  # and not data for the user's template
        prompt = self.reader_type.default_prompt if prompt is None else prompt
        self._template = None if prompt is None else PromptTemplate(prompt)
        self._id_field = id_field
        shown = self._template.fields if self._template else ["prompt", "messages"]
        needed = [*(shown if self._template else ()), *filter(None, [id_field, system_field])]
        self._options = ReadOptions(needed, quoted, skipped)
        if system_field is None and not matching_names(needed, "system"):
            system_field = "system"
        self._system_field = None if first_format and self._template else system_field
        self._ignores_system = system_field != self._system_field
        used = [*shown, "images", "id" if id_field is None else id_field, self._system_field]
        self._used = tuple(filter(None, used))
        self._refused = (*sorted(JOB_WIDE), "image", "messages") if self._row_is_request and not first_format else ()
        self.notes: list[str] = []  # how the file is read, where that is not plain to see
        self.has_ids = False  # whether a row that was read has a field for one

    @cached_property
    def reader(self) -> Reader:
        """Opened late, since that can take a pass over the file."""
        reader = self.reader_type(self.path, self._options)
        self.notes += reader.notes
        if reader.columns is not None:
            self._check_columns(reader.columns)
        return reader

    def records(self) -> Iterator[Record]:
        return self.reader.records()

    def row(self, record: Record) -> Row:
        row_id = None
        try:
            fields = self._fields(record)
            row_id = self._id(fields, record.problem)
            if record.problem:
                raise InvalidRequest(record.problem)
            return self._usable_row(record, row_id, fields)
        except InvalidRequest as error:
            return bad_row(record.place, row_id, f"{error}{self._advice(error.field)}")

    def _usable_row(self, record: Record, row_id: Id | None, fields: dict[str, Any]) -> Row:
        messages = messages_of(request := self._request(fields))
        content = json.dumps([to_openai(message) for message in messages])
        template = self._template
        document = record.document if template and "text" in template.fields else None
        content += document.scans_digest if document else ""
        return Row(
            record.place,
            row_id,
            digest(row_id, content),
            messages,
            texts=self._template.texts(fields) if self._template else {},
            has_system="system" in request,
            digest_without_id="" if row_id is None else digest(None, content),
            document=document,
            ask=(lambda text: template.fill(fields | {"text": text})) if template else str,
        )

    def extra_fields(self, record: Record) -> dict[str, Any]:
        """Those that are neither in the request nor the id, which the output repeats."""
        try:
            used = set(_resolve_names(tuple(record.fields), self._used).values())
        except InvalidRequest:  # and so the row fails
            used = set()
        if self.reader_type is FolderReader or used >= record.fields.keys():
            return {}
        return {name: value for name, value in record.exact().items() if name not in used}

    def failure(self, problem: str) -> dict[str, Any]:
        """The fields of a bad row's line."""
        return {"error": problem}

    def unusable(self, problem: str) -> InvalidRequest:
        guessed = self.reader_type is JsonLinesReader and self.path.suffix.lower() not in (".jsonl", ".ndjson", ".json")
        how = " (read as JSON Lines, since its name does not end in .csv, .tsv, .xlsx or .parquet)" * guessed
        return InvalidRequest(f"no row of {self.path}{how} can be used; {problem}{self._advice_for_texts()}")

    def _advice_for_texts(self) -> str:
        names = list(next((record.fields for record in self.records() if not record.problem), ()))
        is_asked = self._template or any(matching_names(names, name) for name in ("prompt", "messages", "body"))
        if is_asked or not matching_names(names, "text"):
            return ""
        return ". To embed each text, add --embed. To ask about it, add a prompt, as in --prompt 'Summarise: {text}'"

    def changed(self) -> InvalidRequest:
        return InvalidRequest(f"{self.path} changed while the job ran: the same command goes on with it as it is")

    def _advice(self, name: str | None) -> str:
        if name == "system":
            return ": if it is none, add --system-field ''"
        return ": give it as a flag, or if it is data, add --prompt '{prompt}'" if name in JOB_WIDE else ""

    def _check_columns(self, names: tuple[str, ...]) -> None:
        try:
            found = _resolve_names(names, self._used)
        except InvalidRequest as error:
            raise InvalidRequest(f"in {self.path}, {error}") from None
        if missing := [name for name in self._options.needed if name not in found]:
            raise missing_column(self.path, missing, f"it has {list(names)!r:.300}")

    def _fields(self, record: Record) -> dict[str, Any]:
        """The record's fields, and those that are used under their usual names too."""
        found = _resolve_names(tuple(record.fields), self._used + self._refused)
        named = {wanted: record.fields[name] for wanted, name in found.items()}
        if self.reader_type is CsvReader:
            named = {name: None if not cell or cell.strip() in _NO_VALUE else cell for name, cell in named.items()}
        self._note_system(record, found.get(self._system_field or ""))
        return record.fields | named

    def _note_system(self, record: Record, name: str | None) -> None:
        if self._ignores_system and _resolve_names(tuple(record.fields), ("system",)):
            note = "This job was begun without its rows' system messages, and goes on so. A new job would use them"
        elif name and not self._row_is_request and self._system_field not in self._options.needed:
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

    def _request(self, fields: dict[str, Any]) -> dict[str, Any]:
        if self._template and not self._template.fields and not fields.get("images"):
            raise InvalidRequest("the row has no images, and the prompt names no {field}, so nothing of it is asked")
        if self._template:
            request = {name: fields.get(name) for name in self._refused} | {"prompt": self._template.fill(fields)}
        else:
            request = {name: value for name, value in fields.items() if name not in ("images", "system")}
        system, images = fields.get(self._system_field) if self._system_field else None, fields.get("images")
        if isinstance(images, str):  # a cell has one on each line
            images = [line.strip() for line in images.splitlines() if line.strip()]
        if images:
            request["images"] = [*map(self._resolve_image, images if isinstance(images, list) else [images])]
        if system is not None and str(system).strip():
            request["system"] = system
        return request

    def _resolve_image(self, image: object) -> object:
        if isinstance(image, dict):  # as Hugging Face's data sets have them
            image = image.get("bytes") or image.get("path") or image
        if not isinstance(image, str) or image.startswith(("data:", "~")) or "://" in image[:20]:
            return image
        return self.path.parent / image


def reader_type(path: Path) -> type[Reader]:
    if path.is_dir():
        return FolderReader
    if not path.is_file():
        cause = "a job reads its input twice, so it must be a file or a folder" if path.exists() else "no such file"
        raise InvalidRequest(f"cannot read {path}: {cause}")
    match path.suffix.lower():
        case ".csv" | ".tsv":
            return CsvReader
        case ".parquet":
            from rabbet._batch.parquet import ParquetReader  # pyarrow is optional

            return ParquetReader
        case suffix if suffix in SUFFIXES:
            return WorkbookReader if suffix in WORKBOOKS else FolderReader
        case ".ods" | ".numbers" | ".xlsb":
            raise InvalidRequest(f"cannot read {path}, which is another kind of workbook: save it as .xlsx or CSV")
    return JsonLinesReader


class PromptTemplate:
    """A prompt with `{fields}`. Not `str.format`, to which a dot or a colon in a column's name means something."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.fields = list(dict.fromkeys(name for _, name in _PLACEHOLDER.findall(text) if name))

    def fill(self, record: Mapping[str, object]) -> str:
        """In one pass, so that braces in a field's text stay text."""
        if missing := [name for name in self.fields if name not in record]:
            raise InvalidRequest(f"the row has no field {missing[0]!r:.80}: its fields are {list(record)!r:.200}")
        texts = self.texts(record)
        if texts and not any(text.strip() for text in texts.values()) and not record.get("images"):
            raise InvalidRequest(f"the row has no text in {', '.join(map(repr, self.fields)):.200}")
        return _PLACEHOLDER.sub(lambda found: texts[found[2]] if found[2] else f"{{{found[1]}}}", self._text)

    def texts(self, record: Mapping[str, object]) -> dict[str, str]:
        return {name: as_text(record[name]) for name in self.fields}


@lru_cache(256)
def _resolve_names(names: tuple[str, ...], wanted: tuple[str, ...]) -> dict[str, str]:
    """For each wanted name that a record has, the name that it has there."""
    found = {}
    for each in wanted:
        if len(similar := matching_names(names, each)) > 1:
            raise InvalidRequest(f"there is more than one column {each!r:.80} ({similar!r:.200}): rename the others")
        if similar:
            found[each] = similar[0]
    return found


def bad_row(place: str, row_id: Id | None, cause: str) -> Row:
    problem = f"{place}: {cause}"
    return Row(place, row_id, digest(row_id, json.dumps(problem)), problem=problem)


def digest(row_id: Id | None, content: str) -> str:
    """Of content as JSON. Stored in outputs: to change how it is made is to change their format."""
    return hashlib.blake2b(f"[{json.dumps(row_id)}, {content}]".encode(), digest_size=12).hexdigest()
