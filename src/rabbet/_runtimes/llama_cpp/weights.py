"""A GGUF's weights and metadata, as llama.cpp loads them."""

import ctypes
import hashlib
import os
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rabbet._core.errors import InvalidRequest, ModelError
from rabbet._core.options import Options
from rabbet._runtimes.llama_cpp.layouts import TwoLayouts
from rabbet._runtimes.llama_cpp.library import (
    AllocationError,
    capture_log,
    create,
    ggml,
    llama,
    logged_bytes,
    setup_error,
    take_errors,
)
from rabbet._runtimes.llama_cpp.plan import EXPERTS, Placement

SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
_BUFFER = re.compile(r"load_tensors: +(\S+) model buffer size = +([\d.,]+) MiB")
_REPACKED = re.compile("REPACK|AMX|KLEIDIAI|SPACEMIT")
# How llama.cpp words the ways in which a file can end early.
_CUT = re.compile("file bounds|failed to read|unexpectedly reached|exceeds remaining|end of file")
_PULL = "`rabbet pull OWNER/REPOSITORY`"
_ON_THE_CPU = Placement()


class _BufferOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


class Weights:
    def __init__(
        self,
        paths: Sequence[Path],
        placement: Placement = _ON_THE_CPU,
        *,
        vocabulary_only: bool = False,
        allocate: bool = True,
        repack: bool = True,
        mapped: bool = True,
        mtp: bool = False,
        overrides: Mapping[str, str | int] | None = None,
    ) -> None:
        self.placement, self._paths = placement, paths
        self.mtp = mtp  # whether the MTP head is loaded, and every context runs it
        self._params = params = _model_parameters(placement)  # whose arrays llama.cpp goes on pointing to
        if not (allocate and mapped):
            params.no_alloc, params.load_mode = not allocate, llama.LLAMA_LOAD_MODE_NONE
        if overrides:
            params.kv_overrides = _metadata_overrides(overrides)
        params.vocab_only, params.use_extra_bufts, params.load_mtp = vocabulary_only, repack, mtp
        self.layouts: TwoLayouts | None = None
        aborted = threading.Event()
        params.progress_callback = llama.llama_progress_callback(lambda *_: not aborted.is_set())
        names = (ctypes.c_char_p * len(paths))(*map(os.fsencode, paths))
        with capture_log() as self.log:
            self.pointer: Any = create(
                llama.llama_model_load_from_splits,
                names,
                len(paths),
                params,
                free=llama.llama_model_free,
                abort=aborted.set,
            )
        if not self.pointer:
            raise _load_error(paths[0], take_errors())

    @property
    def repacked(self) -> bool:
        """Whether llama.cpp has copied some tensors into a layout for this CPU."""
        return any(_REPACKED.search(found[1]) for found in map(_BUFFER.match, self.log) if found)

    @property
    def mapped_bytes(self) -> int:
        """Of the tensors that are used in place in the file, and not copied to a GPU or repacked."""
        buffers = filter(None, map(_BUFFER.match, self.log))
        copied = sum(logged_bytes(found[2]) for found in buffers if not found[1].endswith("_Mapped"))
        second = self.layouts.mapped_bytes if self.layouts else 0
        return max(0, int(llama.llama_model_size(self.pointer)) - copied) + second

    def add_plain_layout(self, threads: int) -> None:
        """Beside the repacked one."""
        self.layouts = TwoLayouts(self.pointer, self._paths, threads)

    def use_layout_for(self, tokens: int) -> None:
        """Before a pass of so many."""
        if self.layouts:
            self.layouts.choose_for(tokens)

    def check_generates_text(self) -> None:
        model, architecture = self.pointer, self.metadata("general.architecture")
        causal = self.metadata(f"{architecture}.attention.causal") != "false"
        if llama.llama_model_has_encoder(model) or llama.llama_model_is_diffusion(model) or not causal:
            cause = "which does not write text token by token, and names no pooling to embed with"
            raise ModelError(f"{self._paths[0]} is a {architecture} model, {cause}")

    def metadata(self, key: str) -> str | None:
        size = llama.llama_model_meta_val_str(self.pointer, key.encode(), None, 0)
        if size < 0:
            return None
        buffer = ctypes.create_string_buffer(size + 1)
        llama.llama_model_meta_val_str(self.pointer, key.encode(), buffer, size + 1)
        return buffer.value.decode(errors="replace")

    def experts(self) -> tuple[int, int]:
        """How many a token uses, and how many there are. A dense model has one."""
        family = self.metadata("general.architecture")
        values = (self.metadata(f"{family}.{key}") or "" for key in ("expert_used_count", "expert_count"))
        used, count = (max(1, int(value)) if value.isdecimal() else 1 for value in values)
        return used, count

    def sampling(self) -> dict[str, float]:
        """The publisher's settings, by option. One out of range, like the top-k of -1 that means none, is left out."""
        settings = {}
        for option, key in SAMPLING_KEYS.items():
            with suppress(ValueError, InvalidRequest):
                value: Any = (int if option == "top_k" else float)(self.metadata(key) or "")
                Options.of({option: value})
                settings[option] = value
        return settings

    def close(self) -> None:
        if self.layouts:
            self.layouts.close()
        if self.pointer:
            llama.llama_model_free(self.pointer)
            self.pointer = None


