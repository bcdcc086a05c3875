"""Compiles llama.cpp for this very machine."""

import os
import platform
from contextlib import suppress
from shutil import which

from rabbet._install import environment
from rabbet._install.builds import PACKAGE, VERSION, backends
from rabbet._install.environment import InstallError, log
from rabbet._install.machine import Machine
from rabbet._install.probe import check_build

_TOOLKITS = {"cuda": ("nvcc", "-DGGML_CUDA=on"), "vulkan": ("glslc", "-DGGML_VULKAN=on")}  # Metal is on by itself
_COMPILERS = {
    "debian": "sudo apt install build-essential",
    "fedora": "sudo dnf install gcc-c++",
    "arch": "sudo pacman -S base-devel",
    "alpine": "apk add build-base linux-headers",
    "suse": "sudo zypper install gcc-c++",
}


def has_compiler(machine: Machine) -> bool:
    """On Windows, CMake finds one that is not on PATH."""
    return machine.system == "Windows" or bool(os.environ.get("CXX")) or any(map(which, ("c++", "g++", "clang++")))


def compiler_command(machine: Machine) -> str | None:
    """That installs one."""
    if machine.system == "Darwin":
        return "xcode-select --install"
    with suppress(OSError):
        release = platform.freedesktop_os_release()
        families = [release["ID"], *release.get("ID_LIKE", "").split()]
        return next((_COMPILERS[family] for family in families if family in _COMPILERS), None)
    return None


def missing_toolkit(machine: Machine) -> str | None:
    """What has to be installed to compile for the machine's GPU."""
    wanted = [_TOOLKITS[backend][0] for backend in backends(machine) if backend in _TOOLKITS]
    return None if _gpu_args(machine) or not wanted else f"{' or '.join(wanted)} on PATH"


def install(machine: Machine, cmake_args: str) -> None:
    """The user's `cmake_args` take the place of those for the machine's GPU."""
    if not has_compiler(machine):
        command = compiler_command(machine)
        raise InstallError(
            f"compiling llama.cpp needs a C++ compiler: {f'run {command}' if command else 'install one'}"
        )
    if not cmake_args and (toolkit := missing_toolkit(machine)):
        log(f"This build will not use the GPU: that needs {toolkit}.")
    if not cmake_args and (for_gpu := _gpu_args(machine)):
        try:
            return _compile(machine, for_gpu)
        except InstallError as error:
            if environment.installed():
                raise
            log(f"For the GPU, {error}.")
    return _compile(machine, cmake_args)


def _gpu_args(machine: Machine) -> str:
    toolkits = (_TOOLKITS[backend] for backend in backends(machine) if backend in _TOOLKITS)
    return next((flag for program, flag in toolkits if which(program)), "")


def _compile(machine: Machine, cmake_args: str) -> None:
    options = f" with {cmake_args}" if cmake_args else ""
    log(f"Compiling llama.cpp{options}: about 10 minutes on 2 cores, and more for a GPU.")
    given = os.environ.get("CMAKE_ARGS", "")
    variables = {"CMAKE_ARGS": given if cmake_args in given else f"{given} {cmake_args}".strip()}
    is_first = not environment.installed()
    # The installer's cache knows neither the flags nor the CPU that its wheel was compiled for.
    cachings = [[], ["--no-cache-dir"]] if is_first and not cmake_args else [["--no-cache-dir"]]
    with environment.backup() as restore:  # uv compiles only to install, so a build is tried in its place
        for caching in cachings:
            flags = ["--verbose", "--no-deps", "--force-reinstall", "--no-binary", PACKAGE, *caching]
            environment.install("Compiling", *flags, f"{PACKAGE}=={VERSION}", variables=variables)
            compiled = environment.installed()
            if not (fault := check_build(compiled.libraries, machine).fault if compiled else "is missing"):
                return None
            if is_first and not machine.cuda and "libcuda.so" in fault:  # as when an image is built
                return log("There is no CUDA driver here, so the build cannot be tried.")
            log(f"What was compiled {fault}.")
            restore()
    raise InstallError("the compiled llama.cpp does not work here: set CMAKE_ARGS, or take a wheel")
