"""Real clients against one `rabbet serve` that holds a text, a vision and an embedding model.

Each runs a streamed tool loop, asks for a typed value, shows a picture, and embeds if it can. The smallest model calls
no tool by itself, so it is told when to. One that CLIENTS_MODEL names must decide that, and use the result.
"""

import base64
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import anthropic
import numpy as np
import openai
import PIL.Image
import pytest
import tiktoken
from langchain_openai import OpenAIEmbeddings
from support import python_clients

CHOSEN = os.environ.get("CLIENTS_MODEL")
MODELS = {
    "text": CHOSEN or "HuggingFaceTB/SmolLM2-135M-Instruct",
    "vision": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "embedding": "sentence-transformers/all-MiniLM-L6-v2",
}
LITELLM = Path(__file__).parents[2] / "build/litellm/bin/python"
KEY = "s3cret"

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def job():
    named = [f"{name}={source}" for name, source in MODELS.items()]
    command = [sys.executable, "-m", "rabbet", "serve", *named, "--port", "0", "--context", "4096"]
    command += [] if CHOSEN else ["--threads", "1"]  # other tests run beside these
    picture = io.BytesIO()
    PIL.Image.new("RGB", (64, 64), "red").save(picture, "PNG")
    with subprocess.Popen([*command, "--api-key", KEY], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[1] for line in server.stderr if (found := re.match(r"Serving (.*)/v1", line)))
            yield SimpleNamespace(
                **{name: name for name in MODELS},
                url=url,
                key=KEY,
                limit=2000 if CHOSEN else 40,
                choices=["auto"] * 3 if CHOSEN else ["tide", "none"],
                question="How high is the tide at Brest?",
                tide="7.3 metres",
                person="Ada Moreau, 36, has just moved to Lyon.",
                picture=base64.b64encode(picture.getvalue()).decode(),
                look="What colour is this? Answer in one word.",
                sentences=["A cat sleeps on the sofa.", "Interest rates rose.", "The kitten is napping."],
            )
        finally:
            server.kill()


def check(outcome, *, embeds, right_values=True):
    assert set(outcome["ports"]) == {"Brest"}
    assert len(outcome["pieces"]) > 1 and (not CHOSEN or "7.3" in "".join(outcome["pieces"]))
    assert python_clients.Contact.model_validate(outcome["contact"], strict=True)
    assert outcome["contact"] == {"name": "Ada Moreau", "age": 36} or not right_values
    assert "red" in outcome["seen"].lower()
    if embeds:
        cat, rates, kitten = np.array(outcome["vectors"])
        assert len(cat) == 384 and cat @ cat == pytest.approx(1, abs=1e-3) and cat @ kitten > cat @ rates + 0.3


@pytest.mark.parametrize("client", ["openai", "anthropic", "langchain_openai", "langchain_anthropic"])
def test_python(job, client):
    check(getattr(python_clients, f"with_{client}")(job), embeds=client.endswith("openai"))


@pytest.mark.parametrize("provider", ["responses", "chat", "anthropic"])
def test_vercels_ai_sdk(job, javascript, run, provider):
    printed = run("node", javascript / "tests/clients/ai_sdk.js", provider, json.dumps(vars(job)))
    check(json.loads(printed), embeds=True)


@pytest.mark.skipif(not os.environ.get("WITH_LITELLM"), reason="scripts/test-clients installs and runs LiteLLM")
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_litellm(job, run, monkeypatch, provider):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or it fetches these two tables
    monkeypatch.setenv("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    printed = run(LITELLM, Path(__file__).with_name("litellm_client.py"), provider, json.dumps(vars(job)))
    # For Anthropic it asks for the value as a call of `json_tool_call`, which the smallest model fills with nonsense.
    check(json.loads(printed), embeds=provider == "openai", right_values=provider == "openai" or bool(CHOSEN))


def test_langchains_default_embeddings_are_told_what_to_change(job, monkeypatch):
    """They send the token ids of OpenAI's tokenizer. One of bytes stands in for it, since it is a download."""
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=r"(?s).", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", lambda _: encoding)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(model=job.embedding, base_url=f"{job.url}/v1", api_key=KEY).embed_documents(job.sentences)


def test_anthropics_sdk_finds_the_models(job):
    client = anthropic.Anthropic(base_url=job.url, api_key=KEY)
    assert [card.id for card in client.models.list()] == list(MODELS)
    with pytest.raises(anthropic.NotFoundError, match=job.text):
        client.messages.create(model="claude", max_tokens=1, messages=python_clients.asking("Hello"))
