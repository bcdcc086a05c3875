"""OpenAI's batch format. Each body goes to the server's own application, in this process and without a socket."""

import asyncio
import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import httpx2

from rabbet._batch.answers import Fields
from rabbet._batch.index import Entry, Results
from rabbet._batch.records import JsonLinesReader, Record
from rabbet._batch.source import Id, Row, Source, digest
from rabbet._chat.map import MAX_FAILURES_IN_A_ROW
from rabbet._chat.model import Model
from rabbet._core.errors import BackendError, InvalidRequest
from rabbet._schemas.digits import Written, dumps

_CHAT = "/v1/chat/completions"
_BUSY = 429


def has_requests(source: Source) -> bool:
    usable = (record.fields for record in source.records() if not record.problem)
    fields = next(usable, {}) if source.reader_type is JsonLinesReader else {}
    return {"custom_id", "body"} <= fields.keys() and not {"prompt", "messages"} & fields.keys()


class RequestSource(Source):
    def _fields(self, record: Record) -> dict[str, Any]:
        return record.fields

    def _usable_row(self, record: Record, row_id: Id | None, fields: dict[str, Any]) -> Row:
        request = _request(record)
        return Row(record.place, row_id, digest(row_id, json.dumps(request)), request=request)

    def extra_fields(self, record: Record) -> dict[str, Any]:
        return {}

    def failure(self, problem: str) -> Fields:
        return {"response": None, "error": {"code": "invalid_request", "message": problem}}


def responses(
    model: Model, name: str, adapter: str | None, answered: Row | None, rows: Iterable[tuple[Entry, Row]]
) -> Results:
    """The fields of each row's line, as they are ready. `adapter` is for the bodies that choose none.

    After a server error, a row that has been `answered` is sent again. If that fails too, the backend is down, which
    ends the job and marks no row.
    """
    from rabbet._server.app import create_app
    from rabbet._server.settings import Settings

    window = 2 * model.capabilities["slots"]
    transport = httpx2.ASGITransport(create_app(model, Settings(name=name, queue=window, store=0)))
    client = httpx2.AsyncClient(transport=transport, base_url="http://localhost", trust_env=False)
    send = partial(_send, client, partial(_with_adapter, adapter, model.capabilities["adapters"]))
    waiting, running = iter(rows), dict[asyncio.Task[Fields], tuple[Entry, Row]]()
    undecided: list[tuple[Entry, Fields]] = []
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:  # which cancels what is left
        while len(undecided) < MAX_FAILURES_IN_A_ROW:
            for entry, row in islice(waiting, window - len(running)):
                running[runner.get_loop().create_task(send(row))] = entry, row
            if not running:
                break
            done, _ = runner.run(asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED))
            for task in done:
                (entry, row), fields = running.pop(task), task.result()
                if fields["response"]["status_code"] >= 500:
                    undecided.append((entry, fields))
                else:
                    answered = answered if fields["error"] else row
                    yield entry, fields
            if undecided and answered:
                if runner.run(send(answered))["error"]:
                    break
                yield from undecided
                undecided.clear()
    if undecided:
        raise BackendError(undecided[0][1]["error"]["message"])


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


def _with_adapter(adapter: str | None, loaded: Sequence[str], content: str) -> str:
    if not adapter:
        return content
    body = json.loads(content, parse_float=Written)
    has_chosen = body.get("adapter") is not None or body.get("model") in loaded
    return content if has_chosen else dumps(body | {"adapter": adapter})


async def _send(client: httpx2.AsyncClient, complete: Callable[[str], str], row: Row) -> Fields:
    assert row.request
    url, content, headers = row.request[0], complete(row.request[1]), {"Content-Type": "application/json"}
    while (response := await client.post(url, content=content, headers=headers)).status_code == _BUSY:
        await asyncio.sleep(0.1)  # until the other bodies take less memory
    body = json.loads(response.content, parse_float=Written)
    error = body["error"] if response.is_error else None
    return {
        "response": {"status_code": response.status_code, "request_id": f"req_{row.digest}", "body": body},
        "error": error and {"code": error["code"] or error["type"], "message": error["message"]},
    }
