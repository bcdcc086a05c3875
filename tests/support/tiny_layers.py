"""The layers that tiny models are made of, with random weights, under llama.cpp's names."""

import gguf
import numpy as np

WIDTH, HEADS = 32, 2
HEAD = WIDTH // HEADS
EXPERTS = 2  # all of which are used, so that no rounding can change the choice
RANK = 32  # of latent attention
INDEX_HEADS, INDEX_HEAD, INDEXED = 8, 64, 256  # sparse attention picks that many tokens
CONVOLUTION = 4
STREAMS = 4  # of hyper-connections
_LOUD = 4  # An average over thousands of tokens is small, so attention's output is made large.


class Writer(gguf.GGUFWriter):
    def __init__(self, path, architecture):
        super().__init__(path, architecture)
        self.random = np.random.default_rng(0)

    def keys(self, section="", **values):
        """The architecture's own numbers. The gguf package has no method for the newest."""
        for name, value in values.items():
            add = {bool: self.add_bool, int: self.add_uint32, float: self.add_float32, list: self.add_array}
            add[type(value)](".".join(filter(None, [self.arch, section, name])), value)

    def put(self, name, values):
        self.add_tensor(name, np.asarray(values, np.float32))

    def matrix(self, name, *shape, gain=1.0):
        """At a gain of 1, the output is as large as the input, so every layer has a say in the logits."""
        self.put(f"{name}.weight", self.random.normal(0, gain / np.sqrt(shape[-1]), shape))

    def norm(self, name, size=WIDTH, gain=1.0):
        self.put(f"{name}.weight", np.full(size, gain))

    def bias(self, name, *shape):
        self.put(f"{name}.bias", np.zeros(shape))


def attention(writer, block, *, normed=False, gated=False, head=HEAD, own_cache=True, sharpness=1.0):
    writer.norm(f"{block}.attn_norm")
    writer.matrix(f"{block}.attn_q", HEADS * head * (1 + gated), WIDTH)
    for name in "kv" * own_cache:
        writer.matrix(f"{block}.attn_{name}", HEADS * head, WIDTH)
    writer.matrix(f"{block}.attn_output", WIDTH, HEADS * head, gain=_LOUD)
    if normed:
        writer.norm(f"{block}.attn_q_norm", head, sharpness)
    if normed and own_cache:
        writer.norm(f"{block}.attn_k_norm", head)


def latent_keys(writer, *, rotated):
    writer.keys("attention", q_lora_rank=RANK, kv_lora_rank=RANK, key_length=RANK + rotated, value_length=RANK)
    writer.keys("attention", key_length_mla=HEAD + rotated, value_length_mla=HEAD)
    writer.keys("rope", dimension_count=rotated)


def latent_attention(writer, block, *, rotated):
    _latent_query(writer, block, HEAD + rotated)
    writer.matrix(f"{block}.attn_kv_a_mqa", RANK + rotated, WIDTH)
    writer.norm(f"{block}.attn_kv_a_norm", RANK)
    writer.matrix(f"{block}.attn_k_b", HEADS, RANK, HEAD)
    writer.matrix(f"{block}.attn_v_b", HEADS, HEAD, RANK)
    writer.matrix(f"{block}.attn_output", WIDTH, WIDTH, gain=_LOUD)


def compressed_attention(writer, block, ratio):
    """A window of single tokens, and before it one entry for every `ratio` of them."""
    _latent_query(writer, block, RANK)
    writer.matrix(f"{block}.attn_sinks", HEADS)
    writer.matrix(f"{block}.attn_kv", RANK, WIDTH)
    writer.norm(f"{block}.attn_kv_a_norm", RANK)
    writer.matrix(f"{block}.attn_output_a", HEADS * RANK, RANK)
    writer.matrix(f"{block}.attn_output_b", WIDTH, HEADS * RANK, gain=_LOUD)
    if ratio:
        _compressor(writer, f"{block}.attn_compressor", RANK, ratio)
    if ratio == 4:
        _compressor(writer, f"{block}.indexer_compressor", INDEX_HEAD, ratio)
        _index_query(writer, block)


def indexer_keys(writer, *, heads=INDEX_HEADS, top_k=INDEXED):
    writer.keys("attention.indexer", head_count=heads, key_length=INDEX_HEAD, top_k=top_k)


