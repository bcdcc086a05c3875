"""The commands, which import their work late so that the others start quickly."""

import sys
from typing import Annotated

import typer

from rabbet._cli import terminal


def doctor() -> None:
    """Check llama.cpp, the machine and the store, and say how to mend what is wrong."""
    from rabbet._cli.doctor.checks import check_all
    from rabbet._install.machine import detect_machine

    report = check_all(detect_machine())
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
