"""What an HTTP API gives the server: routes, an encoder for their replies, and a shape for errors."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from starlette.responses import Response

from rabbet._chat.model import Model
from rabbet._chat.reply import Reply
from rabbet._chat.stream import Stream
from rabbet._core.errors import BackendError, RabbetError
from rabbet._core.events import Event, Usage, add_up
from rabbet._pool.pool import ModelPool

Json = dict[str, Any]

HUNG_UP = 499  # the status of a request whose client has left, as in nginx


@dataclass(frozen=True)
class Api:
    routes: Sequence["Route"]
    write_error: Callable[[RabbetError, int], Json]  # given the status
    error_shape: type

    def error_response(self, error: RabbetError) -> Response:
        status, headers = status_of(error), error.headers if isinstance(error, HttpError) else None
        return json_response(self.write_error(error, status), status, headers)


@dataclass(frozen=True)
class Route:
    """`handle` takes the body of a POST, and otherwise the parameters in the URL. It mostly runs on a worker thread."""

    method: str
    path: str
    handle: Callable[["Context", Json], "Json | Encoder | Deferred"]
    request: type | None  # from here to `event`, for /openapi.json
    response: type
    summary: str
    event: object = None  # the shape of a server-sent event's data
    looks_up: bool = False  # whether it takes an id, and so may answer 404
    queued: bool = True  # otherwise it is answered at once on the event loop, even if the queue is full
    inline_up_to: int = -1  # bytes of a body that takes less time to handle on the event loop than a thread to start
    kind: str | None = "chat"  # of the model that answers a POST. None if it needs no model

    @property
    def takes_model(self) -> bool:
        return self.method == "POST" and self.kind is not None


@dataclass(frozen=True)
class Client:
    name: str  # under which it gets its share
    tenant: str = ""  # names its key, where there are several. Tenants share no state


@dataclass(frozen=True)
class Context:
    """Who asks, and the model that answers. That stays loaded until the request has ended."""

    client: Client
    pool: ModelPool
    held: Model | None = None
    model_name: str = ""

    @property
    def model(self) -> Model:
        assert self.held, "the route has no `kind`"
        return self.held


@dataclass(frozen=True)
class Deferred:
    """Work that is no stream. A hang-up cancels its future, whose result counts its prompt's `tokens`."""

    start: Callable[[], Future[Any]]
    write: Callable[[Any], str | bytes]  # the response's JSON
    inline: bool = False  # whether that is so short that the event loop may write it


class Encoder(ABC):
    """Writes the replies to one request in its API's shapes: as one JSON object, or as server-sent events."""

    streams: Sequence[Stream]  # one for each choice, not yet started
    streamed: bool
    shows_retries = False  # whether the client takes text back at a `Retry`, so that none is held back
    choices = 1  # how many streams in a row answer one prompt
    name_field: Callable[[RabbetError], RabbetError] | None = None  # puts a stream's error in the request's terms

    @abstractmethod
    def whole(self, events: Sequence[Sequence[Event]]) -> Json:
        """The response that is not streamed, given the events of each stream's last attempt."""

    @abstractmethod
    def start(self) -> Iterable[str]: ...

    @abstractmethod
    def encode(self, index: int, event: Event) -> Iterable[str]:
        """An event of the stream at `index`. By its `Finish`, that stream has its reply."""

    @abstractmethod
    def end(self) -> Iterable[str]: ...

    @abstractmethod
    def fail(self, error: RabbetError) -> Iterable[str]:
        """In place of `end`, also when the client has hung up."""

    @property
    def replies(self) -> list[Reply]:
        return [stream.reply for stream in self.streams]

    @property
    def usage(self) -> Usage:
        """Of all replies together. A prompt counts once, however many choices answer it."""
        usages = [reply.usage for reply in self.replies]
        prompts = [usages[start : start + self.choices] for start in range(0, len(usages), self.choices)]
        return replace(
            reduce(add_up, usages),
            prompt_tokens=sum(min(usage.prompt_tokens for usage in each) for each in prompts),
            cached_tokens=sum(min(usage.cached_tokens for usage in each) for each in prompts),
        )


@dataclass(eq=False)
class HttpError(RabbetError):
    """An error with a status or a code of its own."""

    status: int
    message: str
    code: str | None = None
    field: str | None = None
    headers: Mapping[str, str] | None = None

    def __str__(self) -> str:
        return self.message


def status_of(error: RabbetError) -> int:
    return error.status if isinstance(error, HttpError) else 500 if isinstance(error, BackendError) else 400


def json_response(payload: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Escaped to ASCII, since an error may quote a request that is not valid Unicode."""
    return Response(json.dumps(payload), status, headers, media_type="application/json")
