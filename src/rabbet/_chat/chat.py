"""`Chat`: where a turn begins. Its arguments are checked and become a `Turn`, which a `TurnLoop` takes to a reply."""

import os
import threading
import weakref
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import takewhile
from pathlib import Path
from types import MappingProxyType
from typing import Any, BinaryIO, Unpack, overload

from typing_extensions import TypeForm

from rabbet._backends.backend import Backend, Turn
from rabbet._backends.overflow import is_instruction
from rabbet._chat.extract import Extraction, Extractor, after_prompt
from rabbet._chat.history import pending_calls, pending_results, system_message, user_message
from rabbet._chat.map import Row, RowPool, map_rows
from rabbet._chat.reply import Reply, SchemaOf, T
from rabbet._chat.results import Results
from rabbet._chat.retry import can_enforce, with_schema_prompt
from rabbet._chat.scoring import SCORING_OPTIONS, score_labels
from rabbet._chat.settings import ChatSettings
from rabbet._chat.storage import write_chat
from rabbet._chat.stream import Stream
from rabbet._chat.tools import Toolbox, ToolSource, result_of
from rabbet._chat.turn_loop import TurnLoop
from rabbet._core.arguments import AnswerArguments, SendArguments
from rabbet._core.errors import InvalidRequest, RabbetError
from rabbet._core.messages import Message
from rabbet._core.options import Options
from rabbet._core.salt import salted
from rabbet._documents.document import Document
from rabbet._documents.read import read_document
from rabbet._openai.messages import to_openai
from rabbet._schemas.schema import Schema, compile_schema

Rows = Iterable[Row] | AsyncIterable[Row]


