"""Keeps the KV state of what a job's prompts begin with on disk, so that the next run need not prefill it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from rabbet._backends.backend import Turn
from rabbet._backends.local.prompt import PromptBuilder, TokenizedPrompt
from rabbet._core.errors import RabbetError, TemplateError
from rabbet._core.messages import Message
from rabbet._engine.kv.prefix_files import PrefixFiles, prefix_key
from rabbet._engine.scheduler import Engine

# The messages that a turn has in common with the job's others. The last is a user's, and only its beginning.
SharedMessages = Callable[[Turn], tuple[Message, ...]]

_MIN_TOKENS = 64  # fewer are not worth a file


@dataclass(frozen=True)
class _Prefix:
    tokens: list[int]
    scope: tuple[str | None, str | None]  # the salt and the adapter
    key: str

    @property
    def prompt(self) -> list[int]:
        """One for which the cache gives exactly the prefix, since it never covers a prompt's last token."""
        return [*self.tokens, 0]


class PrefixCache:
    """For one job. Its turns have the same tools and options, and few schemas: a document's parts have their own."""

    def __init__(self, engine: Engine, files: PrefixFiles, shared: SharedMessages) -> None:
        self._engine = engine
        self._files = files
        self._shared = shared
        self._prefixes: dict[tuple[int, str], _Prefix] = {}
        self._latest: _Prefix | None = None
        self._unsaved: dict[str, _Prefix] = {}
        self._settled: set[str] = set()  # the keys that have a file, or can get none
        self._lock = threading.Lock()

    def restore(self, builder: PromptBuilder, prompt: TokenizedPrompt) -> list[int]:
        """Puts the prompt's prefix in the KV cache, if a file has it. Returns where the prompt needs checkpoints."""
        if not (prompt.turn.options.cache_prompt and (shared := self._shared(prompt.turn))):
            return []
        with self._lock:
            if (kind := (len(shared), shared[-1].preamble)) not in self._prefixes:
                self._prefixes[kind] = self._prefix_of(builder, prompt, shared)
            prefix = self._prefixes[kind]
            if prefix is not self._latest and len(prefix.tokens) >= _MIN_TOKENS:
                self._load(prefix)  # also after turns with another prefix, which may have evicted it
            self._latest = prefix
        return [len(prefix.tokens)]

    def save(self) -> Iterator[int]:
        """Writes the prefixes that had no file and are prefilled by now. Yields the length of each."""
        for prefix in self._unsaved.copy().values():
            with suppress(RabbetError):  # whatever is wrong with the model, the rows will tell
                if self._is_cached(prefix):
                    with self._lock:
                        self._settled.add(self._unsaved.pop(prefix.key).key)
                    snapshot = self._engine.snapshot(prefix.prompt, *prefix.scope)
                    if snapshot and snapshot.tokens == prefix.tokens and self._files.write(prefix.key, snapshot):
                        yield len(prefix.tokens)

    def _prefix_of(self, builder: PromptBuilder, prompt: TokenizedPrompt, shared: tuple[Message, ...]) -> _Prefix:
        """Its tokens are also those of prompts that were made without any row, so none of them is a row's own."""
        options, tokens = prompt.turn.options, []
        with suppress(TemplateError):  # as for two user messages in a row
            tokens = prompt.tokens[: builder.shared_length(prompt, replace(prompt.turn, messages=shared))]
        key = prefix_key(self._engine.fingerprints[options.adapter], options.cache_salt, tokens)
        return _Prefix(tokens, (options.cache_salt, options.adapter), key)

    def _load(self, prefix: _Prefix) -> None:
        if prefix.key in self._settled and self._is_cached(prefix):
            return
        if snapshot := self._files.read(prefix.key):
            self._engine.adopt(snapshot, *prefix.scope)
            self._settled.add(prefix.key)
        elif prefix.key not in self._settled:
            self._unsaved[prefix.key] = prefix

    def _is_cached(self, prefix: _Prefix) -> bool:
        return self._engine.cached_length(prefix.prompt, *prefix.scope) == len(prefix.tokens)
