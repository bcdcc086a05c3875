"""BERT, and the families that llama.cpp runs as one: RoBERTa, XLM-RoBERTa, CamemBERT and DistilBERT."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import GGUFWriter
from pydantic import Field

from rabbet._models.importer.decoder import Sizes
from rabbet._models.importer.source import CannotImport, Count, LayerCount, Positive, parse_settings, unsupported
from rabbet._models.importer.tensors import Layout, StoredTensor, Tensor, take_tensors

_ROBERTAS = ("camembert", "roberta", "xlm-roberta")
FAMILIES = ("bert", "distilbert", *_ROBERTAS)

_POSITIONS = "embeddings.position_embeddings.weight"
_PREFIX = re.compile(r"^(bert|distilbert|roberta)\.")
_UNUSED = re.compile(r"(cls|lm_head|pooler|vocab_\w+)\.")  # heads from pretraining
_EXACT = ("position_embd.", "token_types.", "cls.")  # small, and llama.cpp adds the first two as they are
# A layer's modules by their names in a GGUF: BERT's name, and DistilBERT's.
_MODULES = {
    "attn_q": ("attention.self.query", "attention.q_lin"),
    "attn_k": ("attention.self.key", "attention.k_lin"),
    "attn_v": ("attention.self.value", "attention.v_lin"),
    "attn_output": ("attention.output.dense", "attention.out_lin"),
    "attn_output_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "ffn_up": ("intermediate.dense", "ffn.lin1"),
    "ffn_down": ("output.dense", "ffn.lin2"),
    "layer_output_norm": ("output.LayerNorm", "output_layer_norm"),
}
_DISTILBERT_KEYS = {
    "hidden_size": ("dim", 768),
    "intermediate_size": ("hidden_dim", 3072),
    "num_hidden_layers": ("n_layers", 6),
    "num_attention_heads": ("n_heads", 12),
    "hidden_act": ("activation", "gelu"),
}


class _Config(Sizes):
    """The defaults are those of transformers."""

    model_type: str
    vocab_size: Count = 30522
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: Count = 12
    max_position_embeddings: Count = 512
    type_vocab_size: Count = 2
    layer_norm_eps: Positive = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: str = "absolute"
    pad_token_id: int = Field(1, ge=0)
    is_decoder: bool = False


@dataclass(frozen=True)
class Bert:
    config: _Config
    reranks: bool
    architecture = "bert"

    @property
    def first_position(self) -> int:
        """RoBERTa counts from just after its padding token's id."""
        return self.config.pad_token_id + 1 if self.config.model_type in _ROBERTAS else 0

    @property
    def context(self) -> int:
        return self.config.max_position_embeddings - self.first_position

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    def add_hyperparameters(self, writer: GGUFWriter) -> None:
        config = self.config
        config.write(writer, self.context)
        writer.add_layer_norm_eps(config.layer_norm_eps)
        writer.add_causal_attention(False)
        writer.add_token_type_count(config.type_vocab_size)

    def plan_tensors(self, stored: dict[str, StoredTensor]) -> list[Tensor]:
        layout, renamed = self._layout(), {_plain_name(name): tensor for name, tensor in stored.items()}
        used = {name: tensor for name, tensor in renamed.items() if name in layout or not _UNUSED.match(name)}
        taken = take_tensors(layout, used)
        planned = {
            name: Tensor(layout[name][0], tensor.shape, tensor.blocks(), layout[name][0].startswith(_EXACT))
            for name, tensor in taken.items()
        }
        positions = np.concatenate(list(taken[_POSITIONS].blocks()))[self.first_position :]
        planned[_POSITIONS] = replace(planned[_POSITIONS], shape=positions.shape, blocks=[positions])
        return list(planned.values())

    def _layout(self) -> Layout:
        config, is_distilled = self.config, self.config.model_type == "distilbert"
        width, inner = config.hidden_size, config.intermediate_size
        shapes: dict[str, tuple[int, ...]] = {"ffn_up": (inner, width), "ffn_down": (width, inner)}
        modules: Layout = {"embeddings.LayerNorm": ("token_embd_norm", (width,))}
        for layer in range(config.num_hidden_layers):
            for name, stored_names in _MODULES.items():
                module = f"{'transformer' if is_distilled else 'encoder'}.layer.{layer}.{stored_names[is_distilled]}"
                shape = (width,) if name.endswith("norm") else shapes.get(name, (width, width))
                modules[module] = (f"blk.{layer}.{name}", shape)
        if self.reranks:
            is_bert = config.model_type == "bert"
            pooler, classifier = (
                ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
            )
            modules |= {pooler: ("cls", (width, width)), classifier: ("cls.output", (1, width))}
        layout: Layout = {
            "embeddings.word_embeddings.weight": ("token_embd.weight", (config.vocab_size, width)),
            _POSITIONS: ("position_embd.weight", (config.max_position_embeddings, width)),
        }
        if not is_distilled:
            layout["embeddings.token_type_embeddings.weight"] = ("token_types.weight", (config.type_vocab_size, width))
        for module, (name, shape) in modules.items():
            layout |= {f"{module}.weight": (f"{name}.weight", shape), f"{module}.bias": (f"{name}.bias", shape[:1])}
        return layout


def read_bert(raw: dict[str, Any], *, reranks: bool) -> Bert:
    if raw["model_type"] == "distilbert":
        if reranks:
            raise CannotImport("its classifier has a ReLU, which llama.cpp's lacks")
        raw = raw | {name: raw.get(own, default) for name, (own, default) in _DISTILBERT_KEYS.items()}
    model = Bert(config := parse_settings(_Config, raw), reranks)
    if config.hidden_act not in ("gelu", "gelu_new", "gelu_pytorch_tanh"):
        raise unsupported(f"its activation is {config.hidden_act}, not gelu")
    if config.position_embedding_type != "absolute" or config.is_decoder or model.context < 1:
        raise unsupported("llama.cpp's BERT has absolute positions, and attends in both directions")
    if config.hidden_size % config.num_attention_heads:
        raise unsupported(f"its width does not divide among its {config.num_attention_heads} heads")
    return model


def _plain_name(name: str) -> str:
    """Old checkpoints have TensorFlow's names for a norm's weights."""
    return _PREFIX.sub("", name).replace("LayerNorm.gamma", "LayerNorm.weight").replace("Norm.beta", "Norm.bias")
