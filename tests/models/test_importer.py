import json
import tracemalloc

import llama_cpp
import numpy as np
import pytest
from gguf import GGUFReader, GGUFWriter
from support import checkpoints
from support.models import files_in, open_llama, resolve_error, weights

from rabbet._models.importer.tensors import StoredTensor, Tensor, write_gguf

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


@pytest.fixture
def folder(tmp_path):
    return checkpoints.write_model(tmp_path / "tiny")


def metadata(folder):
    fields = GGUFReader(weights(folder)[0]).fields
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): field.contents() for key, field in fields.items()}


def split_by(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, checkpoints.BYTE_LEVEL | {"use_regex": False}]}


def test_a_folder_is_imported_once_and_again_when_it_changes(folder):
    (path,) = weights(folder)
    first = path.stat().st_mtime_ns
    assert weights("tiny") == (path,)
    assert path.stat().st_mtime_ns == first
    (folder / "chat_template.jinja").write_text("new")
    assert metadata(folder)["chat_template"] == "new"


def test_matrices_are_q8_0_where_their_rows_allow(folder):
    checkpoints.write_model(folder, hidden_size=64)
    types = {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(weights(folder)[0]).tensors}
    assert [types[f"blk.0.ffn_{name}.weight"] for name in ("up", "down", "norm")] == ["Q8_0", "F16", "F32"]


def test_smollm3_has_defaults_of_its_own(folder):
    config = json.loads((checkpoints.write_model(folder, **checkpoints.SMOLLM3) / "config.json").read_bytes())
    del config["tie_word_embeddings"]
    checkpoints.write_json(folder / "config.json", config)
    found = metadata(folder)
    assert (found["general.architecture"], found["smollm3.rope.freq_base"]) == ("smollm3", 2e6)


def test_the_publishers_sampling_is_recorded(folder):
    def recorded():
        return {key.split(".")[-1]: value for key, value in metadata(folder).items() if "general.sampling." in key}

    assert recorded() == {}
    sampling = {"top_k": 20, "top_p": 0.75, "min_p": 0}
    checkpoints.write_json(
        folder / "generation_config.json", sampling | {"temperature": 0.5, "repetition_penalty": 1.25}
    )
    assert recorded() == sampling | {"temp": 0.5, "penalty_repeat": 1.25}
    checkpoints.write_json(folder / "generation_config.json", {"temperature": 1e99})
    assert "generation_config.json" in resolve_error(folder)


def test_memory_does_not_grow_with_a_tensor(tmp_path):
    shape = (4096, 2048)
    np.ones(shape, np.float32).tofile(tmp_path / "big")
    tensor = Tensor("big", shape, StoredTensor(tmp_path / "big", 0, "F32", shape).blocks())
    tracemalloc.start()
    write_gguf(tmp_path / "out", GGUFWriter(None, "llama"), [tensor])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (tmp_path / "out").stat().st_size / 2


@pytest.mark.parametrize(
    ("tokenizer", "expected"),
    [
        (checkpoints.byte_level_tokenizer(), {"pre": "gpt-2"}),
        (checkpoints.byte_level_tokenizer(split_by(LLAMA3_WORDS)), {"pre": "dbrx"}),
        (checkpoints.byte_level_tokenizer(split_by(LLAMA3_WORDS.replace("{1,3}", ""))), {"pre": "qwen2"}),
        (checkpoints.sentencepiece_tokenizer(normalizer=SPACES), {"model": "llama", "add_space_prefix": False}),
        (
            checkpoints.sentencepiece_tokenizer(
                normalizer={"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, SPACES]}
            ),
            {"model": "llama", "add_space_prefix": True},
        ),
        (
            checkpoints.sentencepiece_tokenizer(
                pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
            ),
            {"metaspace.prepend_scheme": "first"},
        ),
    ],
)
def test_the_matching_tokenizer_is_found_and_decodes_text_back(folder, tokenizer, expected):
    checkpoints.write_model(folder, tokenizer=tokenizer)
    assert expected.items() <= metadata(folder).items()
    text = "Hello the world\n é🙂".encode()
    with open_llama(weights(folder)[0]) as model:
        assert model.detokenize(model.tokenize(text, add_bos=False)).lstrip() == text


@pytest.mark.parametrize(
    "tokenizer",
    [
        checkpoints.byte_level_tokenizer(normalizer={"type": "Lowercase"}),
        checkpoints.byte_level_tokenizer(split_by(".")),
    ],
)
def test_a_tokenizer_that_llama_cpp_cannot_match_is_refused(folder, home, tokenizer):
    checkpoints.write_model(folder, tokenizer=tokenizer)
    assert "no tokenizer in llama.cpp matches its tokenizer.json" in resolve_error(folder)
    assert files_in(home) == []


def test_bos_is_added_only_if_the_tokenizer_adds_it(folder):
    assert metadata(folder)["add_bos_token"] is False
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    processor = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    }
    checkpoints.write_model(folder, tokenizer=checkpoints.byte_level_tokenizer(post_processor=processor))
    assert {"add_bos_token": True, "bos_token_id": 1}.items() <= metadata(folder).items()


