"""A request's way through the server, for every API: its body, admission, its route, its reply or its error."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rabbet._core.errors import RabbetError
from rabbet._core.salt import check_salt, salted
from rabbet._pool.pool import ModelPool
from rabbet._server.admission import Admission
from rabbet._server.api import (
    HUNG_UP,
    Api,
    Client,
    Context,
    Deferred,
    Encoder,
    HttpError,
    Json,
    Route,
    json_response,
    status_of,
)
from rabbet._server.body import parse_body, receive_body
from rabbet._server.metrics import Monitor
from rabbet._server.models import Choice, choose_model
from rabbet._server.settings import Settings
from rabbet._server.sse import Sender, drop_tracebacks

T = TypeVar("T")

_logger = logging.getLogger("rabbet.server")


@dataclass(frozen=True)
class Endpoint:
    """The ASGI application of one route."""

    api: Api
    route: Route
    pool: ModelPool
    settings: Settings
    admission: Admission
    monitor: Monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, sender = Request(scope, receive), Sender(send, self.settings.keep_alive)
        if not self.route.queued:
            await self._answer_at_once(request, sender)
            return
        received, status, client = time.perf_counter(), 200, request.state.client
        # Admission outlasts the work, or hanging up would be a way to get more. The hold on the model outlasts both.
        async with AsyncExitStack() as in_use, AsyncExitStack() as admitted:
            try:
                raw = await receive_body(request, self.settings.body_timeout, self.admission.uploads, client.name)
                await admitted.enter_async_context(self.admission.admit(client.name))
                await _unless_hung_up(self._answer(request, raw, sender, received, in_use), receive)
            except Exception as error:
                status = await self._fail(error, sender)
            for metrics in self.monitor.recording(client):
                metrics.count(self.route.path, status)

    async def _answer_at_once(self, request: Request, sender: Sender) -> None:
        """Off the event loop, since a pool of all stored models looks for new ones on disk."""
        context, fields = Context(request.state.client, self.pool), self._read(request, b"")[0]
        try:
            payload = await asyncio.to_thread(self.route.handle, context, fields)
        except RabbetError as error:
            await self._fail(error, sender)
        else:
            assert isinstance(payload, dict)
            await sender.send_response(json_response(payload))

    async def _answer(
        self, request: Request, raw: bytes, sender: Sender, received: float, in_use: AsyncExitStack
    ) -> None:
        client: Client = request.state.client
        inline = self._is_quick(raw)
        fields, choice = await _run(partial(self._read, request, raw), inline=inline)
        context = Context(client, self.pool)
        if choice:
            context = Context(client, self.pool, await choice.hold(in_use), choice.name)
        result = await _run(partial(self._handle, request, context, fields), inline=inline)
        if isinstance(result, dict):
            await sender.send_json(lambda: result)
        elif isinstance(result, Deferred):
            done = await asyncio.wrap_future(result.start())
            body = await _run(partial(result.write, done), inline=result.inline)
            await sender.send_response(Response(body, media_type="application/json"))
            for metrics in self.monitor.recording(client):
                metrics.count_prompt(done.tokens)
        else:
            for stream in result.streams:
                stream.time_from(received)
                stream.on_behalf_of(client.name)
            await sender.send_replies(result)
            for metrics in self.monitor.recording(client):
                metrics.observe(result.replies, result.usage)

    def _is_quick(self, raw: bytes) -> bool:
        """Whether the event loop may read the request."""
        if len(raw) > self.route.inline_up_to:
            return False
        name = parse_body(raw).get("model")
        return not self.pool.needs_refresh(name if isinstance(name, str) else "")

    def _read(self, request: Request, raw: bytes) -> tuple[Json, Choice | None]:
        """The request's fields, and the model that they ask for."""
        if request.method != "POST":
            return {**request.query_params, **request.path_params}, None
        body = _with_tenant_salt(parse_body(raw), request.state.client)
        if self.route.kind is None:
            return body, None
        choice = choose_model(self.pool, body.get("model"), self.route.kind)
        return choice.with_adapter(body), choice

    def _handle(self, request: Request, context: Context, fields: Json) -> Json | Encoder | Deferred:
        # Here, since schemas are compiled before options are read.
        with salted(fields.get("cache_salt") if request.method == "POST" else None):
            return self.route.handle(context, fields)

    async def _fail(self, raised: Exception, sender: Sender) -> int:
        """Gives the status to count."""
        if isinstance(raised, RabbetError):
            error = raised
        elif isinstance(raised, ClientDisconnect):
            error = HttpError(HUNG_UP, "the client hung up")
        else:  # its message may quote anything
            error = HttpError(500, f"the server failed with {type(raised).__name__}")
            _logger.exception("a request failed")
        drop_tracebacks(raised)
        if sender.streaming:
            await sender.write(sender.streaming.fail(error), last=True)
        elif status_of(error) != HUNG_UP:
            await sender.send_response(self.api.error_response(error))
        return status_of(error)


async def _run(work: Callable[[], T], *, inline: bool) -> T:
    return work() if inline else await asyncio.to_thread(work)


def _with_tenant_salt(body: Json, client: Client) -> Json:
    """With a `cache_salt` that no other tenant's request can have, whatever salt that one gives."""
    check_salt(own := body.get("cache_salt"))
    if not client.tenant:
        return body
    return body | {"cache_salt": hashlib.sha256(ascii((client.tenant, own)).encode()).hexdigest()}


async def _unless_hung_up(work: Awaitable[None], receive: Receive) -> None:
    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.create_task(hang_up())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        working.cancel()
    if not working.done():
        raise ClientDisconnect
    await working
