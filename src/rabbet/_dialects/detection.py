"""Detects a dialect from a chat template: by comparing its renderings of small turns, or from its instructions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rabbet._core.errors import TemplateError
from rabbet._core.messages import REASONING, Message, Tool, ToolCall
from rabbet._core.vocabulary import Special, Vocabulary
from rabbet._dialects.dialect import (
    FIELD,
    ID,
    INDEX,
    NAME,
    TAG,
    Arguments,
    Calls,
    Dialect,
    Span,
    common_end,
    common_start,
    first_atom,
)
from rabbet._templates.jinja import JinjaTemplate
from rabbet._templates.template import PROBE_TIME, Conversation

THINK = Span("<think>\n", "\n</think>\n\n")
_ASK, _REASONING, _ANSWER = "qzask", "qzthought", "qzanswer"
_TOOL, _FIRST_KEY, _SECOND_KEY, _STRING, _NUMBER = "qztool", "qzfirst", "qzsecond", "qzstring", 7391
_IDS = ("qzidfirst", "qzidother")
_OF_THINKING = re.compile("think|thought|reason", re.IGNORECASE)
_LONE_DIGIT = re.compile(r"(?<![\w.])\d(?![\w.])")
_KEYS = {key: {"description": "A key."} for key in (_FIRST_KEY, _SECOND_KEY)}
_PROBE_TOOL = Tool(_TOOL, {"type": "object", "properties": _KEYS}, "A tool.")
_MEMBER = r'"(\w+)":\s*(?:<[^<>]*>|"[^"]*"|\{[^{}]*\}|[\w $-]+)'  # with a placeholder for its value
_EXAMPLE = re.compile(
    rf"(?:(?P<tag>{TAG.pattern})(?P<space>\s*))?(?P<list>\[\s*)?\{{{_MEMBER},\s*{_MEMBER}\}}"
    rf"(?(list)(?:,\s*\.\.\.)?(?P<end>\s*\]))(?P<closer>\s*(?:{TAG.pattern}))?"
)
_IN_WORDS = re.compile(rf"({TAG.pattern}) followed by a JSON (?:(list|array)|object)", re.IGNORECASE)
_OF_ARGUMENTS = re.compile("arg|param|input")
_RESULT_TAG = re.compile(r"<(\w*(?:response|result|output)\w*)>", re.IGNORECASE)


class UnsupportedSyntax(Exception):
    """The template writes calls in a way that no dialect can describe."""


@dataclass(frozen=True)
class Explanation:
    """The instructions for calling tools in a template that itself writes no calls."""

    calls: Calls
    result_tag: str | None
    beside_system: bool  # False if it is part of a default system message, which the caller's replaces


def detect_syntax(template: JinjaTemplate, vocabulary: Vocabulary) -> tuple[Dialect, str]:
    """The dialect of the turns that the template writes, and if its calls could not be described, why."""
    probe, capabilities = TurnProbe(template), template.capabilities
    before, _, after = probe.turn(_ANSWER).partition(_ANSWER)
    reasoning = _reasoning(probe, before, calls=capabilities.writes_calls)
    reasoning = reasoning or (THINK if "</think>" in template.source or "<think>" in vocabulary.specials else None)
    opener = _past_reasoning(before, reasoning)
    dialect = Dialect(lead="" if opener.strip() else opener, reasoning=reasoning)
    calls, endings, error = None, [after], ""
    if capabilities.writes_calls:
        try:
            calls, endings = _calls(probe, reasoning, after, several=capabilities.several_calls)
        except (UnsupportedSyntax, TemplateError) as cause:
            error = str(cause)
    if opener.strip():
        closer = after.removesuffix(endings[0])
        if calls and capabilities.text_beside_calls:
            between = _with_fields(probe.turn(_ANSWER, "", _call({}))).partition(_ANSWER)[2]
            closer = FIELD.split(between)[0].removesuffix(calls.opener)
        dialect = replace(dialect, texts=(Span(opener, closer),))
    # More than two tags are the next prompt, which some templates append unasked.
    ends = (
        _before_end_token(first_atom(end) if len(TAG.findall(end)) > 2 else end, vocabulary).strip() for end in endings
    )
    return replace(dialect, calls=(calls,) if calls else (), ends=tuple(dict.fromkeys(filter(None, ends)))), error


class TurnProbe:
    """Renders assistant turns, each from where the model would begin to write."""

    def __init__(
        self, template: JinjaTemplate, tools: tuple[Tool, ...] = (_PROBE_TOOL,), known: Dialect | None = None
    ) -> None:
        self._template = template
        self._tools = tools if template.capabilities.writes_calls else ()
        prompts = [self._render(thinking=thinking) for thinking in (True, None)]
        turns = [self._render(Message("assistant", _ANSWER, channels=c)) for c in ({}, {REASONING: _REASONING})]
        header = common_start(*prompts, *turns)
        *_, last = ["", *TAG.findall(header)]
        opens_reasoning = _OF_THINKING.search(last) and header.rstrip().endswith(last)
        self._header = header[: header.rindex(last)] if opens_reasoning else header
        if known and known.texts and known.reasoning and known.reasoning.opener in prompts[0]:
            self._header = header[: prompts[0].rindex(known.reasoning.opener)]
        # A prompt may hold instructions that history does not, and then the role again.
        role = turns[0].removeprefix(self._header).partition(_ANSWER)[0]
        repeats_role = role.strip() and not _OF_THINKING.search(role) and all(p.endswith(role) for p in prompts)
        self._role = role if repeats_role else ""

    def prompt(self, *, thinking: bool | None) -> str:
        """What the generation prompt has after the assistant's header."""
        rendered = self._render(thinking=thinking)
        return "" if self._role else rendered.rpartition(self._header)[2] if self._header else rendered

    def turn(self, text: str = "", reasoning: str = "", *calls: ToolCall) -> str:
        message = Message("assistant", text, channels={REASONING: reasoning} if reasoning else {}, tool_calls=calls)
        return self._render(message).removeprefix(self._header).removeprefix(self._role)

    def _render(self, *turn: Message, thinking: bool | None = True) -> str:
        return _render(self._template, (Message("user", _ASK), *turn), self._tools, thinking).rpartition(_ASK)[2]