def test_every_end_token_ends_generation(folder):
    specials = ["<|eot_id|>", "<|eom_id|>", "<done>", "<over>", "<other>"]
    checkpoints.write_model(folder, tokenizer=checkpoints.byte_level_tokenizer(specials=specials))
    checkpoints.write_json(folder / "generation_config.json", {"eos_token_id": [3, 4, 5, 6]})
    with open_llama(weights(folder)[0]) as model:
        vocab = llama_cpp.llama_model_get_vocab(model.model)
        assert [token for token in range(20) if llama_cpp.llama_vocab_is_eog(vocab, token)] == [2, 3, 4, 5, 6]
    checkpoints.write_json(folder / "generation_config.json", {"eos_token_id": [5, 6, 7]})
    assert "more than a GGUF can record" in resolve_error(folder)


def test_named_templates_and_tokens_from_the_tokenizer_config(folder):
    new_id = len(checkpoints.byte_level_tokenizer()["model"]["vocab"])
    config = {
        "eos_token": {"content": "<stop>"},
        "added_tokens_decoder": {new_id: {"content": "<stop>", "special": True}},
        "chat_template": [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    expected = {"eos_token_id": new_id, "eot_token_id": None, "chat_template": "A", "chat_template.tool_use": "B"}
    found = metadata(folder)
    assert {key: found.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"model_type": "mamba"}, "architecture is mamba"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "custom.Model"}}, "code of its own"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantised"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"partial_rotary_factor": 0.5}, "a part of each"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 2}}, "longrope"),
        (checkpoints.SMOLLM3 | {"architectures": ["SmolLM3ForTokenClassification"]}, "SmolLM3ForTokenClassification"),
        (checkpoints.SMOLLM3 | {"no_rope_layers": [1, 0]}, "every fourth layer"),
        (checkpoints.SMOLLM3 | {"no_rope_layer_interval": 2}, "every fourth layer"),
        (checkpoints.SMOLLM3 | {"layer_types": ["full_attention", "sliding_attention"]}, "sliding window"),
        (checkpoints.SMOLLM3 | {"mlp_bias": True}, "biases"),
        (checkpoints.SMOLLM3 | {"rope_scaling": checkpoints.LLAMA3_SCALING}, "llama3"),
        ({"vocab_size": 100}, "hold 100 tokens"),
        ({"dtype": "I8"}, "is I8"),
        ({"edit_weights": lambda w: w.update({"model.extra": w["model.norm.weight"]})}, "model.extra"),
    ],
)
def test_what_cannot_be_represented_points_to_gguf_repositories(folder, overrides, cause):
    message = resolve_error(checkpoints.write_model(folder, **overrides))
    assert cause in message
    assert "GGUF repository" in message


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda w: w.pop("lm_head.weight"), "lm_head.weight is missing"),
        (lambda w: w.update({"lm_head.weight": w["lm_head.weight"][:-1]}), "shape (511, 40)"),
        (lambda w: w["lm_head.weight"].put(7, np.nan), "NaN"),
    ],
)
def test_wrong_weights_are_named(folder, home, edit, cause):
    assert cause in resolve_error(checkpoints.write_model(folder, edit_weights=edit))
    assert files_in(home) == []


@pytest.mark.parametrize(
    ("filename", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-10], "cut short"),
        ("model.safetensors", lambda data: data[:20], "cut short"),
        ("model.safetensors", lambda _: b"", "empty"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("config.json", lambda data: data[:-1], "not valid JSON"),
        ("config.json", lambda _: b"[]", "not a JSON object"),
        ("config.json", lambda data: data.replace(b"40", b'"wide"'), "hidden_size"),
        ("tokenizer.json", lambda _: b"{}", "cannot read"),
        ("tokenizer_config.json", lambda data: data.replace(b"</s>", b"<nope>"), "<nope>"),
    ],
)
def test_a_damaged_file_is_named(folder, filename, damage, cause):
    (folder / filename).write_bytes(damage((folder / filename).read_bytes()))
    message = resolve_error(folder)
    assert filename in message
    assert cause in message


@pytest.mark.parametrize(
    "filename", ["config.json", "tokenizer.json", "model.safetensors.index.json", "model-00002-of-00002.safetensors"]
)
def test_a_missing_file_is_named(tmp_path, filename):
    folder = checkpoints.write_model(tmp_path / "sharded", shards=2)
    (folder / filename).unlink()
    assert filename in resolve_error(folder)
