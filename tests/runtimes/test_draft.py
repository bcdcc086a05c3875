"""Draft models on llama.cpp. A tiny model drafts for itself, so a draft is wrong only if a cache is."""

import shutil
from contextlib import closing
from dataclasses import replace

import pytest
from support.cold_logits import Witness, guarded_reply
from support.fake_gpu import FakeGpu
from support.fakes import VOCABULARY, runtime_of
from support.tiny_models import KINDS, write_model

import rabbet
from rabbet import InvalidRequest, ModelPool
from rabbet._cli.app import dispatch
from rabbet._core.options import LoadOptions
from rabbet._core.vocabulary import Special
from rabbet._engine.runtime import Costs
from rabbet._runtimes.llama_cpp import context
from rabbet._runtimes.llama_cpp.draft import DraftRuntime, common_vocabulary
from rabbet._runtimes.llama_cpp.planner import MemoryBudget, ModelParts, plan_model
from rabbet._runtimes.llama_cpp.runtime import LlamaRuntime

EXACT = {"threads": 1, "context": 512, "cache_type": "f32"}


@pytest.fixture
def plain(tmp_path):
    return write_model("plain", tmp_path)


@pytest.fixture
def cheap(monkeypatch):
    """Costs at which any draft pays."""
    monkeypatch.setattr(context, "_CPU_COSTS", Costs.linear(0.001))
    monkeypatch.setattr(DraftRuntime, "costs_beside", lambda *_: Costs.linear(0.001).scaled(0.001))


def two_turns(model):
    chat, options = model.chat(), {"max_tokens": 40, "temperature": 0, "regex": "[a-z]{60}"}
    return [chat.send(text, **options) for text in ("Hello there", "And again")]


@pytest.mark.parametrize("kind", [*KINDS, "qwen3.5"])
def test_every_kind_of_model_can_draft_and_changes_no_reply(kind, plain, tmp_path, cheap):
    draft = write_model(kind, tmp_path)
    target = plain if kind == "recurrent" else draft  # whose state llama.cpp cannot roll back
    with rabbet.load(target, **EXACT) as alone, rabbet.load(target, draft=draft, **EXACT) as drafting:
        expected, replies = two_turns(alone), two_turns(drafting)
    assert [reply.text for reply in replies] == [reply.text for reply in expected]
    assert target != draft or all(reply.usage.drafted_tokens >= 25 for reply in replies)


@pytest.mark.parametrize("kind", ["plain", "qwen3.5"])
def test_a_guard_takes_tokens_back_while_a_model_drafts(kind, tmp_path, cheap, monkeypatch, caplog):
    path = write_model(kind, tmp_path)
    with (
        rabbet.load(path, draft=path, **EXACT) as model,
        closing(Witness(runtime_of(model), monkeypatch)) as witness,
    ):
        assert guarded_reply(model).usage.drafted_tokens > 5
        assert max(witness.gaps()) < 5e-3 and "drafting failed" not in caplog.text


def test_the_plan_holds_the_draft_model_on_the_device_of_the_output_layer(install, plain, tmp_path):
    draft, (card,) = write_model("qwen3-moe", tmp_path), install(FakeGpu("GPU0", 2 << 30))
    for layers in (0, 2):
        options, budget = LoadOptions(threads=1, context=256, gpu_layers=layers), MemoryBudget()
        with closing(LlamaRuntime(ModelParts([plain], draft=[draft]), options, budget)) as runtime:
            whole = options.replace(gpu_layers=-1 if layers else 0)
            assert (
                runtime.plan.total
                == plan_model(ModelParts([plain]), options).total + plan_model(ModelParts([draft]), whole).total
            )
            assert runtime.plan.taken["GPU0"] == pytest.approx(card.used, rel=0.05)
            idle = runtime.capacity.offload_budget + runtime.draft.capacity.offload_budget
            assert idle == pytest.approx(runtime.plan.offload(None), abs=2) and budget.reservations[0]() > idle
    assert not card.used


