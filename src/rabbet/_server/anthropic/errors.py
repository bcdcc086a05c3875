"""Errors in Anthropic's shape. Beside its two keys, they have those details of the other routes' that apply."""

from rabbet._core.errors import ContextOverflow, RabbetError
from rabbet._openai import errors
from rabbet._openai.values import Json, without_empty

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def write_error(error: RabbetError, status: int) -> Json:
    kind = _TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    details = without_empty(errors.write_error(error, status)["error"]) | {"type": kind}
    if isinstance(error, ContextOverflow):
        # In Anthropic's words, by which Claude Code and LiteLLM know to compact. A reply needs one token at least.
        details["message"] = f"prompt is too long: {error.prompt_tokens} tokens > {error.context - 1} maximum"
    if details.get("param") == "thread":  # on which the SDK's tool runner goes on without one
        details["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": details}
