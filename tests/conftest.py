import gc
import os
import signal

# llama.cpp's threads spin while they wait for one another, which crawls when two workers share the cores.
# OpenMP reads this once, so it comes before the imports that load the library.
os.environ.setdefault("GOMP_SPINCOUNT", "300")
# What is measured varies from run to run, and with it how a real model's sums are rounded.
os.environ["RABBET_TUNE"] = "0"
os.environ["RABBET_PREFIX_CACHE"] = "0"  # or jobs would leave files in the user's own cache
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's idle threads spin too, in each program that a test starts

import pytest
from support.encoders import imported_bert

import rabbet
from rabbet._models import other_stores
from rabbet._models.resolve import resolve

# A run in the background starts with Ctrl-C ignored, and would pass that on to the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """The collector would otherwise walk thousands of tests, and all that they import, again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def no_other_stores(tmp_path, monkeypatch):
    """Hides the models that other programs have downloaded on this machine."""
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.delenv("LMSTUDIO_HOME", raising=False)
    monkeypatch.setattr(other_stores, "_OLLAMA_SERVICE", tmp_path / "service")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub-cache"))


@pytest.fixture(scope="session")
def smollm():
    """The GGUF of the smallest real chat model."""
    return resolve("HuggingFaceTB/SmolLM2-135M-Instruct").weights[0]


@pytest.fixture(scope="session")
def model(smollm):
    with rabbet.load(smollm, context=2048) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def tiny_embedder(tmp_path_factory):
    """The GGUF of a BERT with random weights."""
    return imported_bert(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def embedder(tiny_embedder):
    with rabbet.load(tiny_embedder, threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    with rabbet.load(imported_bert(tmp_path_factory.mktemp("reranker"), reranks=True), threads=1) as loaded:
        yield loaded
