"""Finds what Ollama, LM Studio and Hugging Face's libraries have downloaded. Their files are only ever read.

    Ollama        manifests/HOST/OWNER/MODEL/TAG lists layers, each of which is blobs/sha256-DIGEST
    LM Studio     OWNER/REPOSITORY/ holds some of a repository's files
    Hugging Face  models--OWNER--REPOSITORY/snapshots/COMMIT/ does, and refs/main names the latest commit

What cannot be read, or is still being downloaded, is passed over.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rabbet._core.errors import ModelError
from rabbet._core.gguf_header import read_header
from rabbet._models.files import CONFIG, LocalModel, ModelFiles
from rabbet._models.names import HubName
from rabbet._models.variants import choose_projector, default_variant, find_variants

HUGGING_FACE = "Hugging Face's cache"
_OLLAMA_SERVICE = Path("/usr/share/ollama/.ollama/models")  # where its installer for Linux puts them
_OLLAMA_HOST, _OLLAMA_LAYER = "registry.ollama.ai", "application/vnd.ollama.image."
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError, ModelError)


def models() -> list[LocalModel]:
    """The GGUF models."""
    found: list[LocalModel] = []
    for store in (_ollama(), _lm_studio(), _hugging_face()):
        with suppress(*_UNREADABLE):
            found += store
    return found


def checkpoints() -> dict[str, Path]:
    """By repository, the snapshots in Hugging Face's cache that have safetensors to import."""
    found: dict[str, Path] = {}
    with suppress(*_UNREADABLE):
        for repo, snapshot in _snapshots():
            has_settings = all((snapshot / name).is_file() for name in (CONFIG, "tokenizer.json"))
            if has_settings and any(snapshot.glob("*.safetensors")):
                found.setdefault(repo, snapshot)
    return found


def _ollama() -> Iterator[LocalModel]:
    given = os.environ.get("OLLAMA_MODELS")
    for root in [Path(given).expanduser()] if given else [Path.home() / ".ollama/models", _OLLAMA_SERVICE]:
        for manifest in sorted(root.glob("manifests/*/*/*/*")):
            with suppress(*_UNREADABLE):
                yield from _ollama_model(root.absolute(), manifest)


def _ollama_model(root: Path, manifest: Path) -> Iterator[LocalModel]:
    blobs: dict[str, list[Path]] = {"model": [], "projector": [], "adapter": []}
    for layer in json.loads(manifest.read_bytes())["layers"]:
        if digest := re.fullmatch("sha256[:-]([0-9a-f]{64})", layer["digest"]):
            kind = layer["mediaType"].removeprefix(_OLLAMA_LAYER)
            blobs.setdefault(kind, []).append(root / "blobs" / f"sha256-{digest[1]}")
    # A model in the cloud has no weights, and one with an adapter would be another model without it.
    if len(blobs["model"]) != 1 or blobs["adapter"] or not blobs["model"][0].is_file():
        return
    host, owner, model, tag = manifest.parts[-4:]
    name = f"{host}/{owner}/{model}".removeprefix(f"{_OLLAMA_HOST}/library/").removeprefix(f"{_OLLAMA_HOST}/")
    files = ModelFiles(tuple(blobs["model"]), next(filter(_reads_images, blobs["projector"]), None))
    aliases = _aliases(re.sub(r"^(hf|huggingface)\.co/", "", name), [tag], is_default=tag == "latest")
    yield LocalModel(f"{name}:{tag}", aliases, files, "Ollama")


def _lm_studio() -> Iterator[LocalModel]:
    for folder in sorted(_lm_studio_folder().glob("*/*/")):
        with suppress(*_UNREADABLE):
            yield from _repository_models(f"{folder.parent.name}/{folder.name}", folder, "LM Studio")


def _lm_studio_folder() -> Path:
    """Users can move its home, and within its settings the models."""
    older = Path.home() / ".cache/lm-studio"
    home = older if older.is_dir() and not (Path.home() / ".lmstudio").is_dir() else Path.home() / ".lmstudio"
    with suppress(*_UNREADABLE):
        home = Path((Path.home() / ".lmstudio-home-pointer").read_text("utf-8-sig").strip() or home)
    with suppress(*_UNREADABLE):
        return Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"] or home / "models").absolute()
    return home / "models"


def _hugging_face() -> Iterator[LocalModel]:
    for repo, snapshot in _snapshots():
        with suppress(*_UNREADABLE):
            yield from _repository_models(repo, snapshot, HUGGING_FACE)


def _snapshots() -> Iterator[tuple[str, Path]]:
    """With their repositories. The main branch's comes first, and then the newest."""
    from huggingface_hub import constants

    for folder in sorted(Path(constants.HF_HUB_CACHE).absolute().glob("models--*--*")):
        main = ""
        with suppress(*_UNREADABLE):
            main = (folder / "refs/main").read_text().strip()
        order = {
            snapshot: (snapshot.name != main, -snapshot.stat().st_mtime) for snapshot in folder.glob("snapshots/*/")
        }
        for snapshot in sorted(order, key=order.__getitem__):
            yield "/".join(folder.name.split("--", 2)[1:]), snapshot


def _repository_models(repo: str, folder: Path, program: str) -> Iterator[LocalModel]:
    """Named as `rabbet pull` would name them. Links are not followed, since a split model's parts go by their names."""
    filenames = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf") if path.is_file())
    variants = [variant for variant in find_variants(filenames) if set(variant.files) <= set(filenames)]
    for variant in variants:
        projector = choose_projector(variant, filenames)
        weights = tuple(folder / name for name in variant.files)
        files = ModelFiles(weights, folder / projector if projector and _reads_images(folder / projector) else None)
        aliases = _aliases(repo, list(variant.tags), is_default=variant == default_variant(variants))
        yield LocalModel(f"{repo}:{variant.tags[0]}", aliases, files, program)


def _aliases(repo: str, tags: list[str], *, is_default: bool) -> tuple[str, ...]:
    return tuple(str(HubName(repo, tag)).casefold() for tag in ([*tags, None] if is_default else tags))


def _reads_images(projector: Path) -> bool:
    header = read_header(projector)
    return not header or bool(header.metadata.get("clip.has_vision_encoder"))
