import os

import pytest

import rabbet
from rabbet._models.resolve import resolve
from rabbet._runtimes.vocabulary import open_tokenizer

# llama.cpp's threads spin while they wait for one another, which crawls when two workers share the cores.
# OpenMP reads this once, when the first model loads the library.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")


@pytest.fixture(scope="session")
def smollm():
    """The GGUF of the smallest real chat model."""
    return resolve("HuggingFaceTB/SmolLM2-135M-Instruct", open_tokenizer).weights[0]


@pytest.fixture(scope="session")
def model(smollm):
    with rabbet.load(smollm, context=2048) as loaded:
        yield loaded
