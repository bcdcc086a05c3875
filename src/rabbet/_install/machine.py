"""Detects what decides the build of llama.cpp: the platform, the CPU's features, and the GPUs that drivers offer."""

import ctypes
import os
import platform
import re
import struct
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rabbet._install import child

Version = tuple[int, int]

_CUDA, _VULKAN = ("nvcuda.dll", "vulkan-1.dll") if sys.platform == "win32" else ("libcuda.so.1", "libvulkan.so.1")
_DRIVER_SECONDS = 20
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_VULKAN_1_2 = 1 << 22 | 2 << 12  # the least that llama.cpp takes
_INTEGRATED, _DISCRETE = 1, 2
# For each architecture, llama.cpp's name of a feature, and then Linux's and macOS's.
_FEATURES = {
    "x86_64": {
        "AVX": ("avx", "avx1_0"),
        "AVX2": ("avx2", "avx2_0"),
        "FMA": ("fma", "fma"),
        "F16C": ("f16c", "f16c"),
        "BMI2": ("bmi2", "bmi2"),
        "AVX_VNNI": ("avx_vnni", None),
        "AVX512": ("avx512f", "avx512f"),
        "AVX512_VBMI": ("avx512vbmi", "avx512vbmi"),
        "AVX512_VNNI": ("avx512_vnni", None),
        "AVX512_BF16": ("avx512_bf16", None),
        "AMX_INT8": ("amx_int8", None),
    },
    "aarch64": {
        "NEON": ("asimd", "neon"),
        "FP16_VA": ("asimdhp", "arm.FEAT_FP16"),
        "DOTPROD": ("asimddp", "arm.FEAT_DotProd"),
        "MATMUL_INT8": ("i8mm", "arm.FEAT_I8MM"),
        "SVE": ("sve", None),
    },
}
# An older Linux does not list these, though the CPU has them and a compiler uses them.
_LISTED_SINCE = {"avx512_bf16": (5, 3), "i8mm": (5, 6), "avx_vnni": (5, 12), "amx_int8": (5, 17)}
# Windows reports fewer. Every CPU with AVX2 has FMA, F16C and BMI2.
_WINDOWS_FEATURES = {"AVX": 39, "AVX2": 40, "AVX512": 41}
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}


@dataclass(frozen=True)
class CudaGpu:
    name: str
    driver: Version  # the newest CUDA that the driver runs
    capability: Version


@dataclass(frozen=True)
class VulkanGpu:
    name: str
    integrated: bool


@dataclass(frozen=True)
class Machine:
    system: str  # as `platform.system` gives it
    architecture: str
    runtime: str = ""  # what a wheel's tag is compared with: "glibc", "musl" or "macOS"
    runtime_version: Version = (0, 0)
    features: Mapping[str, bool] = field(default_factory=dict)  # without those that the system does not report
    cuda: tuple[CudaGpu, ...] = ()
    vulkan: tuple[VulkanGpu, ...] = ()

    @property
    def has_metal(self) -> bool:
        return (self.system, self.architecture) == ("Darwin", "aarch64")

    def lacks(self, features: tuple[str, ...]) -> list[str]:
        return [name for name in features if self.features.get(name) is False]

    @property
    def platform_text(self) -> str:
        runtime = f", {self.runtime} {_dotted(self.runtime_version)}" if self.runtime else ""
        return f"{self.system} on {self.architecture}{runtime}"

    @property
    def gpu_text(self) -> str:
        found = [f"{gpu.name} (CUDA {_dotted(gpu.driver)}, capability {_dotted(gpu.capability)})" for gpu in self.cuda]
        found += [f"{gpu.name} (Vulkan{', integrated' * gpu.integrated})" for gpu in self.vulkan]
        return "Apple GPU (Metal)" if self.has_metal else ", ".join(found) or "no GPU with a CUDA or Vulkan driver"


