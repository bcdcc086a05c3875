"""Whether the stored models are whole, and there is room for more."""

import os
import re
import shutil
from pathlib import Path

from filelock import FileLock, Timeout

from rabbet._cli.doctor.report import Finding, Report, command_line, rabbet_command, size
from rabbet._core.errors import ModelError
from rabbet._core.home import home
from rabbet._models import store
from rabbet._models.files import require_whole
from rabbet._models.names import split_tag

_LEAST_FREE = 2**30  # less than a small model takes while it is imported
_ELSEWHERE = "export RABBET_HOME=ANOTHER_FOLDER"
_FOLDER = re.compile(r".*-[0-9a-f]{12}(\.partial)?")  # as the store names them


def examine(report: Report) -> None:
    report.facts["Store"] = str(home())
    try:
        nearest = next(path for path in (home() / "models", home(), *home().parents) if path.exists())
        if not nearest.is_dir():
            raise ModelError(f"{nearest} is not a folder")
        entries, free = store.entries(), shutil.disk_usage(nearest).free
        total = sum(entry.size for entry in entries)
        report.facts["Store"] += (
            f": {len(entries)} model{'s' * (len(entries) != 1)} in {size(total)}, {size(free)} free"
        )
        report.findings += filter(None, map(_damage, entries))
        if not os.access(nearest, os.W_OK):
            report.findings.append(Finding(f"{nearest} cannot be written, so no model can be stored.", _ELSEWHERE))
            return
        report.findings += filter(None, [_leftovers(entries), _full_disk(entries, free)])
    except (ModelError, OSError) as error:
        report.findings.append(Finding(f"The store cannot be read: {error}.", _ELSEWHERE))


def _damage(entry: store.Entry) -> Finding | None:
    try:
        for path in entry.files.paths:
            require_whole(path)
    except (ModelError, OSError) as error:
        source_is_gone = Path(entry.name).is_absolute() and not split_tag(Path(entry.name))[0].is_dir()
        return Finding(
            f"{entry.name} is damaged: {error}.", rabbet_command("rm" if source_is_gone else "pull", entry.name)
        )
    return None


def _leftovers(entries: list[store.Entry]) -> Finding | None:
    """What a killed download left, and models whose manifest cannot be read. `rabbet list` shows neither."""
    owned = {entry.files.weights[0].parent for entry in entries}
    found = sorted(path for path in (home() / "models").glob("*") if _FOLDER.fullmatch(path.name))
    folders = [folder for folder in found if folder not in owned and not _is_in_use(folder)]
    total = sum(path.lstat().st_size for folder in folders for path in folder.rglob("*") if path.is_file())
    if total < 2**20:
        return None
    text = f"Unfinished or unreadable models take {size(total)}."
    return Finding(text, command_line("rm", "-r", *map(str, folders)), is_problem=False)


def _is_in_use(folder: Path) -> bool:
    try:
        with FileLock(folder.with_suffix(".lock"), blocking=False):
            return False
    except Timeout:
        return True


def _full_disk(entries: list[store.Entry], free: int) -> Finding | None:
    if free >= _LEAST_FREE:
        return None
    text = f"The store's disk has only {size(free)} free."
    largest = max(entries, key=lambda entry: entry.size, default=None)
    if largest is None or free + largest.size < _LEAST_FREE:
        return Finding(text, _ELSEWHERE)
    return Finding(f"{text} The largest model takes {size(largest.size)}.", rabbet_command("rm", largest.name))
