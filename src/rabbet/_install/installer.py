"""Puts the best build of llama.cpp that works here into the environment."""

import os
import tempfile
import zipfile
import zlib
from pathlib import Path

from rabbet._core.errors import InvalidRequest
from rabbet._install import builds, cuda, environment, index, native
from rabbet._install.builds import AUTO, CHOICES, NATIVE, PACKAGE, VERSION, Build
from rabbet._install.environment import Installed, InstallError, Origin, log
from rabbet._install.machine import Machine, detect_machine
from rabbet._install.probe import check_build


def ensure(choice: str | None = None) -> None:
    """Leaves a build that is there, unless another is asked for, or it is rabbet's own and of another version."""
    present = environment.installed()
    if present and present.version == VERSION:
        if choice is None:
            return None
        if _is_as_asked(present, choice):
            return log(f"The {present.name} build of llama.cpp is installed already.")
    elif present and choice is None:
        if present.origin is None:
            raise InstallError(
                f"rabbet needs {PACKAGE} {VERSION}, and does not replace your {present.version} unasked: "
                "install that version yourself, or run scripts/install --build auto"
            )
        return install(present.origin.choice, present.origin.cmake_args)
    return install(choice or AUTO)


def install(choice: str, cmake_args: str = "") -> None:
    """A wheel takes the place of the present build only once it has been seen to work."""
    if choice not in CHOICES:
        raise InvalidRequest(f"there is no build {choice!r}: choose from {', '.join(CHOICES)}")
    machine = detect_machine()
    log(f"This machine: {machine.platform_text}; {machine.gpu_text}.")
    cmake_args = _cmake_args() or cmake_args
    if choice == AUTO and cmake_args:
        log("CMAKE_ARGS has options for llama.cpp, so no wheel is taken.")
        choice = NATIVE
    rejected: list[str] = []
    if choice != NATIVE and (build := _first_working_wheel(choice, machine, rejected)):
        environment.save_origin(Origin(choice, build.name, rejected=rejected))
        log(f"Installed the {build.name} wheel of llama.cpp.")
    elif choice in (AUTO, NATIVE):
        native.install(machine, cmake_args)
        environment.save_origin(Origin(choice, NATIVE, cmake_args, rejected))
        log("Installed a native build of llama.cpp.")
    else:
        raise InstallError(
            f"no {choice} build was installed: `auto` takes the best that works, and `native` compiles one"
        )


def _cmake_args() -> str:
    """conda sets the variable too, for its own toolchain, and that asks for nothing."""
    given = os.environ.get("CMAKE_ARGS", "")
    return given if "GGML_" in given or "LLAMA_" in given else ""


def _is_as_asked(present: Installed, choice: str) -> bool:
    if choice == NATIVE and _cmake_args() not in ("", present.origin and present.origin.cmake_args):
        return False
    return choice in (present.name, *(build.backend for build in builds.BUILDS if build.name == present.name))


def _first_working_wheel(choice: str, machine: Machine, rejected: list[str]) -> Build | None:
    # An image is built with no GPU in sight. Then the user's choice stands, unless it could cost a working build.
    allow_untested = choice != AUTO and environment.installed() is None
    for wanted in builds.backends(machine) if choice == AUTO else [choice]:
        try:
            # Only one wheel of a backend is tried: CUDA's are large, and fail alike.
            listed = ((build, index.find(build, machine)) for build in builds.suitable(wanted, machine))
            build, url = next(((build, url) for build, url in listed if url), (None, None))
        except index.Unreachable as error:
            log(f"The index of wheels at {index.root()} cannot be reached: {error}.")
            return None
        if build is None or url is None:
            log(f"There is no {wanted} wheel of {PACKAGE} {VERSION} for this machine{_why_no_wheel(wanted, machine)}.")
            rejected.append(wanted)
            continue
        try:
            _install_wheel(build, url, machine, allow_untested=allow_untested)
        except index.Unreachable as error:
            log(f"The {build.name} wheel cannot be downloaded: {error}.")
        except index.BadWheel as error:
            log(f"The {build.name} wheel is of no use: it {error}.")
            rejected.append(wanted)
        else:
            return build
    return None


def _why_no_wheel(wanted: str, machine: Machine) -> str:
    needed = next(build.features for build in builds.BUILDS if wanted in (build.name, build.backend))
    if lacking := machine.lacks(needed):
        return f", whose CPU lacks {', '.join(lacking)}"
    return ", which has no CUDA driver: name a version, such as cu124" if wanted == "cuda" and not machine.cuda else ""


def _install_wheel(build: Build, url: str, machine: Machine, *, allow_untested: bool) -> None:
    log(f"Taking the prebuilt {build.name} wheel, {index.filename(url)}.")
    with environment.scratch_folder() as scratch:
        wheel = index.download(url, Path(scratch))
        with tempfile.TemporaryDirectory(dir=scratch) as unpacked:
            _unpack(wheel, unpacked)
            _test_wheel(build, Path(unpacked, "llama_cpp", "lib"), machine, allow_untested=allow_untested)
        # By its name and not its path, or `uv sync` would take it for another package and replace it.
        flags = ["--no-deps", "--force-reinstall", "--no-cache-dir", "--no-index", "--find-links", scratch]
        # The user's own links may lead to another wheel of the same name.
        alone = dict.fromkeys(("PIP_FIND_LINKS", "UV_FIND_LINKS"), Path(scratch).as_uri())
        environment.install("Installing the wheel", *flags, f"{PACKAGE}=={VERSION}", variables=alone)


def _unpack(wheel: Path, folder: str) -> None:
    try:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise index.BadWheel(f"is damaged: {error}") from error


def _test_wheel(build: Build, libraries: Path, machine: Machine, *, allow_untested: bool) -> None:
    found = check_build(libraries, machine)
    if build.backend == "cuda" and found.fault and found.fault.startswith("does not load"):
        log("Installing NVIDIA's packages of the CUDA runtime and cuBLAS, which it needs.")
        try:
            environment.install("Installing CUDA's libraries", *cuda.packages(build.cuda[0]))
        except InstallError as error:
            raise index.Unreachable("CUDA's libraries could not be installed") from error
        if allow_untested and not machine.cuda:
            log("There is no CUDA driver here, so the wheel cannot be tried.")
            return
        found = check_build(libraries, machine)
    if found.fault:
        raise index.BadWheel(found.fault)
    if build.backend != "cpu" and not found.has_gpu and not allow_untested:
        raise index.BadWheel("finds no GPU")
