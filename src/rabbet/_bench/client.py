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
_MALFORMED = "the reply is not a chat completion"
WARM_UP = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
# The prompts show their schemas already, so a rabbet would read them twice. Reasoning would use up a reply's tokens.
EXTRA_FIELDS = {"include_schema_in_prompt": False, "chat_template_kwargs": {"enable_thinking": False}}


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
    completion: Json = field(default_factory=dict)  # all that the server sent, unless it streamed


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
        self._extra: Json = EXTRA_FIELDS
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
            self.ask(WARM_UP)
        except RequestFailed:
            self._extra = {}
            try:
                self.ask(WARM_UP)
            except RequestFailed as error:
                raise RequestFailed(f"{self.server.name} does not answer a chat request: {error}") from error

    def ask(self, body: Json) -> Answer:
        """Reads a stream to its end too, so that the server is idle when its rival starts."""
        if answers := list(self.answers(body)):
            return answers[0]
        raise RequestFailed(_MALFORMED)

    def answers(self, body: Json) -> Iterator[Answer]:
        """The whole reply, or each piece of a stream as it arrives."""
        body = {**body, **self._extra, "model": self.server.model}
        try:
            with self._http.stream("POST", "chat/completions", json=body) as response:
                if not response.is_success:
                    raise RequestFailed(f"HTTP {response.status_code} {self._error_message(response)}")
                if body.get("stream"):
                    yield from _pieces(response.iter_lines())
                else:
                    yield read_completion(json.loads(response.read()))
        except httpx2.HTTPError as error:
            raise RequestFailed(str(error) or type(error).__name__) from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RequestFailed(_MALFORMED) from error

    def _error_message(self, response: httpx2.Response) -> str:
        try:
            text = str(json.loads(response.read())["error"]["message"])
        except (ValueError, LookupError, TypeError):
            text = response.reason_phrase
        return " ".join((text.replace(self.server.key, "...") if self.server.key else text).split())[:200]


def read_completion(completion: Json) -> Answer:
    tokens = (completion.get("usage") or {}).get("completion_tokens", 0)
    return Answer(dict(completion["choices"][0]["message"]), int(tokens), time.perf_counter(), completion)


def _pieces(lines: Iterator[str]) -> Iterator[Answer]:
    return (
        Answer(choice["delta"], 1, time.perf_counter())
        for line in lines
        if line.startswith("data:") and (data := line.removeprefix("data:").strip()) != "[DONE]"
        for choice in json.loads(data)["choices"]
        if choice.get("finish_reason") or any(value for name, value in choice["delta"].items() if name != "role")
    )
