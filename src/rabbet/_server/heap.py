"""Keeps a long-running process from holding on to memory that it has freed."""

import ctypes
import gc
import platform
import threading
import time

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_SWEEP_PERIOD = 2  # seconds
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_heap_small() -> None:
    """Left alone, glibc gives threads heaps of their own, and lets ever larger blocks into them that it then keeps."""
    if _glibc:
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_THRESHOLD, 1 << 20), (_M_TRIM_THRESHOLD, 8 << 20)):
            _glibc.mallopt(option, value)


def keep_sweeping() -> None:
    """A failed request leaves cycles that hold its body. Sweeps are quick, since they skip what start-up made."""
    gc.collect()
    gc.freeze()
    threading.Thread(target=_sweep, name="rabbet-sweeper", daemon=True).start()


def _sweep() -> None:
    while True:
        began = time.thread_time()
        gc.collect()
        if _glibc:
            _glibc.malloc_trim(0)
        time.sleep(max(_SWEEP_PERIOD, 500 * (time.thread_time() - began)))
