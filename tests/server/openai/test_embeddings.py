"""`/v1/embeddings` and `/v1/rerank`."""

import json
import socket
import threading
from concurrent.futures import Future

import jsonschema
import numpy as np
import openai
import pytest
from langchain_openai import OpenAIEmbeddings
from support.encoders import MAX_LENGTH, WIDTH
from support.requesting import client_of, post_to
from support.serving import serving

from rabbet.testing import scripted

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
TEXTS = ["the tide", "a cafe, at 6"]
BODIES = {EMBED: {"input": TEXTS}, RERANK: {"query": "tide", "documents": TEXTS}}


@pytest.fixture
def clients(embedder, reranker):
    return {EMBED: client_of(embedder), RERANK: client_of(reranker)}


def test_openai_s_and_langchain_s_clients_get_the_library_s_vectors(embedder):
    with serving(embedder, "k") as url, openai.OpenAI(base_url=f"{url}/v1", api_key="k") as client:
        for options in ({}, {"encoding_format": "float"}, {"dimensions": 8}):  # its default is base64
            response = client.embeddings.create(model="any", input=TEXTS, user="ada", **options)
            expected = embedder.embed(TEXTS, dimensions=options.get("dimensions"))
            np.testing.assert_allclose([each.embedding for each in response.data], expected, atol=1e-8)
        assert (response.usage.prompt_tokens, [each.index for each in response.data]) == (12, [0, 1])
        langchain = OpenAIEmbeddings(base_url=f"{url}/v1", api_key="k", check_embedding_ctx_length=False)
        np.testing.assert_allclose(langchain.embed_query("tide"), embedder.embed("tide"), atol=1e-8)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").embeddings.create(model="any", input="a")


def test_documents_are_ranked(clients, reranker):
    body = {"query": "tide", "documents": [TEXTS[0], {"text": TEXTS[1]}], "top_n": 1, "return_documents": True}
    best = reranker.rerank("tide", TEXTS)[0]
    expected = {"index": best.index, "relevance_score": best.score, "document": {"text": best.document}}
    assert clients[RERANK].post(RERANK, json=body).json()["results"] == [expected]


@pytest.mark.parametrize("path", BODIES)
def test_the_response_fits_the_openapi_document_and_is_counted(clients, path):
    document, response = clients[path].get("/openapi.json").json(), clients[path].post(path, json=BODIES[path]).json()
    operation = document["paths"][path]["post"]
    for part, value in ((operation["requestBody"], BODIES[path]), (operation["responses"]["200"], response)):
        jsonschema.validate(value, part["content"]["application/json"]["schema"] | document)
    assert f"rabbet_prompt_tokens_total {response['usage']['total_tokens']}.0" in clients[path].get("/metrics").text


@pytest.mark.parametrize(
    ("path", "fields", "param", "cause"),
    [
        (EMBED, {"input": [[9906, 1917]]}, "input", "check_embedding_ctx_length=False"),
        (EMBED, {"input": [9906] * 3000}, "input", "token ids"),
        (EMBED, {"input": None}, "input", "required"),
        (EMBED, {"input": []}, "input", "one or more"),
        (EMBED, {"input": ["a", {"text": "b"}]}, "input", "input[1] must be a string"),
        (EMBED, {"input": ["a"] * 2049}, "input", "the limit is 2048"),
        (EMBED, {"input": ["a", "tide " * MAX_LENGTH]}, "input", "input[1] has 50 tokens"),
        (EMBED, {"dimensions": WIDTH + 1}, "dimensions", f"at most the model's {WIDTH}"),
        (EMBED, {"dimensions": 0}, "dimensions", "not 0"),
        (EMBED, {"dimension": 8}, "dimension", "did you mean dimensions"),
        (EMBED, {"encoding_format": "int8"}, "encoding_format", "'float' or 'base64'"),
        (EMBED, {"truncate_prompt_tokens": 8}, "truncate_prompt_tokens", "use truncate"),
        (EMBED, {"embd_normalize": -1}, "embd_normalize", "not supported"),
        (RERANK, {"query": 1}, "query", "must be a string"),
        (RERANK, {"documents": "a"}, "documents", "must be a list"),
        (RERANK, {"documents": [1] * 3}, "documents", "documents[0] must be a string"),
        (RERANK, {"documents": [{"text": "a", "image": "b"}]}, "documents", "documents[0] must be a string"),
        (RERANK, {"top_k": 1}, "top_k", "use top_n"),
    ],
)
def test_a_bad_request_is_refused_under_its_field_s_name(clients, path, fields, param, cause):
    response = clients[path].post(path, json=BODIES[path] | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert cause in response.json()["error"]["message"]


def test_truncation_can_be_asked_for(clients):
    response = clients[EMBED].post(EMBED, json={"input": "tide " * 100, "truncate": True, "input_type": "passage"})
    assert response.json()["usage"]["total_tokens"] == MAX_LENGTH


def test_a_model_of_the_wrong_kind_is_a_400(embedder):
    for response in (post_to(embedder), client_of(scripted([])).post(EMBED, json=BODIES[EMBED])):
        assert response.status_code == 400 and "embedding model" in response.json()["error"]["message"]


def test_hanging_up_cancels_the_work(embedder, monkeypatch):
    work, started, cancelled = Future(), threading.Event(), threading.Event()
    work.add_done_callback(lambda _: cancelled.set())
    monkeypatch.setattr(embedder.backend._engine, "submit", lambda *_: started.set() or work)
    body = json.dumps(BODIES[EMBED])
    with serving(embedder) as url:
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as connection:
            head = f"POST {EMBED} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            assert started.wait(30)
        assert cancelled.wait(30) and work.cancelled()


def test_a_short_query_starts_no_thread_and_a_long_request_leaves_the_event_loop(embedder, monkeypatch):
    threads, encode = [], embedder.backend.encode
    monkeypatch.setattr(embedder.backend, "encode", lambda i: threads.append(threading.current_thread()) or encode(i))
    with serving(embedder) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="k") as client:
        answers = [client.embeddings.create(model="any", input=["the tide"] * count) for count in (1, 100)]
    assert [thread.name.partition("_")[0] for thread in threads] == ["rabbet-server", "rabbet-request"]
    np.testing.assert_allclose(answers[0].data[0].embedding, answers[1].data[99].embedding, atol=1e-2)


def test_a_document_with_half_a_surrogate_pair_comes_back(clients):
    body = json.dumps({"query": "tide", "documents": ["a \ud83d"], "return_documents": True})
    assert clients[RERANK].post(RERANK, content=body).json()["results"][0]["document"] == {"text": "a \ud83d"}
