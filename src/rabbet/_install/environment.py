"""The Python environment that this runs in: its package installer, and the llama.cpp that it has."""

import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from rabbet._core.errors import RabbetError
from rabbet._install.builds import NATIVE, PACKAGE

_LOG_SECONDS, _TERMINAL_SECONDS = 15, 0.1
_ORIGIN_FILE = "rabbet-build.json"
_STEP = re.compile(r"\[(\d+/\d+| *\d+%)\] ")  # as Ninja and Make count them


class InstallError(RabbetError):
    pass


@dataclass(frozen=True)
class Origin:
    """How rabbet got a build, so that the next version can be installed in the same way."""

    choice: str
    name: str
    cmake_args: str = ""
    rejected: Sequence[str] = ()  # the backends that had no wheel that works


@dataclass(frozen=True)
class Installed:
    version: str
    libraries: Path
    name: str | None  # None for a wheel that the user got from somewhere
    origin: Origin | None  # None if the user installed it


def installed() -> Installed | None:
    if (package := _package()) is None:
        return None
    origin = None
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(_beside(package, _ORIGIN_FILE).read_bytes())
        origin = Origin(**stored["origin"]) if stored["files"] == _digest(package) else None
    is_local = "-none-linux_" in (package.read_text("WHEEL") or "")  # those that are published name their libc
    name = origin.name if origin else NATIVE if is_local else None
    return Installed(package.version, _beside(package, "llama_cpp/lib"), name, origin)


def save_origin(origin: Origin) -> None:
    if package := _package():
        _beside(package, _ORIGIN_FILE).write_text(json.dumps({"origin": asdict(origin), "files": _digest(package)}))


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """The system's temporary folder is often too small for a CUDA build, or lets no library run."""
    return tempfile.TemporaryDirectory(prefix="rabbet-", dir=sys.prefix if os.access(sys.prefix, os.W_OK) else None)


@contextmanager
def backup() -> Iterator[Callable[[], None]]:
    """Gives a function that puts back the present build, or the lack of one."""
    with scratch_folder() as scratch:
        copies = {folder: shutil.copytree(folder, Path(scratch, folder.name), symlinks=True) for folder in _folders()}

        def restore() -> None:
            for folder in _folders():
                shutil.rmtree(folder)
            for folder, copy in copies.items():
                shutil.copytree(copy, folder, symlinks=True)

        yield restore


def install_command(*arguments: str) -> list[str]:
    """uv's if uv made the environment, or there is no pip."""
    settings, has_pip = Path(sys.prefix, "pyvenv.cfg"), importlib.util.find_spec("pip")
    made_by_uv = settings.is_file() and b"\nuv =" in settings.read_bytes()
    if (made_by_uv or not has_pip) and (uv := shutil.which("uv")):
        # Without the index that pyproject.toml names for uv's own commands.
        return [uv, "pip", "install", "--no-sources", "--python", sys.executable, *arguments]
    if not has_pip:
        raise InstallError(f"there is neither pip nor uv: run {shlex.join([sys.executable, '-m', 'ensurepip'])}")
    return [sys.executable, "-m", "pip", "install", *arguments]


def install(title: str, *arguments: str, variables: dict[str, str] | None = None) -> None:
    """Shows how far the installer is, and its output only if it fails."""
    lines, state, done = [], "starting", 0
    with (
        subprocess.Popen(
            install_command(*arguments),
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | (variables or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process,
        progress(title) as show,
    ):
        for line in process.stdout or ():
            lines.append(line.rstrip()[:300])
            if step := _STEP.search(line):
                state = step[1].strip().replace("/", " of ")
            elif line.startswith("Collecting "):
                done += 1
                state = f"package {done}"
            elif line.startswith("Installing collected "):
                state = "unpacking"
            show(state)
    if process.returncode:
        log("\n".join(lines[-30:]))
        raise InstallError(f"{title.lower()} failed: the installer's last words are above")


def _package() -> importlib.metadata.Distribution | None:
    importlib.metadata.MetadataPathFinder().invalidate_caches()
    return next(iter(importlib.metadata.distributions(name=PACKAGE)), None)


def _folders() -> list[Path]:
    """The package and its metadata, unless they are another environment's."""
    if not (package := _package()) or not (site := _beside(package, "")).is_relative_to(sys.prefix):
        return []
    return [*site.glob("llama_cpp"), *site.glob("llama_cpp_python-*.dist-info")]


def _beside(package: importlib.metadata.Distribution, name: str) -> Path:
    return Path(str(package.locate_file(name)))


def _digest(package: importlib.metadata.Distribution) -> str:
    """Of the libraries' own digests, which differ once someone has put another build in its place."""
    lines = (package.read_text("RECORD") or "").splitlines()
    return hashlib.sha256(
        repr(sorted(line for line in lines if line.startswith("llama_cpp/lib/"))).encode()
    ).hexdigest()


def log(text: str) -> None:
    """Prints to stderr without control characters, since some of the text comes from servers and compilers."""
    print("".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text), file=sys.stderr)


@contextmanager
def progress(title: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that shows a state: on one line that a terminal redraws, and that a log gets now and then."""
    on_terminal, width = sys.stderr.isatty(), 0
    began = shown = time.monotonic()

    def show(state: str) -> None:
        nonlocal shown, width
        if (now := time.monotonic()) - shown < (_TERMINAL_SECONDS if on_terminal else _LOG_SECONDS):
            return
        shown = now
        minutes, seconds = divmod(int(now - began), 60)
        line = f"  {title}: {state} ({minutes}:{seconds:02})"
        if on_terminal:
            width = max(width, len(line))
            print(f"\r{line:{width}}", end="", file=sys.stderr, flush=True)
        else:
            log(line)

    try:
        yield show
    finally:
        if width:
            print(f"\r{'':{width}}\r", end="", file=sys.stderr, flush=True)
