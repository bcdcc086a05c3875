"""The llama.cpp library itself: loading it, calling it safely, and reading its log and its errors."""

import ctypes
import logging
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, TypeVar

from rabbet._core.errors import BackendError, ModelError
from rabbet._install import cuda

try:
    cuda.preload()
    from llama_cpp import _ctypes_extensions, _ggml, llama_cpp
except (OSError, RuntimeError, ImportError, AttributeError) as error:
    raise ModelError(f"the llama.cpp library does not load ({error}); `rabbet doctor` says how to mend it") from error

# The binding's annotations do not describe what ctypes accepts, so they would only add casts.
llama: Any = llama_cpp

T = TypeVar("T")

_LOG_ERROR = 4
_SOFT_PAUSE = 1
_NO_MEMORY = re.compile(
    r"(failed|unable) to allocate|bad.alloc|out ?of ?\w*memory|(insufficient|allocate) memory", re.I
)
_logger = logging.getLogger("rabbet.llama")
_errors: ContextVar[deque[str]] = ContextVar("errors")  # by thread, or one load would give another's reason
_captured: ContextVar[list[str] | None] = ContextVar("captured", default=None)


def _log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    _logger.debug("%s", line)
    if (captured := _captured.get()) is not None:
        captured.append(line)
    if level == _LOG_ERROR:
        _recent_errors().append(line)


def _recent_errors() -> deque[str]:
    if (errors := _errors.get(None)) is None:
        _errors.set(errors := deque(maxlen=16))
    return errors


log_callback = llama.llama_log_callback(_log)
llama.llama_log_set(log_callback, None)
llama.llama_backend_init()


def interruptibly(function: Callable[..., T], *arguments: object) -> T:
    """Makes a slow call on another thread. On the main one, Ctrl-C would be raised in the log callback and lost."""
    return _on_thread(function, *arguments).result()


def create(
    function: Callable[..., T],
    *arguments: object,
    free: Callable[[T], object],
    abort: Callable[[], None] = lambda: None,
) -> T:
    """The same for a call that allocates. After Ctrl-C it must end before the caller frees what it is using."""
    take_errors()  # so that the next are this call's
    call = _on_thread(function, *arguments)
    try:
        return call.result()
    except KeyboardInterrupt:
        abort()
        while not call.done():
            with suppress(KeyboardInterrupt):
                call.exception()
        if not call.exception() and (created := call.result()):
            free(created)
        raise


def _on_thread(function: Callable[..., T], *arguments: object) -> "Future[T]":
    _recent_errors()  # so that the other thread adds to this one's
    pool = ThreadPoolExecutor(1, "rabbet-load")
    call = pool.submit(copy_context().run, function, *arguments)
    pool.shutdown(wait=False)
    return call


def release_workers() -> None:
    """Ends the OpenMP workers that computed for this thread, in a build that has them.

    While a process has more of them than cores, even idle ones, all sleep at each barrier: a pass takes 40% longer.
    """
    if pause := getattr(_ggml.libggml, "omp_pause_resource_all", None):
        pause(_SOFT_PAUSE)


@contextmanager
def capture_log() -> Iterator[list[str]]:
    """The lines that llama.cpp logs for this thread's calls meanwhile."""
    llama.llama_log_set(log_callback, None)  # again, since the program may have set its own
    lines: list[str] = []
    token = _captured.set(lines)
    try:
        yield lines
    finally:
        _captured.reset(token)


def logged_bytes(mebibytes: str) -> int:
    """A size from the log. C writes a decimal comma if the program has set such a locale."""
    return round(float(mebibytes.replace(",", ".")) * 2**20)


def take_errors() -> str:
    """The error that llama.cpp has logged for this thread since the last call. Its functions return only a code."""
    causes = [line.split(": ", 1)[-1] for line in list(_recent_errors())]
    _errors.set(deque(maxlen=16))
    return " ".join(causes[0].split()) if causes else "llama.cpp gave no reason"


class AllocationError(ModelError):
    """A smaller plan may work."""


def setup_error(problem: str, cause: str) -> ModelError:
    return (AllocationError if _NO_MEMORY.search(cause) else ModelError)(f"{problem}: {cause}")


@cache
def ggml(name: str, result: Any, *arguments: Any) -> Any:
    """One of ggml's functions. Windows looks for a symbol in one library only, and most are in ggml-base.

    Elsewhere that name must not be opened: a wheel has a copy there, beside the file that llama.cpp uses.
    """
    library = _ggml.libggml
    if not hasattr(library, name):
        library = _ctypes_extensions.load_shared_library("ggml-base", _ggml.libggml_base_path)
    return ctypes.CFUNCTYPE(result, *arguments)((name, library))


class Handle:
    """A C pointer that callers' threads use while another may be closing the model."""

    def __init__(self, pointer: object) -> None:
        self._pointer = pointer
        self._users = 0
        self._idle = threading.Condition()

    def check_open(self) -> None:
        if not self._pointer:
            raise BackendError("the model is closed")

    @contextmanager
    def in_use(self) -> Iterator[object]:
        with self._idle:
            self.check_open()
            pointer = self._pointer
            self._users += 1
        try:
            yield pointer
        finally:
            with self._idle:
                self._users -= 1
                self._idle.notify_all()

    def close(self) -> object:
        """Refuses new users and waits for the rest. The first call gets the pointer to free, and later ones None."""
        with self._idle:
            pointer, self._pointer = self._pointer, None
            self._idle.wait_for(lambda: not self._users)
        return pointer
