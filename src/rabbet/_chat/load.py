"""Puts a model together from its name."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path

from rabbet._backends.local import LocalBackend
from rabbet._chat.model import Model
from rabbet._dialects.source import DialectSource, read_dialect
from rabbet._engine.scheduler import Engine
from rabbet._models.resolve import resolve
from rabbet._options import CacheType, LoadOptions
from rabbet._templates.source import load_template, read_template


def load(
    model: str | os.PathLike[str],
    /,
    *,
    context: int | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    dialect: DialectSource | None = None,
    projector: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    gpu_layers: int | None = None,
    cache_type: CacheType | None = None,
    cache_memory: int | None = None,
) -> Model:
    """Loads a GGUF file, a hub repository or a safetensors folder, fetching and importing it first if need be."""
    # Imported here, so that `rabbet.testing` works where the llama.cpp library does not load.
    from rabbet._runtimes.llama import LlamaRuntime
    from rabbet._runtimes.vocabulary import open_tokenizer

    options = LoadOptions(
        context=context, threads=threads, gpu_layers=gpu_layers, cache_type=cache_type, cache_memory=cache_memory
    )
    source = None if chat_template is None else read_template(chat_template)
    described = None if dialect is None else read_dialect(dialect)
    files = resolve(model, open_tokenizer)
    runtime = LlamaRuntime(
        files.weights, options, files.projector if projector is None else Path(projector).expanduser()
    )
    try:
        source = source or runtime.weights.metadata("tokenizer.chat_template")
        template = load_template(source, runtime.vocabulary) if source else None
    except BaseException:
        runtime.close()
        raise
    if template and not template.ends <= runtime.vocabulary.ends:
        runtime.vocabulary = replace(runtime.vocabulary, ends=runtime.vocabulary.ends | template.ends)
    see = runtime.projector.see if runtime.projector else None
    identity = hashlib.sha256(ascii((runtime.files_digest, source)).encode()).hexdigest()
    return Model(LocalBackend(Engine(runtime), template, see, described, identity))