def detect_machine() -> Machine:
    system, name = platform.system(), platform.machine().lower()
    architecture = _ARCHITECTURES.get(name, name) if sys.maxsize > 2**32 else f"{name} with a 32-bit Python"
    cuda, vulkan = ((), ()) if system == "Darwin" else (_gpus(_query_cuda, _CUDA), _gpus(_query_vulkan, _VULKAN))
    return Machine(system, architecture, *_runtime(system), _features(system, architecture), cuda, vulkan)


def _runtime(system: str) -> tuple[str, Version]:
    if system == "Darwin":
        return "macOS", max(_version(platform.mac_ver()[0]), (11, 0))  # an old SDK calls every later one 10.16
    if system != "Linux":
        return "", (0, 0)
    with suppress(OSError, ValueError):
        if glibc := os.confstr("CS_GNU_LIBC_VERSION"):
            return "glibc", _version(glibc)
    for loader in Path("/lib").glob("ld-musl-*"):
        return "musl", _version(_output(str(loader)))
    return "", (0, 0)


def _features(system: str, architecture: str) -> dict[str, bool]:
    names = _FEATURES.get(architecture, {})
    if sys.platform == "win32" and architecture == "x86_64":
        is_present = ctypes.windll.kernel32.IsProcessorFeaturePresent
        return {name: bool(is_present(code)) for name, code in _WINDOWS_FEATURES.items()}
    if system == "Darwin":
        reported = dict(re.findall(r"^hw\.optional\.(\S+): (\d+)", _output("/usr/sbin/sysctl", "hw.optional"), re.M))
        return {name: reported[key] != "0" for name, (_, key) in names.items() if key in reported}
    with suppress(OSError):
        if listed := re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M):
            flags, kernel = listed[1].split(), _version(platform.release())
            return {
                name: flag in flags
                for name, (flag, _) in names.items()
                if flag in flags or kernel >= _LISTED_SINCE.get(flag, kernel)
            }
    return {}


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=5).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _version(text: str) -> Version:
    found = re.search(r"(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))


def _gpus(query: Callable[[str], object], library: str) -> Any:
    try:
        ctypes.CDLL(library)  # which starts no driver yet
        return tuple(child.call(query, library, seconds=_DRIVER_SECONDS))
    except (OSError, child.Failed):
        return ()


def _query_cuda(library: str) -> list[CudaGpu]:
    cuda = ctypes.CDLL(library)

    def number(function: Any, *arguments: int) -> int:
        value = ctypes.c_int()
        function(ctypes.byref(value), *arguments)
        return value.value

    def describe(device: int) -> CudaGpu:
        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        driver = number(cuda.cuDriverGetVersion)
        major, minor = (
            number(cuda.cuDeviceGetAttribute, key, device) for key in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        )
        return CudaGpu(name.value.decode(errors="replace"), (driver // 1000, driver % 1000 // 10), (major, minor))

    count = 0 if cuda.cuInit(0) else number(cuda.cuDeviceGetCount)
    return [describe(number(cuda.cuDeviceGet, index)) for index in range(count)]


def _query_vulkan(library: str) -> list[VulkanGpu]:
    vulkan = ctypes.CDLL(library)
    instance, count, devices = ctypes.c_void_p(), ctypes.c_uint32(64), (ctypes.c_void_p * 64)()
    create_info = (ctypes.c_uint64 * 8)(1)  # VkInstanceCreateInfo: its type, and no layers or extensions
    if vulkan.vkCreateInstance(create_info, None, ctypes.byref(instance)):
        return []
    if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) < 0:
        return []
    found = []
    for device in devices[: count.value]:
        properties = (ctypes.c_uint64 * 256)()  # more than a VkPhysicalDeviceProperties takes
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(device), properties)
        version, _, _, _, kind, name = struct.unpack_from("5I256s", properties)
        if version >= _VULKAN_1_2 and kind in (_INTEGRATED, _DISCRETE):  # and not one that the CPU emulates
            found.append(VulkanGpu(name.partition(b"\0")[0].decode(errors="replace"), kind == _INTEGRATED))
    return found
