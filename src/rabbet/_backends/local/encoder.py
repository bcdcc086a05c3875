"""The `Backend` of an embedding model or a reranker in this process: texts become the engine's sequences."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, BinaryIO, NoReturn

import numpy as np

from rabbet._backends.backend import Capabilities, EventQueue, Report, Turn
from rabbet._backends.encoding import (
    Inputs,
    InputTooLong,
    Outputs,
    Start,
    check_dimensions,
    normalized,
    then,
    wrong_kind,
)
from rabbet._core.encoder import EncoderConfig
from rabbet._core.errors import InvalidRequest
from rabbet._engine.encoder import EncoderEngine, Floats, Tokens

if TYPE_CHECKING:
    from rabbet._runtimes.llama_cpp.encoder import LlamaEncoder

_CHARACTERS_PER_TOKEN = 16  # far more than is usual


class EncoderBackend:
    def __init__(self, runtime: "LlamaEncoder", config: EncoderConfig, identity: str) -> None:
        self._config, self._identity, self._width = config, identity, runtime.width
        self._tokenizer, self._limit = runtime.tokenizer, runtime.plan.context
        self.capabilities = Capabilities(
            kind=config.kind,
            grammar=False,
            images=False,
            logprobs=False,
            tools=False,
            context=self._limit,
            slots=runtime.slots,
        )
        self._engine = EncoderEngine(runtime)
        # The engine's thread must also end when a model is merely dropped, and before the interpreter does.
        self.close = weakref.finalize(self, self._engine.close)

    def encode(self, inputs: Inputs) -> Start:
        self.capabilities.require(inputs.kind)
        check_dimensions(inputs.dimensions, self._width)
        query = None if inputs.query is None else self._split(inputs.query, self._tokenizer.query_margins)
        sequences = [self._sequence(inputs, index, query) for index in range(len(inputs.texts))]
        tokens = sum(len(sequence.ids) for sequence in sequences)
        return lambda: then(
            self._engine.submit(sequences, inputs.client), lambda rows: Outputs(self._finish(rows, inputs), tokens)
        )

    def _sequence(self, inputs: Inputs, index: int, query: tuple[list[int], int] | None) -> Tokens:
        tokenizer, prompts, name = self._tokenizer, self._config.prompts, f"{inputs.field}[{index}]"
        prompt = "" if query else prompts.get(inputs.input_type or "default", "")
        text, unread = self._split(prompt + inputs.texts[index], tokenizer.text_margins)
        first, unread_query = query or ([], 0)
        between = tokenizer.between if query else []
        added = len(tokenizer.before) + len(between) + len(tokenizer.after)
        if (length := added + len(first) + len(text)) > self._limit:
            if not inputs.truncate or added >= self._limit:
                what, unread = f"{name} with the query" if query else name, unread + unread_query
                raise InputTooLong(what, length + unread, self._limit, estimated=unread > 0, field=inputs.field)
            first, text = _truncated(first, text, self._limit - added)
        if not (ids := [*tokenizer.before, *first, *between, *text, *tokenizer.after]):
            raise InvalidRequest(f"{name} is empty, and this model needs at least one token", inputs.field)
        second = len(text) + len(tokenizer.after) if query and tokenizer.has_types else 0
        return Tokens(np.array(ids, np.int32), second)

    def _split(self, text: str, margins: tuple[str, str]) -> tuple[list[int], int]:
        """Reads no further than shows a text to be too long. The second result estimates the tokens of the rest."""
        text, size = text.join(margins), _CHARACTERS_PER_TOKEN * self._limit
        while True:
            part = text[:size].encode(errors="replace").decode()  # half a surrogate pair is no text
            ids = self._tokenizer.split(part.lower() if self._config.lowercase else part)
            if size >= len(text):
                return ids, 0
            if len(ids) > self._limit:
                return ids, len(ids) * (len(text) - size) // size + 1
            size *= 4

    def _finish(self, rows: Floats, inputs: Inputs) -> Floats:
        if inputs.query is not None:
            return np.exp(-np.logaddexp(0, -rows)) if self._config.sigmoid else rows
        rows = np.ascontiguousarray(rows[:, : inputs.dimensions])
        return normalized(rows) if self._config.normalize else rows

    def identity(self) -> str:
        return self._identity

    def warm_up(self) -> None:
        self._engine.submit([Tokens(np.zeros(1, np.int32))]).exception()

    def inspect(self) -> Report:
        config = self._config
        facts = {"Kind": config.kind, "Context": f"{self._limit} tokens"}
        if config.kind == "reranker":
            return Report(facts | {"Scores": "through a sigmoid" if config.sigmoid else "as the model gives them"})
        prompts = ", ".join(f"{name} {text!r}" for name, text in config.prompts.items()) or "none"
        normalised = "yes" if config.normalize else "no"
        return Report(facts | {"Dimensions": str(self._width), "Normalised": normalised, "Prompts": prompts})

    def start(self, turn: Turn, queue: EventQueue) -> None:
        self._refuse_chat()

    def score(self, turn: Turn, labels: Sequence[str]) -> list[float]:
        self._refuse_chat()

    def count_tokens(self, turn: Turn) -> int:
        self._refuse_chat()

    def write_cache(self, turn: Turn, file: BinaryIO) -> None:
        self._refuse_chat()

    def read_cache(self, file: BinaryIO) -> None:
        self._refuse_chat()

    def _refuse_chat(self) -> NoReturn:
        raise wrong_kind(self._config.kind, "chat")


def _truncated(query: list[int], text: list[int], room: int) -> tuple[list[int], list[int]]:
    """The longer of the two loses its end first, as in sentence-transformers."""
    shorter = min(len(query), len(text), room // 2)
    kept = shorter if len(query) <= len(text) else room - shorter
    return query[:kept], text[: room - kept]
