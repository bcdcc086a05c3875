"""A proxy in front of a test's server, which does to a stream what networks and gateways do."""

import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


@contextmanager
def listening(handler):
    """Gives the URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def proxying(url, wire):
    """`wire` is `split`, `cut`, `gateway` or `page`."""

    class Proxy(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_OPTIONS(self):
            self._begin(204, {"Access-Control-Allow-Headers": "content-type"})

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if status := {"gateway": 502, "page": 200}.get(wire):
                return self._answer(status, "text/html", [b"<h1>Not rabbet</h1>", b""])
            headers = {"Content-Type": "application/json"}
            text = httpx.post(url + self.path, content=body, headers=headers, trust_env=False, verify=False).text
            # Without the empty chunk that ends a body, the connection just closes.
            pieces = [text[: len(text) // 2].encode()] if wire == "cut" else [*_split(text), b""]
            return self._answer(200, "text/event-stream", pieces)

        def _answer(self, status, kind, pieces):
            self._begin(status, {"Content-Type": kind, "Transfer-Encoding": "chunked"})
            for piece in pieces:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
                time.sleep(0.002)  # so that the client most likely reads each piece alone

        def _begin(self, status, headers):
            self.send_response_only(status)
            for header in (headers | {"Access-Control-Allow-Origin": "*", "Connection": "close"}).items():
                self.send_header(*header)
            self.end_headers()

    return listening(Proxy)


def _split(stream):
    """With a comment, CRLF and unescaped UTF-8, cut inside each character and each line break."""
    text = re.sub(
        r"(?m)^data: (\{.*)", lambda data: f"data: {json.dumps(json.loads(data[1]), ensure_ascii=False)}", stream
    )
    return re.split(rb"(?=[\x80-\xbf\n])", f": keep-alive\n\n{text}".replace("\n", "\r\n").encode())
