"""Runs tiny models on the real llama.cpp, and holds all logits that the engine writes from against a cold run's."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import groupby, pairwise
from types import SimpleNamespace

import numpy as np
from support.tiny_layers import WIDTH

from rabbet._backends.local.backend import LocalBackend
from rabbet._chat.model import Model
from rabbet._engine.images import placeholder_tokens, takes_no_position
from rabbet._engine.runtime import Costs, Feed
from rabbet._engine.scheduler import Engine
from rabbet._engine.speculative.ngram import NgramProposer
from rabbet._engine.token_generator import TokenGenerator
from rabbet._runtimes.llama_cpp.context import Context
from rabbet._runtimes.llama_cpp.library import llama
from rabbet._templates.loading import load_template
from rabbet.testing._models import CHATML

SIDE = 6  # of a picture, in cells
PICTURE = SimpleNamespace(digest=b"picture", cells=SIDE**2, positions=SIDE)
PICTURE_TOKENS = placeholder_tokens(PICTURE)
_CHEAP_TOKENS = Costs.linear(0.05)  # at which long drafts pay


class TinyRuntime(Context):
    """A context of its own on loaded weights, of any size. It keeps the feeds of each pass."""

    def __init__(self, loaded, **capacity):
        capacity = {"context": 1024, "cells": 2048, "offload_budget": 1 << 28, "costs": _CHEAP_TOKENS, **capacity}
        super().__init__(loaded.weights, replace(loaded.capacity, **capacity), loaded.kernel, 1)
        self.vocabulary, self.fingerprint = loaded.vocabulary, loaded.fingerprint
        self.passes = []

    def decode(self, feeds):
        self.passes.append(feeds)
        return super().decode(feeds)

    def prefill_image(self, slot, position, picture):
        """As llama.cpp reads one under M-RoPE: its cells share one position in time, and differ in the other two."""
        rows, columns = np.divmod(np.arange(picture.cells), SIDE)
        positions = (position + np.stack([0 * rows, rows, columns, 0 * rows])).astype(np.int32)
        embeddings = np.random.default_rng(0).normal(size=(picture.cells, WIDTH)).astype(np.float32)
        batch = llama.llama_batch_init(positions.size, WIDTH, 1)
        batch.n_tokens = picture.cells
        ctypes.memmove(batch.embd, embeddings.ctypes.data, embeddings.nbytes)
        ctypes.memmove(batch.pos, positions.ctypes.data, positions.nbytes)
        for index in range(picture.cells):
            batch.n_seq_id[index], batch.seq_id[index][0], batch.logits[index] = 1, slot, False
        assert llama.llama_decode(self._context, batch) == 0
        llama.llama_batch_free(batch)

    def steps_back(self):
        """Pairs of passes in which the only sequence was fed again from before the end of its last feed."""
        feeds = [feed for (feed,) in self.passes]
        return [(last, feed) for last, feed in pairwise(feeds) if feed.position < last.position + len(last.tokens)]


class Witness:
    """Makes models on one file's weights, and keeps the logits that they write from, by the tokens that led to them."""

    def __init__(self, loaded, monkeypatch, proposers=lambda runtime: [NgramProposer(runtime.vocabulary)]):
        self.loaded, self._proposers = loaded, proposers
        self.seen = []
        self._models = []
        append_next = TokenGenerator._append_next

        def recording(generator, sequence, logits):
            self.seen.append((tuple(sequence.tokens.ids), logits.copy()))
            append_next(generator, sequence, logits)

        monkeypatch.setattr(TokenGenerator, "_append_next", recording)

    def model(self, **capacity):
        runtime = TinyRuntime(self.loaded, **capacity)
        engine = Engine(runtime, self._proposers(runtime))
        self._models.append(Model(LocalBackend(engine, load_template(CHATML, runtime.vocabulary))))
        return self._models[-1]

    def close(self):
        for model in self._models:
            model.close()

    def gaps(self):
        """For each row of logits that was seen, how far it is from the cold one."""
        cold = {}
        wanted = {tokens for tokens, _ in self.seen}
        for longest in sorted(wanted, key=len, reverse=True):
            if longest not in cold:
                lengths = {len(tokens) for tokens in wanted if tokens == longest[: len(tokens)]}
                cold |= {longest[:length]: row for length, row in self.cold(longest, lengths).items()}
        return [float(np.abs(logits - cold[tokens]).max()) for tokens, logits in self.seen]

    def cold(self, tokens, lengths):
        """The logits after each of `lengths`, from a new context that reads the tokens in order and does no more."""
        size, rows = self.loaded.capacity.outputs, {}
        read = position = 0
        plain = {"context": len(tokens), "cells": len(tokens), "slots": 1, "costs": Costs.linear(1)}
        with closing(TinyRuntime(self.loaded, **plain)) as runtime:
            for (is_picture, _), run in groupby(enumerate(tokens), lambda at: (at[1] < 0, at[1] < 0 or at[0] // size)):
                run = [token for _, token in run]
                if is_picture:
                    runtime.prefill_image(0, position, PICTURE)
                else:
                    outputs = [index for index in range(len(run)) if read + index + 1 in lengths]
                    (logits,) = runtime.decode([Feed(0, position, run, outputs)])
                    rows |= {read + index + 1: row.copy() for index, row in zip(outputs, logits, strict=True)}
                read, position = read + len(run), position + sum(not takes_no_position(token) for token in run)
        return rows


def guarded_reply(model):
    """The model would repeat its first string, which a guard can tell only at its end, and then takes back."""
    items = {"type": "string", "pattern": "^[ab][wx]{7}$"}
    schema = {"type": "array", "items": items, "uniqueItems": True, "minItems": 4, "maxItems": 4}
    reply = model.chat().send("Go", schema=schema, temperature=0, logit_bias={ord("a"): 50, ord("x"): 50})
    assert len(set(reply.value)) == 4
    return reply


def between_passes(engine, *calls):
    """Makes the calls on the engine's thread, so that what they submit arrives at once, and the same way each time."""
    return engine.between_steps(lambda: [call() for call in calls])


def at_once(model, sends):
    """The replies of calls that each make one request."""
    engine, requests = model.backend._engine, []

    def submit_all():
        del engine.submit
        between_passes(engine, lambda: list(map(engine.submit, sorted(requests, key=lambda request: request.prompt))))

    def hold(request):
        requests.append(request)
        all_asked.wait(60)
        return lambda: None

    all_asked, engine.submit = threading.Barrier(len(sends), submit_all), hold
    with ThreadPoolExecutor(len(sends)) as pool:
        return list(pool.map(lambda send: send(), sends))
