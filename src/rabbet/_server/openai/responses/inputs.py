"""A request's input: `Conversation` joins its items to the stored ones, and `History` reads them as messages."""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, dropwhile, groupby
from typing import Any

from rabbet._chat.history import pending_calls
from rabbet._core.arguments import check_choice
from rabbet._core.messages import REASONING, Image, Message, Part, ToolCall
from rabbet._openai.messages import content_of, read_call, read_image_url
from rabbet._openai.values import Json, invalid, objects, optional, required
from rabbet._server.api import HttpError
from rabbet._server.body import check_limit, check_size
from rabbet._server.generation.reasoning import decode_reasoning
from rabbet._server.openai.responses.store import Encoded, Store, Transcript
from rabbet._server.openai.responses.tools import CUSTOM_ARGUMENT, SEARCH, Tools
from rabbet._server.settings import MAX_MESSAGES

Entry = tuple[Json, str]  # an item, with its path in the request
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_PREVIOUS = "previous_response_id"
_WHY = "It was not stored, or has been deleted, or was lost to newer responses or a restart."


class Conversation:
    """Holds all that it needs, so the responses that it came from may be evicted while the model writes."""

    def __init__(self, store: Store, body: Json, client: str) -> None:
        self._store, self._client = store, client
        self.stores = body.get("store", True) and store.limit > 0
        previous = self._previous(body.get(_PREVIOUS, ""))
        earlier = [item for _, item in (*previous.inputs, *previous.outputs)]
        if not isinstance(text := body.get("input", []), str | list):
            raise invalid("input", "must be a string or a list of items")
        count = len(earlier) + (1 if isinstance(text, str) else len(text))
        check_limit("input", count, MAX_MESSAGES, "items with those before it")
        sent = [({"role": "user", "content": text}, "input")] if isinstance(text, str) else [*objects(body, "input")]
        given = [(self._encoded(item, where), where) for item, where in sent]
        if earlier or any(kind_of(item) == "item_reference" for item, _ in sent):
            check_size([item.data for item in earlier] + [item.data for item, _ in given], "the conversation")
        entries = [(item, f"{_PREVIOUS}[{index}]") for index, item in enumerate(earlier)]
        # Vercel's AI SDK sends a response's calls and text again, even when it names that response.
        answered = {each for _, item in previous.outputs for each in _ids_of(item)}
        entries += dropwhile(lambda entry: bool(answered and answered & _ids_of(entry[0])), given)
        self._encoded_items = [item for item, _ in entries]
        self.items: list[Entry] = [(json.loads(item.data), where) for item, where in entries]

    def keep(self, response: Json) -> Json:
        """Gives the response, with `store` telling whether it was kept."""
        if self.stores:
            outputs = [self._store.encode(item, item["id"]) for item in _as_input(response)]
            self.stores = self._store.add(response, self._encoded_items, outputs, self._client)
        return response | {"store": self.stores}

    def _previous(self, response_id: str) -> Transcript:
        if not response_id:
            return Transcript([], [])
        if not (transcript := self._store.transcript(response_id)):
            message = f"Previous response with id '{response_id:.80}' not found. {_WHY}"
            raise HttpError(400, message, code="previous_response_not_found", field=_PREVIOUS)
        return transcript

    def _encoded(self, item: Json, where: str) -> Encoded:
        if kind_of(item) != "item_reference":
            return self._store.encode(item)
        if not (found := self._store.item(item_id := required(item, "id", str, where))):
            raise HttpError(404, f"Item with id '{item_id:.80}' not found. {_WHY}", field="input")
        return found


