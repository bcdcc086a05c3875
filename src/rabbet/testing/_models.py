"""Puts a real backend around a fake runtime."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from weakref import WeakKeyDictionary

from rabbet._backends.local.backend import LocalBackend
from rabbet._backends.local.prompt import ImageTokenizer
from rabbet._backends.local.scoring import LabelProcessor
from rabbet._chat.model import Model
from rabbet._core.arguments import check_count
from rabbet._core.vocabulary import Piece, Special, Vocabulary
from rabbet._dialects.dialect import Dialect
from rabbet._engine.request import OutputProcessor, Request
from rabbet._engine.runtime import Capacity, Costs, Logits
from rabbet._engine.scheduler import Batch, Engine
from rabbet._engine.speculative.ngram import NgramProposer
from rabbet._engine.speculative.proposer import Proposer
from rabbet._templates.loading import load_template
from rabbet.testing._logits import LogitsFactory, LogitsFunction
from rabbet.testing._runtime import FakeRuntime

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CONTROL_TOKEN = re.compile(r"<[|｜][^<>\s'{}]+[|｜]>|<(?:start|end)_of_\w+>")
_END_TOKEN = re.compile(r"<\|(im_end|eot_id|endoftext)\|>|<end_of_(turn|utterance)>")


class FakeEngine(Engine):
    """Tells the runtime whose reply each slot holds, which a real model needs no telling."""

    def __init__(self, runtime: FakeRuntime, factory: LogitsFactory, proposers: list[Proposer] | None = None) -> None:
        self._fake = runtime
        self._factory = factory
        self._functions: WeakKeyDictionary[object, LogitsFunction] = WeakKeyDictionary()
        self._seeds = count()
        super().__init__(runtime, [NgramProposer(runtime.vocabulary)] if proposers is None else proposers)

    def submit(self, request: Request) -> Callable[[], None]:
        """Seeds what the caller has not, so that a test gives the same result each time."""
        seed = next(self._seeds) if request.sampling.seed is None else request.sampling.seed
        return super().submit(replace(request, sampling=replace(request.sampling, seed=seed)))

    def validate(self, request: Request) -> None:
        """Only a valid request uses up a scripted reply."""
        super().validate(request)
        if (asker := _asker(request.output_processor)) not in self._functions:
            self._functions[asker] = self._factory(self._fake.vocabulary)

    def run(self, batch: Batch) -> list[list[Logits]]:
        for sequence, feed in batch.items():
            reply_start = max(0, sequence.tokens.position(len(sequence.tokens)) - len(sequence.appended))
            self._fake.replies[feed.slot] = self._functions[_asker(sequence.request.output_processor)], reply_start
        return super().run(batch)


def _asker(output_processor: OutputProcessor) -> object:
    """The labels of one `score` are one request, and so share a scripted reply."""
    return output_processor.ends if isinstance(output_processor, LabelProcessor) else output_processor


def fake_model(
    factory: LogitsFactory,
    template: str,
    *,
    context: int,
    vocabulary: Vocabulary | None = None,
    dialect: Dialect | None = None,
    see: ImageTokenizer | None = None,
) -> Model:
    check_count("context", context, 2)
    vocabulary = vocabulary or byte_vocabulary(template)
    loaded = load_template(template, vocabulary)
    vocabulary = replace(vocabulary, ends=vocabulary.ends | loaded.ends)
    capacity = Capacity(
        context=context, cells=context, slots=16, batch=512, outputs=64, offload_budget=1 << 26, costs=Costs.linear(0.3)
    )
    engine = FakeEngine(FakeRuntime(vocabulary, capacity), factory)
    return Model(LocalBackend(engine, loaded, see, dialect))


def byte_vocabulary(template: str) -> Vocabulary:
    """Bytes, and the control tokens that the template seems to use."""
    names = dict.fromkeys(["<|bos|>", "<|eos|>", *_CONTROL_TOKEN.findall(template)])
    bos, eos, *others = (Special(token, name) for token, name in enumerate(names, 256))
    pieces: list[Piece] = [*(bytes([byte]) for byte in range(256)), bos, eos, *others]
    ends = frozenset({eos.id, *(special.id for special in others if _END_TOKEN.fullmatch(special.text))})
    return Vocabulary(pieces, list, ends, bos=bos, eos=eos)
