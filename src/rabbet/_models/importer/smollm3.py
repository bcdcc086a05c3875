"""The SmolLM3 architecture: a Llama in which every fourth layer has no positional encoding."""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from rabbet._models.importer.decoder import Decoder, read_decoder
from rabbet._models.importer.source import Count, parse_settings, unsupported

_INTERVAL = 4  # llama.cpp takes no other from a GGUF.
# Where transformers has other defaults than for a Llama.
_DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


class _Layers(BaseModel):
    no_rope_layers: list[int] = []  # Despite the name, 1 marks a layer that rotates.
    no_rope_layer_interval: Count = _INTERVAL
    use_sliding_window: bool = False


def read_smollm3(raw: dict[str, Any]) -> Decoder:
    model = replace(read_decoder(_DEFAULTS | raw, ("SmolLM3ForCausalLM",)), architecture="smollm3")
    layers = parse_settings(_Layers, raw)
    numbers = range(1, model.config.num_hidden_layers + 1)
    rotates = layers.no_rope_layers or [number % layers.no_rope_layer_interval for number in numbers]
    if list(map(bool, rotates[: len(numbers)])) != [bool(number % _INTERVAL) for number in numbers]:
        raise unsupported("llama.cpp's SmolLM3 leaves rope out of every fourth layer, and of no other")
    if layers.use_sliding_window or "sliding_attention" in model.config.layer_types:
        raise unsupported("llama.cpp's SmolLM3 has no sliding window")
    if model.config.attention_bias or model.config.mlp_bias:
        raise unsupported("llama.cpp's SmolLM3 has no biases")
    return model
