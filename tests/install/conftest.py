import importlib.metadata
import io
import os
import shutil
import threading
import zipfile
from pathlib import Path

import pytest
from support.fake_installs import PC, Index, library, wheel

from rabbet._install import environment, installer, machine, native


@pytest.fixture(autouse=True)
def index(monkeypatch):
    """No test here may ask the real one."""
    with Index() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("RABBET_WHEEL_INDEX", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("CMAKE_ARGS", raising=False)
        yield server
        server.answering.set()
        server.shutdown()


class Site:
    """An environment on a machine, with a package installer that unpacks fake wheels."""

    def __init__(self, folder):
        self.folder, self.machine = folder, PC
        self.programs = {"c++"}
        self.compiled, self.fetched = [], []  # each build's (CMAKE_ARGS, may be cached); other packages
        self.cached = ()  # the flags of what the installer's cache holds
        self.made = {}  # by CMAKE_ARGS, the wheel that the compiler makes, if not a plain one

    def put(self, wheel):
        for old in self.folder.glob("llama_cpp*"):
            shutil.rmtree(old)
        zipfile.ZipFile(io.BytesIO(wheel[1])).extractall(self.folder)

    def package(self):
        return next(map(importlib.metadata.PathDistribution, self.folder.glob("llama_cpp*.dist-info")), None)

    def install(self, _, *arguments, variables=None):
        if "--find-links" in arguments:
            [path] = Path(arguments[arguments.index("--find-links") + 1]).glob("*.whl")
            self.put((path.name, path.read_bytes()))
        elif "--no-binary" in arguments:
            may_be_cached = "--no-cache-dir" not in arguments
            self.compiled.append((variables["CMAKE_ARGS"], may_be_cached))
            self.put(self.made.get(variables["CMAKE_ARGS"]) or wheel(*self.cached * may_be_cached, tag="linux_x86_64"))
        else:
            self.fetched += arguments
            runtime = self.folder / "nvidia/cuda_runtime/lib/libcudart.so.99"
            runtime.parent.mkdir(parents=True)
            runtime.write_bytes(library("-Wl,-soname,libcudart.so.99"))

    @property
    def library(self):
        return (self.folder / "llama_cpp/lib/libllama.so").read_bytes()


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path / "site")
    site.folder.mkdir()
    monkeypatch.setattr(environment, "_package", site.package)
    monkeypatch.setattr(environment, "install", site.install)
    monkeypatch.setattr(environment.sys, "prefix", str(tmp_path))
    for module in (installer, machine):
        monkeypatch.setattr(module, "detect_machine", lambda: site.machine)
    monkeypatch.setattr(native, "which", lambda program: program in site.programs)
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(site.folder), prepend=os.pathsep)
    return site