def _render(
    template: JinjaTemplate, messages: Sequence[Message], tools: Sequence[Tool], thinking: bool | None = None
) -> str:
    functions = tuple(tool.as_openai() for tool in tools)
    conversation = Conversation(messages=tuple(messages), now=PROBE_TIME, tools=functions, thinking=thinking)
    return template.render_text(conversation, generation_prompt=messages[-1].role != "assistant")


def _reasoning(probe: TurnProbe, before_text: str, *, calls: bool) -> Span | None:
    opener, shown, rest = probe.turn(_ANSWER, _REASONING).partition(_REASONING)
    between = rest.partition(_ANSWER)[0]
    if shown and between.strip():
        # What a turn without reasoning has before its text too is the text's own opener, unless it closes a block.
        opens_text = before_text.rpartition(first_atom(between).strip())[2].strip("\n")
        closer = between.removesuffix(opens_text) if TAG.search(opens_text) else between
        return Span(opener if opener.strip() else probe.prompt(thinking=True), closer)
    opener, shown, rest = probe.turn("", _REASONING, _call({})).partition(_REASONING) if calls else ("", "", "")
    if shown and opener.strip():
        return Span(opener, first_atom(rest))
    # History never shows reasoning, but a prompt may open or close it.
    tags = TAG.findall("".join(probe.prompt(thinking=thinking) for thinking in (True, False)))
    name = next((tag.lstrip("</") for tag in tags if _OF_THINKING.search(tag)), None)
    return Span(f"<{name}\n", f"\n</{name}\n\n") if name else None


