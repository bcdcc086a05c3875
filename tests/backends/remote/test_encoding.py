"""Embedding and reranking on servers."""

import numpy as np
import pytest
from support.encoders import MAX_LENGTH
from support.mock_server import Whole, error, mock_server
from support.serving import serving

import rabbet


def vectors(_path, body):
    """In reverse, which the indexes allow."""
    data = [{"index": index, "embedding": [float(text), 0.6, 0.8]} for index, text in enumerate(body["input"])]
    return Whole({"data": data[::-1]})


def test_rabbet_s_server_gives_what_the_local_models_give(embedder, reranker):
    texts = [f"tide {number}" for number in range(130)]
    with serving(embedder) as url, rabbet.load(f"{url}/v1") as remote:
        assert remote.capabilities["kind"] == "embedding"
        for options in ({"input_type": "query"}, {"dimensions": 8}):
            np.testing.assert_allclose(remote.embed(texts, **options), embedder.embed(texts, **options), atol=5e-3)
        with pytest.raises(rabbet.ContextOverflow, match=rf"texts\[130\] has 52 tokens.* {MAX_LENGTH}"):
            remote.embed([*texts, "tide " * 50])
        assert remote.embed("tide " * 50, truncate=True).any()
        with pytest.raises(rabbet.Unsupported, match="cannot write text"):
            remote.chat()
    with serving(reranker) as url, rabbet.load(f"{url}/v1") as remote:
        assert remote.rerank("tide", texts[:9], top_n=3) == reranker.rerank("tide", texts[:9], top_n=3)


def test_many_texts_go_in_several_requests_and_keep_their_order():
    with mock_server(vectors) as mock, rabbet.load(mock.url) as remote:
        assert remote.embed(map(str, range(300)))[:, 0].tolist() == list(range(300))
        assert [len(body["input"]) for body in mock.bodies] == [128, 128, 44]
        assert remote.embed("0", dimensions=2).tolist() == [0, 1]


def test_ollama_is_told_not_to_truncate():
    answers = Whole({"embeddings": [[1, 0]]}), Whole({"error": "the input length exceeds the context length"}, 400)
    with mock_server(*answers, owner="library") as mock, rabbet.load(mock.url) as remote:
        assert remote.embed("a").tolist() == [1, 0]
        assert (mock.paths[-1], mock.bodies[-1]["truncate"]) == ("/api/embed", False)
        with pytest.raises(rabbet.ContextOverflow):
            remote.embed("a")
        with pytest.raises(rabbet.Unsupported, match="no route"):
            remote.rerank("a", ["b"])


def test_llama_server_s_overflow_is_not_tried_again():
    message = "input (600 tokens) is too large to process. increase the physical batch size (current batch size: 512)"
    with mock_server(error(500, message), owner="llamacpp") as mock, rabbet.load(mock.url) as remote:
        with pytest.raises(rabbet.ContextOverflow, match=r"has 600 tokens, and the model takes 512"):
            remote.embed("a")
        for options in ({"truncate": True}, {"input_type": "query"}):
            with pytest.raises(rabbet.Unsupported, match="llama-server cannot honour"):
                remote.embed("a", **options)


@pytest.mark.parametrize(
    "data",
    [
        [],
        [{"index": 0, "embedding": [1]}],
        [{"index": 0, "embedding": [1]}, {"index": 0, "embedding": [1]}],
        [{"index": 0, "embedding": [1]}, {"index": 1, "embedding": [1, 2]}],
        [{"index": 0, "embedding": [1]}, {"index": 1, "embedding": [None]}],
        [{"index": 0, "embedding": [[1]]}, {"index": 1, "embedding": [[1]]}],
    ],
)
def test_an_answer_that_is_not_one_vector_for_each_text_is_an_error(data):
    with (
        mock_server(Whole({"data": data})) as mock,
        rabbet.load(mock.url) as remote,
        pytest.raises(rabbet.BackendError),
    ):
        remote.embed(["a", "b"])
