"""A model's own multi-token prediction (MTP) head: one more layer, which drafts for the model.

At each position it reads the token there and the model's last hidden state at the position before, and predicts the
next token. Beyond what the model has computed, it reads its own hidden states instead.
"""

import ctypes
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet._core.errors import BackendError, InvalidRequest
from rabbet._core.gguf_header import read_header
from rabbet._engine import sequence as engine
from rabbet._engine.runtime import Costs, Feed, Logits
from rabbet._runtimes.llama_cpp.library import llama, take_errors
from rabbet._runtimes.llama_cpp.memory_views import logits_of
from rabbet._runtimes.llama_cpp.plan import Footprint
from rabbet._runtimes.llama_cpp.weights import Weights

Hidden = NDArray[np.float32]

# Those that are tested, and whose head has a plain KV cache. On some others llama.cpp would abort.
ARCHITECTURES = ("qwen35", "qwen35moe", "deepseek2", "glm4moe")
_MAX_DEPTH = 12  # tokens beyond the model's. For all slots together, they fit in the cache's spare block


class Head:
    """The head's context. Its cache holds the same tokens as the model's, whose `Context` repeats each change here."""

    def __init__(self, context: Any, target: Any, weights: Weights) -> None:
        self.context, self._target = context, target
        self._memory = llama.llama_get_memory(context)
        self._batch = llama.llama_batch_ext_init(context)
        self._width = llama.llama_model_n_embd_out(weights.pointer)
        self._vocabulary_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(weights.pointer))
        self._hidden = defaultdict[int, dict[int, Hidden]](dict)  # by slot and position, from its last feed on
        for each in (context, target):
            llama.llama_set_embeddings_nextn(each, True, False)  # for every token, with logits or without

    def follow(self, feeds: Sequence[Feed]) -> None:
        """Reads what the model has just computed, in place of any draft."""
        for feed in feeds:
            self.rewind(feed.slot, feed.position)
            if self.length(feed.slot) < feed.position:  # it never sees an image, and llama.cpp allows no gap
                self.rewind(feed.slot, 0)
            self._hidden[feed.slot] = {
                at: row for at, row in self._hidden[feed.slot].items() if at == feed.position - 1
            }
        self._keep_hidden(self._target, feeds)
        self._forward(feeds, outputs=False)

    def extend(self, feeds: Sequence[Feed], *, outputs: bool) -> list[Logits]:
        """Goes one token further in each slot. The logits last until the next pass."""
        self._forward(feeds, outputs=outputs)
        self._keep_hidden(self.context, feeds)
        return [logits_of(self.context, row, self._vocabulary_size) for row in range(len(feeds) * outputs)]

    def has_hidden(self, slot: int, position: int) -> bool:
        return position in self._hidden[slot]

    def length(self, slot: int) -> int:
        return int(llama.llama_memory_seq_pos_max(self._memory, slot)) + 1

    def rewind(self, slot: int, position: int) -> None:
        llama.llama_memory_seq_rm(self._memory, slot, position, -1)
        self._hidden[slot] = {at: row for at, row in self._hidden[slot].items() if at < position}

    def share(self, source: int, target: int, start: int, end: int) -> None:
        llama.llama_memory_seq_cp(self._memory, source, target, start, end)

    def close(self) -> None:
        llama.llama_batch_ext_free(self._batch)
        llama.llama_free(self.context)

    def _forward(self, feeds: Sequence[Feed], *, outputs: bool) -> None:
        """The first token after a cached prefix gets zeros, as a prompt's first does: hidden states are not saved."""
        batch, zeros = self._batch, np.zeros(self._width, np.float32)
        llama.llama_batch_ext_clear(batch)
        for feed in feeds:
            for position, token in enumerate(feed.tokens, feed.position):
                hidden = self._hidden[feed.slot].get(position - 1, zeros).ctypes.data_as(ctypes.POINTER(ctypes.c_float))
                index = llama.llama_batch_ext_add_token(batch, feed.slot, token)
                llama.llama_batch_ext_set_pos(batch, index, ctypes.byref(llama.llama_pos(position)))
                llama.llama_batch_ext_set_embd_state(batch, index, llama.llama_embd(hidden, 1, self._width))
                llama.llama_batch_ext_set_output_logits(batch, index, outputs)
        if code := llama.llama_process(self.context, llama.LLAMA_PROCESS_TYPE_DECODE, batch):
            cause = "its cache is full" if code == 1 else take_errors()
            raise BackendError(f"llama.cpp could not run the model's MTP head: {cause}")

    def _keep_hidden(self, context: Any, feeds: Sequence[Feed]) -> None:
        shape = sum(len(feed.tokens) for feed in feeds), self._width
        rows = iter(np.ctypeslib.as_array(llama.llama_get_embeddings_nextn(context), shape).copy())
        for feed in feeds:
            self._hidden[feed.slot].update((feed.position + index, next(rows)) for index in range(len(feed.tokens)))


class HeadDrafter:
    """Implements the engine's `Drafter`, which documents the methods."""

    def __init__(self, head: Head, costs: Costs) -> None:
        self.costs = costs
        self._head = head

    def num_pending(self, sequence: engine.Sequence) -> int | None:
        slot, position = sequence.next_position
        return sequence.num_pending if self._head.has_hidden(slot, position - 1) else None

    def logits(self, drafts: Mapping[engine.Sequence, list[int]]) -> dict[engine.Sequence, Logits]:
        """Each token needs the hidden state before it, so forced ones take a pass each, though without logits."""
        steps = {}
        for sequence, draft in drafts.items():
            (slot, start), tokens = sequence.next_position, sequence.tokens.ids[sequence.entry.num_computed :] + draft
            if not draft:
                self._head.rewind(slot, start)
            if len(tokens) <= _MAX_DEPTH:
                feeds = [Feed(slot, position, [token]) for position, token in enumerate(tokens, start)]
                steps[sequence] = feeds[self._head.length(slot) - start :]
        rows: list[Logits] = []
        for left in range(max(map(len, steps.values()), default=0), 0, -1):
            rows = self._head.extend(
                [feeds[-left] for feeds in steps.values() if len(feeds) >= left], outputs=left == 1
            )
        return dict(zip(steps, rows, strict=True))

    def release(self, sequence: engine.Sequence) -> None:
        """All of its state goes with the model's."""

    def close(self) -> None:
        """The head is closed with the model's context."""


def check_head(paths: Sequence[Path]) -> None:
    """Raises unless the files have a head that can draft. A file that is no GGUF is left for llama.cpp to report."""
    if not (headers := list(filter(None, map(read_header, paths)))):
        return
    architecture = headers[0].metadata.get("general.architecture")
    count = headers[0].metadata.get(f"{architecture}.nextn_predict_layers")
    if not (count and any(".nextn.eh_proj." in name for header in headers for name in header.tensors)):
        raise InvalidRequest(f"{paths[0]} has no MTP head: get a GGUF that keeps it, or name a draft model", "draft")
    if architecture not in ARCHITECTURES or count != 1:
        raise InvalidRequest(f"only models with one MTP head draft with it, of {', '.join(ARCHITECTURES)}", "draft")


def relative_cost(weights: Weights, footprint: Footprint) -> float:
    """Of the head's pass beside the model's, by the weights that each reads. They have the output layer in common."""
    used, experts = weights.experts()
    unread = 1 - used / experts
    *layers, head, output = (
        size - unread * part for size, part in zip(footprint.weights, footprint.experts, strict=True)
    )
    return (head + output) / (sum(layers) + head + output)
