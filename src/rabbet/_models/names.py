"""Parses a model's name: a path, a hub repository or a URL, and the tag that names a quantisation."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from rabbet._core.errors import ModelError
from rabbet._models.files import CONFIG, MODULES

DEFAULT_QUANT = "Q8_0"
# Those of llama.cpp's that need no importance matrix.
QUANTS = (
    *("Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M"),
    *("Q5_0", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", DEFAULT_QUANT, "F16", "BF16"),
)

_HUB_NAME = re.compile(
    r"(?P<host>(?:https://)?(?:hf|huggingface)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>\S+))?", re.ASCII
)
_HUB_PAGE = re.compile(r"\s*(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/", re.IGNORECASE)
_URL = re.compile(r"\s*https?://", re.IGNORECASE)
# host:8000, host.org/v1, or http with a slip after it.
_ALMOST_URL = re.compile(r"([^/]*:\d{2,5}(/.*)?|[^/.]+\.[^/]+(/.*)?/v1/?|https?(:/|:|//).*)", re.IGNORECASE)
_TAGGED = re.compile(r"(?P<name>.*):(?P<tag>[a-z]\w*)", re.ASCII | re.IGNORECASE)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".json")


@dataclass(frozen=True)
class HubName:
    repo: str
    tag: str | None = None  # A quantisation or a file's name.

    def __str__(self) -> str:
        return f"{self.repo}:{self.tag}" if self.tag else self.repo


def is_url(name: object) -> bool:
    """Of a server. A page on the hub names a repository."""
    return isinstance(name, str) and bool(_URL.match(name)) and not _HUB_PAGE.match(name)


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name))


def split_tag(path: Path) -> tuple[Path, str | None]:
    """`folder:TAG` in its two parts, unless something on disk has that very name."""
    tagged = _TAGGED.fullmatch(str(path))
    return (Path(tagged["name"]), tagged["tag"]) if tagged and not path.exists() else (path, None)


def parse_name(name: str | os.PathLike[str]) -> Path | HubName:
    """An absolute path, which need not exist, or a name to look up. What exists on disk wins."""
    text = os.fspath(name)
    if not text.strip():
        raise ModelError("the model's name is empty")
    if is_url(name):  # it is not quoted, since it may hold a password
        raise ModelError("a URL names a server, but this takes a GGUF file, a hub repository or a safetensors folder")
    # Path.expanduser raises for an unknown user, where this leaves a path that is reported as missing.
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111
    match = _HUB_NAME.fullmatch(text)
    if _ALMOST_URL.fullmatch(text) and not (_HUB_PAGE.match(text) or path.exists()):
        raise ModelError("no file or folder has that name, and a server's URL must begin with http:// or https://")
    if match is None or not isinstance(name, str) or path.exists() or (split_tag(path)[0] / CONFIG).is_file():
        return path
    if match["repo"].lower().endswith(_FILE_SUFFIXES) and not (match["host"] or match["tag"]):
        return path
    return HubName(match["repo"], match["tag"])


def shown_name(name: str | os.PathLike[str]) -> str:
    """What a pool calls the model. Never a local path, which would tell a server's clients about this machine."""
    source = parse_name(name)
    if isinstance(source, HubName):
        return str(source)
    folder, tag = split_tag(source)
    if folder.is_dir():
        return ":".join(filter(None, [folder.resolve().name, tag]))
    return source.stem if source.suffix[1:].isalpha() else source.name  # `qwen2.5-7b` has no extension


def default_quant(filenames: Collection[str]) -> str:
    """In Q8_0 an embedding model's vectors would stray from those in an index that another program has made."""
    return "F16" if MODULES in filenames else DEFAULT_QUANT


def read_quant(model_name: str, tag: str | None, filenames: Collection[str]) -> str:
    quant = (tag or default_quant(filenames)).upper()
    if quant not in QUANTS:
        raise ModelError(
            f"{model_name} holds no GGUF, and rabbet cannot import to {tag}: "
            f"write {model_name}:TAG with one of {', '.join(QUANTS)}"
        )
    return quant


def gguf_name(model_name: str, quant: str) -> str:
    return f"{model_name}-{quant}.gguf"
