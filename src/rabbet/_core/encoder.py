"""Tells an embedding model or a reranker from a chat model by its GGUF's header. Both count as encoders here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rabbet._core.arguments import Kind
from rabbet._core.errors import ModelError
from rabbet._core.gguf_header import read_header

# What sentence-transformers reads from a model's folder, and GGUF has no key for.
MAX_LENGTH = "rabbet.max_length"
NORMALIZE = "rabbet.normalize"
LOWERCASE = "rabbet.lowercase"
SIGMOID = "rabbet.sigmoid"
PROMPT = "rabbet.prompt."  # and "query", "document" or "default"
TOKENIZER_JSON = "tokenizer.huggingface.json"

_POOLED, _RANK = (1, 2, 3), 4  # llama.cpp's pooling types: mean, first token and last token; a classifier
_SIGNS = (b".pooling_type", b".attention.causal")
_SIGNS_WITHIN = 16 << 20  # bytes, which leaves room for a vocabulary before them


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    kind: Kind
    max_length: int  # tokens
    normalize: bool
    lowercase: bool
    sigmoid: bool
    prompts: Mapping[str, str]
    metadata: Mapping[str, Any] = field(repr=False)


def read_encoder_config(paths: Sequence[Path]) -> EncoderConfig | None:
    """None for a chat model. A GGUF that rabbet did not import is run as llama-server would run it."""
    if not _may_be_encoder(paths[0]) or not (headers := list(filter(None, map(read_header, paths)))):
        return None
    metadata, tensors = headers[0].metadata, {name for header in headers for name in header.tensors}
    architecture = metadata.get("general.architecture")
    pooling = metadata.get(f"{architecture}.pooling_type")
    # Most rerankers name no pooling, and show only by their head.
    reranks = pooling == _RANK or "cls.output.weight" in tensors or ("cls.weight" in tensors and pooling not in _POOLED)
    if not reranks and pooling not in _POOLED:
        return None
    if reranks and not tensors & {"cls.weight", "cls.output.weight"}:
        raise ModelError(f"{paths[0]} is marked as a reranker, but has no head to score with")
    if reranks and architecture == "bert" and "cls.weight" not in tensors:
        raise ModelError(
            f"{paths[0]} was converted without its pooler, so its scores would be wrong: "
            "load the model's original repository, which rabbet imports whole"
        )
    max_length = metadata.get(MAX_LENGTH, metadata.get(f"{architecture}.context_length"))
    if not isinstance(max_length, int) or max_length < 1:
        raise ModelError(f"{paths[0]} does not say how many tokens the model takes")
    return EncoderConfig(
        kind="reranker" if reranks else "embedding",
        max_length=max_length,
        normalize=bool(metadata.get(NORMALIZE, True)),
        lowercase=bool(metadata.get(LOWERCASE)),
        sigmoid=bool(metadata.get(SIGMOID)),
        prompts={key.removeprefix(PROMPT): str(text) for key, text in metadata.items() if key.startswith(PROMPT)},
        metadata=metadata,
    )


def _may_be_encoder(path: Path) -> bool:
    """Spares a chat model's load the parsing of its whole header."""
    with path.open("rb") as file:
        start = file.read(_SIGNS_WITHIN)
    return any(sign in start for sign in _SIGNS)
