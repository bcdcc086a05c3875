"""Llama, and the families that differ from it only a little: Mistral, Qwen and SmolLM3."""

from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import BaseModel

from rabbet._models.importer.decoder import Decoder, read_decoder, sliding_layers
from rabbet._models.importer.multimodal import Composite, text_config
from rabbet._models.importer.source import Count, Source, parse_settings, unsupported
from rabbet._models.importer.tensors import Tensor

_NO_SINK = -1e4  # A score that takes no share of a softmax, and that float16 holds.
_NO_ROPE_INTERVAL = 4  # SmolLM3's. llama.cpp takes no other from a GGUF.

# Where transformers has other defaults than for a Llama.
_MISTRAL = {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_MINISTRAL3 = _MISTRAL | {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
_QWEN = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}
_SMOLLM3 = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


def read_llama(raw: dict[str, Any]) -> Decoder:
    # transformers gives a Llama no window, whatever a converted config still says.
    raw = raw | {"sliding_window": None, "layer_types": None}
    model = read_decoder(raw, ("LlamaForCausalLM",), scalings=("linear", "llama3", "yarn"))
    biases = {"self_attn.": model.config.attention_bias, "mlp.": model.config.mlp_bias}
    return replace(model, biased=tuple(module for module, has_bias in biases.items() if has_bias))


def read_mistral(raw: dict[str, Any]) -> Decoder:
    """It may have a sliding window."""
    model = read_decoder(_MISTRAL | raw, ("MistralForCausalLM", "MinistralForCausalLM"))
    if not (model.outgrows_window and (sliding := sliding_layers(model.config, lambda _layer: True))):
        return model
    # llama.cpp's Llama has no window. Its windowed Granite, with no scales and no sinks, is a Llama that has one.
    sinks = np.full(model.config.num_attention_heads, _NO_SINK, np.float32)
    names = (f"blk.{layer}.attn_sinks.weight" for layer in range(len(sliding)))
    return replace(
        model,
        architecture="granite_swa",
        sliding=sliding,
        extra_tensors=tuple(Tensor(name, sinks.shape, [sinks]) for name in names),
        add_extra_keys=lambda writer: writer.add_logit_scale(1.0),
    )


def read_ministral3(raw: dict[str, Any]) -> Decoder:
    """Its attention scores are scaled up with the position."""
    model = read_decoder(_MINISTRAL3 | raw, ("Ministral3ForCausalLM",))
    if model.rope.rope_type != "yarn" or model.outgrows_window:
        raise unsupported("llama.cpp's Ministral 3 has YaRN scaling and no sliding window")
    return replace(
        model,
        architecture="mistral3",
        add_extra_keys=lambda writer: writer.add_attn_temperature_scale(model.rope.llama_4_scaling_beta),
    )


def read_mistral3(raw: dict[str, Any], _source: Source) -> Composite:
    """Mistral Small 3.1 and Ministral 3, without their Pixtral image encoder."""
    text = text_config(raw, "mistral", "Mistral3ForConditionalGeneration")
    return Composite(text | {"tie_word_embeddings": True})  # A head that is stored is used all the same.


class _QwenWindow(BaseModel):
    use_sliding_window: bool = False
    max_window_layers: int = 28  # Despite the name, the layers before this one have no window.


def read_qwen2(raw: dict[str, Any]) -> Decoder:
    """Qwen2.5 too."""
    model = _read_qwen(raw, "Qwen2")
    if model.config.head_size * model.config.num_attention_heads != model.config.hidden_size:
        raise unsupported("llama.cpp's Qwen2 has no head_dim of its own")
    return replace(model, biased=("self_attn.q", "self_attn.k", "self_attn.v"))


def read_qwen3(raw: dict[str, Any]) -> Decoder:
    model = _read_qwen({"head_dim": 128} | raw, "Qwen3")
    if model.config.attention_bias:
        raise unsupported("llama.cpp's Qwen3 has no biases")
    return replace(model, head_norms=True)


def _read_qwen(raw: dict[str, Any], family: str) -> Decoder:
    window = parse_settings(_QwenWindow, raw)
    # Most files name a window, and leave it switched off.
    raw = raw if window.use_sliding_window else raw | {"sliding_window": None}
    model = read_decoder(_QWEN | raw, (f"{family}ForCausalLM",))
    if model.outgrows_window and sliding_layers(model.config, lambda layer: layer >= window.max_window_layers):
        raise unsupported(f"llama.cpp's {family} has no sliding window")
    return replace(model, architecture=family.lower(), rotates_neighbours=False)


class _SmolLayers(BaseModel):
    no_rope_layers: list[int] = []  # Despite the name, 1 marks a layer that rotates.
    no_rope_layer_interval: Count = _NO_ROPE_INTERVAL
    use_sliding_window: bool = False


def read_smollm3(raw: dict[str, Any]) -> Decoder:
    model = replace(read_decoder(_SMOLLM3 | raw, ("SmolLM3ForCausalLM",)), architecture="smollm3")
    layers = parse_settings(_SmolLayers, raw)
    numbers = range(1, model.config.num_hidden_layers + 1)
    rotates = layers.no_rope_layers or [number % layers.no_rope_layer_interval for number in numbers]
    if list(map(bool, rotates[: len(numbers)])) != [bool(number % _NO_ROPE_INTERVAL) for number in numbers]:
        raise unsupported("llama.cpp's SmolLM3 leaves rope out of every fourth layer, and of no other")
    if layers.use_sliding_window or "sliding_attention" in model.config.layer_types:
        raise unsupported("llama.cpp's SmolLM3 has no sliding window")
    if model.config.attention_bias or model.config.mlp_bias:
        raise unsupported("llama.cpp's SmolLM3 has no biases")
    return model
