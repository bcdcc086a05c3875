"""What stays the same through a chat."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Self, get_args

from rabbet._chat.tools import Toolbox
from rabbet._core.arguments import Overflow, check_choice
from rabbet._core.errors import InvalidRequest
from rabbet._core.messages import MAX_CHANNELS, Channel
from rabbet._core.salt import check_salt


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    channels: tuple[Channel, ...] = ()
    toolbox: Toolbox = field(default_factory=Toolbox)
    overflow: Overflow = "error"
    now: datetime | None = None  # the caller's
    pinned_now: datetime | None = None  # held from the first turn on, or the cached prompt would go stale at midnight
    cache_salt: str | None = None

    def checked(self) -> Self:
        check_choice("overflow", self.overflow, get_args(Overflow))
        check_salt(self.cache_salt)
        if not isinstance(self.now, datetime | None):
            raise InvalidRequest("now must be a datetime", "now")
        if len(self.channels) > MAX_CHANNELS or not all(isinstance(channel, Channel) for channel in self.channels):
            raise InvalidRequest(f"channels must be a list of up to {MAX_CHANNELS} rabbet.Channel", "channels")
        if len({channel.opener for channel in self.channels}) < len(self.channels):
            raise InvalidRequest("two channels have the same opener", "channels")
        return self
