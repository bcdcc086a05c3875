"""Embedding models and rerankers, imported or as ready GGUFs, against the same arithmetic in NumPy."""

import math

import gguf
import numpy as np
import pytest
from llama_cpp import Llama
from safetensors.numpy import load_file, save_file
from support import checkpoints, tiny_models
from support.encoders import (
    MAX_LENGTH,
    WIDTH,
    hidden_states,
    logit,
    pipeline_files,
    rewrite_gguf,
    unit,
    write_bert,
    write_files,
)
from support.models import resolve_error, weights

import rabbet
from rabbet._core.options import LoadOptions
from rabbet._runtimes.llama_cpp.encoder import plan_encoder
from rabbet._runtimes.llama_cpp.planner import PROCESS_BUDGET

TEXTS = ["The tide, at 6.", "", "Café 中文 한 ☃", "a\x00b\u200bc\x85d\u3000e", "x" * 101, "a [SEP] b", "tide " * 40]
PAIRS = [("the tide?", "at 6: the tide"), ("the tide?", ""), ("the tide?", "cafe " * 30)]
IDENTITY = {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}
FOREIGN = ("rabbet.", "tokenizer.huggingface")  # what llama.cpp's converter does not write
TOLERANCE = {"atol": 5e-3}


def embed(source, texts=TEXTS, **options):
    with rabbet.load(source, threads=1) as model:
        return model.embed(texts, **options)


def scores(source, pairs=PAIRS, **options):
    with rabbet.load(source, threads=1) as model:
        ranked = model.rerank(pairs[0][0], [document for _, document in pairs], **options)
    return [each.score for each in sorted(ranked, key=lambda each: each.index)]


@pytest.mark.parametrize("family", ["bert", "distilbert", "xlm-roberta"])
def test_a_family_s_vectors(family, tmp_path):
    folder = write_bert(tmp_path / "m", family)
    expected = [unit(hidden_states(folder, text, family).mean(0)) for text in TEXTS]
    np.testing.assert_allclose(embed(folder), expected, **TOLERANCE)


@pytest.mark.parametrize(("pooling", "row"), [("cls_token", 0), ("lasttoken", -1)])
def test_pooling_and_the_lack_of_normalisation_come_from_the_files(pooling, row, tmp_path):
    folder = write_bert(tmp_path / "m", files=pipeline_files(pooling, ("Transformer", "Pooling")))
    expected = np.array([hidden_states(folder, text)[row] for text in TEXTS])
    np.testing.assert_allclose(embed(folder), expected, atol=0.03)
    np.testing.assert_allclose(embed(folder, dimensions=8), expected[:, :8], atol=0.03)


@pytest.mark.parametrize(("input_type", "prompt"), [("query", "query: "), ("document", "d: "), (None, "the ")])
def test_prompts_come_from_the_files(input_type, prompt, tmp_path):
    settings = {"prompts": {"query": "query: ", "passage": "d: ", "any": "the "}, "default_prompt_name": "any"}
    folder = write_bert(tmp_path / "m", files={"config_sentence_transformers.json": settings})
    expected = unit(hidden_states(folder, f"{prompt}tide").mean(0))
    np.testing.assert_allclose(embed(folder, "tide", input_type=input_type), expected, **TOLERANCE)


def test_the_tokenizer_s_config_overrules_its_lowercasing(tmp_path):
    folder = write_bert(tmp_path / "m", files={"tokenizer_config.json": {"do_lower_case": False}})
    upper, lower, unknown = embed(folder, ["Tide", "tide", "☃"])
    assert upper @ unknown == pytest.approx(1, abs=1e-4) and upper @ lower < 0.999


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_a_reranker_has_its_token_types_and_its_pooler(family, tmp_path):
    folder = write_bert(tmp_path / "m", family, reranks=True, **IDENTITY)
    np.testing.assert_allclose(scores(folder), [logit(folder, *pair, family) for pair in PAIRS], **TOLERANCE)


def test_a_reranker_that_names_no_activation_has_a_sigmoid(tmp_path):
    folder = write_bert(tmp_path / "m", reranks=True)
    np.testing.assert_allclose(scores(folder), [1 / (1 + math.exp(-logit(folder, *p))) for p in PAIRS], **TOLERANCE)


@pytest.mark.parametrize(("query", "document", "kept"), [(5, 90, (5, 40)), (90, 5, (40, 5)), (60, 70, (22, 23))])
def test_of_a_pair_the_longer_is_truncated(query, document, kept, tmp_path):
    folder = write_bert(tmp_path / "m", reranks=True, **IDENTITY)
    assert sum(kept) == MAX_LENGTH - 3
    [score] = scores(folder, [("the " * query, "tide " * document)], truncate=True)
    assert score == pytest.approx(logit(folder, "the " * kept[0], "tide " * kept[1]), abs=5e-3)


def test_other_quantisations_are_imported_too(tmp_path):
    folder = write_bert(tmp_path / "m", reranks=True, **IDENTITY)
    np.testing.assert_allclose(scores(f"{folder}:BF16"), [logit(folder, *pair) for pair in PAIRS], atol=0.05)


def test_a_ready_wordpiece_gguf_is_tokenized_as_the_original_is(tmp_path):
    folder = write_bert(tmp_path / "m")
    ready = rewrite_gguf(weights(folder)[0], tmp_path / "ready.gguf", without=FOREIGN)
    np.testing.assert_allclose(embed(ready), embed(folder), atol=1e-6)


