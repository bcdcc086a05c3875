"""Answers turns with a model in this process."""

import weakref
from dataclasses import replace

from rabbet._backends.backend import Turn
from rabbet._backends.listener import ReplyListener
from rabbet._backends.mailbox import Mailbox
from rabbet._constraints.matcher import Matchers
from rabbet._dialects.grammar import turn_grammar
from rabbet._dialects.parser import Parser
from rabbet._engine.scheduler import Engine
from rabbet._engine.sequence import Request
from rabbet._errors import InvalidRequest
from rabbet._prompt import Prompt, Special
from rabbet._templates.jinja import JinjaTemplate

# Far more than text needs, so a prompt past this is refused without the time that tokenising it would take.
MAX_BYTES_PER_TOKEN = 64
MIN_PROMPT_LIMIT = 1 << 20


class LocalBackend:
    def __init__(self, engine: Engine, template: JinjaTemplate) -> None:
        self._engine = engine
        self._template = template
        self._vocabulary = engine.runtime.vocabulary
        self._matchers = Matchers(self._vocabulary)
        # The engine's thread must also end when a model is merely dropped, and before the interpreter does.
        self._close = weakref.finalize(self, engine.close)

    def start(self, turn: Turn, mailbox: Mailbox) -> None:
        vocabulary, options = self._vocabulary, turn.options
        prompt = self._template.render(turn.messages)
        parser = Parser(vocabulary, turn.channels, options.stop, structured=turn.schema is not None)
        opens_text = vocabulary.adds_space and bool(prompt) and isinstance(prompt[-1], Special)
        request = Request(
            prompt=self._tokenize(prompt),
            listener=ReplyListener(vocabulary, parser, mailbox, drops_space=opens_text),
            sampling=options.sampling,
            max_tokens=options.max_tokens,
            logprobs=options.logprobs,
        )
        if turn.schema:
            request = replace(
                request, matcher=self._matchers.start(turn_grammar(vocabulary, turn.schema, turn.channels))
            )
        mailbox.on_cancel(self._engine.submit(request).cancel)

    def close(self) -> None:
        self._close()

    def _tokenize(self, prompt: Prompt) -> list[int]:
        context = self._engine.runtime.capacity.context
        size = sum(len(piece) for piece in prompt if isinstance(piece, bytes))
        if size > max(MIN_PROMPT_LIMIT, MAX_BYTES_PER_TOKEN * context):
            raise InvalidRequest(f"the prompt has {size} bytes, far beyond a context of {context} tokens", "messages")
        return self._vocabulary.tokenize(prompt)
