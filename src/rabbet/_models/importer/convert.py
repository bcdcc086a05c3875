"""The import from start to end. All that can refuse a model cheaply runs before its weights are fetched."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from gguf import GGML_QUANT_VERSION, GGUFWriter, LlamaFileType

from rabbet._models.files import OpenTokenizer
from rabbet._models.importer.check import find_scheme
from rabbet._models.importer.conversation import add_conversation, read_conversation
from rabbet._models.importer.llama import add_hyperparameters, plan_tensors, read_llama
from rabbet._models.importer.output import append_tensors, write_header
from rabbet._models.importer.source import CONFIG, Source
from rabbet._models.importer.tensors import index_tensors
from rabbet._models.importer.vocabulary import Scheme, add_vocabulary, read_vocabulary


def import_model(source: Source, target: Path, open_tokenizer: OpenTokenizer) -> None:
    config = source.json(CONFIG)
    model = read_llama(config, source)
    vocabulary = read_vocabulary(source, model.config.vocab_size)
    conversation = read_conversation(source, config, vocabulary)
    unfinished = target.with_name("unfinished")

    def describe(scheme: Scheme, writer: GGUFWriter) -> None:
        writer.add_name(Path(source.name).name.encode(errors="replace").decode())
        writer.add_file_type(LlamaFileType.MOSTLY_Q8_0)
        writer.add_quantization_version(GGML_QUANT_VERSION)
        add_hyperparameters(writer, model)
        add_vocabulary(writer, vocabulary, scheme)
        add_conversation(writer, conversation)

    def open_scheme(scheme: Scheme) -> AbstractContextManager[Callable[[str], list[int]]]:
        write_header(unfinished, "llama", partial(describe, scheme))
        return open_tokenizer(unfinished)

    scheme = find_scheme(source, vocabulary, open_scheme)
    tensors = plan_tensors(model, index_tensors(source), source)
    write_header(unfinished, "llama", partial(describe, scheme), tensors)
    append_tensors(unfinished, tensors, source.name)
    unfinished.rename(target)
