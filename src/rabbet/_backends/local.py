"""Answers turns with a model in this process."""

import weakref
from typing import BinaryIO

from rabbet._backends.backend import Report, Turn
from rabbet._backends.listener import ReplyListener
from rabbet._backends.mailbox import Mailbox
from rabbet._backends.memory import ReplyMemory
from rabbet._backends.overflow import boundaries, fit
from rabbet._backends.prompts import Prompter, Sight, Tokenized
from rabbet._backends.report import report
from rabbet._backends.speech import Speaker
from rabbet._dialects.description import Dialect
from rabbet._engine.scheduler import Engine
from rabbet._engine.sequence import Request
from rabbet._engine.snapshot import read_snapshot, write_snapshot
from rabbet._errors import ContextOverflow
from rabbet._prompt import Special
from rabbet._templates.template import Template


class LocalBackend:
    def __init__(
        self, engine: Engine, template: Template | None, see: Sight | None = None, dialect: Dialect | None = None
    ) -> None:
        self._engine = engine
        self._vocabulary = vocabulary = engine.runtime.vocabulary
        self._speaker = Speaker(vocabulary, template, dialect)
        self._prompter = Prompter(vocabulary, template, engine.runtime.capacity.context, see, self._speaker.briefing)
        memory = ReplyMemory()
        self.remember, self.recall = memory.remember, memory.recall
        # The engine's thread must also end when a model is merely dropped, and before the interpreter does.
        self.close = weakref.finalize(self, engine.close)

    def start(self, turn: Turn, mailbox: Mailbox) -> None:
        vocabulary, options = self._vocabulary, turn.options
        fitted = fit(self._prompter, turn)
        tokens = fitted.prompt.tokens
        if len(tokens) >= self._prompter.context:  # the engine checks too, but only after images have taken their time
            raise ContextOverflow(len(tokens), self._prompter.context)
        speech = self._speaker.prepare(turn, tokens)
        opens_text = vocabulary.adds_space and any(
            t >= 0 and isinstance(vocabulary.pieces[t], Special) for t in tokens[-1:]
        )
        request = Request(
            prompt=tokens,
            pictures=fitted.prompt.pictures,
            listener=ReplyListener(vocabulary, speech, mailbox, fitted.dropped, drops_space=opens_text),
            sampling=options.sampling,
            max_tokens=options.max_tokens,
            logprobs=options.logprobs,
            matcher=speech.matcher,
            boundaries=boundaries(self._prompter, fitted) if self._engine.runtime.capacity.needs_checkpoints else (),
            window_head=fitted.head,
        )
        self._encode_pictures(fitted.prompt, mailbox)
        mailbox.on_cancel(self._engine.submit(request))

    def count_tokens(self, turn: Turn) -> int:
        return len(self._prompter.tokenize(turn).tokens)

    def write_cache(self, turn: Turn, file: BinaryIO) -> None:
        if snapshot := self._engine.snapshot(fit(self._prompter, turn).prompt.tokens):
            write_snapshot(file, snapshot, self._engine.runtime.fingerprint)

    def read_cache(self, file: BinaryIO) -> None:
        if snapshot := read_snapshot(file, self._engine.runtime.fingerprint):
            self._engine.adopt(snapshot)

    def inspect(self) -> Report:
        return report(self._prompter, self._speaker.finding())

    def _encode_pictures(self, prompt: Tokenized, mailbox: Mailbox) -> None:
        """Here, so that other replies go on meanwhile, and only those that the cache has not read."""
        if prompt.pictures:
            for token in dict.fromkeys(prompt.tokens[self._engine.cached_length(prompt.tokens) :]):
                if token in prompt.pictures and not mailbox.cancelled:
                    prompt.pictures[token].encode()
