"""Puts a model together from its name."""

import os

from rabbet._backends.local import LocalBackend
from rabbet._chat.model import Model
from rabbet._engine.scheduler import Engine
from rabbet._errors import TemplateError
from rabbet._models.resolve import resolve
from rabbet._options import CacheType, LoadOptions
from rabbet._templates.jinja import JinjaTemplate
from rabbet._templates.source import read_template


def load(
    model: str | os.PathLike[str],
    /,
    *,
    context: int | None = None,
    chat_template: str | os.PathLike[str] | None = None,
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
    runtime = LlamaRuntime(resolve(model, open_tokenizer).weights, options)
    try:
        if not (source := source or runtime.weights.metadata("tokenizer.chat_template")):
            raise TemplateError(
                f"{os.fspath(model)} has no chat template: give one with --chat-template or chat_template="
            )
        template = JinjaTemplate(source, runtime.vocabulary)
    except BaseException:
        runtime.close()
        raise
    return Model(LocalBackend(Engine(runtime), template))
