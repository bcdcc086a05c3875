"""Caches what was measured of models on this machine, in $RABBET_HOME/tuning. Any of those files can be deleted."""

import hashlib
import json
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

from rabbet._core.home import home
from rabbet._runtimes.llama_cpp.library import llama

T = TypeVar("T")

_FORMAT = 2  # to be raised also when contexts are set up differently, which outdates their footprints


def enabled() -> bool:
    return os.environ.get("RABBET_TUNE") != "0"


def read(kind: str, key: str, make: Callable[..., T]) -> T | None:
    """None if there is no value, or a damaged one."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if enabled() and _digest((stored := json.loads(_path(kind, key).read_bytes()))["answer"]) == stored["digest"]:
            return make(**stored["answer"])
    return None


def write(kind: str, key: str, value: dict[str, Any]) -> None:
    with suppress(OSError):  # a home that cannot be written costs only time
        if enabled():
            (path := _path(kind, key)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"answer": value, "digest": _digest(value)}))


def _path(kind: str, key: str) -> Path:
    machine = platform.machine(), platform.processor(), psutil.cpu_count(), repr(llama.llama_print_system_info())
    return home() / "tuning" / kind / f"{_digest((_FORMAT, machine, key))}.json"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]
