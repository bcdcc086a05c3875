"""Calls a function in another process, since a driver or a foreign build can crash or hang the one that loads it."""

import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_PROGRAM = """
import importlib, os, pickle, sys
root, module, name, *arguments = sys.argv[1:]
sys.path.insert(0, root)
result = getattr(importlib.import_module(module), name)(*arguments)
print("\\nresult:" + pickle.dumps(result).hex(), flush=True)
os._exit(0)
"""
_ILLEGAL_INSTRUCTION = (-signal.SIGILL, 0xC000001D)


class Failed(Exception):
    """The message completes a sentence that begins with "it"."""


def call(function: Callable[..., object], *arguments: str, seconds: float) -> Any:
    root = str(Path(__file__).parents[2])
    command = [sys.executable, "-P", "-c", _PROGRAM, root, function.__module__, function.__name__, *arguments]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise Failed(f"does not answer within {seconds:g} seconds") from None
    if done.returncode == 0 and "\nresult:" in done.stdout:
        return pickle.loads(bytes.fromhex(done.stdout.rpartition("\nresult:")[2].split()[0]))
    lines = done.stderr.strip().splitlines() or ["no message"]
    if done.returncode in _ILLEGAL_INSTRUCTION or "0xc000001d" in lines[-1]:  # ctypes catches it on Windows
        raise Failed("dies of an illegal instruction: it was built for another CPU")
    if done.returncode == 1:
        raise Failed(f"does not load: {lines[-1].removeprefix('OSError: ')}")
    cause = next((line for line in lines if "error" in line.lower()), lines[-1])  # a backtrace follows ggml's message
    raise Failed(f"crashes with status {done.returncode}: {cause}")
