"""Tiny models with a multi-token prediction head: a random one, or one that is made to be always right."""

from functools import partial

import gguf
import numpy as np
from support import tiny_layers as layers
from support.tiny_layers import HEAD, HEADS, WIDTH
from support.tiny_models import M_ROPE, write_layers

LETTERS = list(b"abcdefghijklmnopqrstuvwxyz")
_BLOCKS = ["blk.0", "blk.1", "blk.2"]  # the last is the head, which is built like the one before it
_OUTPUTS = ("attn_output", "ssm_out", "ffn_down")  # how the names begin of all that a layer adds to a hidden state


def write_with_head(kind, folder, head="random"):
    """A head that "mirrors" the model repeats its only layer, so it is right only with the same cache and positions.

    One that "counts" is right only with the hidden state of the token before: it is blind to tokens.
    """
    architecture, add_layers = WITH_HEADS[kind]
    path = write_layers(folder / f"{kind}-{head}.gguf", architecture, partial(_with_head, add_layers))
    tensors = {each.name.removesuffix(".weight"): each.data for each in gguf.GGUFReader(path, "r+").tensors}
    {"random": lambda _: None, "mirrors": _mirror, "counts": _count}[head](tensors)
    return path


def _mirror(tensors):
    _silence(tensors, "blk.0")
    for name, values in tensors.items():
        if name.startswith("blk.1."):
            tensors[name.replace("blk.1", "blk.2")][:] = values
    embeddings = tensors["token_embd"]
    embeddings /= np.sqrt((embeddings**2).mean(axis=1, keepdims=True))  # as the head norms them
    tensors["blk.2.nextn.eh_proj"][:] = np.eye(WIDTH, 2 * WIDTH)


def _count(tensors):
    """The model goes through the alphabet, and its hidden state names the letter that it has read."""
    for block in _BLOCKS:
        _silence(tensors, block)
    codes = np.eye(len(LETTERS), WIDTH)
    tensors["token_embd"][:], tensors["output"][:] = codes[-1], 0
    tensors["token_embd"][LETTERS], tensors["output"][LETTERS] = codes, 4 * np.roll(codes, 1, axis=0)
    tensors["blk.2.nextn.eh_proj"][:] = np.hstack([np.zeros((WIDTH, WIDTH)), np.roll(codes, -1, axis=0).T @ codes])


def _silence(tensors, block):
    for name, values in tensors.items():
        if name.startswith(tuple(f"{block}.{output}" for output in _OUTPUTS)):
            values[:] = 0


def _with_head(add_layers, writer):
    writer.keys(block_count=len(_BLOCKS), nextn_predict_layers=1)
    writer.add_head_count(HEADS)
    add_layers(writer)
    writer.matrix("blk.2.nextn.eh_proj", WIDTH, 2 * WIDTH)
    for name in ("enorm", "hnorm"):
        writer.norm(f"blk.2.nextn.{name}")


def _qwen35(writer, *, mixture=False):
    writer.keys(full_attention_interval=2)
    writer.keys("rope", dimension_sections=M_ROPE)
    writer.keys("ssm", conv_kernel=layers.CONVOLUTION, inner_size=WIDTH, state_size=HEAD)
    writer.keys("ssm", time_step_rank=HEADS, group_count=HEADS)
    layers.gated_delta_net(writer, _BLOCKS[0])
    for block in _BLOCKS[1:]:
        layers.attention(writer, block, normed=True, gated=True)
    if mixture:
        layers.expert_keys(writer)
    for block in _BLOCKS:
        if mixture:
            layers.experts(writer, block, norm="post_attention_norm", shared=True)
            writer.matrix(f"{block}.ffn_gate_inp_shexp", WIDTH)
        else:
            layers.feed_forward(writer, block, norm="post_attention_norm")


def _deepseek2(writer):
    writer.add_head_count_kv(1)
    layers.latent_keys(writer, rotated=HEAD)
    layers.expert_keys(writer, expert_shared_count=1, expert_gating_func=2)
    for block in _BLOCKS:
        layers.latent_attention(writer, block, rotated=HEAD)
        layers.experts(writer, block, shared=True)


def _glm4_moe(writer):
    layers.expert_keys(writer, expert_shared_count=1)
    for block in _BLOCKS:
        layers.attention(writer, block, normed=True)
        layers.experts(writer, block, norm="post_attention_norm", shared=True, balanced=True)


WITH_HEADS = {
    "qwen3.5": ("qwen35", _qwen35),
    "qwen3.5-moe": ("qwen35moe", partial(_qwen35, mixture=True)),
    "deepseek2": ("deepseek2", _deepseek2),
    "glm4-moe": ("glm4moe", _glm4_moe),
}
