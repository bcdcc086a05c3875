"""Gemma 3: four norms to a layer, and most layers with a window and a rope of their own. The larger take images."""

import math
from dataclasses import replace
from typing import Any

from gguf import GGUFWriter, VisionProjectorType
from pydantic import BaseModel

from rabbet._models.importer import multimodal
from rabbet._models.importer.decoder import Config, Decoder, read_decoder, sliding_layers
from rabbet._models.importer.multimodal import Composite, text_config
from rabbet._models.importer.rope import read_rope
from rabbet._models.importer.source import Count, Positive, Source, parse_settings, unsupported
from rabbet._models.importer.tensors import Floats, Layout, StoredTensor, Tensor

_ACTIVATION = "gelu_pytorch_tanh"
# Those of transformers. The 4B model's own config.json leaves out most of these.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
}
_ENCODER_DEFAULTS = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
_NORMS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_LAYERS_OF_27B = 62
_PROJECTION = "multi_modal_projector.mm_input_projection_weight"
_PROJECTOR_NORM = "multi_modal_projector.mm_soft_emb_norm.weight"


class _Ropes(BaseModel):
    """As transformers 5 writes them."""

    full_attention: dict[str, Any] | None = None
    sliding_attention: dict[str, Any] | None = None


class _Text(BaseModel):
    hidden_activation: str = _ACTIVATION
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Count = 6
    rope_local_base_freq: Positive = 10000.0
    rope_parameters: _Ropes = _Ropes()
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool = False


class _Vision(BaseModel):
    vision_config: dict[str, Any] = {}
    mm_tokens_per_image: Count = 256


def read_gemma3_text(raw: dict[str, Any]) -> Decoder:
    text = parse_settings(_Text, raw)
    ropes = text.rope_parameters
    raw = _DEFAULTS | raw | {"hidden_act": text.hidden_activation, "rope_parameters": ropes.full_attention}
    model = read_decoder(raw, ("Gemma3ForCausalLM",), scalings=("linear",), activations=(_ACTIVATION,))
    local = {"rope_theta": text.rope_local_base_freq, "rope_parameters": ropes.sliding_attention}
    local_base = read_rope(local, model.context, scalings=()).rope_theta
    if model.config.attention_bias or text.use_bidirectional_attention:
        raise unsupported("llama.cpp's Gemma 3 has no biases, and attends only to what came before")
    query_scale = math.sqrt(_assumed_attention_scalar(model.config) / text.query_pre_attn_scalar)

    def edit_norm(name: str, values: Floats) -> Floats:
        """Gemma stores a norm's weights less one."""
        return (values + 1) * (query_scale if ".q_norm." in name else 1)

    def add_extra_keys(writer: GGUFWriter) -> None:
        writer.add_rope_freq_base_swa(local_base)
        if text.final_logit_softcapping:
            writer.add_final_logit_softcapping(text.final_logit_softcapping)

    return replace(
        model,
        architecture="gemma3",
        norms=_NORMS,
        head_norms=True,
        rotates_neighbours=False,
        sliding=sliding_layers(model.config, lambda layer: bool((layer + 1) % text.sliding_window_pattern)),
        edit_norm=edit_norm,
        add_extra_keys=add_extra_keys,
    )


def read_gemma3(raw: dict[str, Any], source: Source) -> Composite:
    text = text_config(raw, "gemma3_text", "Gemma3ForConditionalGeneration", "Gemma3ForCausalLM")
    vision = parse_settings(_Vision, raw)

    def plan_projector(text_width: int, stored: dict[str, StoredTensor]) -> multimodal.Projector:
        encoder = multimodal.read_encoder(_ENCODER_DEFAULTS | vision.vision_config)
        pooling = encoder.image_size // encoder.patch_size // math.isqrt(vision.mm_tokens_per_image)
        connector: Layout = {
            _PROJECTOR_NORM: ("mm.soft_emb_norm.weight", (encoder.hidden_size,)),
            _PROJECTION: ("mm.input_projection.weight", (encoder.hidden_size, text_width)),
        }
        # Only SigLIP's own classifier uses its pooling head.
        stored = {name: tensor for name, tensor in stored.items() if not name.startswith("vision_model.head.")}
        tensors = [_for_mtmd(tensor) for tensor in multimodal.plan_tensors(encoder, pooling, connector, stored)]
        pixels = multimodal.read_preprocessor(source)
        return multimodal.make_header(VisionProjectorType.GEMMA3, encoder, pixels, pooling, text_width), tensors

    # transformers caps the logits of the text-only class alone.
    return Composite(text | {"final_logit_softcapping": None}, plan_projector)


def _assumed_attention_scalar(config: Config) -> int:
    """llama.cpp reads no `query_pre_attn_scalar`: it detects the 27B model, which has another, by its depth."""
    is_27b = config.num_hidden_layers == _LAYERS_OF_27B
    return config.hidden_size // config.num_attention_heads if is_27b else config.head_size


def _for_mtmd(tensor: Tensor) -> Tensor:
    if tensor.name == "mm.soft_emb_norm.weight":
        return replace(tensor, blocks=(block + 1 for block in tensor.blocks))
    # The projection is transposed in use, which a quantised matrix cannot be.
    return replace(tensor, exact=True) if tensor.name == "mm.input_projection.weight" else tensor
