"""From a model's name to its files, and back out of the store."""

import hashlib
import json
import os
import sys
from pathlib import Path

from rabbet._core.errors import ModelError
from rabbet._models import catalog, other_stores, store
from rabbet._models.files import (
    CONFIG,
    NAMED_TEMPLATES,
    LocalModel,
    ModelFiles,
    find_damage,
    local_gguf,
    refuse_adapter,
    reporting_os_errors,
)
from rabbet._models.names import (
    DEFAULT_QUANT,
    HubName,
    default_quant,
    gguf_name,
    is_hub_name,
    parse_name,
    read_quant,
    split_tag,
)


def resolve(name: str | os.PathLike[str], *, verify: bool = False) -> ModelFiles:
    """The files of a model, downloaded and imported if need be. A stored model costs no network call.

    With `verify` each file is checked, a stored model that has been damaged is fetched again, and another program's
    copy does not stand in for a repository.
    """
    with reporting_os_errors(f"get {os.fspath(name)}"):
        if found := _by_short_name(name):
            # One of rabbet's own is looked up again, since it may be damaged, or its folder may have changed.
            is_gone = Path(found.name).is_absolute() and not split_tag(Path(found.name))[0].is_dir()
            return found.files if found.program or is_gone else resolve(found.name, verify=verify)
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
            raise ModelError(f"there is no file or folder {os.fspath(name)}{_suggestion(os.fspath(name)) or hint}")
        files = local_gguf(parsed)
        if verify and (damage := find_damage(*files.paths)):
            raise damage
        return files


def remove(name: str) -> str:
    """Delete rabbet's own copy of a model, and return the name that it was stored under."""
    with reporting_os_errors(f"remove {name}"):
        if short := _by_short_name(name):
            _refuse_to_remove(short)
        parsed = parse_name(short.name if short else name)
        entry = store.find(str(parsed)) if isinstance(parsed, HubName) else None
        entry = entry or _find_by_path(Path(name) if isinstance(parsed, HubName) else parsed)
        if entry is not None:
            store.remove(entry)
        store.sweep()
        if entry is None:
            if elsewhere := _in_another_store(name):
                _refuse_to_remove(elsewhere)
            raise ModelError(f"{name} is not in rabbet's store{_other_tags(parsed) or _suggestion(name)}")
        return entry.name


def _by_short_name(name: str | os.PathLike[str]) -> LocalModel | None:
    """The model meant by a name that is neither a repository's nor a path's. What exists on disk wins."""
    if not isinstance(name, str) or is_hub_name(name) or name.startswith((".", "~")):
        return None
    if Path(name).is_absolute() or split_tag(Path(name))[0].exists():
        return None
    models = {model.name: model for model in catalog.local_models()}
    found = catalog.matching(name, {each: model.aliases for each, model in models.items()})
    # Or another of its tags would answer in its place.
    if all(models[each].program == other_stores.OLLAMA for each in found) and (cause := other_stores.passed_over(name)):
        raise ModelError(f"{name} is a model of Ollama's that rabbet cannot use as it is: {cause}")
    if len(found) > 1:
        raise catalog.ambiguous(name, found)
    return models[found[0]] if found else None


def _in_another_store(name: str) -> LocalModel | None:
    return next((model for model in other_stores.models() if catalog.plain(name) in model.aliases), None)


def _refuse_to_remove(model: LocalModel) -> None:
    if model.program:
        raise ModelError(f"{model.name} belongs to {model.program}: remove it there, as rabbet deletes only its own")


def _suggestion(name: str) -> str:
    return catalog.suggestion(name, [model.name for model in catalog.local_models()])


def _is_usable(entry: store.Entry, verify: bool) -> bool:
    if verify and (damage := find_damage(*entry.files.paths)):
        print(f"{damage}; fetching it again", file=sys.stderr)
        return False
    return entry.is_whole


def _from_hub(name: HubName, verify: bool) -> ModelFiles:
    stored = store.find(str(name))
    if stored and _is_usable(stored, verify):
        return stored.files
    if not verify and (elsewhere := _in_another_store(str(name))):
        return elsewhere.files

    from rabbet._models.pull import pull

    try:
        pulled = pull(name)
    except store.Interrupted as error:
        # Only now, since a snapshot may lack a file, such as the chat template, that the hub would have listed.
        if not (snapshot := other_stores.checkpoints().get(name.repo)):
            raise ModelError(f"{error}{_other_tags(name) or _suggestion(str(name))}") from error
        pulled = _from_snapshot(name, snapshot)
    except ModelError as error:
        if _other_tags(name) or not (suggestion := _suggestion(str(name))):
            raise
        raise ModelError(f"{error}{suggestion}") from error
    if stored and stored.name != pulled.name:  # The repository has changed, and the name would find either.
        store.remove(stored)
    return pulled.files


def _from_snapshot(name: HubName, snapshot: Path) -> store.Entry:
    """Imports safetensors that Hugging Face's cache holds, under the names that a pull would give."""
    from rabbet._models.importer.convert import import_model

    quant = read_quant(name.repo, name.tag, filenames := _list_folder(snapshot))
    filename = gguf_name(Path(name.repo).name, quant)
    tags = [quant, None] if quant == default_quant(filenames) else [quant]
    aliases = tuple(sorted(str(HubName(name.repo, tag)).casefold() for tag in tags))

    def build(target: Path, _scratch: Path) -> str | None:
        return import_model(name.repo, filenames, snapshot.joinpath, target / filename, quant)

    return store.add(store.Entry(f"{name.repo}:{quant}", aliases, snapshot.name, (filename,)), build)


def _from_folder(folder: Path, tag: str | None, verify: bool) -> ModelFiles:
    filenames = _list_folder(folder)
    refuse_adapter(str(folder), filenames)
    if CONFIG not in filenames:
        raise ModelError(f"{folder} has no {CONFIG} to import a model from{_model_inside(folder, filenames)}")
    quant = read_quant(str(folder), tag, filenames)
    filename = gguf_name(folder.name, quant)
    entry = store.Entry(_stored_name(folder, quant), (), _fingerprint(folder, filenames), (filename,))

    def build(target: Path, _scratch: Path) -> str | None:
        from rabbet._models.importer.convert import import_model

        return import_model(str(folder), filenames, folder.joinpath, target / filename, quant)

    stored = store.find(entry.name)
    return (stored if stored and stored == entry and _is_usable(stored, verify) else store.add(entry, build)).files


def _list_folder(folder: Path) -> tuple[str, ...]:
    paths = [*folder.iterdir(), *folder.glob(f"{NAMED_TEMPLATES}/*"), *folder.glob(f"*_Pooling/{CONFIG}")]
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
