"""From a model's name to its files, and back out of the store."""

import hashlib
import json
import os
import sys
from pathlib import Path

from rabbet._core.errors import ModelError
from rabbet._models import store
from rabbet._models.files import (
    CONFIG,
    NAMED_TEMPLATES,
    ModelFiles,
    find_damage,
    local_gguf,
    refuse_adapter,
    reporting_os_errors,
)
from rabbet._models.names import DEFAULT_QUANT, HubName, gguf_name, parse_name, read_quant, split_tag


def resolve(name: str | os.PathLike[str], *, verify: bool = False) -> ModelFiles:
    """The files of a model, downloaded and imported if need be. A stored model costs no network call.

    With `verify` each file is checked, and a stored model that has been damaged is fetched again.
    """
    with reporting_os_errors(f"get {os.fspath(name)}"):
        parsed = parse_name(name)
        if isinstance(parsed, HubName):
            return _from_hub(parsed, verify)
        path, tag = split_tag(parsed)
        if path.is_dir():
            return _from_folder(path.resolve(), tag, verify)
        if tag and path.is_file():
            raise ModelError(f"{path} is a file, and only a folder of safetensors or a repository takes a tag")
        if not parsed.exists():
            hint = "" if Path(name).suffix == ".gguf" or len(Path(name).parts) > 1 else " (a hub model is owner/name)"
            raise ModelError(f"there is no file or folder {os.fspath(name)}{hint}")
        files = local_gguf(parsed)
        if verify and (damage := find_damage(*files.paths)):
            raise damage
        return files


def stored_sizes() -> dict[str, int]:
    with reporting_os_errors("read the model store"):
        return {entry.name: entry.size for entry in store.entries()}


def remove(name: str) -> str:
    """Delete rabbet's own copy of a model, and return the name that it was stored under."""
    with reporting_os_errors(f"remove {name}"):
        parsed = parse_name(name)
        entry = store.find(str(parsed)) if isinstance(parsed, HubName) else None
        entry = entry or _find_by_path(Path(name) if isinstance(parsed, HubName) else parsed)
        if entry is not None:
            store.remove(entry)
        store.sweep()
        if entry is None:
            raise ModelError(f"{name} is not in rabbet's store{_other_tags(parsed)}")
        return entry.name


def _is_usable(entry: store.Entry, verify: bool) -> bool:
    if verify and (damage := find_damage(*entry.files.paths)):
        print(f"{damage}; fetching it again", file=sys.stderr)
        return False
    return entry.is_whole


def _from_hub(name: HubName, verify: bool) -> ModelFiles:
    stored = store.find(str(name))
    if stored and _is_usable(stored, verify):
        return stored.files

    from rabbet._models.pull import pull

    try:
        pulled = pull(name)
    except store.Interrupted as error:
        raise ModelError(f"{error}{_other_tags(name)}") from error
    if stored and stored.name != pulled.name:  # The repository has changed, and the name would find either.
        store.remove(stored)
    return pulled.files


def _from_folder(folder: Path, tag: str | None, verify: bool) -> ModelFiles:
    filenames = _list_folder(folder)
    refuse_adapter(str(folder), filenames)
    if CONFIG not in filenames:
        raise ModelError(f"{folder} has no {CONFIG} to import a model from{_model_inside(folder, filenames)}")
    quant = read_quant(str(folder), tag)
    filename = gguf_name(folder.name, quant)
    entry = store.Entry(_stored_name(folder, quant), (), _fingerprint(folder, filenames), (filename,))

    def build(target: Path, _scratch: Path) -> str | None:
        from rabbet._models.importer.convert import import_model

        return import_model(str(folder), filenames, folder.joinpath, target / filename, quant)

    stored = store.find(entry.name)
    return (stored if stored and stored == entry and _is_usable(stored, verify) else store.add(entry, build)).files


def _list_folder(folder: Path) -> tuple[str, ...]:
    paths = [*folder.iterdir(), *folder.glob(f"{NAMED_TEMPLATES}/*")]
    return tuple(sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file()))


def _fingerprint(folder: Path, filenames: tuple[str, ...]) -> str:
    """Changes when a file that the importer may read does, at no cost that grows with the weights."""
    stats = {name: (folder / name).stat() for name in filenames if name.endswith((".json", ".jinja", ".safetensors"))}
    facts = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _model_inside(folder: Path, filenames: tuple[str, ...]) -> str:
    if ggufs := [name for name in filenames if name.endswith(".gguf")]:
        return f": to use a GGUF, name the file, such as {folder / ggufs[0]}"
    newest = max(folder.glob(f"*/{CONFIG}"), key=lambda path: path.stat().st_mtime_ns, default=None)
    return f": name a checkpoint, such as {newest.parent}" if newest else ""


def _stored_name(folder: Path, tag: str | None) -> str:
    return str(folder) if not tag or tag.upper() == DEFAULT_QUANT else f"{folder}:{tag.upper()}"


def _find_by_path(path: Path) -> store.Entry | None:
    """The entry imported from this folder, which may be gone, or the one that this file belongs to."""
    real = path.resolve()
    owners = (entry for entry in store.entries() if real in map(Path.resolve, entry.files.paths))
    folder, tag = split_tag(path)
    return store.find(str(real)) or store.find(_stored_name(folder.resolve(), tag)) or next(owners, None)


def _other_tags(name: Path | HubName) -> str:
    prefix = f"{split_tag(name)[0].resolve() if isinstance(name, Path) else name.repo}:".casefold()
    stored = [entry.name for entry in store.entries() if f"{entry.name}:".casefold().startswith(prefix)]
    return f"; the store has {', '.join(stored)}" if stored else ""
