"""The import from start to end. All that can refuse a model cheaply runs before its weights are fetched."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType

from rabbet._models.files import Toolkit
from rabbet._models.importer import idefics, smollm3
from rabbet._models.importer.check import find_scheme
from rabbet._models.importer.conversation import add_conversation, read_conversation
from rabbet._models.importer.llama import Llama, add_hyperparameters, plan_tensors, read_llama
from rabbet._models.importer.output import progress, write_gguf, write_header
from rabbet._models.importer.source import CONFIG, DEFAULT_QUANT, Source
from rabbet._models.importer.tensors import StoredTensor, index_tensors
from rabbet._models.importer.vocabulary import Scheme, add_vocabulary, read_vocabulary

_READERS: dict[str, Callable[[dict[str, Any], Source], Llama]] = {
    "llama": read_llama,
    smollm3.MODEL_TYPE: smollm3.read_smollm3,
}


def import_model(source: Source, target: Path, toolkit: Toolkit, quant: str = DEFAULT_QUANT) -> str | None:
    """Writes `target`. For a model that sees, it writes a projector beside it, and returns that file's name."""
    config = source.json(CONFIG)
    vision = idefics.read_idefics(config, source) if config.get("model_type") == idefics.MODEL_TYPE else None
    config = vision.llama_config if vision else config
    model = _read_model(config, source)
    vocabulary = read_vocabulary(source, model.config.vocab_size)
    conversation = read_conversation(source, config, vocabulary)
    file_type = LlamaFileType[f"MOSTLY_{quant}"]
    unfinished = target.with_name("unfinished")

    def describe(scheme: Scheme, writer: GGUFWriter) -> None:
        writer.add_name(Path(source.name).name.encode(errors="replace").decode())
        writer.add_file_type(file_type)
        writer.add_quantization_version(GGML_QUANT_VERSION)
        add_hyperparameters(writer, model)
        add_vocabulary(writer, vocabulary, scheme)
        add_conversation(writer, conversation)

    def open_scheme(scheme: Scheme) -> AbstractContextManager[Callable[[str], list[int]]]:
        write_header(unfinished, model.architecture, partial(describe, scheme))
        return toolkit.open_tokenizer(unfinished)

    header = partial(describe, find_scheme(source, vocabulary, open_scheme))
    stored, width = index_tensors(source), model.config.hidden_size
    stored, seeing = idefics.split_tensors(stored) if vision else (stored, {})
    tensors = plan_tensors(model, stored, source)
    projector = target.with_name(f"mmproj-{target.name}")
    if vision:
        projector_tensors = idefics.plan_projector(vision, width, seeing, source)
        write_gguf(projector, "clip", partial(idefics.describe_projector, vision, width), projector_tensors, source)
    if quant == DEFAULT_QUANT:
        write_gguf(unfinished, model.architecture, header, tensors, source)
        unfinished.rename(target)
    else:
        write_gguf(unfinished, model.architecture, header, tensors, source, _lossless_type(stored))
        with progress(f"Quantising to {quant}", len(tensors)) as advance:
            toolkit.quantise(unfinished, target, file_type, partial(advance, 1))
        unfinished.unlink()
    return projector.name if vision else None


def _read_model(config: dict[str, Any], source: Source) -> Llama:
    found = str(config.get("model_type") or f"not named in its {CONFIG}")
    if found not in _READERS:
        known = f"{', '.join(_READERS)} and {idefics.MODEL_TYPE}"
        raise source.unsupported(f"its architecture is {found}, and rabbet imports only {known}")
    return _READERS[found](config, source)


def _lossless_type(stored: dict[str, StoredTensor]) -> GGMLQuantizationType:
    """The quantiser must see the matrices as they are, or it would round what was rounded before."""
    dtypes = {tensor.dtype for tensor in stored.values() if len(tensor.shape) > 1}
    return GGMLQuantizationType[dtypes.pop() if len(dtypes) == 1 else "F32"]
