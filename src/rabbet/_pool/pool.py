"""`rabbet.ModelPool`"""

import asyncio
import logging
import os
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

from rabbet._chat.model import Model
from rabbet._core.arguments import check_count
from rabbet._core.errors import BackendError, InvalidRequest, ModelError
from rabbet._core.options import LoadOptions
from rabbet._dialects.loading import read_dialect
from rabbet._models import catalog
from rabbet._models.adapters import check_adapters
from rabbet._models.draft import check_draft
from rabbet._models.files import LocalModel
from rabbet._models.names import shown_name
from rabbet._models.resolve import resolve
from rabbet._pool.members import FOR_ONE_MODEL, Member, ReadyMember, StoredMember
from rabbet._pool.scheduler import Lease, Scheduler
from rabbet._templates.loading import read_templates

if TYPE_CHECKING:
    from rabbet._runtimes.llama_cpp.shares import Budget, Share

Source = str | os.PathLike[str]

_HELD: ContextVar[tuple[Lease, ...]] = ContextVar("leases", default=())  # by this thread or task
_logger = logging.getLogger("rabbet.pool")


class ModelPool:
    """Several models in one memory budget. Any number of threads and tasks can share it.

    A model is loaded on first use, and the least recently used idle one is unloaded when another needs its memory.

    Args:
        models: Names of models, as for `load`, or a mapping from names of your own to those. In a mapping, a value can
            also be a loaded `Model`, or a dict of `model` and load options. `None` is all that `rabbet list` shows.
        memory: Bytes of system memory for all models together. The default is most of what is free now.
        **load_options: Options of `load`, for every model.
    """

    def __init__(
        self,
        models: Iterable[Source] | Mapping[str, Source | Model | Mapping[str, Any]] | None = None,
        *,
        memory: int | None = None,
        **load_options: Any,
    ) -> None:
        check_count("memory", memory, 1)
        self._options = _checked(load_options)
        sources = {} if models is None else _named(models)
        if len(sources) != 1 and (option := next((name for name in FOR_ONE_MODEL if name in self._options), None)):
            raise InvalidRequest(f"{option} is for one model, and this would give it to several", option)
        self._follows_store, self._refreshing = models is None, threading.Lock()
        self._members = {name: self._member(name, source) for name, source in sources.items()}
        ready = [member for member in self._members.values() if isinstance(member, ReadyMember)]
        # A lone model has nothing to share, and is planned as `load` would plan it.
        shares = self._follows_store or len(sources) - len(ready) > (0 if memory else 1)
        self._budget = _budget(memory, self._options) if shares else None
        self._scheduler = Scheduler(self._budget.limits if self._budget else Counter(), ready)
        for member in self._members.values():  # so that one which cannot load is reported now
            member.plan()
        if self._follows_store:
            self._members = self._stored_members()

    @property
    def names(self) -> list[str]:
        """The name of each model."""
        return list(self._members)

    def describe(self) -> dict[str, dict[str, Any]]:
        """By name, each model's `kind`, `context`, `images`, `slots`, `adapters` and whether it is `loaded`.

        This loads nothing. So `context` and `slots` may be `None` for a model that has not been used.
        """
        return {name: member.describe() for name, member in self._members.items()}

    def use(self, name: str) -> "Use":
        """Gives the model to a `with` or `async with` block, and keeps it loaded until the block ends.

        Entering the block waits for the model to load, and before that for memory if other models are using it.
        """
        return Use(self._scheduler, self._find(name))

    def refresh(self) -> None:
        """For a pool of all stored models: takes up those that have been pulled or removed since."""
        if not self._follows_store:
            return
        with self._refreshing:
            try:
                self._members = self._stored_members()
            except (ModelError, OSError) as error:
                _logger.warning("the models stay as they were, since the store cannot be read: %s", error)

    def needs_refresh(self, name: str) -> bool:
        """Whether `use` would look for that name on disk, which takes too long for an event loop."""
        return self._follows_store and not self._matches(name)

    def close(self) -> None:
        """Ends the replies under way, and closes every model."""
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _matches(self, name: str) -> list[Member]:
        members = self._members
        return [members[each] for each in catalog.matching(name, {n: m.aliases for n, m in members.items()})]

    def _find(self, name: str) -> Member:
        if not isinstance(name, str):
            raise InvalidRequest(f"a model's name must be a string, not {type(name).__name__}", "model")
        if self.needs_refresh(name):
            self.refresh()
        if len(found := self._matches(name)) > 1:
            raise catalog.ambiguous(name, [member.name for member in found])
        if not found:
            hint = catalog.suggestion(name, self.names) if len(self.names) > 1 else ""
            raise ModelError(f"there is no model {name!r:.100} among {', '.join(self.names) or 'none'}{hint}")
        return found[0]

    def _member(self, name: str, source: Source | Model | Mapping[str, Any]) -> Member:
        if isinstance(source, Model):
            return ReadyMember(name, source)
        own = dict(source) if isinstance(source, Mapping) else {"model": source}
        if not isinstance(model := own.pop("model", None), str | os.PathLike):
            raise InvalidRequest(f"{name} must be a model's name, a Model, or a dict with a name as `model`", "models")
        options = self._options | _checked(own)
        for option, read in (("chat_template", read_templates), ("dialect", read_dialect)):
            if option in options:  # so that a mistake is reported now
                read(options[option])
        files = resolve(model)
        return StoredMember(name, catalog.aliases_of(files), files, options, self._share_of)

    def _stored_members(self) -> dict[str, Member]:
        members = {}
        for name, stored in catalog.by_shown_name(catalog.local_models()).items():
            try:
                members[name] = self._kept_or_new(name, stored)
            except (ModelError, OSError) as error:  # which must not keep the others from being used
                _logger.warning("%s is left out: %s", name, error)
        return members

    def _kept_or_new(self, name: str, stored: LocalModel) -> Member:
        known = self._members.get(name)
        if isinstance(known, StoredMember) and known.files == stored.files:
            return known
        return StoredMember(name, stored.aliases, stored.files, self._options, self._share_of)

    def _share_of(self, member: StoredMember) -> "Share | None":
        others = [other for other in self._members.values() if isinstance(other, StoredMember) and other is not member]
        smallest_first = sorted(others, key=lambda other: other.file_size)
        return self._budget.share(member.demand, [other.demand for other in smallest_first]) if self._budget else None


