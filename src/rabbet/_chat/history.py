"""A chat's history: what a `send` adds to it, and the transaction that commits that however the `send` ends."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from rabbet._chat.reply import Accumulator
from rabbet._chat.tools import Toolbox, result_of
from rabbet._core.errors import InvalidRequest
from rabbet._core.images import read_image
from rabbet._core.messages import Message, Tool, ToolCall

Commit = Callable[[Sequence[Message]], None]

_PASSED_OVER = "The call was not run."
_MALFORMED = "Error: the call was not run, since its arguments were cut off or are not a JSON object."


class HistoryTransaction:
    """The history changes once, through `commit`, so that a failure or a cancel has nothing to undo.

    The first `known` messages are those that the chat already has. Any thread may call `abort`.
    """

    def __init__(self, messages: Sequence[Message], known: int, commit: Commit | None, *, keep_partial: bool) -> None:
        self.messages = list(messages)
        self.new_messages: tuple[Message, ...] = ()
        self.aborted = False
        self.closed = False
        self.running = False  # a function, whose result the history must wait for
        continues = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
        self._first_new = known - continues
        self._commit = commit
        self._keep_partial = keep_partial
        self._answer: Accumulator | None = None
        self._has_content = False
        self._ran_until = 0  # the messages up to the last result of a function that ran
        self._lock = threading.Lock()

    def open_answer(self) -> Accumulator:
        self._answer = answer = Accumulator()
        return answer

    def close_answer(self) -> None:
        with self._lock:
            self._take_answer()

    def discard_answer(self) -> None:
        with self._lock:
            self._answer = None

    def start_call(self) -> bool:
        """Whether the function may still run."""
        with self._lock:
            self.running = not self.aborted
            return self.running

    def add_result(self, result: Message) -> None:
        with self._lock:
            self.messages.append(result)
            if self.running:
                self.running, self._ran_until = False, len(self.messages)
            if self.aborted:
                self._roll_back()

    def complete(self) -> bool:
        """Only the first outcome counts: another thread may cancel while this one finishes."""
        with self._lock:
            if not self.aborted:
                self._close(self.messages)
            return not self.aborted

    def abort(self) -> None:
        with self._lock:
            self.aborted = True
            if not self.running:
                self._roll_back()

    def _take_answer(self) -> None:
        if (answer := self._answer) is not None:
            self._answer, self._has_content = None, self._has_content or answer.has_content
            if self.messages and self.messages[-1].role == "assistant":
                self.messages[-1] = _continued(self.messages[-1], answer.message())
            else:
                self.messages.append(answer.message())

    def _roll_back(self) -> None:
        if not self.closed:
            self._take_answer()
            kept = self.messages[: None if self._keep_partial and self._has_content else self._ran_until]
            self._close(_without_unrun_calls(kept, self._first_new))

    def _close(self, history: list[Message]) -> None:
        if history:
            self.new_messages = tuple(history[self._first_new :])
            if self._commit:
                self._commit(history)
        self.closed = True


def _continued(begun: Message, rest: Message) -> Message:
    names = {**begun.channels, **rest.channels}
    channels = {name: begun.channels.get(name, "") + rest.channels.get(name, "") for name in names}
    content = begun.content + rest.text if isinstance(begun.content, str) else (*begun.content, rest.text)
    return replace(begun, content=content, channels=channels, tool_calls=rest.tool_calls)


def _without_unrun_calls(messages: list[Message], first_new: int) -> list[Message]:
    """Those of an earlier reply go on waiting."""
    last = max((index for index, message in enumerate(messages) if message.role == "assistant"), default=-1)
    if last < max(first_new, 0):
        return messages
    unrun = {call.id for call in pending_calls(messages)}
    answer = replace(messages[last], tool_calls=tuple(c for c in messages[last].tool_calls if c.id not in unrun))
    kept = [answer] if answer.content or answer.channels or answer.tool_calls else []
    return [*messages[:last], *kept, *messages[last + 1 :]]


def system_message(text: object) -> list[Message]:
    if not isinstance(text, str | None):
        raise InvalidRequest(f"system must be a string, not {type(text).__name__}", "system")
    return [] if text is None else [Message("system", text)]


def user_message(text: object, images: object) -> list[Message]:
    if not isinstance(text, str | None):
        raise InvalidRequest(f"the message must be a string, not {type(text).__name__}", "text")
    if not isinstance(images, list | tuple | None):
        raise InvalidRequest("images must be a list of paths, bytes or data URLs", "images")
    if not images:
        return [] if text is None else [Message("user", text)]
    return [Message("user", (*map(read_image, images), *filter(None, [text])))]


def pending_calls(messages: Sequence[Message]) -> list[ToolCall]:
    results = list(takewhile(lambda message: message.role == "tool", reversed(messages)))
    calls = messages[-len(results) - 1].tool_calls if len(results) < len(messages) else ()
    answered, made = {result.tool_call_id for result in results}, {call.id for call in calls}
    by_position = sum(result.tool_call_id not in made for result in results)  # from clients that lose the ids
    return [call for call in calls if call.id not in answered][by_position:]


def pending_results(messages: Sequence[Message], results: object, toolbox: Toolbox, *, moves_on: bool) -> list[Message]:
    """Results for the pending calls, but for the functions that are about to run. After a new message, none runs."""
    given = {} if results is None else results
    if not isinstance(given, Mapping):
        raise InvalidRequest("tool_results must map the ids of calls to their results", "tool_results")
    pending = pending_calls(messages)
    waiting = {call.id for call in pending}
    if unknown := [key for key in given if key not in waiting]:
        raise InvalidRequest(f"no call with the id {unknown[0]!r:.80} waits for a result", "tool_results")
    given = {call.id: _MALFORMED for call in pending if not call.complete} | dict(given)
    missing = [call for call in pending if call.id not in given and call.name not in toolbox.functions]
    if missing and (results is not None or not moves_on):
        call = missing[0]
        cause = f"the call {call.id!r:.80} of {call.name!r:.140} has no result"
        raise InvalidRequest(f"{cause}: every call that was handed back needs one", "tool_results")
    return [result_of(call, given.get(call.id, _PASSED_OVER)) for call in pending if moves_on or call.id in given]


def with_declared_order(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Some clients sort a call's arguments. Models mostly write them as declared, so that is what the cache holds."""
    schemas = {tool.name: tool.parameters for tool in tools}

    def restored(call: ToolCall) -> ToolCall:
        return replace(call, arguments=_as_declared(call.arguments, schemas.get(call.name)))

    return [replace(m, tool_calls=tuple(map(restored, m.tool_calls))) if m.tool_calls else m for m in messages]


def _as_declared(value: Any, schema: object) -> Any:
    if not isinstance(schema, Mapping):
        return value
    if isinstance(value, list):
        return [_as_declared(item, schema.get("items")) for item in value]
    if not isinstance(value, dict) or not isinstance(declared := schema.get("properties"), Mapping):
        return value
    keys = list(value)
    if keys == sorted(keys, key=str):  # any other order is the model's own
        keys = [*(key for key in declared if key in value), *keys]
    return {key: _as_declared(value[key], declared.get(key)) for key in dict.fromkeys(keys)}
