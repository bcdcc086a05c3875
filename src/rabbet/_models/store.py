"""The models that rabbet has downloaded or imported.

    $RABBET_HOME/models/KEY/entry.json   a whole model: this manifest, and its files beside it
    $RABBET_HOME/models/KEY.partial/     work in progress, or what a killed process left
    $RABBET_HOME/models/KEY.lock         held by the process that writes either

A model appears and disappears by the renaming of its folder, so readers need no lock.
"""

import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from rabbet._core.errors import ModelError
from rabbet._core.home import home
from rabbet._models.files import ModelFiles, find_damage

# Raise this when an older release would misread an entry, and go on reading every earlier format.
FORMAT = 1
_MANIFEST = "entry.json"
_KEY_GLOB = "*-" + "[0-9a-f]" * 12


class Interrupted(ModelError):
    """A failure that a second try may get past, so finished downloads are kept."""


@dataclass(frozen=True)
class Entry:
    name: str  # `owner/name:TAG`, or the absolute path of an imported folder, with any tag but the default.
    aliases: tuple[str, ...]  # Every hub name that means this model, case-folded.
    revision: str  # The hub's commit, or a fingerprint of the folder.
    weights: tuple[str, ...]
    projector: str | None = field(default=None, compare=False)  # Known only once the entry is built.

    @property
    def files(self) -> ModelFiles:
        folder = _folder(self.name)
        projector = folder / self.projector if self.projector else None
        return ModelFiles(tuple(folder / name for name in self.weights), projector)

    @property
    def size(self) -> int:
        return self.files.size

    @property
    def is_whole(self) -> bool:
        return all(path.is_file() for path in self.files.paths)


def entries() -> list[Entry]:
    found = (_read(folder) for folder in root().glob(_KEY_GLOB))
    return sorted(filter(None, found), key=lambda entry: entry.name.casefold())


def find(name: str) -> Entry | None:
    return next((entry for entry in entries() if name == entry.name or name.casefold() in entry.aliases), None)


def add(entry: Entry, build: Callable[[Path, Path], str | None]) -> Entry:
    """Store `entry`, unless another process just has, and return it as stored. What it replaces stays until then.

    `build(target, scratch)` puts its files in `target`, and returns the projector's name if there is one.
    `scratch` may hold what an interrupted try left there.
    """
    folder = _folder(entry.name)
    with _locked(entry.name):
        sweep()
        if (stored := _read(folder)) and stored == entry and not find_damage(*stored.files.paths):
            return stored
        partial = _partial(folder)
        target, scratch = partial / "target", partial / "scratch"
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir(parents=True)
        scratch.mkdir(exist_ok=True)
        try:
            entry = replace(entry, projector=build(target, scratch))
            _publish(entry, target)
        except (Interrupted, KeyboardInterrupt):
            shutil.rmtree(target, ignore_errors=True)
            raise
        except Exception:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        shutil.rmtree(partial)
        return entry


def remove(entry: Entry) -> None:
    with _locked(entry.name):
        _discard(_folder(entry.name))


def sweep() -> None:
    """Delete the unfinished work of processes that are gone."""
    for partial in _not_in_use(root().glob(f"{_KEY_GLOB}.partial")):
        shutil.rmtree(partial, ignore_errors=True)


def leftovers() -> list[Path]:
    """What killed downloads left, and models whose manifest cannot be read. `entries` gives neither."""
    folders = {*root().glob(_KEY_GLOB), *root().glob(f"{_KEY_GLOB}.partial")}
    return list(_not_in_use(sorted(folders - {_folder(entry.name) for entry in entries()})))


def root() -> Path:
    return home() / "models"


def _not_in_use(folders: Iterable[Path]) -> Iterator[Path]:
    """Those that no process is writing. Each is locked until the next is asked for."""
    from filelock import FileLock, Timeout

    for folder in folders:
        with suppress(Timeout), FileLock(folder.with_suffix(".lock"), blocking=False):
            yield folder


def _folder(name: str) -> Path:
    readable = re.sub(r"[^a-z0-9_]+", "-", name.lower())[-60:].strip("-")
    return root() / f"{readable}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}"


def _partial(folder: Path) -> Path:
    return folder.with_suffix(".partial")


@contextmanager
def _locked(name: str) -> Iterator[None]:
    from filelock import FileLock, Timeout

    root().mkdir(parents=True, exist_ok=True)
    lock = FileLock(_folder(name).with_suffix(".lock"))
    try:
        held = lock.acquire(timeout=1)
    except Timeout:
        print(f"Waiting for another process that is pulling {name}", file=sys.stderr)
        held = lock.acquire()
    with held:
        yield


def _read(folder: Path) -> Entry | None:
    """The entry in `folder`. A damaged one counts as absent, so the next pull replaces it."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise ModelError(
                f"{folder} is in store format {manifest['format']}, and this rabbet reads up to {FORMAT}: "
                "upgrade rabbet, or set RABBET_HOME to another folder"
            )
        aliases, weights = tuple(manifest["aliases"]), tuple(manifest["weights"])
        return Entry(manifest["name"], aliases, manifest["revision"], weights, manifest.get("projector"))
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None


def _publish(entry: Entry, target: Path) -> None:
    (target / _MANIFEST).write_text(json.dumps({"format": FORMAT, **asdict(entry)}, indent=2), encoding="utf-8")
    for path in target.iterdir():
        # Without this, a power cut can leave the new name on disk and not the bytes.
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    folder = _folder(entry.name)
    _discard(folder)
    target.rename(folder)


def _discard(folder: Path) -> None:
    if not folder.exists():
        return
    doomed = _partial(folder) / "discarded"
    shutil.rmtree(doomed, ignore_errors=True)
    doomed.parent.mkdir(exist_ok=True)
    folder.rename(doomed)
    shutil.rmtree(doomed)
