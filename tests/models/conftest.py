import pytest
from huggingface_hub import constants
from support.fake_hub import FakeHub

from rabbet._runtimes.llama_cpp.mtmd import Encoder


@pytest.fixture
def encodes(monkeypatch):
    """A list that gains each image chunk that is encoded."""
    chunks, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda encoder, chunk: chunks.append(chunk) or encode(encoder, chunk))
    return chunks


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, no_other_stores):
    """An empty store, and an empty working directory."""
    monkeypatch.setenv("RABBET_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """The only hub that these tests and their child processes can see."""
    server = FakeHub()
    settings = {"HF_HUB_CACHE": str(tmp_path / "hub-cache"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_OFFLINE": ""}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    yield server
    server.stop()
