"""Plans a reply in the model's dialect: the parser that will read it, and the grammar and guards that will shape it."""

import json
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Literal

from rabbet._backends.backend import Turn
from rabbet._backends.local.call_ban import CallBan
from rabbet._backends.local.guards import BAD_PREFILL, decoder_of, leave_room, plan_guards
from rabbet._constraints.guard_runner import GuardPlan
from rabbet._constraints.lark import gbnf_rule, regex_rule
from rabbet._constraints.matcher import Matcher, Matchers
from rabbet._core.errors import InvalidRequest, RabbetError, Unsupported
from rabbet._core.messages import NamedTool
from rabbet._core.options import Options
from rabbet._core.salt import salted_cache
from rabbet._core.vocabulary import Piece, Special, Vocabulary
from rabbet._dialects.dialect import Dialect
from rabbet._dialects.grammar.turn import turn_grammar
from rabbet._dialects.layout import Layout, start_of
from rabbet._dialects.loading import detect_dialect, given_dialect, verify_dialect
from rabbet._dialects.parser.stream import Parser
from rabbet._dialects.tool_prompt import build_tool_prompt
from rabbet._schemas.guards.repair import Repairer
from rabbet._templates.template import Template, ToolPrompt

_TAIL = 64  # tokens of the prompt that tell where it leaves off


@dataclass(frozen=True, kw_only=True)
class OutputPlan:
    """Free text needs only the first two."""

    parser: Parser
    reasoning_budget: float  # tokens
    matcher: Matcher | None = None  # follows the grammar
    guard_plan: GuardPlan | None = None
    repairer: Repairer | None = None  # of the near misses in a JSON answer
    relaxed: tuple[str, ...] = ()  # keywords of tools' schemas that are not enforced
    deadline: float = math.inf  # the reply's length at which whatever is open must close, to leave room for the answer
    compile_seconds: float = 0


