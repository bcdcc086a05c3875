"""A saved chat: one line of JSON, which is the truth, and after it cache state, which is only a shortcut."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from rabbet._backends.backend import Backend
from rabbet._chat.settings import ChatSettings
from rabbet._core.errors import InvalidRequest
from rabbet._core.messages import Channel, Message
from rabbet._core.salt import salted
from rabbet._openai.messages import from_openai, to_openai

FORMAT = 2  # added the options. A chat without any is written as 1, which an older rabbet can open
_UNFINISHED = ".rabbet-saving"
_PATH_ERRORS = (OSError, RuntimeError, ValueError)  # the last two for an unknown ~user and a NUL


def write_chat(
    path: Path,
    messages: Sequence[Message],
    settings: ChatSettings,
    backend: Backend,
    write_cache: Callable[[BinaryIO], None],
) -> None:
    """Whatever happens, `path` holds either all of the old chat or all of the new one."""
    options = _saved_options(settings.defaults)
    record = {
        "rabbet_chat": FORMAT if options else 1,
        **({"options": options} if options else {}),
        **({"model": backend.identity()} if options.get("logit_bias") else {}),
        "now": (now := settings.now or settings.pinned_now) and now.isoformat(),
        "overflow": settings.overflow,
        **({"cache_salt": settings.cache_salt} if settings.cache_salt else {}),
        "channels": [asdict(channel) for channel in settings.channels],
        "messages": [to_openai(m) | ({"preamble": m.preamble} if m.preamble else {}) for m in messages],
    }
    try:
        if (target := path.expanduser().resolve()).exists() and not target.is_file():
            raise InvalidRequest(f"cannot save the chat to {path}: it is not a regular file", "path")
        if target.exists() and not _is_replaceable(target):
            raise InvalidRequest(f"cannot save the chat to {path}: the file there is not a saved chat", "path")
        with _temporary_beside(target) as temporary:
            with temporary.open("wb") as file:
                file.write(json.dumps(record).encode() + b"\n")
                write_cache(file)
                file.flush()
                os.fsync(file.fileno())
            temporary.chmod(target.stat().st_mode if target.is_file() else 0o600)
            temporary.replace(target)
    except _PATH_ERRORS as error:
        raise InvalidRequest(f"cannot save the chat to {path}: {getattr(error, 'strerror', error)}", "path") from error


def _saved_options(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A validation context holds the caller's own objects, so like tools it must be given again."""
    try:
        json.dumps(defaults.get("template_variables"))
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"cannot save the chat's template_variables: {error}", "template_variables") from error
    return {name: value for name, value in defaults.items() if name != "validation_context"}


def options_from_json(options: Mapping[str, Any]) -> dict[str, Any]:
    """JSON's keys are strings, even token ids."""
    if not isinstance(biases := options.get("logit_bias"), dict):
        return dict(options)
    return {**options, "logit_bias": {int(key) if key.isdecimal() else key: bias for key, bias in biases.items()}}


def read_chat(path: Path, backend: Backend, options: Mapping[str, Any]) -> tuple[list[Message], ChatSettings]:
    """The `options` take the place of the saved ones of those names."""
    try:
        with path.expanduser().open("rb") as file:
            messages, settings, model = _parse(file.readline(), path)
            if model is not None and "logit_bias" not in options and model != backend.identity():
                cause = "its logit_bias names the tokens of another model: load it with logit_bias=None"
                raise InvalidRequest(f"cannot continue the chat {path}, since {cause}", "logit_bias")
            settings = settings.with_defaults({**settings.defaults, **options})
            with salted(settings.cache_salt):
                backend.read_cache(file)
    except _PATH_ERRORS as error:
        raise InvalidRequest(f"cannot read the chat {path}: {getattr(error, 'strerror', error)}", "path") from error
    return messages, settings


def _is_replaceable(path: Path) -> bool:
    """An empty file is, as `tempfile` makes them, and so is a chat that is damaged."""
    with path.open("rb") as file:
        start = file.readline(8)
        return not start or (b"{" in start[:4] and b'"rabbet_chat":' in start + file.readline())


@contextmanager
def _temporary_beside(target: Path) -> Iterator[Path]:
    """Its lock tells a save that is under way from one that was killed."""
    from filelock import FileLock

    _sweep(target.parent, int(time.monotonic()))
    folder = tempfile.TemporaryDirectory(dir=target.parent, prefix=".", suffix=_UNFINISHED)
    with folder, FileLock(Path(folder.name, "lock")):
        yield Path(folder.name, "chat")


@lru_cache(maxsize=64)
def _sweep(parent: Path, _second: int) -> None:
    """Deletes what killed saves left. Once a second, so that filling a folder with chats is not quadratic."""
    from filelock import FileLock

    for folder in parent.glob(f".*{_UNFINISHED}"):
        with suppress(OSError):  # such as the lock's timeout
            # One that is new and has no chat yet may be about to take its lock.
            if not folder.is_symlink() and ((folder / "chat").exists() or folder.stat().st_mtime < time.time() - 60):
                with FileLock(folder / "lock", blocking=False):
                    (folder / "chat").unlink(missing_ok=True)
                shutil.rmtree(folder)


def _parse(line: bytes, path: Path) -> tuple[list[Message], ChatSettings, str | None]:
    try:
        record = json.loads(line)
        if (version := record["rabbet_chat"]) <= FORMAT:
            return *_from_record(record), record.get("model")
    except (ValueError, KeyError, TypeError, RecursionError, InvalidRequest) as error:
        cause = f"its first line is not what rabbet writes ({type(error).__name__}: {error})"
        raise InvalidRequest(f"{path} is not a saved chat, or is damaged: {cause}", "path") from error
    raise InvalidRequest(f"{path} has format {version}, which needs a newer rabbet than this one", "path")


def _from_record(record: Any) -> tuple[list[Message], ChatSettings]:
    saved = record["messages"]
    messages = [replace(m, preamble=str(s.get("preamble", ""))) for m, s in zip(from_openai(saved), saved, strict=True)]
    settings = ChatSettings(
        channels=tuple(Channel(**channel) for channel in record["channels"]),
        overflow=record["overflow"],
        cache_salt=record.get("cache_salt"),
        pinned_now=record["now"] and datetime.fromisoformat(record["now"]),
    )
    return messages, settings.checked().with_defaults(options_from_json(dict(record.get("options", {}))))
