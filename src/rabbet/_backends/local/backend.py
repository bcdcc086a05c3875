"""Answers turns with a model in this process: a `Turn` becomes the engine's `Request`."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime
from functools import partial
from typing import Any, BinaryIO

from rabbet._backends.backend import CHARACTERS_PER_TOKEN, Capabilities, EventQueue, Report, Turn
from rabbet._backends.encoding import Inputs, Start, wrong_kind
from rabbet._backends.generation_config import plan_sampling, with_effort
from rabbet._backends.local.output_plan import OutputPlanner
from rabbet._backends.local.output_processor import ReplyProcessor
from rabbet._backends.local.prefix_cache import PrefixCache, SharedMessages
from rabbet._backends.local.prompt import ImageTokenizer, PromptBuilder, TokenizedPrompt
from rabbet._backends.local.scoring import label_logprobs
from rabbet._core.errors import ContextOverflow
from rabbet._core.messages import Message, Tool, ToolCall
from rabbet._core.options import Options
from rabbet._core.salt import current_salt
from rabbet._core.vocabulary import Special
from rabbet._dialects.dialect import Dialect
from rabbet._engine.kv.prefix_files import PrefixFiles
from rabbet._engine.kv.snapshot import read_snapshot, write_snapshot
from rabbet._engine.request import Owner, Request
from rabbet._engine.scheduler import Engine
from rabbet._templates.template import Template

# The turn that `rabbet inspect` shows.
_PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
_TIDE = Tool("tide", _PORT, "The height of the next high water.")
_SAMPLE = (
    Message("system", "Be brief."),
    Message("user", "How high is the tide in Brest?"),
    Message("assistant", tool_calls=(ToolCall("call00001", "tide", {"port": "Brest"}),)),
    Message("tool", "6.4 m", tool_call_id="call00001"),
)


class LocalBackend:
    def __init__(
        self,
        engine: Engine,
        template: Template | None,
        tokenize_image: ImageTokenizer | None = None,
        dialect: Dialect | None = None,
        identity: str | None = None,
        sampling: Mapping[str, Any] | None = None,
        tool_template: Template | None = None,
    ) -> None:
        context, slots = engine.runtime.capacity.context, engine.runtime.capacity.slots
        self.capabilities = Capabilities(
            grammar=True,
            images=tokenize_image is not None,
            logprobs=True,
            context=context,
            slots=slots,
            adapters=tuple(engine.adapters),
        )
        self._identity = identity or engine.runtime.fingerprint
        self._engine = engine
        self._prefix_cache: PrefixCache | None = None
        self._sampling = sampling or {}  # the model's own
        self._vocabulary = vocabulary = engine.runtime.vocabulary

        def stages(template: Template | None) -> tuple[PromptBuilder, OutputPlanner]:
            planner = OutputPlanner(vocabulary, template, dialect)
            return PromptBuilder(vocabulary, template, context, tokenize_image, planner.tool_prompt), planner

        self._plain = stages(template)
        self._with_tools = stages(tool_template) if tool_template else self._plain  # some models have two templates
        # The engine's thread must also end when a model is merely dropped, and before the interpreter does.
        self.close = weakref.finalize(self, engine.close)

    def start(self, turn: Turn, queue: EventQueue) -> None:
        turn, builder, planner = self._prepare(turn)
        prompt, options = builder.build(turn), turn.options
        plan = planner.plan(turn, prompt.tokens, _token_limit(prompt, builder.context))
        processor = ReplyProcessor(self._vocabulary, plan, prompt, queue, drops_space=self._opens_text(prompt.tokens))
        sampling, next_sampling = plan_sampling(turn, self._sampling, plan.parser)
        shared = self._prefix_cache.restore(builder, prompt) if self._prefix_cache else []
        needs_checkpoints = self._engine.runtime.capacity.needs_checkpoints
        request = Request(
            prompt=prompt.tokens,
            images=prompt.images,
            output_processor=processor,
            on_start=partial(queue.count_prompt, len(prompt.tokens)),
            sampling=sampling,
            next_sampling=next_sampling,
            max_tokens=options.max_tokens,
            logprobs=options.logprobs,
            matcher=plan.matcher,
            guard_plan=plan.guard_plan,
            boundaries=[*builder.checkpoints(prompt), *shared] if needs_checkpoints else (),
            window_head=prompt.head,
            reuse=options.cache_prompt,
            owner=_owner(turn),
            prediction=self._predicted(options.prediction),
            background=turn.in_batch,
        )
        queue.count_prompt(len(prompt.tokens))  # while it waits for a slot
        self._encode_images(prompt, queue)
        cancel = self._engine.submit(request)
        queue.on_cancel(cancel)

    def _prepare(self, turn: Turn) -> tuple[Turn, PromptBuilder, OutputPlanner]:
        """Chooses the template, and resolves `reasoning_effort` for it."""
        self.capabilities.check_support(turn)
        builder, planner = self._with_tools if turn.tools else self._plain
        return with_effort(turn, builder.template), builder, planner

    def score(self, turn: Turn, labels: Sequence[str]) -> list[float]:
        turn, builder, planner = self._prepare(turn)
        prompt = builder.build(turn)
        replies = planner.label_tokens(turn, prompt.tokens, labels, spaced=self._opens_text(prompt.tokens))
        self._encode_images(prompt, EventQueue())
        return label_logprobs(self._engine, prompt, replies, _owner(turn))

    def count_tokens(self, turn: Turn) -> int:
        turn, builder, _ = self._prepare(turn)
        return len(builder.tokenize(turn).tokens)

    def encode(self, inputs: Inputs) -> Start:
        raise wrong_kind("chat", inputs.kind)

    def write_cache(self, turn: Turn, file: BinaryIO) -> None:
        turn, builder, _ = self._prepare(turn)
        prompt = builder.build(turn)
        if snapshot := self._engine.snapshot(prompt.tokens, *_owner(turn).scope):
            write_snapshot(file, snapshot, self._engine.fingerprints[turn.options.adapter])

    def read_cache(self, file: BinaryIO) -> None:
        if found := read_snapshot(file, self._engine.fingerprints):
            snapshot, adapters = found
            for adapter in adapters:
                self._engine.adopt(snapshot, current_salt(), adapter)

    @contextmanager
    def caching_prefixes(self, files: PrefixFiles, shared: SharedMessages) -> Iterator[PrefixCache]:
        """For a job that has the model to itself: meanwhile, what its turns share is looked for in the files."""
        self._prefix_cache = PrefixCache(self._engine, files, shared)
        try:
            yield self._prefix_cache
        finally:
            self._prefix_cache = None

    def warm_up(self) -> None:
        for _, planner in {self._plain, self._with_tools}:
            planner.warm_up()
        self._engine.warm_up()

    def identity(self) -> str:
        return self._identity

    def inspect(self) -> Report:
        builder, planner = self._with_tools
        verified = planner.verified_dialect()
        dialect, has_tools = verified.dialect, bool(verified.dialect.calls) and not verified.tool_error
        turn = Turn(
            messages=_SAMPLE[: 4 if has_tools else 2], tools=(_TIDE,) * has_tools, now=datetime.now(), options=Options()
        )
        facts = {
            "Context": f"{builder.context} tokens",
            "Images": "yes" if builder.tokenize_image else "no",
            **({"Adapters": ", ".join(self._engine.adapters)} if self._engine.adapters else {}),
            "Sampling": ", ".join(f"{name} {value:g}" for name, value in self._sampling.items()) or "none of its own",
            "Dialect": verified.origin,
            "Reasoning": f"{dialect.reasoning.opener!r} to {dialect.reasoning.closer!r}"
            if dialect.reasoning
            else "none",
            "Tool calls": dialect.calls[0].family
            if has_tools
            else f"unsupported: {verified.tool_error or 'none is described'}",
        }
        return Report(facts, asdict(dialect), builder.vocabulary.decode(builder.tokenize(turn).tokens))

    def _opens_text(self, prompt: list[int]) -> bool:
        """Whether SentencePiece would put a space first, as it does after a special token."""
        last = (self._vocabulary.pieces[token] for token in prompt[-1:] if token >= 0)
        return self._vocabulary.adds_space and any(isinstance(piece, Special) for piece in last)

    def _predicted(self, text: str | None) -> list[int]:
        """Only as much as a reply could well reach, since tokenizing takes time."""
        reach = 2 * CHARACTERS_PER_TOKEN * self._engine.runtime.capacity.context
        return self._vocabulary.encode(text[:reach].encode(errors="replace")) if text else []

    def _encode_images(self, prompt: TokenizedPrompt, queue: EventQueue) -> None:
        """Here, so that other replies go on meanwhile, and only those that the cache has not read."""
        if prompt.images:
            turn = prompt.turn
            cached = self._engine.cached_length(prompt.tokens, *_owner(turn).scope) if turn.options.cache_prompt else 0
            for token in dict.fromkeys(prompt.tokens[cached:]):
                if token in prompt.images and not queue.cancelled:
                    prompt.images[token].encode()


def _owner(turn: Turn) -> Owner:
    return Owner(turn.client, turn.options.cache_salt, turn.options.adapter)


def _token_limit(prompt: TokenizedPrompt, context: int) -> int:
    """The most tokens that the reply can have."""
    if len(prompt.tokens) >= context:  # the engine checks too, but only after images have taken their time
        raise ContextOverflow(len(prompt.tokens), context)
    max_tokens = prompt.turn.options.max_tokens or context
    return max_tokens if prompt.head is not None else min(max_tokens, context - len(prompt.tokens))