class History:
    def __init__(self, body: Json, items: list[Entry], *, max_images: int) -> None:
        """With `max_images` 0, the model reads text only."""
        self.messages = [Message("system", body["instructions"])] if body.get("instructions") else []
        self.skipped: list[str] = []
        self.positions = [-1] * len(self.messages)  # of each message's first item
        self.tools = Tools(
            chain(objects(body, "tools"), _tools_in(items, "additional_tools")), _tools_in(items, "tool_search_output")
        )
        self._max_images, self._images = max_images, 0
        self._call_paths: dict[str, str] = {}  # of the calls so far, by id
        kept = [(item, where) for item, where in items if _is_in_history(item)]
        self._answered = {required(item, "call_id", str, where) for item, where in kept if kind_of(item) in _OUTPUTS}
        positions = {where: index for index, (_, where) in enumerate(items)}
        for by_assistant, group in groupby(kept, lambda entry: _is_from_assistant(entry[0])):
            entries = list(group)
            messages = self._turn(entries) if by_assistant else [self._message(*entry) for entry in entries]
            self.messages += messages
            self.positions += [positions[where] for _, where in entries[: len(messages)]]
        # The chat itself answers a malformed call, with an error.
        if waiting := [call for call in pending_calls(self.messages) if call.complete]:
            raise invalid(self._call_paths[waiting[0].id], "is a call, and no output with its call_id follows")

    def _turn(self, items: list[Entry]) -> list[Message]:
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
            if item["call_id"] not in self._call_paths:
                raise invalid(f"{where}.call_id", "is that of no call before it: send the call's item too")
            output = self._found(item, where) if kind == "tool_search_output" else self._content(item, "output", where)
            return Message("tool", output, tool_call_id=item["call_id"])
        raise invalid(f"{where}.type", f"must be a message, reasoning, a call or a call's output, not {kind!r:.40}")

    def _found(self, item: Json, where: str) -> str:
        """Only their names, since the tools themselves join those that the model is shown."""
        names = [name for tool, _ in objects(item, "tools", where) for name in self.tools.aliases_in(tool)]
        return f"These tools can now be called: {', '.join(names)}" if names else "No tools were found."

    def _text(self, item: Json, where: str) -> str:
        if not isinstance(content := self._content(item, "content", where), str):
            raise invalid(f"{where}.content", "holds an image, which the assistant cannot write")
        return content

    def _content(self, item: Json, name: str, where: str) -> str | tuple[Part, ...]:
        if isinstance(content := item.get(name), str):
            return content
        if not isinstance(content, list):
            raise invalid(f"{where}.{name}", "must be a string or a list of parts")
        return content_of([self._part(*entry) for entry in objects(item, name, where)])

    def _part(self, part: Json, where: str) -> Part:
        match part.get("type"):
            case "input_text" | "output_text" | "text":
                return str(required(part, "text", str, where))
            case "refusal":
                return str(required(part, "refusal", str, where))
            case "input_image":
                return self._image(part, where)
        raise invalid(where, f"must be text or an image, not {part.get('type')!r:.40}")

    def _image(self, part: Json, where: str) -> Image:
        if part.get("file_id"):
            raise invalid(f"{where}.file_id", "names a file, but files are not stored: send a data URL as image_url")
        if not self._max_images:
            raise invalid(where, "is an image, but the model reads text only: it has no projector")
        self._images += 1
        if self._images > self._max_images:
            raise invalid(where, f"is one image too many: a request takes up to {self._max_images}")
        detail: Any = part.get("detail") or "auto"
        check_choice(f"{where}.detail", detail, ("auto", "low", "high", "original"))
        url = required(part, "image_url", str, where)
        return read_image_url(url, "high" if detail == "original" else detail, f"{where}.image_url")

    def _reasoning(self, item: Json, where: str) -> str:
        def text_of(name: str) -> str:
            return "\n\n".join(required(part, "text", str, at) for part, at in objects(item, name, where))

        encrypted = optional(item, "encrypted_content", str, where)
        text = text_of("content") or decode_reasoning(encrypted, f"{where}.encrypted_content") or text_of("summary")
        if encrypted and not text:
            self.skipped.append(f"{where}.encrypted_content")
        return text

    def _call(self, item: Json, where: str) -> list[ToolCall]:
        call_id, cut = required(item, "call_id", str, where), item.get("status") == "incomplete"
        if cut and call_id not in self._answered:
            return []
        self._call_paths[call_id] = where
        if item["type"] == "tool_search_call":
            return [read_call(call_id, self.tools.alias(*SEARCH), item.get("arguments"), f"{where}.arguments")]
        name = self.tools.alias(optional(item, "namespace", str, where), required(item, "name", str, where))
        if item["type"] == "custom_tool_call":
            return [ToolCall(call_id, name, {CUSTOM_ARGUMENT: required(item, "input", str, where)})]
        return [read_call(call_id, name, item.get("arguments"), f"{where}.arguments")]


def kind_of(item: Json) -> object:
    """The API lets messages and references go without a type."""
    return item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")


def _ids_of(encoded: Encoded) -> set[str]:
    """The ids by which an item of the model's is known again. A call's output has the call's id too."""
    item = json.loads(encoded.data)
    ids = [item.get("id"), item.get("call_id") if str(item.get("type")).endswith("_call") else None]
    return {each for each in ids if isinstance(each, str)}


def _as_input(response: Json) -> list[Json]:
    """The output as a client would send it back: without logprobs, and with the channels in a message."""
    items = [dict(item) for item in response["output"]]
    messages = [item for item in items if item["type"] == "message"]
    for message in messages:
        message["content"] = [part | {"logprobs": []} for part in message["content"]]
    if messages and "channels" in response:
        messages[0]["channels"] = response["channels"]
    return items


def _tools_in(items: list[Entry], kind: str) -> Iterator[Entry]:
    return (tool for item, where in items if kind_of(item) == kind for tool in objects(item, "tools", where))


def _is_in_history(item: Json) -> bool:
    """A search that another server ran has no `call_id`, and leaves only its tools."""
    if kind_of(item) in ("tool_search_call", "tool_search_output"):
        return item.get("call_id") is not None and item.get("execution") != "server"
    return kind_of(item) != "additional_tools"


def _is_from_assistant(item: Json) -> bool:
    return item.get("role") == "assistant" if kind_of(item) == "message" else kind_of(item) in ("reasoning", *_CALLS)
