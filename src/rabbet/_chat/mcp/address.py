"""Where a server is. Arguments, URLs and headers often hold keys, so no message quotes them."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from rabbet._core.errors import InvalidRequest

Source = str | Sequence[str | os.PathLike[str]]

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[\t -~]*", re.ASCII)


@dataclass(frozen=True, repr=False)
class Command:
    name: str
    words: tuple[str, ...]
    env: dict[str, str]
    cwd: Path


@dataclass(frozen=True, repr=False)
class Url:
    name: str
    url: str
    headers: dict[str, str]
    sse: bool  # the older transport, HTTP+SSE


def address_of(source: Source, env: object, cwd: object, headers: object) -> Command | Url:
    if isinstance(source, str) and _URL.match(source):
        if env or cwd is not None:
            raise InvalidRequest("env and cwd are for a command, not for a URL", "env" if env else "cwd")
        return _url(source, _strings(headers, "headers"))
    if headers:
        raise InvalidRequest("headers are for a URL, not for a command", "headers")
    words = _words(source)
    return Command(Path(words[0]).name, words, _strings(env, "env"), _folder(cwd))


def _url(url: str, headers: dict[str, str]) -> Url:
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError
        name = f"{parts.hostname}:{parts.port}" if parts.port else parts.hostname
    except ValueError:
        raise InvalidRequest("an MCP server's URL is http:// or https://, a host, any port and a path", "url") from None
    headers = {key: value.strip() for key, value in headers.items()}
    if bad := [key for key, value in headers.items() if not _HEADER.fullmatch(f"{key}:{value}")]:
        raise InvalidRequest(f"the header {bad[0]!r:.40} holds a character that HTTP does not allow", "headers")
    return Url(name, url, headers, sse=parts.path.rstrip("/").endswith("/sse"))


def _words(source: object) -> tuple[str, ...]:
    try:
        words = shlex.split(source, posix=os.name == "posix") if isinstance(source, str) else source
    except ValueError as error:
        raise InvalidRequest(f"the command cannot be split into words: {error}", "command") from None
    if not isinstance(words, list | tuple) or not all(isinstance(word, str | os.PathLike) for word in words):
        raise InvalidRequest("an MCP server is a URL, or a command as a string or a list of strings", "command")
    if not (words and words[0]):
        raise InvalidRequest("the command is empty", "command")
    return tuple(map(os.fspath, words))


def _strings(given: object, name: str) -> dict[str, str]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(each, str) for pair in given.items() for each in pair):
        raise InvalidRequest(f"{name} must map strings to strings", name)
    return dict(given)


def _folder(cwd: object) -> Path:
    """Absolute, so that a restart finds the same files."""
    if cwd is None:
        return Path.cwd()
    if not isinstance(cwd, str | os.PathLike) or not (path := Path(os.path.expanduser(cwd))).is_dir():  # noqa: PTH111
        raise InvalidRequest(f"cwd must be a folder that exists, not {cwd!r:.200}", "cwd")
    return path.absolute()
