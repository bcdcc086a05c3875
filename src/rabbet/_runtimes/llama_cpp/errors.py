"""Turns llama.cpp's reasons for not loading a model into errors that say what to do."""

import re
from contextlib import suppress
from pathlib import Path

from rabbet._core.errors import ModelError

_NO_MEMORY = re.compile(
    r"(failed|unable) to allocate|bad.alloc|out ?of ?\w*memory|(insufficient|allocate) memory", re.I
)
# How llama.cpp words the ways in which a file can end early.
_CUT = re.compile("file bounds|failed to read|unexpectedly reached|exceeds remaining|end of file")
_PULL = "`rabbet pull OWNER/REPOSITORY`"


class AllocationError(ModelError):
    """A smaller plan may work."""


def setup_error(problem: str, cause: str) -> ModelError:
    return (AllocationError if _NO_MEMORY.search(cause) else ModelError)(f"{problem}: {cause}")


def load_error(path: Path, cause: str) -> ModelError:
    cause = "".join(filter(str.isprintable, re.sub(r"^(error loading model[\w ]*: )+", "", cause)))
    if _NO_MEMORY.search(cause):
        return setup_error(f"{path} does not fit in memory", cause)
    if _CUT.search(cause):
        return ModelError(f"{path} is cut short or damaged: {cause}; `rabbet pull` mends a stored model")
    return ModelError(f"{path} does not load: {cause}; {_advice(path, cause)}")


def _advice(path: Path, cause: str) -> str:
    if "CLIP cannot be used as main model" in cause:
        return "it is a projector: load the model that it belongs to, and give this file as `projector`"
    if re.fullmatch("sha256-[0-9a-f]{64}", (blob := path.resolve()).name):
        model = _ollama_name(blob) or "the model"
        return (
            f"Ollama stores some models in a form of its own, so get a GGUF of {model} from Hugging Face with {_PULL}"
        )
    if "unknown model architecture" in cause or "unknown pre-tokenizer" in cause:
        return (
            "this version of llama.cpp does not know that family, so upgrade rabbet or pull a model of another family"
        )
    return f"get a GGUF of it that a recent llama.cpp made, such as ggml-org's or the publisher's, with {_PULL}"


def _ollama_name(blob: Path) -> str | None:
    """From the manifest that lists it, which lies at manifests/HOST/OWNER/MODEL/TAG."""
    for manifest in sorted(blob.parent.parent.glob("manifests/*/*/*/*")):
        with suppress(OSError):
            if blob.name.replace("-", ":").encode() in manifest.read_bytes():
                return f"{manifest.parent.name}:{manifest.name}"
    return None
