"""A server that runs as a child process for as long as it is measured."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2

from rabbet._bench.client import Server
from rabbet._core.errors import BackendError

RABBET_SERVE = (sys.executable, "-m", "rabbet", "serve")


@dataclass(frozen=True)
class ServerProcess:
    server: Server
    pid: int

    def peak_memory(self) -> int | None:
        return peak_memory(self.pid)


def peak_memory(pid: int) -> int | None:
    """The most bytes that a process has had resident, mapped weights included. Only Linux tells."""
    status = Path(f"/proc/{pid}/status")
    found = re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes()) if status.exists() else None
    return int(found[1]) << 10 if found else None


@contextmanager
def started(name: str, command: Sequence[str]) -> Iterator[ServerProcess]:
    """`command` must take `--port` and answer `/health`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    keyless = {variable: value for variable, value in os.environ.items() if variable != "RABBET_API_KEY"}
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log,
        # A new client for each poll would take a tenth of a core, while rabbet may be timing the model.
        httpx2.Client(base_url=url, timeout=1, trust_env=False, headers={"Connection": "close"}) as http,
    ):
        process = subprocess.Popen(
            [*command, "--port", str(port)], stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=keyless
        )
        try:
            while not _is_healthy(http):
                if process.poll() is not None:
                    log.seek(0)
                    cause = log.read().strip().rpartition("\n")[2].removeprefix("rabbet: ")
                    raise BackendError(f"the server did not start: {cause or f'exit status {process.returncode}'}")
                time.sleep(0.2)
            yield ServerProcess(Server(name, f"{url}/v1"), process.pid)
        finally:
            process.kill()
            process.wait()


def _is_healthy(http: httpx2.Client) -> bool:
    try:
        return http.get("/health").is_success
    except httpx2.HTTPError:
        return False
