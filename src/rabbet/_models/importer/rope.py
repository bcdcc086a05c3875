"""Rotary position encoding, as transformers 4 and 5 configure it and as a GGUF does."""

import math
from typing import Any

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from pydantic import BaseModel

from rabbet._models.importer.source import Count, Positive, parse_settings, unsupported
from rabbet._models.importer.tensors import Floats


class Rope(BaseModel):
    rope_type: str = "default"
    rope_theta: Positive = 10000.0
    partial_rotary_factor: float = 1.0
    factor: Positive = 1.0
    original_max_position_embeddings: Count
    # llama3
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # yarn
    attention_factor: Positive | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    llama_4_scaling_beta: float = 0.0


class _Versions(BaseModel):
    rope_scaling: dict[str, Any] = {}  # transformers 4
    rope_parameters: dict[str, Any] = {}  # transformers 5


def read_rope(raw: dict[str, Any], positions: int, scalings: tuple[str, ...]) -> Rope:
    """`scalings` are those that llama.cpp has for this architecture."""
    versions = parse_settings(_Versions, raw)
    scaling = versions.rope_scaling or versions.rope_parameters
    # Older files keep the base at the top level, and call the kind of scaling "type".
    fallbacks = {
        "rope_theta": versions.rope_parameters.get("rope_theta") or raw.get("rope_theta"),
        "partial_rotary_factor": raw.get("partial_rotary_factor"),
        "rope_type": scaling.get("type"),
        "original_max_position_embeddings": positions,
    }
    given = {key: value for key, value in scaling.items() if value is not None}
    rope = parse_settings(Rope, fallbacks | given)
    if rope.partial_rotary_factor != 1:
        raise unsupported("it rotates only a part of each attention head")
    if rope.rope_type not in ("default", *scalings):
        known = " or ".join(scalings) or "the default"
        raise unsupported(f"its rope scaling is {rope.rope_type}, not {known}")
    if rope.rope_type != "yarn":
        return rope
    if (rope.beta_fast or 32, rope.beta_slow or 1, rope.truncate) != (32, 1, True):
        raise unsupported("its YaRN scaling has a ramp of its own, and llama.cpp only the usual one")
    if "factor" not in given:
        rope.factor = positions / rope.original_max_position_embeddings
    return rope


def context_length(rope: Rope, positions: int) -> int:
    """Qwen's users turn YaRN on and leave `max_position_embeddings` as it was."""
    stretched = rope.factor * rope.original_max_position_embeddings if rope.rope_type == "yarn" else 0
    return max(positions, min(int(stretched), 2**31 - 1))


def add_rope(writer: GGUFWriter, rope: Rope) -> None:
    writer.add_rope_freq_base(rope.rope_theta)
    if rope.rope_type in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(rope.rope_type))
        writer.add_rope_scaling_factor(rope.factor)
    if rope.rope_type == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope.original_max_position_embeddings)
        # llama.cpp multiplies this by the usual factor.
        writer.add_rope_scaling_attn_factors(_attention_factor(rope) / _mscale(rope, 1))


def llama3_frequency_divisors(rope: Rope, head_size: int) -> Floats:
    """Slow rotations are slowed by `factor`, fast ones are kept, and those between are blended."""
    frequencies = rope.rope_theta ** -(np.arange(0, head_size, 2) / head_size)
    turns = frequencies * rope.original_max_position_embeddings / (2 * math.pi)
    kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0.0, 1.0])
    return np.asarray(1 / (kept + (1 - kept) / rope.factor), dtype=np.float32)


def _attention_factor(rope: Rope) -> float:
    if rope.mscale and rope.mscale_all_dim:
        return rope.attention_factor or _mscale(rope, rope.mscale) / _mscale(rope, rope.mscale_all_dim)
    return rope.attention_factor or _mscale(rope, 1)


def _mscale(rope: Rope, weight: float) -> float:
    return 0.1 * weight * math.log(max(rope.factor, 1)) + 1
