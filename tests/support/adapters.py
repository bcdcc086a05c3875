"""LoRA adapters with seeded weights, saved as PEFT saves them, and models with the same weights merged in."""

import shutil
from pathlib import Path

import numpy as np
from gguf import GGUFWriter
from safetensors.numpy import load_file, save_file
from support import checkpoints

PREFIX = "base_model.model."


def write_adapter(folder: Path, base: Path, targets=("_proj",), *, seed=0, ranks=None, edit=None, **config) -> Path:
    """For the matrices of `base` whose module's name ends in one of `targets`. `ranks` are by such endings too."""
    random, tensors = np.random.RandomState(seed), {}
    for name, weight in load_file(base / "model.safetensors").items():
        if weight.ndim == 2 and (module := name.removesuffix(".weight")).endswith(targets):
            rank = _by_ending(ranks, module, 4)
            down, up = _names(module)
            rows, columns = weight.shape[:: -1 if "embed_tokens" in module else 1]
            tensors[down] = (random.standard_normal((rank, columns)) / columns**0.5).astype(np.float32)
            tensors[up] = (random.standard_normal((rows, rank)) / 8).astype(np.float32)
    if edit:
        edit(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "rank_pattern": ranks or {}, "modules_to_save": None}
    checkpoints.write_json(folder / "adapter_config.json", settings | config)
    return folder


def write_merged(folder: Path, base: Path, adapter: Path, scale=2.0, scales=None) -> Path:
    """W + scale * BA. The scales are the test's own, and not read from the adapter's config."""
    weights, factors = load_file(base / "model.safetensors"), load_file(adapter / "adapter_model.safetensors")
    for name in weights:
        down, up = _names(module := name.removesuffix(".weight"))
        if down in factors:
            change = _by_ending(scales, module, scale) * factors[up] @ factors[down]
            weights[name] = weights[name] + (change.T if "embed_tokens" in module else change)
    shutil.copytree(base, folder)
    save_file(weights, folder / "model.safetensors")
    return folder


def write_gguf_adapter(path: Path, tensors, architecture="llama", alpha=8.0, **keys) -> Path:
    """As llama.cpp's own converter writes one."""
    writer = GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    (writer.add_float32 if isinstance(alpha, float) else writer.add_uint32)("adapter.lora.alpha", alpha)
    for key, values in keys.items():
        writer.add_array(key, values)
    for name, values in tensors.items():
        writer.add_tensor(name, values.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _names(module):
    forms = ("lora_embedding_A", "lora_embedding_B") if "embed_tokens" in module else ("lora_A.weight", "lora_B.weight")
    return [f"{PREFIX}{module}.{form}" for form in forms]


def _by_ending(values, module, default):
    return next((value for ending, value in (values or {}).items() if module.endswith(ending)), default)
