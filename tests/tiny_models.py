"""Writes tiny GGUFs with random weights, one for each way in which llama.cpp remembers. A token is a byte."""

from pathlib import Path

import gguf
import numpy as np

from rabbet.testing._models import CHATML

WIDTH, HEADS, LAYERS, WINDOW = 32, 2, 3, 64
HEAD = WIDTH // HEADS
CONTROL_TOKENS = ["<|im_start|>", "<|im_end|>"]
TOKENS = 256 + len(CONTROL_TOKENS)


class Writer(gguf.GGUFWriter):
    def __init__(self, path, architecture):
        super().__init__(path, architecture)
        self.random = np.random.default_rng(0)

    def put(self, name, values):
        self.add_tensor(name, np.asarray(values, np.float32))

    def matrix(self, name, rows, columns, gain=1.0):
        """At a gain of 1, the output is as large as the input, so every layer has a say in the logits."""
        self.put(f"{name}.weight", self.random.normal(0, gain / np.sqrt(columns), (rows, columns)))

    def norm(self, name, size=WIDTH):
        self.put(f"{name}.weight", np.ones(size))


def write_model(kind: str, folder: Path) -> Path:
    architecture, add_layers = KINDS[kind]
    path = folder / f"{kind}.gguf"
    writer = Writer(path, architecture)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_layer_norm_rms_eps(1e-5)
    _vocabulary(writer)
    writer.matrix("token_embd", TOKENS, WIDTH, gain=1 if architecture == "gemma3" else WIDTH**0.5)  # Gemma scales it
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


def _plain(writer):
    _heads(writer, HEADS)
    for block in _blocks():
        _attention(writer, block)
        _feed_forward(writer, block)


def _sliding(writer):
    """Only the middle layer sees further back than the window."""
    _heads(writer, HEADS)
    writer.add_sliding_window(WINDOW)
    writer.add_sliding_window_pattern(2)
    for block in _blocks():
        _attention(writer, block, normed=True)
        _feed_forward(writer, block)
        writer.norm(f"{block}.post_attention_norm")
        writer.norm(f"{block}.post_ffw_norm")


def _recurrent(writer):
    inner, kernel, state, rank = 2 * WIDTH, 4, 16, 2
    writer.add_head_count(0)
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(rank)
    for block in _blocks():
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


def _hybrid(writer):
    """An attention layer between two convolutions, whose state cannot be wound back."""
    kernel, kv_heads = 3, [0, HEADS, 0]
    _heads(writer, kv_heads)
    writer.add_shortconv_l_cache(kernel)
    for block, attends in zip(_blocks(), kv_heads, strict=True):
        if attends:
            _attention(writer, block, normed=True)
        else:
            writer.norm(f"{block}.attn_norm")
            writer.matrix(f"{block}.shortconv.in_proj", 3 * WIDTH, WIDTH)
            writer.matrix(f"{block}.shortconv.conv", WIDTH, kernel)
            writer.matrix(f"{block}.shortconv.out_proj", WIDTH, WIDTH)
        _feed_forward(writer, block)


def _blocks():
    return [f"blk.{layer}" for layer in range(LAYERS)]


def _heads(writer, kv_heads):
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(kv_heads)


def _attention(writer, block, *, normed=False):
    """An average over thousands of tokens is small, so the output is made large."""
    writer.norm(f"{block}.attn_norm")
    for name in ("q", "k", "v"):
        writer.matrix(f"{block}.attn_{name}", WIDTH, WIDTH)
    writer.matrix(f"{block}.attn_output", WIDTH, WIDTH, gain=4)
    if normed:
        writer.norm(f"{block}.attn_q_norm", HEAD)
        writer.norm(f"{block}.attn_k_norm", HEAD)


def _feed_forward(writer, block):
    writer.norm(f"{block}.ffn_norm")
    for name in ("gate", "up", "down"):
        writer.matrix(f"{block}.ffn_{name}", WIDTH, WIDTH)


KINDS = {
    "plain": ("llama", _plain),
    "sliding": ("gemma3", _sliding),
    "recurrent": ("mamba", _recurrent),
    "hybrid": ("lfm2", _hybrid),
}
