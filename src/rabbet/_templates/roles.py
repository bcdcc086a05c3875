"""Rewrites messages into the roles and the order that a template supports, so that none of their text is lost."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile

from rabbet._core.errors import InvalidRequest
from rabbet._core.messages import REASONING, Message, Role, ToolCall
from rabbet._templates.escaping import hide_from_template, unescape
from rabbet._templates.template import TemplateCapabilities, ToolPrompt

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def normalize_roles(
    messages: Sequence[Message], capabilities: TemplateCapabilities, tool_prompt: ToolPrompt
) -> list[Message]:
    """Takes escaped messages, whose content is a string. Changes only what the template could not show as it is."""
    turns = [replace(m, role="system") if m.role == "developer" else m for m in messages]
    turns = _place_systems(list(_place_calls(turns, capabilities, tool_prompt)), capabilities)
    if capabilities.needs_user:
        turns = _with_user(turns)
    return list(_alternate(turns, capabilities)) if capabilities.alternates else turns


def is_prefill(messages: Sequence[Message]) -> bool:
    """Whether the last message is the assistant's, for the model to continue."""
    if not messages or messages[-1].role != "assistant":
        return False
    if messages[-1].tool_calls:
        raise InvalidRequest("the last message calls tools, so it cannot be continued: add their results", "messages")
    return True


def _place_calls(
    messages: list[Message], capabilities: TemplateCapabilities, tool_prompt: ToolPrompt
) -> Iterator[Message]:
    turns: list[tuple[Message, list[Message]]] = []  # each message, with the results that follow it
    for message in messages:
        if message.role == "tool" and turns:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    for message, results in turns:
        pairs, unpaired = _pair(message.tool_calls, results)
        if message.role == "tool":
            unpaired.insert(0, message)
        elif pairs:
            yield from _call_turns(message, pairs, capabilities, tool_prompt)
        else:
            yield message
        native = capabilities.shows_results and not capabilities.writes_calls
        yield from _results(unpaired, tool_prompt.result_tag, native=native)


def _pair(
    calls: Sequence[ToolCall], results: list[Message]
) -> tuple[list[tuple[ToolCall, Message | None]], list[Message]]:
    """Each call with its result, since most templates pair them by position; and the results that answer none."""
    waiting: defaultdict[str, deque[int]] = defaultdict(deque)
    for index, result in enumerate(results):
        waiting[result.tool_call_id or ""].append(index)
    found = [queue.popleft() if (queue := waiting[call.id] or waiting[""]) else None for call in calls]
    pairs = [(call, None if index is None else results[index]) for call, index in zip(calls, found, strict=True)]
    taken = set(found)
    return pairs, [result for index, result in enumerate(results) if index not in taken]


def _call_turns(
    message: Message,
    pairs: list[tuple[ToolCall, Message | None]],
    capabilities: TemplateCapabilities,
    tool_prompt: ToolPrompt,
) -> Iterator[Message]:
    if capabilities.short_ids:
        pairs = [(replace(call, id=_short_id(call.id)), result) for call, result in pairs]
    if capabilities.writes_calls and message.text and not capabilities.text_beside_calls:
        if message.text.strip():
            yield replace(message, tool_calls=(), channels={})
        message = replace(message, content="")
    for group in [pairs] if capabilities.several_calls or not capabilities.writes_calls else [[pair] for pair in pairs]:
        calls = tuple(call for call, _ in group)
        if capabilities.writes_calls:
            yield replace(message, tool_calls=calls)
        else:
            text = "\n".join(filter(None, [message.text, tool_prompt.serialize_calls(calls)]))
            yield replace(message, content=text, tool_calls=())
        results = [replace(r, tool_call_id=call.id, name=r.name or call.name) for call, r in group if r]
        yield from _results(results, tool_prompt.result_tag, native=capabilities.shows_results)
        message = Message("assistant", name=message.name)


def _short_id(call_id: str) -> str:
    call_id = unescape(call_id)
    return call_id if _SHORT_ID.fullmatch(call_id) else hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]


def _results(results: list[Message], tag: str, *, native: bool) -> list[Message]:
    if native or not results:
        return results
    text = "\n".join(f"<{tag}>\n{result.text}\n</{tag}>" for result in results)
    # Some templates do not count a message that opens with the tag as the user's, and then fail for want of one.
    return [Message("user", hide_from_template(text))]


def _place_systems(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    opening = list(takewhile(lambda message: message.role == "system", messages))
    rest = messages[len(opening) :]
    if opening and not capabilities.several_systems:
        opening = [_merge(opening, "system")]
    if not capabilities.has_system:
        return list(_fold_systems([*opening, *rest]))
    if not capabilities.late_system:
        rest = list(_fold_systems(rest))
    if opening and capabilities.system_in_last_turn and not (rest and rest[-1].role == "user"):
        # Where the template put it while that user message was the last, so the prompt begins as it did then.
        last = max((index for index, message in enumerate(rest) if message.role == "user"), default=0)
        return [*rest[:last], *_fold_systems([*opening, *rest[last:]])]
    return [*opening, *rest]


def _fold_systems(messages: list[Message]) -> Iterator[Message]:
    """System text joins the user messages beside it. Moving it to the top would change the cached prefix."""
    for _, group in groupby(messages, lambda message: message.role in ("system", "user")):
        run = list(group)
        yield from [_merge(run, "user")] if any(message.role == "system" for message in run) else run


def _with_user(messages: list[Message]) -> list[Message]:
    if next((m.role for m in messages if m.role == "user" or m.tool_calls), None) == "user":
        return messages
    start = sum(1 for _ in takewhile(lambda message: message.role == "system", messages))
    return [*messages[:start], Message("user"), *messages[start:]]


def _alternate(messages: list[Message], capabilities: TemplateCapabilities) -> Iterator[Message]:
    """Calls and results belong to the assistant's turn, which only a message without calls ends."""
    expected: Role = "user"
    for message in _merge_adjacent(messages, capabilities):
        if message.role in ("user", "assistant"):
            if message.role != expected:
                yield Message(expected)
            expected = "assistant" if message.role == "user" or message.tool_calls else "user"
        yield message


def _merge_adjacent(messages: list[Message], capabilities: TemplateCapabilities) -> Iterator[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        follows = runs and runs[-1][-1].role == message.role != "tool" and not runs[-1][-1].tool_calls
        if follows and (capabilities.text_beside_calls or not message.tool_calls):
            runs[-1].append(message)
        else:
            runs.append([message])
    return (_merge(run, run[0].role) for run in runs)


def _merge(run: list[Message], role: Role) -> Message:
    names = {message.name for message in run if message.role == role}
    reasoning = _paragraphs(message.reasoning for message in run)
    return replace(
        run[-1],
        role=role,
        content=_paragraphs(message.text for message in run),
        name=names.pop() if len(names) == 1 else None,
        channels={REASONING: reasoning} if reasoning else {},
    )


def _paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))
