"""The GPUs that this build of llama.cpp can use."""

import ctypes
import platform
from ctypes import c_char_p, c_int, c_size_t, c_void_p

import psutil

from rabbet._runtimes.llama_cpp.library import ggml
from rabbet._runtimes.llama_cpp.machine import Gpu

_DISCRETE, _INTEGRATED, _ACCELERATOR = 1, 2, 3


class _Properties(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("free", c_size_t),
        ("total", c_size_t),
        ("type", c_int),
        ("id", c_char_p),
        ("capabilities", ctypes.c_bool * 16),
    )


def gpus() -> list[Gpu]:
    """As llama.cpp chooses: a card that two backends see counts once, and an integrated GPU only without a card."""
    cards: dict[object, Gpu] = {}
    integrated: dict[bytes, list[Gpu]] = {}
    for pointer in _pointers():
        if ggml("ggml_backend_dev_type", c_int, c_void_p)(pointer) not in (_DISCRETE, _INTEGRATED):
            continue
        device = _Properties()
        ggml("ggml_backend_dev_get_props", None, c_void_p, c_void_p)(pointer, ctypes.byref(device))
        registry = ggml("ggml_backend_dev_backend_reg", c_void_p, c_void_p)(pointer)
        backend = ggml("ggml_backend_reg_name", c_char_p, c_void_p)(registry)
        apple = backend == b"MTL" and platform.machine() == "arm64"
        # The firmware can set most of the memory aside for an integrated GPU, and the system then never sees it.
        set_aside = device.total > psutil.virtual_memory().total
        gpu = Gpu(
            name=device.name.decode(),
            description=device.description.decode(errors="replace").strip(),
            free=device.free,
            total=device.total,
            unified=apple or (device.type == _INTEGRATED and not set_aside),
            maps_files=apple,
            pointer=pointer,
        )
        if device.type == _DISCRETE:
            cards.setdefault(device.id or pointer, gpu)
        else:
            integrated.setdefault(backend, []).append(gpu)
    return list(cards.values()) or next(iter(integrated.values()), [])


def has_accelerator() -> bool:
    """Whether the build has a backend such as BLAS, which takes large matrix products over from the CPU's."""
    return _ACCELERATOR in map(ggml("ggml_backend_dev_type", c_int, c_void_p), _pointers())


def has_only_cpu() -> bool:
    return len(_pointers()) == 1


def _pointers() -> list[int]:
    count = ggml("ggml_backend_dev_count", c_size_t)()
    return [ggml("ggml_backend_dev_get", c_void_p, c_size_t)(index) for index in range(count)]
