"""Errors, written in OpenAI's shape and read from the variants of it that servers send."""

import re

from rabbet._core.errors import ContextOverflow, InvalidOutput, RabbetError, SchemaError
from rabbet._openai.values import Json

INVALID_SCHEMA = "invalid_schema"  # a code of rabbet's own

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CONTEXT = re.compile(r"(?:maximum context length is |maximum model length of |context length \(|context of )(\d{1,9})")
_PROMPT = re.compile(
    r"(?:contains|has|resulted in) (?:at least |about )?(\d{1,9}) (?:input )?tokens"
    r"|(?:[Ii]nput(?: length)? \(|prompt \(length )(\d{1,9})"
    r"|(\d{1,9}) (?:tokens from the input|in the messages)"
)


def write_error(error: RabbetError, status: int) -> Json:
    kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
    param, code = getattr(error, "field", None), getattr(error, "code", None)
    details = {"type": kind, "message": str(error), "param": param, "code": code}
    match error:
        case ContextOverflow():
            # In OpenAI's words, by which LiteLLM, opencode and pi know to compact the history.
            message = f"This model's maximum context length is {error.context} tokens. However, {error}."
            details["message"] = f"{message} Please reduce the length of the messages."
            details["code"] = "context_length_exceeded"
        case SchemaError():
            details |= {"code": INVALID_SCHEMA, "path": error.path}
        case InvalidOutput():
            details |= {"code": "invalid_output", "text": error.text}
    return {"error": details}


def read_error(payload: object) -> Json:
    """The object that OpenAI has under the key `error`."""
    match payload:
        case {"error": dict(details)}:
            return details
        case {"error": str(message)} | {"detail": message}:
            return {"message": message}
    return payload if isinstance(payload, dict) else {"message": payload}


def read_overflow(message: str) -> ContextOverflow | None:
    if not (limit := _CONTEXT.search(message)):
        return None
    if not (length := _PROMPT.search(message)):
        return ContextOverflow(int(limit[1]), int(limit[1]), estimated=True)
    estimated = "at least " in length[0] or "about " in length[0]
    return ContextOverflow(int(length[length.lastindex or 0]), int(limit[1]), estimated)
