"""Keeps a long-running process from holding on to memory that it has freed."""

import ctypes
import gc
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def keep_heap_small() -> None:
    """Left alone, glibc gives threads heaps of their own, and lets ever larger blocks into them that it then keeps."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_THRESHOLD, 1 << 20), (_M_TRIM_THRESHOLD, 8 << 20)):
            ctypes.CDLL(None).mallopt(option, value)


def collect_promptly() -> None:
    """Python collects old cycles more rarely the more objects there are, so what start-up made is left out."""
    gc.collect()
    gc.freeze()
    gc.collect()
