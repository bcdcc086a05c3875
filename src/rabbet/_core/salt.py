"""Keeps what is cached for one `cache_salt` from every other, since a hit shows in how long a request takes.

Schemas, grammars and text are cached in many places, far below any code that knows a request. So the salt is not passed
down: whoever begins a request's work, on any thread, sets it for that while.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

from rabbet._core.errors import InvalidRequest

P = ParamSpec("P")
T = TypeVar("T")

MAX_SALT_LENGTH = 1024
_SALT: ContextVar[str | None] = ContextVar("cache_salt", default=None)


def check_salt(salt: object) -> None:
    """An empty one is refused, as in vLLM: it is likelier a user's missing id than a wish to share."""
    if salt is not None and not (isinstance(salt, str) and 0 < len(salt) <= MAX_SALT_LENGTH):
        raise InvalidRequest(f"cache_salt must be a string of 1 to {MAX_SALT_LENGTH} characters", "cache_salt")


def current_salt() -> str | None:
    return _SALT.get()


@contextmanager
def salted(salt: str | None) -> Iterator[None]:
    """`None` keeps the salt that is already set."""
    check_salt(salt)
    before = _SALT.set(salt or _SALT.get())
    try:
        yield
    finally:
        _SALT.reset(before)


def salted_cache(maxsize: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`lru_cache`, for whatever is keyed by a request's data. `maxsize` holds for all salts together."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @lru_cache(maxsize)
        def cached(_salt: str | None, /, *arguments: Any, **keywords: Any) -> T:
            return function(*arguments, **keywords)

        @wraps(function, updated=())
        def call(*arguments: P.args, **keywords: P.kwargs) -> T:
            return cached(_SALT.get(), *arguments, **keywords)  # type: ignore[arg-type]

        return call

    return decorate
