"""What one reply may hold, in the model's dialect. The parser and the grammar are both built from this."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from rabbet._core.messages import Channel, Tool
from rabbet._dialects.dialect import FIELD, NAME, TAG, Calls, Dialect, first_atom

Start = Literal["fresh", "reasoning", "answer", "text"]
"""Where the prompt leaves off: before the reply, inside its reasoning, after its reasoning, or inside its text."""


@dataclass(frozen=True)
class Trigger:
    """Markup at which prose turns into a block of calls."""

    markup: str
    calls: Calls
    tool: Tool | None = None  # set if the markup runs through the tool's name
    is_tag: bool = False  # a tag by itself, which prose may also mention


@dataclass(frozen=True, kw_only=True)
class Layout:
    dialect: Dialect = field(default_factory=Dialect)
    start: Start = "fresh"
    channels: tuple[Channel, ...] = ()
    tools: tuple[Tool, ...] = ()
    choice: Literal["auto", "none", "required"] = "auto"
    parallel: bool = True
    answer: str = ""  # the rule that the answer must follow; empty for prose
    answers_in_json: bool = False
    fenced: bool = False  # whether a code fence may open the answer; it is no part of the text

    @property
    def has_prose(self) -> bool:
        return not self.answer and self.choice != "required"

    @property
    def bans_calls(self) -> bool:
        """Whether the model knows of tools that it must not call."""
        return self.choice == "none" and bool(self.triggers)

    @property
    def calls_begin_like_objects(self) -> bool:
        """Then the key in their markup is read together with a JSON answer's first."""
        return any(trigger.markup.lstrip("[ ").startswith("{") for trigger in self.allowed_triggers)

    @cached_property
    def triggers(self) -> tuple[Trigger, ...]:
        return tuple(trigger for calls in self.dialect.calls if self.tools for trigger in self._triggers(calls))

    @property
    def allowed_triggers(self) -> tuple[Trigger, ...]:
        return () if self.choice == "none" else self.triggers

    @cached_property
    def typed_triggers(self) -> tuple[Trigger, ...]:
        """In prose, a special token that is typed opens a block only before a line break or the start of a call."""
        return tuple(
            longer for trigger in self.allowed_triggers if trigger.is_tag for longer in self._continued(trigger)
        )

    def _continued(self, trigger: Trigger) -> Iterator[Trigger]:
        tag, after = trigger.markup, trigger.calls.opener.removeprefix(trigger.markup)
        rest = after.lstrip()
        broken = after if after.startswith("\n") else f"\n{rest}"
        yield Trigger(f"{tag}\n", replace(trigger.calls, opener=tag + broken))
        for space in ("", " "):
            calls = replace(trigger.calls, opener=tag + space + rest)
            yield from [Trigger(tag + space + first_atom(rest), calls)] if rest else self._named(calls)

    def _triggers(self, calls: Calls) -> Iterator[Trigger]:
        """An opener that could be ordinary text, like Llama's `{"name": "`, counts only with a declared name."""
        if self.dialect.texts:
            yield from self._named(replace(calls, separator=None) if self.dialect.call_joiner else calls)
            return
        calls = replace(calls, opener=calls.opener.lstrip())
        tag = TAG.match(calls.opener)
        if tag and not any(tag[0] in end for end in self.dialect.ends):
            yield Trigger(tag[0], calls, is_tag=True)
            # Models forget the outer one of two tags.
            if (inner := calls.opener[tag.end() :].lstrip()).startswith("<"):
                yield from self._named(replace(calls, opener=inner))
        elif calls.opener.startswith("<"):
            yield Trigger(calls.opener, calls)
        else:
            yield from self._named(calls)
        if calls.opener.startswith("{"):  # with nothing to force the syntax, models also use these
            yield from self._named(replace(calls, opener='{"type": "function", ' + calls.opener[1:]))
            yield from self._named(
                replace(calls, opener=calls.opener.replace(" ", ""), header=calls.header.replace(" ", ""))
            )

    def _named(self, calls: Calls) -> Iterator[Trigger]:
        if not calls.header.startswith(NAME):
            yield Trigger(calls.opener, calls)
            return
        for tool in self.tools:
            yield Trigger(calls.opener + FIELD.split(calls.header.replace(NAME, tool.name))[0], calls, tool)


def start_of(prompt_tail: str, prefill: str, dialect: Dialect) -> Start:
    reasoning, tail = dialect.reasoning, prompt_tail.rstrip()
    if prefill:
        opened = reasoning and reasoning.opener.strip() and prefill.lstrip().startswith(reasoning.opener.strip())
        return "reasoning" if reasoning and opened and reasoning.closer.strip() not in prefill else "text"
    if any(prompt_tail.endswith(text.opener) for text in dialect.texts):
        return "text"
    # Where reasoning is a message of its own, its closer also ends the user's message, so it alone tells nothing.
    if reasoning and tail.endswith(reasoning.opener + reasoning.closer if dialect.texts else reasoning.closer.strip()):
        return "answer"
    return "reasoning" if reasoning and tail.endswith(reasoning.opener.strip()) else "fresh"
