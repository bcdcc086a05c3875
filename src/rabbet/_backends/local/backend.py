"""Answers turns with a model in this process."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

from rabbet._backends.backend import CHARACTERS_PER_TOKEN, Capabilities, EventQueue, Report, Turn
from rabbet._backends.generation_config import plan_sampling, with_effort
from rabbet._backends.local.output_plan import OutputPlanner
from rabbet._backends.local.output_processor import ReplyProcessor
from rabbet._backends.local.prompt import ImageTokenizer, PromptBuilder, Tokenized
from rabbet._backends.local.report import report
from rabbet._backends.local.scoring import label_logprobs
from rabbet._backends.overflow import boundaries, fit
from rabbet._core.errors import ContextOverflow
from rabbet._core.options import Options
from rabbet._core.salt import current_salt
from rabbet._core.vocabulary import Special
from rabbet._dialects.dialect import Dialect
from rabbet._engine.kv.snapshot import read_snapshot, write_snapshot
from rabbet._engine.request import Owner, Request
from rabbet._engine.scheduler import Engine
from rabbet._templates.template import Template


class LocalBackend:
    def __init__(
        self,
        engine: Engine,
        template: Template | None,
        see: ImageTokenizer | None = None,
        dialect: Dialect | None = None,
        identity: str | None = None,
        sampling: Mapping[str, Any] | None = None,
        tool_template: Template | None = None,
    ) -> None:
        context, slots = engine.runtime.capacity.context, engine.runtime.capacity.slots
        self.capabilities = Capabilities(
            grammar=True, images=see is not None, logprobs=True, context=context, slots=slots
        )
        self._identity = identity or engine.runtime.fingerprint
        self._engine = engine
        self._sampling = sampling or {}  # the model's own
        self._vocabulary = vocabulary = engine.runtime.vocabulary
        self._planner = OutputPlanner(vocabulary, template, dialect)
        self._prompt_builder = PromptBuilder(vocabulary, template, context, see, self._planner.tool_prompt)
        self._with_tools = self._prompt_builder, self._planner
        if tool_template:
            planner = OutputPlanner(vocabulary, tool_template, dialect)
            self._with_tools = PromptBuilder(vocabulary, tool_template, context, see, planner.tool_prompt), planner
        # The engine's thread must also end when a model is merely dropped, and before the interpreter does.
        self.close = weakref.finalize(self, engine.close)

    def identity(self) -> str:
        return self._identity

    def start(self, turn: Turn, queue: EventQueue) -> None:
        prompt_builder, planner = self._for(turn)
        turn = with_effort(turn, prompt_builder.template)
        vocabulary, options = self._vocabulary, turn.options
        fitted = fit(prompt_builder, turn)
        tokens = fitted.prompt.tokens
        if len(tokens) >= prompt_builder.context:  # the engine checks too, but only after images have taken their time
            raise ContextOverflow(len(tokens), prompt_builder.context)
        room = prompt_builder.context - (0 if fitted.head is not None else len(tokens))
        limit = (
            options.max_tokens
            if options.max_tokens and fitted.head is not None
            else min(options.max_tokens or room, room)
        )
        plan = planner.prepare(turn, tokens, limit)
        sampling, next_sampling = plan_sampling(turn, self._sampling, plan.parser)
        request = Request(
            prompt=tokens,
            images=fitted.prompt.images,
            output_processor=ReplyProcessor(
                vocabulary, plan, queue, fitted.dropped, drops_space=self._opens_text(tokens)
            ),
            sampling=sampling,
            next_sampling=next_sampling,
            max_tokens=options.max_tokens,
            logprobs=options.logprobs,
            matcher=plan.matcher,
            guard_plan=plan.guard_plan,
            boundaries=boundaries(prompt_builder, fitted) if self._engine.runtime.capacity.needs_checkpoints else (),
            window_head=fitted.head,
            reuse=options.cache_prompt,
            owner=_owner(turn),
            prediction=self._predicted(options.prediction),
            patient=turn.patient,
        )
        self._encode_pictures(fitted.prompt, queue, options)
        queue.on_cancel(self._engine.submit(request))

    def score(self, turn: Turn, labels: Sequence[str]) -> list[float]:
        prompt_builder, planner = self._for(turn)
        prompt = fit(prompt_builder, turn).prompt
        replies = planner.spell_labels(turn, prompt.tokens, labels, spaced=self._opens_text(prompt.tokens))
        self._encode_pictures(prompt, EventQueue(), turn.options)
        return label_logprobs(self._engine, prompt, replies, _owner(turn))

    def count_tokens(self, turn: Turn) -> int:
        prompt_builder, _ = self._for(turn)
        return len(prompt_builder.tokenize(with_effort(turn, prompt_builder.template)).tokens)

    def write_cache(self, turn: Turn, file: BinaryIO) -> None:
        prompt_builder, _ = self._for(turn)
        turn = with_effort(turn, prompt_builder.template)
        if snapshot := self._engine.snapshot(fit(prompt_builder, turn).prompt.tokens, turn.options.cache_salt):
            write_snapshot(file, snapshot, self._engine.runtime.fingerprint)

    def read_cache(self, file: BinaryIO) -> None:
        if snapshot := read_snapshot(file, self._engine.runtime.fingerprint):
            self._engine.adopt(snapshot, current_salt())

    def warm_up(self) -> None:
        for planner in {self._planner, self._with_tools[1]}:
            planner.warm_up()
        self._engine.warm_up()

    def inspect(self) -> Report:
        prompt_builder, planner = self._with_tools
        return report(prompt_builder, planner.finding(), self._sampling)

    def _for(self, turn: Turn) -> tuple[PromptBuilder, OutputPlanner]:
        return self._with_tools if turn.tools else (self._prompt_builder, self._planner)

    def _opens_text(self, prompt: list[int]) -> bool:
        """Whether SentencePiece would put a space first, as it does after a special token."""
        last = (self._vocabulary.pieces[token] for token in prompt[-1:] if token >= 0)
        return self._vocabulary.adds_space and any(isinstance(piece, Special) for piece in last)

    def _predicted(self, text: str | None) -> list[int]:
        """Only as much as a reply could well reach, since tokenising takes time."""
        reach = 2 * CHARACTERS_PER_TOKEN * self._prompt_builder.context
        return self._vocabulary.encode(text[:reach].encode(errors="replace")) if text else []

    def _encode_pictures(self, prompt: Tokenized, queue: EventQueue, options: Options) -> None:
        """Here, so that other replies go on meanwhile, and only those that the cache has not read."""
        if prompt.images:
            cached = self._engine.cached_length(prompt.tokens, options.cache_salt) if options.cache_prompt else 0
            for token in dict.fromkeys(prompt.tokens[cached:]):
                if token in prompt.images and not queue.cancelled:
                    prompt.images[token].encode()


def _owner(turn: Turn) -> Owner:
    return Owner(turn.client, turn.options.cache_salt)
