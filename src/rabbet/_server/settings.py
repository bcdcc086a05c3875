"""How a server is set up."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str  # the model's, as clients are shown it
    api_key: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()  # of other sites' pages that may call
    hosts: tuple[str, ...] = ()  # names, beside those of loopback, that the server may be called by
    loopback: bool = True  # whether only this machine can connect
    queue: int = 128  # requests held at once, running or waiting
    keep_alive: float = 10.0  # seconds of silence in a stream before a comment is sent
    drain: float = 30.0  # seconds that replies under way get to finish at shutdown
