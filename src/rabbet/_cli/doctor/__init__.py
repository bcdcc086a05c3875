"""`rabbet doctor` and `rabbet install`. They import their work late, so that the other commands start quickly."""

import sys
from typing import Annotated

import typer

from rabbet._cli import terminal


def doctor() -> None:
    """Check llama.cpp, the machine and the store, and say how to mend what is wrong."""
    from rabbet._cli.doctor.checks import check_all
    from rabbet._install.machine import detect_machine

    report, has_problem = check_all(detect_machine())
    terminal.write(report, sys.stdout)
    if has_problem:
        raise typer.Exit(1)


def install(
    build: Annotated[
        str, typer.Argument(help="auto, cpu, cuda, metal, vulkan, native, or a wheel's index such as cu124.")
    ] = "auto",
) -> None:
    """Replace llama.cpp with a prebuilt wheel that suits this machine, or compile it."""
    from rabbet._install import installer

    installer.install(build)
