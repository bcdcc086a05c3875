"""A server's errors, in their several shapes, become rabbet's."""

import re
import time
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz

from rabbet._backends.remote.address import KEY_VARIABLE, Address
from rabbet._core.errors import (
    BackendError,
    ContextOverflow,
    InvalidRequest,
    ModelError,
    RabbetError,
    RequestFailed,
    Unsupported,
)
from rabbet._openai.errors import read_error, read_overflow
from rabbet._openai.values import Json

NO_ANSWER = 0  # in place of a status: the connection failed, or the stream ended early
_ABOUT_SCHEMA = re.compile(r"schema|grammar|response_format|structured.output|guided", re.IGNORECASE)


@dataclass(eq=False, repr=False)
class ServerError(BackendError):
    """Its message may repeat the key, so it never leaves this package: `translate` gives what may."""

    status: int
    message: str
    details: Json = field(default_factory=dict)
    retry_after: float = 0  # seconds

    def __str__(self) -> str:
        return f"HTTP {self.status}"

    @classmethod
    def of(cls, payload: object, status: int | None = None) -> "ServerError":
        """Inside a stream there is no status, but most servers put one in `code`."""
        details = read_error(payload)
        if status is None:
            code, at_fault = details.get("code"), details.get("type") == "invalid_request_error"
            status = code if isinstance(code, int) and 400 <= code < 600 else 400 if at_fault else 500
        return cls(status, str(details.get("message") or details), details)

    @property
    def refuses(self) -> bool:
        """Whether the request itself is at fault."""
        return self.status in (400, 413, 422)

    @property
    def busy(self) -> bool:
        return self.status in (429, 503)

    @property
    def retryable(self) -> bool:
        """Whether the same request may succeed later."""
        if self.details.get("code") in ("insufficient_quota", "content_filter"):
            return False
        return self.status in (NO_ANSWER, 408, 429) or (self.status >= 500 and self.status not in (501, 505))

    @property
    def names_schema(self) -> bool:
        """llama-server reports a schema that it cannot convert with a 500."""
        about = f"{self.message} {self.details.get('param')} {self.details.get('code')}"
        return (self.refuses or self.status in (500, 501)) and bool(_ABOUT_SCHEMA.search(about))

    @property
    def overflow(self) -> ContextOverflow | None:
        match self.details:
            case {"n_prompt_tokens": int(prompt), "n_ctx": int(context)}:
                return ContextOverflow(prompt, context)
        return read_overflow(self.message) if self.refuses else None

    def translate(self, address: Address) -> RabbetError:
        if overflow := self.overflow:
            return overflow
        if self.status == NO_ANSWER:
            return BackendError(f"{address.url}: {address.quote(self.message)}")
        said = f"{address.url} answered {self.status}: {address.quote(self.message)}"
        if self.refuses:
            param = self.details.get("param")
            return InvalidRequest(said, address.quote(param) if isinstance(param, str) else None)
        if self.status in (401, 403):
            advice = "check the key" if address.secrets else f"give a key with api_key=, --api-key or {KEY_VARIABLE}"
            return BackendError(f"{said} ({advice})")
        if self.retry_after:
            said += f" (it asks for a wait of {self.retry_after:.0f} s)"
        return {404: ModelError, 500: RequestFailed, 501: Unsupported}.get(self.status, BackendError)(said)


def read_retry_after(header: str) -> float:
    """Seconds, or a date. Anything else asks for nothing."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", header):
        return float(header)
    try:
        return max(0, mktime_tz(date) - time.time()) if (date := parsedate_tz(header)) else 0
    except (ValueError, OverflowError):
        return 0