class Chat:
    """A conversation and its history, as `Model.chat` returns it.

    A chat writes one reply at a time. Different chats can be answered at once.
    """

    def __init__(self, backend: Backend, messages: Sequence[Message], settings: ChatSettings) -> None:
        self._backend = backend
        self._messages = list(messages)
        self.settings = settings
        self._options: Options | None = None  # the last turn's, which can shape the whole prompt
        self._loop: weakref.ref[TurnLoop] | None = None  # weak, so that a dropped stream frees the chat
        self._lock = threading.Lock()

    @property
    def messages(self) -> list[Message]:
        """A copy of the history."""
        return self._messages[:]

    @property
    def system(self) -> str | None:
        """The system message that the history begins with. Assign to change it, or `None` to remove it."""
        return next((message.text for message in self._messages[:1] if is_instruction(message)), None)

    @system.setter
    def system(self, text: str | None) -> None:
        with self._while_idle():
            self._messages = [*system_message(text), *self._messages[self.system is not None :]]

    @property
    def tools(self) -> Sequence[ToolSource]:
        """The tools, as they were given. Assign a list to change them between turns."""
        return self.settings.toolbox.sources

    @tools.setter
    def tools(self, tools: Sequence[ToolSource]) -> None:
        with salted(self.settings.cache_salt):
            toolbox = Toolbox.of(tools, self.settings.toolbox.approve)
        with self._while_idle():
            self.settings = replace(self.settings, toolbox=toolbox)

    @property
    def options(self) -> Mapping[str, Any]:
        """The default options of every turn. Assign a dict to replace them all."""
        return MappingProxyType(self.settings.defaults)

    @options.setter
    def options(self, options: Mapping[str, Any]) -> None:
        if not isinstance(options, Mapping):
            raise InvalidRequest("options must map the names of options to their values", "options")
        with self._while_idle():
            self.settings = self.settings.with_defaults(options)

    @overload
    def send(
        self, text: str | None = None, *, schema: SchemaOf[T] = None, **options: Unpack[SendArguments]
    ) -> Reply[T]: ...
    @overload
    def send(self, text: str | None = None, *, schema: TypeForm[T], **options: Unpack[SendArguments]) -> Reply[T]: ...
    @overload
    def send(self, text: str | None = None, *, schema: object = None, **options: Unpack[SendArguments]) -> Reply: ...
    def send(self, text: str | None = None, *, schema: object = None, **options: Unpack[SendArguments]) -> Reply:
        """Adds a user message and waits for the reply.

        Args:
            text: The message. With none, the model answers the history as it stands.
            schema: What the answer must fit: a Pydantic model or another type, a JSON Schema, or a file that holds one.
            **options: Such as `max_tokens`, `temperature` and `images`. `None` stands for the chat's default.
        """
        return self.stream(text, schema=schema, **options).reply

    @overload
    async def asend(
        self, text: str | None = None, *, schema: SchemaOf[T] = None, **options: Unpack[SendArguments]
    ) -> Reply[T]: ...
    @overload
    async def asend(
        self, text: str | None = None, *, schema: TypeForm[T], **options: Unpack[SendArguments]
    ) -> Reply[T]: ...
    @overload
    async def asend(
        self, text: str | None = None, *, schema: object = None, **options: Unpack[SendArguments]
    ) -> Reply: ...
    async def asend(self, text: str | None = None, *, schema: object = None, **options: Unpack[SendArguments]) -> Reply:
        """Like `send`, without blocking the event loop."""
        stream = self.stream(text, schema=schema, **options)
        async for _ in stream.reply_only():
            pass
        return stream.reply

    @overload
    def stream(
        self, text: str | None = None, *, schema: SchemaOf[T] = None, **options: Unpack[SendArguments]
    ) -> Stream[T]: ...
    @overload
    def stream(
        self, text: str | None = None, *, schema: TypeForm[T], **options: Unpack[SendArguments]
    ) -> Stream[T]: ...
    @overload
    def stream(self, text: str | None = None, *, schema: object = None, **options: Unpack[SendArguments]) -> Stream: ...
    def stream(self, text: str | None = None, *, schema: object = None, **options: Unpack[SendArguments]) -> Stream:
        """Like `send`, but returns at once with a stream of the reply's events."""
        added, results = user_message(text, options.pop("images", None)), options.pop("tool_results", None)
        if results and options.get("tool_choice") is None and self.options.get("tool_choice") != "none":
            options["tool_choice"] = "auto"  # under a default that demands a call, the model could never answer
        compiled, checked = self._check_arguments(schema, options)
        with self._while_idle():
            return self._start(self._messages, results, added, compiled, checked)

    def _check_arguments(self, schema: object, arguments: Mapping[str, Any]) -> tuple[Schema | None, Options]:
        options = self.settings.options(arguments, has_schema=schema is not None)
        with salted(options.cache_salt):
            return None if schema is None else compile_schema(schema), options

    def _start(
        self, known: list[Message], results: object, added: list[Message], schema: Schema | None, options: Options
    ) -> Stream:
        """Answers the `known` history, then the `results` of its calls, then the `added` messages."""
        if not known and not added:
            raise InvalidRequest("there is no message to answer", "messages")
        self.settings = self._current_settings()
        turn = self._turn(self._extended(known, results, added), schema, options)
        loop = TurnLoop(self._backend, turn, self.settings.toolbox, len(known), self._commit)
        # The salt stays, since later prompts hold this one's text.
        self.settings = replace(self.settings, pinned_now=turn.now, cache_salt=options.cache_salt)
        self._options, self._loop = options, weakref.ref(loop)
        return Stream(loop)

    def _current_settings(self) -> ChatSettings:
        """MCP servers may have changed their tools."""
        with salted(self.settings.cache_salt):
            return replace(self.settings, toolbox=self.settings.toolbox.current())

    def _extended(self, known: list[Message], results: object, added: list[Message]) -> list[Message]:
        return [*known, *pending_results(known, results, self.settings.toolbox, moves_on=bool(added)), *added]

    def _turn(self, messages: list[Message], schema: Schema | None, options: Options) -> Turn:
        if schema and (options.include_schema_in_prompt or not can_enforce(options, self._backend.capabilities)):
            messages = with_schema_prompt(schema, messages)
        settings = self.settings
        return Turn(
            messages=tuple(messages),
            now=settings.now or settings.pinned_now or _this_hour(),
            options=options,
            schema=schema,
            channels=settings.channels,
            tools=settings.toolbox.tools,
            overflow=settings.overflow,
        )

    @overload
    def regenerate(self, *, schema: SchemaOf[T] = None, **options: Unpack[AnswerArguments]) -> Reply[T]: ...
    @overload
    def regenerate(self, *, schema: TypeForm[T], **options: Unpack[AnswerArguments]) -> Reply[T]: ...
    @overload
    def regenerate(self, *, schema: object = None, **options: Unpack[AnswerArguments]) -> Reply: ...
    def regenerate(self, *, schema: object = None, **options: Unpack[AnswerArguments]) -> Reply:
        """Answers the last user message again, with these options. The old reply stays if the new one fails."""
        return self.stream_again(schema=schema, **options).reply

    def stream_again(self, *, schema: object = None, **options: Unpack[AnswerArguments]) -> Stream:
        compiled, checked = self._check_arguments(schema, options)
        with self._while_idle():
            asked = _last_user(self._messages)
            known = [] if asked is None else [*self._messages[:asked], replace(self._messages[asked], preamble="")]
            return self._start(known, None, [], compiled, checked)

    @overload
    def map(self, rows: Rows, *, schema: SchemaOf[T] = None, **options: Unpack[AnswerArguments]) -> Results[T]: ...
    @overload
    def map(self, rows: Rows, *, schema: TypeForm[T], **options: Unpack[AnswerArguments]) -> Results[T]: ...
    @overload
    def map(self, rows: Rows, *, schema: object = None, **options: Unpack[AnswerArguments]) -> Results: ...
    def map(self, rows: Rows, *, schema: object = None, **options: Unpack[AnswerArguments]) -> Results:
        """Answers each row as the next message of this chat, which stays as it is. Yields ids with replies or errors.

        Results come as they are ready, under `for` or `async for`. A failure that is no row's fault is raised.
        """
        if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable | AsyncIterable):
            raise InvalidRequest(f"rows must be a list or an iterator of rows, not {type(rows).__name__}", "rows")
        compiled, checked = self._check_arguments(schema, options)
        checked.check_constraint(has_schema=compiled is not None)
        with self._while_idle():
            settings = replace(self._current_settings(), pinned_now=self.settings.pinned_now or _this_hour())
            shared = Chat(self._backend, known := self._messages, settings)

        def turn_of(added: list[Message]) -> Turn:
            return replace(shared._turn(shared._extended(known, None, added), compiled, checked), in_batch=True)

        answer = partial(map_rows, turn_of, self._backend, settings.toolbox, len(known))
        return Results(rows, answer, RowPool(self._backend.capabilities.slots))

    @overload
    def extract(
        self,
        document: Document | str | os.PathLike[str],
        *,
        schema: SchemaOf[T],
        prompt: str | None = None,
        part_size: int | None = None,
        skip_scans: bool = False,
        **options: Unpack[AnswerArguments],
    ) -> Extraction[T]: ...
    @overload
    def extract(
        self,
        document: Document | str | os.PathLike[str],
        *,
        schema: TypeForm[T],
        prompt: str | None = None,
        part_size: int | None = None,
        skip_scans: bool = False,
        **options: Unpack[AnswerArguments],
    ) -> Extraction[T]: ...
    @overload
    def extract(
        self,
        document: Document | str | os.PathLike[str],
        *,
        schema: object,
        prompt: str | None = None,
        part_size: int | None = None,
        skip_scans: bool = False,
        **options: Unpack[AnswerArguments],
    ) -> Extraction: ...
    def extract(
        self,
        document: Document | str | os.PathLike[str],
        *,
        schema: object,
        prompt: str | None = None,
        part_size: int | None = None,
        skip_scans: bool = False,
        **options: Unpack[AnswerArguments],
    ) -> Extraction:
        """Takes one value from a document of any length, in parts if it must. The chat stays as it is.

        Args:
            document: A path, or a `Document`.
            schema: What the value must fit.
            prompt: Comes before the text, and before each part of it.
            part_size: The most characters in a part. By default, what the context has room for.
            skip_scans: Leave out the pages that have no text.
            **options: As for `send`. They apply to each part.
        """
        extractor, ask = self.extractor(schema, options, part_size, skip_scans), after_prompt(prompt)
        return extractor.extract(document if isinstance(document, Document) else read_document(document), ask)

    def extractor(
        self, schema: object, options: Mapping[str, Any], part_size: int | None, skip_scans: bool
    ) -> Extractor:
        compiled, checked = self._check_arguments(schema, options)
        fork = self.fork()
        fork.settings = replace(self.settings, overflow="error")  # a window must not slide past any of the document
        return Extractor(fork, self._backend.capabilities, compiled, options, checked, part_size, skip_scans)

    def count_tokens(self, text: str | None = None, *, schema: object = None, **options: Unpack[SendArguments]) -> int:
        """The length of the prompt that `send` would make of the same arguments, before anything is dropped."""
        added, results = user_message(text, options.pop("images", None)), options.pop("tool_results", None)
        messages = self._messages
        if added or results is not None:
            messages = self._extended(messages, results, added)
        messages = _with_blank_results(messages)
        if not messages:
            return 0
        turn = self._turn(messages, *self._check_arguments(schema, options))
        turn = replace(turn, tools=self._current_settings().toolbox.tools)
        with salted(turn.options.cache_salt):
            return self._backend.count_tokens(turn)

    def score(
        self,
        text: str | None = None,
        *,
        choices: Iterable[str],
        images: Sequence[str | os.PathLike[str] | bytes] | None = None,
        cache_salt: str | None = None,
    ) -> dict[str, float]:
        """The probability of each label as the whole reply, given that it is one of them. The history is unchanged."""
        scoring = replace(self.settings, defaults={k: v for k, v in self.options.items() if k in SCORING_OPTIONS})
        options = scoring.options({"thinking": False, "cache_salt": cache_salt}, has_schema=False)
        turn = self._turn([*self._messages, *user_message(text, images)], None, options)
        with salted(turn.options.cache_salt):
            return score_labels(self._backend, turn, choices)

    def to_openai(self) -> list[dict[str, Any]]:
        """The history in OpenAI's format."""
        return [to_openai(message) for message in self._messages]

    def fork(self) -> "Chat":
        """A chat with the same history, tools and options, which goes its own way. What both have read is shared."""
        fork = Chat(self._backend, self._messages, self.settings)
        fork._options = self._options
        return fork

    def undo(self) -> list[Message]:
        """Removes the last user message and all that follows it, and returns them."""
        with self._while_idle():
            cut = _last_user(self._messages)
            removed = [] if cut is None else self._messages[cut:]
            self._messages = self._messages[:cut]
            return removed

    def reset(self) -> None:
        """Removes all but the system messages that the chat began with."""
        with self._while_idle():
            self._messages = list(takewhile(is_instruction, self._messages))
            self.settings = replace(self.settings, pinned_now=None)

    def save(self, path: str | os.PathLike[str], *, cache: bool = True) -> None:
        """Writes the chat to a file, for `Model.load_chat`. With `cache`, loading it need not reread the prompt."""
        messages = self._messages
        write_cache = partial(self._write_cache, messages if cache else [])
        write_chat(Path(path), messages, self.settings, self._backend, write_cache)

    def _commit(self, messages: Sequence[Message]) -> None:
        self._messages = list(messages)

    def _write_cache(self, messages: list[Message], file: BinaryIO) -> None:
        if messages := _with_blank_results(messages):
            following = [Message("user", "?")] if messages[-1].role == "assistant" else []
            options = self._options or self.settings.options({}, has_schema=False)
            options = options.replace(cache_salt=self.settings.cache_salt)
            try:
                with salted(options.cache_salt):
                    self._backend.write_cache(self._turn([*messages, *following], None, options), file)
            except RabbetError:
                return  # the messages are worth saving even if the model is closed, or could not answer them

    @contextmanager
    def _while_idle(self) -> Iterator[None]:
        with self._lock:
            if self._loop and (loop := self._loop()) and not loop.history.closed:
                if loop.history.running:
                    raise InvalidRequest("a tool of this chat is still running: wait for its result")
                raise InvalidRequest("this chat is still writing a reply: read its stream to the end, or cancel it")
            yield


def _this_hour() -> datetime:
    """A client that sends its history back begins a chat each time, and a finer clock would change every prompt."""
    return datetime.now().replace(minute=0, second=0, microsecond=0)


def _with_blank_results(messages: list[Message]) -> list[Message]:
    """A history that can be made a prompt, although its last calls have no results yet."""
    return [*messages, *(result_of(call, "") for call in pending_calls(messages))]


def _last_user(messages: Sequence[Message]) -> int | None:
    return next((index for index in reversed(range(len(messages))) if messages[index].role == "user"), None)
