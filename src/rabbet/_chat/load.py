"""`rabbet.load`: puts a model together from its name."""

import hashlib
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rabbet._backends.local.backend import LocalBackend
from rabbet._backends.local.encoder import EncoderBackend
from rabbet._chat.model import Model
from rabbet._core.arguments import CacheType, check_number
from rabbet._core.encoder import EncoderConfig, read_encoder_config
from rabbet._core.errors import InvalidRequest, TemplateError
from rabbet._core.options import LoadOptions
from rabbet._core.vocabulary import Vocabulary
from rabbet._dialects.loading import DialectSource, read_dialect
from rabbet._engine.scheduler import Engine
from rabbet._engine.speculative.draft_model import DraftModel
from rabbet._engine.speculative.drafting import DraftProposer
from rabbet._engine.speculative.ngram import NgramProposer
from rabbet._engine.speculative.proposer import Proposer
from rabbet._models.adapters import AdapterSources, adapter_files, check_adapters
from rabbet._models.draft import MTP, check_draft, draft_files
from rabbet._models.names import is_url
from rabbet._models.resolve import resolve
from rabbet._templates.loading import load_template, read_templates
from rabbet._templates.template import Template

if TYPE_CHECKING:
    from rabbet._runtimes.llama_cpp.plan import FreeMemory
    from rabbet._runtimes.llama_cpp.planner import MemoryBudget
    from rabbet._runtimes.llama_cpp.runtime import LlamaRuntime

_TIMEOUT = 600  # seconds


def load(
    model: str | os.PathLike[str],
    /,
    *,
    context: int | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    dialect: DialectSource | None = None,
    projector: str | os.PathLike[str] | None = None,
    adapters: AdapterSources | None = None,
    draft: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    gpu_layers: int | None = None,
    cache_type: CacheType | None = None,
    cache_memory: int | None = None,
    name: str | None = None,
    api_key: str | None = None,
    timeout: float | None = None,
    capabilities: Mapping[str, Any] | None = None,
) -> Model:
    """Loads a model, downloading and importing it first if need be, or connects to a server.

    An option that is left out is chosen to suit the model and the machine. The last four are for a server, and the
    others for a model on this machine.

    Args:
        model: A GGUF file, a safetensors folder, a Hugging Face repository, or an OpenAI-compatible server's URL.
        context: The most tokens in one conversation, the reply included.
        chat_template: A Jinja or MLC template, as a path or as text, in place of the model's own.
        dialect: How the model writes reasoning and tool calls, in place of what is detected from its template.
        projector: The GGUF that lets the model read images.
        adapters: LoRA adapters by name, each a GGUF, a PEFT folder or a repository. The option `adapter` chooses one.
        draft: A much smaller model with the same vocabulary, for speculative decoding. It is named as `model` is.
            Or `"mtp"`, for the model's own multi-token prediction head.
        threads: CPU threads.
        gpu_layers: Layers to put on the GPU: -1 for all, and 0 for none.
        cache_type: The precision of the KV cache.
        cache_memory: Bytes of KV cache for all conversations together.
        name: Which of the server's models to use.
        api_key: The server's key.
        timeout: Seconds to wait for the server.
        capabilities: Corrections to what rabbet detects that the server can do.
    """
    options = LoadOptions.of(
        {
            "context": context,
            "threads": threads,
            "gpu_layers": gpu_layers,
            "cache_type": cache_type,
            "cache_memory": cache_memory,
        }
    )
    if is_url(model):
        local = {"chat_template": chat_template, "dialect": dialect, "projector": projector, "adapters": adapters}
        _refuse(
            local | {"draft": draft} | dict(options), "is for a model on this machine: a server has its own setting"
        )
        return _connect(str(model), name, api_key, timeout, capabilities)
    remote = {"name": name, "api_key": api_key, "timeout": timeout, "capabilities": capabilities}
    _refuse(remote, "is for a server, whose URL begins with http:// or https://")
    check_adapters(adapters := {} if adapters is None else adapters)
    check_draft(draft)
    return load_local(model, options, chat_template, dialect, projector, adapters, draft)


def _refuse(options: Mapping[str, object], cause: str) -> None:
    for option, value in options.items():
        if value is not None:
            raise InvalidRequest(f"{option} {cause}", option)


