"""Bring a hub repository's model into the store."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from rabbet._errors import ModelError
from rabbet._models import hub, store
from rabbet._models.files import OpenTokenizer, require_gguf
from rabbet._models.importer import source
from rabbet._models.names import HubName
from rabbet._models.variants import Variant, choose_variant, default_variant, find_variants


def pull(name: HubName, open_tokenizer: OpenTokenizer) -> store.Entry:
    repository = hub.look_up(name.repo)
    if variants := find_variants(repository.filenames):
        return _pull_gguf(name, repository, variants)
    if source.CONFIG not in repository.filenames:
        raise ModelError(f"{name.repo} holds neither a GGUF model nor a {source.CONFIG} to import one from")
    return _pull_safetensors(name, repository, open_tokenizer)


def _pull_gguf(name: HubName, repository: hub.Repository, variants: Sequence[Variant]) -> store.Entry:
    variant = choose_variant(name, variants)
    weights = tuple(PurePosixPath(file).name for file in variant.files)
    entry = _entry(name, repository, variant.tags, weights, is_default=variant == default_variant(variants))

    def build(target: Path, scratch: Path) -> None:
        folder = hub.download(repository, variant.files, scratch)
        for file, stored_name in zip(variant.files, weights, strict=True):
            require_gguf(folder / file)
            (folder / file).rename(target / stored_name)

    store.add(entry, build)
    return entry


def _pull_safetensors(name: HubName, repository: hub.Repository, open_tokenizer: OpenTokenizer) -> store.Entry:
    from rabbet._models.importer.convert import import_model

    if name.tag and name.tag.upper() != source.QUANT:
        raise ModelError(
            f"{name.repo} holds no GGUF, and rabbet imports to {source.QUANT} only: "
            f"leave out :{name.tag}, or name a GGUF repository"
        )
    filename = source.gguf_name(PurePosixPath(repository.name).name)
    entry = _entry(name, repository, [source.QUANT], (filename,), is_default=True)

    def build(target: Path, scratch: Path) -> None:
        def fetch(file: str) -> Path:
            return hub.download(repository, [file], scratch) / file

        import_model(source.Source(repository.name, repository.filenames, fetch), target / filename, open_tokenizer)

    store.add(entry, build)
    return entry


def _entry(
    name: HubName, repository: hub.Repository, tags: Sequence[str], weights: tuple[str, ...], *, is_default: bool
) -> store.Entry:
    # The two spellings differ when the hub redirects a renamed repository.
    repos = {name.repo, repository.name}
    all_tags = [*tags, None] if is_default else list(tags)
    aliases = {str(HubName(repo, tag)).casefold() for repo in repos for tag in all_tags}
    return store.Entry(f"{repository.name}:{tags[0]}", tuple(sorted(aliases)), repository.revision, weights)
