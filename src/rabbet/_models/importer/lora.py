"""Converts a LoRA adapter that PEFT saved to llama.cpp's GGUF form, with the names and the row order of its model."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from gguf import GGUFType, GGUFWriter, Keys
from pydantic import BaseModel, Field

from rabbet._core.errors import ModelError
from rabbet._models.adapters import PEFT_CONFIG, PEFT_WEIGHTS
from rabbet._models.importer import gemma3, llama
from rabbet._models.importer.decoder import Decoder, converted_blocks, tensor_layout
from rabbet._models.importer.multimodal import split_tensors
from rabbet._models.importer.source import BrokenFile, CannotImport, Source, parse_settings
from rabbet._models.importer.tensors import Floats, StoredTensor, read_shard

# By llama.cpp's architecture, since the model may be a GGUF from anywhere.
_DECODERS: dict[str, Callable[[dict[str, Any]], Decoder]] = {
    **dict.fromkeys(("llama", "granite_swa", "mistral3"), llama.read_llama),
    "gemma3": gemma3.read_gemma3_text,
    "qwen2": llama.read_qwen2,
    "qwen3": llama.read_qwen3,
    "smollm3": llama.read_smollm3,
}
_SIZES = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
}
# The options with which an adapter computes more than W + BA. PEFT keeps adding some, so most are known by their form.
_VARIANT = re.compile(r"use_\w+|\w+_config|alora_invocation_tokens|layer_replication|target_parameters")
_PLAIN = re.compile(r"use_rslora|(runtime|megatron|eva|loftq|corda|astra|lora_ga)_config")
_TITLES = {"use_dora": "DoRA", "alora_invocation_tokens": "activated LoRA (aLoRA)"}
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and the like change the base's weights
_FACTOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<table>[AB]))")
_MERGE = "merge it into its base with PEFT's merge_and_unload(), and load that"
_Alpha = Annotated[float, Field(allow_inf_nan=False)]


class _Config(BaseModel):
    """Ranks are read off the matrices."""

    peft_type: str
    lora_alpha: _Alpha = 8
    alpha_pattern: dict[str, _Alpha] = {}
    use_rslora: bool = False
    init_lora_weights: bool | str = True

    def scale(self, module: str, rank: int) -> float:
        """As in PEFT, the first pattern that matches the end of the module's name counts."""
        matching = (alpha for key, alpha in self.alpha_pattern.items() if re.match(rf"(.*\.)?({key})$", module))
        try:
            return next(matching, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)
        except re.error as error:
            raise BrokenFile(PEFT_CONFIG, f"a key of alpha_pattern is no regular expression ({error.msg})") from error


