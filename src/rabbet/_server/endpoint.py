"""A request's way through the server: a place in the queue, its body, its work, and an end whatever happens."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from rabbet._errors import RabbetError
from rabbet._server.admission import Admission
from rabbet._server.body import parse_body, receive_body
from rabbet._server.delivery import Delivery
from rabbet._server.errors import Json, error_response, json_response
from rabbet._server.job import Job
from rabbet._server.limits import MAX_STALL
from rabbet._server.metrics import Metrics

P = ParamSpec("P")
T = TypeVar("T")

_HUNG_UP = 499  # as nginx counts it
_logger = logging.getLogger("rabbet.server")


@dataclass(frozen=True)
class Endpoint:
    """An ASGI application. `read` runs on a worker thread, and gives the response or a job that writes it."""

    route: str
    read: Callable[[Json], Json | Job]
    admission: Admission
    metrics: Metrics
    keep_alive: float

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received, status, delivery = time.perf_counter(), 200, Delivery(_impatient(send), self.keep_alive)
        try:
            with self.admission.place():
                raw = await receive_body(Request(scope, _impatient(receive)))
                result = await asyncio.to_thread(lambda: self.read(parse_body(raw)))
                if isinstance(result, dict):
                    await json_response(result)(scope, receive, send)
                else:
                    await _unless_hung_up(self._deliver(result, delivery, received), receive)
        except ClientDisconnect:
            status = _HUNG_UP
        except Exception as error:
            if not isinstance(error, RabbetError):
                _logger.exception("a request failed")
            status = (response := error_response(error)).status_code
            with suppress(ClientDisconnect):
                await (delivery.fail(error) if delivery.status else response(scope, receive, send))
        self.metrics.count(self.route, status)

    async def _deliver(self, job: Job, delivery: Delivery, received: float) -> None:
        for stream in job.streams:
            stream._time_from(received)
        await delivery.run(job)
        self.metrics.observe([stream.reply for stream in job.streams], job.choices)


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


def _impatient(wait: Callable[P, Awaitable[T]]) -> Callable[P, Awaitable[T]]:
    """A client that has stalled would hold its place in the queue for ever."""

    async def waiting(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            async with asyncio.timeout(MAX_STALL):
                return await wait(*arguments, **keywords)
        except TimeoutError:
            raise ClientDisconnect from None

    return waiting
