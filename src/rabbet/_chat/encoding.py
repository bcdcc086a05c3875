"""`model.embed` and `model.rerank`: checks their arguments, waits for the backend, and shapes the results."""

import asyncio
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import get_args

import numpy as np

from rabbet._backends.backend import Backend
from rabbet._backends.encoding import Inputs, Outputs
from rabbet._core.arguments import InputType, check_choice, check_count, check_flag
from rabbet._core.errors import InvalidRequest
from rabbet._engine.encoder import Floats


@dataclass(frozen=True)
class Ranked:
    """One of the documents that `Model.rerank` was given."""

    index: int
    """Its place among them."""
    score: float
    """Higher is more relevant. The scale is the model's own."""
    document: str


def embedding_inputs(
    texts: object, input_type: InputType | None, dimensions: int | None, truncate: bool, field: str = "texts"
) -> Inputs:
    check_choice("input_type", input_type, (None, *get_args(InputType)))
    check_count("dimensions", dimensions, 1)
    check_flag("truncate", truncate)
    listed = _strings([texts] if isinstance(texts, str) else texts, field)
    return Inputs(texts=listed, field=field, input_type=input_type, dimensions=dimensions, truncate=truncate)


def reranking_inputs(query: object, documents: object, top_n: int | None, truncate: bool) -> Inputs:
    if not isinstance(query, str):
        raise InvalidRequest(f"query must be a string, not {type(query).__name__}", "query")
    check_count("top_n", top_n, 1)
    check_flag("truncate", truncate)
    return Inputs(texts=_strings(documents, "documents"), field="documents", query=query, truncate=truncate)


def encode(backend: Backend, inputs: Inputs) -> Outputs:
    future = backend.encode(inputs)()
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


async def aencode(backend: Backend, inputs: Inputs) -> Outputs:
    start = await asyncio.to_thread(backend.encode, inputs)
    return await asyncio.wrap_future(start())


def ranking(inputs: Inputs, outputs: Outputs, top_n: int | None) -> list[Ranked]:
    scores = outputs.rows.ravel().tolist()
    ranked = map(Ranked, range(len(scores)), scores, inputs.texts)
    return sorted(ranked, key=lambda each: -each.score)[:top_n]


def written(vector: Floats) -> list[float]:
    """For JSON. Nine decimals are past what the model can tell, and half as long as a float64's digits."""
    return list(vector.astype(np.float64).round(9).tolist())


def _strings(texts: object, field: str) -> list[str]:
    """The results go by position, which a set's members do not have."""
    if not isinstance(texts, Iterable) or isinstance(texts, str | bytes | Mapping | Set):
        raise InvalidRequest(f"{field} must be a list of strings, not {type(texts).__name__}", field)
    for index, text in enumerate(listed := list(texts)):
        if not isinstance(text, str):
            raise InvalidRequest(f"{field}[{index}] must be a string, not {type(text).__name__}", field)
    return listed