def test_both_caches_stay_within_cache_memory(plain):
    options = LoadOptions(cache_memory=4 << 20)
    alone, both = plan_model(ModelParts([plain]), options), plan_model(ModelParts([plain], draft=[plain]), options)
    assert both.cache <= 2 << 20 and both.cells < alone.cells


def test_a_pool_counts_the_draft_model_in_its_targets_share(plain, tmp_path, cheap):
    models = {"alone": plain, "drafting": {"model": plain, "draft": shutil.copy(plain, tmp_path / "small.gguf")}}
    with ModelPool(models, memory=1 << 30, **EXACT) as pool:
        sizes = {name: member.plan().total() for name, member in pool._members.items()}
        with pool.use("drafting") as model:
            assert two_turns(model)[0].usage.drafted_tokens >= 25
            assert sizes["drafting"] - sizes["alone"] >= runtime_of(model).plan.total.total() // 2
    with pytest.raises(InvalidRequest, match="draft is for one model"):
        ModelPool({"a": plain, "b": plain}, draft=plain)


def test_a_pool_whose_draft_model_is_gone_names_no_other_model(plain, tmp_path, monkeypatch):
    monkeypatch.setattr("rabbet._models.catalog.suggestion", lambda *_: "; did you mean private-model?")
    with ModelPool({"tiny": {"model": plain, "draft": shutil.copy(plain, tmp_path / "small.gguf")}}, **EXACT) as pool:
        (tmp_path / "small.gguf").unlink()
        with pytest.raises(rabbet.ModelError, match=r"small\.gguf") as raised, pool.use("tiny"):
            pass
    assert "private-model" not in str(raised.value) and str(tmp_path) not in str(raised.value)


def test_a_draft_model_is_weighed_by_its_measured_time_or_else_by_its_size(smollm):
    with closing(LlamaRuntime(ModelParts([smollm], draft=[smollm]), LoadOptions(threads=1, context=64))) as runtime:
        draft, costs = runtime.draft, runtime.capacity.costs
        draft.capacity = replace(draft.capacity, costs=replace(costs, seconds=0.01))
        assert draft.costs_beside(runtime.weights, costs).of(1) == 1
        assert draft.costs_beside(runtime.weights, replace(costs, seconds=0.1)).of(1) == pytest.approx(0.1)


def test_vocabularies_may_differ_only_in_special_unused_and_further_tokens():
    padded = replace(VOCABULARY, pieces=[*VOCABULARY.pieces[:-2], Special(258, "<think>"), b"", b"more"])
    assert common_vocabulary(VOCABULARY, padded).pieces == VOCABULARY.pieces
    assert common_vocabulary(padded, VOCABULARY).pieces == padded.pieces[:-1]


def test_what_cannot_draft_or_be_drafted_for_is_refused(plain, smollm, tiny_embedder, tmp_path):
    for model, draft, message in [
        (plain, smollm, r"draft has another vocabulary than the model \(token \d+ is '.*' to it and '.*' to the"),
        (plain, tiny_embedder, "draft must be a model that writes text"),
        (tiny_embedder, plain, "draft is for a chat model"),
        (write_model("recurrent", tmp_path), plain, "draft cannot be used with this model: it is recurrent"),
        ("http://127.0.0.1:9", plain, "draft is for a model on this machine"),
        (plain, "http://127.0.0.1:9", "draft must be a model on this machine"),
        (plain, "", "draft must be the name"),
        (plain, 3, "draft must be the name"),
    ]:
        with pytest.raises(InvalidRequest, match=message) as raised:
            rabbet.load(model, draft=draft)
        assert raised.value.field == "draft"


def test_the_command_line_takes_a_draft_model_and_names_the_flag(plain, tiny_embedder, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    command = ["run", str(plain), "Hi", "--regex=[a-z]{9}", "--temperature=0", "--threads=1", "--context=256"]
    printed = [dispatch([*command, *flags]) or capsys.readouterr().out for flags in ([], [f"--draft={plain}"])]
    assert printed[0] == printed[1] and len(printed[0].strip()) == 9
    assert dispatch([*command, f"--draft={tiny_embedder}"]) == 1
    assert "--draft must be a model that writes text" in capsys.readouterr().err
