"""llama.cpp's quantiser, for the importer."""

import ctypes
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from rabbet._core.errors import ModelError
from rabbet._runtimes.llama_cpp.library import llama, log_callback, take_errors
from rabbet._runtimes.llama_cpp.machine import usable_cores

_BUFFER_BYTES = 64 << 20
_TENSOR_BEGUN = re.compile(rb"\[ *\d+/ *\d+\] ")  # in llama.cpp's log


def quantise(source: Path, target: Path, file_type: int, on_tensor: Callable[[], object]) -> None:
    """Runs in a child process, since the call takes minutes and nothing but a kill stops it."""
    command = [sys.executable, "-P", "-m", __name__, str(source), str(target), str(int(file_type))]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env) as child:
        assert child.stdout
        last_line = b""
        try:
            for line in child.stdout:
                if _TENSOR_BEGUN.match(line):
                    on_tensor()
                else:
                    last_line = line
        except BaseException:
            child.kill()
            child.wait()
            raise
    if child.returncode:
        cause = last_line.decode(errors="replace").strip() if child.returncode > 0 else f"signal {-child.returncode}"
        raise ModelError(f"llama.cpp's quantiser failed: {cause}")


def _report(level: int, text: bytes, data: object) -> None:
    log_callback(level, text, data)
    if begun := _TENSOR_BEGUN.match(text):
        try:
            os.write(sys.stdout.fileno(), begun[0] + b"\n")
        except OSError:  # The parent was killed.
            os._exit(1)


def _main(source: str, target: str, file_type: str) -> None:
    callback = llama.llama_log_callback(_report)
    llama.llama_log_set(callback, None)
    params = llama.llama_model_quantize_default_params()
    params.ftype, params.nthread, params.max_buf_size = int(file_type), usable_cores(), _BUFFER_BYTES
    if llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)):
        sys.exit(take_errors())


if __name__ == "__main__":
    _main(*sys.argv[1:])
