"""Finds what Ollama, LM Studio and Hugging Face's libraries have downloaded. Their files are only ever read.

    Ollama        manifests/HOST/OWNER/MODEL/TAG lists layers, each of which is blobs/sha256-DIGEST. Since 0.40 the
                  folder is manifests-v2, and a tag may list several manifests, each for another of its runners
    LM Studio     OWNER/REPOSITORY/ holds some of a repository's files
    Hugging Face  models--OWNER--REPOSITORY/snapshots/COMMIT/ does, and refs/main names the latest commit

What cannot be read, or is still being downloaded, is passed over.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rabbet._core.errors import ModelError
from rabbet._core.gguf_header import read_header
from rabbet._models.files import CONFIG, LocalModel, ModelFiles
from rabbet._models.names import HubName
from rabbet._models.variants import choose_projector, default_variant, find_variants

OLLAMA, HUGGING_FACE = "Ollama", "Hugging Face's cache"
_OLLAMA_SERVICE = Path("/usr/share/ollama/.ollama/models")  # where its installer for Linux puts them
_OLLAMA_LAYER = "application/vnd.ollama.image."
_OLLAMA_REGISTRY = re.compile(r"^(registry\.ollama\.ai|ollama\.com)/(library/)?")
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


def passed_over(name: str) -> str:
    """Why a model that `ollama list` shows by this name is not among `models`. Empty if there is none."""
    with suppress(*_UNREADABLE):
        for repo, tag, blobs in _ollama_manifests():
            if name.casefold() in _ollama_aliases(repo, tag):
                return _ollama_problem(blobs)
    return ""


def _ollama() -> Iterator[LocalModel]:
    for repo, tag, blobs in _ollama_manifests():
        with suppress(*_UNREADABLE):
            if not _ollama_problem(blobs):
                files = ModelFiles(tuple(blobs["model"]), next(filter(_reads_images, blobs["projector"]), None))
                yield LocalModel(f"{repo}:{tag}", _ollama_aliases(repo, tag), files, OLLAMA)


def _ollama_manifests() -> Iterator[tuple[str, str, dict[str, list[Path]]]]:
    """Each name and tag, with its files by their kind."""
    given = os.environ.get("OLLAMA_MODELS")
    for root in [Path(given).expanduser().absolute()] if given else [Path.home() / ".ollama/models", _OLLAMA_SERVICE]:
        paths = (path for folder in ("manifests", "manifests-v2") for path in root.glob(f"{folder}/*/*/*/*"))
        manifests = {(_OLLAMA_REGISTRY.sub("", "/".join(path.parts[-4:-1])), path.name): path for path in paths}
        for (repo, tag), path in sorted(manifests.items()):
            with suppress(*_UNREADABLE):
                blobs = defaultdict[str, list[Path]](list)
                for layer in _for_llama_cpp(root, json.loads(path.read_bytes())).get("layers") or ():
                    blobs[layer["mediaType"].removeprefix(_OLLAMA_LAYER)].append(_blob(root, layer))
                yield repo, tag, blobs


def _ollama_problem(blobs: dict[str, list[Path]]) -> str:
    if len(blobs["model"]) != 1 or not blobs["model"][0].is_file():
        return "its weights are not one GGUF file on this machine"
    if blobs["adapter"]:  # it would be another model without it
        return f"it has an adapter. Name its base model, and add --adapter tuned={blobs['adapter'][0]}"
    return ""


def _ollama_aliases(repo: str, tag: str) -> tuple[str, ...]:
    return _aliases(re.sub(r"^(hf|huggingface)\.co/", "", repo), [tag], is_default=tag == "latest")


def _for_llama_cpp(root: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    """Of a list, only some manifests have been downloaded. Another runner's GGUF may be in Ollama's own form."""
    listed = [each for each in manifest.get("manifests", ()) if each.get("format") == "gguf"]
    for each in sorted(listed, key=lambda each: each.get("runner") != "llamacpp"):
        with suppress(FileNotFoundError):
            return dict(json.loads(_blob(root, each).read_bytes()))
    return manifest


def _blob(root: Path, reference: dict[str, Any]) -> Path:
    if not (digest := re.fullmatch("sha256[:-]([0-9a-f]{64})", reference["digest"])):
        raise ValueError("not a digest")
    return root / "blobs" / f"sha256-{digest[1]}"


def _lm_studio() -> Iterator[LocalModel]:
    for folder in sorted(_lm_studio_folder().glob("*/*/")):
        with suppress(*_UNREADABLE):
            yield from _repository_models(f"{folder.parent.name}/{folder.name}", folder, "LM Studio")


def _lm_studio_folder() -> Path:
    """Users can move its home, and within its settings the models."""
    older = Path.home() / ".cache/lm-studio"
    home = older if older.is_dir() else Path.home() / ".lmstudio"
    with suppress(*_UNREADABLE):
        home = Path((Path.home() / ".lmstudio-home-pointer").read_text("utf-8-sig").strip() or home)
    home = Path(os.environ.get("LMSTUDIO_HOME") or home).absolute()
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
