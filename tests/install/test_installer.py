"""From a machine and an index to an installed build."""

import time
from dataclasses import replace

import pytest
from support.fake_installs import GPU, ILLEGAL, NVIDIA, library, wheel

from rabbet import InvalidRequest
from rabbet._install import environment, installer
from rabbet._install import index as wheels
from rabbet._install.environment import InstallError

OWN = '-DFEATURES="AVX2 = 1 | "'
RUNTIME = "libcudart.so.99"  # which no machine has


def test_a_wheel_is_taken_and_no_compiler_needed(site, index, capsys):
    site.programs = set()
    for other in (wheel(version="0.3.37"), wheel(tag="musllinux_1_2_x86_64"), wheel(), wheel(version="0.3.99")):
        index.add("cpu", other)
    installer.ensure()
    assert index.requests == ["/whl/cpu/llama-cpp-python/", f"/releases/cpu/{wheel()[0]}"]
    assert environment.installed().name == "cpu" and not site.compiled
    assert "prebuilt cpu wheel" in capsys.readouterr().err
    assert [path.name for path in site.folder.parent.iterdir()] == ["site"]


def test_a_cuda_wheel_gets_the_libraries_that_it_lacks(site, index):
    site.machine = NVIDIA
    for name in ("cu125", "cu123", "cu121"):
        index.add(name, wheel(GPU, needs=RUNTIME))
    installer.ensure()
    assert index.downloads == ["cu123"] and environment.installed().name == "cu123"
    assert site.fetched == ["nvidia-cuda-runtime-cu12==12.*", "nvidia-cublas-cu12==12.*"]


def test_an_image_gets_the_cuda_wheel_that_it_names_with_no_driver(site, index):
    index.add("cu130", wheel(GPU, needs="libcuda.so.99"))
    with pytest.raises(InstallError):
        installer.ensure("cuda")
    installer.ensure("cu130")
    assert environment.installed().name == "cu130" and "nvidia-cublas==13.*" in site.fetched


@pytest.mark.parametrize(
    ("make", "digest", "cause"),
    [
        (lambda: wheel(GPU, ILLEGAL), None, "illegal instruction"),
        (lambda: wheel(GPU, '-DFEATURES="AVX512 = 1 | "'), None, "needs AVX512"),
        (lambda: wheel(GPU, needs="libmissing.so.1"), None, "libmissing.so.1"),
        (
            lambda: wheel(GPU, '-DCOMPUTE=(fputs("CUDA error: no kernel\\n#0", stderr), raise(SIGKILL))'),
            None,
            "no kernel",
        ),
        (wheel, None, "finds no GPU"),
        (lambda: (wheel()[0], wheel()[1].replace(b"\x7fELF", b"\x7fELK")), None, "is damaged"),
        (wheel, "0" * 64, "SHA-256"),
    ],
)
def test_a_wheel_that_does_not_work_gives_way_to_the_next_backend(site, index, capsys, make, digest, cause):
    site.machine = NVIDIA
    index.add("cu124", make(), digest)
    index.add("cu121", wheel(GPU))
    index.add("vulkan", wheel(GPU))
    installer.ensure()
    assert index.downloads == ["cu124", "vulkan"] and site.library == library(GPU)
    assert cause in capsys.readouterr().err


def test_a_broken_download_goes_on_where_it_stopped(site, index):
    index.add("cpu", wheel())
    index.breaks = 2
    installer.ensure()
    assert index.downloads == ["cpu"] * 3 and environment.installed().name == "cpu"


@pytest.mark.parametrize("trouble", ["silent", "503", "no wheel", "old CPU", "breaks"])
def test_without_a_wheel_it_says_why_and_compiles(site, index, monkeypatch, capsys, trouble):
    monkeypatch.setattr(wheels, "_ANSWER_SECONDS", 0.2 if trouble == "silent" else 5)
    site.machine = replace(NVIDIA, features={"AVX512": False, "AVX2": False}) if trouble == "old CPU" else NVIDIA
    site.cached = ('-DFEATURES=""',)
    index.add("cpu", wheel(tag="win_amd64") if trouble == "no wheel" else wheel())
    index.status, index.breaks = 503 if trouble == "503" else None, 9
    if trouble == "silent":
        index.answering.clear()
    began = time.monotonic()
    installer.ensure()
    said = capsys.readouterr().err
    causes = {"silent": "no answer", "no wheel": "no cpu wheel", "old CPU": "lacks AVX2", "breaks": "connection broke"}
    assert causes.get(trouble, trouble) in said and "Compiling llama.cpp" in said
    assert site.compiled == [("", True)] and time.monotonic() - began < 8
    if trouble in ("silent", "503"):
        assert len(index.requests) == 1


