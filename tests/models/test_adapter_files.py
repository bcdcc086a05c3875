"""An adapter computes what its merged weights compute, or is refused before the model loads."""

from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import checkpoints, families
from support.adapters import PREFIX, write_adapter, write_gguf_adapter, write_merged
from support.models import weights

import rabbet
from rabbet._core.options import LoadOptions
from rabbet._engine.runtime import Feed
from rabbet._models.adapters import adapter_files
from rabbet._runtimes.llama_cpp.planner import ModelParts
from rabbet._runtimes.llama_cpp.runtime import LlamaRuntime

TOLERANCE, CHANGE = 0.03, 0.5  # the merged weights are rounded to float16; an adapter moves logits by more than this
UP = f"{PREFIX}model.layers.0.mlp.up_proj"


@pytest.fixture
def base(tmp_path):
    return checkpoints.write_model(tmp_path / "base")


def logits(model, adapter=None):
    options = LoadOptions(context=64, threads=1)
    with adapter_files({"a": adapter} if adapter else {}, weights(model)) as paths:
        runtime = LlamaRuntime(ModelParts(weights(model), adapters=paths), options)
    with closing(runtime):
        if adapter:
            runtime.adapters.activate("a")
        return np.array(runtime.decode([Feed(0, 0, checkpoints.TOKENS, range(len(checkpoints.TOKENS)))])[0])


def assert_merges(base, adapter, peft=None, **scales):
    adapted = logits(base, adapter)
    merged = write_merged(base.with_name("merged"), base, peft or adapter, **scales)
    assert np.abs(adapted - logits(merged)).max() < TOLERANCE
    assert np.abs(adapted - logits(base)).max() > CHANGE


def refusal(base, adapter):
    with pytest.raises(rabbet.ModelError, match=r"^cannot use the adapter mine: [^\n]+$") as raised:
        rabbet.load(base, adapters={"mine": adapter})
    return str(raised.value)


@pytest.mark.parametrize("family", ["llama", "smollm3", "mistral/window", "ministral3", "qwen2", "qwen3", "gemma3"])
def test_each_family_agrees_with_its_merged_weights(tmp_path, family):
    base = families.write_model(tmp_path / "base", **families.VARIANTS[family])
    assert_merges(base, write_adapter(tmp_path / "lora", base))


@pytest.mark.parametrize(
    ("config", "scales"),
    [
        ({"lora_alpha": 3, "use_rslora": True}, {"scale": 1.5}),
        (
            {"ranks": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*q_proj": 2, "q_proj": 12, "proj": 99}},
            {"scales": {"1.self_attn.q_proj": 0.5, "q_proj": 3, "v_proj": 4}},
        ),
        ({"targets": ("embed_tokens", "lm_head")}, {}),
    ],
    ids=["rsLoRA", "patterns", "embeddings and head"],
)
def test_peft_options(tmp_path, base, config, scales):
    assert_merges(base, write_adapter(tmp_path / "lora", base, **config), **scales)


def test_a_gguf_adapter_is_scaled_by_its_alpha(tmp_path, base):
    peft = write_adapter(tmp_path / "lora", base, ("0.mlp.up_proj",))
    factors = load_file(peft / "adapter_model.safetensors")
    tensors = {f"blk.0.ffn_up.weight.lora_{side}": factors[f"{UP}.lora_{side.upper()}.weight"] for side in "ab"}
    assert_merges(base, write_gguf_adapter(tmp_path / "a.gguf", tensors, alpha=16.0), peft, scale=4)


@pytest.mark.parametrize("prefixes", ["published", "nested"])
def test_a_vision_model_takes_an_adapter_that_leaves_its_encoder_alone(tmp_path, prefixes):
    def untrained(tensors):
        tensors |= {name: 0 * values for name, values in tensors.items() if "vision" in name and "lora_B" in name}

    base = families.write_wrapped(tmp_path / "base", families.GEMMA3, prefixes)
    assert_merges(base, write_adapter(tmp_path / "text", base, ("q_proj", "v_proj"), edit=untrained))
    assert "image encoder" in refusal(base, write_adapter(tmp_path / "both", base))


def test_a_repository_is_downloaded_once_and_is_no_model_in_the_store(tmp_path, base, hub):
    hub.add_folder("Org/Lora", folder := write_adapter(tmp_path / "lora", base))
    assert np.array_equal(logits(base, "Org/Lora"), logits(base, folder))
    asked = hub.requests
    assert np.array_equal(logits(base, "org/lora"), logits(base, folder)) and hub.requests == asked
    assert [entry.name for entry in rabbet._models.store.entries()] == [str(base)]
    hub.add_folder("Org/Model", base)
    assert "has no adapter_config.json" in refusal(base, "Org/Model")
    assert "no repository Org/Missing" in refusal(base, "Org/Missing")


def _with(name, values):
    return {"edit": lambda tensors: tensors.update({name: np.float32(values)})}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "uses DoRA"),
        ({"kasa_config": {"beta": 1}}, "uses kasa_config"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"alora_invocation_tokens": [1]}, "aLoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"init_lora_weights": "pissa"}, "needs a changed base"),
        ({"lora_alpha": "many"}, "adapter_config.json: lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
        ({"targets": ()}, "no weights"),
        (_with(f"{PREFIX}lm_head.weight", np.ones((512, 40))), "modules_to_save"),
        (_with(f"{UP}.lora_B.bias", np.ones(50)), "trained biases"),
        (_with(f"{UP}.lora_B.weight", np.ones((50, 3))), "do not multiply"),
        (_with(f"{UP}.lora_B.weight", np.full((50, 4), np.nan)), "NaN"),
        ({"edit": lambda tensors: tensors.pop(f"{UP}.lora_A.weight")}, "missing"),
    ],
)
def test_what_cannot_be_applied_is_refused(tmp_path, base, config, cause):
    assert cause in refusal(base, write_adapter(tmp_path / "lora", base, **config))


