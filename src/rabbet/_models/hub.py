"""List and download a repository's files. Nothing else touches the network."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2
from huggingface_hub import HfApi, errors, hf_hub_download

from rabbet._core.errors import ModelError
from rabbet._models.files import first_line
from rabbet._models.store import Interrupted

_LISTING_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Repository:
    name: str  # As the hub spells it.
    revision: str
    filenames: tuple[str, ...]


def look_up(repo: str) -> Repository:
    # `models/llama` could as well be a mistyped path, so a failure here speaks of both.
    with _hub_errors_reported(repo, f"there is no file or folder {repo}, and "):
        info = HfApi().model_info(repo, timeout=_LISTING_TIMEOUT_SECONDS)
    return Repository(info.id, info.sha or "main", tuple(file.rfilename for file in info.siblings or ()))


def download(repository: Repository, filenames: Iterable[str], scratch: Path) -> Path:
    """Fetch the files that are not yet under `scratch`, and return their folder.

    They bypass the hub's shared cache, so that rabbet owns whatever it later deletes.
    """
    folder = scratch / repository.revision
    for leftover in scratch.rglob("*.incomplete"):
        leftover.unlink()
    for filename in filenames:
        if filename not in repository.filenames:
            raise ModelError(f"{repository.name} lacks the file {filename}")
        # The library draws its bar on a terminal only, and a log should not fall silent for minutes either.
        if filename.lower().endswith((".gguf", ".safetensors")):
            print(f"Downloading {filename} from {repository.name}", file=sys.stderr)
        with _hub_errors_reported(repository.name, f"cannot download {filename}: "):
            hf_hub_download(repository.name, filename, revision=repository.revision, local_dir=folder)
    return folder


@contextmanager
def _hub_errors_reported(repo: str, lead: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{repo} is gated: ask for access at https://huggingface.co/{repo}, then set HF_TOKEN to your token"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(f"{lead}the hub has no repository {repo} (a private one needs HF_TOKEN)") from error
    except errors.OfflineModeIsEnabled as error:
        raise Interrupted(f"{lead}HF_HUB_OFFLINE forbids asking the hub") from error
    except errors.HfHubHTTPError as error:
        status = f"{error.response.status_code} {error.response.reason_phrase}"
        raise Interrupted(f"{lead}the hub answered {status}") from error
    except errors.LocalEntryNotFoundError as error:
        raise Interrupted(f"{lead}{first_line(error.__cause__ or error)}") from error
    except httpx2.HTTPError as error:
        raise Interrupted(f"{lead}the connection to the hub failed: {first_line(error)}") from error
    except (errors.XetDownloadError, RuntimeError) as error:  # The Xet client's failures may come unwrapped.
        raise ModelError(f"{lead}{first_line(error)}") from error
