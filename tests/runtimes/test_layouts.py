"""Weights in two layouts: repacked for small passes, and as in the file for large ones."""

import shutil
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from gguf import LlamaFileType
from support.tiny_models import write_model

from rabbet._core.errors import ModelError
from rabbet._core.gguf_header import read_header
from rabbet._core.options import LoadOptions
from rabbet._engine.runtime import Feed
from rabbet._runtimes.llama_cpp import runtime
from rabbet._runtimes.llama_cpp.library import llama
from rabbet._runtimes.llama_cpp.planner import ModelParts
from rabbet._runtimes.llama_cpp.quantiser import quantise
from rabbet._runtimes.llama_cpp.weights import Weights

SIZES = [40, 1, 33, 32, 4, 64]


@pytest.fixture(scope="module", params=["plain", "qwen3-moe"])
def path(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    quantise(write_model(request.param, folder), path := folder / "q4.gguf", LlamaFileType.MOSTLY_Q4_0, lambda: None)
    with closing(Weights([path])) as weights:
        if not weights.repacked:
            pytest.skip("this build of llama.cpp repacks nothing")
    return path


@pytest.fixture
def load(path, monkeypatch, tmp_path):
    monkeypatch.delenv("RABBET_TUNE")
    monkeypatch.setenv("RABBET_HOME", str(tmp_path))
    monkeypatch.setattr(runtime, "tune", lambda *_: None)
    monkeypatch.setattr(runtime, "has_accelerator", lambda: False)

    def load(layout, budget=runtime.PROCESS_BUDGET, **options):
        monkeypatch.setattr(runtime, "choose_layout", lambda *_: layout)
        return closing(
            runtime.LlamaRuntime(ModelParts([path]), LoadOptions(threads=1, context=512, **options), budget=budget)
        )

    return load


def logits_by_size(model):
    found = {}
    for size in SIZES:
        found[size] = model.decode([Feed(0, 0, range(5, 5 + size), [size - 1])])[0][0].copy()
        model.rewind(0, 0)
    return found


def test_each_pass_gives_exactly_what_its_layout_gives_alone(load):
    with load("both") as both, load("repacked") as repacked, load("plain") as plain:
        small, large = logits_by_size(repacked), logits_by_size(plain)
        for size, logits in logits_by_size(both).items():
            assert np.array_equal(logits, (large if size > 32 else small)[size])


def test_only_large_passes_read_the_file(load, path):
    place = read_header(path).places["blk.0.attn_q.weight"]
    weights = np.memmap(path, np.uint8, "r+", place.offset, place.rows * place.row_bytes)
    with load("both") as model:
        before, original = logits_by_size(model), weights.copy()
        weights[:] = 0
        after = logits_by_size(model)
        weights[:] = original
    assert [size for size in SIZES if not np.array_equal(before[size], after[size])] == [40, 33, 64]


def test_the_second_layout_is_reserved(load):
    with load("both") as model:
        assert model.weights.mapped_bytes >= model.weights.layouts.mapped_bytes > 0


def test_there_is_no_second_layout_beyond_a_budget_that_a_user_set(load):
    share = runtime.PROCESS_BUDGET.available()
    with load("both", runtime.PROCESS_BUDGET.with_share(replace(share, bounded=True, strict=True))) as model:
        assert model.weights.repacked and not model.weights.layouts


def test_there_is_no_second_layout_in_memory_that_idle_chats_may_fill(load):
    with load("both", cache_memory=runtime.PROCESS_BUDGET.available().system) as model:
        assert model.weights.repacked and not model.weights.layouts


def test_there_is_no_second_layout_in_a_build_with_blas(load, monkeypatch):
    monkeypatch.setattr(runtime, "has_accelerator", lambda: True)
    with load("both") as model:
        assert model.weights.repacked and not model.weights.layouts


def test_a_failed_search_for_the_tensors_is_an_error(load, monkeypatch):
    monkeypatch.setattr(llama, "llama_decode", lambda *_: -1)
    with pytest.raises(ModelError, match="cannot run the model"):
        load("both")


def test_a_file_that_is_replaced_between_its_two_layouts_is_an_error(load, path, monkeypatch, tmp_path):
    add = Weights.add_plain_layout

    def replace_and_add(*arguments):
        shutil.copy2(path, tmp_path / "new").replace(path)
        add(*arguments)

    monkeypatch.setattr(Weights, "add_plain_layout", replace_and_add)
    with pytest.raises(ModelError, match="changed while it was being loaded"):
        load("both")


def test_a_draft_model_that_is_removed_while_loading_is_an_error(path, monkeypatch, tmp_path):
    draft, make = shutil.copy(path, tmp_path / "draft.gguf"), runtime.DraftRuntime
    monkeypatch.setenv("RABBET_TUNE", "0")
    monkeypatch.setattr(runtime, "DraftRuntime", lambda *arguments: (make(*arguments), draft.unlink())[0])
    with pytest.raises(ModelError, match=r"draft\.gguf changed"):
        runtime.LlamaRuntime(ModelParts([path], draft=[draft]), LoadOptions(threads=1, context=512))


def test_an_image_gets_the_layout_for_its_own_size(load, monkeypatch):
    with load("both") as model:
        monkeypatch.setattr(model.weights.layouts, "choose_for", choose := Mock())
        model.projector = Mock()
        model.prefill_image(0, 0, Mock(cells=64))
        choose.assert_called_once_with(64)
