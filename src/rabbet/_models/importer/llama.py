"""The Llama architecture, which the other families are described as changes to."""

from dataclasses import replace
from typing import Any

from rabbet._models.importer.decoder import Decoder, read_decoder


def read_llama(raw: dict[str, Any]) -> Decoder:
    # transformers gives a Llama no window, whatever a converted config still says.
    raw = raw | {"sliding_window": None, "layer_types": None}
    model = read_decoder(raw, ("LlamaForCausalLM",), scalings=("linear", "llama3", "yarn"))
    biases = {"self_attn.": model.config.attention_bias, "mlp.": model.config.mlp_bias}
    return replace(model, biased=tuple(module for module, has_bias in biases.items() if has_bias))
