"""A loaded model."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypeForm

from rabbet._backends.backend import Backend, RawText, Turn
from rabbet._chat.chat import Chat
from rabbet._chat.encoding import Ranked, aencode, embedding_inputs, encode, ranking, reranking_inputs
from rabbet._chat.history import system_message, with_declared_order
from rabbet._chat.reply import Reply, SchemaOf, T
from rabbet._chat.settings import ChatSettings
from rabbet._chat.storage import read_chat
from rabbet._chat.stream import Stream
from rabbet._chat.tools import Approve, Toolbox, ToolSource
from rabbet._chat.turn_loop import TurnLoop
from rabbet._core.arguments import AnswerArguments, CompleteArguments, InputType, Overflow, check_flag
from rabbet._core.errors import InvalidRequest, Unsupported
from rabbet._core.messages import Channel, Message
from rabbet._core.options import CompletionOptions, Options, refuse_unknown
from rabbet._core.salt import salted
from rabbet._openai.messages import from_openai
from rabbet._schemas.schema import compile_schema


class Model:
    """A loaded model, as `rabbet.load` returns it. Any number of chats and threads can share it.

    Use it in a `with` block, or call `close`, to free its memory.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @property
    def capabilities(self) -> dict[str, Any]:
        """What the model, or the server that has it, is taken to be able to do."""
        return asdict(self.backend.capabilities)

    def chat(
        self,
        *,
        system: str | None = None,
        messages: Iterable[Mapping[str, Any] | Message] = (),
        tools: Iterable[ToolSource] | None = None,
        approve: Approve | None = None,
        channels: Iterable[Channel] = (),
        overflow: Overflow = "error",
        now: datetime | None = None,
        **options: Unpack[AnswerArguments],
    ) -> Chat:
        """Starts a conversation.

        Args:
            system: The system message.
            messages: The history so far, as `Message`s or in OpenAI's format.
            tools: Python functions, which rabbet runs, or OpenAI tool objects, whose calls are handed back to you.
            approve: Asked before each function runs. Anything but `True` denies the call, and a string says why.
            channels: Parts of a reply to stream apart from its text.
            overflow: What happens when the conversation outgrows the context.
            now: The date that the chat template sees.
            **options: Defaults for every turn, such as `temperature`, `thinking` and `cache_salt`.
        """
        self.backend.capabilities.require("chat")
        if now is not None and self.backend.capabilities.server:
            raise Unsupported("now is for a model on this machine: a server fills in its template's date itself")
        history = system_message(system) + from_openai(messages)
        settings = ChatSettings(channels=tuple(channels), overflow=overflow, now=now).checked().with_defaults(options)
        with salted(settings.cache_salt):
            toolbox = Toolbox.of(tools, approve)
        return Chat(self.backend, with_declared_order(history, toolbox.tools), replace(settings, toolbox=toolbox))

    def load_chat(
        self,
        path: str | os.PathLike[str],
        *,
        tools: Iterable[ToolSource] | None = None,
        approve: Approve | None = None,
        **options: Unpack[AnswerArguments],
    ) -> Chat:
        """Opens what `Chat.save` wrote, with this model or any other. The file holds no tools: give them again.

        An option replaces the saved default of that name, and `None` removes it.
        """
        self.backend.capabilities.require("chat")
        messages, settings = read_chat(Path(path), self.backend, options)
        with salted(settings.cache_salt):
            toolbox = Toolbox.of(tools, approve)
        return Chat(self.backend, messages, replace(settings, toolbox=toolbox))

    @overload
    def complete(self, text: str, *, schema: SchemaOf[T] = None, **options: Unpack[CompleteArguments]) -> Reply[T]: ...
    @overload
    def complete(self, text: str, *, schema: TypeForm[T], **options: Unpack[CompleteArguments]) -> Reply[T]: ...
    @overload
    def complete(self, text: str, *, schema: object = None, **options: Unpack[CompleteArguments]) -> Reply: ...
    def complete(self, text: str, *, schema: object = None, **options: Unpack[CompleteArguments]) -> Reply:
        """Continues a text as it is, with no chat template."""
        return self.stream_completion(text, schema=schema, **options).reply

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        input_type: InputType | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> NDArray[np.float32]:
        """With an embedding model, gives a row for each text, or one vector for a string.

        Args:
            texts: Any number of them. They are batched.
            input_type: `"query"` or `"document"`, for a model that has a prompt for each.
            dimensions: How many of each vector's first values to keep.
            truncate: Whether a text that is too long loses its end. Otherwise it raises `ContextOverflow`.
        """
        rows = encode(self.backend, embedding_inputs(texts, input_type, dimensions, truncate)).rows
        return rows[0] if isinstance(texts, str) else rows

    async def aembed(
        self,
        texts: str | Iterable[str],
        *,
        input_type: InputType | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> NDArray[np.float32]:
        """`embed`, for `await`."""
        rows = (await aencode(self.backend, embedding_inputs(texts, input_type, dimensions, truncate))).rows
        return rows[0] if isinstance(texts, str) else rows

    def rerank(
        self, query: str, documents: Iterable[str], *, top_n: int | None = None, truncate: bool = False
    ) -> list[Ranked]:
        """With a reranker, sorts documents by their relevance to the query, the best first.

        Args:
            query: What is looked for.
            documents: The texts to score.
            top_n: How many to return, if not all.
            truncate: Whether a pair that is too long is cut. Otherwise it raises `ContextOverflow`.
        """
        inputs = reranking_inputs(query, documents, top_n, truncate)
        return ranking(inputs, encode(self.backend, inputs), top_n)

    async def arerank(
        self, query: str, documents: Iterable[str], *, top_n: int | None = None, truncate: bool = False
    ) -> list[Ranked]:
        """`rerank`, for `await`."""
        inputs = reranking_inputs(query, documents, top_n, truncate)
        return ranking(inputs, await aencode(self.backend, inputs), top_n)

    def close(self) -> None:
        """Ends the replies under way and frees the model's memory, or its connections."""
        self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stream_completion(self, text: str, *, schema: object = None, **options: Unpack[CompleteArguments]) -> Stream:
        self.backend.capabilities.require("chat")
        if not isinstance(text, str):
            raise InvalidRequest(f"the text must be a string, not {type(text).__name__}", "text")
        if (parse_special := options.pop("parse_special", None)) is not None:
            check_flag("parse_special", parse_special)
        refuse_unknown(options, CompletionOptions)
        checked = Options.of(options)
        with salted(checked.cache_salt):
            compiled = compile_schema(schema)
        turn = Turn(raw=RawText(text, parse_special), now=datetime.now(), options=checked, schema=compiled)
        return Stream(TurnLoop(self.backend, turn, Toolbox(), 0))
