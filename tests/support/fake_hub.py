"""A hub on the loopback interface, which speaks just enough of the real one's protocol."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos: dict[str, dict[str, bytes]] = {}
        self.gated: set[str] = set()
        self.refused: set[str] = set()  # Files that are listed but not served.
        self.requests = 0
        self.downloads: list[str] = []
        self.stall_on: str | None = None  # This file stops half-way until `proceed` is set.
        self.stalled = threading.Event()
        self.proceed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add_folder(self, repo: str, folder: Path) -> None:
        self.repos[repo] = {path.name: path.read_bytes() for path in folder.iterdir()}

    def stop(self) -> None:
        self.proceed.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: FakeHub

    def do_GET(self):
        hub = self.server
        hub.requests += 1
        path = unquote(urlsplit(self.path).path)
        asked, _, filename = path.removeprefix("/api/models").strip("/").partition(f"/resolve/{COMMIT}/")
        repo = next((name for name in hub.repos if name.lower() == asked.lower()), None)
        if repo is None:
            self._begin(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif not filename:
            siblings = [{"rfilename": name} for name in hub.repos[repo]]
            body = json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}).encode()
            self._begin(200, body, {})
            self.wfile.write(body)
        elif repo in hub.gated:
            self._begin(401, b"", {"X-Error-Code": "GatedRepo"})
        elif filename in hub.refused:
            self._begin(403, b"", {})
        else:
            self._send_file(filename, hub.repos[repo][filename])

    do_HEAD = do_GET

    def _send_file(self, filename, body):
        self._begin(200, body, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()})
        if self.command == "HEAD":
            return
        self.server.downloads.append(filename)
        self.wfile.write(body[: len(body) // 2])
        if filename == self.server.stall_on:
            self.server.stalled.set()
            self.server.proceed.wait()
        with suppress(ConnectionError):  # The client may have been killed meanwhile.
            self.wfile.write(body[len(body) // 2 :])

    def _begin(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        """Keeps standard error for the code under test."""