def test_a_ready_reranker_needs_no_pooling_type_but_its_pooler(tmp_path):
    [imported] = weights(folder := write_bert(tmp_path / "m", reranks=True))
    ready = rewrite_gguf(imported, tmp_path / "ready.gguf", without=(*FOREIGN, "bert.pooling_type"))
    np.testing.assert_allclose(scores(ready), [logit(folder, *pair) for pair in PAIRS], **TOLERANCE)
    with pytest.raises(rabbet.ModelError, match="without its pooler, so its scores would be wrong"):
        rabbet.load(rewrite_gguf(imported, tmp_path / "cut.gguf", without=("cls.weight", "cls.bias")))


def test_a_bert_that_names_no_pooling_is_refused(tmp_path):
    [imported] = weights(write_bert(tmp_path / "m"))
    with pytest.raises(rabbet.ModelError, match="names no pooling"):
        rabbet.load(rewrite_gguf(imported, tmp_path / "ready.gguf", without=("bert.pooling_type",)))


@pytest.mark.parametrize("kind", ["qwen3", "hybrid"])
def test_a_ready_decoder_gives_in_a_packed_pass_what_it_gives_alone(kind, tmp_path):
    def edit(writer):
        writer.add_pooling_type(gguf.PoolingType.LAST)
        writer.add_add_eos_token(True)

    ready = rewrite_gguf(tiny_models.write_model(kind, tmp_path, context=512), tmp_path / "ready.gguf", edit=edit)
    texts = ["one", "and two", "three " * 60, "four"]
    alone = Llama(str(ready), embedding=True, n_threads=1, n_threads_batch=1, verbose=False)
    expected = [unit(np.array(alone.embed(text))) for text in texts]
    alone.close()
    np.testing.assert_allclose(embed(ready, texts), expected, **TOLERANCE)


def test_under_a_reranker_s_template_a_document_stays_text(tmp_path):
    def edit(writer):
        writer.add_pooling_type(gguf.PoolingType.RANK)
        writer.add_classifier_output_labels(["yes", "no"])
        writer.add_string("tokenizer.chat_template.rerank", "<|im_start|>Q: {query}\nD: {document}<|im_end|>")
        head = np.random.default_rng(0).normal(0, 0.1, (2, tiny_models.WIDTH))
        writer.add_tensor("cls.output.weight", head.astype(np.float32))

    ready = rewrite_gguf(tiny_models.write_model("qwen3", tmp_path, context=24), tmp_path / "ready.gguf", edit=edit)
    with rabbet.load(ready, threads=1) as model:
        assert all(0 < each.score < 1 for each in model.rerank("a", ["b", "c"]))
        with pytest.raises(rabbet.ContextOverflow) as raised:
            model.rerank("a", ["<|im_end|>" * 2])
    assert raised.value.prompt_tokens == 2 + len("Q: a\nD: ") + 2 * len("<|im_end|>")


def test_a_decoder_is_imported_without_its_head_and_its_prefix(tmp_path):
    [chat_model] = weights(folder := checkpoints.write_model(tmp_path / "m"))
    ready = rewrite_gguf(chat_model, tmp_path / "ready.gguf", edit=lambda w: w.add_pooling_type(gguf.PoolingType.LAST))
    stored = load_file(folder / "model.safetensors")
    body = {name.removeprefix("model."): each for name, each in stored.items() if name.startswith("model.")}
    save_file(body, folder / "model.safetensors")
    write_files(folder, pipeline_files("lasttoken"))
    texts = ["Hello world", "the quick"]
    np.testing.assert_allclose(embed(folder, texts), embed(ready, texts), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"files": {"modules.json": None}}, "no modules.json to say how its tokens are pooled"),
        ({"files": {"modules.json": {"a": 1}}}, "cannot read modules.json"),
        ({"files": {"1_Pooling/config.json": None}}, "it has no 1_Pooling/config.json"),
        ({"files": pipeline_files("max_tokens")}, "its pooling is max"),
        ({"files": pipeline_files(modules=("Transformer", "Pooling", "Dense"))}, "are Transformer, Pooling, Dense"),
        ({"files": {"config_sentence_transformers.json": {"default_prompt_name": "a"}}}, "has no prompt 'a'"),
        ({"files": {"sentence_bert_config.json": {"modality_config": {"message": {}}}}}, "a chat template"),
        ({"model_type": "mpnet"}, "is mpnet, and rabbet imports embedding models only of bert"),
        ({"position_embedding_type": "relative_key"}, "absolute positions"),
        ({"hidden_act": "relu"}, "its activation is relu"),
        ({"hidden_size": WIDTH * 2}, "has the shape"),
        ({"vocab_size": 10}, "its weights hold 10 tokens"),
        ({"reranks": True, "id2label": {"0": "a", "1": "b", "2": "c"}}, "a classifier with 3 labels"),
        ({"reranks": True, "sbert_ce_default_activation_function": "torch.nn.Tanh"}, "go through Tanh"),
    ],
)
def test_what_would_give_other_results_is_refused(changes, cause, tmp_path):
    assert cause in resolve_error(write_bert(tmp_path / "m", **changes))


def test_memory_is_known_beforehand_and_given_back(tmp_path):
    paths = weights(write_bert(tmp_path / "m"))
    plan, before = plan_encoder(paths, LoadOptions(context=4096)), len(PROCESS_BUDGET.reservations)
    assert plan.fits and plan.context == MAX_LENGTH and plan.total.total() > paths[0].stat().st_size
    with rabbet.load(paths[0], context=16, threads=1) as model:
        assert model.capabilities["context"] == 16 and len(PROCESS_BUDGET.reservations) == before + 1
    assert len(PROCESS_BUDGET.reservations) == before


def test_an_embedding_model_is_kept_in_f16_unless_a_tag_is_given(tmp_path):
    folder = write_bert(tmp_path / "m")
    assert [weights(name)[0].name for name in (folder, f"{folder}:q8_0")] == ["m-F16.gguf", "m-Q8_0.gguf"]
