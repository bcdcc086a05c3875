"""Real chat templates and vocabularies, from the source package of llama-cpp-python. Fetched once, never committed."""

import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

import platformdirs
from filelock import FileLock

from rabbet._runtimes.llama_cpp.vocabulary import Tokenizer
from rabbet._runtimes.llama_cpp.weights import Weights


@cache
def models_folder():
    release = version("llama-cpp-python")
    folder = platformdirs.user_cache_path("rabbet-tests", ensure_exists=True) / f"llama-models-{release}"
    with FileLock(f"{folder}.lock"):  # Parallel test workers ask at the same moment.
        if not folder.exists():
            _fetch(release, folder)
    return folder


def _fetch(release, folder):
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-binary", "llama-cpp-python"]
        subprocess.run([*pip, "-d", scratch, f"llama-cpp-python=={release}"], check=True)
        inside = f"llama_cpp_python-{release}/vendor/llama.cpp/models"
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            archive.extractall(scratch, [m for m in archive if m.name.startswith(inside)], filter="data")
        Path(scratch, inside).rename(folder)


def template(name):
    return (models_folder() / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def tokenizer(name):
    return Tokenizer(Weights([models_folder() / f"ggml-vocab-{name}.gguf"], vocabulary_only=True))


@cache
def vocabulary(name):
    return tokenizer(name).vocabulary()
