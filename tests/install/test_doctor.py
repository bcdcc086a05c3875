"""What `rabbet doctor` finds, and that its commands fix it."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import replace
from types import SimpleNamespace

import pytest
from filelock import FileLock
from gguf import GGUFWriter
from support.fake_installs import AVX2, GPU, ILLEGAL, NVIDIA, PC, library, wheel

from rabbet._cli.app import dispatch
from rabbet._cli.doctor import checks
from rabbet._install import installer
from rabbet._install.machine import VulkanGpu
from rabbet._models import store


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("RABBET_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("UV_RUN_RECURSION_DEPTH", raising=False)
    return tmp_path / "home"


def findings(check, *arguments):
    return list(check(*arguments, {}))


@pytest.mark.parametrize(
    ("machine", "make", "cause", "command"),
    [
        (PC, None, "is not installed", "rabbet install"),
        (PC, lambda: wheel(version="0.3.30"), "rabbet needs", "rabbet install"),
        (PC, lambda: wheel(ILLEGAL), "illegal instruction", "rabbet install"),
        (PC, lambda: wheel(needs="libcudart.so.99"), "libcudart.so.99: cannot open", "rabbet install"),
        (PC, lambda: wheel('-DFEATURES="SSE3 = 1 | "'), "does not use the CPU's AVX, AVX2", "rabbet install"),
        (NVIDIA, wheel, "cannot use the RTX 4060", "rabbet install cuda"),
        (replace(PC, vulkan=(VulkanGpu("RX 7600", False),)), wheel, "cannot use the RX 7600", "rabbet install vulkan"),
    ],
)
def test_the_command_fixes_the_build(site, index, capsys, machine, make, cause, command):
    site.machine = machine
    if make:
        site.put(make())
    for name in ("cpu", "cu124", "vulkan"):
        index.add(name, wheel() if name == "cpu" else wheel(GPU))
    assert dispatch(["doctor"]) == 1
    *_, problem, shown = capsys.readouterr().out.splitlines()
    assert cause in problem and shown.strip() == command
    assert not dispatch(command.split()[1:])
    assert findings(checks.check_llama_cpp, machine) == []


def test_missing_cuda_libraries_need_no_new_wheel(site):
    site.put(wheel(GPU, needs="libcudart.so.99"))
    [found] = findings(checks.check_llama_cpp, NVIDIA)
    site.install("", *shlex.split(found.command)[-2:])
    assert site.fetched == ["nvidia-cuda-runtime==99.*", "nvidia-cublas==99.*"]
    assert findings(checks.check_llama_cpp, NVIDIA) == []


def test_a_wheel_that_failed_is_not_offered_again(site, index):
    site.machine = NVIDIA
    index.add("cu124", wheel(GPU, ILLEGAL))
    index.add("cpu", wheel())
    installer.ensure()
    [found] = findings(checks.check_llama_cpp, NVIDIA)
    assert found.command == "rabbet install native" and "needs nvcc" in found.text


def test_what_may_be_faster_is_a_tip(site, capsys):
    site.machine = replace(PC, features=AVX2 | {"AVX512": True}, vulkan=(VulkanGpu("Iris Xe", True),))
    site.put(wheel())
    assert not dispatch(["doctor"])
    printed = capsys.readouterr().out
    assert (
        printed.count("Tip: ") == 2 and "install vulkan" in printed and "AVX512.\n    rabbet install native" in printed
    )


def test_no_tip_would_trade_the_gpu_for_a_native_build(site):
    site.put(wheel(GPU))
    assert findings(checks.check_llama_cpp, replace(NVIDIA, features=AVX2 | {"AVX512": True})) == []


def add_model(name, padding=0):
    def write(target, _):
        writer = GGUFWriter(target / "model.gguf", "llama")
        writer.add_string("padding", "x" * padding or "x")
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()

    return store.add(store.Entry(name, (name,), "1", ("model.gguf",)), write).files.weights[0]


def test_a_damaged_model_is_named(tmp_path):
    add_model("a/whole")
    os.truncate(add_model("a/cut"), 30)
    add_model(str(tmp_path / "gone folder")).unlink()
    commands = [found.command for found in findings(checks.check_store)]
    assert commands == [f"rabbet rm '{tmp_path}/gone folder'", "rabbet pull a/cut"]
    assert not dispatch(shlex.split(commands[0])[1:])
    assert len(findings(checks.check_store)) == 1


def test_a_damaged_import_with_a_tag_is_imported_again(tmp_path):
    add_model(f"{tmp_path}:Q4_K_M").unlink()
    assert [found.command for found in findings(checks.check_store)] == [f"rabbet pull {tmp_path}:Q4_K_M"]


def test_leftovers_are_found_but_not_a_running_download_or_the_users_folder(home):
    kept, lost, busy = (add_model(f"a/{name}", 1 << 20).parent for name in ("kept", "lost", "busy"))
    (lost / "entry.json").write_text("{")
    busy = busy.rename(busy.with_suffix(".partial"))
    shutil.copytree(busy, home / "models/mine")
    with FileLock(busy.with_suffix(".lock")):
        [found] = findings(checks.check_store)
    subprocess.run(found.command, shell=True, check=True)
    assert {path for path in (home / "models").iterdir() if path.is_dir()} == {kept, busy, home / "models/mine"}


@pytest.mark.parametrize(("free", "command"), [(2**30 - 1000, "rabbet rm a/large"), (0, "export RABBET_HOME=")])
def test_a_full_disk(monkeypatch, free, command):
    add_model("a/small"), add_model("a/large", 2000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    [found] = findings(checks.check_store)
    assert found.is_problem and found.command.startswith(command)


def test_a_home_that_is_a_file(home):
    home.touch()
    assert "is not a folder" in findings(checks.check_store)[0].text


def test_on_this_machine_it_reports_the_real_build(capsys):
    dispatch(["doctor"])
    facts = dict(line.split("  ", 1) for line in capsys.readouterr().out.split("\n\n")[0].splitlines())
    assert list(facts) == ["rabbet", "System", "CPU", "GPU", "Memory", "llama.cpp", "Built for", "Devices", "Store"]
    assert facts["Devices"].endswith("CPU") and "0 models" in facts["Store"]


def test_it_outlives_a_library_that_would_end_the_process(tmp_path):
    (tmp_path / "libllama.so").write_bytes(library(ILLEGAL))
    variables = os.environ | {"LLAMA_CPP_LIB_PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-m", "rabbet", "doctor"], env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "another CPU.\n    unset LLAMA_CPP_LIB_PATH" in done.stdout and "Store" in done.stdout


def test_rabbet_itself_finds_nvidias_packages(site):
    site.put(wheel(GPU, needs="libcudart.so.99"))
    binding = "import ctypes\nctypes.CDLL(__path__[0] + '/lib/libllama.so')\nraise RuntimeError('it was loaded')"
    (site.folder / "llama_cpp/__init__.py").write_text(binding)
    site.install("", "nvidia-cuda-runtime")
    done = subprocess.run(
        [sys.executable, "-c", "import rabbet._runtimes.llama_cpp.mtmd"], capture_output=True, text=True
    )
    assert "(it was loaded); `rabbet doctor`" in done.stderr


def test_a_binding_that_lacks_a_dependency(site, monkeypatch):
    site.put(wheel())
    monkeypatch.setattr(checks, "_devices", lambda: __import__("a_dependency"))
    [found] = findings(checks.check_llama_cpp, PC)
    assert (
        "a_dependency" in found.text and "pip install" in found.command and found.command.endswith("llama-cpp-python")
    )
