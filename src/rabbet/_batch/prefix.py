"""Tells what all rows of a job share from what is a row's own. Only the former may go into the prefix cache."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import takewhile

from rabbet._backends.backend import Turn
from rabbet._backends.local.backend import LocalBackend
from rabbet._batch.index import Entry, Results
from rabbet._batch.settings import Settings
from rabbet._batch.source import PromptTemplate, Row
from rabbet._core.messages import Message
from rabbet._engine.kv.prefix_files import PrefixFiles

Ask = Callable[[Iterable[tuple[Entry, Row]]], Results]

# The fields of a request that reach its prompt only as messages, or not at all. Others may hold a schema or tools.
_MESSAGES = ("messages", "input", "system", "instructions")
_NOT_SHOWN = ("max_tokens", "max_completion_tokens", "max_output_tokens", "temperature", "seed", "user", "metadata")
_LONG_TAIL = 400  # characters


class SharedText:
    """The job's system message, its prompt template up to the first field, and the messages that every row has."""

    def __init__(self, settings: Settings) -> None:
        template = PromptTemplate(settings.prompt or "")
        self._head, *self._tail = template.fill(dict.fromkeys(template.fields, "\0")).split("\0")
        self._system = settings.system
        self._common: set[str] | None = None  # the strings that every row has
        self._rows_differ = False  # until they do, those strings are one row's own
        self._fields: str | None = None  # of the first request, besides its messages
        self._fields_differ = False

    def advice(self) -> list[str]:
        """rabbet does not reorder a template itself, since that changes answers."""
        size = sum(map(len, self._tail))
        cause = f"The prompt has {size:,} characters after its first field, which the model reads again for each row"
        return [f"{cause}. What comes before that field is read only once"] * (size >= _LONG_TAIL)

    def add(self, row: Row) -> None:
        if row.problem:
            return
        if row.request:
            body = json.loads(row.request[1])
            strings = set(_strings([body.get(name) for name in _MESSAGES]))
            others = {name: value for name, value in body.items() if name not in _MESSAGES + _NOT_SHOWN}
            fields = json.dumps([row.request[0], others], sort_keys=True)
            self._fields = self._fields or fields
            self._fields_differ |= fields != self._fields
        else:
            strings = {text for message in row.messages for text in (message.text, message.name) if text}
        self._rows_differ |= self._common not in (None, strings)
        self._common = strings if self._common is None else self._common & strings

    def messages(self, turn: Turn) -> tuple[Message, ...]:
        """The turn's, as far as all rows have them, and then how the next begins if it is the user's."""
        if not turn.messages or (self._fields and (self._fields_differ or not self._rows_differ)):
            return ()
        asked = max((index for index, message in enumerate(turn.messages) if message.role == "user"), default=0)
        shared = tuple(takewhile(self._is_shared, turn.messages[:asked]))
        return *shared, Message("user", self._head, preamble=turn.messages[len(shared)].preamble)

    def _is_shared(self, message: Message) -> bool:
        if message == Message("system", self._system or ""):
            return True
        is_plain = message == Message(message.role, message.text, name=message.name)
        return (
            is_plain and self._rows_differ and {message.text, message.name or message.text} <= (self._common or set())
        )


def with_prefix_cache(
    ask: Ask, backend: LocalBackend, files: PrefixFiles, shared: SharedText, note: Callable[[str], None]
) -> Ask:
    """Saves the prefix with the first answer, so that a job that is killed has it too."""

    def asking(rows: Iterable[tuple[Entry, Row]]) -> Results:
        with backend.caching_prefixes(files, shared.messages) as cache, closing(ask(rows)) as results:
            for result in results:
                yield result
                for tokens in cache.save():
                    saved = f"The {tokens:,} tokens that all rows begin with are cached in {files.folder}"
                    note(f"{saved}, which you may delete. --no-prefix-cache turns that off")

    return asking


def _strings(value: object) -> Iterator[str]:
    """Of JSON data, at any depth."""
    waiting = [value]
    while waiting:
        match waiting.pop():
            case str(text):
                yield text
            case list(items):
                waiting += items
            case dict(fields):
                waiting += fields.values()
