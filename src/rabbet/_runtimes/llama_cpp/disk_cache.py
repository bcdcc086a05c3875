"""Caches what was measured of models on this machine, in $RABBET_HOME/tuning. Any of those files can be deleted."""

import hashlib
import json
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import psutil
from pydantic import TypeAdapter

from rabbet._core.home import home
from rabbet._runtimes.llama_cpp.library import llama

T = TypeVar("T")

_FORMAT = 4  # to be raised also when contexts are set up differently, which outdates their footprints


def enabled() -> bool:
    return os.environ.get("RABBET_TUNE") != "0"


def cached(kind: str, key: str, shape: Any, measure: Callable[[], T]) -> T:
    """Calls `measure` unless an undamaged value of the type `shape` is stored. None is not stored."""
    if not enabled():
        return measure()
    machine = platform.machine(), platform.processor(), psutil.cpu_count(), repr(llama.llama_print_system_info())
    path = home() / "tuning" / kind / f"{_digest((_FORMAT, machine, key))}.json"
    adapter: TypeAdapter[T] = TypeAdapter(shape)
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        if _digest(stored["answer"]) == stored["digest"]:
            return adapter.validate_python(stored["answer"])
    if (value := measure()) is not None:
        answer = adapter.dump_python(value)
        with suppress(OSError):  # a home that cannot be written costs only time
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"answer": answer, "digest": _digest(answer)}))
    return value


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]
