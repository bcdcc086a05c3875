"""Reads a request's `system` and `messages` as the library's messages, in the form that the cache holds them."""

import re
from collections.abc import Iterator
from itertools import groupby

from rabbet._core.errors import InvalidRequest
from rabbet._core.messages import REASONING, Image, Message, Part, ToolCall
from rabbet._core.misspellings import misplaced, refuse_misspellings
from rabbet._openai.messages import content_of, read_call, read_image_url
from rabbet._openai.values import Json, invalid, objects, optional, required, without_empty
from rabbet._server.anthropic import protocol
from rabbet._server.anthropic.tools import Tools
from rabbet._server.body import check_limit
from rabbet._server.generation.fields import validated
from rabbet._server.generation.reasoning import decode_reasoning
from rabbet._server.settings import MAX_IMAGES, MAX_MESSAGES

Entry = tuple[Json, str]  # an object, with its path in the request

# Claude Code's first line is meant for Anthropic's servers. It varies, so nothing after it would be found in the cache.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:.*\n?")

# By these words Claude Code takes such a block out and asks again. Otherwise its every later request would fail.
_NO_IMAGE, _NO_PDF = "(capability_rejected: image_block)", "(capability_rejected: document_block)"


class History:
    def __init__(self, body: Json, *, reads_images: bool) -> None:
        check_limit("messages", len(body["messages"]), MAX_MESSAGES, "messages")
        self.tools = Tools(body)
        self.messages: list[Message] = []
        self.positions: list[int] = []  # for each of those, the index in the request where its turn begins
        self.effort: str | None = None  # the last that a message has set
        self._reads_images, self._images = reads_images, 0
        self._waiting: dict[str, str] = {}  # the paths of calls that have no result yet, by id

        system = (_ATTRIBUTION.sub("", _text(*block)) for block in _blocks(body, "system", ""))
        self._add(-1, _instruction(list(system)))
        turns = [(_read_turn(turn, where), where) for turn, where in objects(body, "messages")]
        self._last_user = max((index for index, (turn, _) in enumerate(turns) if turn["role"] == "user"), default=-1)
        position = 0
        for role, group in groupby(turns, lambda entry: entry[0]["role"]):  # turns of one role in a row count as one
            self._add(position, self._messages_of(role, run := list(group), position))
            position += len(run)
        if self.messages and (last := self.messages[-1]).role == "assistant" and not (last.text or last.tool_calls):
            del self.messages[-1], self.positions[-1]  # there is nothing to continue
        if not any(position >= 0 for position in self.positions):
            raise InvalidRequest("there is no message to answer", "messages")

    def _add(self, position: int, messages: list[Message]) -> None:
        self.messages += messages
        self.positions += [position] * len(messages)

    def _messages_of(self, role: str, turns: list[Entry], position: int) -> list[Message]:
        blocks = [block for turn, where in turns for block in _blocks(turn, "content", where)]
        if role == "assistant":
            return [self._answer(blocks)]
        messages = self._question(blocks) if role == "user" else self._reminder(turns, position)
        for where in self._waiting.values():
            raise invalid(where, "is a tool_use, and the next message has no tool_result for it")
        return messages

    def _reminder(self, turns: list[Entry], position: int) -> list[Message]:
        """A system message stays where it stands. Moved to the top, it would change the cached prefix."""
        texts = []
        for turn, where in turns:
            self.effort = turn.get("output_config", {}).get("effort", self.effort)
            cleared = turn.get("clear_at") == "next_user_message" and position < self._last_user
            for block, at in _blocks(turn, "content", where):
                if block.get("type") in ("tool_addition", "tool_removal"):
                    texts.append(self.tools.change(block, at))
                elif (text := _text(block, at)) and not cleared:
                    texts.append(text)
        return _instruction(texts)

    def _answer(self, blocks: list[Entry]) -> Message:
        """Its blocks are joined with nothing between them, which is how the model wrote them."""
        texts, thoughts, calls = [], [], []
        for block, where in blocks:
            match block.get("type"):
                case "text":
                    texts.append(_text(block, where))
                case "thinking":
                    signature = optional(block, "signature", str, where)
                    shown = optional(block, "thinking", str, where)
                    thoughts.append(shown or decode_reasoning(signature, f"{where}.signature"))
                case "tool_use":
                    calls.append(self._call(block, where))
                case "redacted_thinking":  # only Claude can read it
                    pass
                case _:
                    raise _wrong_type(block, where, "text, thinking or tool_use")
        channels = without_empty({REASONING: "".join(thoughts)})
        return Message("assistant", "".join(texts), channels=channels, tool_calls=tuple(calls))

    def _call(self, block: Json, where: str) -> ToolCall:
        if "input" not in block:
            raise invalid(f"{where}.input", "is required")
        if (call_id := required(block, "id", str, where)) in self._waiting:
            raise invalid(f"{where}.id", f"is also that of {self._waiting[call_id]}: each tool_use needs its own")
        self._waiting[call_id] = where
        return read_call(call_id, required(block, "name", str, where), block["input"], f"{where}.input")

    def _question(self, blocks: list[Entry]) -> list[Message]:
        """Each result is a message of its own, and what else the user says follows them."""
        results = [self._result(*entry) for entry in blocks if entry[0].get("type") == "tool_result"]
        parts = [part for entry in blocks if entry[0].get("type") != "tool_result" for part in self._parts(*entry)]
        return results if results and not any(parts) else [*results, Message("user", content_of(parts))]

    def _result(self, block: Json, where: str) -> Message:
        refuse_misspellings(block, ("tool_use_id", "content", "is_error"), where)
        if not self._waiting.pop(call_id := required(block, "tool_use_id", str, where), None):
            raise invalid(f"{where}.tool_use_id", "is that of no unanswered tool_use in the message before")
        parts = [part for entry in _blocks(block, "content", where) for part in self._parts(*entry)]
        if optional(block, "is_error", bool, where):  # templates have no place for it but the text
            first = parts.pop(0) if parts and isinstance(parts[0], str) else "the call failed."
            parts.insert(0, first if str(first).lower().startswith("error") else f"Error: {first}")
        return Message("tool", content_of(parts), tool_call_id=call_id)

    def _parts(self, block: Json, where: str) -> list[Part]:
        match block.get("type"):
            case "text":
                return [_text(block, where)]
            case "image":
                return [self._image(required(block, "source", dict, where), f"{where}.source")]
            case "document":
                source = required(block, "source", dict, where)
                return _framed(block, where, ("title", "context"), self._document(source, f"{where}.source"))
            case "search_result":
                texts = [_text(*entry) for entry in _blocks(block, "content", where)]
                return _framed(block, where, ("title", "source"), [*texts])
            case "tool_reference":
                return [self.tools.refer(required(block, "tool_name", str, where), f"{where}.tool_name")]
        raise _wrong_type(block, where, "text, image, document, search_result or tool_result")

    def _document(self, source: Json, where: str) -> list[Part]:
        match source.get("type"):
            case "text":
                return [required(source, "data", str, where)]
            case "content":
                return [part for entry in _blocks(source, "content", where) for part in self._parts(*entry)]
        raise invalid(where, f"must be of the type text or content: send a PDF's text, or images of it {_NO_PDF}")

    def _image(self, source: Json, where: str) -> Image:
        if not self._reads_images:
            raise invalid(where, f"is an image, but the model reads text only: it has no projector {_NO_IMAGE}")
        self._images += 1
        if self._images > MAX_IMAGES:
            raise invalid(where, f"is one image too many: a request takes up to {MAX_IMAGES} {_NO_IMAGE}")
        match source:
            case {"type": "base64", "data": str(data)}:
                return read_image_url(f"data:;base64,{data}", None, where)
            case {"type": "url", "url": str(url)}:
                return read_image_url(url, None, where)
        raise invalid(where, "must be of the type base64, with the image as data: files are not stored")


