"""How a server is set up, and the limits on one request."""

from dataclasses import dataclass, field

MAX_BODY = 32 << 20  # bytes
MAX_MARKS = 1_000_000  # commas and opening brackets, which bound the number of values
MAX_NESTING = 128
MAX_MESSAGES = 10_000
MAX_IMAGES = 64
MAX_CHOICES = 16
MIN_RATE = 32 << 10  # bytes that earn a client one more second to send or take them


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str = "model"  # as clients are shown it, where one model is served without a pool
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    metrics_key: str | None = field(default=None, repr=False)  # reads the metrics of all keys together
    origins: tuple[str, ...] = ()  # of other sites' pages that may call
    hosts: tuple[str, ...] = ()  # names, beside those of loopback, that the server may be called by
    loopback: bool = True  # whether only this machine can connect
    queue: int = 128  # requests held at once, running or waiting
    store: int = 128 << 20  # bytes of stored responses, for each key
    keep_alive: float = 10.0  # seconds of silence in a stream before a comment is sent
    drain: float = 30.0  # seconds that replies under way get to finish at shutdown
    header_timeout: float = 10.0  # seconds for a request's headers
    body_timeout: float = 30.0  # seconds for its body, beside those that its size earns
    write_timeout: float = 120.0  # likewise, for a client to take what it is sent
    idle_timeout: float = 75.0  # longer than clients keep a connection, so that none is closed as it is used again
