"""OpenAI's batch format. Each body goes to the server's own application, in this process and without a socket."""

import asyncio
import json
import re
from collections.abc import Generator, Iterable
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import httpx2

from rabbet._batch.records import JsonLinesReader, Record
from rabbet._batch.source import Row, Source, bad_row, digest
from rabbet._chat.map import MAX_FAILURES_IN_A_ROW
from rabbet._chat.model import Model
from rabbet._core.errors import BackendError, InvalidRequest
from rabbet._schemas.digits import Written, dumps

K = TypeVar("K")
Fields = dict[str, Any]  # of a line of the output

_CHAT = "/v1/chat/completions"
_BUSY = 429


def has_requests(source: Source) -> bool:
    usable = (record.fields for record in source.records() if not record.problem)
    fields = next(usable, {}) if source.reader_type is JsonLinesReader else {}
    return {"custom_id", "body"} <= fields.keys() and not {"prompt", "messages"} & fields.keys()


class RequestSource(Source):
    def __init__(self, path: Path) -> None:
        super().__init__(path, id_field="custom_id")

    def row(self, record: Record) -> Row:
        row_id = None
        try:
            row_id = self._id(record.fields, record.problem)
            if record.problem:
                raise InvalidRequest(record.problem)
            request = _request(record)
        except InvalidRequest as error:
            return bad_row(record.place, row_id, str(error))
        return Row(record.place, row_id, digest(row_id, json.dumps(request)), request=request)

    def extra_fields(self, record: Record) -> dict[str, Any]:
        return {}

    def failure(self, problem: str) -> Fields:
        return {"response": None, "error": {"code": "invalid_request", "message": problem}}


def responses(model: Model, name: str, rows: Iterable[tuple[K, Row]]) -> Generator[tuple[K, Fields]]:
    """The fields of each row's line, as they are ready.

    As in `Chat.map`, a server error counts against its row only once a row that was sent later has an answer.
    Otherwise the backend may be down, which ends the job and marks no row.
    """
    window = 2 * model.capabilities["slots"]
    undecided: list[tuple[int, K, Fields]] = []  # each with the position from which an answer clears it
    with closing(_send_all(model, name, rows, window)) as results:
        for position, sent, key, fields in results:
            status = fields["response"]["status_code"]
            if status >= 500:
                undecided.append((sent, key, fields))
                if len(_outages(undecided)) > window or len(undecided) >= MAX_FAILURES_IN_A_ROW:
                    raise BackendError(fields["error"]["message"])
                continue
            yield key, fields
            if status < 400:
                yield from (each[1:] for each in undecided if each[0] <= position)
                undecided = [each for each in undecided if each[0] > position]
    if outages := _outages(undecided):
        raise BackendError(outages[0])
    yield from (each[1:] for each in undecided)


def _outages(undecided: list[tuple[int, K, Fields]]) -> list[str]:
    """The messages of all errors but those of a server that is up and has failed one request."""
    return [fields["error"]["message"] for *_, fields in undecided if fields["error"]["code"] != "request_failed"]


def _send_all(
    model: Model, name: str, rows: Iterable[tuple[K, Row]], window: int
) -> Generator[tuple[int, int, K, Fields]]:
    """For each row as it ends: its position, how many rows were sent by then, its key and its fields."""
    from rabbet._server.app import create_app
    from rabbet._server.settings import Settings

    transport = httpx2.ASGITransport(create_app(model, Settings(name=name, queue=window, store=0)))
    client = httpx2.AsyncClient(transport=transport, base_url="http://localhost", trust_env=False)
    waiting, running, sent = iter(rows), dict[asyncio.Task[Fields], tuple[int, K]](), 0
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:  # which cancels what is left
        while True:
            for key, row in islice(waiting, window - len(running)):
                running[runner.get_loop().create_task(_send(client, row))] = sent, key
                sent += 1
            if not running:
                return
            done, _ = runner.run(asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED))
            for task in done:
                position, key = running.pop(task)
                yield position, sent, key, task.result()


def _request(record: Record) -> tuple[str, str]:
    method, url, body = (record.fields.get(name) for name in ("method", "url", "body"))
    if method is not None and str(method).upper() != "POST":
        raise InvalidRequest(f"the method must be POST, not {method!r:.40}")
    if not (route := re.fullmatch(r"(?:/v1)?((?:/[\w-]+)+)", _CHAT if url is None else str(url), re.ASCII)):
        raise InvalidRequest(f"the url must be a path such as {_CHAT}, not {url!r:.80}")
    if not isinstance(body, dict):
        raise InvalidRequest("the body must be a JSON object")
    if body.get("stream") is True:
        raise InvalidRequest("a line of the output holds a whole response, so stream cannot be true")
    return f"/v1{route[1]}", dumps(json.loads(record.line, parse_float=Written)["body"])  # with its digits and NaNs


async def _send(client: httpx2.AsyncClient, row: Row) -> Fields:
    assert row.request
    (url, content), headers = row.request, {"Content-Type": "application/json"}
    while (response := await client.post(url, content=content, headers=headers)).status_code == _BUSY:
        await asyncio.sleep(0.1)  # until the other bodies take less memory
    body = json.loads(response.content, parse_float=Written)
    error = body["error"] if response.is_error else None
    return {
        "response": {"status_code": response.status_code, "request_id": f"req_{row.digest}", "body": body},
        "error": error and {"code": error["code"] or error["type"], "message": error["message"]},
    }