def _read_turn(turn: Json, where: str) -> Json:
    for key, meant in (("tool_calls", "tool_use blocks"), ("images", "image blocks")):  # as other APIs have them
        if turn.get(key):
            raise misplaced(f"{where}.{key}", f"{meant} in the content")
    return dict(validated(turn, protocol.MessagesTurn, where))


def _blocks(owner: Json, name: str, where: str) -> Iterator[Entry]:
    path = f"{where}.{name}".lstrip(".")
    if isinstance(content := owner.get(name), str):
        return iter([({"type": "text", "text": content}, path)])
    if not isinstance(content, list | None):
        raise invalid(path, "must be a string or a list of blocks")
    return objects(owner, name, where)


def _text(block: Json, where: str) -> str:
    if block.get("type") != "text":
        raise _wrong_type(block, where, "text")
    return str(required(block, "text", str, where))


def _instruction(texts: list[str]) -> list[Message]:
    return [Message("system", text)] if (text := "\n\n".join(filter(None, texts))) else []


def _framed(block: Json, where: str, labels: tuple[str, ...], parts: list[Part]) -> list[Part]:
    """Set off from the user's own words, under what is known of it."""
    if optional(block, "citations", dict, where).get("enabled"):
        raise invalid(f"{where}.citations", "is not supported: ask for quotes in a schema")
    heading = [f"{label}: {text}" for label in labels if (text := optional(block, label, str, where))]
    return [f"<{block['type']}>", *heading, *parts, f"</{block['type']}>"]


def _wrong_type(block: Json, where: str, expected: str) -> InvalidRequest:
    return invalid(f"{where}.type", f"must be {expected} here, not {block.get('type')!r:.40}")
