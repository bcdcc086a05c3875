"""A request's `instructions` and input items, as messages."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from rabbet._chat.history import pending_calls
from rabbet._core.arguments import check_choice
from rabbet._core.errors import InvalidRequest
from rabbet._core.images import from_data_url
from rabbet._core.messages import REASONING, Image, Message, Part, ToolCall
from rabbet._openai.messages import content_of, read_call
from rabbet._server.errors import Json
from rabbet._server.limits import MAX_MESSAGES, check_limit
from rabbet._server.responses.thoughts import unpacked
from rabbet._server.responses.tools import CUSTOM_ARGUMENT, SEARCH, Tools
from rabbet._server.responses.values import objects, optional, refusal, required

Item = tuple[Json, str]  # with its place
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")


def items_of(body: Json) -> list[Item]:
    if isinstance(given := body.get("input", []), str):
        return [({"role": "user", "content": given}, "input")]
    if not isinstance(given, list):
        raise refusal("input", "must be a string or a list of items")
    check_limit("input", len(given), MAX_MESSAGES, "items")
    return list(objects(body, "input"))


def declarations(body: Json, items: list[Item]) -> Iterator[Item]:
    yield from objects(body, "tools")
    for item, where in items:
        if kind_of(item) == "additional_tools":
            yield from objects(item, "tools", where)


def discoveries(items: list[Item]) -> Iterator[Item]:
    """The tools that searches have found."""
    for item, where in items:
        if kind_of(item) == "tool_search_output":
            yield from objects(item, "tools", where)


class History:
    def __init__(self, instructions: str, items: list[Item], tools: Tools, *, max_images: int) -> None:
        """With `max_images` 0, the model reads text only."""
        self.messages = [Message("system", instructions)] if instructions else []
        self.skipped: list[str] = []
        self.positions: dict[int, int] = {}  # among the items, of each message that is not the assistant's
        self._tools = tools
        self._max_images, self._images = max_images, 0
        self._places: dict[str, str] = {}  # of the calls so far, by id
        spoken = [(item, where) for item, where in items if _is_spoken(item)]
        self._answered = {required(item, "call_id", str, where) for item, where in spoken if kind_of(item) in _OUTPUTS}
        positions = {where: index for index, (_, where) in enumerate(items)}
        for by_assistant, group in groupby(spoken, lambda entry: _is_assistant_s(entry[0])):
            if by_assistant:
                self.messages += self._turn(list(group))
                continue
            for item, where in group:
                self.positions[len(self.messages)] = positions[where]
                self.messages.append(self._message(item, where))
        # The chat itself answers a malformed call, with an error.
        if waiting := [call for call in pending_calls(self.messages) if call.complete]:
            raise refusal(self._places[waiting[0].id], "is a call, and no output with its call_id follows")

    def _turn(self, items: list[Item]) -> list[Message]:
        """One message for all the items of a turn, which is how the model wrote them and the cache holds them."""
        texts: list[str] = []
        calls: list[ToolCall] = []
        channels: defaultdict[str, list[str]] = defaultdict(list)
        previous = None
        for item, where in items:
            if (kind := kind_of(item)) == "reasoning":
                channels[REASONING].append(self._reasoning(item, where))
            elif kind == "message":
                # Text that a call or reasoning interrupted goes on where it left off.
                texts += ["\n\n" if previous == "message" else "", self._text(item, where)]
                for name in (given := optional(item, "channels", dict, where)):
                    channels[name].append(optional(given, name, str, f"{where}.channels"))
            else:
                calls += self._call(item, where)
            previous = kind
        joined = {name: text for name, parts in channels.items() if (text := "".join(parts))}
        if not (texts or calls):  # reasoning alone is a reply that was cut before it began
            return []
        return [Message("assistant", "".join(texts), channels=joined, tool_calls=tuple(calls))]

    def _message(self, item: Json, where: str) -> Message:
        if (kind := kind_of(item)) == "message":
            check_choice(f"{where}.role", item.get("role"), ("user", "system", "developer", "assistant"))
            return Message(item["role"], self._content(item, "content", where))
        if kind in _OUTPUTS:
            if item["call_id"] not in self._places:
                raise refusal(f"{where}.call_id", "is that of no call before it: send the call's item too")
            output = self._found(item, where) if kind == "tool_search_output" else self._content(item, "output", where)
            return Message("tool", output, tool_call_id=item["call_id"])
        raise refusal(f"{where}.type", f"must be a message, reasoning, a call or a call's output, not {kind!r:.40}")

    def _found(self, item: Json, where: str) -> str:
        """Only their names, since the tools themselves join those that the model is shown."""
        names = [name for tool, _ in objects(item, "tools", where) for name in self._tools.aliases_in(tool)]
        return f"These tools can now be called: {', '.join(names)}" if names else "No tools were found."

    def _text(self, item: Json, where: str) -> str:
        if not isinstance(content := self._content(item, "content", where), str):
            raise refusal(f"{where}.content", "holds an image, which the assistant cannot write")
        return content

    def _content(self, item: Json, name: str, where: str) -> str | tuple[Part, ...]:
        if isinstance(content := item.get(name), str):
            return content
        if not isinstance(content, list):
            raise refusal(f"{where}.{name}", "must be a string or a list of parts")
        return content_of([self._part(*entry) for entry in objects(item, name, where)])

    def _part(self, part: Json, where: str) -> Part:
        match part.get("type"):
            case "input_text" | "output_text" | "text":
                return str(required(part, "text", str, where))
            case "refusal":
                return str(required(part, "refusal", str, where))
            case "input_image":
                return self._image(part, where)
        raise refusal(where, f"must be text or an image, not {part.get('type')!r:.40}")

    def _image(self, part: Json, where: str) -> Image:
        if part.get("file_id"):
            raise refusal(f"{where}.file_id", "names a file, but files are not stored: send a data URL as image_url")
        if not self._max_images:
            raise refusal(where, "is an image, but the model reads text only: it has no projector")
        self._images += 1
        if self._images > self._max_images:
            raise refusal(where, f"is one image too many: a request takes up to {self._max_images}")
        detail: Any = part.get("detail") or "auto"
        check_choice(f"{where}.detail", detail, ("auto", "low", "high", "original"))
        url = required(part, "image_url", str, where)
        try:
            return from_data_url(url, "high" if detail == "original" else detail)
        except InvalidRequest as error:
            raise InvalidRequest(f"{where}.image_url: {error}", f"{where}.image_url") from error

    def _reasoning(self, item: Json, where: str) -> str:
        def text_of(name: str) -> str:
            return "\n\n".join(required(part, "text", str, at) for part, at in objects(item, name, where))

        sealed = optional(item, "encrypted_content", str, where)
        text = text_of("content") or unpacked(sealed, f"{where}.encrypted_content") or text_of("summary")
        if sealed and not text:
            self.skipped.append(f"{where}.encrypted_content")
        return text

    def _call(self, item: Json, where: str) -> list[ToolCall]:
        call_id, cut = required(item, "call_id", str, where), item.get("status") == "incomplete"
        if cut and call_id not in self._answered:
            return []
        self._places[call_id] = where
        if item["type"] == "tool_search_call":
            return [read_call(call_id, self._tools.alias(*SEARCH), item.get("arguments"), f"{where}.arguments")]
        name = self._tools.alias(optional(item, "namespace", str, where), required(item, "name", str, where))
        if item["type"] == "custom_tool_call":
            return [ToolCall(call_id, name, {CUSTOM_ARGUMENT: required(item, "input", str, where)})]
        return [read_call(call_id, name, item.get("arguments"), f"{where}.arguments")]


def kind_of(item: Json) -> object:
    """The API lets messages and references go without a type."""
    return item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")


def _is_spoken(item: Json) -> bool:
    """A search that another server ran has no `call_id`, and leaves only its tools."""
    if kind_of(item) in ("tool_search_call", "tool_search_output"):
        return item.get("call_id") is not None and item.get("execution") != "server"
    return kind_of(item) != "additional_tools"


def _is_assistant_s(item: Json) -> bool:
    return item.get("role") == "assistant" if kind_of(item) == "message" else kind_of(item) in ("reasoning", *_CALLS)
