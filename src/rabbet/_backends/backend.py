"""What a chat needs of whatever answers it."""

from dataclasses import dataclass
from typing import Protocol

from rabbet._backends.mailbox import Mailbox
from rabbet._messages import Channel, Message
from rabbet._options import Options
from rabbet._schemas.schema import Schema


@dataclass(frozen=True, kw_only=True)
class Turn:
    messages: tuple[Message, ...]
    options: Options
    schema: Schema | None = None
    channels: tuple[Channel, ...] = ()


class Backend(Protocol):
    def start(self, turn: Turn, mailbox: Mailbox) -> None:
        """Checks and prepares the turn. Its events then arrive in the mailbox, ending in `Finish` or an error."""

    def close(self) -> None: ...
