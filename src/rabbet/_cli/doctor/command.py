"""The commands."""

import platform
import sys
from typing import Annotated

import typer

from rabbet._cli import terminal


def doctor() -> None:
    """Check llama.cpp, the machine and the store, and say how to mend what is wrong."""
    from importlib.metadata import version

    import psutil

    from rabbet._cli.doctor import build, store
    from rabbet._cli.doctor.report import Report, size
    from rabbet._install.machine import look
    from rabbet._runtimes.llama_cpp.machine import free_memory, usable_cores

    machine = look()
    features = " ".join(name for name, is_there in machine.features.items() if is_there)
    report = Report(
        {
            "rabbet": f"{version('rabbet')}, with Python {platform.python_version()} in {sys.prefix}",
            "System": machine.platform_text,
            "CPU": f"{usable_cores()} usable cores; {features or 'no known vector instructions'}",
            "GPU": machine.gpu_text,
            "Memory": f"{size(free_memory())} of {size(psutil.virtual_memory().total)} free",
        }
    )
    build.examine(machine, report)
    store.examine(report)
    terminal.write(str(report), sys.stdout)
    if any(finding.is_problem for finding in report.findings):
        raise typer.Exit(1)


def install(
    build: Annotated[
        str, typer.Argument(help="auto, cpu, cuda, metal, vulkan, native, or a wheel's index such as cu124.")
    ] = "auto",
) -> None:
    """Replace llama.cpp with a prebuilt wheel that suits this machine, or compile it."""
    from rabbet._install import installer

    installer.install(build)
