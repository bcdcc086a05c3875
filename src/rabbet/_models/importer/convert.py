"""The import from start to end. All that can refuse a model cheaply runs before its weights are fetched."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from gguf import GGML_QUANT_VERSION, GGUFWriter, LlamaFileType

from rabbet._models.files import OpenTokenizer
from rabbet._models.importer import idefics
from rabbet._models.importer.check import find_scheme
from rabbet._models.importer.conversation import add_conversation, read_conversation
from rabbet._models.importer.llama import add_hyperparameters, plan_tensors, read_llama
from rabbet._models.importer.output import append_tensors, write_header
from rabbet._models.importer.source import CONFIG, Source
from rabbet._models.importer.tensors import Tensor, index_tensors
from rabbet._models.importer.vocabulary import Scheme, add_vocabulary, read_vocabulary


def import_model(source: Source, target: Path, open_tokenizer: OpenTokenizer) -> str | None:
    """Writes `target`. For a model that sees, it writes a projector beside it, and returns that file's name."""
    config = source.json(CONFIG)
    vision = idefics.read_idefics(config, source) if config.get("model_type") == idefics.MODEL_TYPE else None
    config = vision.llama_config if vision else config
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

    def write(path: Path, architecture: str, header: Callable[[GGUFWriter], None], tensors: list[Tensor]) -> None:
        write_header(unfinished, architecture, header, tensors)
        append_tensors(unfinished, tensors, source.name)
        unfinished.rename(path)

    scheme = find_scheme(source, vocabulary, open_scheme)
    stored, width = index_tensors(source), model.config.hidden_size
    stored, seeing = idefics.split_tensors(stored) if vision else (stored, {})
    tensors = plan_tensors(model, stored, source)
    projector = target.with_name(f"mmproj-{target.name}")
    if vision:
        projector_tensors = idefics.plan_projector(vision, width, seeing, source)
        write(projector, "clip", partial(idefics.describe_projector, vision, width), projector_tensors)
    write(target, "llama", partial(describe, scheme), tensors)
    return projector.name if vision else None
