"""The graph that rabbet builds for a plain BERT, against llama.cpp's own."""

import shutil
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from support.encoders import MAX_LENGTH, pipeline_files, rewrite_gguf, write_bert
from support.models import weights

from rabbet._core.encoder import read_encoder_config
from rabbet._core.errors import BackendError, ModelError
from rabbet._core.gguf_header import read_header
from rabbet._core.options import LoadOptions
from rabbet._engine.encoder import Tokens
from rabbet._runtimes.llama_cpp import encoder
from rabbet._runtimes.llama_cpp.encoder_bert import BertPasses, is_plain_bert
from rabbet._runtimes.llama_cpp.planner import MemoryBudget

# Shapes come again after the compute buffer has moved, and the same size comes with other boundaries.
PASSES = [[1], [7], [3, 4], [7], [MAX_LENGTH] * 5, [7], [5, 2], [1], [1] * 32, [MAX_LENGTH], [3, 4]]
DIVIDED = [[9, 30, 4, 21, 12, 3], [15, 16, 15, 15]]  # between two threads


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Keeps the imported models out of the user's own store."""
    monkeypatch.setenv("RABBET_HOME", str(tmp_path / "home"))


def load(path, budget=None):
    config = read_encoder_config([path])
    return closing(encoder.LlamaEncoder([path], config, LoadOptions(threads=1), budget or MemoryBudget()))


@pytest.mark.parametrize(
    ("family", "pooling"), [("bert", "mean_tokens"), ("distilbert", "cls_token"), ("xlm-roberta", "lasttoken")]
)
def test_every_pass_gives_what_llama_cpp_gives(family, pooling, tmp_path, monkeypatch):
    [path] = weights(write_bert(tmp_path / "m", family, files=pipeline_files(pooling)))
    header = read_header(path)
    assert is_plain_bert(header, MAX_LENGTH)
    monkeypatch.setattr(encoder, "is_plain_bert", lambda *_: False)
    random = np.random.default_rng(0)
    with load(path) as theirs, closing(BertPasses(path, header, threads=2)) as ours:
        for lengths in PASSES + DIVIDED:
            sequences = [Tokens(random.integers(20, size=length, dtype=np.int32)) for length in lengths]
            np.testing.assert_allclose(ours.encode(sequences), theirs.encode(sequences), atol=0.02)


def test_a_file_that_is_removed_while_loading_is_an_error(tmp_path, monkeypatch):
    path = Path(shutil.copy(*weights(write_bert(tmp_path / "m")), tmp_path))
    monkeypatch.setattr(encoder, "BertPasses", lambda *arguments: (BertPasses(*arguments), path.unlink())[0])
    with pytest.raises(ModelError, match="changed while"):
        load(path)


def test_a_file_with_anything_unusual_is_left_to_llama_cpp(tmp_path):
    [path] = weights(folder := write_bert(tmp_path / "m"))
    unusual = [
        *weights(f"{folder}:BF16"),
        rewrite_gguf(path, tmp_path / "no-bias.gguf", without=("blk.0.ffn_up.bias",)),
        rewrite_gguf(path, tmp_path / "grouped.gguf", edit=lambda writer: writer.add_head_count_kv(1)),
    ]
    assert not any(is_plain_bert(read_header(each), MAX_LENGTH) for each in unusual)
    assert not is_plain_bert(read_header(path), 1 << 20)


@pytest.mark.parametrize("tokens", [[1 << 20], [1 << 20, 5, 5, 5], [5, 1 << 20, 5, 5]])
def test_a_token_without_an_embedding_is_an_error_on_any_thread(tokens, tmp_path):
    [path] = weights(write_bert(tmp_path / "m"))
    with closing(BertPasses(path, read_header(path), threads=2)) as passes, pytest.raises(BackendError):
        passes.encode([Tokens(np.full(30, token, np.int32)) for token in tokens])


def test_the_mapped_weights_are_reserved(tmp_path):
    [path], budget = weights(write_bert(tmp_path / "m")), MemoryBudget()
    with load(path, budget) as runtime:
        reserved = budget.available().reserved - runtime.plan.footprint.compute_on("CPU")
    assert reserved == pytest.approx(sum(read_header(path).tensors.values()), rel=0.1)


def test_a_pass_works_after_one_that_did_not_fit_in_memory(tmp_path):
    [path], short = weights(write_bert(tmp_path / "m")), [Tokens(np.arange(3, dtype=np.int32))] * 2
    with closing(BertPasses(path, read_header(path), threads=1)) as passes:
        before = passes.encode(short)
        with pytest.raises(BackendError, match="memory"):
            passes.encode([Tokens(np.broadcast_to(np.int32(0), 1 << 27))] * 2)  # a mask beyond any address space
        np.testing.assert_array_equal(passes.encode(short), before)


def test_no_part_outlasts_a_pass_whose_last_thread_does_not_start(tmp_path, monkeypatch):
    def start_one(thread):
        if timers:
            raise RuntimeError("can't start new thread")
        timers.append(threading.Timer(0.1, lambda: (began.set(), thread.run())))
        start(timers[0])

    [path], timers, began, start = weights(write_bert(tmp_path / "m")), [], threading.Event(), threading.Thread.start
    with closing(BertPasses(path, read_header(path), threads=3)) as passes, monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_one)
        with pytest.raises(RuntimeError):
            passes.encode([Tokens(np.zeros(15, np.int32))] * 6)
        waited = began.is_set()
        timers[0].join()
    assert waited