@pytest.mark.parametrize("other", [{"hidden_size": 48}, {"intermediate_size": 60}, {"num_hidden_layers": 3}], ids=str)
def test_an_adapter_of_another_model_is_refused(tmp_path, base, other):
    adapter = write_adapter(tmp_path / "lora", checkpoints.write_model(tmp_path / "other", **other))
    assert "trained for another model" in refusal(base, adapter)


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_tied_embeddings_take_no_adapter(tmp_path, base, target):
    tied = checkpoints.write_model(tmp_path / "tied", tie_word_embeddings=True)
    assert "tied" in refusal(tied, write_adapter(tmp_path / "lora", base, (target,)))


def test_bad_files_are_named(tmp_path, base):
    pair = {"blk.0.ffn_up.weight.lora_a": np.ones((4, 40)), "blk.0.ffn_up.weight.lora_b": np.ones((50, 4))}
    path, folder = tmp_path / "a.gguf", write_adapter(tmp_path / "lora", base)
    for tensors, options, cause in [
        (pair, {"architecture": "qwen2"}, "architecture is 'qwen2'"),
        (pair, {"alpha": 8}, "not a float"),
        (pair, {"adapter.alora.invocation_tokens": [1]}, "aLoRA"),
        (pair | {"blk.0.ffn_norm.weight": np.ones(40)}, {}, "replaces 'blk.0.ffn_norm.weight' whole"),
        (pair | {"blk.0.ffn_up.weight.lora_a": np.ones((5, 40))}, {}, "do not multiply"),
    ]:
        assert cause in refusal(base, write_gguf_adapter(path, tensors, **options))
    path.write_bytes(write_gguf_adapter(path, pair).read_bytes()[:-64])
    assert "cut short" in refusal(base, path)
    assert "not a LoRA adapter" in refusal(base, weights(base)[0])
    assert "no file or folder" in refusal(base, tmp_path / "missing")
    assert "has no adapter_config.json" in refusal(base, base)
    assert "name the folder" in refusal(base, folder / "adapter_model.safetensors")
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    assert "pickles" in refusal(base, folder)


@pytest.mark.parametrize("adapters", ["./lora", ["./lora"], {"": "./lora"}, {"a\nb": "./lora"}, {1: "a"}, {"a": None}])
def test_the_argument_is_checked_before_the_model_is_looked_for(adapters):
    with pytest.raises(rabbet.InvalidRequest, match=r"^adapters must"):
        rabbet.load("missing.gguf", adapters=adapters)
