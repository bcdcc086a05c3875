"""The Llama architecture: its config.json and its tensors, in GGUF's terms."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from pydantic import BaseModel, Field

from rabbet._models.importer.settings import parse_settings
from rabbet._models.importer.source import CONFIG, Source
from rabbet._models.importer.tensors import Floats, StoredTensor, Tensor

Count = Annotated[int, Field(gt=0, lt=2**31)]
Positive = Annotated[float, Field(gt=0, lt=1e38)]
Layout = dict[str, tuple[str, tuple[int, ...]]]  # Each tensor's GGUF name and shape, by its name in transformers.
_MAX_LAYERS = 512  # llama.cpp aborts beyond this.


class _Config(BaseModel):
    """The defaults are those of transformers."""

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Annotated[int, Field(gt=0, le=_MAX_LAYERS)] = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}
    architectures: list[str] = []
    auto_map: dict[str, Any] = {}
    quantization_config: dict[str, Any] = {}

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


class _Rope(BaseModel):
    rope_type: str = "default"
    rope_theta: Positive = 10000.0
    partial_rotary_factor: float = 1.0
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Count


@dataclass(frozen=True)
class Llama:
    config: _Config
    rope: _Rope
    architecture: str = "llama"  # llama.cpp's name for it


def read_llama(raw: dict[str, Any], source: Source, model_class: str = "LlamaForCausalLM") -> Llama:
    config = parse_settings(_Config, raw, source, CONFIG)
    # Older files keep the base at the top level, and call the kind of scaling "type".
    scaling = config.rope_scaling or config.rope_parameters
    fallbacks = {
        "rope_theta": config.rope_parameters.get("rope_theta", raw.get("rope_theta")),
        "partial_rotary_factor": raw.get("partial_rotary_factor"),
        "rope_type": scaling.get("type"),
        "original_max_position_embeddings": config.max_position_embeddings,
    }
    model = Llama(config, parse_settings(_Rope, fallbacks | scaling, source, CONFIG))
    if obstacle := _obstacle(model, model_class):
        raise source.unsupported(obstacle)
    return model


def add_hyperparameters(writer: GGUFWriter, model: Llama) -> None:
    config = model.config
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(model.rope.rope_theta)
    if model.rope.rope_type == "linear":
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(model.rope.factor)


def plan_tensors(model: Llama, stored: dict[str, StoredTensor], source: Source) -> list[Tensor]:
    """Every tensor of the GGUF. `stored` must hold what the config implies, and nothing else."""
    unused = {name: tensor for name, tensor in stored.items() if not name.endswith(".rotary_emb.inv_freq")}
    if model.config.tie_word_embeddings and "model.embed_tokens.weight" not in unused and "lm_head.weight" in unused:
        unused["model.embed_tokens.weight"] = unused.pop("lm_head.weight")
    planned = []
    layout = _layout(model.config, has_output="lm_head.weight" in unused)
    for name, tensor in take_tensors(layout, unused, source).items():
        is_rotated = ".q_proj." in name or ".k_proj." in name
        blocks = _interleaved_heads(tensor, model.config.head_size) if is_rotated else tensor.blocks()
        planned.append(Tensor(layout[name][0], tensor.shape, blocks))
    if model.rope.rope_type == "llama3":
        divisors = _llama3_frequency_divisors(model.rope, model.config.head_size)
        planned.append(Tensor("rope_freqs.weight", divisors.shape, [divisors]))
    return planned


def take_tensors(layout: Layout, stored: dict[str, StoredTensor], source: Source) -> dict[str, StoredTensor]:
    """The stored tensors in the layout's order, if they are just those that it names."""
    for name, (_, shape) in layout.items():
        if name not in stored:
            raise source.broken("the weights", f"the tensor {name} is missing")
        if (found := stored[name].shape) != shape:
            raise source.broken("the weights", f"{name} has the shape {found}, but {CONFIG} implies {shape}")
    if unknown := stored.keys() - layout.keys():
        raise source.unsupported(f"its architecture has no place for its tensor {min(unknown)}")
    return {name: stored[name] for name in layout}


def _obstacle(model: Llama, model_class: str) -> str | None:
    config, rope = model.config, model.rope
    if config.architectures and model_class.lower() not in map(str.lower, config.architectures):
        return f"its architecture is {config.architectures[0]}, and rabbet imports only {model_class}"
    if "AutoModelForCausalLM" in config.auto_map:
        return "it runs modelling code of its own"
    if config.quantization_config:
        return "its weights are already quantised"
    if config.hidden_act not in ("silu", "swish"):
        return f"its activation is {config.hidden_act}, not silu"
    if config.num_attention_heads % config.kv_heads:
        return f"its {config.num_attention_heads} heads do not divide among {config.kv_heads} key-value heads"
    if rope.partial_rotary_factor != 1 or config.head_size % 2:
        return "it rotates only a part of each attention head"
    if rope.rope_type not in ("default", "linear", "llama3"):
        return f"its rope scaling is {rope.rope_type}, not linear or llama3"
    return None


def _layout(config: _Config, *, has_output: bool) -> Layout:
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
    layer_modules: list[tuple[str, str, tuple[int, ...], bool]] = [
        ("input_layernorm", "attn_norm", (width,), False),
        ("self_attn.q_proj", "attn_q", (queries, width), config.attention_bias),
        ("self_attn.k_proj", "attn_k", (keys, width), config.attention_bias),
        ("self_attn.v_proj", "attn_v", (keys, width), config.attention_bias),
        ("self_attn.o_proj", "attn_output", (width, queries), config.attention_bias),
        ("post_attention_layernorm", "ffn_norm", (width,), False),
        ("mlp.gate_proj", "ffn_gate", (inner, width), config.mlp_bias),
        ("mlp.up_proj", "ffn_up", (inner, width), config.mlp_bias),
        ("mlp.down_proj", "ffn_down", (width, inner), config.mlp_bias),
    ]
    layout: Layout = {"model.embed_tokens.weight": ("token_embd.weight", (config.vocab_size, width))}
    for layer in range(config.num_hidden_layers):
        for module, gguf_module, shape, has_bias in layer_modules:
            layout[f"model.layers.{layer}.{module}.weight"] = (f"blk.{layer}.{gguf_module}.weight", shape)
            if has_bias:
                layout[f"model.layers.{layer}.{module}.bias"] = (f"blk.{layer}.{gguf_module}.bias", shape[:1])
    layout["model.norm.weight"] = ("output_norm.weight", (width,))
    if has_output or not config.tie_word_embeddings:
        layout["lm_head.weight"] = ("output.weight", (config.vocab_size, width))
    return layout


def _interleaved_heads(tensor: StoredTensor, head_size: int) -> Iterator[Floats]:
    """transformers rotates row i of a head with row i + head_size / 2; llama.cpp rotates neighbours."""
    for block in tensor.blocks(row_multiple=head_size):
        halves = block.reshape(len(block) // head_size, 2, head_size // 2, -1)
        yield halves.swapaxes(1, 2).reshape(block.shape)


def _llama3_frequency_divisors(rope: _Rope, head_size: int) -> Floats:
    """Slow rotations are slowed by `factor`, fast ones are kept, and those between are blended."""
    frequencies = rope.rope_theta ** -(np.arange(0, head_size, 2) / head_size)
    turns = frequencies * rope.original_max_position_embeddings / (2 * math.pi)
    kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0.0, 1.0])
    return np.asarray(1 / (kept + (1 - kept) / rope.factor), dtype=np.float32)
