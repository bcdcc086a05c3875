"""Reads a request's JSON, within the limits."""

import json

from fastapi import Request

from rabbet._errors import InvalidRequest
from rabbet._options import nests_deeper
from rabbet._server.errors import Json, Refusal
from rabbet._server.limits import MAX_BODY, MAX_MARKS, MAX_NESTING


async def receive_body(request: Request) -> bytes:
    too_large = Refusal(413, f"the body is larger than {MAX_BODY >> 20} MiB", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY:
            raise too_large
    return bytes(body)


def parse_body(raw: bytes) -> Json:
    """Without its nulls, which clients send for whatever is not set."""
    # Counted first, since the parser keeps every other thread waiting while it builds the values.
    if sum(map(raw.count, b",[{")) > MAX_MARKS:
        message = f"the body holds more than {MAX_MARKS:,} commas and opening brackets"
        raise Refusal(413, message, code="request_too_large")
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


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")