class OutputPlanner:
    def __init__(self, vocabulary: Vocabulary, template: Template | None, dialect: Dialect | None) -> None:
        self._vocabulary = vocabulary
        self._template = template
        self._stops = template.stops if template else ()
        self._matchers = matchers = Matchers(vocabulary)
        # Both on first use. Verifying takes longer, and only a turn with tools needs it.
        self._dialect = loaded = cache(
            lambda: given_dialect(dialect, template) if dialect else detect_dialect(template, vocabulary, matchers)
        )
        self.verified_dialect = cache(lambda: verify_dialect(loaded(), template, matchers))
        self._grammar = salted_cache(32)(lambda key: turn_grammar(vocabulary, key.layout))
        self._ban = salted_cache(32)(lambda key: CallBan.of(vocabulary, key.layout))

    def plan(self, turn: Turn, prompt: list[int], limit: int) -> OutputPlan:
        """`limit` is the most tokens that the reply can have."""
        layout = self._layout(turn, prompt)
        if layout.tools or layout.answer:
            return self._plan_constraints(turn, layout, limit)
        return self._plan_parser(turn, layout)

    def _layout(self, turn: Turn, prompt: list[int]) -> Layout:
        """What the reply may hold, and where in that the prompt leaves off."""
        dialect, options = self._dialect_for(turn), turn.options
        channels, prefill = turn.channels, turn.prefill.text if turn.prefill else ""
        start = start_of(self._vocabulary.decode(prompt[-_TAIL:]), prefill, dialect)
        # The caller's own channel for the same markup takes its place, unless the prompt has already opened it.
        if (
            dialect.reasoning
            and start != "reasoning"
            and dialect.reasoning.opener.strip() in (c.opener for c in channels)
        ):
            dialect = replace(dialect, reasoning=None)
        tools = turn.chosen_tools()
        choice = "required" if isinstance(options.tool_choice, NamedTool) else options.tool_choice
        decoder = decoder_of(turn) if turn.schema else None
        answer = decoder.rule if decoder else _pattern_rule(options)
        if prefill and start == "text":
            _check_prefill(prefill, Layout(dialect=dialect, tools=tools, choice=choice, answer=answer))
            if answer:  # nothing can come before an answer that has begun
                channels, tools = (), ()
        parallel = options.parallel_tool_calls and options.tool_choice in ("auto", "required")
        layout = Layout(
            dialect=dialect,
            start=start,
            channels=channels,
            tools=tools,
            choice=choice,
            parallel=parallel,
            answer=answer,
            answers_in_json=decoder is not None,
        )
        if decoder and layout.calls_begin_like_objects:
            layout = replace(layout, answer=decoder.rule_with_whole_keys)
        # A model that is kept from its usual fence gives other answers.
        openers = [*(channel.opener for channel in channels), *(trigger.markup for trigger in layout.triggers)]
        clashes = any(opener.startswith("`") for opener in openers)
        return replace(layout, fenced=layout.answers_in_json and not prefill and not clashes)

    def _dialect_for(self, turn: Turn) -> Dialect:
        if turn.raw:
            return Dialect()
        if not turn.tools:
            return self._dialect().dialect
        if (verified := self.verified_dialect()).tool_error or not verified.dialect.calls:
            cause = verified.tool_error or "the dialect describes none"
            raise Unsupported(
                f"tool calls cannot be read under this chat template: {cause}; give a dialect of your own"
            )
        return verified.dialect

    def _plan_parser(self, turn: Turn, layout: Layout) -> OutputPlan:
        stops = turn.options.stop + (() if turn.raw or layout.answer else self._stops)
        thinking = turn.options.thinking
        return OutputPlan(
            parser=Parser(self._vocabulary, layout, stops, partial(self._match_calls, layout)),
            reasoning_budget=math.inf if thinking is None or thinking is True else int(thinking),
        )

    # Schemas, patterns, tools and labels

    def _plan_constraints(self, turn: Turn, layout: Layout, limit: int) -> OutputPlan:
        prefill = turn.prefill.text if turn.prefill and layout.answer and layout.start == "text" else ""
        begun, deadline = prefill.encode(errors="replace"), math.inf
        if (decoder := decoder_of(turn)) and turn.options.close_on_length:
            layout, deadline = leave_room(decoder, layout, self._vocabulary, begun, limit)
        began = time.perf_counter()
        grammar = self._grammar(key := _Keyed.of(layout))
        matcher = self._matchers.start(grammar.source)
        seconds = time.perf_counter() - began + (turn.schema.compile_seconds if turn.schema else 0)
        if not matcher.consume(self._vocabulary.encode(begun)):
            raise InvalidRequest(BAD_PREFILL, "messages")
        ban = self._ban(key) if layout.bans_calls else None
        return replace(
            self._plan_parser(turn, layout),
            matcher=matcher,
            guard_plan=plan_guards(turn, layout, self._matchers, begun, limit, ban),
            repairer=Repairer(decoder.shape, turn.passages, begun) if decoder else None,
            relaxed=grammar.relaxed,
            deadline=deadline,
            compile_seconds=seconds,
        )

    def warm_up(self) -> None:
        self._matchers.start("start: /./")
        with suppress(RabbetError):  # a turn that needs the template will report its fault
            self.verified_dialect()

    def tool_prompt(self, turn: Turn) -> ToolPrompt:
        """What the model must be told of the turn's tools, beyond what the template tells it."""
        capabilities = self._template.capabilities if self._template else None
        uses_tools = turn.tools or any(message.role == "tool" or message.tool_calls for message in turn.messages)
        if not (uses_tools and capabilities and (calls := self._dialect_for(turn).calls)):
            return ToolPrompt()
        explanation = self._dialect().explanation
        return build_tool_prompt(turn.tools, turn.messages, calls[0], capabilities, explanation, self._vocabulary)

    def label_tokens(self, turn: Turn, prompt: list[int], labels: Sequence[str], *, spaced: bool) -> list[list[int]]:
        """Each as a whole reply, down to the token that ends it, so that `yes` gets no share of `yes, but`."""
        vocabulary, layout = self._vocabulary, self._layout(turn, prompt)
        dialect = layout.dialect
        lead_in = (
            vocabulary.encode_markup(dialect.reasoning.closer)
            if dialect.reasoning and layout.start == "reasoning"
            else []
        )
        lead_in += vocabulary.encode_markup(dialect.texts[0].opener) if dialect.texts and layout.start != "text" else []
        lead = " " if spaced and not lead_in else dialect.lead if layout.start == "fresh" else ""
        closers = [*(text.closer for text in dialect.texts[:1]), *dialect.ends]
        marks = [piece.id for closer in closers for piece in vocabulary.parse(closer)[:1] if isinstance(piece, Special)]
        end = [*marks, min(vocabulary.ends)][0]
        return [[*lead_in, *vocabulary.encode((lead + label).encode(errors="replace")), end] for label in labels]

    def _match_calls(self, layout: Layout, pieces: list[Piece]) -> Literal["complete", "partial", "invalid"]:
        only_calls = replace(layout, start="answer", channels=(), choice="required", answer="", answers_in_json=False)
        matcher = self._matchers.start(self._grammar(_Keyed.of(only_calls)).source)
        if not matcher.consume(self._vocabulary.encode_pieces(pieces)):
            return "invalid"
        return "complete" if matcher.accepting else "partial"


@dataclass(frozen=True)
class _Keyed:
    """A layout that can be a cache's key."""

    key: str
    layout: Layout = field(compare=False)

    @classmethod
    def of(cls, layout: Layout) -> "_Keyed":
        tools = json.dumps([(tool.name, tool.enforced) for tool in layout.tools])
        return cls(f"{replace(layout, tools=())}{tools}", layout)


def _pattern_rule(options: Options) -> str:
    if options.regex is not None:
        return regex_rule(options.regex)
    return "" if options.grammar is None else gbnf_rule(options.grammar)


def _check_prefill(prefill: str, layout: Layout) -> None:
    texts = layout.dialect.texts
    if any(trigger.markup in prefill for trigger in layout.triggers):
        raise InvalidRequest(
            "the last message begins a tool call, which cannot be continued: use tool_choice", "messages"
        )
    if layout.choice == "required" and (layout.answer or (texts and not texts[0].closer)):
        raise InvalidRequest("the last message begins an answer, so no call can follow", "tool_choice")
