"""`model.embed` and `model.rerank`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.encoders import MAX_LENGTH, WIDTH, unit

import rabbet
from rabbet.testing import scripted

DOCUMENTS = ["the tide", "a cafe", "6", "the cafe, at 6"]


def test_the_shapes_of_results(embedder):
    vectors = embedder.embed(iter(DOCUMENTS))
    assert (vectors.shape, vectors.dtype, embedder.capabilities["kind"]) == ((4, WIDTH), np.float32, "embedding")
    np.testing.assert_allclose(embedder.embed(DOCUMENTS[1]), vectors[1], atol=2e-3)
    assert embedder.embed([]).shape == (0, WIDTH)


def test_fewer_dimensions_are_normalised_again(embedder):
    np.testing.assert_allclose(embedder.embed("tide", dimensions=8), unit(embedder.embed("tide")[:8]), atol=1e-6)


def test_a_text_that_is_too_long_is_an_error_unless_it_may_be_truncated(embedder):
    fits, long = "tide " * (MAX_LENGTH - 2), "tide " * (MAX_LENGTH - 1)
    with pytest.raises(
        rabbet.ContextOverflow, match=rf"texts\[1\] has {MAX_LENGTH + 1} tokens.* {MAX_LENGTH}.*truncate"
    ):
        embedder.embed([fits, long])
    np.testing.assert_array_equal(embedder.embed(f"{fits}cafe", truncate=True), embedder.embed(fits))


def test_a_huge_text_is_read_only_as_far_as_needed(embedder):
    with pytest.raises(rabbet.ContextOverflow, match="about") as raised:
        embedder.embed("tide " * 1_000_000)
    assert raised.value.prompt_tokens == pytest.approx(1_000_000, rel=0.05)
    np.testing.assert_array_equal(embedder.embed(" " * 100_000 + "tide"), embedder.embed("tide"))


def test_half_a_surrogate_pair_is_replaced(embedder):
    np.testing.assert_array_equal(embedder.embed("tide \ud83d"), embedder.embed("tide ?"))


def test_threads_and_coroutines_get_their_own_results(embedder, reranker):
    async def both():
        return await asyncio.gather(embedder.aembed(DOCUMENTS), reranker.arerank("tide", DOCUMENTS))

    texts = [f"tide {number}" for number in range(100)]
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_allclose(list(pool.map(embedder.embed, texts)), embedder.embed(texts), atol=2e-3)
    vectors, ranked = asyncio.run(both())
    np.testing.assert_array_equal(vectors, embedder.embed(DOCUMENTS))
    assert ranked == reranker.rerank("tide", DOCUMENTS)


def test_documents_come_back_the_best_first(reranker):
    ranked = reranker.rerank("tide", DOCUMENTS)
    assert [each.score for each in ranked] == sorted({each.score for each in ranked}, reverse=True)
    assert [each.document for each in ranked] == [DOCUMENTS[each.index] for each in ranked]
    assert reranker.rerank("tide", DOCUMENTS, top_n=2) == ranked[:2] and reranker.rerank("tide", []) == []
    with pytest.raises(rabbet.ContextOverflow, match=r"documents\[0\] with the query has 53 tokens"):
        reranker.rerank("the " * 25, ["tide " * 25])


@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        ({"texts": ["a", None]}, "texts"),
        ({"texts": {"a", "b"}}, "texts"),
        ({"texts": b"a"}, "texts"),
        ({"texts": "a", "dimensions": 0}, "dimensions"),
        ({"texts": "a", "dimensions": WIDTH + 1}, "dimensions"),
        ({"texts": "a", "input_type": "question"}, "input_type"),
        ({"texts": "a", "truncate": "no"}, "truncate"),
        ({"query": ["a"], "documents": ["a"]}, "query"),
        ({"query": "a", "documents": "abc"}, "documents"),
        ({"query": "a", "documents": ["a"], "top_n": -1}, "top_n"),
    ],
)
def test_a_bad_argument_is_named(embedder, reranker, arguments, field):
    with pytest.raises(rabbet.InvalidRequest, match=field) as raised:
        embedder.embed(**arguments) if "texts" in arguments else reranker.rerank(**arguments)
    assert raised.value.field == field


def test_each_kind_of_model_refuses_the_others_work(embedder, reranker):
    for work, message in [
        (embedder.chat, "an embedding model, which cannot write text"),
        (lambda: reranker.complete("a"), "a reranker, which cannot write text"),
        (lambda: embedder.rerank("a", ["b"]), "an embedding model, which cannot rerank.*ms-marco"),
        (lambda: reranker.embed("a"), "a reranker, which cannot embed"),
        (lambda: scripted([]).embed("a"), "a chat model, which cannot embed.*all-MiniLM"),
    ]:
        with pytest.raises(rabbet.Unsupported, match=message):
            work()


def test_a_closed_model_says_so(tiny_embedder):
    with rabbet.load(tiny_embedder, threads=1) as model:
        assert model.backend.inspect().facts["Dimensions"] == str(WIDTH)
    with pytest.raises(rabbet.BackendError, match="closed"):
        model.embed("a")
    with pytest.raises(rabbet.InvalidRequest, match="projector is for a chat model"):
        rabbet.load(tiny_embedder, projector="a.gguf")
