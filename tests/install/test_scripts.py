"""The scripts themselves, in a copy of the checkout."""

import os
import platform
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pip
import pytest
from support.fake_installs import library, package, wheel

ROOT = Path(__file__).parents[2]


@pytest.fixture
def checkout(tmp_path):
    """Its environment's programs only write down how they were called."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("pyproject.toml", "constraints.txt", "calls"):
        (tmp_path / name).touch()
    for name in ("python", "rabbet"):
        (tmp_path / ".venv/bin" / name).write_text(f'#!/bin/sh\n[ "$1" = -c ] || echo {name} "$@" >> calls\n')
        (tmp_path / ".venv/bin" / name).chmod(0o755)
    return tmp_path


def calls(checkout, command, status=0):
    (checkout / "calls").write_text("")
    assert subprocess.run(command.split(), cwd=checkout).returncode == status
    return (checkout / "calls").read_text().splitlines()


def test_running_after_the_tests_installs_nothing(checkout):
    assert len(calls(checkout, "scripts/install dev")) == 1
    assert calls(checkout, "scripts/rabbet list") == ["rabbet list"]
    (checkout / "constraints.txt").write_text("changed")
    assert len(calls(checkout, "scripts/rabbet list")) == 2
    assert calls(checkout, "scripts/rabbet list") == ["rabbet list"]
    assert ".[dev]" in calls(checkout, "scripts/install dev")[0]


def test_a_build_can_be_asked_for_at_any_time(checkout):
    calls(checkout, "scripts/install dev")
    assert "--build=native" in calls(checkout, "scripts/install --build native")[0]
    assert calls(checkout, "scripts/install dev") == []
    assert (
        calls(checkout, "scripts/install --build", status=2) == calls(checkout, "scripts/install cuda", status=2) == []
    )


def test_an_empty_environment_gets_the_wheel_from_the_real_pip_with_no_compiler(tmp_path, index):
    venv.create(tmp_path / "env", symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "env"}))
    (site / "pip").symlink_to(Path(pip.__file__).parent)
    index.add("cpu", wheel('-DFEATURES=""', tag=f"linux_{platform.machine()}"))
    (tmp_path / "links").mkdir()
    for name, content in (package("project", "1", {"project.py": b""}), wheel(tag=f"linux_{platform.machine()}")):
        (tmp_path / "links" / name).write_bytes(content)
    variables = {"PATH": "", "PYTHONPATH": "", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path / "links")}
    command = [tmp_path / "env/bin/python", ROOT / "scripts/install.py", "--build", "cpu", "--", "project"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert (site / "llama_cpp/lib/libllama.so").read_bytes() == library('-DFEATURES=""')
    assert (site / "project.py").exists() and len(index.requests) == 2
    assert not list(site.glob("llama_cpp*/direct_url.json"))  # which would make `uv sync` replace it
