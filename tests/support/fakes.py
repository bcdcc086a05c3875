"""Engines on fake runtimes, for tests below the level of a chat."""

import threading
import zlib
from dataclasses import replace

import numpy as np

from rabbet._core.events import Finish, ToolCallEnd
from rabbet._core.options import Sampling
from rabbet._engine.request import Request
from rabbet._engine.runtime import Capacity, Costs
from rabbet.testing._models import CHATML, FakeEngine, byte_vocabulary
from rabbet.testing._runtime import FakeRuntime

VOCABULARY = byte_vocabulary(CHATML)
CAPACITY = Capacity(
    context=2000, cells=2000, slots=4, batch=32, outputs=16, offload_budget=1 << 20, costs=Costs.linear(0.3)
)


class Collector:
    def __init__(self):
        self.tokens, self.scores = [], []
        self.reason = self.usage = self.error = None
        self._done = threading.Event()

    def process_token(self, token, scores):
        if token in VOCABULARY.ends:
            return False
        self.tokens.append(token)
        self.scores.append(scores)
        return True

    def forced_tokens(self):
        return []

    def finish(self, finish):
        self.reason, self.usage = finish.reason, finish.usage
        self._done.set()

    def fail(self, error):
        self.error = error
        self._done.set()

    def wait(self):
        assert self._done.wait(60)
        return self


class HashingRuntime(FakeRuntime):
    """Its logits depend on every token in the slot, so any fault in the cache changes the output."""

    def _forward(self, feed):
        tokens = self._slots[feed.slot]
        assert feed.position == len(tokens) and -1 not in tokens
        tokens += feed.tokens
        assert max(map(len, self._slots.values())) <= self.capacity.context
        return [hashed_logits(tokens[: feed.position + index + 1]) for index in feed.outputs]


def hashed_logits(tokens):
    logits = np.full(len(VOCABULARY.pieces), -100, np.float32)
    logits[97:100] = np.random.default_rng(zlib.crc32(np.array(tokens).tobytes())).normal(size=3)
    return logits


def reference(prompt, count):
    """What a `HashingRuntime` gives greedily, with no cache, batching or drafts."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(hashed_logits(tokens).argmax()))
    return tokens[len(prompt) :]


def engine_on(logits=lambda vocabulary: None, runtime=FakeRuntime, vocabulary=VOCABULARY, proposers=None, **capacity):
    return FakeEngine(runtime(vocabulary, replace(CAPACITY, **capacity)), logits, proposers)


def start(engine, prompt, sampling=Sampling(temperature=0), **request):  # noqa: B008
    collector = Collector()
    collector.cancel = engine.submit(
        Request(prompt=list(prompt), output_processor=collector, sampling=sampling, **request)
    )
    return collector


def generate(engine, prompt, *arguments, **request):
    collector = start(engine, prompt, *arguments, **request).wait()
    if collector.error:
        raise collector.error
    return collector


def runtime_of(model):
    return model.backend._engine.runtime


def recording_prompts(model):
    """A list that gains the text of each prompt, with special tokens in ‹angles›."""
    prompts, engine = [], model.backend._engine
    submit, pieces = engine.submit, engine.runtime.vocabulary.pieces

    def spell(token):
        piece = b"#" if token < 0 else pieces[token]
        return piece if isinstance(piece, bytes) else f"‹{piece.text}›".encode()

    def recording(request):
        prompts.append(b"".join(map(spell, request.prompt)).decode(errors="replace"))
        return submit(request)

    engine.submit = recording
    return prompts


def evaluated(reply):
    return reply.usage.prompt_tokens - reply.usage.cached_tokens


def overruling(model, *paths):
    """The model, with every value and every call reported as overruled at these paths."""

    def marked(event):
        if isinstance(event, ToolCallEnd):
            return replace(event, call=replace(event.call, overruled=paths))
        return replace(event, overruled=paths) if isinstance(event, Finish) and event.reason == "stop" else event

    def start(turn, queue, start=model.backend.start):
        queue.put = lambda event, put=queue.put: put(marked(event))
        start(turn, queue)

    model.backend.start = start
    return model
