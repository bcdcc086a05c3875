"""One model of a pool: what is known of it while it is not loaded, and how it is loaded and unloaded."""

import ctypes
import gc
import os
import platform
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rabbet._chat.load import load_local
from rabbet._chat.model import Model
from rabbet._core.encoder import read_encoder_config
from rabbet._core.errors import ModelError, RabbetError
from rabbet._core.options import LoadOptions
from rabbet._models.adapters import adapter_files
from rabbet._models.draft import MTP, draft_files
from rabbet._models.files import ModelFiles, reporting_os_errors, require_gguf

if TYPE_CHECKING:
    from rabbet._runtimes.llama_cpp.shares import Demand, Share

FOR_ONE_MODEL = ("chat_template", "dialect", "projector", "adapters", "draft")  # the other load options suit any
_DESCRIBED = ("kind", "context", "images", "slots", "adapters")


class ReadyMember:
    """A model that the caller has loaded. It is outside the budget, and stays until the pool closes."""

    aliases: tuple[str, ...] = ()

    def __init__(self, name: str, model: Model) -> None:
        self.name, self.model = name, model

    def describe(self) -> dict[str, Any]:
        return _facts(self.model) | {"loaded": True}

    def plan(self) -> Counter[str]:
        return Counter()

    def load(self) -> None:
        """It is loaded already."""

    def unload(self) -> None:
        self.model.close()


class StoredMember:
    """A model whose files are on disk. It is loaded from those very files, so loading downloads nothing."""

    def __init__(
        self,
        name: str,
        aliases: tuple[str, ...],
        files: ModelFiles,
        options: Mapping[str, Any],
        share_of: Callable[["StoredMember"], "Share | None"],
    ) -> None:
        self.name, self.aliases, self.files = name, aliases, files
        self.model: Model | None = None
        weakref.finalize(self, (converted := ExitStack()).close)  # adapters are converted once, for every load
        self._adapters = converted.enter_context(adapter_files(options.get("adapters", {}), files.weights))
        self._draft = draft_files(options.get("draft"))
        self._options = {"projector": files.projector, **options, "adapters": self._adapters}
        self._options["draft"] = next(iter(self._draft), options.get("draft"))
        self._share_of = share_of
        self.file_size = files.size
        with self._naming_errors():
            encoder = read_encoder_config(files.weights)
        self._facts: dict[str, Any] = {
            "kind": encoder.kind if encoder else "chat",
            "context": None,
            "images": self._options["projector"] is not None,
            "slots": None,
            "adapters": tuple(self._adapters),
        }

    def describe(self) -> dict[str, Any]:
        return self._facts | {"loaded": self.model is not None}

    @cached_property
    def demand(self) -> "Demand":
        from rabbet._runtimes.llama_cpp.planner import ModelParts
        from rabbet._runtimes.llama_cpp.shares import Demand

        projector = self._options["projector"] and Path(self._options["projector"]).expanduser()
        parts = ModelParts(self.files.weights, projector, self._adapters, self._draft, self._options["draft"] == MTP)
        return Demand(parts, LoadOptions.among(self._options), is_encoder=self._facts["kind"] != "chat")

    def plan(self) -> Counter[str]:
        return self._share.size if self._share else Counter()

    def load(self) -> None:
        path, share = self.files.weights[0], self._share.free if self._share else None
        own: dict[str, Any] = {name: self._options.get(name) for name in FOR_ONE_MODEL}
        with self._naming_errors():
            for each in (path, *self._draft):
                require_gguf(each)  # for one that is gone, loading would suggest the machine's others
            model = load_local(path, LoadOptions.among(self._options), **own, share=share)
        self._facts, self.model = _facts(model), model

    def unload(self) -> None:
        assert self.model
        self.model.close()
        self.model = None
        _return_memory()

    @cached_property
    def _share(self) -> "Share | None":
        """Planned once, so that a conversation which has fitted still fits after the model is loaded again."""
        with self._naming_errors():
            share = self._share_of(self)
        if share:
            self._facts["context"] = share.context
        return share

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        """Without the folders of its files, since a server passes the message on."""
        try:
            with reporting_os_errors("read it"):
                yield
        except RabbetError as error:
            cause = str(error)
            given = (self._options.get(name) for name in ("projector", "chat_template", "dialect"))
            for path in (*self.files.paths, *self._draft, *self._adapters.values(), *given):
                if isinstance(path, str | os.PathLike):
                    for written in (os.path.expanduser(path), os.fspath(path)):  # noqa: PTH111
                        cause = cause.replace(written, Path(path).name)
            raise ModelError(f"cannot load {self.name}: {cause}") from error


Member = ReadyMember | StoredMember


def _facts(model: Model) -> dict[str, Any]:
    facts = {name: getattr(model.backend.capabilities, name) for name in _DESCRIBED}
    return facts | {"kind": facts["kind"] or "chat"}  # most servers do not say


def _return_memory() -> None:
    """A vocabulary and its grammars are held in cycles, and glibc keeps what is freed in the midst of its heap."""
    gc.collect()
    gc.collect()  # what the first one's finalizers have let go of
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
