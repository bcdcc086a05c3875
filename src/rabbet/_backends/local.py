"""Answers turns with a model in this process."""

import weakref
from typing import BinaryIO

from rabbet._backends.backend import Turn
from rabbet._backends.listener import ReplyListener
from rabbet._backends.mailbox import Mailbox
from rabbet._backends.memory import ReplyMemory
from rabbet._backends.overflow import boundaries, fit
from rabbet._backends.prompts import Prompter, Sight, Tokenized
from rabbet._constraints.matcher import Matcher, Matchers
from rabbet._dialects.grammar import turn_grammar
from rabbet._dialects.parser import Parser
from rabbet._engine.scheduler import Engine
from rabbet._engine.sequence import Request
from rabbet._engine.snapshot import read_snapshot, write_snapshot
from rabbet._errors import ContextOverflow, InvalidRequest
from rabbet._messages import Channel
from rabbet._prompt import Special
from rabbet._templates.template import Template


class LocalBackend:
    def __init__(self, engine: Engine, template: Template | None, see: Sight | None = None) -> None:
        self._engine = engine
        self._vocabulary = engine.runtime.vocabulary
        self._prompter = Prompter(self._vocabulary, template, engine.runtime.capacity.context, see)
        self._matchers = Matchers(self._vocabulary)
        memory = ReplyMemory()
        self.remember, self.recall = memory.remember, memory.recall
        # The engine's thread must also end when a model is merely dropped, and before the interpreter does.
        self.close = weakref.finalize(self, engine.close)

    def start(self, turn: Turn, mailbox: Mailbox) -> None:
        vocabulary, options, template = self._vocabulary, turn.options, self._prompter.template
        fitted = fit(self._prompter, turn)
        tokens = fitted.prompt.tokens
        if len(tokens) >= self._prompter.context:  # the engine checks too, but only after images have taken their time
            raise ContextOverflow(len(tokens), self._prompter.context)
        # A JSON answer that has begun can no longer be preceded by a channel.
        channels = () if turn.schema and turn.prefill and turn.prefill.text else turn.channels
        stops = options.stop + (template.stops if template and not turn.raw else ())
        parser = Parser(vocabulary, channels, stops, structured=turn.schema is not None)
        opens_text = vocabulary.adds_space and any(
            t >= 0 and isinstance(vocabulary.pieces[t], Special) for t in tokens[-1:]
        )
        request = Request(
            prompt=tokens,
            pictures=fitted.prompt.pictures,
            listener=ReplyListener(vocabulary, parser, mailbox, fitted.dropped, drops_space=opens_text),
            sampling=options.sampling,
            max_tokens=options.max_tokens,
            logprobs=options.logprobs,
            matcher=self._matcher(turn, channels),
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

    def _matcher(self, turn: Turn, channels: tuple[Channel, ...]) -> Matcher | None:
        if not turn.schema:
            return None
        matcher = self._matchers.start(turn_grammar(self._vocabulary, turn.schema, channels))
        if turn.prefill and not matcher.consume(self._vocabulary.encode(turn.prefill.text.encode(errors="replace"))):
            raise InvalidRequest(
                "the last message is the assistant's, and no reply that fits the schema begins so", "messages"
            )
        return matcher

    def _encode_pictures(self, prompt: Tokenized, mailbox: Mailbox) -> None:
        """Here, so that other replies go on meanwhile, and only those that the cache has not read."""
        if prompt.pictures:
            for token in dict.fromkeys(prompt.tokens[self._engine.cached_length(prompt.tokens) :]):
                if token in prompt.pictures and not mailbox.cancelled:
                    prompt.pictures[token].encode()
