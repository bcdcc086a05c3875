"""The memory and the cores that this process may use."""

import ctypes
import math
import os
import re
import struct
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_DEVICES = Path("/sys/devices")
_EFFICIENT = 2 / 3  # of the fastest core's capacity


@dataclass(frozen=True, kw_only=True)
class Gpu:
    name: str  # llama.cpp's, such as CUDA0
    description: str = ""
    free: int = field(repr=False, compare=False)
    total: int = 0
    unified: bool = False  # whether its memory is a part of the system's
    maps_files: bool = field(default=False, repr=False)  # whether it reads weights in place, as the CPU does
    pointer: int = field(default=0, repr=False)


def free_memory() -> int:
    """Bytes of system memory. Cached files count as free."""
    allowed = [psutil.virtual_memory().available]
    for controller, limit, used in [("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")]:
        for group in _cgroups(controller):
            held = re.search(rf"^{used} (\d+)", _read(group / "memory.stat"), re.MULTILINE)
            allowed += [max(0, size - int(held[1] if held else 0)) for size in _numbers(group / limit)]
    return min(allowed)


def usable_cores() -> int:
    """Physical performance cores, within the process's affinity and quota.

    Two threads on one core gain nothing, and at each step all threads would wait for one on an efficiency core.
    """
    limits = [_performance_cores() or psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _cgroups(""):
        if len(quota := _numbers(group / "cpu.max")) == 2:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def _cgroups(controller: str) -> list[Path]:
    """The process's own and those above it. In version 2 the controller has no name."""
    own = re.search(rf"^\d+:{controller}:/(.*)", _read(_OWN_CGROUPS), re.MULTILINE)
    path = Path(own[1] if own else "")
    return [_CGROUP / controller / group for group in (path, *path.parents)]


def _performance_cores() -> int:
    """0 where the system does not say."""
    with suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "linux":
            return _linux_cores(os.sched_getaffinity(0))
        if sys.platform == "darwin":
            return _mac_cores(subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, timeout=5).stdout)
        if sys.platform == "win32":
            records, size = ctypes.create_string_buffer(1 << 16), ctypes.c_ulong(1 << 16)
            if ctypes.windll.kernel32.GetLogicalProcessorInformationEx(0, records, ctypes.byref(size)):
                return _windows_cores(records.raw[: size.value])
    return 0


def _linux_cores(allowed: set[int]) -> int:
    """Intel's efficiency cores are listed, and ARM's have a low capacity."""
    folders = {cpu: _DEVICES / f"system/cpu/cpu{cpu}" for cpu in allowed}
    spans = re.findall(r"(\d+)(?:-(\d+))?", _read(_DEVICES / "cpu_atom/cpus"))
    listed = {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}
    capacities = {cpu: sum(_numbers(folders[cpu] / "cpu_capacity")) for cpu in allowed - listed or allowed}
    least = _EFFICIENT * max(capacities.values())
    fast = [cpu for cpu, capacity in capacities.items() if capacity >= least]
    return len({_read(folders[cpu] / "topology/thread_siblings") for cpu in fast} - {""})


def _mac_cores(sysctl: bytes) -> int:
    efficient = re.findall(rb"perflevel(\d+)\.name: Efficiency", sysctl)
    levels = re.findall(rb"perflevel(\d+)\.physicalcpu: (\d+)", sysctl)
    return sum(int(cores) for level, cores in levels if level not in efficient)


def _windows_cores(records: bytes) -> int:
    """There is a record for each core, with its own size and a class that is highest for the fastest."""
    classes, offset = [], 0
    while offset < len(records):
        size, efficiency_class = struct.unpack_from("<4xIxB", records, offset)
        classes.append(efficiency_class)
        offset += size
    return classes.count(max(classes, default=0))


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text()
    return ""