def _past_reasoning(markup: str, reasoning: Span | None) -> str:
    """Without the empty block, or the half of one, that some templates write in a turn without reasoning."""
    for mark in (reasoning.closer.strip(), reasoning.opener.strip()) if reasoning else ():
        if mark and mark in FIELD.split(markup)[0]:
            return markup.partition(mark)[2].lstrip("\n")
    return markup


def _calls(probe: TurnProbe, reasoning: Span | None, after_text: str, *, several: bool) -> tuple[Calls, list[str]]:
    """The syntax of calls, and the markup that ends a turn of text and a turn of calls."""

    def written(*arguments: dict[str, Any]) -> str:
        calls = (_call(each, index) for index, each in enumerate(arguments))
        return _past_reasoning(_with_fields(probe.turn("", "", *calls)), reasoning)

    numbers = {_FIRST_KEY: _NUMBER, _SECOND_KEY: _NUMBER}
    head, assign, separator, _, tail = _split(written(numbers), _FIRST_KEY, _NUMBER, _SECOND_KEY, _NUMBER)
    opener, *fields, to_key = FIELD.split(head)
    if NAME not in fields:
        raise UnsupportedSyntax("it does not write the tool's name before the arguments")
    is_json = to_key.removesuffix('"').rstrip().endswith("{") and assign.startswith('"')
    bare = written({}).removeprefix(opener + "".join(fields))
    shared = to_key[: to_key.rindex("{")] if is_json else common_start(to_key, bare)
    closer = common_start(tail, separator)
    closer += first_atom(tail.removeprefix(closer))
    rest = tail.removeprefix(closer)
    arguments = Arguments(
        opener=to_key.removeprefix(shared),
        assign=assign,
        separator=separator,
        closer=closer,
        empty=bare.removeprefix(shared).removesuffix(rest),
    )
    strings, nested = written(dict.fromkeys(numbers, _STRING)), written({_FIRST_KEY: {_SECOND_KEY: [_NUMBER, _NUMBER]}})
    arguments = _with_notation(_with_strings(arguments, strings), _split(nested, _FIRST_KEY + assign)[1])
    if arguments.bare_strings and not arguments.typed:
        markup = f"{_STRING}\n<&"  # which a template may wrap, as in CDATA
        _, before, after, _ = _split(written({_FIRST_KEY: markup}), _FIRST_KEY + assign, markup, closer)
        arguments = replace(arguments, wrapper=Span(before, after) if before else None)
    calls = Calls(opener=opener, header="".join(fields) + shared, arguments=arguments, several=several)
    if several:  # a template may close the block only when it holds several calls
        *_, between, second = _split(written(numbers, numbers), _SECOND_KEY, f"{_NUMBER}{closer}", calls.header)
        rest = second.rpartition(f"{_NUMBER}{closer}")[2]
    endings = _endings(after_text, rest)
    calls = replace(calls, trailer=rest.removesuffix(endings[1]))
    return _with_separator(calls, between) if several else calls, endings


def _with_strings(arguments: Arguments, written: str) -> Arguments:
    _, assign, separator, _ = _split(written, _FIRST_KEY, _STRING, _SECOND_KEY)
    quote = separator.removesuffix(arguments.separator)
    if not quote:
        return replace(arguments, bare_strings=True, typed={} if assign == arguments.assign else {"string": assign})
    if quote in "\"'":
        return replace(arguments, notation="json" if arguments.assign.startswith('"') else "python")
    return replace(arguments, notation="fenced", fence=quote)


def _with_notation(arguments: Arguments, written: str) -> Arguments:
    found = re.match(rf"""\{{(\s*)(["']?){_SECOND_KEY}\2(: ?)\[\s*{_NUMBER}(, ?)""", written)
    if not found:
        raise UnsupportedSyntax("it writes nested values in a notation other than JSON's, Python's or Gemma's")
    notation = "python" if found[2] == "'" else arguments.notation
    return replace(arguments, notation=notation, indented=bool(found[1]), colon=found[3], comma=found[4])


