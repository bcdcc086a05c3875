"""Whether llama.cpp works, and makes the most of the machine."""

import os
import re
from pathlib import Path

from rabbet._cli.doctor.report import Finding, Report, command_line, rabbet_command, size
from rabbet._install import builds, cuda, environment, native
from rabbet._install.builds import NATIVE, PACKAGE, VERSION
from rabbet._install.environment import Installed
from rabbet._install.machine import Machine
from rabbet._install.probe import Probe, probe

_OVERRIDE = "LLAMA_CPP_LIB_PATH"
_ESSENTIAL = {"AVX2", "NEON"}  # without these, quantised weights are multiplied a few numbers at a time


def examine(machine: Machine, report: Report) -> None:
    present = environment.installed()
    if present is None:
        report.facts["llama.cpp"] = "none"
        report.findings.append(Finding(f"{PACKAGE} is not installed.", rabbet_command("install")))
        return
    override = os.environ.get(_OVERRIDE)
    report.facts["llama.cpp"] = f"{PACKAGE} {present.version}, {f'with {override}' if override else _kind(present)}"
    if present.version != VERSION:
        report.findings.append(Finding(f"rabbet needs {PACKAGE} {VERSION}.", rabbet_command("install")))
        return
    found = probe(Path(override) if override else present.libraries, machine)
    if found.features:
        report.facts["Built for"] = " ".join(found.features)
    if found.fault:
        command = f"unset {_OVERRIDE}" if override else _cure(found.fault, present, machine)
        report.findings.append(Finding(f"llama.cpp {found.fault}.", command))
        return
    try:
        report.facts["Devices"] = ", ".join(_devices())
    except Exception as error:  # the library works, so this is its Python binding
        cause = error.__cause__ or error
        lacks = isinstance(cause, ModuleNotFoundError) and not str(cause.name).startswith("llama_cpp")
        command = command_line(*environment.install_command(PACKAGE)) if lacks else rabbet_command("install")
        report.findings.append(Finding(f"{PACKAGE} cannot be used: {cause}.", command))
        return
    report.findings += filter(None, (_unused_gpu(found, present, machine), _unused_features(found, present, machine)))


def _kind(present: Installed) -> str:
    if present.name is None:
        return "a build that you installed"
    return "compiled here" if present.name == NATIVE else f"the prebuilt {present.name} wheel"


def _devices() -> list[str]:
    from rabbet._runtimes.llama_cpp.devices import gpus

    return [*(f"{gpu.name} ({gpu.description}, {size(gpu.free)} of {size(gpu.total)} free)" for gpu in gpus()), "CPU"]


def _cure(fault: str, present: Installed, machine: Machine) -> str:
    if machine.cuda and (missing := re.search(r"libcu(?:dart|blas|blasLt)\.so\.(\d+)\S*: cannot open", fault)):
        return command_line(*environment.install_command(*cuda.packages(int(missing[1]))))
    if present.origin and present.origin.choice == NATIVE and native.has_compiler(machine):
        options = f"CMAKE_ARGS={command_line(present.origin.cmake_args)} " if present.origin.cmake_args else ""
        return options + rabbet_command("install", NATIVE)
    return rabbet_command("install")


def _unused_gpu(found: Probe, present: Installed, machine: Machine) -> Finding | None:
    if found.has_gpu:
        return None
    *backends, _ = builds.backends(machine)
    if not backends:
        if not machine.vulkan or not builds.suitable("vulkan", machine):
            return None
        text = f"This build does not use the integrated {machine.vulkan[0].name}, which may be faster than the CPU."
        return Finding(text, rabbet_command("install", "vulkan"), is_problem=False)
    names = [gpu.name for gpu in machine.cuda] + [gpu.name for gpu in machine.vulkan if not gpu.integrated]
    text = f"This build cannot use the {names[0] if names else 'Apple GPU'}."
    # A wheel that has been tried here in vain is not offered again.
    tried = present.origin.rejected if present.origin else ()
    usable = (name for name in backends if name not in tried and builds.suitable(name, machine))
    if backend := next(usable, None):
        return Finding(text, rabbet_command("install", backend))
    toolkit = native.missing_toolkit(machine)
    needs = f", and compiling needs {toolkit}" if toolkit else ""
    return Finding(f"{text} No wheel works for it{needs}.", _compile(machine))


def _unused_features(found: Probe, present: Installed, machine: Machine) -> Finding | None:
    unused = [name for name, is_there in machine.features.items() if is_there and name not in found.features]
    is_problem = bool(_ESSENTIAL.intersection(unused))
    # The rest matters little beside a GPU, and what a compiler has left out here it would leave out again.
    if not is_problem and (not unused or found.has_gpu or present.name == NATIVE):
        return None
    text = f"This build does not use the CPU's {', '.join(unused)}."
    is_wheel = present.name not in (None, NATIVE)
    has_wheel = is_problem and not is_wheel and builds.suitable("cpu", machine)
    return Finding(text, rabbet_command("install") if has_wheel else _compile(machine), is_problem)


def _compile(machine: Machine) -> str:
    first = None if native.has_compiler(machine) else native.compiler_command(machine)
    return f"{f'{first} && ' if first else ''}{rabbet_command('install', NATIVE)}"
