"""What the families share: a stack of attention and gated feed-forward layers, in GGUF's terms."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from gguf import GGUFWriter
from pydantic import BaseModel

from rabbet._models.files import CONFIG
from rabbet._models.importer.rope import Rope, add_rope, context_length, llama3_frequency_divisors, read_rope
from rabbet._models.importer.source import BrokenFile, Count, LayerCount, Positive, parse_settings, unsupported
from rabbet._models.importer.tensors import Floats, Layout, StoredTensor, Tensor, take_tensors

_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}


class Sizes(BaseModel):
    """What every transformer's config has. Each family has defaults of its own."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: LayerCount
    num_attention_heads: Count

    def write(self, writer: GGUFWriter, context: int) -> None:
        writer.add_vocab_size(self.vocab_size)
        writer.add_context_length(context)
        writer.add_embedding_length(self.hidden_size)
        writer.add_feed_forward_length(self.intermediate_size)
        writer.add_block_count(self.num_hidden_layers)
        writer.add_head_count(self.num_attention_heads)


class Config(Sizes):
    """The defaults are those of a Llama in transformers."""

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: LayerCount = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Count | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] = []
    architectures: list[str] = []
    auto_map: dict[str, Any] = {}

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


@dataclass(frozen=True)
class Decoder:
    """The defaults are a Llama's."""

    config: Config
    rope: Rope
    architecture: str = "llama"  # llama.cpp's name for it
    norms: Mapping[str, str] = field(default_factory=lambda: _NORMS)  # A layer's, with their names in a GGUF.
    head_norms: bool = False  # Whether queries and keys are normalised.
    biased: tuple[str, ...] = ()  # How the names of the modules with a bias begin.
    rotates_neighbours: bool = True  # As llama.cpp does for a Llama; transformers rotates a head's two halves.
    sliding: tuple[bool, ...] = ()  # Which layers see only a window; empty if none does.
    edit_norm: Callable[[str, Floats], Floats] = lambda _name, values: values
    extra_tensors: tuple[Tensor, ...] = ()
    add_extra_keys: Callable[[GGUFWriter], None] = lambda _writer: None

    @property
    def context(self) -> int:
        return context_length(self.rope, self.config.max_position_embeddings)

    @property
    def outgrows_window(self) -> bool:
        return (self.config.sliding_window or self.context) < self.context


def read_decoder(
    raw: dict[str, Any],
    classes: tuple[str, ...],
    *,
    scalings: tuple[str, ...] = ("linear", "yarn"),
    activations: tuple[str, ...] = ("silu", "swish"),
) -> Decoder:
    config = parse_settings(Config, raw)
    require_class(config.architectures, classes)
    if "AutoModelForCausalLM" in config.auto_map:
        raise unsupported("it runs modelling code of its own")
    if config.hidden_act not in activations:
        raise unsupported(f"its activation is {config.hidden_act}, not {activations[0]}")
    if (heads := config.num_attention_heads) % config.kv_heads:
        raise unsupported(f"its {heads} heads do not divide among {config.kv_heads} key-value heads")
    if config.head_size % 2:
        raise unsupported("it rotates only a part of each attention head")
    return Decoder(config, read_rope(raw, config.max_position_embeddings, scalings))


def require_class(architectures: list[str], classes: tuple[str, ...]) -> None:
    if architectures and not set(map(str.lower, classes)) & set(map(str.lower, architectures)):
        raise unsupported(f"its architecture is {architectures[0]}, and rabbet imports only {classes[0]}")


def sliding_layers(config: Config, by_default: Callable[[int], bool]) -> tuple[bool, ...]:
    """`by_default` says whether a layer has a window, in files from before `layer_types`."""
    if config.sliding_window is None:
        return ()
    sliding = [kind == "sliding_attention" for kind in config.layer_types]
    if sliding and len(sliding) != config.num_hidden_layers:
        raise BrokenFile(CONFIG, f"layer_types lists {len(sliding)} layers, not {config.num_hidden_layers}")
    sliding = sliding or [by_default(layer) for layer in range(config.num_hidden_layers)]
    return tuple(sliding) if any(sliding) else ()


