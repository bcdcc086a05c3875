"""Machines, tiny wheels of llama-cpp-python, and an index of them on loopback."""

import hashlib
import io
import shutil
import subprocess
import tempfile
import threading
import zipfile
from base64 import urlsafe_b64encode
from dataclasses import replace
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from rabbet._install.builds import VERSION
from rabbet._install.machine import CudaGpu, Machine, VulkanGpu

AVX2 = dict.fromkeys(("AVX", "AVX2", "FMA", "F16C", "BMI2"), True) | {"AVX512": False}
PC = Machine("Linux", "x86_64", "glibc", (2, 36), AVX2)
NVIDIA = replace(PC, cuda=(CudaGpu("RTX 4060", (12, 4), (8, 9)),), vulkan=(VulkanGpu("RTX 4060", False),))
MAC = Machine("Darwin", "aarch64", "macOS", (15, 1))
MANYLINUX = "manylinux2014_x86_64.manylinux_2_17_x86_64"

ILLEGAL = "-DCOMPUTE=raise(SIGILL)"
GPU = "-DGPU=1"
COMPILER = shutil.which("cc")


@cache
def library(*flags, needs=None):
    if not COMPILER or not Path("/proc/cpuinfo").exists():
        pytest.skip("needs Linux and a C compiler")
    with tempfile.TemporaryDirectory() as folder:
        if needs:
            Path(folder, needs).write_bytes(library(f"-Wl,-soname,{needs}"))
            flags = (*flags, "-Wl,--no-as-needed", needs)
        source = Path(__file__).parents[1] / "install" / "fake_llama.c"
        subprocess.run([COMPILER, "-shared", "-fPIC", "-o", "out", source, *flags], cwd=folder, check=True)
        return Path(folder, "out").read_bytes()


def package(name, version, files, tag="any"):
    """A wheel's name and bytes."""
    info = f"{name}-{version}.dist-info"
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n".encode(),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-{tag}\n".encode(),
    }
    digests = {
        path: urlsafe_b64encode(hashlib.sha256(data).digest()).decode().strip("=") for path, data in files.items()
    }
    record = "".join(f"{path},sha256={digests[path]},{len(data)}\n" for path, data in files.items())
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for path, data in (files | {f"{info}/RECORD": f"{record}{info}/RECORD,,\n"}).items():
            archive.writestr(path, data)
    return f"{name}-{version}-py3-none-{tag}.whl", content.getvalue()


def wheel(*flags, needs=None, tag=MANYLINUX, version=VERSION):
    files = {"llama_cpp/__init__.py": b"", "llama_cpp/lib/libllama.so": library(*flags, needs=needs)}
    if needs:
        files["llama_cpp/lib/libggml-cuda.so"] = b""
    return package("llama_cpp_python", version, files, tag)


class Index(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/whl"
        self.files, self.requests = {}, []
        self.status = None  # to answer everything with
        self.breaks = 0  # how many downloads end halfway
        self.answering = threading.Event()
        self.answering.set()

    def add(self, build, wheel, digest=None):
        name, content = wheel
        self.files[f"/releases/{build}/{name}"] = content
        link = f'<a href="/releases/{build}/{name}#sha256={digest or hashlib.sha256(content).hexdigest()}">{name}</a>'
        page = f"/whl/{build}/llama-cpp-python/"
        self.files[page] = self.files.get(page, b"") + link.encode()

    @property
    def downloads(self):
        return [path.split("/")[2] for path in self.requests if path.endswith(".whl")]

    def handle_error(self, *_):
        """A client that has given up."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        index = self.server
        index.requests.append(self.path)
        index.answering.wait(10)
        if index.status or self.path not in index.files:
            return self.send_error(index.status or 404)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        content = index.files[self.path][start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        if index.breaks and self.path.endswith(".whl"):
            index.breaks -= 1
            content = content[: len(content) // 2]
        return self.wfile.write(content)

    def log_message(self, *_):
        pass
