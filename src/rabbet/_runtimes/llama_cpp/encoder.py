"""Loads an embedding model or a reranker, and runs its passes."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, dequantize
from numpy.typing import NDArray

from rabbet._core.encoder import TOKENIZER_JSON, EncoderConfig, read_encoder_config
from rabbet._core.errors import BackendError, ModelError
from rabbet._core.gguf_header import Header, read_header
from rabbet._core.options import LoadOptions
from rabbet._engine.encoder import Floats, Tokens
from rabbet._runtimes.llama_cpp.devices import has_only_cpu
from rabbet._runtimes.llama_cpp.encoder_bert import BertPasses, is_plain_bert
from rabbet._runtimes.llama_cpp.encoder_context import SLOTS, batch_size, new_encoder_context
from rabbet._runtimes.llama_cpp.encoder_tokenizer import read_tokenizer
from rabbet._runtimes.llama_cpp.library import llama, release_workers, take_errors
from rabbet._runtimes.llama_cpp.machine import usable_cores
from rabbet._runtimes.llama_cpp.plan import HOST, Footprint, Placement, Plan, plan_memory
from rabbet._runtimes.llama_cpp.planner import PROCESS_BUDGET, MemoryBudget, free_for, identity_of
from rabbet._runtimes.llama_cpp.probe import Probe
from rabbet._runtimes.llama_cpp.stamps import Stamps
from rabbet._runtimes.llama_cpp.weights import Weights, sample_digest

_DEFAULT_CONTEXT = 8192  # at most. A sequence takes one pass, whose buffers grow with the longest that is allowed
_TOKENIZER_BYTES, _BYTES_PER_CHARACTER = 32 << 20, 40  # the second of its JSON, as XLM-RoBERTa's takes


def plan_encoder(paths: Sequence[Path], options: LoadOptions, budget: MemoryBudget = PROCESS_BUDGET) -> Plan:
    """As `plan_model` does for a chat model. Nothing is cached between passes, so the size is fixed."""
    config = read_encoder_config(paths)
    assert config
    context = min(config.max_length, options.context or _DEFAULT_CONTEXT)
    free = free_for(options, budget)
    tokenizer = _TOKENIZER_BYTES + _BYTES_PER_CHARACTER * len(config.metadata.get(TOKENIZER_JSON, ""))

    def measure(placement: Placement, _cells: int) -> Footprint:
        footprint = probe.encoder_footprint(placement, context, reranks=config.kind == "reranker")
        return replace(footprint, embeddings=footprint.embeddings + tokenizer)

    with closing(Probe(paths, identity_of(sample_digest(paths)))) as probe:
        plan = plan_memory(measure, free, options.replace(context=context, cache_memory=None))
    return replace(plan, cells=context)


class LlamaEncoder:
    """Implements the engine's `EncoderRuntime`."""

    def __init__(
        self, paths: Sequence[Path], config: EncoderConfig, options: LoadOptions, budget: MemoryBudget = PROCESS_BUDGET
    ) -> None:
        reranks, stamps = config.kind == "reranker", Stamps(paths)
        with budget.loading, ExitStack() as resources:
            self.plan = plan = plan_encoder(paths, options, budget)
            bert = None if reranks else _plain_bert(paths, plan)
            # For a plain BERT, llama.cpp only checks the tensors and reads the vocabulary.
            weights = Weights(paths, plan.placement, allocate=not bert, repack=plan.left >= 0)
            resources.callback(weights.close)
            self.tokenizer = resources.enter_context(closing(read_tokenizer(weights, config)))
            self.width = 1 if reranks else int(llama.llama_model_n_embd_out(weights.pointer))
            if reranks and not self.tokenizer.has_template and llama.llama_model_n_cls_out(weights.pointer) != 1:
                raise ModelError(f"{paths[0]} is a classifier with several labels, not a reranker")
            self.batch, self.slots = batch_size(weights), SLOTS
            threads = options.threads or usable_cores()
            self._passes: BertPasses | _ContextPasses
            if bert:
                self._passes = BertPasses(paths[0], bert, threads)
            else:
                types = _TokenTypes.of(paths) if reranks else None
                context = new_encoder_context(weights, plan.context, threads, reranks=reranks)
                self._passes = _ContextPasses(context, types, self.width)
            resources.callback(self._passes.close)
            stamps.check()
            reserved = weights.mapped_bytes + plan.footprint.compute_on(HOST)
            budget.reservations.append(reservation := lambda: reserved)
            resources.callback(budget.reservations.remove, reservation)
            self._resources = resources.pop_all()

    def encode(self, sequences: Sequence[Tokens]) -> Floats:
        return self._passes.encode(sequences)

    def rest(self) -> None:
        release_workers()

    def close(self) -> None:
        self._resources.close()