def add_hyperparameters(writer: GGUFWriter, model: Decoder) -> None:
    config = model.config
    config.write(writer, model.context)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_size)
    add_rope(writer, model.rope)
    if model.sliding:
        writer.add_sliding_window(config.sliding_window or model.context)
        writer.add_sliding_window_pattern(list(model.sliding))
    model.add_extra_keys(writer)


def plan_tensors(model: Decoder, stored: dict[str, StoredTensor]) -> list[Tensor]:
    """Every tensor of the GGUF. `stored` must hold what the config implies, and nothing else."""
    stored = {name: tensor for name, tensor in stored.items() if not name.endswith(".rotary_emb.inv_freq")}
    tied = model.config.tie_word_embeddings
    # Tied embeddings are stored under either name, or both. A head that was trained apart since is kept.
    if tied and _HEAD in stored and _same(stored.setdefault(_EMBEDDINGS, stored[_HEAD]), stored[_HEAD]):
        del stored[_HEAD]
    layout = tensor_layout(model, has_output=_HEAD in stored or not tied)
    planned = [
        Tensor(layout[name][0], tensor.shape, converted_blocks(model, name, tensor))
        for name, tensor in take_tensors(layout, stored).items()
    ]
    if model.rope.rope_type == "llama3":
        divisors = llama3_frequency_divisors(model.rope, model.config.head_size)
        planned.append(Tensor("rope_freqs.weight", divisors.shape, [divisors]))
    return [*planned, *model.extra_tensors]


def _same(one: StoredTensor, other: StoredTensor) -> bool:
    if one.shape != other.shape or len(one.shape) != 2 or not all(one.shape):
        return False
    return one is other or all(map(np.array_equal, one.blocks(), other.blocks()))


def tensor_layout(model: Decoder, *, has_output: bool) -> Layout:
    config = model.config
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
    modules: Layout = {module: (name, (width,)) for module, name in model.norms.items()}
    modules |= {
        "self_attn.q_proj": ("attn_q", (queries, width)),
        "self_attn.k_proj": ("attn_k", (keys, width)),
        "self_attn.v_proj": ("attn_v", (keys, width)),
        "self_attn.o_proj": ("attn_output", (width, queries)),
        "mlp.gate_proj": ("ffn_gate", (inner, width)),
        "mlp.up_proj": ("ffn_up", (inner, width)),
        "mlp.down_proj": ("ffn_down", (width, inner)),
    }
    if model.head_norms:
        modules |= {f"self_attn.{side}_norm": (f"attn_{side}_norm", (config.head_size,)) for side in "qk"}
    layout: Layout = {_EMBEDDINGS: ("token_embd.weight", (config.vocab_size, width))}
    for layer in range(config.num_hidden_layers):
        for module, (name, shape) in modules.items():
            layout[f"model.layers.{layer}.{module}.weight"] = (f"blk.{layer}.{name}.weight", shape)
            if module.startswith(model.biased):
                layout[f"model.layers.{layer}.{module}.bias"] = (f"blk.{layer}.{name}.bias", shape[:1])
    layout["model.norm.weight"] = ("output_norm.weight", (width,))
    if has_output:
        layout[_HEAD] = ("output.weight", (config.vocab_size, width))
    return layout


def converted_blocks(model: Decoder, name: str, tensor: StoredTensor) -> Iterator[Floats]:
    if name.endswith("norm.weight"):
        return (model.edit_norm(name, block) for block in tensor.blocks())
    if model.rotates_neighbours and (".q_proj." in name or ".k_proj." in name):
        return _interleaved_heads(tensor, model.config.head_size)
    return tensor.blocks()


def _interleaved_heads(tensor: StoredTensor, head_size: int) -> Iterator[Floats]:
    """Puts row i of a head beside row i + head_size / 2."""
    for block in tensor.blocks(row_multiple=head_size):
        halves = block.reshape(len(block) // head_size, 2, head_size // 2, -1)
        yield halves.swapaxes(1, 2).reshape(block.shape)
