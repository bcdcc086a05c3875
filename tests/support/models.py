from contextlib import closing
from pathlib import Path

import pytest
from llama_cpp import Llama

from rabbet._core.errors import ModelError
from rabbet._models import store
from rabbet._models.resolve import resolve


def weights(name) -> tuple[Path, ...]:
    return resolve(name).weights


def resolve_error(name) -> str:
    with pytest.raises(ModelError) as raised:
        weights(name)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def stored_sizes() -> dict[str, int]:
    return {entry.name: entry.size for entry in store.entries()}


def files_in(home: Path) -> list[str]:
    return sorted(path.name for path in home.rglob("*") if path.is_file() and path.suffix != ".lock")


def open_llama(path: Path):
    return closing(Llama(str(path), n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False))
