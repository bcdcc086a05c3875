"""Qwen, Mistral and Gemma 3 compute what transformers computes, however they were saved."""

import io
import json
from contextlib import closing

import numpy as np
import PIL.Image
import pytest
from gguf import GGUFReader
from models.test_logits import RECORDED, TOLERANCE, tiny_error
from support import checkpoints, families
from support.families import GEMMA3, MINISTRAL3, MISTRAL, QWEN2, QWEN3, VARIANTS, YARN
from support.models import resolve_error, weights

import rabbet
from rabbet._core.gguf_header import read_header
from rabbet._core.images import read_image
from rabbet._core.options import LoadOptions
from rabbet._models.importer.gemma3 import read_gemma3, read_gemma3_text
from rabbet._models.importer.source import Source
from rabbet._models.resolve import resolve
from rabbet._runtimes.llama_cpp.planner import ModelParts
from rabbet._runtimes.llama_cpp.runtime import LlamaRuntime

MISTRAL3 = {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"]}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "m"


def metadata(folder):
    return read_header(weights(folder)[0]).metadata


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_agree_with_transformers(folder, variant):
    assert tiny_error(families.write_model(folder, **VARIANTS[variant]), variant) < TOLERANCE


def test_the_tolerance_would_notice_an_ignored_option():
    for variant in (name for name in VARIANTS if "/" in name):
        assert np.abs(np.array(RECORDED[variant]) - RECORDED[variant.partition("/")[0]]).max() > 5 * TOLERANCE, variant


@pytest.mark.parametrize("prefixes", families.PREFIXES)
def test_gemma_3_encodes_an_image_as_transformers_does(folder, prefixes):
    tokenizer = checkpoints.byte_level_tokenizer(specials=["<start_of_image>", "<end_of_image>"])
    files = resolve(families.write_wrapped(folder, GEMMA3 | {"tokenizer": tokenizer}, prefixes))
    assert tiny_error(folder, "gemma3") < TOLERANCE
    PIL.Image.fromarray(families.PIXELS).save(file := io.BytesIO(), "PNG")
    with closing(
        LlamaRuntime(ModelParts(files.weights, files.projector), LoadOptions(context=256, threads=1))
    ) as runtime:
        opener, chunk, closer = runtime.projector.preprocess(read_image(file.getvalue(), "auto"))
        chunk.encode()
    assert (opener, closer) == (3, 4)
    assert np.abs(chunk.embeddings - RECORDED["gemma3 image"]).max() < 0.05


def test_the_processors_pixel_statistics_are_found_in_either_file(folder):
    def mean():
        return GGUFReader(resolve(folder).projector).fields["clip.vision.image_mean"].contents()

    families.write_wrapped(folder, GEMMA3)
    checkpoints.write_json(folder / "preprocessor_config.json", {"image_mean": [0.25] * 3, "size": {"height": 32}})
    assert mean() == [0.25] * 3
    checkpoints.write_json(folder / "processor_config.json", {"image_processor": {"image_mean": [0.75] * 3}})
    assert mean() == [0.75] * 3


@pytest.mark.parametrize(
    ("variant", "options", "reason"),
    [
        ("gemma3", {"sees": False}, "its weights hold no image encoder"),
        ("mistral", MISTRAL3, "rabbet cannot import its image encoder"),
        ("ministral3/sharpened", MISTRAL3 | {"prefixes": "nested"}, "rabbet cannot import its image encoder"),
    ],
)
def test_a_model_that_is_left_with_text_alone_says_so(folder, capsys, variant, options, reason):
    assert resolve(families.write_wrapped(folder, VARIANTS[variant], **options)).projector is None
    assert f"will read text only: {reason}" in capsys.readouterr().err
    assert tiny_error(folder, variant) < TOLERANCE


def test_gemma_3_4b_leaves_most_of_its_shape_to_the_defaults(folder):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    source = Source((), folder.joinpath)
    whole = read_gemma3({"eos_token_id": [1, 106], "text_config": text | {"rope_scaling": families.LINEAR}}, source)
    model = read_gemma3_text(whole.text_config)
    config = model.config
    assert (config.vocab_size, config.num_attention_heads, config.kv_heads, config.head_size) == (262208, 8, 4, 256)
    assert (model.context, model.rope.rope_theta, model.rope.factor) == (131072, 1e6, 8)
    assert [layer for layer, slides in enumerate(model.sliding) if not slides] == [5, 11, 17, 23, 29]
    assert whole.text_config["eos_token_id"] == [1, 106]


def test_yarn_lengthens_the_context(folder):
    assert metadata(families.write_model(folder, **VARIANTS["qwen2/yarn"]))["qwen2.context_length"] == 16 * 32


def test_a_window_that_holds_the_whole_context_is_none(folder):
    assert (
        metadata(families.write_model(folder, **MISTRAL | {"sliding_window": 256}))["general.architecture"] == "llama"
    )
    window = {"use_sliding_window": True, "sliding_window": 256}
    assert tiny_error(families.write_model(folder, **QWEN2 | window), "qwen2") < TOLERANCE


@pytest.mark.parametrize("variant", ["qwen3", "mistral/window", "gemma3"])
def test_an_import_chats_beyond_its_window_as_when_cold(folder, variant):
    families.write_model(folder, **VARIANTS[variant])

    options = {"temperature": 0, "max_tokens": 4}

    def load():
        return rabbet.load(folder, context=256, threads=1)

    with load() as model:
        chat = model.chat()
        chat.send("Hello world, the quick brown fox " * 2, **options)
        history = list(chat.messages)
        warm = chat.send("and then?", **options)
    with load() as model:
        assert model.chat(messages=history).send("and then?", **options).text == warm.text
    assert warm.usage.cached_tokens > 16


@pytest.mark.parametrize(("change", "has_head"), [(0, False), (1, True)])
def test_a_tied_head_is_kept_only_if_it_has_moved(folder, change, has_head):
    def store_both(stored):
        stored["lm_head.weight"] = stored["model.embed_tokens.weight"].copy()
        stored["lm_head.weight"][-1] += change

    families.write_model(folder, **QWEN3, tie_word_embeddings=True, edit_weights=store_both)
    assert ("output.weight" in read_header(weights(folder)[0]).tensors) == has_head


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (QWEN2 | {"use_sliding_window": True}, "Qwen2 has no sliding window"),
        (QWEN2 | {"head_dim": 16}, "head_dim"),
        (QWEN3 | {"attention_bias": True}, "no biases"),
        (QWEN3 | {"architectures": ["Qwen3ForSequenceClassification"]}, "Qwen3ForSequenceClassification"),
        (QWEN3 | {"rope_scaling": YARN | {"beta_fast": 16}}, "a ramp of its own"),
        (QWEN3 | {"rope_scaling": checkpoints.LLAMA3_SCALING}, "llama3, not linear or yarn"),
        (QWEN3 | {"quantization_config": {"quant_method": "bitsandbytes"}}, "save it in 16 bits"),
        (MISTRAL | {"sliding_window": 8, "layer_types": [families.FULL]}, "lists 1 layers, not 2"),
        (MINISTRAL3, "has YaRN scaling"),
        (GEMMA3 | {"rope_scaling": YARN}, "yarn, not linear"),
        (GEMMA3 | {"rope_parameters": {families.SLIDING: families.LINEAR}}, "linear, not the default"),
        (GEMMA3 | {"hidden_activation": "silu"}, "activation is silu"),
        (GEMMA3 | {"use_bidirectional_attention": True}, "only to what came before"),
        (GEMMA3 | {"layer_types": ["chunked_attention"] * 6}, "layer_types"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(folder, overrides, cause):
    assert cause in resolve_error(families.write_model(folder, **overrides))


def test_a_wrapper_is_checked_too(folder):
    assert "already quantised" in resolve_error(families.write_wrapped(folder, GEMMA3, quantization_config={"bits": 4}))
    assert "Gemma3Model" in resolve_error(families.write_wrapped(folder, GEMMA3, architectures=["Gemma3Model"]))
    assert "groups of patches" in resolve_error(families.write_wrapped(folder, GEMMA3, mm_tokens_per_image=256))
    config = json.loads((folder / "config.json").read_bytes())
    checkpoints.write_json(folder / "config.json", config | {"text_config": None})
    assert "text_config" in resolve_error(folder)