def test_with_no_compiler_either_the_error_says_so(site):
    site.programs = set()
    with pytest.raises(InstallError, match=r"needs a C\+\+ compiler"):
        installer.ensure()


def test_a_native_build_asks_no_index_and_is_made_once(site, index):
    site.machine, site.programs = NVIDIA, {"c++", "nvcc"}
    installer.ensure("native")
    installer.ensure("native")
    assert site.compiled == [("-DGGML_CUDA=on", False)] and not index.requests


def test_a_cached_build_for_another_cpu_is_compiled_again(site):
    site.cached = (ILLEGAL,)
    installer.ensure("native")
    assert site.compiled == [("", True), ("", False)] and site.library == library()


def test_a_compiled_build_that_does_not_work_is_not_kept(site, index, monkeypatch):
    index.add("cpu", wheel())
    site.made = {"-DGGML_AVX512=on": wheel(ILLEGAL, tag="linux_x86_64")}
    for _ in ("with no build", "with a wheel"):
        before = environment.installed()
        monkeypatch.setenv("CMAKE_ARGS", "-DGGML_AVX512=on")
        with pytest.raises(InstallError, match="does not work here"):
            installer.ensure("native")
        assert environment.installed() == before
        monkeypatch.delenv("CMAKE_ARGS")
        installer.ensure()
        assert site.library == library()


def test_a_first_build_that_fails_on_the_gpu_is_compiled_for_the_cpu(site):
    site.machine, site.programs = NVIDIA, {"c++", "nvcc"}
    site.made = {"-DGGML_CUDA=on": wheel(ILLEGAL, tag="linux_x86_64")}
    installer.ensure("native")
    assert site.library == library()


def test_an_image_compiles_for_cuda_with_no_driver(site, monkeypatch):
    site.made = {"-DGGML_CUDA=on": wheel(GPU, needs="libcuda.so.99", tag="linux_x86_64")}
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_CUDA=on")
    installer.ensure()
    assert environment.installed().origin.cmake_args == "-DGGML_CUDA=on"


def test_options_for_llama_cpp_ask_for_a_native_build_and_outlast_an_upgrade(site, index, monkeypatch):
    index.add("cpu", wheel())
    monkeypatch.setenv("CMAKE_ARGS", "-DCMAKE_AR=ar")
    installer.ensure()
    assert environment.installed().name == "cpu"
    for flags in ("-DGGML_BLAS=on", "-DGGML_HIP=on"):
        monkeypatch.setenv("CMAKE_ARGS", flags)
        installer.ensure("auto" if "BLAS" in flags else "native")
    monkeypatch.delenv("CMAKE_ARGS")
    monkeypatch.setattr(installer, "VERSION", "0.4")
    installer.ensure()
    assert [flags for flags, _ in site.compiled] == ["-DGGML_BLAS=on", "-DGGML_HIP=on", "-DGGML_HIP=on"]


def test_the_users_build_is_never_replaced_unasked(site, index):
    index.add("cpu", wheel())
    installer.ensure()
    site.put(wheel(OWN))
    installer.ensure()
    assert site.library == library(OWN) and environment.installed().origin is None
    site.put(wheel(OWN, version="0.3.30"))
    with pytest.raises(InstallError, match="--build auto"):
        installer.ensure()
    assert site.library == library(OWN)
    installer.ensure("auto")
    assert site.library == library()


def test_a_wheel_that_is_asked_for_and_fails_costs_nothing(site, index):
    site.put(wheel(OWN))
    index.add("vulkan", wheel())
    with pytest.raises(InstallError, match="native"):
        installer.install("vulkan")
    assert site.library == library(OWN) and not site.compiled


def test_bad_input_gets_a_clear_error(site, monkeypatch):
    with pytest.raises(InvalidRequest, match="choose from auto, cpu"):
        installer.install("gpu")
    for url in ("/a/folder", "http://me:secret@127.0.0.1/whl"):
        monkeypatch.setenv("RABBET_WHEEL_INDEX", url)
        with pytest.raises(InvalidRequest, match="RABBET_WHEEL_INDEX") as raised:
            installer.ensure()
        assert "secret" not in str(raised.value)


def test_compiling_shows_progress_and_a_failure_its_cause(monkeypatch, capsys):
    script = "echo '  [12/345] /usr/bin/c++ -c ggml.cpp'; echo 'error: no nvcc'; exit 1"
    monkeypatch.setattr(environment, "install_command", lambda: ["sh", "-c", script])
    monkeypatch.setattr(environment, "_LOG_SECONDS", 0)
    with pytest.raises(InstallError, match="compiling failed"):
        environment.install("Compiling")
    said = capsys.readouterr().err
    assert "Compiling: 12 of 345 (0:0" in said and "error: no nvcc" in said
