"""`/v1/embeddings`, and `/v1/rerank` in the shape that Cohere, Jina, vLLM and llama-server share."""

import base64
import json
import secrets
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, NotRequired, Required

from pydantic import Field
from pydantic_core import to_json
from typing_extensions import TypedDict

from rabbet._backends.encoding import Inputs, Outputs, Start
from rabbet._chat.encoding import embedding_inputs, ranking, reranking_inputs, written
from rabbet._core.arguments import InputType
from rabbet._core.errors import InvalidRequest
from rabbet._core.misspellings import refuse_misspellings
from rabbet._openai.values import Json, invalid
from rabbet._server.api import Context, Deferred, Route
from rabbet._server.body import check_limit
from rabbet._server.generation.fields import MAX_FIELDS, validated
from rabbet._server.generation.protocol import Input, Nested

MAX_INPUTS = 2048  # OpenAI's
_QUERY_BYTES = 512  # of a body that holds a query or little more

# Cohere's and NVIDIA's names
_INPUT_TYPES: dict[str, InputType] = {"search_query": "query", "search_document": "document", "passage": "document"}
# Other servers' fields that would change the answer: the values that ask for nothing, and what to use instead.
_FOREIGN: dict[str, tuple[tuple[object, ...], str]] = {
    **dict.fromkeys(("truncate_prompt_tokens", "max_tokens_per_doc", "max_chunks_per_doc"), ((), "truncate")),
    **dict.fromkeys(("prompt_name", "task", "instruction"), (("",), "input_type")),
    **dict.fromkeys(("output_dimension", "output_dimensionality"), ((), "dimensions")),
    **dict.fromkeys(("normalize", "normalized", "embd_normalize", "use_activation", "raw_scores"), ((), "")),
    **dict.fromkeys(("late_chunking", "rank_fields", "messages", "lora", "adapter"), ((False, "", []), "")),
    **dict.fromkeys(("output_dtype", "embed_dtype", "embedding_type"), (("float", "float32"), "")),
    "embedding_types": ((["float"],), ""),
    "add_special_tokens": ((True,), ""),
    "truncation": ((False,), "truncate"),
    "truncation_direction": (("right", "Right"), ""),
    "top_k": ((), "top_n"),
    "return_text": ((False,), "return_documents"),
}
_Truncate = Annotated[bool, Field(description="Drop the end of an input that is too long, which is else an error.")]


class EmbeddingRequest(Input, total=False):
    model: str
    input: Required[Nested[str | Annotated[list[str], Field(min_length=1, max_length=MAX_INPUTS)]]]
    encoding_format: Literal["float", "base64"]
    dimensions: Annotated[int, Field(ge=1)]
    input_type: Literal["query", "document", "search_query", "search_document", "passage"]
    truncate: _Truncate


class Document(TypedDict):
    text: str


class RerankRequest(Input, total=False):
    model: str
    query: Required[str]
    documents: Required[Nested[Annotated[list[str | Document], Field(min_length=1, max_length=MAX_INPUTS)]]]
    top_n: Annotated[int, Field(ge=1)]
    return_documents: bool
    truncate: _Truncate


class InputUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: InputUsage


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[Document]


class Reranking(TypedDict):
    id: str
    object: Literal["list"]
    model: str
    results: list[RerankResult]
    usage: InputUsage


def embedding_routes() -> list[Route]:
    return [
        Route("POST", "/v1/embeddings", _embed, EmbeddingRequest, EmbeddingList, "Embeds texts", kind="embedding",
              inline_up_to=_QUERY_BYTES),
        Route("POST", "/v1/rerank", _rerank, RerankRequest, Reranking, "Sorts documents by relevance", kind="reranker"),
    ]  # fmt: skip


def _embed(context: Context, body: Json) -> Deferred:
    body = _checked(body, EmbeddingRequest)
    texts = _listed([body["input"]] if isinstance(body["input"], str) else body["input"], "input")
    if type(texts[0]) is int or (isinstance(texts[0], list) and any(type(token) is int for token in texts[0][:1])):
        cause = "holds token ids, which are of the client's tokenizer and mean nothing to this model: send text"
        raise invalid("input", f"{cause}. In LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False")
    input_type: Any = _INPUT_TYPES.get(body.get("input_type", ""), body.get("input_type"))
    inputs = embedding_inputs(texts, input_type, body.get("dimensions"), body.get("truncate", False), "input")
    return Deferred(_prepare(context, inputs), partial(_write_embeddings, context.model_name, body), len(texts) == 1)


def _rerank(context: Context, body: Json) -> Deferred:
    body = _checked(body, RerankRequest)
    listed = _listed(body["documents"], "documents")
    texts = [each["text"] if isinstance(each, dict) and each.keys() == {"text"} else each for each in listed]
    inputs = reranking_inputs(body["query"], texts, body.get("top_n"), body.get("truncate", False))
    return Deferred(_prepare(context, inputs), partial(_write_ranking, context.model_name, body, inputs))


def _prepare(context: Context, inputs: Inputs) -> Start:
    return context.model.backend.encode(replace(inputs, client=context.client.name))


def _checked(body: Json, shape: type) -> Json:
    check_limit("the body", len(body), MAX_FIELDS, "fields")
    known = shape.__annotations__
    for name, (neutral, instead) in _FOREIGN.items():
        if name in body and body[name] not in neutral:
            raise InvalidRequest(f"{name} is not supported here" + f": use {instead}" * (instead in known), name)
    refuse_misspellings(body, known)
    return dict(validated(body, shape))


def _listed(texts: object, field: str) -> list[Any]:
    if not isinstance(texts, list) or not texts:
        raise invalid(field, f"must be {'a string or ' * (field == 'input')}a list of one or more strings")
    if type(texts[0]) is not int:  # token ids get an error of their own
        check_limit(field, len(texts), MAX_INPUTS, "texts")
    return texts


def _write_embeddings(model: str, body: Json, outputs: Outputs) -> bytes:
    """pydantic writes floats ten times as fast as the standard library."""
    if body.get("encoding_format") == "base64":
        vectors: list[Any] = [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in outputs.rows]
    else:
        vectors = list(map(written, outputs.rows))
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    return to_json({"object": "list", "model": model, "data": data, "usage": _usage(outputs)})


def _write_ranking(model: str, body: Json, inputs: Inputs, outputs: Outputs) -> str:
    results = [
        {"index": each.index, "relevance_score": each.score}
        | ({"document": {"text": each.document}} if body.get("return_documents") else {})
        for each in ranking(inputs, outputs, body.get("top_n"))
    ]
    identifier = f"rerank-{secrets.token_hex(12)}"
    ranked = {"id": identifier, "object": "list", "model": model, "results": results, "usage": _usage(outputs)}
    return json.dumps(ranked)  # pydantic would refuse a document with half a surrogate pair


def _usage(outputs: Outputs) -> Json:
    return {"prompt_tokens": outputs.tokens, "total_tokens": outputs.tokens}
