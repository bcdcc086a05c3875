"""Bring a hub repository's model into the store."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from rabbet._core.errors import ModelError
from rabbet._models import hub, store
from rabbet._models.files import Toolkit, find_damage, require_whole
from rabbet._models.header import read_header
from rabbet._models.importer import source
from rabbet._models.names import HubName
from rabbet._models.variants import Variant, choose_projector, choose_variant, default_variant, find_variants

_COMPANIONS = {"clip": "a projector", **dict.fromkeys(("dflash", "eagle3", "gemma4-assistant"), "a draft head")}


def pull(name: HubName, toolkit: Toolkit) -> store.Entry:
    repository = hub.look_up(name.repo)
    if variants := find_variants(repository.filenames):
        return _pull_gguf(name, repository, variants)
    source.refuse_adapter(name.repo, repository.filenames)
    if source.CONFIG not in repository.filenames:
        raise ModelError(f"{name.repo} holds neither a GGUF model nor a {source.CONFIG} to import one from")
    return _pull_safetensors(name, repository, toolkit)


def _pull_gguf(name: HubName, repository: hub.Repository, variants: Sequence[Variant]) -> store.Entry:
    variant = choose_variant(name, variants)
    projector = choose_projector(variant, repository.filenames)
    weights = tuple(PurePosixPath(file).name for file in variant.files)
    entry = _entry(name, repository, variant.tags, weights, is_default=variant == default_variant(variants))

    def build(target: Path, scratch: Path) -> str | None:
        _link_undamaged(entry, target)
        wanted = {file: target / PurePosixPath(file).name for file in (*variant.files, projector) if file}
        lacking = [file for file, path in wanted.items() if not path.exists()]
        folder = hub.download(repository, lacking, scratch)
        for file in lacking:
            require_whole(folder / file)
            if file != projector:
                _require_model(folder / file, repository)
            if file != projector or _sees_images(folder / file):
                (folder / file).rename(wanted[file])
        return wanted[projector].name if projector and wanted[projector].exists() else None

    return store.add(entry, build)


def _link_undamaged(entry: store.Entry, target: Path) -> None:
    """One damaged file of a stored model costs the download of that file alone."""
    if (stored := store.find(entry.name)) and stored == entry:
        for path in stored.files.paths:
            with suppress(OSError):  # Not every file system has links.
                if not find_damage(path):
                    (target / path.name).hardlink_to(path)


def _require_model(path: Path, repository: hub.Repository) -> None:
    """A file's name does not always say what it is."""
    header = read_header(path)
    if header and (kind := _COMPANIONS.get(header.metadata.get("general.architecture", ""))):
        raise ModelError(f"{path.name} of {repository.name} is {kind}, not a model: pull the model that it belongs to")


def _sees_images(projector: Path) -> bool:
    """A speech model's projector is named like any other, and would stop its model from loading."""
    header = read_header(projector)
    return not header or bool(header.metadata.get("clip.has_vision_encoder"))


def _pull_safetensors(name: HubName, repository: hub.Repository, toolkit: Toolkit) -> store.Entry:
    from rabbet._models.importer.convert import import_model

    quant = source.read_quant(name.repo, name.tag)
    filename = source.gguf_name(PurePosixPath(repository.name).name, quant)
    entry = _entry(name, repository, [quant], (filename,), is_default=quant == source.DEFAULT_QUANT)

    def build(target: Path, scratch: Path) -> str | None:
        def fetch(file: str) -> Path:
            return hub.download(repository, [file], scratch) / file

        files = source.Source(repository.name, repository.filenames, fetch)
        return import_model(files, target / filename, toolkit, quant)

    return store.add(entry, build)


def _entry(
    name: HubName, repository: hub.Repository, tags: Sequence[str], weights: tuple[str, ...], *, is_default: bool
) -> store.Entry:
    # The two spellings differ when the hub redirects a renamed repository.
    repos = {name.repo, repository.name}
    all_tags = [*tags, None] if is_default else list(tags)
    aliases = {str(HubName(repo, tag)).casefold() for repo in repos for tag in all_tags}
    return store.Entry(f"{repository.name}:{tags[0]}", tuple(sorted(aliases)), repository.revision, weights)
