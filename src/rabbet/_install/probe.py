"""Whether a build of llama.cpp works on this machine. Loading it is not enough to tell, so it is made to compute."""

import ctypes
import os
import re
import sys
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rabbet._install import child, cuda
from rabbet._install.machine import Machine

_SECONDS = 300  # a GPU's driver may have to compile the kernels first
_F32, _Q8_0 = 0, 8
_CPU = 0


@dataclass(frozen=True)
class BuildStatus:
    fault: str | None = None  # completes a sentence that begins with "it"
    features: tuple[str, ...] = ()  # that its CPU code was compiled with
    has_gpu: bool = False


def check_build(libraries: Path, machine: Machine) -> BuildStatus:
    try:
        system_info, has_gpu = child.call(_compute, str(libraries), seconds=_SECONDS)
    except child.Failed as failure:
        return BuildStatus(str(failure).replace(f"{libraries}{os.sep}", ""))
    features = tuple(re.findall(r"(\w+) = 1\b", system_info.partition("CPU : ")[2]))
    lacking = machine.lacks(features)  # these would end the process in whichever kernel has them
    return BuildStatus(f"needs {', '.join(lacking)}, which this CPU lacks" if lacking else None, features, has_gpu)


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _Libraries:
    """Without the Python binding, whose dependencies may not be installed yet."""

    def __init__(self, folder: Path) -> None:
        cuda.preload(folder)
        if sys.platform == "win32":
            os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
            names = ("llama", "ggml", "ggml-base")  # a DLL does not give the functions of those that it needs
            self._loaded = [ctypes.CDLL(str(next(folder.glob(f"*{name}.dll"))), winmode=0) for name in names]
        else:
            self._loaded = [ctypes.CDLL(str(folder / f"libllama.{'dylib' if sys.platform == 'darwin' else 'so'}"))]

    def call(self, name: str, returns: Any, *arguments: object) -> Any:
        function = getattr(next((each for each in self._loaded if hasattr(each, name)), self._loaded[0]), name)
        function.restype = returns
        return function(*arguments)

    def make(self, name: str, *arguments: object) -> c_void_p:
        if not (pointer := self.call(name, c_void_p, *arguments)):
            raise OSError(f"{name} failed")
        return c_void_p(pointer)


def _compute(folder: str) -> tuple[str, bool]:
    ggml = _Libraries(Path(folder))
    ggml.call("llama_backend_init", None)
    _multiply(ggml, ggml.make("ggml_backend_init_by_type", _CPU, None))
    if has_gpu := ggml.call("llama_supports_gpu_offload", c_bool):
        _multiply(ggml, ggml.make("ggml_backend_init_best"))
    return ggml.call("llama_print_system_info", c_char_p).decode(), has_gpu


def _multiply(ggml: _Libraries, backend: c_void_p) -> None:
    context = ggml.make("ggml_init", _InitParams(1 << 20, None, True))
    factors = [ggml.make("ggml_new_tensor_2d", context, kind, c_int64(256), c_int64(8)) for kind in (_Q8_0, _F32)]
    graph = ggml.make("ggml_new_graph", context)
    ggml.call("ggml_build_forward_expand", None, graph, ggml.make("ggml_mul_mat", context, *factors))
    ggml.call("ggml_backend_buffer_clear", None, ggml.make("ggml_backend_alloc_ctx_tensors", context, backend), 0)
    if status := ggml.call("ggml_backend_graph_compute", c_int, backend, graph):
        raise OSError(f"a computation failed with status {status}")
