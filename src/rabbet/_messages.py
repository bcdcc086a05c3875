"""What a conversation is made of."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from rabbet._errors import InvalidRequest

Role = Literal["system", "developer", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Channel:
    """A part of replies that the model writes between two delimiters, and that streams under its own name."""

    name: str
    opener: str
    closer: str

    def __post_init__(self) -> None:
        if not all(isinstance(part, str) and part for part in (self.name, self.opener, self.closer)):
            raise InvalidRequest("a channel needs a name, an opener and a closer, none of them empty", "channels")


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    _: KW_ONLY
    channels: Mapping[str, str] = field(default_factory=dict)
    # Goes into the prompt ahead of the content, as the schema does. Kept, so that later prompts begin alike.
    _preamble: str = field(default="", repr=False, compare=False)

    @property
    def text(self) -> str:
        return self.content
