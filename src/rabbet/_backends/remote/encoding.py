"""Embeds and reranks on a server."""

import base64
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rabbet._backends.backend import CHARACTERS_PER_TOKEN
from rabbet._backends.encoding import Inputs, InputTooLong, Outputs, check_dimensions, normalized
from rabbet._backends.remote.backoff import Backoff
from rabbet._backends.remote.connection import Connection
from rabbet._backends.remote.discovery import Server
from rabbet._backends.remote.errors import ServerError
from rabbet._backends.remote.profiles import OLLAMA, OLLAMA_V1, RABBET, VLLM
from rabbet._core.errors import BackendError, RabbetError, Unsupported
from rabbet._engine.encoder import Floats
from rabbet._openai.values import Json

_MAX_TEXTS, _MAX_CHARACTERS = 128, 500_000  # in one request, which keeps it within OpenAI's limits and `MAX_JSON`
_TOO_LONG = re.compile(r"too large to process|larger than the max context|exceeds .*context length")
_SIZES = re.compile(r"\((\d{1,9}) tokens\)\D*(\d{1,9})")  # llama-server's
_OWN_OVERFLOW = re.compile(r"\[(\d{1,9})\]( with the query)? has ")


def check_support(server: Server, inputs: Inputs) -> None:
    """Most servers would ignore these in silence."""
    server.capabilities.require(inputs.kind)
    is_ollama = server.profile in (OLLAMA, OLLAMA_V1)
    if inputs.query is not None and is_ollama:
        raise Unsupported("Ollama has no route for reranking")
    if inputs.input_type and server.profile is not RABBET:
        raise server.refusal("input_type: put the model's prefix before each text yourself")
    if inputs.truncate and not (is_ollama or server.profile in (RABBET, VLLM)):
        raise server.refusal("truncate")


async def encode(connection: Connection, server: Server, inputs: Inputs) -> Outputs:
    parts, tokens = [], 0
    for start, texts in _requests(inputs.texts):
        part = replace(inputs, texts=texts)
        answer = await _ask(connection, server, part, start)
        if not np.isfinite(rows := _rows(answer, part)).all():
            raise BackendError(f"{connection.address.url} answered with values that are not numbers")
        parts.append(_shortened(rows, inputs.dimensions))
        tokens += int((answer.get("usage") or {}).get("total_tokens") or answer.get("prompt_eval_count") or 0)
    return Outputs(np.concatenate(parts) if parts else np.empty((0, inputs.dimensions or 0), np.float32), tokens)


def _requests(texts: Sequence[str]) -> Iterator[tuple[int, Sequence[str]]]:
    start = size = 0
    for index, text in enumerate(texts):
        if index > start and (index - start == _MAX_TEXTS or size + len(text) > _MAX_CHARACTERS):
            yield start, texts[start:index]
            start, size = index, 0
        size += len(text)
    if texts:
        yield start, texts[start:]


async def _ask(connection: Connection, server: Server, inputs: Inputs, start: int) -> Json:
    backoff = Backoff(connection.timeout)
    while True:
        try:
            return await connection.ask_once(*_request(server, inputs))
        except ServerError as error:
            # llama-server gives this a 500, which would be tried again.
            if overflow := _overflow(error, inputs, start):
                raise overflow from None
            if not await backoff.wait(error):
                raise


def _request(server: Server, inputs: Inputs) -> tuple[str, Json]:
    body: Json = {"model": server.model}
    if server.profile in (OLLAMA, OLLAMA_V1):  # its OpenAI route always truncates, and does not say so
        return "../api/embed", body | {"input": inputs.texts, "truncate": inputs.truncate}
    if inputs.truncate:
        body |= {"truncate": True} if server.profile is RABBET else {"truncate_prompt_tokens": -1}
    if inputs.query is not None:
        return "rerank", body | {"query": inputs.query, "documents": inputs.texts, "top_n": len(inputs.texts)}
    if server.profile is RABBET:
        body |= {"encoding_format": "base64", "input_type": inputs.input_type}
    return "embeddings", body | {"input": inputs.texts}


def _overflow(error: ServerError, inputs: Inputs, start: int) -> RabbetError | None:
    own = _OWN_OVERFLOW.search(error.message)
    what = f"{inputs.field}[{start + int(own[1])}]{own[2] or ''}" if own else f"one of the {inputs.field}"
    if known := error.overflow:
        return InputTooLong(what, known.prompt_tokens, known.context, "about" in str(known), inputs.field)
    if not _TOO_LONG.search(error.message):
        return None
    if sizes := _SIZES.search(error.message):
        return InputTooLong(what, int(sizes[1]), int(sizes[2]), field=inputs.field)
    return InputTooLong(what, max(map(len, inputs.texts)) // CHARACTERS_PER_TOKEN, 0, True, inputs.field)


def _rows(answer: Json, inputs: Inputs) -> Floats:
    """A `ValueError` or the like is reported as an answer of an unexpected shape."""
    values: list[Any]
    if "embeddings" in answer:
        values = answer["embeddings"]
    else:
        entries = sorted(answer.get("results") or answer["data"], key=lambda entry: entry["index"])
        if [entry["index"] for entry in entries] != list(range(len(entries))):
            raise ValueError
        values = [_vector(entry["embedding"]) if inputs.query is None else [_score(entry)] for entry in entries]
    if (rows := np.array(values, np.float32)).ndim != 2 or len(rows) != len(inputs.texts) or not rows.size:
        raise ValueError
    return rows


def _vector(written: Any) -> Any:
    return np.frombuffer(base64.b64decode(written), "<f4") if isinstance(written, str) else written


def _score(entry: Json) -> Any:
    return entry["relevance_score" if "relevance_score" in entry else "score"]


def _shortened(vectors: Floats, dimensions: int | None) -> Floats:
    """Done here, since llama-server ignores `dimensions`. Vectors of unit length stay so."""
    check_dimensions(dimensions, vectors.shape[1])
    if not dimensions:
        return vectors
    is_unit = np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-2)
    return normalized(vectors[:, :dimensions]) if is_unit else vectors[:, :dimensions]
