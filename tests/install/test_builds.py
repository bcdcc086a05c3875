"""Which build a machine gets."""

import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from support.fake_installs import AVX2, ILLEGAL, MAC, MANYLINUX, NVIDIA, PC, library

from rabbet._install import builds, cuda, environment, index, machine
from rabbet._install.machine import CudaGpu, Machine, VulkanGpu
from rabbet._install.probe import check_build


def nvidia(driver, *capabilities):
    return replace(PC, cuda=tuple(CudaGpu("GPU", driver, capability) for capability in capabilities))


@pytest.mark.parametrize(
    ("computer", "names"),
    [
        (PC, "cpu"),
        (MAC, "metal cpu"),
        (NVIDIA, "cu124 vulkan cpu"),
        (nvidia((13, 1), (12, 0)), "cu130 cpu"),
        (nvidia((12, 8), (8, 6)), "cu125 cpu"),
        (nvidia((13, 0), (8, 6), (6, 1)), "cu125 cpu"),  # CUDA 13 has dropped the older card
        (nvidia((12, 0), (8, 6)), "cu118 cpu"),
        (nvidia((12, 0), (9, 0)), "cpu"),
        (nvidia((12, 4), (5, 2)), "cpu"),
        (replace(PC, vulkan=(VulkanGpu("RX 7600", False),)), "vulkan cpu"),
        (replace(PC, vulkan=(VulkanGpu("Iris Xe", True),)), "cpu"),
        (replace(NVIDIA, features=AVX2 | {"AVX2": False}), ""),
    ],
)
def test_the_builds_that_are_tried(computer, names):
    best = [builds.suitable(backend, computer)[:1] for backend in builds.backends(computer)]
    assert [build.name for found in best for build in found] == names.split()


@pytest.mark.parametrize(
    ("computer", "fitting"),
    [
        (PC, [MANYLINUX, "manylinux_2_35_x86_64"]),
        (replace(PC, runtime_version=(2, 31)), [MANYLINUX]),
        (replace(PC, runtime="musl", runtime_version=(1, 2)), ["musllinux_1_2_x86_64"]),
        (replace(PC, architecture="aarch64"), ["manylinux2014_aarch64"]),
        (replace(PC, architecture="riscv64"), ["linux_riscv64"]),
        (MAC, ["macosx_11_0_arm64"]),
        (replace(MAC, architecture="x86_64"), []),
        (Machine("Windows", "x86_64"), ["win_amd64"]),
    ],
)
def test_the_wheels_that_fit(computer, fitting):
    tags = [MANYLINUX, "manylinux_2_35_x86_64", "musllinux_1_2_x86_64", "manylinux2014_aarch64", "linux_riscv64"]
    tags += ["macosx_11_0_arm64", "win_amd64", "pyemscripten_2026_0_wasm32"]
    name = f"llama_cpp_python-{builds.VERSION}-py3-none-{{}}.whl"
    assert [tag for tag in tags if builds.wheel_fits(name.format(tag), computer)] == fitting


@pytest.mark.parametrize(
    "start", ["llama_cpp_python-0.3.3", f"numpy-{builds.VERSION}", f"../llama_cpp_python-{builds.VERSION}"]
)
def test_no_other_file_is_taken(start):
    assert not builds.wheel_fits(f"{start}-py3-none-{MANYLINUX}.whl", PC)


def test_the_project_names_the_same_version_and_index(monkeypatch):
    monkeypatch.delenv("RABBET_WHEEL_INDEX")
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert f"{builds.PACKAGE}=={builds.VERSION}" in project["project"]["dependencies"]
    assert index.root() == "https://abetlen.github.io/llama-cpp-python/whl"
    assert project["tool"]["uv"]["index"] == [{"name": builds.PACKAGE, "url": f"{index.root()}/cpu", "explicit": True}]
    assert list(project["tool"]["uv"]["sources"]) == [builds.PACKAGE]


def test_nvidia_renamed_its_packages_for_cuda_13():
    assert cuda.packages(12) == ["nvidia-cuda-runtime-cu12==12.*", "nvidia-cublas-cu12==12.*"]
    assert cuda.packages(13) == ["nvidia-cuda-runtime==13.*", "nvidia-cublas==13.*"]


@pytest.mark.parametrize(
    ("flags", "found"), [((), (CudaGpu("RTX 4060", (12, 4), (8, 9)),)), ((ILLEGAL,), ())], ids=["works", "crashes"]
)
def test_gpus_are_asked_of_their_drivers(tmp_path, monkeypatch, flags, found):
    for constant, name in (("_CUDA", "libcuda.so.1"), ("_VULKAN", "libvulkan.so.1")):
        (tmp_path / name).write_bytes(library(*flags))
        monkeypatch.setattr(machine, constant, str(tmp_path / name))
    here = machine.detect_machine()
    assert (here.cuda, here.vulkan) == (found, (VulkanGpu("RX 7600", False), VulkanGpu("Iris Xe", True)))


def test_a_mac_is_asked_for_its_features(monkeypatch):
    reported = "hw.optional.arm.FEAT_DotProd: 1\nhw.optional.arm.FEAT_I8MM: 0\nhw.optional.neon: 1\n"
    monkeypatch.setattr(machine, "_output", lambda *_: reported)
    for name, value in {"system": "Darwin", "machine": "arm64", "mac_ver": ("15.1",)}.items():
        monkeypatch.setattr(machine.platform, name, lambda value=value: value)
    assert machine.detect_machine() == replace(MAC, features={"NEON": True, "DOTPROD": True, "MATMUL_INT8": False})


@pytest.mark.parametrize(("kernel", "lacking"), [("5.10.16-WSL2", ["AVX512"]), ("6.1.0", ["AVX512", "AVX_VNNI"])])
def test_a_feature_is_not_lacking_because_linux_is_too_old_to_list_it(monkeypatch, kernel, lacking):
    monkeypatch.setattr(machine.Path, "read_text", lambda _: "flags\t: avx avx2\n")
    monkeypatch.setattr(machine.platform, "release", lambda: kernel)
    here = replace(PC, features=machine._features("Linux", "x86_64"))
    assert here.lacks(("AVX2", "AVX512", "AVX_VNNI")) == lacking


def test_the_real_library_computes_with_features_that_this_cpu_has():
    here = machine.detect_machine()
    found = check_build(environment.installed().libraries, here)
    assert found.fault is None
    assert any(here.features.get(name) for name in found.features)
