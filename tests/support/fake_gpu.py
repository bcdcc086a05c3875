"""A ggml device with memory of its own and a limit to it, which computes on the CPU. llama.cpp takes it for a GPU."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, addressof, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p

from rabbet._runtimes.llama_cpp.devices import _Properties
from rabbet._runtimes.llama_cpp.library import ggml

DISCRETE, INTEGRATED = 1, 2


def _structure(names):
    """Each field is a pointer or a size, in the order of ggml-backend-impl.h."""
    return type("Structure", (ctypes.Structure,), {"_fields_": [(name, c_void_p) for name in names.split()]})


_Registry = _structure("version name count device address context")
_Device = _structure(
    "name description memory type properties backend buffer_type host_buffer_type from_pointer"
    " supports_op supports_buffer_type offload_op new_event free_event await_event registry context"
)
_BufferType = _structure("name allocate allocate_n alignment max_size size size_n is_host device context")
_Buffer = _structure(
    "free base init memset set get set_2d get_2d copy clear reset set_n get_n copy_n type context size"
)
_Backend = _structure(f"guid {' '.join(f'function_{index}' for index in range(16))} device context")


class FakeGpu:
    """It says that it has `size` bytes, and gives at most `limit`."""

    def __init__(self, name, size, *, limit=None, kind=DISCRETE, backend="Fake", bus=None):
        self.used, self._size, self._limit, self._kind, self._bus = 0, size, size if limit is None else limit, kind, bus
        self._kept, self._name = [], name.encode()
        self._cpu = ggml("ggml_backend_dev_by_type", c_void_p, c_int)(0)
        self._cpu_memory = ggml("ggml_backend_cpu_buffer_type", c_void_p)()
        self._registry = _Registry(name=self._text(backend))
        self._device = device = _Device(name=self._text(name), registry=addressof(self._registry))
        self.pointer = addressof(device)
        self._memory = memory = _BufferType(name=self._text(f"{name}_Memory"), device=self.pointer)
        memory.allocate = self._function(self._allocate, c_void_p, c_size_t)
        memory.alignment = _BufferType.from_address(self._cpu_memory).alignment
        device.description = device.name
        device.memory = self._function(self._report, None, POINTER(c_size_t), POINTER(c_size_t))
        device.type = self._function(lambda _: kind, c_int)
        device.properties = self._function(self._describe, None, POINTER(_Properties))
        device.backend = self._function(self._new_backend, c_void_p, c_void_p)
        device.buffer_type = self._function(lambda _: addressof(memory), c_void_p)
        device.supports_op = _Device.from_address(self._cpu).supports_op
        device.supports_buffer_type = self._function(lambda _, other: other == addressof(memory), c_bool, c_void_p)
        device.offload_op = self._function(_is_large_product, c_bool, c_void_p)
        self._free = self._function(self._release, None)

    def _function(self, function, result, *arguments):
        self._kept.append(callback := CFUNCTYPE(result, c_void_p, *arguments)(function))
        return ctypes.cast(callback, c_void_p).value

    def _text(self, text):
        buffer = ctypes.create_string_buffer(text.encode())
        return self._function(lambda _: addressof(buffer), c_void_p)

    def _report(self, _, free, total):
        free[0], total[0] = self._size - self.used, self._size

    def _describe(self, _, properties):
        properties[0] = _Properties(self._name, self._name, self._size - self.used, self._size, self._kind, self._bus)

    def _new_backend(self, *_):
        backend = ggml("ggml_backend_dev_init", c_void_p, c_void_p, c_char_p)(self._cpu, None)
        ggml("ggml_backend_cpu_set_n_threads", None, c_void_p, c_int)(backend, 1)
        _Backend.from_address(backend).device = self.pointer
        return backend

    def _allocate(self, _, size):
        if self.used + size > self._limit:
            return None
        address = ggml("ggml_backend_buft_alloc_buffer", c_void_p, c_void_p, c_size_t)(self._cpu_memory, size)
        buffer = _Buffer.from_address(address)
        self._cpu_free = CFUNCTYPE(None, c_void_p)(buffer.free)
        buffer.free, buffer.type = self._free, addressof(self._memory)
        self.used += size
        return address

    def _release(self, address):
        self.used -= _Buffer.from_address(address).size
        self._cpu_free(address)


def _is_large_product(_, operation):
    """As on CUDA, for these the weights in system memory are copied over."""
    name = ggml("ggml_op_desc", c_char_p, c_void_p)(operation)
    return name.startswith(b"MUL_MAT") and ggml("ggml_nrows", c_int64, c_void_p)(operation) >= 32
