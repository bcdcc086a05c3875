"""Writes tiny GGUFs with random weights: the families that people run, and each way in which llama.cpp remembers.

A token is a byte.
"""

from functools import partial
from pathlib import Path

import gguf
import numpy as np
from support import tiny_layers as layers
from support.tiny_layers import HEAD, HEADS, INDEX_HEAD, WIDTH, Writer

from rabbet.testing._models import CHATML

LAYERS, WINDOW = 3, 64
CHUNK = 8192  # Llama 4's, which no key can change
CONTROL_TOKENS = ["<|im_start|>", "<|im_end|>"]
TOKENS = 256 + len(CONTROL_TOKENS)
M_ROPE = [3, 3, 2, 0]  # how a head is divided among time, rows and columns
_SIGMOID, _SQRT_SOFTPLUS = 2, 4  # ways to weigh experts


def write_model(kind: str, folder: Path, *, context: int = 8192) -> Path:
    return write_layers(folder / f"{kind}.gguf", *MODELS[kind], context=context)


def write_layers(path, architecture, add_layers, *, context=8192):
    writer = Writer(path, architecture)
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_layer_norm_rms_eps(1e-5)
    _vocabulary(writer)
    writer.matrix("token_embd", TOKENS, WIDTH, gain=1 if "gemma" in architecture else WIDTH**0.5)  # Gemma scales it
    writer.norm("token_embd_norm" if architecture == "lfm2" else "output_norm")
    writer.matrix("output", TOKENS, WIDTH, gain=2)
    add_layers(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _vocabulary(writer):
    writer.add_tokenizer_model("llama")
    # SentencePiece writes a space as U+2581, and without a token for that would spell out its three bytes.
    writer.add_token_list(["▁" if byte == ord(" ") else f"<0x{byte:02X}>" for byte in range(256)] + CONTROL_TOKENS)
    kinds = [gguf.TokenType.NORMAL if byte == ord(" ") else gguf.TokenType.BYTE for byte in range(256)]
    writer.add_token_types(kinds + [gguf.TokenType.CONTROL] * len(CONTROL_TOKENS))
    writer.add_token_scores([0.0] * TOKENS)
    writer.add_bos_token_id(256)
    writer.add_eos_token_id(257)
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    writer.add_chat_template(CHATML)


def _blocks(writer, kv_heads=HEADS, *, count=LAYERS, heads=HEADS):
    writer.add_block_count(count)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    return [f"blk.{layer}" for layer in range(count)]


def _llama(writer, *, normed=False):
    for block in _blocks(writer):
        layers.attention(writer, block, normed=normed)
        layers.feed_forward(writer, block)


def _qwen3_vl(writer):
    writer.keys("rope", dimension_sections=M_ROPE)
    _llama(writer, normed=True)


def _qwen3_moe(writer):
    layers.expert_keys(writer)
    for block in _blocks(writer):
        layers.attention(writer, block, normed=True)
        layers.experts(writer, block)


def _qwen35(writer):
    """An attention layer, with positions in several dimensions (M-RoPE), between two recurrent ones."""
    writer.keys(full_attention_interval=2)
    writer.keys("rope", dimension_sections=M_ROPE)
    writer.keys("ssm", conv_kernel=layers.CONVOLUTION, inner_size=WIDTH, state_size=HEAD)
    writer.keys("ssm", time_step_rank=HEADS, group_count=HEADS)
    for layer, block in enumerate(_blocks(writer)):
        if layer % 2:
            layers.attention(writer, block, normed=True, gated=True)
        else:
            layers.gated_delta_net(writer, block)
        layers.feed_forward(writer, block, norm="post_attention_norm")


def _gemma3(writer):
    """Only the middle layer sees further back than the window."""
    writer.keys("attention", sliding_window=WINDOW, sliding_window_pattern=2)
    for block in _blocks(writer):
        _gemma_block(writer, block)


def _gemma4(writer):
    """The last two layers read the caches of the first two. Those that see all the way have wider heads."""
    slides, wide = [True, False, True, False], 2 * HEAD
    writer.keys(embedding_length_per_layer_input=0)
    writer.keys("attention", sliding_window=WINDOW, sliding_window_pattern=slides, shared_kv_layers=2)
    writer.keys("attention", key_length=wide, value_length=wide, key_length_swa=HEAD, value_length_swa=HEAD)
    writer.keys("rope", dimension_count=wide, dimension_count_swa=HEAD)
    writer.norm("rope_freqs", wide // 2)
    for layer, block in enumerate(_blocks(writer, count=len(slides))):
        head = HEAD if slides[layer] else wide
        _gemma_block(writer, block, head=head, own_cache=layer < 2, sharpness=head**-0.5)  # Gemma 4 does not scale


def _gemma_block(writer, block, **attention):
    layers.attention(writer, block, normed=True, **attention)
    layers.feed_forward(writer, block)
    writer.norm(f"{block}.post_attention_norm")
    writer.norm(f"{block}.post_ffw_norm")


def _gpt_oss(writer):
    writer.keys("attention", sliding_window=WINDOW)
    layers.expert_keys(writer)
    for block in _blocks(writer):
        layers.attention(writer, block)
        layers.experts(writer, block, norm="post_attention_norm")
        writer.matrix(f"{block}.attn_sinks", HEADS)
        writer.bias(f"{block}.attn_output", WIDTH)
        writer.bias(f"{block}.ffn_gate_inp", layers.EXPERTS)
        for name in ("gate", "up", "down"):
            writer.bias(f"{block}.ffn_{name}_exps", layers.EXPERTS, WIDTH)


def _llama4(writer):
    """Only the last layer sees further back than the start of a chunk."""
    layers.expert_keys(writer, interleave_moe_layer_step=1)
    for block in _blocks(writer, count=4):
        layers.attention(writer, block)
        layers.experts(writer, block, shared=True)


def _mamba(writer):
    inner, kernel, state, rank = 2 * WIDTH, 4, 16, 2
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(rank)
    for block in _blocks(writer, 0, heads=0):
        writer.norm(f"{block}.attn_norm")
        writer.matrix(f"{block}.ssm_in", 2 * inner, WIDTH)
        writer.matrix(f"{block}.ssm_conv1d", inner, kernel)
        writer.put(f"{block}.ssm_conv1d.bias", np.zeros(inner))
        writer.matrix(f"{block}.ssm_x", rank + 2 * state, inner)
        writer.matrix(f"{block}.ssm_dt", inner, rank)
        writer.put(f"{block}.ssm_dt.bias", np.full(inner, -3))
        # Parts of the state fade within a few tokens, and parts last for thousands.
        writer.put(f"{block}.ssm_a", -np.tile(np.geomspace(1e-3, 1, state), (inner, 1)))
        writer.put(f"{block}.ssm_d", np.ones(inner))
        writer.matrix(f"{block}.ssm_out", WIDTH, inner, gain=0.1)


def _lfm2(writer, *, window=0):
    """An attention layer between two convolutions, whose state cannot be wound back."""
    kernel, kv_heads = 3, [0, HEADS, 0]
    writer.add_shortconv_l_cache(kernel)
    if window:
        writer.add_sliding_window(window)
    for block, attends in zip(_blocks(writer, kv_heads), kv_heads, strict=True):
        if attends:
            layers.attention(writer, block, normed=True)
        else:
            writer.norm(f"{block}.attn_norm")
            writer.matrix(f"{block}.shortconv.in_proj", 3 * WIDTH, WIDTH)
            writer.matrix(f"{block}.shortconv.conv", WIDTH, kernel)
            writer.matrix(f"{block}.shortconv.out_proj", WIDTH, WIDTH)
        layers.feed_forward(writer, block)


def _deepseek2(writer, *, sparse=False):
    layers.latent_keys(writer, rotated=HEAD)
    layers.expert_keys(writer, expert_shared_count=1, expert_gating_func=_SIGMOID)
    if sparse:
        layers.indexer_keys(writer)
    for block in _blocks(writer, 1, count=2):
        layers.latent_attention(writer, block, rotated=HEAD)
        layers.experts(writer, block, shared=True)
        if sparse:
            layers.indexer(writer, block)


def _dots3(writer):
    """Latent attention: sparse in the first layer, and over a window in the second."""
    rank = layers.RANK
    layers.latent_keys(writer, rotated=HEAD)
    layers.indexer_keys(writer)
    layers.expert_keys(writer, expert_shared_count=1, expert_gating_func=_SIGMOID, leading_dense_block_count=2)
    writer.keys("attention", sliding_window=WINDOW, sliding_window_pattern=[False, True], kv_lora_rank_swa=rank)
    writer.keys("attention", key_length_swa=rank + HEAD, value_length_swa=rank)
    writer.keys("attention", key_length_mla_swa=2 * HEAD, value_length_mla_swa=HEAD)
    writer.keys("attention.indexer", types=[True, False])
    writer.keys("rope", freq_base_swa=1e4)
    for block in _blocks(writer, 1, count=2):
        layers.latent_attention(writer, block, rotated=HEAD)
        layers.feed_forward(writer, block)
        writer.norm(f"{block}.attn_k_norm", HEAD)
        writer.matrix(f"{block}.attn_gate", HEADS, WIDTH)
    layers.indexer(writer, "blk.0")


def _deepseek4(writer):
    ratios, rank = [4, 128], layers.RANK
    writer.keys("attention", q_lora_rank=rank, key_length=rank, value_length=rank, sliding_window=WINDOW)
    writer.keys("attention", output_group_count=HEADS, output_lora_rank=rank)
    writer.keys("attention", compress_ratios=ratios, compress_rope_freq_base=1e4)
    writer.keys("rope", dimension_count=HEAD)
    writer.keys(hash_layer_count=0, swiglu_clamp_exp=10.0, expert_weights_scale=1.0, expert_weights_norm=True)
    layers.expert_keys(writer, expert_shared_count=1, expert_gating_func=_SQRT_SOFTPLUS)
    layers.indexer_keys(writer, top_k=layers.INDEXED // 4)
    layers.hyper_connection(writer, "output_hc", layers.STREAMS, 1)
    for block, ratio in zip(_hyper_connected(writer, _blocks(writer, 1, count=2)), ratios, strict=True):
        layers.compressed_attention(writer, block, ratio)
        layers.experts(writer, block, shared=True, balanced=True)


def _glm5_next(writer):
    """A recurrent layer, and latent attention over the pools of tokens that an indexer picks."""
    pool = 4
    layers.latent_keys(writer, rotated=0)
    layers.indexer_keys(writer)
    layers.expert_keys(writer, expert_shared_count=1)
    writer.keys("attention", layer_norm_epsilon=1e-5)
    writer.keys("attention.indexer", kpool=pool, kpool_select_tail=True)
    writer.keys("ssm", conv_kernel=layers.CONVOLUTION)
    writer.keys("kda", head_dim=HEAD)
    recurrent, sparse = _hyper_connected(writer, _blocks(writer, [0, 1], count=2))
    layers.kimi_delta_attention(writer, recurrent)
    layers.latent_attention(writer, sparse, rotated=0)
    layers.indexer(writer, sparse)
    writer.matrix(f"{sparse}.indexer_compressor_gate", INDEX_HEAD, WIDTH)
    writer.matrix(f"{sparse}.indexer_compressor_ape", pool, INDEX_HEAD)
    for block in (recurrent, sparse):
        layers.experts(writer, block, shared=True, balanced=True)


def _hyper_connected(writer, blocks):
    writer.keys("hyper_connection", count=layers.STREAMS, sinkhorn_iterations=2, epsilon=1e-6)
    for block in blocks:
        layers.hyper_connection(writer, f"{block}.hc_attn")
        layers.hyper_connection(writer, f"{block}.hc_ffn")
    return blocks


def _minimax_m3(writer):
    """The second layer attends to the blocks of tokens that an indexer picks."""
    layers.expert_keys(writer, expert_shared_count=1, expert_gating_func=_SIGMOID, leading_dense_block_count=1)
    layers.indexer_keys(writer, heads=HEADS, top_k=layers.INDEXED // 16)
    writer.keys("attention.indexer", block_size=16, local_blocks=1)
    dense, sparse = _blocks(writer, count=2)
    for block in (dense, sparse):
        layers.attention(writer, block, normed=True)
    layers.feed_forward(writer, dense)
    layers.experts(writer, sparse, shared=True, balanced=True)
    for name, heads in (("q", HEADS), ("k", 1)):
        writer.matrix(f"{sparse}.indexer.{name}_proj", heads * INDEX_HEAD, WIDTH)
        writer.norm(f"{sparse}.indexer.{name}_norm", INDEX_HEAD)


# With llama.cpp's name for each, and grouped by its class of memory.
MODELS = {
    # llama_kv_cache
    "plain": ("llama", _llama),
    "qwen3": ("qwen3", partial(_llama, normed=True)),
    "qwen3-moe": ("qwen3moe", _qwen3_moe),
    "qwen3-vl": ("qwen3vl", _qwen3_vl),
    "deepseek2": ("deepseek2", _deepseek2),
    # llama_kv_cache_iswa
    "sliding": ("gemma3", _gemma3),
    "gemma4": ("gemma4", _gemma4),
    "gpt-oss": ("gpt-oss", _gpt_oss),
    "llama4": ("llama4", _llama4),
    # llama_memory_recurrent
    "recurrent": ("mamba", _mamba),
    # llama_memory_hybrid
    "hybrid": ("lfm2", _lfm2),
    "qwen3.5": ("qwen35", _qwen35),
    # llama_memory_hybrid_iswa, and _idx
    "hybrid-sliding": ("lfm2", partial(_lfm2, window=WINDOW)),
    "glm5-next": ("glm5-next", _glm5_next),
    # llama_kv_cache_dsa, _dsa_iswa, _dsv4 and _msa
    "deepseek3.2": ("deepseek32", partial(_deepseek2, sparse=True)),
    "dots3": ("dots3note", _dots3),
    "deepseek4": ("deepseek4", _deepseek4),
    "minimax-m3": ("minimax-m3", _minimax_m3),
}
KINDS = ["plain", "sliding", "recurrent", "hybrid"]  # one for each way in which the engine treats a model
