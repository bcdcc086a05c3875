"""A line of the output. It holds its row's digest, so the one write that delivers an answer also records progress."""

import json
from dataclasses import dataclass
from typing import Any

from rabbet._chat.reply import Reply
from rabbet._errors import InvalidOutput, RabbetError
from rabbet._jobs.batch.source import Id, Row
from rabbet._schemas.digits import Written, dumps, with_digits
from rabbet._schemas.quotes.passages import Passages

OPENING = b'{"id": '
_LINE_BREAKS = ("\x85", "\u2028", "\u2029")  # to some readers, although not to JSON


@dataclass(frozen=True, slots=True)
class Answer:
    id: Id
    job: str
    digest: str
    fields: dict[str, Any]  # `value` or `error`, and what there is to say of it

    @property
    def error(self) -> str | None:
        return self.fields.get("error")

    def line(self) -> bytes:
        text = dumps({"id": self.id, **self.fields, "job": self.job, "digest": self.digest}, ensure_ascii=False)
        for character in _LINE_BREAKS:
            text = text.replace(character, f"\\u{ord(character):04x}")
        return text.encode(errors="backslashreplace") + b"\n"  # a lone surrogate becomes its JSON escape


def read_answer(line: bytes) -> Answer | None:
    try:
        fields = json.loads(line, parse_float=Written)
    except (ValueError, RecursionError):
        return None
    match fields:
        case {"id": str() | int(), "job": str(), "digest": str()} if ("value" in fields) != ("error" in fields):
            return Answer(fields.pop("id"), fields.pop("job"), fields.pop("digest"), fields)
    return None


def fields_of(outcome: Reply | RabbetError, *, structured: bool, row: Row, known: int) -> dict[str, Any]:
    """`known` counts the messages that come before the row's own."""
    if isinstance(outcome, RabbetError):
        return _failure(outcome)
    if not structured:
        return {"value": outcome.text} | ({"finish_reason": "length"} if outcome.finish_reason == "length" else {})
    try:
        json.dumps(outcome.value, allow_nan=False)
    except InvalidOutput as error:
        return _failure(error)
    except ValueError:
        return _failure(InvalidOutput("the reply holds a number that is too large", outcome.text))
    said = {"closed": outcome.closed, "overruled": outcome.overruled, "sources": _sources(outcome, row, known)}
    return {"value": with_digits(outcome.value, outcome.text)} | {name: value for name, value in said.items() if value}


def _sources(reply: Reply, row: Row, known: int) -> dict[str, Any]:
    """Counted within the row: in a field of it where a template made the prompt, and else in one of its messages."""
    sources = reply.sources
    places: list[dict[str, Any]] = [{"message": index - known} for index in range(known + len(row.messages))]
    if row.texts:
        prompt = row.messages[0].text
        strings = {path: prompt[source.start : source.end] for path, source in sources.items()}
        sources = Passages([prompt, *row.texts.values()]).locate(strings)
        places = [{"message": 0}, *({"field": name} for name in row.texts)]
    return {path: places[each.message] | {"start": each.start, "end": each.end} for path, each in sources.items()}


def _failure(error: RabbetError) -> dict[str, Any]:
    return {"error": str(error)} | ({"text": error.text} if isinstance(error, InvalidOutput) and error.text else {})
