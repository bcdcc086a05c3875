"""llama-cpp-python's own index of wheels. pip never sees it, so it can supply no other package."""

import errno
import hashlib
import html
import os
import re
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any, BinaryIO
from urllib.error import HTTPError
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import Request, urlopen

from rabbet._core.errors import InvalidRequest
from rabbet._install.builds import PACKAGE, Build, wheel_fits
from rabbet._install.environment import progress
from rabbet._install.machine import Machine

DEFAULT = "https://abetlen.github.io/llama-cpp-python/whl"
VARIABLE = "RABBET_WHEEL_INDEX"

_ANSWER_SECONDS, _STALL_SECONDS = 5, 20
_TRIES = 3
_NETWORK_ERRORS = (OSError, HTTPException, ValueError)


class Unreachable(Exception):
    pass


class BadWheel(Exception):
    """The message completes a sentence that begins with "it"."""


def root() -> str:
    url = (os.environ.get(VARIABLE) or DEFAULT).rstrip("/")
    if not re.match(r"https?://[^/@\s]+(/|$)", url):
        raise InvalidRequest(f"{VARIABLE} must be an http or https URL with no password, such as {DEFAULT}")
    return url


def find(build: Build, machine: Machine) -> str | None:
    """The URL of this build's wheel for the machine."""
    page: Future[tuple[str, str]] = Future()
    # A socket's timeout covers neither the look-up of a name nor a slow answer.
    threading.Thread(target=_read, args=(f"{root()}/{build.name}/{PACKAGE}/", page), daemon=True).start()
    try:
        base, text = page.result(_ANSWER_SECONDS)
    except TimeoutError:
        raise Unreachable(f"no answer within {_ANSWER_SECONDS} seconds") from None
    except _NETWORK_ERRORS as error:
        if isinstance(error, HTTPError) and error.code == 404:
            return None
        raise Unreachable(_reason(error)) from error
    for _, link in re.findall(r"""href=(["'])(.*?)\1""", text):
        with suppress(ValueError):
            url = urljoin(base, html.unescape(link))
            if urlsplit(url).scheme in ("https", urlsplit(base).scheme) and wheel_fits(filename(url), machine):
                return url
    return None


def filename(url: str) -> str:
    return unquote(urlsplit(url).path.rpartition("/")[2])


def download(url: str, folder: Path) -> Path:
    path = folder / filename(url)
    with path.open("w+b") as file, progress("Downloading") as show:
        for tries_left in reversed(range(_TRIES)):
            try:
                _fetch_rest(url, file, show)
                break
            except _NETWORK_ERRORS as error:
                if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                    raise
                if not (tries_left and file.tell()):
                    raise Unreachable(_reason(error)) from error
        file.seek(0)
        digest = re.fullmatch(r"sha256=(\w+)", urlsplit(url).fragment)
        if digest and hashlib.file_digest(file, "sha256").hexdigest() != digest[1].lower():
            raise BadWheel("does not have the SHA-256 that the index gives")
    return path


def _fetch_rest(url: str, file: BinaryIO, show: Callable[[str], None]) -> None:
    headers = {"Range": f"bytes={file.tell()}-"} if file.tell() else {}
    with _open(Request(url, headers=headers), _STALL_SECONDS) as response:
        if response.status != 206:
            file.seek(0)
            file.truncate()
        total = file.tell() + (response.length or 0)
        while block := response.read1(1 << 20):
            file.write(block)
            show(f"{file.tell() / 1e6:.0f}{f' of {total / 1e6:.0f}' if total else ''} MB")
        if file.tell() < total:
            raise ConnectionError("the connection broke")


def _read(url: str, page: "Future[tuple[str, str]]") -> None:
    try:
        with _open(Request(url), _ANSWER_SECONDS) as response:
            page.set_result((response.url, response.read().decode(errors="replace")))
    except Exception as error:
        page.set_exception(error)


def _open(request: Request, seconds: float) -> Any:
    context = ssl.create_default_context() if request.type == "https" else None
    # A company's own authority is often known only to pip, and python.org's Python for macOS knows none at all.
    for bundle in (os.environ.get("PIP_CERT"), os.environ.get("REQUESTS_CA_BUNDLE"), "/etc/ssl/cert.pem"):
        if context and bundle:
            with suppress(OSError):
                context.load_verify_locations(bundle)
    return urlopen(request, timeout=seconds, context=context)


def _reason(error: Exception) -> str:
    return str(error if isinstance(error, HTTPError) else getattr(error, "reason", error))
