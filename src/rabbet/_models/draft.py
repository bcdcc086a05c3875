"""From the name of a draft model to its files."""

import os
from pathlib import Path

from rabbet._core.encoder import read_encoder_config
from rabbet._core.errors import InvalidRequest
from rabbet._models.names import is_url
from rabbet._models.resolve import resolve

MTP = "mtp"  # in place of a name: the model's own multi-token prediction head


def check_draft(name: object) -> None:
    """What can be told before anything is downloaded."""
    if name is None:
        return
    if not (isinstance(name, str | os.PathLike) and os.fspath(name)):
        raise InvalidRequest(f"draft must be the name or the path of a model, not {name!r:.40}", "draft")
    if is_url(name):
        raise InvalidRequest("draft must be a model on this machine, and not a server", "draft")


def draft_files(name: str | os.PathLike[str] | None) -> tuple[Path, ...]:
    """Its weights, downloaded and imported if need be. A head has no files of its own."""
    if name is None or name == MTP:
        return ()
    if read_encoder_config(weights := resolve(name).weights):
        raise InvalidRequest("draft must be a model that writes text, not an embedding model or a reranker", "draft")
    return weights
