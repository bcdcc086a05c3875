"""Reads a request's JSON, within the limits."""

import json
from typing import Any

from fastapi import Request

from rabbet._errors import InvalidRequest
from rabbet._server.errors import Json, Refusal
from rabbet._server.limits import MAX_BODY, MAX_NESTING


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
    too_deep = InvalidRequest(f"the body is nested more than {MAX_NESTING} deep")
    try:
        body = json.loads(raw, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from error
    if not isinstance(body, dict):
        raise InvalidRequest("the body must be a JSON object")
    if _is_too_deep(body):
        raise too_deep
    return without_nulls(body)


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def _is_too_deep(body: Json) -> bool:
    level: list[Any] = [body]
    for _ in range(MAX_NESTING):
        members = (holder.values() if isinstance(holder, dict) else holder for holder in level)
        level = [member for each in members for member in each if isinstance(member, dict | list)]
    return bool(level)
