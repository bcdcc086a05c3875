"""Mistral: a Llama that may have a sliding window. Ministral 3 sharpens its attention as a text grows."""

from dataclasses import replace
from typing import Any

import numpy as np

from rabbet._models.importer.decoder import Decoder, read_decoder, sliding_layers
from rabbet._models.importer.multimodal import Composite, text_config
from rabbet._models.importer.source import Source, unsupported
from rabbet._models.importer.tensors import Tensor

# Where transformers has other defaults than for a Llama.
_DEFAULTS = {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_MINISTRAL3_DEFAULTS = _DEFAULTS | {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
_NO_SINK = -1e4  # A score that takes no share of a softmax, and that float16 holds.


def read_mistral(raw: dict[str, Any]) -> Decoder:
    model = read_decoder(_DEFAULTS | raw, ("MistralForCausalLM", "MinistralForCausalLM"))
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
    model = read_decoder(_MINISTRAL3_DEFAULTS | raw, ("Ministral3ForCausalLM",))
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
