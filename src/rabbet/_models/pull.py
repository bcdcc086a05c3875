"""Downloads a hub repository's model into the store. Nothing else in this package uses the network."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath

import httpx2
from huggingface_hub import HfApi, errors, hf_hub_download

from rabbet._core.errors import ModelError
from rabbet._core.gguf_header import read_header
from rabbet._models import store
from rabbet._models.files import CONFIG, find_damage, first_line, refuse_adapter, require_whole
from rabbet._models.names import HubName, default_quant, gguf_name, read_quant
from rabbet._models.variants import Variant, choose_projector, choose_variant, default_variant, find_variants

_COMPANIONS = {"clip": "a projector", **dict.fromkeys(("dflash", "eagle3", "gemma4-assistant"), "a draft head")}
_LISTING_TIMEOUT_SECONDS = 30


class Repository:
    def __init__(self, repo: str) -> None:
        # `models/llama` could as well be a mistyped path, so a failure here mentions both.
        with _reporting_hub_errors(repo, f"there is no file or folder {repo}, and "):
            info = HfApi().model_info(repo, timeout=_LISTING_TIMEOUT_SECONDS)
        self.name = info.id  # As the hub writes it.
        self.revision = info.sha or "main"
        self.filenames = tuple(file.rfilename for file in info.siblings or ())

    def fetch(self, scratch: Path, filename: str) -> Path:
        """Downloads a file unless `scratch` has it. Not to the hub's shared cache, so rabbet owns what it deletes."""
        if filename not in self.filenames:
            raise ModelError(f"{self.name} lacks the file {filename}")
        for leftover in scratch.rglob("*.incomplete"):
            leftover.unlink()
        # The library draws its bar on a terminal only, and a log should not fall silent for minutes either.
        if filename.lower().endswith((".gguf", ".safetensors")):
            print(f"Downloading {filename} from {self.name}", file=sys.stderr)
        folder = scratch / self.revision
        with _reporting_hub_errors(self.name, f"cannot download {filename}: "):
            hf_hub_download(self.name, filename, revision=self.revision, local_dir=folder)
        return folder / filename


def pull(name: HubName) -> store.Entry:
    repository = Repository(name.repo)
    if variants := find_variants(repository.filenames):
        return _pull_gguf(name, repository, variants)
    refuse_adapter(name.repo, repository.filenames)
    if CONFIG not in repository.filenames:
        raise ModelError(f"{name.repo} holds neither a GGUF model nor a {CONFIG} to import one from")
    return _pull_safetensors(name, repository)


def _pull_gguf(name: HubName, repository: Repository, variants: Sequence[Variant]) -> store.Entry:
    variant = choose_variant(name, variants)
    projector = choose_projector(variant, repository.filenames)
    weights = tuple(PurePosixPath(file).name for file in variant.files)
    entry = _entry(name, repository, variant.tags, weights, is_default=variant == default_variant(variants))

    def build(target: Path, scratch: Path) -> str | None:
        _link_undamaged(entry, target)
        wanted = {file: target / PurePosixPath(file).name for file in (*variant.files, projector) if file}
        fetched = {file: repository.fetch(scratch, file) for file, path in wanted.items() if not path.exists()}
        for file, path in fetched.items():
            require_whole(path)
            if file != projector:
                _require_model(path, repository)
            if file != projector or _has_vision_encoder(path):
                path.rename(wanted[file])
        return wanted[projector].name if projector and wanted[projector].exists() else None

    return store.add(entry, build)


def _link_undamaged(entry: store.Entry, target: Path) -> None:
    """One damaged file of a stored model costs the download of that file alone."""
    if (stored := store.find(entry.name)) and stored == entry:
        for path in stored.files.paths:
            with suppress(OSError):  # Not every file system has links.
                if not find_damage(path):
                    (target / path.name).hardlink_to(path)


def _require_model(path: Path, repository: Repository) -> None:
    """A file's name does not always say what it is."""
    header = read_header(path)
    if header and (kind := _COMPANIONS.get(header.metadata.get("general.architecture", ""))):
        raise ModelError(f"{path.name} of {repository.name} is {kind}, not a model: pull the model that it belongs to")


def _has_vision_encoder(projector: Path) -> bool:
    """A speech model's projector is named like any other, and would stop its model from loading."""
    header = read_header(projector)
    return not header or bool(header.metadata.get("clip.has_vision_encoder"))


def _pull_safetensors(name: HubName, repository: Repository) -> store.Entry:
    from rabbet._models.importer.convert import import_model

    quant = read_quant(name.repo, name.tag, repository.filenames)
    filename = gguf_name(PurePosixPath(repository.name).name, quant)
    entry = _entry(name, repository, [quant], (filename,), is_default=quant == default_quant(repository.filenames))

    def build(target: Path, scratch: Path) -> str | None:
        fetch = partial(repository.fetch, scratch)
        return import_model(repository.name, repository.filenames, fetch, target / filename, quant)

    return store.add(entry, build)


def _entry(
    name: HubName, repository: Repository, tags: Sequence[str], weights: tuple[str, ...], *, is_default: bool
) -> store.Entry:
    # The two spellings differ when the hub redirects a renamed repository.
    repos = {name.repo, repository.name}
    all_tags = [*tags, None] if is_default else list(tags)
    aliases = {str(HubName(repo, tag)).casefold() for repo in repos for tag in all_tags}
    return store.Entry(f"{repository.name}:{tags[0]}", tuple(sorted(aliases)), repository.revision, weights)


@contextmanager
def _reporting_hub_errors(repo: str, lead: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{repo} is gated: ask for access at https://huggingface.co/{repo}, then set HF_TOKEN to your token"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(f"{lead}the hub has no repository {repo} (a private one needs HF_TOKEN)") from error
    except errors.OfflineModeIsEnabled as error:
        raise store.Interrupted(f"{lead}HF_HUB_OFFLINE forbids asking the hub") from error
    except errors.HfHubHTTPError as error:
        status = f"{error.response.status_code} {error.response.reason_phrase}"
        raise store.Interrupted(f"{lead}the hub answered {status}") from error
    except errors.LocalEntryNotFoundError as error:
        raise store.Interrupted(f"{lead}{first_line(error.__cause__ or error)}") from error
    except httpx2.HTTPError as error:
        raise store.Interrupted(f"{lead}the connection to the hub failed: {first_line(error)}") from error
    except (errors.XetDownloadError, RuntimeError) as error:  # The Xet client's failures may come unwrapped.
        raise ModelError(f"{lead}{first_line(error)}") from error