def import_adapter(folder: Path, base: Mapping[str, Any], target: Path) -> None:
    """`base` is the metadata of the model's GGUF."""
    source = Source(tuple(path.name for path in folder.iterdir()), folder.joinpath)
    try:
        config = _read_config(source)
        tensors = dict(_convert(config, _read_decoder(base), _read_factors(source)))
    except CannotImport as error:
        raise ModelError(str(error)) from error
    except BrokenFile as error:
        filename, problem = error.args
        raise ModelError(f"cannot read {folder / filename}: {problem}") from error
    with closing(GGUFWriter(target, base["general.architecture"])) as writer:
        writer.add_type(GGUFType.ADAPTER)
        writer.add_string(Keys.Adapter.TYPE, "lora")
        # A GGUF has one alpha for all modules. So each scale is in its B, and an alpha of 0 asks for no other.
        writer.add_float32(Keys.Adapter.LORA_ALPHA, 0)
        for name, values in tensors.items():
            writer.add_tensor(name, values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _read_config(source: Source) -> _Config:
    raw = source.json(PEFT_CONFIG)
    config = parse_settings(_Config, raw, PEFT_CONFIG)
    if config.peft_type != "LORA":
        raise CannotImport(f"its peft_type is {config.peft_type!r:.40}, and llama.cpp applies only LoRA: {_MERGE}")
    for option, value in raw.items():
        if value and _VARIANT.fullmatch(option) and not _PLAIN.fullmatch(option):
            raise CannotImport(
                f"it uses {_TITLES.get(option, option):.40}, and rabbet applies only plain LoRA: {_MERGE}"
            )
    if (start := config.init_lora_weights) not in _KEEP_THE_BASE:
        raise CannotImport(f"its init_lora_weights is {start!r:.40}, so it needs a changed base: {_MERGE}")
    return config


def _read_decoder(base: Mapping[str, Any]) -> Decoder:
    if (architecture := base.get("general.architecture")) not in _DECODERS:
        known = f"rabbet converts PEFT adapters only for {', '.join(sorted(_DECODERS))}"
        remedy = "make a GGUF of it with llama.cpp's convert_lora_to_gguf.py"
        raise CannotImport(f"the model's architecture is {architecture!r:.40}, and {known}: {remedy}")
    return _DECODERS[architecture]({name: base.get(f"{architecture}.{key}") for name, key in _SIZES.items()})


def _read_factors(source: Source) -> dict[str, tuple[StoredTensor, StoredTensor]]:
    """A and B, by their module's name in transformers."""
    if PEFT_WEIGHTS not in source.filenames:
        raise CannotImport(f"it has no {PEFT_WEIGHTS}, and rabbet reads no pickles: save it with a recent PEFT")
    found = defaultdict[str, dict[str, StoredTensor]](dict)
    for name, tensor in read_shard(source, PEFT_WEIGHTS):
        if factor := _FACTOR.fullmatch(name):
            found[factor["module"]][factor["linear"] or factor["table"]] = tensor
        elif not name.endswith(".base_layer.weight"):  # PEFT saves the frozen embeddings beside their LoRA
            cause = "which is no LoRA matrix, as with modules_to_save, trained biases or new tokens"
            raise CannotImport(f"it holds {name!r:.100}, {cause}: {_MERGE}")
    for module, pair in found.items():
        shapes = [pair[side].shape for side in "AB" if side in pair]
        if list(map(len, shapes)) != [2, 2] or 0 in shapes[0] + shapes[1] or shapes[0][0] != shapes[1][1]:
            raise BrokenFile(PEFT_WEIGHTS, f"the two matrices for {module!r:.100} are missing or do not multiply")
    return {module: (pair["A"], pair["B"]) for module, pair in found.items()}


def _convert(
    config: _Config, model: Decoder, factors: dict[str, tuple[StoredTensor, StoredTensor]]
) -> Iterator[tuple[str, Floats]]:
    layout = tensor_layout(model, has_output=True)
    for module, (a, b) in factors.items():
        text, _ = split_tensors({f"{module}.weight": b})
        if not text:
            # `q_proj` names the image encoder's modules too. After training on text alone their B is still zero.
            if any(block.any() for block in b.blocks()):
                raise CannotImport(f"it changes the image encoder, which llama.cpp cannot do: {_MERGE}")
            continue
        [weight] = text
        if weight not in layout:
            raise CannotImport(f"it was trained for another model, or for a part that is not imported: {module!r:.100}")
        name = layout[weight][0]
        if name.endswith(("attn_q.weight", "attn_k.weight")) and b.shape[0] % model.config.head_size:
            raise CannotImport(f"it was trained for another model: its {module} has heads of another size")
        # B has the rows of the weight, and so takes their order.
        down = np.concatenate([*a.blocks()])
        up = np.concatenate([*converted_blocks(model, weight, b)]) * np.float32(config.scale(module, b.shape[1]))
        if not (np.isfinite(down).all() and np.isfinite(up).all()):
            raise CannotImport(f"its {module} holds NaN or infinite values")
        # llama.cpp looks a token's row up in the A of the embeddings.
        yield f"{name}.lora_a", np.ascontiguousarray(down.T) if name == "token_embd.weight" else down
        yield f"{name}.lora_b", up
