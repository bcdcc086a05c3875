"""The two models that the manual names, against what sentence-transformers gives in float32."""

import numpy as np
import pytest

import rabbet

TEXTS = ["High water is at six.", "안녕하세요, Café 中文 zero\u200bwidth"]
VECTORS = [[0.019, -0.0047, 0.0099, -0.0223, -0.0526, 0.0108], [-0.0057, 0.0858, 0.0471, 0.0252, -0.0248, 0.0027]]
SCORES = [3.964, -11.196]


def test_an_embedding_model_s_vectors():
    with rabbet.load("sentence-transformers/all-MiniLM-L6-v2", threads=1) as model:
        vectors = model.embed(TEXTS)
        assert model.capabilities["context"] == 256
    np.testing.assert_allclose(vectors[:, :6], VECTORS, atol=1e-3)


def test_a_reranker_s_scores():
    with rabbet.load("cross-encoder/ms-marco-MiniLM-L6-v2", threads=1) as model:
        scores = [each.score for each in model.rerank("When is high water?", TEXTS)]
    assert scores == pytest.approx(SCORES, abs=0.3)
