"""A line of the output. It holds its row's digest, so the one write that stores an answer also records progress."""

import json
from dataclasses import dataclass, replace
from typing import Any

from rabbet._batch.source import Id, Row
from rabbet._chat.extract import Extraction
from rabbet._chat.reply import Reply
from rabbet._core.errors import InvalidOutput, RabbetError
from rabbet._documents.document import Span
from rabbet._schemas.digits import Written, dumps, with_digits
from rabbet._schemas.python_types.dump import dump
from rabbet._schemas.quotes.passages import Passages
from rabbet._schemas.schema import Schema

Fields = dict[str, Any]  # of a line: `value` or `error`, with details; or OpenAI's `response` and `error`

LINE_START = b'{"id": '
CUT_OFF = "the reply was cut off at its token limit"
_LINE_BREAKS = ("\x85", "\u2028", "\u2029")  # to some readers, although not to JSON


@dataclass(frozen=True, slots=True)
class Answer:
    id: Id
    job: str
    digest: str
    fields: Fields
    outdated: bool = False  # whether its line in the file is in an older format

    @property
    def error(self) -> str | None:
        return _response_error(self.fields) if "response" in self.fields else self.fields.get("error")

    def serialize(self) -> bytes:
        head = (
            {"id": f"batch_req_{self.digest}", "custom_id": self.id} if "response" in self.fields else {"id": self.id}
        )
        text = dumps({**head, **self.fields, "job": self.job, "digest": self.digest}, ensure_ascii=False)
        for character in _LINE_BREAKS:
            text = text.replace(character, f"\\u{ord(character):04x}")
        return text.encode(errors="backslashreplace") + b"\n"  # a lone surrogate becomes its JSON escape


def parse_answer(line: bytes) -> Answer | None:
    try:
        fields = json.loads(line, parse_float=Written)
    except (ValueError, RecursionError):
        return None
    match fields:
        case {"id": _, "custom_id": str() | int(), "response": _, "job": str(), "digest": str()}:
            del fields["id"]
            return Answer(fields.pop("custom_id"), fields.pop("job"), fields.pop("digest"), fields)
        case {"id": str() | int(), "job": str(), "digest": str()} if ("value" in fields) != ("error" in fields):
            return _upgrade(Answer(fields.pop("id"), fields.pop("job"), fields.pop("digest"), fields))
    return None


def _upgrade(answer: Answer) -> Answer:
    """In the first format, a reply that was cut off has a `value`."""
    fields = dict(answer.fields)
    if "value" not in fields or not (fields.pop("finish_reason", None) or "closed" in fields):
        return answer
    kept = {"partial" if "closed" in fields else "text": fields.pop("value")}
    return replace(answer, fields={"error": CUT_OFF} | kept | fields, outdated=True)


def incomplete_reason(reply: Reply) -> str:
    """Why the reply is not the model's whole answer, if it is not."""
    if reply.closed:
        cause = CUT_OFF if reply.finish_reason == "length" else "the reply came to a dead end"
        return f"{cause}, and was closed at {', '.join(path or '/' for path in reply.closed):.200}"
    return {"length": CUT_OFF, "cancelled": "the reply was cancelled"}.get(reply.finish_reason, "")


def reply_fields(
    outcome: Reply | RabbetError, schema: Schema | None, *, structured: bool, row: Row, shared: int
) -> Fields:
    """`shared` counts the messages that come before the row's own."""
    if isinstance(outcome, RabbetError):
        return _failure(outcome)
    problem = incomplete_reason(outcome)
    if not structured:
        return _failure(InvalidOutput(problem, outcome.text)) if problem else {"value": outcome.text}
    try:
        value = _as_data(schema, outcome.value, outcome.text)
    except InvalidOutput as error:
        return _failure(error)
    details = {"closed": outcome.closed, "overruled": outcome.overruled, "sources": _sources(outcome, row, shared)}
    fields = {"error": problem, "partial": value} if problem else {"value": value}
    return fields | {name: detail for name, detail in details.items() if detail}


def extraction_fields(outcome: Extraction | RabbetError, schema: Schema | None) -> Fields:
    if isinstance(outcome, RabbetError):
        return _failure(outcome)
    try:
        value = _as_data(schema, outcome.value, outcome.text)
    except InvalidOutput as error:
        return _failure(error)
    details = {
        "conflicts": {
            each.path: [{"value": given} | _place(span) for given, span in zip(each.values, each.spans, strict=True)]
            for each in outcome.conflicts
        },
        "overruled": outcome.overruled,
        "skipped_pages": outcome.skipped_pages,
        "sources": {path: {"field": "text"} | _place(span) for path, span in outcome.sources.items()},
        "parts": len(outcome.parts),
    }
    return {"value": value} | {name: detail for name, detail in details.items() if detail}


def _as_data(schema: Schema | None, value: object, text: str) -> Any:
    if schema and schema.adapter:
        return dump(schema.adapter, value)
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise InvalidOutput("the reply holds a number that is too large", text) from None
    return with_digits(value, text)


def _place(span: Span) -> dict[str, Any]:
    return {"start": span.start, "end": span.end} | ({"page": span.page} if span.page else {})


def _sources(reply: Reply, row: Row, shared: int) -> dict[str, Any]:
    """Counted within the row: in a field of it where a template made the prompt, and else in one of its messages."""
    sources, first = reply.sources, shared + row.has_system
    places: list[dict[str, Any]] = [{"message": index - first} for index in range(shared + len(row.messages))]
    if row.texts:
        prompt = row.messages[-1].text
        strings = {path: prompt[source.start : source.end] for path, source in sources.items()}
        sources = Passages([prompt, *row.texts.values()]).locate(strings)
        places = [{"message": 0}, *({"field": name} for name in row.texts)]

    def located(place: dict[str, Any], start: int, end: int) -> dict[str, Any]:
        document = row.document if place == {"field": "text"} else None
        return place | _place(document.span(start, end) if document else Span(start, end))

    return {path: located(places[each.message], each.start, each.end) for path, each in sources.items()}


def _failure(error: RabbetError) -> Fields:
    return {"error": str(error)} | ({"text": error.text} if isinstance(error, InvalidOutput) and error.text else {})


def _response_error(fields: Fields) -> str | None:
    """OpenAI's format has no error for a reply that is cut off or does not fit, but such a row has failed."""
    match fields:
        case {"error": {"message": str(message)}}:
            return message
        case {"response": {"body": dict(body)}}:
            for choice in body.get("choices", [body]):
                if choice.get("finish_reason") == "length" or choice.get("status") == "incomplete":
                    return CUT_OFF
                if choice.get("closed") or choice.get("valid") is False:
                    return str(choice.get("problem", "the reply came to a dead end, and was closed"))
    return None
