"""A checkpoint that holds a language model and an image encoder. A SigLIP encoder becomes the GGUF projector."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gguf import GGUFWriter
from pydantic import BaseModel

from rabbet._models.files import CONFIG
from rabbet._models.importer.decoder import require_class
from rabbet._models.importer.source import BrokenFile, Count, LayerCount, Positive, Source, parse_settings, unsupported
from rabbet._models.importer.tensors import Layout, StoredTensor, Tensor, take_tensors

Projector = tuple[GGUFWriter, list[Tensor]]  # Its header and its tensors.

PREPROCESSOR = "preprocessor_config.json"
_PROCESSOR = "processor_config.json"
# transformers has nested these modules in several ways, and a trainer saves whichever it holds.
_TEXT_PREFIX = re.compile(r"^(model\.)?(text|language)_model\.(model\.)?")
_ENCODER_PREFIX = re.compile(r"^(model\.)?(vision_tower\.vision_model|vision_tower|vision_model)\.")
_CONNECTOR = re.compile(r"(model\.)?(connector|multi_modal_projector)\.")


@dataclass(frozen=True)
class Composite:
    text_config: dict[str, Any]
    # From the language model's width and the encoder's tensors. None if the encoder cannot be imported.
    plan_projector: Callable[[int, dict[str, StoredTensor]], Projector] | None = None


class _Config(BaseModel):
    text_config: dict[str, Any]
    architectures: list[str] = []


def text_config(raw: dict[str, Any], model_type: str, *classes: str) -> dict[str, Any]:
    """transformers goes by the inner `model_type`, and ignores the class that is named beside it."""
    config = parse_settings(_Config, raw)
    require_class(config.architectures, classes)
    outer = {key: raw[key] for key in ("bos_token_id", "eos_token_id") if raw.get(key) is not None}
    return {"model_type": model_type} | config.text_config | outer | {"architectures": None}


def split_tensors(stored: dict[str, StoredTensor]) -> tuple[dict[str, StoredTensor], dict[str, StoredTensor]]:
    """The language model's tensors, named as in a plain one, and the projector's."""
    text, vision = {}, {}
    for name, tensor in stored.items():
        if _ENCODER_PREFIX.match(name) or _CONNECTOR.match(name):
            vision[_ENCODER_PREFIX.sub("vision_model.", name).removeprefix("model.")] = tensor
        else:
            text["lm_head.weight" if name.endswith(".lm_head.weight") else _TEXT_PREFIX.sub("model.", name)] = tensor
    return text, vision


class Encoder(BaseModel):
    """The defaults are those of transformers, where the families share them."""

    hidden_size: Count
    intermediate_size: Count = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: Count
    image_size: Count = 224
    patch_size: Count
    layer_norm_eps: Positive = 1e-6
    hidden_act: str = "gelu_pytorch_tanh"


class _Size(BaseModel):
    longest_edge: Count | None = None


class Preprocessor(BaseModel):
    size: _Size = _Size()
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)


class _Processor(BaseModel):
    image_processor: Preprocessor | None = None


def read_encoder(raw: dict[str, Any]) -> Encoder:
    encoder = parse_settings(Encoder, raw)
    if encoder.hidden_act != "gelu_pytorch_tanh":
        raise unsupported(f"its image encoder's activation is {encoder.hidden_act}, not gelu_pytorch_tanh")
    if encoder.hidden_size % encoder.num_attention_heads:
        raise BrokenFile(CONFIG, "the image encoder's width does not divide among its heads")
    if encoder.hidden_size == encoder.intermediate_size:  # mtmd takes that for an old file, and swaps two matrices.
        raise unsupported("its image encoder's feed-forward layers are no wider than the rest")
    return encoder


def read_preprocessor(source: Source) -> Preprocessor:
    """transformers 5 saves it inside the processor's file, and a trainer that was given a tokenizer saves neither."""
    nested = source.settings(_Processor, _PROCESSOR).image_processor
    return nested or source.settings(Preprocessor, PREPROCESSOR)


def plan_tensors(encoder: Encoder, pooling: int, connector: Layout, stored: dict[str, StoredTensor]) -> list[Tensor]:
    if not pooling or encoder.image_size % (encoder.patch_size * pooling):
        raise unsupported("its image tiles do not divide into whole groups of patches")
    layout = connector | _layout(encoder)
    # ggml convolves with the patch embedding and adds the positions, and can do neither when they are quantised.
    return [
        Tensor(layout[name][0], tensor.shape, tensor.blocks(), exact=".embeddings." in name)
        for name, tensor in take_tensors(layout, stored).items()
    ]


def make_header(kind: str, encoder: Encoder, preprocessor: Preprocessor, pooling: int, text_width: int) -> GGUFWriter:
    """`kind` is mtmd's name for it. A square of patches whose edge is `pooling` becomes one token."""
    writer = GGUFWriter(None, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(kind)
    writer.add_vision_projection_dim(text_width)
    writer.add_vision_projector_scale_factor(pooling)
    writer.add_vision_embedding_length(encoder.hidden_size)
    writer.add_vision_feed_forward_length(encoder.intermediate_size)
    writer.add_vision_block_count(encoder.num_hidden_layers)
    writer.add_vision_head_count(encoder.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(encoder.layer_norm_eps)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_size(encoder.image_size)
    writer.add_vision_patch_size(encoder.patch_size)
    writer.add_vision_image_mean(preprocessor.image_mean)
    writer.add_vision_image_std(preprocessor.image_std)
    if preprocessor.size.longest_edge:
        writer.add_vision_preproc_image_size(preprocessor.size.longest_edge)
    return writer


def _layout(encoder: Encoder) -> Layout:
    width, inner, patch = encoder.hidden_size, encoder.intermediate_size, encoder.patch_size
    layer_modules: Layout = {
        "layer_norm1": ("ln1", (width,)),
        "self_attn.q_proj": ("attn_q", (width, width)),
        "self_attn.k_proj": ("attn_k", (width, width)),
        "self_attn.v_proj": ("attn_v", (width, width)),
        "self_attn.out_proj": ("attn_out", (width, width)),
        "layer_norm2": ("ln2", (width,)),
        "mlp.fc1": ("ffn_up", (inner, width)),
        "mlp.fc2": ("ffn_down", (width, inner)),
    }
    modules: Layout = {
        "embeddings.patch_embedding": ("patch_embd", (width, 3, patch, patch)),
        "post_layernorm": ("post_ln", (width,)),
    }
    for layer in range(encoder.num_hidden_layers):
        for module, (gguf_module, shape) in layer_modules.items():
            modules[f"encoder.layers.{layer}.{module}"] = (f"blk.{layer}.{gguf_module}", shape)
    patches = (encoder.image_size // patch) ** 2
    layout: Layout = {"vision_model.embeddings.position_embedding.weight": ("v.position_embd.weight", (patches, width))}
    for module, (gguf_module, shape) in modules.items():
        layout[f"vision_model.{module}.weight"] = (f"v.{gguf_module}.weight", shape)
        layout[f"vision_model.{module}.bias"] = (f"v.{gguf_module}.bias", shape[:1])
    return layout
