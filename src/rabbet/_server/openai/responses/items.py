"""The kinds of output item. Each gives the events of its growth, not yet numbered."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from rabbet._core.events import Logprob
from rabbet._json.partial import PartialParser
from rabbet._openai.chunks import write_logprobs
from rabbet._openai.values import Json, without_empty
from rabbet._server.generation.reasoning import encode_reasoning
from rabbet._server.openai.responses.tools import CUSTOM_ARGUMENT, Callee


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


class Item(ABC):
    prefix: str  # of its id
    kind: str  # of its events, which end in ".delta" and ".done"

    def __init__(self, index: int, fields: Json) -> None:
        self.index, self.status = index, "in_progress"
        self.fields = {"id": new_id(self.prefix), **fields}  # those that do not grow
        self.pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @abstractmethod
    def grown(self) -> Json:
        """The fields that hold its text."""

    def whole(self) -> Json:
        return self.fields | self.grown() | {"status": self.status}

    def begin(self) -> list[Json]:
        return [{"type": "output_item.added", "output_index": self.index, "item": self.whole()}]

    def add(self, text: str, **more: Any) -> list[Json]:
        self.pieces.append(text)
        return [self.event(f"{self.kind}.delta", delta=text, **more)]

    def end(self, status: str) -> list[Json]:
        self.status = status
        return [*self.closing(), {"type": "output_item.done", "output_index": self.index, "item": self.whole()}]

    def closing(self) -> list[Json]:
        return [self.event(f"{self.kind}.done", **self.grown())]

    def event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, **fields, "item_id": self.fields["id"], "output_index": self.index}


class _Content(Item):
    """An item whose content is one part, which it gains after it has been announced."""

    def part(self) -> Json:
        return {"type": self.kind, "text": self.text}

    def grown(self) -> Json:
        return {"content": [self.part()] if self.pieces or self.status != "in_progress" else []}

    def begin(self) -> list[Json]:
        return [*super().begin(), self.event("content_part.added", part=self.part())]

    def closing(self) -> list[Json]:
        done = {name: value for name, value in self.part().items() if name in ("text", "logprobs")}
        return [self.event(f"{self.kind}.done", **done), self.event("content_part.done", part=self.part())]

    def event(self, kind: str, **fields: object) -> Json:
        return super().event(kind, content_index=0, **fields)


class Text(_Content):
    prefix, kind = "msg", "output_text"

    def __init__(self, index: int) -> None:
        super().__init__(index, {"type": "message", "role": "assistant"})
        self._logprobs: list[Json] = []

    def add_tokens(self, text: str, logprobs: Sequence[Logprob]) -> list[Json]:
        self._logprobs += (entries := write_logprobs(_without_markup(logprobs, text)))
        return self.add(text, logprobs=entries)

    def part(self) -> Json:
        return super().part() | {"annotations": [], "logprobs": self._logprobs[:]}


class Reasoning(_Content):
    prefix, kind = "rs", "reasoning_text"

    def __init__(self, index: int, encrypted: bool) -> None:
        super().__init__(index, {"type": "reasoning", "summary": []})
        self._encrypted = encrypted

    def grown(self) -> Json:
        encoded = {"encrypted_content": encode_reasoning(self.text)} if self._encrypted and self.pieces else {}
        return super().grown() | encoded


class _FunctionCall(Item):
    prefix, kind = "fc", "function_call_arguments"

    def grown(self) -> Json:
        return {"name": self.fields["name"], "arguments": self.text}


class _CustomCall(Item):
    """Takes the arguments as JSON, and gives the text of their one string."""

    prefix, kind = "ctc", "custom_tool_call_input"

    def __init__(self, index: int, fields: Json) -> None:
        super().__init__(index, fields)
        self._reader = PartialParser()
        self._json = bytearray()
        self._given = 0  # how far into the JSON the text has been passed on

    def add(self, text: str, **more: Any) -> list[Json]:
        self._json += text.encode(errors="replace")
        delta = ""
        for span in self._reader.feed(text):
            if span.path == f"/{CUSTOM_ARGUMENT}":
                start, self._given = max(self._given, span.start + 1), span.end - span.complete  # less the quotes
                delta += json.loads(f'"{self._json[start : self._given].decode()}"')
        return super().add(delta) if delta else []

    def grown(self) -> Json:
        return {"input": self.text}


class _SearchCall(Item):
    """Its arguments are an object, which comes whole."""

    prefix = "tsc"

    def add(self, text: str, **more: Any) -> list[Json]:
        self.pieces.append(text)
        return []

    def closing(self) -> list[Json]:
        return []

    def grown(self) -> Json:
        return {"execution": "client", "arguments": json.loads(self.text) if self.status == "completed" else {}}


_CALLS: dict[str, tuple[type[Item], str]] = {
    "function": (_FunctionCall, "function_call"),
    "custom": (_CustomCall, "custom_tool_call"),
    "tool_search": (_SearchCall, "tool_search_call"),
}


def new_call(index: int, call_id: str, callee: Callee) -> Item:
    names = without_empty({"name": callee.name, "namespace": callee.namespace})
    item, kind = _CALLS[callee.kind]
    return item(index, {"type": kind, "call_id": call_id, **names})


def _without_markup(logprobs: Sequence[Logprob], text: str) -> list[Logprob]:
    """An event also carries the tokens before it that gave none, such as those that close the reasoning."""
    start = b"".join(token.bytes for token in logprobs).rfind(text.encode(errors="replace"))
    ends = accumulate(len(token.bytes) for token in logprobs)
    return [token for token, end in zip(logprobs, ends, strict=True) if end > start]