def _plain_bert(paths: Sequence[Path], plan: Plan) -> Header | None:
    """Only llama.cpp's own graph can use a second device, such as a GPU or a BLAS library."""
    if len(paths) > 1 or not has_only_cpu():
        return None
    header = read_header(paths[0])
    return header if header and is_plain_bert(header, plan.context) else None


class _ContextPasses:
    """Runs a llama.cpp context, on a `llama_batch` over arrays that every pass reuses."""

    def __init__(self, context: Any, types: "_TokenTypes | None", width: int) -> None:
        self._context, self._types, self._width = context, types, width
        size = llama.llama_n_ubatch(context)
        self._counting = np.arange(max(size, SLOTS), dtype=np.int32)  # positions, and the ids that `seq_id` points to
        self._address = self._counting.ctypes.data
        self._ids, self._positions = np.zeros((2, size), np.int32)
        self._slots = np.zeros(size, np.uintp)
        self._arrays: dict[str, NDArray[Any]] = {}
        self._batch = llama.llama_batch()
        self._point(pos=self._positions, seq_id=self._slots, n_seq_id=np.ones(size, np.int32))
        self._point(logits=np.ones(size, np.int8), **({} if types else {"token": self._ids}))

    def encode(self, sequences: Sequence[Tokens]) -> Floats:
        self._fill(sequences)
        if memory := llama.llama_get_memory(self._context):  # a decoder has a KV cache
            llama.llama_memory_clear(memory, False)
        if llama.llama_decode(self._context, self._batch):
            raise BackendError(f"llama.cpp could not encode: {take_errors()}")
        rows = (llama.llama_get_embeddings_seq(self._context, slot) for slot in range(len(sequences)))
        return np.array([np.frombuffer(ctypes.string_at(row, 4 * self._width), np.float32) for row in rows])

    def close(self) -> None:
        llama.llama_free(self._context)
        self._types = None  # which maps the model's file
        self._arrays.clear()

    def _fill(self, sequences: Sequence[Tokens]) -> None:
        end = 0
        for slot, sequence in enumerate(sequences):
            start, end = end, end + len(sequence.ids)
            assert end <= len(self._ids)  # or llama.cpp would abort the process
            self._ids[start:end], self._positions[start:end] = sequence.ids, self._counting[: end - start]
            self._slots[start:end] = self._address + slot * self._counting.itemsize
        if self._types:
            self._point(embd=self._types.embed(self._ids[:end], sequences))
        self._batch.n_tokens = end

    def _point(self, **arrays: NDArray[Any]) -> None:
        self._arrays |= arrays  # the pointers do not keep them alive
        for name, array in arrays.items():
            setattr(self._batch, name, ctypes.cast(array.ctypes.data, dict(self._batch._fields_)[name]))


class _TokenTypes:
    """llama.cpp gives every token the first type, though BERT tells a document from the query by the second.

    So the embeddings are looked up here, and a document's get the difference between the two types.
    """

    def __init__(self, tokens: "_Table", types: "_Table") -> None:
        self._tokens = tokens
        first, second = types.rows(np.arange(2))
        self._difference = second - first

    @classmethod
    def of(cls, paths: Sequence[Path]) -> "_TokenTypes | None":
        types, tokens = _Table.find(paths, "token_types.weight"), _Table.find(paths, "token_embd.weight")
        return cls(tokens, types) if tokens and types and len(types.data) > 1 else None

    def embed(self, ids: NDArray[np.int32], sequences: Sequence[Tokens]) -> Floats:
        rows, end = self._tokens.rows(ids), 0
        for sequence in sequences:
            end += len(sequence.ids)
            rows[end - sequence.second : end] += self._difference
        return rows


class _Table:
    """A matrix that is read in place in its GGUF."""

    def __init__(self, data: NDArray[np.uint8], kind: GGMLQuantizationType) -> None:
        self.data, self._kind = data, kind

    @classmethod
    def find(cls, paths: Sequence[Path], name: str) -> "_Table | None":
        for path in paths:
            if (header := read_header(path)) and (place := header.places.get(name)):
                data = np.memmap(path, np.uint8, "r", place.offset, (place.rows, place.row_bytes))
                return cls(data, GGMLQuantizationType(place.kind))
        return None

    def rows(self, indexes: NDArray[Any]) -> Floats:
        return np.array(dequantize(np.asarray(self.data[indexes]), self._kind), np.float32)
