"""Tiny models of the families beside Llama. `record_logits.py` runs these same models through transformers."""

import json
from pathlib import Path

import numpy as np
from support import checkpoints

QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "sliding_window": 8, "max_window_layers": 1}
QWEN3 = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "head_dim": 12, "rope_theta": 100.0}
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "head_dim": 12, "sliding_window": None}
MINISTRAL3 = MISTRAL | {"model_type": "ministral3", "architectures": ["Ministral3ForCausalLM"]}
GEMMA3 = {
    "model_type": "gemma3_text",
    "architectures": ["Gemma3ForCausalLM"],
    "num_hidden_layers": 6,
    "head_dim": 12,
    "query_pre_attn_scalar": 12,
    "sliding_window": 8,
}
YARN = {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
SLIDING, FULL = "sliding_attention", "full_attention"
LINEAR = {"rope_type": "linear", "factor": 8.0}
_SHARPENED = YARN | {"rope_type": "yarn", "rope_theta": 100.0, "mscale": 1.0, "mscale_all_dim": 1.0}

# Each is the one that its name begins with, and one option more. All windows are far shorter than `checkpoints.TOKENS`.
VARIANTS = {
    "llama": {},
    "llama/yarn": {"rope_scaling": YARN},
    "smollm3": checkpoints.SMOLLM3 | {"num_hidden_layers": 4, "rope_theta": 100.0, "pad_token_id": 0},
    "qwen2": QWEN2,
    "qwen2/tied": QWEN2 | {"tie_word_embeddings": True},
    "qwen2/yarn": QWEN2 | {"rope_scaling": YARN},
    "qwen3": QWEN3,
    "qwen3/yarn": QWEN3 | {"rope_parameters": YARN | {"rope_type": "yarn", "rope_theta": 100.0}},
    "qwen3/attention_factor": QWEN3 | {"rope_scaling": YARN | {"attention_factor": 0.7}},
    "mistral": MISTRAL,
    "mistral/window": MISTRAL | {"sliding_window": 8},
    "mistral/layer_types": MISTRAL | {"sliding_window": 8, "layer_types": [FULL, SLIDING], "rope_theta": 100.0},
    "ministral3": MINISTRAL3 | {"rope_parameters": _SHARPENED | {"llama_4_scaling_beta": 0.0}},
    "ministral3/sharpened": MINISTRAL3 | {"rope_parameters": _SHARPENED | {"llama_4_scaling_beta": 1.0}},
    "gemma3": GEMMA3,
    "gemma3/long_window": GEMMA3 | {"sliding_window": 256},
    "gemma3/pattern": GEMMA3 | {"sliding_window_pattern": 2},
    "gemma3/layer_types": GEMMA3 | {"layer_types": [FULL, SLIDING, SLIDING, FULL, FULL, SLIDING]},
    "gemma3/rope_scaling": GEMMA3 | {"rope_scaling": LINEAR, "rope_theta": 50.0, "rope_local_base_freq": 20.0},
    "gemma3/rope_parameters": GEMMA3
    | {"rope_parameters": {FULL: LINEAR | {"rope_theta": 50.0}, SLIDING: {"rope_type": "default", "rope_theta": 20.0}}},
    "gemma3/scalar": GEMMA3 | {"query_pre_attn_scalar": 100},
    "gemma3/capped": GEMMA3 | {"final_logit_softcapping": 1.0},
    "gemma3/27b": GEMMA3 | {"num_hidden_layers": 62, "query_pre_attn_scalar": 200},
}
PIXELS = np.random.RandomState(0).randint(0, 256, (32, 32, 3), np.uint8)
# The language model's, the image encoder's and the connector's, as releases of transformers have saved them.
PREFIXES = {
    "published": ("language_model.model.", "vision_tower.vision_model.", "multi_modal_projector."),
    "nested": ("model.language_model.", "model.vision_tower.vision_model.", "model.multi_modal_projector."),
    "flat_encoder": ("model.language_model.", "model.vision_tower.", "model.multi_modal_projector."),
}
_WIDTH, _INNER = 32, 64


def write_model(folder: Path, *, edit_weights=None, **overrides) -> Path:
    def edit(weights):
        _add_family_weights(overrides.get("model_type"), weights, overrides.get("head_dim"))
        if edit_weights:
            edit_weights(weights)

    return checkpoints.write_model(folder, edit_weights=edit, **overrides)


def write_wrapped(folder: Path, text: dict, prefixes="published", *, sees=True, **outer) -> Path:
    """A Gemma 3 that sees, unless `outer` says otherwise."""
    language, encoder, connector = PREFIXES[prefixes]

    def wrap(weights):
        for name in list(weights):
            head = "language_model." * (prefixes == "published") + name
            weights[head if name == "lm_head.weight" else name.replace("model.", language)] = weights.pop(name)
        if sees:
            weights |= _vision_weights(encoder, connector)

    write_model(folder, edit_weights=wrap, **text)
    inner = json.loads((folder / "config.json").read_bytes())
    del inner["architectures"]
    vision = {"hidden_size": _WIDTH, "intermediate_size": _INNER, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "mm_tokens_per_image": 4,
        "text_config": inner,
        "vision_config": vision | {"image_size": len(PIXELS), "patch_size": 4, "vision_use_head": False},
    }
    checkpoints.write_json(folder / "config.json", config | outer)
    return folder


def _add_family_weights(family, weights, head_size):
    random = np.random.RandomState(2)

    def normal(size, mean=0.0):
        return (mean + random.standard_normal(size) / 4).astype(np.float32)

    for layer in [name.removesuffix("mlp.up_proj.weight") for name in weights if "up_proj.weight" in name]:
        if family == "qwen2":
            for module in (f"{layer}self_attn.{side}_proj" for side in "qkv"):
                weights[f"{module}.bias"] = normal(len(weights[f"{module}.weight"]))
        if family in ("qwen3", "gemma3_text"):
            weights |= {f"{layer}self_attn.{side}_norm.weight": normal(head_size, 1) for side in "qk"}
        if family == "gemma3_text":
            width = len(weights["model.norm.weight"])
            weights |= {f"{layer}{side}_feedforward_layernorm.weight": normal(width, 1) for side in ("pre", "post")}
    if family == "gemma3_text":
        del weights["lm_head.weight"]
        weights |= {name: values - 1 for name, values in weights.items() if "norm" in name}


def _vision_weights(encoder, connector):
    layer = {f"self_attn.{name}_proj": (_WIDTH, _WIDTH) for name in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (_WIDTH,), "layer_norm2": (_WIDTH,)}
    layer |= {"mlp.fc1": (_INNER, _WIDTH), "mlp.fc2": (_WIDTH, _INNER)}
    modules = {f"encoder.layers.0.{name}": shape for name, shape in layer.items()}
    modules |= {"embeddings.patch_embedding": (_WIDTH, 3, 4, 4), "post_layernorm": (_WIDTH,)}
    shapes = {f"{encoder}{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{encoder}{name}.bias": shape[:1] for name, shape in modules.items()}
    shapes[f"{encoder}embeddings.position_embedding.weight"] = (64, _WIDTH)
    shapes[f"{connector}mm_soft_emb_norm.weight"] = (_WIDTH,)
    shapes[f"{connector}mm_input_projection_weight"] = (_WIDTH, 40)
    random = np.random.RandomState(3)
    return {
        name: (random.standard_normal(shape) / shape[-1] ** 0.5 + ("layer_norm" in name or "layernorm" in name))
        for name, shape in shapes.items()
    }
