"""The `rabbet` command."""

import gc
import os
import sys
from typing import NoReturn

_INTERRUPTED = 130


def main() -> NoReturn:
    try:
        from rabbet._cli.app import dispatch

        status = dispatch(sys.argv[1:])
    except KeyboardInterrupt:
        status = _INTERRUPTED
    if status:
        os._exit(status)  # an orderly exit would wait for llama.cpp's batch, and flush a stream that may be broken
    gc.freeze()  # or the interpreter would search all that was imported for garbage as it ends
    sys.exit()
