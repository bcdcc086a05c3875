"""What `rabbet doctor` checks: that llama.cpp works and suits the machine, and that the model store is sound."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil

from rabbet._core.errors import ModelError
from rabbet._core.home import home
from rabbet._install import builds, cuda, environment, native
from rabbet._install.builds import NATIVE, PACKAGE, VERSION
from rabbet._install.environment import Installed
from rabbet._install.machine import Machine
from rabbet._install.probe import BuildStatus, check_build
from rabbet._models import store
from rabbet._models.files import find_damage
from rabbet._models.names import split_tag
from rabbet._runtimes.llama_cpp.machine import free_memory, usable_cores

_OVERRIDE = "LLAMA_CPP_LIB_PATH"
_ESSENTIAL = {"AVX2", "NEON"}  # without these, quantised weights are multiplied a few numbers at a time
_LEAST_FREE = 2**30  # less than a small model takes while it is imported
_ELSEWHERE = "export RABBET_HOME=ANOTHER_FOLDER"


@dataclass(frozen=True)
class Finding:
    text: str
    command: str  # that fixes it
    is_problem: bool = True  # or only a way to do better


def check_all(machine: Machine) -> tuple[str, bool]:
    """The report, and whether it holds a problem."""
    features = " ".join(name for name, is_there in machine.features.items() if is_there)
    facts = {
        "rabbet": f"{version('rabbet')}, with Python {platform.python_version()} in {sys.prefix}",
        "System": machine.platform_text,
        "CPU": f"{usable_cores()} usable cores; {features or 'no known vector instructions'}",
        "GPU": machine.gpu_text,
        "Memory": f"{_size(free_memory())} of {_size(psutil.virtual_memory().total)} free",
    }
    findings = sorted([*check_llama_cpp(machine, facts), *check_store(facts)], key=lambda found: not found.is_problem)
    width = max(map(len, facts)) + 2
    table = "\n".join(f"{name:{width}}{fact}" for name, fact in facts.items())
    texts = [f"{'Problem' if found.is_problem else 'Tip'}: {found.text}\n    {found.command}" for found in findings]
    return "\n\n".join([table, *(texts or ["No problems found."])]) + "\n", any(found.is_problem for found in findings)


def check_llama_cpp(machine: Machine, facts: dict[str, str]) -> list[Finding]:
    """Like `check_store`, it adds what it learns to `facts`."""
    present = environment.installed()
    if present is None:
        facts["llama.cpp"] = "none"
        return [Finding(f"{PACKAGE} is not installed.", _rabbet_command("install"))]
    override = os.environ.get(_OVERRIDE)
    facts["llama.cpp"] = f"{PACKAGE} {present.version}, {f'with {override}' if override else _kind(present)}"
    if present.version != VERSION:
        return [Finding(f"rabbet needs {PACKAGE} {VERSION}.", _rabbet_command("install"))]
    found = check_build(Path(override) if override else present.libraries, machine)
    if found.features:
        facts["Built for"] = " ".join(found.features)
    if found.fault:
        command = f"unset {_OVERRIDE}" if override else _fix_command(found.fault, present, machine)
        return [Finding(f"llama.cpp {found.fault}.", command)]
    try:
        facts["Devices"] = ", ".join(_devices())
    except Exception as error:  # the library works, so this is its Python binding
        cause = error.__cause__ or error
        lacks = isinstance(cause, ModuleNotFoundError) and not str(cause.name).startswith("llama_cpp")
        command = _command_line(*environment.install_command(PACKAGE)) if lacks else _rabbet_command("install")
        return [Finding(f"{PACKAGE} cannot be used: {cause}.", command)]
    return list(filter(None, [_unused_gpu(found, present, machine), _unused_features(found, present, machine)]))


def _kind(present: Installed) -> str:
    if present.name is None:
        return "a build that you installed"
    return "compiled here" if present.name == NATIVE else f"the prebuilt {present.name} wheel"


def _devices() -> list[str]:
    from rabbet._runtimes.llama_cpp.devices import gpus

    return [*(f"{gpu.name} ({gpu.description}, {_size(gpu.free)} of {_size(gpu.total)} free)" for gpu in gpus()), "CPU"]


def _fix_command(fault: str, present: Installed, machine: Machine) -> str:
    if machine.cuda and (missing := re.search(r"libcu(?:dart|blas|blasLt)\.so\.(\d+)\S*: cannot open", fault)):
        return _command_line(*environment.install_command(*cuda.packages(int(missing[1]))))
    if present.origin and present.origin.choice == NATIVE and native.has_compiler(machine):
        options = f"CMAKE_ARGS={_command_line(present.origin.cmake_args)} " if present.origin.cmake_args else ""
        return options + _rabbet_command("install", NATIVE)
    return _rabbet_command("install")


def _unused_gpu(found: BuildStatus, present: Installed, machine: Machine) -> Finding | None:
    if found.has_gpu:
        return None
    *backends, _ = builds.backends(machine)
    if not backends:
        if not machine.vulkan or not builds.suitable("vulkan", machine):
            return None
        text = f"This build does not use the integrated {machine.vulkan[0].name}, which may be faster than the CPU."
        return Finding(text, _rabbet_command("install", "vulkan"), is_problem=False)
    names = [gpu.name for gpu in machine.cuda] + [gpu.name for gpu in machine.vulkan if not gpu.integrated]
    text = f"This build cannot use the {names[0] if names else 'Apple GPU'}."
    # A wheel that has been tried here in vain is not offered again.
    tried = present.origin.rejected if present.origin else ()
    usable = (name for name in backends if name not in tried and builds.suitable(name, machine))
    if backend := next(usable, None):
        return Finding(text, _rabbet_command("install", backend))
    toolkit = native.missing_toolkit(machine)
    needs = f", and compiling needs {toolkit}" if toolkit else ""
    return Finding(f"{text} No wheel works for it{needs}.", _compile_command(machine))


def _unused_features(found: BuildStatus, present: Installed, machine: Machine) -> Finding | None:
    unused = [name for name, is_there in machine.features.items() if is_there and name not in found.features]
    is_problem = bool(_ESSENTIAL.intersection(unused))
    # The rest matters little beside a GPU, and what a compiler has left out here it would leave out again.
    if not is_problem and (not unused or found.has_gpu or present.name == NATIVE):
        return None
    text = f"This build does not use the CPU's {', '.join(unused)}."
    is_wheel = present.name not in (None, NATIVE)
    has_wheel = is_problem and not is_wheel and builds.suitable("cpu", machine)
    return Finding(text, _rabbet_command("install") if has_wheel else _compile_command(machine), is_problem)


def _compile_command(machine: Machine) -> str:
    first = None if native.has_compiler(machine) else native.compiler_command(machine)
    return f"{f'{first} && ' if first else ''}{_rabbet_command('install', NATIVE)}"


def check_store(facts: dict[str, str]) -> Iterator[Finding]:
    facts["Store"] = str(home())
    try:
        nearest = next(path for path in (store.root(), home(), *home().parents) if path.exists())
        if not nearest.is_dir():
            raise ModelError(f"{nearest} is not a folder")
        entries, free = store.entries(), shutil.disk_usage(nearest).free
        total = sum(entry.size for entry in entries)
        facts["Store"] += f": {len(entries)} model{'s' * (len(entries) != 1)} in {_size(total)}, {_size(free)} free"
        for entry in entries:
            if damage := find_damage(*entry.files.paths):
                source_is_gone = Path(entry.name).is_absolute() and not split_tag(Path(entry.name))[0].is_dir()
                command = _rabbet_command("rm" if source_is_gone else "pull", entry.name)
                yield Finding(f"{entry.name} is damaged: {damage}.", command)
        if os.access(nearest, os.W_OK):
            yield from filter(None, [_leftovers(), _full_disk(entries, free)])
        else:
            yield Finding(f"{nearest} cannot be written, so no model can be stored.", _ELSEWHERE)
    except (ModelError, OSError) as error:
        yield Finding(f"The store cannot be read: {error}.", _ELSEWHERE)


def _leftovers() -> Finding | None:
    folders = store.leftovers()
    total = sum(path.lstat().st_size for folder in folders for path in folder.rglob("*") if path.is_file())
    if total < 2**20:
        return None
    text = f"Unfinished or unreadable models take {_size(total)}."
    return Finding(text, _command_line("rm", "-r", *map(str, folders)), is_problem=False)


def _full_disk(entries: list[store.Entry], free: int) -> Finding | None:
    if free >= _LEAST_FREE:
        return None
    text = f"The store's disk has only {_size(free)} free."
    largest = max(entries, key=lambda entry: entry.size, default=None)
    if largest is None or free + largest.size < _LEAST_FREE:
        return Finding(text, _ELSEWHERE)
    return Finding(f"{text} The largest model takes {_size(largest.size)}.", _rabbet_command("rm", largest.name))


def _command_line(*words: str) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _rabbet_command(*arguments: str) -> str:
    """As the user's shell would reach this very installation."""
    own, on_path = shutil.which("rabbet", path=sysconfig.get_path("scripts")), shutil.which("rabbet")
    if "UV_RUN_RECURSION_DEPTH" in os.environ:
        return _command_line("uv", "run", "rabbet", *arguments)
    if own is None:
        return _command_line(sys.executable, "-m", "rabbet", *arguments)
    if on_path and Path(on_path).samefile(own):
        return _command_line("rabbet", *arguments)
    return _command_line(own, *arguments)


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