def indexer(writer, block):
    _index_query(writer, block)
    writer.matrix(f"{block}.indexer.attn_k", INDEX_HEAD, WIDTH)
    writer.norm(f"{block}.indexer.k_norm", INDEX_HEAD)
    writer.bias(f"{block}.indexer.k_norm", INDEX_HEAD)


def gated_delta_net(writer, block):
    writer.matrix(f"{block}.attn_qkv", 3 * WIDTH, WIDTH)
    writer.matrix(f"{block}.attn_gate", WIDTH, WIDTH)
    writer.matrix(f"{block}.ssm_conv1d", 3 * WIDTH, CONVOLUTION)
    writer.matrix(f"{block}.ssm_alpha", HEADS, WIDTH)
    writer.bias(f"{block}.ssm_dt", HEADS)
    writer.matrix(f"{block}.ssm_out", WIDTH, WIDTH)
    _delta_rule(writer, block)


def kimi_delta_attention(writer, block):
    for name in "qkv":
        writer.matrix(f"{block}.attn_{name}", WIDTH, WIDTH)
        writer.matrix(f"{block}.ssm_conv1d_{name}", WIDTH, 1, CONVOLUTION)
    for name in "fg":
        writer.matrix(f"{block}.ssm_{name}_a", HEAD, WIDTH)
        writer.matrix(f"{block}.ssm_{name}_b", WIDTH, HEAD)
    writer.bias(f"{block}.ssm_dt", WIDTH)
    writer.matrix(f"{block}.attn_output", WIDTH, WIDTH)
    _delta_rule(writer, block)


def hyper_connection(writer, name, outputs=(2 + STREAMS) * STREAMS, scales=3):
    writer.matrix(f"{name}_fn", outputs, STREAMS * WIDTH)
    writer.matrix(f"{name}_base", outputs)
    writer.norm(f"{name}_scale", scales)


def feed_forward(writer, block, *, norm="ffn_norm"):
    writer.norm(f"{block}.{norm}")
    for name in ("gate", "up", "down"):
        writer.matrix(f"{block}.ffn_{name}", WIDTH, WIDTH)


def expert_keys(writer, **more):
    writer.keys(expert_count=EXPERTS, expert_used_count=EXPERTS, expert_feed_forward_length=WIDTH, **more)


def experts(writer, block, *, norm="ffn_norm", shared=False, balanced=False):
    writer.norm(f"{block}.{norm}")
    writer.matrix(f"{block}.ffn_gate_inp", EXPERTS, WIDTH)
    for name in ("gate", "up", "down"):
        writer.matrix(f"{block}.ffn_{name}_exps", EXPERTS, WIDTH, WIDTH)
        if shared:
            writer.matrix(f"{block}.ffn_{name}_shexp", WIDTH, WIDTH)
    if balanced:
        writer.bias(f"{block}.exp_probs_b", EXPERTS)


def _latent_query(writer, block, head):
    writer.norm(f"{block}.attn_norm")
    writer.matrix(f"{block}.attn_q_a", RANK, WIDTH)
    writer.norm(f"{block}.attn_q_a_norm", RANK)
    writer.matrix(f"{block}.attn_q_b", HEADS * head, RANK)


def _index_query(writer, block):
    writer.matrix(f"{block}.indexer.proj", INDEX_HEADS, WIDTH)
    writer.matrix(f"{block}.indexer.attn_q_b", INDEX_HEADS * INDEX_HEAD, RANK)


def _compressor(writer, name, head, ratio):
    width = 2 * head if ratio == 4 else head  # those entries overlap
    writer.matrix(f"{name}_kv", width, WIDTH)
    writer.matrix(f"{name}_gate", width, WIDTH)
    writer.matrix(f"{name}_ape", ratio, width)
    writer.norm(f"{name}_norm", head)


def _delta_rule(writer, block):
    writer.norm(f"{block}.attn_norm")
    writer.put(f"{block}.ssm_a", -np.geomspace(1e-3, 0.1, HEADS))  # how fast each head forgets
    writer.matrix(f"{block}.ssm_beta", HEADS, WIDTH)
    writer.norm(f"{block}.ssm_norm", HEAD)
