"""The Idefics3 architecture, which is SmolVLM's: a Llama, and a SigLIP encoder that becomes its projector."""

from dataclasses import dataclass
from typing import Annotated, Any

from gguf import GGUFWriter, VisionProjectorType
from pydantic import BaseModel, Field

from rabbet._models.importer.llama import Count, Layout, Positive, take_tensors
from rabbet._models.importer.settings import parse_settings
from rabbet._models.importer.source import CONFIG, Source
from rabbet._models.importer.tensors import StoredTensor, Tensor

MODEL_TYPE = "idefics3"
_PREPROCESSOR = "preprocessor_config.json"
_TEXT, _ENCODER = "model.text_model.", "model.vision_model."
_CONNECTOR = "model.connector.modality_projection.proj.weight"


class _Encoder(BaseModel):
    """The defaults are those of transformers."""

    hidden_size: Count = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Annotated[int, Field(gt=0, le=512)] = 12
    num_attention_heads: Count = 16
    image_size: Count = 224
    patch_size: Count = 32
    layer_norm_eps: Positive = 1e-6
    hidden_act: str = "gelu_pytorch_tanh"


class _Config(BaseModel):
    text_config: dict[str, Any]
    vision_config: _Encoder
    scale_factor: Count = 2
    tie_word_embeddings: bool = False


class _Size(BaseModel):
    longest_edge: Count


class _Preprocessor(BaseModel):
    size: _Size
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)


@dataclass(frozen=True)
class Idefics:
    config: _Config
    preprocessor: _Preprocessor

    @property
    def llama_config(self) -> dict[str, Any]:
        """transformers goes by the inner `model_type`, and ignores the class that is named beside it."""
        outer = {"architectures": None, "tie_word_embeddings": self.config.tie_word_embeddings}
        return {"model_type": "llama"} | self.config.text_config | outer


def read_idefics(raw: dict[str, Any], source: Source) -> Idefics:
    config = parse_settings(_Config, raw, source, CONFIG)
    encoder = config.vision_config
    if encoder.hidden_act != "gelu_pytorch_tanh":
        raise source.unsupported(f"its image encoder's activation is {encoder.hidden_act}, not gelu_pytorch_tanh")
    if encoder.hidden_size % encoder.num_attention_heads:
        raise source.broken(CONFIG, "the image encoder's width does not divide among its heads")
    if encoder.hidden_size == encoder.intermediate_size:  # mtmd takes that for an old file, and swaps two matrices.
        raise source.unsupported("its image encoder's feed-forward layers are no wider than the rest")
    if encoder.image_size % (encoder.patch_size * config.scale_factor):
        raise source.unsupported("its image tiles do not divide into whole groups of patches")
    return Idefics(config, parse_settings(_Preprocessor, source.json(_PREPROCESSOR), source, _PREPROCESSOR))


def split_tensors(stored: dict[str, StoredTensor]) -> tuple[dict[str, StoredTensor], dict[str, StoredTensor]]:
    """The Llama's tensors, named as in a plain one, and the projector's."""
    vision = {name: tensor for name, tensor in stored.items() if name.startswith(_ENCODER) or name == _CONNECTOR}
    return {name.replace(_TEXT, "model."): tensor for name, tensor in stored.items() if name not in vision}, vision


def describe_projector(model: Idefics, text_width: int, writer: GGUFWriter) -> None:
    encoder = model.config.vision_config
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(text_width)
    writer.add_vision_projector_scale_factor(model.config.scale_factor)
    writer.add_vision_embedding_length(encoder.hidden_size)
    writer.add_vision_feed_forward_length(encoder.intermediate_size)
    writer.add_vision_block_count(encoder.num_hidden_layers)
    writer.add_vision_head_count(encoder.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(encoder.layer_norm_eps)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_size(encoder.image_size)
    writer.add_vision_patch_size(encoder.patch_size)
    writer.add_vision_preproc_image_size(model.preprocessor.size.longest_edge)
    writer.add_vision_image_mean(model.preprocessor.image_mean)
    writer.add_vision_image_std(model.preprocessor.image_std)


def plan_projector(model: Idefics, text_width: int, stored: dict[str, StoredTensor], source: Source) -> list[Tensor]:
    layout = _layout(model.config, text_width)
    # ggml convolves with the patch embedding and adds the positions, and can do neither when they are quantised.
    return [
        Tensor(layout[name][0], tensor.shape, tensor.blocks(), exact=".embeddings." in name)
        for name, tensor in take_tensors(layout, stored, source).items()
    ]


def _layout(config: _Config, text_width: int) -> Layout:
    encoder = config.vision_config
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
    layout: Layout = {
        _CONNECTOR: ("mm.model.fc.weight", (text_width, width * config.scale_factor**2)),
        f"{_ENCODER}embeddings.position_embedding.weight": ("v.position_embd.weight", (patches, width)),
    }
    for module, (gguf_module, shape) in modules.items():
        layout[f"{_ENCODER}{module}.weight"] = (f"v.{gguf_module}.weight", shape)
        layout[f"{_ENCODER}{module}.bias"] = (f"v.{gguf_module}.bias", shape[:1])
    return layout
