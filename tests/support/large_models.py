"""GGUFs with the dimensions of real models, in four bits. Their weights are a hole in the file."""

import math
from functools import partial

import gguf
import numpy as np

_Q4, _F32 = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.F32
_TIED = ("gemma4-31b", "qwen3.5-0.8b", "lfm2-350m")


def write_large_model(name, folder, add_tokenizer=lambda writer, tokens: writer.add_tokenizer_model("none")):
    architecture, tokens, describe = LARGE[name]
    keys, tensors = describe()
    writer = gguf.GGUFWriter(path := folder / f"{name}.gguf", architecture)
    for key, value in (keys | {"attention.layer_norm_rms_epsilon": 1e-6, "vocab_size": tokens}).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{architecture}.{key}", value)
    add_tokenizer(writer, tokens)
    width, size = keys["embedding_length"], 0
    ends = {"token_embd": (tokens, width), "token_embd_norm" if architecture == "lfm2" else "output_norm": (width,)}
    for tensor, shape in (ends | ({} if name in _TIED else {"output": (tokens, width)}) | tensors).items():
        kind = _Q4 if len(shape) > 1 and shape[-1] % 256 == 0 else _F32
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        length = math.prod(shape) // block * block_bytes
        suffix = "" if tensor.endswith(("ssm_a", ".bias")) else ".weight"
        writer.add_tensor_info(tensor + suffix, shape, np.dtype(np.float32), length, kind)
        size += writer.ggml_pad(length, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + writer.data_alignment + size)
    return path


def _keys(layers, width, hidden, heads, kv_heads, head, context):
    keys = {"block_count": layers, "embedding_length": width, "feed_forward_length": hidden, "context_length": context}
    attention = {"head_count": heads, "head_count_kv": kv_heads, "key_length": head, "value_length": head}
    return keys | {f"attention.{key}": value for key, value in attention.items()}


def _attention(width, heads, kv_heads, head, *, gated=False):
    return {
        "attn_norm": (width,),
        "attn_q": (heads * head * (1 + gated), width),
        "attn_k": (kv_heads * head, width),
        "attn_v": (kv_heads * head, width),
        "attn_output": (width, heads * head),
        "attn_q_norm": (head,),
        "attn_k_norm": (head,),
    }


def _feed_forward(width, hidden, norm="ffn_norm"):
    return {norm: (width,), "ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}


def _numbered(blocks):
    return {f"blk.{layer}.{name}": shape for layer, block in enumerate(blocks) for name, shape in block.items()}


def _qwen3_14b():
    block = _attention(5120, 40, 8, 128) | _feed_forward(5120, 17408)
    return _keys(40, 5120, 17408, 40, 8, 128, 40960), _numbered([block] * 40)


def _qwen3_30b_a3b():
    experts = {f"{name}_exps": (128, *shape) for name, shape in _feed_forward(2048, 768).items() if len(shape) > 1}
    block = _attention(2048, 32, 4, 128) | experts | {"ffn_norm": (2048,), "ffn_gate_inp": (128, 2048)}
    mixture = {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768}
    return _keys(48, 2048, 6144, 32, 4, 128, 40960) | mixture, _numbered([block] * 48)


def _qwen35(layers, width, hidden, heads, kv_heads, value_heads):
    inner = 128 * value_heads
    mixed = 4096 + inner  # queries, keys and values
    state = {"conv_kernel": 4, "inner_size": inner, "state_size": 128, "time_step_rank": value_heads, "group_count": 16}
    keys = _keys(layers, width, hidden, heads, kv_heads, 256, 262144)
    keys |= {f"ssm.{key}": value for key, value in state.items()}
    keys |= {"rope.dimension_sections": [11, 11, 10, 0], "rope.dimension_count": 64, "full_attention_interval": 4}
    recurrent = {"attn_norm": (width,), "attn_qkv": (mixed, width), "attn_gate": (inner, width)}
    recurrent |= {"ssm_conv1d": (mixed, 4), "ssm_dt.bias": (value_heads,), "ssm_a": (value_heads,)}
    recurrent |= {"ssm_beta": (value_heads, width), "ssm_alpha": (value_heads, width)}
    recurrent |= {"ssm_norm": (128,), "ssm_out": (width, inner)}
    blocks = [recurrent] * 3 + [_attention(width, heads, kv_heads, 256, gated=True)]
    rest = _feed_forward(width, hidden, "post_attention_norm")
    return keys, _numbered([block | rest for block in blocks] * (layers // 4))


def _lfm2_350m():
    kv_heads = [8 * (layer in (2, 5, 8, 10, 12, 14)) for layer in range(16)]
    convolution = {"attn_norm": (1024,), "shortconv.conv": (1024, 3)}
    convolution |= {"shortconv.in_proj": (3072, 1024), "shortconv.out_proj": (1024, 1024)}
    blocks = [(_attention(1024, 16, 8, 64) if each else convolution) | _feed_forward(1024, 4608) for each in kv_heads]
    return _keys(16, 1024, 4608, 16, kv_heads, 64, 128000) | {"shortconv.l_cache": 3}, _numbered(blocks)


def _gemma4_31b():
    slides = ([True] * 5 + [False]) * 10
    keys = _keys(60, 5376, 21504, 32, [16 if each else 4 for each in slides], 512, 262144)
    window = {"sliding_window": 1024, "sliding_window_pattern": slides, "key_length_swa": 256, "value_length_swa": 256}
    keys |= {f"attention.{key}": value for key, value in window.items()} | {"embedding_length_per_layer_input": 0}
    rest = _feed_forward(5376, 21504) | {"post_attention_norm": (5376,), "post_ffw_norm": (5376,)}
    blocks = [_attention(5376, 32, *((16, 256) if each else (4, 512))) | rest for each in slides]
    return keys, _numbered(blocks) | {"rope_freqs": (256,)}


LARGE = {
    "qwen3-14b": ("qwen3", 151936, _qwen3_14b),
    "qwen3-30b-a3b": ("qwen3moe", 151936, _qwen3_30b_a3b),
    "qwen3.5-0.8b": ("qwen35", 248320, partial(_qwen35, 24, 1024, 3584, 8, 2, 16)),
    "qwen3.5-9b": ("qwen35", 248320, partial(_qwen35, 32, 4096, 12288, 16, 4, 32)),
    "lfm2-350m": ("lfm2", 65536, _lfm2_350m),
    "gemma4-31b": ("gemma4", 262144, _gemma4_31b),
}
