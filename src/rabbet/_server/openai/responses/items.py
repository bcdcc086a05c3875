"""The kinds of output item. Each gives the events of its growth, less their number and the item's index."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate

from rabbet._core.events import Logprob
from rabbet._json.partial import PartialParser
from rabbet._openai.chunks import write_logprobs
from rabbet._openai.values import Json, without_empty
from rabbet._server.openai.responses.inputs import encode_reasoning
from rabbet._server.openai.responses.tools import CUSTOM_ARGUMENT, Callee


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


class Item(ABC):
    prefix: str  # of its id

    def __init__(self) -> None:
        self.id, self.status = new_id(self.prefix), "in_progress"
        self.extras: Json = {}
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def whole(self) -> Json:
        return {"id": self.id, "status": self.status} | self._fields() | self.extras

    def begin(self) -> list[Json]:
        return []

    def add(self, text: str, logprobs: Sequence[Logprob]) -> list[Json]:
        self._pieces.append(text)
        return self._delta(text)

    def end(self) -> list[Json]:
        return []

    def _delta(self, text: str) -> list[Json]:
        return []

    @abstractmethod
    def _fields(self) -> Json: ...


class _TextItem(Item):
    """An item whose content is one part, which it gains as it begins."""

    _begun = False

    def begin(self) -> list[Json]:
        self._begun = True
        return [_in_part("content_part.added", part=self._part())]

    def _content(self) -> list[Json]:
        return [self._part()] if self._begun else []

    @abstractmethod
    def _part(self) -> Json: ...


class Text(_TextItem):
    prefix = "msg"

    def __init__(self) -> None:
        super().__init__()
        self._logprobs: list[Json] = []

    def add(self, text: str, logprobs: Sequence[Logprob]) -> list[Json]:
        self._pieces.append(text)
        self._logprobs += (entries := write_logprobs(_without_markup(logprobs, text)))
        return [_in_part("output_text.delta", delta=text, logprobs=entries)]

    def end(self) -> list[Json]:
        done = _in_part("output_text.done", text=self.text, logprobs=self._logprobs)
        return [done, _in_part("content_part.done", part=self._part())]

    def _part(self) -> Json:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": self._logprobs[:]}

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content()}


class Reasoning(_TextItem):
    prefix = "rs"

    def __init__(self, *, encrypted: bool) -> None:
        super().__init__()
        self._encrypted = encrypted

    def end(self) -> list[Json]:
        return [_in_part("reasoning_text.done", text=self.text), _in_part("content_part.done", part=self._part())]

    def _delta(self, text: str) -> list[Json]:
        return [_in_part("reasoning_text.delta", delta=text)]

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": self.text}

    def _fields(self) -> Json:
        encoded = {"encrypted_content": encode_reasoning(self.text)} if self._encrypted and self._pieces else {}
        return {"type": "reasoning", "summary": [], "content": self._content()} | encoded


class Call(Item):
    def __init__(self, call_id: str, callee: Callee) -> None:
        super().__init__()
        self._header = {"call_id": call_id} | without_empty({"name": callee.name, "namespace": callee.namespace})


class FunctionCall(Call):
    prefix = "fc"

    def end(self) -> list[Json]:
        return [{"type": "function_call_arguments.done", "name": self._header["name"], "arguments": self.text}]

    def _delta(self, text: str) -> list[Json]:
        return [{"type": "function_call_arguments.delta", "delta": text}]

    def _fields(self) -> Json:
        return {"type": "function_call", **self._header, "arguments": self.text}


class CustomCall(Call):
    """Takes the arguments as JSON, and gives the text of their one string."""

    prefix = "ctc"

    def __init__(self, call_id: str, callee: Callee) -> None:
        super().__init__(call_id, callee)
        self._reader = PartialParser()
        self._json = bytearray()
        self._given = 0  # how far into the JSON the text has been passed on

    def add(self, text: str, logprobs: Sequence[Logprob]) -> list[Json]:
        self._json += text.encode(errors="replace")
        delta = ""
        for span in self._reader.feed(text):
            if span.path == f"/{CUSTOM_ARGUMENT}":
                start, self._given = max(self._given, span.start + 1), span.end - span.complete  # less the quotes
                delta += json.loads(f'"{self._json[start : self._given].decode()}"')
        self._pieces.append(delta)
        return [{"type": "custom_tool_call_input.delta", "delta": delta}] if delta else []

    def end(self) -> list[Json]:
        return [{"type": "custom_tool_call_input.done", "input": self.text}]

    def _fields(self) -> Json:
        return {"type": "custom_tool_call", **self._header, "input": self.text}


class SearchCall(Call):
    """Its arguments are an object, which comes whole."""

    prefix = "tsc"

    def _fields(self) -> Json:
        arguments = json.loads(self.text) if self.status == "completed" else {}
        return {"type": "tool_search_call", **self._header, "execution": "client", "arguments": arguments}


CALLS: dict[str, type[Call]] = {"function": FunctionCall, "custom": CustomCall, "tool_search": SearchCall}


def _without_markup(logprobs: Sequence[Logprob], text: str) -> list[Logprob]:
    """An event also carries the tokens before it that gave none, such as those that close the reasoning."""
    start = b"".join(token.bytes for token in logprobs).rfind(text.encode(errors="replace"))
    ends = accumulate(len(token.bytes) for token in logprobs)
    return [token for token, end in zip(logprobs, ends, strict=True) if end > start]


def _in_part(kind: str, **fields: object) -> Json:
    return {"type": kind, "content_index": 0, **fields}
