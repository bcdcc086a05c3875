"""Tiny Llama models with seeded weights. `record_logits.py` runs these same models through transformers."""

import json
from pathlib import Path

import numpy as np

VOCAB_SIZE = 512
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
TOKENS = [int(token) for token in np.random.RandomState(1).randint(3, VOCAB_SIZE, 48)]
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "no_grouping": {"num_key_value_heads": None},
    "head_dim": {"head_dim": 12},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "quantised": {"hidden_size": 64, "intermediate_size": 96},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3": {"rope_theta": 500.0, "rope_scaling": LLAMA3_SCALING},
    "rope_parameters": {"rope_parameters": {**LLAMA3_SCALING, "rope_theta": 50.0}},
}
SMOLLM3 = {"model_type": "smollm3", "architectures": ["SmolLM3ForCausalLM"], "tie_word_embeddings": True}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_WORDS = ("the", " the", " quick", "Hello", " world", "user", "12345", "'s", "'T", "  ", "\n\n", '":', "(p", ";\n")


def write_model(folder: Path, *, dtype="F32", shards=1, tokenizer=None, edit_weights=None, **overrides) -> Path:
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": VOCAB_SIZE,
        # Rows that Q8_0 cannot hold stay float16, so a comparison of logits can be tight.
        "hidden_size": 40,
        "intermediate_size": 50,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | overrides
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer.json", tokenizer or byte_level_tokenizer())
    write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE})
    weights = _weights(config)
    if edit_weights:
        edit_weights(weights)
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    if shards == 1:
        files = ["model.safetensors"]
    homes = {name: files[index % shards] for index, name in enumerate(weights)}
    for file in files:
        _write_safetensors(folder / file, {name: weights[name] for name in weights if homes[name] == file}, dtype)
    if shards > 1:
        write_json(folder / "model.safetensors.index.json", {"weight_map": homes})
    return folder


def write_json(path: Path, value) -> None:
    path.write_text(json.dumps(value), encoding="utf-8")


def byte_level_tokenizer(pre_tokenizer=BYTE_LEVEL, specials=(), **overrides):
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = {byte: chr(byte) for byte in visible} | {byte: chr(256 + n) for n, byte in enumerate(hidden)}
    words = ["".join(letters[byte] for byte in word.encode()) for word in _WORDS]
    tokenizer = _tokenizer(list(letters.values()), words, specials)
    return tokenizer | {"pre_tokenizer": pre_tokenizer, "decoder": BYTE_LEVEL} | overrides


def sentencepiece_tokenizer(**overrides):
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    tokenizer = _tokenizer(alphabet, [word.replace(" ", "▁") for word in _WORDS if "\n" not in word], ())
    tokenizer["model"] |= {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"}
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    decoder = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]}
    return tokenizer | {"decoder": decoder} | overrides


def _tokenizer(alphabet, words, specials):
    specials = ["<unk>", "<s>", "</s>", *specials]
    grown = dict.fromkeys(word[:end] for word in words for end in range(2, len(word) + 1))
    tokens = [*specials, *alphabet, *grown]
    # As in a converted SentencePiece model, every way to make a token is a merge.
    splits = [(token[:cut], token[cut:]) for token in grown for cut in range(1, len(token))]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": text, **flags} for n, text in enumerate(specials)],
        "normalizer": None,
        "pre_tokenizer": None,
        "post_processor": None,
        "model": {
            "type": "BPE",
            "vocab": {token: n for n, token in enumerate(tokens)},
            "merges": [pair for pair in splits if set(pair) <= set(tokens)],
        },
    }


def _weights(config):
    width, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head = config.get("head_dim", width // heads)
    keys = (config["num_key_value_heads"] or heads) * head
    layer_shapes = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (heads * head, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, heads * head),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    for layer in range(config["num_hidden_layers"]):
        for module, shape in layer_shapes.items():
            shapes[f"model.layers.{layer}.{module}.weight"] = shape
            if len(shape) == 2 and config.get("mlp_bias" if "mlp" in module else "attention_bias"):
                shapes[f"model.layers.{layer}.{module}.bias"] = shape[:1]
    random = np.random.RandomState(0)  # Unlike Generator's, its stream is the same in every release of numpy.
    return {
        name: (random.standard_normal(shape) / shape[-1] ** 0.5 + ("norm" in name)).astype(np.float32)
        for name, shape in shapes.items()
    }


def _write_safetensors(path, weights, dtype):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in weights.items():
        if dtype == "BF16":
            raw = ((values.view(np.uint32) + 0x8000) >> 16).astype("<u2").tobytes()
        else:
            raw = values.astype({"F32": "<f4", "F16": "<f2", "I8": "i1"}[dtype]).tobytes()
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)
