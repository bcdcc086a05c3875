"""The builds that llama-cpp-python publishes, as its release workflows make them, and which suit a machine."""

import re
from dataclasses import dataclass

from rabbet._install.machine import Machine, Version

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
AUTO, NATIVE = "auto", "native"

_X86_BASELINE = ("AVX", "AVX2", "FMA", "F16C", "BMI2")
_RUNTIMES = {"manylinux": "glibc", "musllinux": "musl", "macosx": "macOS"}


@dataclass(frozen=True)
class Build:
    name: str  # of its index
    backend: str
    features: tuple[str, ...] = ()  # that the CPU must have
    cuda: Version = (0, 0)
    capabilities: tuple[Version, Version] = ((0, 0), (99, 0))  # the least and the most that it has code for

    def suits(self, machine: Machine) -> bool:
        least, most = self.capabilities
        gpus_fit = all(self.cuda <= gpu.driver and least <= gpu.capability <= most for gpu in machine.cuda)
        return gpus_fit and not machine.lacks(self.features)


def _cuda(version: Version, least: Version, most: Version = (99, 0)) -> Build:
    # These are compiled for the CPU of whichever machine made them, which only a probe of the wheel can tell.
    return Build("cu{}{}".format(*version), "cuda", _X86_BASELINE, version, (least, most))


BUILDS = (
    *(_cuda((13, minor), (7, 5)) for minor in (2, 0)),
    *(_cuda((12, minor), (6, 0)) for minor in (5, 4, 3, 2, 1)),
    _cuda((11, 8), (6, 0), (8, 9)),
    Build("metal", "metal"),
    Build("vulkan", "vulkan", _X86_BASELINE),
    Build("rocm72", "rocm"),
    Build("hip-radeon", "rocm"),
    Build("cpu", "cpu", _X86_BASELINE),
)
CHOICES = tuple(dict.fromkeys((AUTO, "cpu", "cuda", "metal", "vulkan", NATIVE, *(build.name for build in BUILDS))))


def backends(machine: Machine) -> list[str]:
    """Best first. An integrated GPU shares the CPU's memory, and may be the slower of the two, so it is not assumed."""
    present = {
        "cuda": bool(machine.cuda),
        "metal": machine.has_metal,
        "vulkan": any(not gpu.integrated for gpu in machine.vulkan),
        "cpu": True,
    }
    return [backend for backend, is_present in present.items() if is_present]


def suitable(choice: str, machine: Machine) -> list[Build]:
    """Those of a backend or a name, newest first."""
    if choice == "cuda" and not machine.cuda:
        return []
    return [build for build in BUILDS if choice in (build.name, build.backend) and build.suits(machine)]


def wheel_fits(filename: str, machine: Machine) -> bool:
    name = re.fullmatch(rf"{PACKAGE.replace('-', '_')}-{re.escape(VERSION)}-py3-none-([\w.]+)\.whl", filename)
    return name is not None and any(_tag_fits(tag, machine) for tag in name[1].split("."))


def _tag_fits(tag: str, machine: Machine) -> bool:
    tag = tag.replace("manylinux2014", "manylinux_2_17").replace("arm64", "aarch64").replace("amd64", "x86_64")
    if versioned := re.fullmatch(r"([a-z]+)_(\d+)_(\d+)_(\w+)", tag):
        kind, major, minor, architecture = versioned.groups()
        is_same = (_RUNTIMES.get(kind), architecture) == (machine.runtime, machine.architecture)
        return is_same and (int(major), int(minor)) <= machine.runtime_version
    system = "win" if machine.system == "Windows" else machine.system.lower()
    return tag == f"{system}_{machine.architecture}"
