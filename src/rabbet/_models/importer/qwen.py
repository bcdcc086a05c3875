"""Qwen2, which is also Qwen2.5, biases queries, keys and values. Qwen3 normalises queries and keys instead."""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from rabbet._models.importer.decoder import Decoder, read_decoder, sliding_layers
from rabbet._models.importer.source import parse_settings, unsupported

# Where transformers has other defaults than for a Llama.
_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


class _Window(BaseModel):
    use_sliding_window: bool = False
    max_window_layers: int = 28  # Despite the name, the layers before this one have no window.


def read_qwen2(raw: dict[str, Any]) -> Decoder:
    model = _read(raw, "Qwen2")
    if model.config.head_size * model.config.num_attention_heads != model.config.hidden_size:
        raise unsupported("llama.cpp's Qwen2 has no head_dim of its own")
    return replace(model, biased=("self_attn.q", "self_attn.k", "self_attn.v"))


def read_qwen3(raw: dict[str, Any]) -> Decoder:
    model = _read({"head_dim": 128} | raw, "Qwen3")
    if model.config.attention_bias:
        raise unsupported("llama.cpp's Qwen3 has no biases")
    return replace(model, head_norms=True)


def _read(raw: dict[str, Any], family: str) -> Decoder:
    window = parse_settings(_Window, raw)
    # Most files name a window, and leave it switched off.
    raw = raw if window.use_sliding_window else raw | {"sliding_window": None}
    model = read_decoder(_DEFAULTS | raw, (f"{family}ForCausalLM",))
    if model.outgrows_window and sliding_layers(model.config, lambda layer: layer >= window.max_window_layers):
        raise unsupported(f"llama.cpp's {family} has no sliding window")
    return replace(model, architecture=family.lower(), rotates_neighbours=False)
