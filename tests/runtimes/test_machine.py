"""Cores and memory, as each system describes them."""

import struct

import pytest

from rabbet._runtimes.llama_cpp import machine


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


ALDER_LAKE = {"cpu_atom/cpus": "12-19"} | {
    f"system/cpu/cpu{cpu}/topology/thread_siblings": f"{3 << cpu // 2 * 2 if cpu < 12 else 1 << cpu:x}"
    for cpu in range(20)
}
BIG_LITTLE = {
    f"system/cpu/cpu{cpu}/{name}": text
    for cpu, capacity in enumerate([325] * 4 + [870] * 3 + [1024])
    for name, text in {"cpu_capacity": capacity, "topology/thread_siblings": f"{1 << cpu:x}"}.items()
}


@pytest.mark.parametrize(
    ("files", "allowed", "cores"),
    [
        (ALDER_LAKE, range(20), 6),
        (ALDER_LAKE, [0, 1, 2, 12], 2),
        (ALDER_LAKE, range(12, 16), 4),
        (BIG_LITTLE, range(8), 4),
        (BIG_LITTLE, range(3), 3),
        ({}, range(8), 0),
    ],
)
def test_linux_s_efficiency_cores_are_not_counted(files, allowed, cores, tmp_path, monkeypatch):
    write(tmp_path, files)
    monkeypatch.setattr(machine, "_DEVICES", tmp_path)
    assert machine._linux_cores(set(allowed)) == cores


@pytest.mark.parametrize(
    ("levels", "cores"), [({"Performance": 8, "Efficiency": 4}, 8), ({"Super": 6, "Performance": 12}, 18), ({}, 0)]
)
def test_a_mac_s_efficiency_cores_are_not_counted(levels, cores):
    form = "hw.perflevel{0}.physicalcpu: {2}\nhw.perflevel{0}.physicalcpu_max: {2}\nhw.perflevel{0}.name: {1}\n"
    text = "".join(form.format(index, *level) for index, level in enumerate(levels.items()))
    assert machine._mac_cores(f"hw.physicalcpu: 12\n{text}".encode()) == cores


@pytest.mark.parametrize(("classes", "cores"), [([1] * 6 + [0] * 8, 6), ([0] * 8, 8)])
def test_windows_s_efficiency_cores_are_not_counted(classes, cores):
    assert machine._windows_cores(b"".join(struct.pack("<IIBB38x", 0, 48, 1, each) for each in classes)) == cores


def test_a_container_s_limits_count_less_what_it_holds(tmp_path, monkeypatch):
    write(tmp_path, {"memory.max": 9000, "memory.stat": "anon 2000\nfile 5000\nanon_thp 7", "cpu.max": "50000 100000"})
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    assert (machine.free_memory(), machine.usable_cores()) == (7000, 1)


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/jobs/one", {"jobs/memory.max": 9000, "jobs/memory.stat": "anon 2000", "jobs/one/memory.max": "max"}),
        ("4:memory:/one", {"memory/one/memory.limit_in_bytes": 9000, "memory/one/memory.stat": "total_rss 2000"}),
        ("4:memory:/host/one", {"memory/memory.limit_in_bytes": 9000, "memory/memory.stat": "total_rss 2000"}),
    ],
    ids=["a slice", "version 1", "version 1 in a container"],
)
def test_the_limit_of_any_group_around_the_process_counts(own, files, tmp_path, monkeypatch):
    write(tmp_path, files | {"own": own})
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    assert machine.free_memory() == 7000
