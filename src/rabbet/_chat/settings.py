"""What holds for every turn of a chat."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Self, get_args

from rabbet._chat.tools import Toolbox
from rabbet._core.arguments import Overflow, check_choice
from rabbet._core.errors import InvalidRequest
from rabbet._core.messages import MAX_CHANNELS, Channel
from rabbet._core.options import Options
from rabbet._core.salt import check_salt

_PATTERNS = ("regex", "grammar")


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    channels: tuple[Channel, ...] = ()
    toolbox: Toolbox = field(default_factory=Toolbox)
    overflow: Overflow = "error"
    now: datetime | None = None  # the caller's
    pinned_now: datetime | None = None  # held from the first turn on, or the cached prompt would go stale at midnight
    cache_salt: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # options, but for the salt, which a turn can change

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

    def with_defaults(self, arguments: Mapping[str, Any]) -> Self:
        """They replace the earlier ones."""
        options = Options.of(arguments)
        options.replace(close_on_length=False).check_constraint(has_schema=False)
        given = (name for name, value in arguments.items() if value is not None and name != "cache_salt")
        defaults = {name: value for name in given if (value := getattr(options, name)) is not None}
        if "tool_choice" in defaults:  # in a form that can be given again
            defaults["tool_choice"] = deepcopy(arguments["tool_choice"])
        return replace(self, defaults=defaults, cache_salt=options.cache_salt or self.cache_salt)

    def options(self, arguments: Mapping[str, Any], *, has_schema: bool) -> Options:
        """A turn's. A default gives way where it would contradict how this turn's reply is shaped."""
        defaults = {**self.defaults, "cache_salt": self.cache_salt}
        if has_schema or any(arguments.get(name) is not None for name in _PATTERNS):
            defaults |= dict.fromkeys(_PATTERNS)
        if not has_schema:
            defaults |= dict.fromkeys(("close_on_length", "use_grammar"))
        return Options.of({**arguments, **{name: defaults[name] for name in defaults if arguments.get(name) is None}})
