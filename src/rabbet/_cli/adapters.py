"""`--adapter [NAME=]PATH`, which both loads an adapter and, for a command that asks the model itself, chooses it."""

import os
from collections.abc import Sequence
from pathlib import Path

from rabbet._core.errors import InvalidRequest
from rabbet._models.names import is_url


def named_adapters(flags: Sequence[str] | None) -> dict[str, str]:
    adapters = dict(map(_named, flags or ()))
    if len(adapters) < len(flags or ()):
        raise InvalidRequest("two of the adapters have the same name: write each as --adapter NAME=PATH")
    return adapters


def adapters_to_load(flags: Sequence[str] | None, model: str | None) -> dict[str, str] | None:
    adapters, remote = named_adapters(flags), is_url(model)
    if remote and any(name != path for name, path in adapters.items()):
        raise InvalidRequest("with a URL, --adapter takes the name of one of the server's adapters, not a path")
    return None if remote else adapters or None


def _named(flag: str) -> tuple[str, str]:
    """A server shows the name to its clients, so a path gives only its last part. A trainer's paths may hold `=`."""
    if os.path.exists(path := os.path.expanduser(flag)):  # noqa: PTH110, PTH111 (pathlib raises on bad names)
        return Path(os.path.abspath(path)).name.removesuffix(".gguf"), flag  # noqa: PTH100
    name, named, path = flag.partition("=")
    return (name, path) if named else (flag, flag)
