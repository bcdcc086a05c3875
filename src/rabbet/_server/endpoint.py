"""A request's way through the server: its body, a place in the queue, its work, and an end whatever happens."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from rabbet._core.errors import RabbetError
from rabbet._core.salt import salted
from rabbet._server.admission import Quota
from rabbet._server.body import parse_body, receive_body
from rabbet._server.clients import Client, with_tenant_salt
from rabbet._server.encoder import Job
from rabbet._server.errors import Json, error_response
from rabbet._server.metrics import Monitor
from rabbet._server.settings import Settings
from rabbet._server.sse import Delivery
from rabbet._server.workers import Workers

Reader = Callable[[Client, Json], Json | Job]

_HUNG_UP = 499  # as nginx counts it
_logger = logging.getLogger("rabbet.server")


@dataclass(frozen=True)
class Endpoint:
    """An ASGI application. `read` runs on a worker thread, and gives the response or a job that writes it.

    It takes the body of a POST, and otherwise the parameters in the URL.
    """

    route: str
    read: Reader
    settings: Settings
    uploads: Quota
    places: Quota
    workers: Workers
    monitor: Monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, delivery = Request(scope, receive), Delivery(send, self.settings.keep_alive)
        received, status, client = time.perf_counter(), 200, request.state.client
        async with AsyncExitStack() as held:  # the place outlasts the work, or hanging up would be a way to get more
            try:
                raw = await receive_body(request, self.settings.body_timeout, self.uploads, client.name)
                held.enter_context(self.places.holding(client.name))
                await held.enter_async_context(self.workers.assigned(client.name))
                await _unless_hung_up(self._answer(request, raw, delivery, received), receive)
            except ClientDisconnect as error:
                status = _HUNG_UP
                if delivery.streaming:
                    await delivery.fail(error)  # nobody reads it, but the job learns of its end
            except Exception as error:
                if not isinstance(error, RabbetError):
                    _logger.exception("a request failed")
                status = (response := error_response(error)).status_code
                await (delivery.fail(error) if delivery.streaming else delivery.respond(response))
            for metrics in self.monitor.recording(client):
                metrics.count(self.route, status)

    async def _answer(self, request: Request, raw: bytes, delivery: Delivery, received: float) -> None:
        client: Client = request.state.client
        result = await asyncio.to_thread(self._read, request, raw)
        if isinstance(result, dict):
            await delivery.whole(lambda: result)
            return
        for stream in result.streams:
            stream.time_from(received)
            stream.on_behalf_of(client.name)
        await delivery.run(result)
        for metrics in self.monitor.recording(client):
            metrics.observe([stream.reply for stream in result.streams], result.choices)

    def _read(self, request: Request, raw: bytes) -> Json | Job:
        client: Client = request.state.client
        if request.method != "POST":
            return self.read(client, {**request.query_params, **request.path_params})
        body = with_tenant_salt(parse_body(raw), client)
        with salted(body.get("cache_salt")):  # schemas and tools are compiled before any option is read
            return self.read(client, body)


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