class Use:
    """What `ModelPool.use` returns."""

    def __init__(self, scheduler: Scheduler, member: Member) -> None:
        self.name = member.name
        self._scheduler, self._member = scheduler, member
        self._lease: Lease | None = None

    def __enter__(self) -> Model:
        lease = self._acquire()
        try:
            lease.granted.result()
            return self._model()
        except BaseException:
            self._release()
            raise

    async def __aenter__(self) -> Model:
        lease = self._acquire()
        try:
            if not lease.granted.done():  # or even a loaded model would cost turns of the loop
                await asyncio.wrap_future(lease.granted)
            lease.granted.result()
            return self._model()
        except BaseException:
            self._release()
            raise

    def __exit__(self, *_: object) -> None:
        self._release()

    async def __aexit__(self, *_: object) -> None:
        self._release()

    def _acquire(self) -> Lease:
        if self._lease:
            raise InvalidRequest("this is in use already: call `pool.use` again for each block")
        self._lease = self._scheduler.acquire(self._member, _HELD.get())
        _HELD.set((*_HELD.get(), self._lease))
        return self._lease

    def _model(self) -> Model:
        if not (model := self._member.model):
            raise BackendError("the pool is closed")
        return model

    def _release(self) -> None:
        if lease := self._lease:
            self._lease = None
            self._scheduler.release(lease)
            _HELD.set(tuple(held for held in _HELD.get() if held is not lease))


def _named(models: Iterable[Source] | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(models, Mapping):
        named = dict(models)
    else:
        named = {}
        for source in [models] if isinstance(models, str | os.PathLike) else models:
            if not isinstance(source, str | os.PathLike):
                raise InvalidRequest("a loaded model, or one with options, needs a name: give a dict", "models")
            if named.setdefault(name := shown_name(source), source) != source:
                raise InvalidRequest(f"two models would be called {name}: give them names of your own", "models")
    if not named:
        raise InvalidRequest("a pool needs at least one model, or None for all that are stored", "models")
    if not all(isinstance(name, str) and name.strip() and name.isprintable() for name in named):
        raise InvalidRequest("a model's name must be one line of text", "models")
    return named


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are set. Checked now, since the first load may be a long while off."""
    if unknown := options.keys() - {*FOR_ONE_MODEL, *LoadOptions.model_fields}:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    LoadOptions.among(options)
    check_adapters(options.get("adapters") or {})
    check_draft(options.get("draft"))
    return {name: value for name, value in options.items() if value is not None and value != {}}


def _budget(memory: int | None, options: Mapping[str, Any]) -> "Budget":
    # Imported here, so that a pool of fake models works where the llama.cpp library does not load.
    from rabbet._runtimes.llama_cpp.shares import Budget

    return Budget(memory, use_gpus=options.get("gpu_layers") != 0)