def _with_separator(calls: Calls, between: str) -> Calls:
    trailer = common_start(calls.trailer, between)
    separator, closer = between.removeprefix(trailer), calls.trailer.removeprefix(trailer)
    if not closer.strip() and calls.opener.strip() and separator.strip() == calls.opener.strip():
        return replace(calls, trailer=trailer.rstrip())
    return replace(calls, trailer=trailer, separator=separator, closer=closer)


def _endings(after_text: str, after_calls: str) -> list[str]:
    if (shared := common_end(after_text, after_calls)).strip() or not after_text.strip():
        return [shared, shared]
    last_tags = (re.search(rf"(?:{TAG.pattern})\s*$|$", markup) for markup in (after_text, after_calls))
    return [found[0] for found in last_tags if found]


def _before_end_token(markup: str, vocabulary: Vocabulary) -> str:
    ends = (piece for piece in vocabulary.parse(markup) if isinstance(piece, Special) and piece.id in vocabulary.ends)
    return markup.partition(end.text)[0] if (end := next(ends, None)) else markup


def _call(arguments: dict[str, Any], index: int = 0) -> ToolCall:
    return ToolCall(_IDS[index], _TOOL, arguments)


def _with_fields(written: str) -> str:
    written = _LONE_DIGIT.sub(INDEX, written).replace(_TOOL, NAME)
    return re.sub("|".join(_IDS), ID, written)


def _split(written: str, *markers: object) -> list[str]:
    """What stands before, between and after the markers."""
    parts = []
    for marker in markers:
        part, found, written = written.partition(str(marker))
        if not found:
            raise UnsupportedSyntax("it does not write each argument's key and value in turn")
        parts.append(part)
    return [*parts, written]


def detect_explanation(template: JinjaTemplate) -> Explanation | None:
    user, tools = Message("user", "Go."), [Tool(_TOOL, {"type": "object", "properties": {}}, "A tool.")]
    try:
        alone = _render(template, [user], tools)
        beside_system = _render(template, [Message("system", "Be brief."), user], tools)
    except TemplateError:
        return None
    if not (calls := _explained_calls(alone)):
        return None
    tag = _RESULT_TAG.search(alone)
    return Explanation(calls, tag[1] if tag else None, _explained_calls(beside_system) == calls)


def _explained_calls(prompt: str) -> Calls | None:
    for example in _EXAMPLE.finditer(prompt):
        name, arguments = sorted(re.findall(_MEMBER, example[0]), key=lambda key: bool(_OF_ARGUMENTS.search(key)))
        if _TOOL not in example[0] and _OF_ARGUMENTS.search(arguments):
            before = "".join(filter(None, example.group("tag", "space", "list")))
            closes = example["tag"] and example["closer"] and _are_a_pair(example["tag"], example["closer"])
            after = (example["end"] or "") + (example["closer"] if closes else "")
            return _json_calls(before, name, arguments, after, listed=bool(example["list"]))
    if found := _IN_WORDS.search(prompt):
        listed = bool(found[2])
        return _json_calls(found[1] + "[" * listed, "name", "arguments", "]" * listed, listed=listed)
    return None


def _are_a_pair(opener: str, closer: str) -> bool:
    """An example may also be followed by the end of the message that holds it."""
    words = [set(re.findall("[a-z]+", tag.lower())) - {"start", "begin", "end"} for tag in (opener, closer)]
    return words[0] == words[1]


def _json_calls(before: str, name: str, arguments: str, after: str, *, listed: bool) -> Calls:
    start, header = f'{{"{name}": "', f'{NAME}", "{arguments}": '
    if listed:
        return Calls(opener=before + start, header=header, trailer="}", separator=f", {start}", closer=after)
    return Calls(opener=before + start, header=header, trailer="}" + after)
