"""An OpenAI-compatible server on loopback that gives the answers it is handed, faults included."""

import json
import select
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = "[DONE]"
BREAK = object()  # in a stream: the connection is dropped
HANG = object()  # as an answer, or in a stream: nothing more is sent, until the client hangs up


@dataclass
class Whole:
    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


OLLAMA_PAGES = {"/api/version": Whole({"version": "0.24.0"}), "/api/chat": Whole(b"405 method not allowed", 405)}


def error(status, message, headers=None, **details):
    return Whole({"error": {"message": message, **details}}, status, headers or {})


def delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def call(arguments, name=None, index=0, call_id=None):
    return delta(tool_calls=[{"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}])


def says(*pieces, reason="stop"):
    """A stream of texts and chunks."""
    chunks = [delta(content=piece) if isinstance(piece, str) else piece for piece in pieces]
    usage = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": len(pieces)}}
    return [delta(role="assistant", content=""), *chunks, delta(reason), usage, DONE]


def ollama_says(*messages, reason="stop", **last):
    """A stream of Ollama's own API, from texts and messages."""
    lines = [{"message": {"content": each} if isinstance(each, str) else each, "done": False} for each in messages]
    lines.append({"message": {"content": ""}, "done": True, "done_reason": reason, **last})
    body = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
    return Whole(body.encode(), headers={"Content-Type": "application/x-ndjson"})


class Mock(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, answers, pages):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answers = list(answers)  # to POSTs, in turn. A function stays, and is given each path and body
        self.pages = pages  # for GETs, by path
        self.bodies, self.paths, self.headers = [], [], []
        self.hanging, self.hung_up = threading.Event(), threading.Event()

    def handle_error(self, *_):
        """Clients hang up."""


@contextmanager
def mock_server(*answers, owner="someone", models=("m",), card=None, pages=None):
    listed = Whole({"data": [{"id": name, "owned_by": owner, **(card or {})} for name in models]})
    own = OLLAMA_PAGES if owner == "library" else {}
    with Mock(answers, {"/v1/models": listed, **own, **(pages or {})}) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield mock
        finally:
            mock.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.headers.append(self.headers)
        self._answer(self.server.pages.get(self.path.partition("?")[0], error(404, "no such route")))

    def do_POST(self):
        mock, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        mock.headers.append(self.headers)
        mock.paths.append(self.path)
        mock.bodies.append(body)
        self._answer(mock.answers[0](self.path, body) if callable(mock.answers[0]) else mock.answers.pop(0))

    def do_CONNECT(self):
        """As a proxy that lets nothing through."""
        self.server.headers.append(self.headers)
        self.server.paths.append(self.path)
        self._answer(error(403, "no tunnels"))

    def log_message(self, *_):
        pass

    def _answer(self, answer):
        if isinstance(answer, Whole):
            body = answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
            self._head(
                answer.status, {"Content-Type": "application/json", "Content-Length": len(body), **answer.headers}
            )
            self.wfile.write(body)
        elif isinstance(answer, list):
            self._stream(answer)
        else:
            self._fail(answer)

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _stream(self, events):
        self._head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for event in events:
            if event is BREAK or event is HANG:
                self._fail(event)
                return
            data = f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def _fail(self, how):
        self.close_connection = True
        if how is HANG:
            self.server.hanging.set()
            if select.select([self.connection], [], [], 60)[0]:
                self.server.hung_up.set()
