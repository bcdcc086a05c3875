"""What one request may hold. docs/limits.md states them."""

from rabbet._core.errors import InvalidRequest

MAX_BODY = 32 << 20  # bytes
MAX_MARKS = 1_000_000  # commas and opening brackets, which bound the number of values
MAX_NESTING = 128
MAX_MESSAGES = 10_000
MAX_IMAGES = 64
MAX_TOOLS = 512
MAX_CHOICES = 16
MIN_RATE = 32 << 10  # bytes that earn a client one more second to send or take them


def check_limit(field: str, count: int, limit: int, things: str) -> None:
    if count > limit:
        raise InvalidRequest(f"{field} holds {count} {things}, and the limit is {limit}", field)
