"""Errors in OpenAI's shape."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response

from rabbet._core.errors import BackendError, ContextOverflow, InvalidOutput, RabbetError, SchemaError

Json = dict[str, Any]

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Refusal(RabbetError):
    """A request is turned away with a status other than 400."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        field: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.field, self.headers = status, code, field, headers


def failure(error: Exception) -> tuple[int, Json]:
    """An error that is not rabbet's own may quote anything, so only its type is told."""
    status = 400
    details: Json = {"message": str(error), "param": getattr(error, "field", None), "code": None}
    match error:
        case Refusal():
            status, details["code"] = error.status, error.code
        case ContextOverflow():
            # In OpenAI's words, by which LiteLLM, opencode and pi know to compact the history.
            message = f"This model's maximum context length is {error.context} tokens. However, {error}."
            details |= {
                "code": "context_length_exceeded",
                "message": f"{message} Please reduce the length of the messages.",
            }
        case SchemaError():
            details |= {"code": "invalid_schema", "path": error.path}
        case InvalidOutput():
            details |= {"code": "invalid_output", "text": error.text}
        case BackendError():
            status = 500
        case _ if not isinstance(error, RabbetError):
            status, details["message"] = 500, f"the server failed with {type(error).__name__}"
    kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
    return status, {"error": {"type": kind, **details}}


def naming(error: RabbetError, field: str) -> RabbetError:
    """For errors of the library's that know no request field, or know it by another name."""
    vars(error)["field"] = field
    return error


def error_response(error: Exception) -> Response:
    status, payload = failure(error)
    return json_response(payload, status, error.headers if isinstance(error, Refusal) else None)


def json_response(payload: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Escaped to ASCII, since an error may quote a request that is not valid Unicode."""
    return Response(json.dumps(payload), status, headers, media_type="application/json")