def _model_parameters(placement: Placement) -> Any:
    params, runs = llama.llama_model_default_params(), placement.runs
    params.n_gpu_layers = placement.layers
    params.devices = ctypes.cast(
        (ctypes.c_void_p * (len(runs) + 1))(*(gpu.pointer for gpu, _ in runs)), ctypes.c_void_p
    )
    params.tensor_split = (ctypes.c_float * llama.llama_max_devices())(*(count for _, count in runs))
    if placement.host_experts:
        pattern = rf"blk\.({'|'.join(map(str, range(placement.host_experts)))}){EXPERTS}"
        experts = _BufferOverride(pattern.encode(), ggml("ggml_backend_cpu_buffer_type", ctypes.c_void_p)())
        params.tensor_buft_overrides = ctypes.cast((_BufferOverride * 2)(experts), ctypes.c_void_p)
    return params


def _metadata_overrides(values: Mapping[str, str | int]) -> Any:
    overrides = (llama.llama_model_kv_override * (len(values) + 1))()
    for override, (key, value) in zip(overrides, values.items(), strict=False):
        override.key = key.encode()
        if isinstance(value, str):
            override.tag, override.value.val_str = llama.LLAMA_KV_OVERRIDE_TYPE_STR, value.encode()
        else:
            override.tag, override.value.val_i64 = llama.LLAMA_KV_OVERRIDE_TYPE_INT, value
    return overrides


def _load_error(path: Path, cause: str) -> ModelError:
    """Turns llama.cpp's reason into an error that says what to do."""
    cause = "".join(filter(str.isprintable, re.sub(r"^(error loading model[\w ]*: )+", "", cause)))
    if isinstance(error := setup_error(f"{path} does not fit in memory", cause), AllocationError):
        return error
    if _CUT.search(cause):
        return ModelError(f"{path} is cut short or damaged: {cause}; `rabbet pull` mends a stored model")
    return ModelError(f"{path} does not load: {cause}; {_advice(path, cause)}")


def _advice(path: Path, cause: str) -> str:
    if "CLIP cannot be used as main model" in cause:
        return "it is a projector: load the model that it belongs to, and give this file as `projector`"
    if re.fullmatch("sha256-[0-9a-f]{64}", (blob := path.resolve()).name):
        model = _ollama_name(blob) or "the model"
        return (
            f"Ollama stores some models in a form of its own, so get a GGUF of {model} from Hugging Face with {_PULL}"
        )
    if "unknown model architecture" in cause or "unknown pre-tokenizer" in cause:
        return (
            "this version of llama.cpp does not know that family, so upgrade rabbet or pull a model of another family"
        )
    return f"get a GGUF of it that a recent llama.cpp made, such as ggml-org's or the publisher's, with {_PULL}"


def _ollama_name(blob: Path) -> str | None:
    """From the manifest that lists it, which lies at manifests/HOST/OWNER/MODEL/TAG."""
    for manifest in sorted(blob.parent.parent.glob("manifests/*/*/*/*")):
        with suppress(OSError):
            if blob.name.replace("-", ":").encode() in manifest.read_bytes():
                return f"{manifest.parent.name}:{manifest.name}"
    return None


def sample_digest(paths: Sequence[Path]) -> str:
    """Tells models apart, fine-tunes of one base too, without reading gigabytes: from samples all through."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            digest.update(b"%d " % size + file.read(1 << 20))
            for offset in range(0, size, size // 2048 + 4096):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()
