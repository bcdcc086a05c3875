import ctypes

import pytest

from rabbet._runtimes.llama_cpp import devices
from rabbet._runtimes.llama_cpp.library import ggml


@pytest.fixture
def install(monkeypatch):
    """Makes these fake GPUs the machine's devices, beside the CPU. At first there are none."""
    cpu = ggml("ggml_backend_dev_by_type", ctypes.c_void_p, ctypes.c_int)(0)

    def install(*cards):
        monkeypatch.setattr(devices, "_pointers", lambda: [*(card.pointer for card in cards), cpu])
        return cards

    install()
    return install
