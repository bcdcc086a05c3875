"""From the names and paths of LoRA adapters to GGUF files that fit their model."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from rabbet._core.errors import InvalidRequest, ModelError
from rabbet._core.gguf_header import Header, read_header
from rabbet._core.home import home
from rabbet._core.options import MAX_ADAPTER_NAME
from rabbet._models.files import reporting_os_errors, require_whole
from rabbet._models.names import HubName, parse_name

AdapterSources = Mapping[str, str | os.PathLike[str]]
Shapes = Mapping[str, tuple[int, ...]]

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(.*)\.lora_[ab]")
_EMBEDDINGS, _HEAD = "token_embd.weight", "output.weight"
_OTHER_BASE = "it was trained for another model"


def check_adapters(adapters: object) -> None:
    if not isinstance(adapters, Mapping) or not all(isinstance(each, str | os.PathLike) for each in adapters.values()):
        raise InvalidRequest('adapters must map names to paths, as in {"sql": "./my-lora"}', "adapters")
    for name in adapters:
        if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= MAX_ADAPTER_NAME):
            cause = f"must have names of one line and up to {MAX_ADAPTER_NAME} characters"
            raise InvalidRequest(f"adapters {cause}, not {name!r:.40}", "adapters")


@contextmanager
def adapter_files(adapters: AdapterSources, weights: Sequence[Path]) -> Iterator[dict[str, Path]]:
    """A checked GGUF for each. PEFT's are converted anew each time, which is quick and leaves no stale copies."""
    if not adapters:
        yield {}
        return
    with TemporaryDirectory(prefix="rabbet-adapters-") as folder:
        base = [_header(path) for path in weights]
        targets = {name: Path(folder, f"{index}.gguf") for index, name in enumerate(adapters)}
        yield {name: _prepare(name, source, base, targets[name]) for name, source in adapters.items()}


def _prepare(name: str, source: str | os.PathLike[str], base: list[Header], target: Path) -> Path:
    try:
        with reporting_os_errors("read or convert it"):
            path = _locate(source)
            if path.is_dir():
                from rabbet._models.importer.lora import import_adapter

                import_adapter(path, base[0].metadata, target)
                path = target
            require_whole(path)
            adapter = _header(path)
        _check_metadata(adapter, base[0])
        _check_tensors(adapter.shapes, {tensor: shape for part in base for tensor, shape in part.shapes.items()})
    except ModelError as error:
        raise ModelError(f"cannot use the adapter {name}: {error}") from error
    return path


def _header(path: Path) -> Header:
    if header := read_header(path):
        return header
    raise ModelError(f"{path} is in a version of GGUF for which rabbet cannot check adapters")


def _locate(source: str | os.PathLike[str]) -> Path:
    if not os.fspath(source).strip():
        raise ModelError("its path is empty")
    parsed = parse_name(source)
    if isinstance(parsed, HubName):
        return _downloaded(parsed)
    if not parsed.exists():
        raise ModelError(f"there is no file or folder {os.fspath(source)}")
    return parsed


def _downloaded(name: HubName) -> Path:
    """Kept apart from the store, all of whose entries are models. Once it is there it costs no network call."""
    if name.tag:
        raise ModelError(f"{name} has a tag, which only a model's name takes")
    folder = home() / "adapters" / name.repo.casefold()
    if folder.is_dir():
        return folder

    from rabbet._models.pull import Repository

    repository = Repository(name.repo)
    if not {PEFT_CONFIG, PEFT_WEIGHTS} <= set(repository.filenames):
        raise ModelError(f"{name} has no {PEFT_CONFIG} with an {PEFT_WEIGHTS}: for a GGUF adapter, download the file")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent) as scratch:
        fetched = [repository.fetch(Path(scratch), filename) for filename in (PEFT_CONFIG, PEFT_WEIGHTS)]
        with suppress(OSError):  # another process may have been quicker
            fetched[0].parent.rename(folder)
    return folder


def _check_metadata(adapter: Header, base: Header) -> None:
    metadata = adapter.metadata
    if (metadata.get("general.type"), metadata.get("adapter.type")) != ("adapter", "lora"):
        raise ModelError("its GGUF is not a LoRA adapter")
    if (theirs := metadata.get("general.architecture")) != (ours := base.metadata.get("general.architecture")):
        raise ModelError(f"{_OTHER_BASE}: its architecture is {theirs!r:.40}, and the model's is {ours!r:.40}")
    if not isinstance(metadata.get("adapter.lora.alpha", 0.0), float):
        raise ModelError("its adapter.lora.alpha is not a float")
    if adapter.array_lengths.get("adapter.alora.invocation_tokens"):
        raise ModelError("it is an activated LoRA (aLoRA), which must be off for a part of the prompt")


def _check_tensors(adapter: Shapes, base: Shapes) -> None:
    """llama.cpp passes over some tensors that it cannot apply, and aborts on others at the first pass."""
    if not adapter:
        raise ModelError("it has no weights for the language model")
    for tensor in adapter:
        if not (factor := _FACTOR.fullmatch(tensor)):
            raise ModelError(f"it replaces {tensor!r:.80} whole, which llama.cpp cannot do: merge it into its base")
        name = factor[1]
        a, b = adapter.get(f"{name}.lora_a", ()), adapter.get(f"{name}.lora_b", ())
        if name in (_EMBEDDINGS, _HEAD) and _HEAD not in base:
            cause = "it changes the embeddings or the output layer, and llama.cpp cannot where those are tied"
            raise ModelError(f"{cause}: merge it into its base")
        if name not in base:
            raise ModelError(f"{_OTHER_BASE}: this one has no {name!r:.80}")
        if (shape := _product_shape(a, b[::-1]) if name == _EMBEDDINGS else _product_shape(b, a)) is None:
            raise ModelError(f"it is damaged: its two matrices for {name} are missing or do not multiply")
        if shape != base[name]:
            raise ModelError(f"{_OTHER_BASE}: its {name} has the shape {shape}, and the model's has {base[name]}")


def _product_shape(left: tuple[int, ...], right: tuple[int, ...]) -> tuple[int, ...] | None:
    """A mixture's matrices have a leading dimension for its experts."""
    multiply = len(left) == len(right) >= 2 and left[:-2] == right[:-2] and left[-1] == right[-2] > 0
    return (*left[:-1], right[-1]) if multiply else None
