"""What a backend is given to embed or rerank, and what it gives back."""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from rabbet._core.arguments import InputType, Kind
from rabbet._core.errors import BackendError, ContextOverflow, InvalidRequest, Unsupported
from rabbet._engine.encoder import Floats

T = TypeVar("T")
U = TypeVar("U")

KIND_NAMES = {"chat": "a chat model", "embedding": "an embedding model", "reranker": "a reranker"}
_TASKS = {"chat": "write text", "embedding": "embed texts", "reranker": "rerank documents"}
_EXAMPLES = {
    "chat": "HuggingFaceTB/SmolLM3-3B",
    "embedding": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


@dataclass(frozen=True, kw_only=True)
class Inputs:
    texts: Sequence[str]
    field: str  # what the caller calls them
    query: str | None = None  # if the texts are to be reranked
    input_type: InputType | None = None
    dimensions: int | None = None
    truncate: bool = False
    client: str = ""  # who asks, where several compete for the model

    @property
    def kind(self) -> Kind:
        return "embedding" if self.query is None else "reranker"


@dataclass(frozen=True)
class Outputs:
    rows: Floats  # for each text, its vector or its score alone
    tokens: int


Start = Callable[[], Future[Outputs]]  # It does not block. Cancelling the future stops the work.


class InputTooLong(ContextOverflow):
    def __init__(self, what: str, tokens: int, limit: int, estimated: bool = False, field: str | None = None) -> None:
        super().__init__(tokens, limit, estimated)
        self.args, self.field = (what, tokens, limit, estimated, field), field
        self._count = f"{what} has {'about ' * estimated}{tokens} tokens"

    def __str__(self) -> str:
        limit = self.context or "fewer"  # not every server says
        return f"{self._count}, and the model takes {limit}: split it, or set truncate to drop its end"


def wrong_kind(kind: Kind, wanted: Kind) -> Unsupported:
    needed = f"{KIND_NAMES[wanted]}, such as {_EXAMPLES[wanted]}"
    return Unsupported(f"this is {KIND_NAMES[kind]}, which cannot {_TASKS[wanted]}: that takes {needed}")


def check_dimensions(dimensions: int | None, width: int) -> None:
    if dimensions and dimensions > width:
        raise InvalidRequest(f"dimensions must be at most the model's {width}, not {dimensions}", "dimensions")


def normalized(vectors: Floats) -> Floats:
    result: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))
    return result


def then(future: Future[T], convert: Callable[[T], U]) -> Future[U]:
    """The future of the converted result. Cancelling it cancels the first."""
    converted: Future[U] = Future()

    def forward(_: object) -> None:
        with suppress(InvalidStateError):  # it was cancelled
            try:
                converted.set_result(convert(future.result()))
            except CancelledError:  # from the other side, which only closing does
                converted.set_exception(BackendError("the model is closed"))
            except Exception as error:
                converted.set_exception(error)

    converted.add_done_callback(lambda _: future.cancel())
    future.add_done_callback(forward)
    return converted
