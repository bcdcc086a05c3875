"""Reads a request's JSON, within the limits."""

import asyncio
import json
from collections.abc import Sequence

from starlette.requests import Request

from rabbet._core.arguments import nests_deeper
from rabbet._core.errors import InvalidRequest
from rabbet._server.admission import Quota
from rabbet._server.api import HttpError, Json
from rabbet._server.settings import MAX_BODY, MAX_MARKS, MAX_NESTING, MIN_RATE


async def receive_body(request: Request, timeout: float, uploads: Quota, client: str) -> bytes:
    """Meanwhile the client holds nothing but the bytes that it has sent."""
    _check_length(int(request.headers.get("content-length", 0)), "the body")
    body, clock = bytearray(), asyncio.get_running_loop().time
    began = clock()
    try:
        async with asyncio.timeout(timeout) as deadline:
            async for piece in request.stream():
                _check_length(len(body) + len(piece), "the body")
                uploads.take(client, len(piece))
                body += piece
                deadline.reschedule(min(began + len(body) / MIN_RATE, clock()) + timeout)
    except TimeoutError:
        message = f"the body came too slowly: it has {timeout:g} s, and one more for each {MIN_RATE >> 10} KiB"
        raise HttpError(408, message, code="request_timeout", headers={"Connection": "close"}) from None
    finally:
        uploads.release(client, len(body))
    return bytes(body)


def check_size(texts: Sequence[bytes], what: str) -> None:
    """Before JSON is parsed, since the parser keeps every other thread waiting while it builds the values."""
    _check_length(sum(map(len, texts)), what)
    if sum(text.count(mark) for text in texts for mark in b",[{") > MAX_MARKS:
        message = f"{what} holds more than {MAX_MARKS:,} commas and opening brackets"
        raise HttpError(413, message, code="request_too_large")


def parse_body(raw: bytes) -> Json:
    """Without its nulls, which clients send for whatever is not set."""
    check_size([raw], "the body")
    too_deep = InvalidRequest(f"the body is nested more than {MAX_NESTING} deep")
    try:
        body = json.loads(raw, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from error
    if not isinstance(body, dict):
        raise InvalidRequest("the body must be a JSON object")
    if nests_deeper(body, MAX_NESTING):
        raise too_deep
    return without_nulls(body)


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def check_limit(field: str, count: int, limit: int, things: str) -> None:
    if count > limit:
        raise InvalidRequest(f"{field} holds {count} {things}, and the limit is {limit}", field)


def _check_length(length: int, what: str) -> None:
    if length > MAX_BODY:
        raise HttpError(413, f"{what} is larger than {MAX_BODY >> 20} MiB", code="request_too_large")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")
