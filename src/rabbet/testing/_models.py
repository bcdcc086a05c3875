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
from rabbet._engine.kv.cache import Match
from rabbet._engine.request import OutputProcessor, Request
from rabbet._engine.runtime import Capacity, Costs
from rabbet._engine.scheduler import Engine
from rabbet._engine.sequence import Sequence
from rabbet._templates.loading import load_template
from rabbet.testing._runtime import FakeRuntime
from rabbet.testing._writers import Writer, Writers

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CONTROL_TOKEN = re.compile(r"<[|｜][^<>\s'{}]+[|｜]>|<(?:start|end)_of_\w+>")
_END_TOKEN = re.compile(r"<\|(im_end|eot_id|endoftext)\|>|<end_of_(turn|utterance)>")


class FakeEngine(Engine):
    """Tells the runtime whose reply each slot holds, which a real model needs no telling."""

    def __init__(self, runtime: FakeRuntime, writers: Writers) -> None:
        self._fake = runtime
        self._next_writer = writers
        self._writers: WeakKeyDictionary[object, Writer] = WeakKeyDictionary()
        self._seeds = count()
        super().__init__(runtime)

    def submit(self, request: Request) -> Callable[[], None]:
        """Seeds what the caller has not, so that a test gives the same result each time."""
        seed = next(self._seeds) if request.sampling.seed is None else request.sampling.seed
        return super().submit(replace(request, sampling=replace(request.sampling, seed=seed)))

    def _check(self, request: Request) -> None:
        super()._check(request)
        if _asker(request.output_processor) not in self._writers:
            self._writers[_asker(request.output_processor)] = self._next_writer(self._fake.vocabulary)

    def _start(self, sequence: Sequence, match: Match) -> None:
        super()._start(sequence, match)
        if sequence.entry.slot is not None:
            transcript = sequence.entry.transcript
            reply_start = max(0, transcript.position(len(transcript)) - len(sequence.writer.written))
            self._fake.writers[sequence.entry.slot] = (
                self._writers[_asker(sequence.request.output_processor)],
                reply_start,
            )


def _asker(output_processor: OutputProcessor) -> object:
    """The labels of one `score` are one request, and so share a scripted reply."""
    return output_processor.totals if isinstance(output_processor, LabelProcessor) else output_processor


def fake_model(
    writers: Writers,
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
        context=context, cells=context, slots=16, batch=512, outputs=64, parking=1 << 26, costs=Costs.linear(0.3)
    )
    engine = FakeEngine(FakeRuntime(vocabulary, capacity), writers)
    return Model(LocalBackend(engine, loaded, see, dialect))


def byte_vocabulary(template: str) -> Vocabulary:
    """Bytes, and the control tokens that the template seems to use."""
    names = dict.fromkeys(["<|bos|>", "<|eos|>", *_CONTROL_TOKEN.findall(template)])
    bos, eos, *others = (Special(token, name) for token, name in enumerate(names, 256))
    pieces: list[Piece] = [*(bytes([byte]) for byte in range(256)), bos, eos, *others]
    ends = frozenset({eos.id, *(special.id for special in others if _END_TOKEN.fullmatch(special.text))})
    return Vocabulary(pieces, list, ends, bos=bos, eos=eos)
