"""The import from start to end. All that can refuse a model cheaply runs before its weights are fetched."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType

from rabbet._core.errors import ModelError
from rabbet._models.files import CONFIG
from rabbet._models.importer import bert, gemma3, idefics, llama
from rabbet._models.importer.conversation import Conversation, add_conversation, read_conversation
from rabbet._models.importer.decoder import Decoder, add_hyperparameters, plan_tensors
from rabbet._models.importer.encoder import is_encoder, read_encoder
from rabbet._models.importer.multimodal import Composite, split_tensors
from rabbet._models.importer.source import BrokenFile, CannotImport, Source, unsupported
from rabbet._models.importer.tensors import StoredTensor, Tensor, index_tensors, progress, write_gguf, write_header
from rabbet._models.importer.vocabulary import Scheme, add_vocabulary, find_scheme, read_vocabulary
from rabbet._models.names import DEFAULT_QUANT
from rabbet._runtimes.llama_cpp.quantiser import quantise

_UNFINISHED = "unfinished"
# Both by `model_type`.
_DECODERS: dict[str, Callable[[dict[str, Any]], Decoder]] = {
    "gemma3_text": gemma3.read_gemma3_text,
    "llama": llama.read_llama,
    "ministral": llama.read_mistral,
    "ministral3": llama.read_ministral3,
    "mistral": llama.read_mistral,
    "qwen2": llama.read_qwen2,
    "qwen3": llama.read_qwen3,
    "smollm3": llama.read_smollm3,
}
_COMPOSITES: dict[str, Callable[[dict[str, Any], Source], Composite]] = {
    "gemma3": gemma3.read_gemma3,
    "idefics3": idefics.read_idefics,
    "mistral3": llama.read_mistral3,
}


def import_model(
    name: str, filenames: tuple[str, ...], fetch: Callable[[str], Path], target: Path, quant: str
) -> str | None:
    """Writes `target`. For a vision model, it writes a projector beside it, and returns that file's name."""
    try:
        return _convert(name, Source(filenames, fetch), target, quant)
    except CannotImport as error:
        raise ModelError(f"cannot import {name}: {error}") from error
    except BrokenFile as error:
        filename, problem = error.args
        raise ModelError(f"cannot read {filename} of {name}: {problem}") from error


def _convert(name: str, source: Source, target: Path, quant: str) -> str | None:
    if is_encoder(source):
        _convert_encoder(name, source, target, quant)
        return None
    composite, model = _read_model(source)
    vocabulary = read_vocabulary(source, model.config.vocab_size)
    conversation = read_conversation(source, composite.text_config, vocabulary)
    unfinished = target.with_name(_UNFINISHED)

    def make_header(scheme: Scheme, conversation: Conversation) -> GGUFWriter:
        writer = _new_header(name, model.architecture, quant)
        add_hyperparameters(writer, model)
        add_vocabulary(writer, vocabulary, scheme)
        add_conversation(writer, conversation)
        return writer

    def write_trial(scheme: Scheme) -> Path:
        # An ordinary token that also ends a reply is kept out of prompts, which is no fault of the scheme's.
        write_header(unfinished, make_header(scheme, replace(conversation, ends=conversation.ends[:1])))
        return unfinished

    header = make_header(find_scheme(vocabulary, write_trial), conversation)
    stored, vision = split_tensors(index_tensors(source))
    tensors = plan_tensors(model, stored)
    projector = target.with_name(f"mmproj-{target.name}")
    if composite.plan_projector and vision:
        write_gguf(projector, *composite.plan_projector(model.config.hidden_size, vision))
    elif composite.plan_projector or vision:
        reason = "rabbet cannot import its image encoder" if vision else "its weights hold no image encoder"
        print(f"{name} will read text only: {reason}", file=sys.stderr)
    _write(target, header, tensors, stored, quant)
    return projector.name if projector.exists() else None


def _convert_encoder(name: str, source: Source, target: Path, quant: str) -> None:
    encoder = read_encoder(source, _DECODERS)
    encoder.add_metadata(header := _new_header(name, encoder.model.architecture, quant))
    stored = index_tensors(source)
    tensors = encoder.model.plan_tensors(stored)
    if quant == "F16":  # The usual one, which needs no quantiser.
        write_gguf(target, header, tensors, GGMLQuantizationType.F16)
    else:
        _write(target, header, tensors, stored, quant)


def _new_header(name: str, architecture: str, quant: str) -> GGUFWriter:
    writer = GGUFWriter(None, architecture)
    writer.add_name(Path(name).name.encode(errors="replace").decode())
    writer.add_file_type(LlamaFileType[f"MOSTLY_{quant}"])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    return writer


def _write(
    target: Path, header: GGUFWriter, tensors: list[Tensor], stored: dict[str, StoredTensor], quant: str
) -> None:
    unfinished = target.with_name(_UNFINISHED)
    if quant == DEFAULT_QUANT:
        write_gguf(unfinished, header, tensors)
        unfinished.rename(target)
    else:
        write_gguf(unfinished, header, tensors, _lossless_type(stored))
        with progress(f"Quantising to {quant}", len(tensors)) as advance:
            quantise(unfinished, target, LlamaFileType[f"MOSTLY_{quant}"], partial(advance, 1))
        unfinished.unlink()


def _read_model(source: Source) -> tuple[Composite, Decoder]:
    config = source.json(CONFIG)
    read_composite = _COMPOSITES.get(str(config.get("model_type")))
    composite = read_composite(config, source) if read_composite else Composite(config)
    found = str(composite.text_config.get("model_type") or f"not named in its {CONFIG}")
    if found not in _DECODERS:
        known = ", ".join(sorted([*_DECODERS, *_COMPOSITES, *bert.FAMILIES]))
        raise unsupported(f"its architecture is {found}, and rabbet imports only {known}")
    if config.get("quantization_config") or composite.text_config.get("quantization_config"):
        raise unsupported("its weights are already quantised", "save it in 16 bits")
    return composite, _DECODERS[found](composite.text_config)


def _lossless_type(stored: dict[str, StoredTensor]) -> GGMLQuantizationType:
    """The quantiser must see the matrices as they are, or it would round what was rounded before."""
    dtypes = {tensor.dtype for tensor in stored.values() if len(tensor.shape) > 1}
    return GGMLQuantizationType[dtypes.pop() if len(dtypes) == 1 else "F32"]