def _connect(
    url: str, name: str | None, api_key: str | None, timeout: float | None, capabilities: Mapping[str, Any] | None
) -> Model:
    from rabbet._backends.remote.address import read_address
    from rabbet._backends.remote.backend import RemoteBackend
    from rabbet._backends.remote.discovery import check_overrides

    if name is not None and not (isinstance(name, str) and name):
        raise InvalidRequest("name must be that of a model on the server", "name")
    check_number("timeout", timeout := _TIMEOUT if timeout is None else timeout, 0.001, 1_000_000)
    check_overrides(overrides := {} if capabilities is None else capabilities)
    return Model(RemoteBackend(read_address(url, api_key), name, timeout, overrides))


def load_local(
    model: str | os.PathLike[str],
    options: LoadOptions,
    chat_template: str | os.PathLike[str] | None,
    dialect: DialectSource | None,
    projector: str | os.PathLike[str] | None,
    adapters: AdapterSources,
    draft: str | os.PathLike[str] | None,
    share: "FreeMemory | None" = None,
) -> Model:
    """`share` is of a pool's budget, and takes the place of the memory that is free."""
    # Imported here, so that `rabbet.testing` works where the llama.cpp library does not load.
    from rabbet._runtimes.llama_cpp.planner import PROCESS_BUDGET, ModelParts
    from rabbet._runtimes.llama_cpp.runtime import LlamaRuntime

    source, tool_source = (None, None) if chat_template is None else read_templates(chat_template)
    described = None if dialect is None else read_dialect(dialect)
    files, budget = resolve(model), PROCESS_BUDGET.with_share(share) if share else PROCESS_BUDGET
    if config := read_encoder_config(files.weights):
        for_chats = {"chat_template": chat_template, "dialect": dialect, "projector": projector, "draft": draft}
        _refuse(for_chats | {"adapters": adapters or None}, "is for a chat model, which this is not")
        return _open_encoder(files.weights, config, options, budget)
    projector = files.projector if projector is None else Path(projector).expanduser()
    with adapter_files(adapters, files.weights) as paths:
        parts = ModelParts(files.weights, projector, paths, draft_files(draft), mtp=draft == MTP)
        runtime = LlamaRuntime(parts, options, budget)
    try:
        if not source:
            tool_source = runtime.weights.metadata("tokenizer.chat_template.tool_use")
            source = runtime.weights.metadata("tokenizer.chat_template") or tool_source
        tool_template = _tool_template(tool_source, runtime.vocabulary)
        template = load_template(source, runtime.vocabulary) if source else None
    except BaseException:
        runtime.close()
        raise
    for each in (template, tool_template):
        if each and not each.ends <= runtime.vocabulary.ends:
            runtime.vocabulary = replace(runtime.vocabulary, ends=runtime.vocabulary.ends | each.ends)
    if sys.stderr and sys.stderr.isatty():
        print(runtime.plan.notice(options), file=sys.stderr)
    tokenize_image = runtime.projector.preprocess if runtime.projector else None
    # The files include the projector.
    digests = sorted(runtime.adapters.digests.items()) if runtime.adapters else []
    shapes_replies = (runtime.files_digest, source, described, *filter(None, [tool_source]), *digests)
    identity = hashlib.sha256(ascii(shapes_replies).encode()).hexdigest()
    sampling = runtime.weights.sampling()
    engine = Engine(runtime, _proposers(runtime), runtime.adapters)
    return Model(LocalBackend(engine, template, tokenize_image, described, identity, sampling, tool_template))


def _proposers(runtime: "LlamaRuntime") -> list[Proposer]:
    ngram = NgramProposer(runtime.vocabulary)
    if head := runtime.head_drafter():
        return [DraftProposer(head, runtime, ngram), ngram]
    if not (draft := runtime.draft):
        return [ngram]
    model = DraftModel(draft, draft.costs_beside(runtime.weights, runtime.capacity.costs))
    return [DraftProposer(model, runtime, ngram), ngram]


def _open_encoder(paths: Sequence[Path], config: EncoderConfig, options: LoadOptions, budget: "MemoryBudget") -> Model:
    from rabbet._runtimes.llama_cpp.encoder import LlamaEncoder
    from rabbet._runtimes.llama_cpp.weights import sample_digest

    return Model(EncoderBackend(LlamaEncoder(paths, config, options, budget), config, sample_digest(paths)))


def _tool_template(source: str | None, vocabulary: Vocabulary) -> Template | None:
    """In place of a malformed one the default serves, as in llama.cpp."""
    with suppress(TemplateError):
        return load_template(source, vocabulary) if source else None
    return None
