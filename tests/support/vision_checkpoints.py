"""Tiny projectors with seeded weights, one for each way in which mtmd frames an image."""

import json
from pathlib import Path

import gguf
import numpy as np
from support import checkpoints

TILE, TILE_CELLS = 32, 4
TEXT_WIDTH = 40  # As in `tiny`.
_WIDTH, _INNER = 16, 32
_MARKERS = ["<fake_token_around_image>", "<global-img>", *(f"<row_{r}_col_{c}>" for r in "1234" for c in "1234")]


def write_idefics(folder: Path, *, edit_weights=None, **vision_overrides) -> Path:
    """A folder laid out as SmolVLM's is."""

    def add_vision(weights):
        for name in [name for name in weights if name.startswith("model.")]:
            weights[name.replace("model.", "model.text_model.")] = weights.pop(name)
        shapes = {"embeddings.patch_embedding": (_WIDTH, 3, 8, 8), "post_layernorm": (_WIDTH,)}
        layer = {f"self_attn.{name}_proj": (_WIDTH, _WIDTH) for name in ("q", "k", "v", "out")}
        layer |= {"layer_norm1": (_WIDTH,), "layer_norm2": (_WIDTH,)}
        layer |= {"mlp.fc1": (_INNER, _WIDTH), "mlp.fc2": (_WIDTH, _INNER)}
        shapes |= {f"encoder.layers.0.{name}": shape for name, shape in layer.items()}
        shapes = _with_biases(shapes) | {"embeddings.position_embedding.weight": (16, _WIDTH)}
        weights |= _random({f"model.vision_model.{name}": shape for name, shape in shapes.items()})
        weights |= _random({"model.connector.modality_projection.proj.weight": (TEXT_WIDTH, 4 * _WIDTH)})
        if edit_weights:
            edit_weights(weights)

    checkpoints.write_model(
        folder, tokenizer=checkpoints.byte_level_tokenizer(specials=_MARKERS), edit_weights=add_vision
    )
    vision = {"hidden_size": _WIDTH, "intermediate_size": _INNER, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {
        "model_type": "idefics3",
        "text_config": json.loads((folder / "config.json").read_text()) | {"architectures": ["VLlama3ForCausalLM"]},
        "vision_config": vision | {"image_size": TILE, "patch_size": 8} | vision_overrides,
    }
    checkpoints.write_json(folder / "config.json", config)
    checkpoints.write_json(folder / "preprocessor_config.json", {"size": {"longest_edge": 4 * TILE}})
    return folder


def write_projector(path: Path, kind: str, text_width: int = TEXT_WIDTH, *, sees: bool = True) -> Path:
    """`gemma3` makes 256 tokens of any image, which all attend to each other. `qwen2vl_merger` follows its size."""
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(sees)
    writer.add_clip_projector_type(kind)
    numbers = {"embedding_length": _WIDTH, "feed_forward_length": _INNER, "block_count": 1, "attention.head_count": 2}
    numbers |= {"projection_dim": text_width, "image_size": 256, "patch_size": 4 if kind == "gemma3" else 14}
    for key, number in numbers.items():
        writer.add_uint32(f"clip.vision.{key}", number)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    layer = {f"attn_{name}": (_WIDTH, _WIDTH) for name in ("q", "k", "v", "out")}
    layer |= {"ln1": (_WIDTH,), "ln2": (_WIDTH,), "ffn_up": (_INNER, _WIDTH), "ffn_down": (_WIDTH, _INNER)}
    shapes = _with_biases({f"v.blk.0.{name}": shape for name, shape in layer.items()})
    if kind == "gemma3":
        shapes |= {"v.patch_embd.weight": (_WIDTH, 3, 4, 4), "v.position_embd.weight": (64 * 64, _WIDTH)}
        shapes |= {"mm.soft_emb_norm.weight": (_WIDTH,), "mm.input_projection.weight": (_WIDTH, text_width)}
    else:
        shapes |= dict.fromkeys(["v.patch_embd.weight", "v.patch_embd.weight.1"], (_WIDTH, 3, 14, 14))
        shapes |= _with_biases({"mm.0": (_INNER, 4 * _WIDTH), "mm.2": (text_width, _INNER)})
    for name, values in _random(shapes).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _with_biases(modules):
    weights = {f"{name}.weight": shape for name, shape in modules.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in modules.items()}


def _random(shapes):
    random = np.random.RandomState(0)
    return {
        name: (random.standard_normal(shape) / shape[-1] ** 0.5).astype(np.float32) for name, shape in shapes.items()
    }
