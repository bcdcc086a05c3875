"""OpenAI's batch format. Each body goes to the server's own application, in this process and without a socket."""

import asyncio
import json
import re
from collections.abc import Generator, Iterable
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import httpx2

from rabbet._batch.records import Record
from rabbet._batch.source import Row, Source, bad_row, digest
from rabbet._chat.model import Model
from rabbet._core.errors import BackendError, InvalidRequest
from rabbet._schemas.digits import Written, dumps

K = TypeVar("K")

_CHAT = "/v1/chat/completions"
_GREETING = json.dumps({"messages": [{"role": "user", "content": "Hello."}], "max_tokens": 1})
_BUSY = 429


def has_requests(source: Source) -> bool:
    sound = (record.fields for record in source.records() if not record.problem)
    fields = next(sound, {}) if source.kind == "lines" else {}
    return {"custom_id", "body"} <= fields.keys() and not {"prompt", "messages"} & fields.keys()


class Requests(Source):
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

    def others(self, record: Record) -> dict[str, Any]:
        return {}


def refusal(problem: str) -> dict[str, Any]:
    """For a line that is no request."""
    return {"response": None, "error": {"code": "invalid_request", "message": problem}}


def responses(model: Model, name: str, rows: Iterable[tuple[K, Row]]) -> Generator[tuple[K, dict[str, Any]]]:
    """The fields of each row's line, as they are ready."""
    from rabbet._server.app import create_app
    from rabbet._server.settings import Settings

    window = 2 * model.capabilities["slots"]
    transport = httpx2.ASGITransport(create_app(model, Settings(name=name, queue=window, store=0)))
    client = httpx2.AsyncClient(transport=transport, base_url="http://localhost", trust_env=False)
    waiting, running = iter(rows), dict[asyncio.Task[dict[str, Any] | BackendError], K]()
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:  # which cancels what is left
        while True:
            for key, row in islice(waiting, window - len(running)):
                running[runner.get_loop().create_task(_answer(client, row))] = key
            if not running:
                return
            done, _ = runner.run(asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED))
            for task in sorted(done, key=lambda task: isinstance(task.result(), BackendError)):
                if isinstance(fields := task.result(), BackendError):
                    raise fields
                yield running.pop(task), fields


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


async def _answer(client: httpx2.AsyncClient, row: Row) -> dict[str, Any] | BackendError:
    """The error is not raised, or asyncio would log it for every row that is under way."""
    assert row.request
    status, body = await _post(client, *row.request)
    if status >= 500 and (greeted := await _post(client, _CHAT, _GREETING))[0] >= 500:  # so it is no row's fault
        return BackendError(greeted[1]["error"]["message"])
    error = body["error"] if status >= 400 else None
    return {
        "response": {"status_code": status, "request_id": f"req_{row.digest}", "body": body},
        "error": error and {"code": error["code"] or error["type"], "message": error["message"]},
    }


async def _post(client: httpx2.AsyncClient, url: str, body: str) -> tuple[int, Any]:
    headers = {"Content-Type": "application/json"}
    while (response := await client.post(url, content=body, headers=headers)).status_code == _BUSY:
        await asyncio.sleep(0.1)  # until the other bodies take less memory
    return response.status_code, json.loads(response.content, parse_float=Written)
