"""Sends one request to an OpenAI-compatible server, and times it."""

import json
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import httpx2

from rabbet._bench.workloads import Json
from rabbet._core.errors import InvalidRequest, RequestFailed

_TIMEOUT = httpx2.Timeout(600, connect=10)
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_WARM_UP = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}


@dataclass(frozen=True)
class Server:
    name: str
    url: str
    model: str = "default"
    key: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Answer:
    message: Json
    tokens: int
    arrived: float  # by `time.perf_counter`; for a stream, when its first token did


def read_server(text: str) -> Server:
    """From `URL[,model=NAME][,key=VARIABLE]`."""
    url, *rest = text.split(",")
    settings = {name: value for name, _, value in (setting.partition("=") for setting in rest)}
    if settings.keys() - {"model", "key"} or not all(settings.values()):
        raise InvalidRequest("write a server as URL[,model=NAME][,key=VARIABLE]")
    try:
        address = httpx2.URL(url)
    except httpx2.InvalidURL as error:
        raise InvalidRequest(f"a server's URL is malformed: {error}") from error
    if address.scheme not in ("http", "https") or not address.host:
        raise InvalidRequest("a server's URL must be like http://127.0.0.1:8080/v1")
    key = os.environ.get(settings["key"], "") if "key" in settings else None
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise InvalidRequest("key= must name an environment variable that holds a key, with no spaces or line ending")
    name = " ".join(filter(None, (address.netloc.decode(), settings.get("model"))))
    return Server(name, url.rstrip("/"), settings.get("model", Server.model), key)


class Client:
    def __init__(self, server: Server) -> None:
        self.server = server
        # The prompts show their schemas already. Without this, a rabbet would read them twice.
        self._extra: Json = {"include_schema_in_prompt": False}
        self._http = httpx2.Client(
            base_url=server.url,
            headers={"Authorization": f"Bearer {server.key}"} if server.key else None,
            timeout=_TIMEOUT,
            limits=httpx2.Limits(max_keepalive_connections=0),  # a server may drop one while its rival runs
            trust_env=urlsplit(server.url).hostname not in _LOOPBACK,  # no proxy for this machine
        )

    def close(self) -> None:
        self._http.close()

    def warm_up(self) -> None:
        """Also learns whether the server is one that refuses fields it does not know."""
        try:
            self.ask(_WARM_UP)
        except RequestFailed:
            self._extra = {}
            try:
                self.ask(_WARM_UP)
            except RequestFailed as error:
                raise RequestFailed(f"{self.server.name} does not answer a chat request: {error}") from error

    def ask(self, body: Json) -> Answer:
        body = {**body, **self._extra, "model": self.server.model}
        try:
            with self._http.stream("POST", "chat/completions", json=body) as response:
                if not response.is_success:
                    raise RequestFailed(f"HTTP {response.status_code} {self._error_message(response)}")
                return _first_token(response.iter_lines()) if body.get("stream") else _parse_completion(response.read())
        except httpx2.HTTPError as error:
            raise RequestFailed(str(error) or type(error).__name__) from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RequestFailed("the reply is not a chat completion") from error

    def _error_message(self, response: httpx2.Response) -> str:
        try:
            text = str(json.loads(response.read())["error"]["message"])
        except (ValueError, LookupError, TypeError):
            text = response.reason_phrase
        return " ".join((text.replace(self.server.key, "...") if self.server.key else text).split())[:200]


def _parse_completion(content: bytes) -> Answer:
    arrived = time.perf_counter()
    reply = json.loads(content)
    tokens = (reply.get("usage") or {}).get("completion_tokens", 0)
    return Answer(dict(reply["choices"][0]["message"]), int(tokens), arrived)


def _first_token(lines: Iterator[str]) -> Answer:
    """Reads to the end all the same, so that the server is idle when its rival starts."""
    answers = [
        Answer(choice["delta"], 1, time.perf_counter())
        for line in lines
        if line.startswith("data:") and (data := line.removeprefix("data:").strip()) != "[DONE]"
        for choice in json.loads(data)["choices"]
        if choice.get("finish_reason") or any(value for name, value in choice["delta"].items() if name != "role")
    ]
    return answers[0]
