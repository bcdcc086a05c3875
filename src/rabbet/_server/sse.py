"""Runs a job and sends what it writes: whole, or as server-sent events with keep-alives."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing

from fastapi.responses import Response, StreamingResponse
from starlette.types import Send

from rabbet._chat.stream import Stream
from rabbet._core.errors import RabbetError
from rabbet._core.events import Event, Finish, Retry
from rabbet._server.encoder import Job
from rabbet._server.errors import Json, json_response

_KEEP_ALIVE = ": keep-alive\n\n"
# Proxies would otherwise gather a stream up before they pass it on.
_HEADERS = StreamingResponse(
    (), headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, media_type="text/event-stream"
).raw_headers

Arrivals = asyncio.Queue[tuple[int, Event] | Exception]


class Delivery:
    """The status waits for the first event, or for one keep-alive period, so that a bad request gets its own."""

    def __init__(self, send: Send, keep_alive: float) -> None:
        self.streaming = False  # whether a stream has begun, and not ended
        self._send = send
        self._keep_alive = keep_alive
        self._last_sent = time.monotonic()
        self._job: Job | None = None

    async def run(self, job: Job) -> None:
        self._job = job
        async with aclosing(self._events(job)) as events:
            async for arrival in events:
                if job.streamed:
                    await self._pass_on(job, arrival)
        if job.streamed:
            await self._write(job.closing(), last=True)
        else:
            await self.whole(job.whole)

    async def whole(self, payload: Callable[[], Json]) -> None:
        await self.respond(await asyncio.to_thread(lambda: json_response(payload())))  # logprobs can run to many MB

    async def respond(self, response: Response) -> None:
        """The end is sent apart, since it waits for the body to be taken. So unread responses keep their places."""
        await self._start(response.status_code, response.raw_headers)
        await self._send({"type": "http.response.body", "body": response.body, "more_body": True})
        await self._send({"type": "http.response.body"})

    async def fail(self, error: Exception) -> None:
        """For a stream that has begun."""
        assert self._job
        await self._write(self._job.failing(error), last=True)

    async def _events(self, job: Job) -> AsyncGenerator[tuple[int, Event] | None]:
        """The streams' events as they come, and None whenever a keep-alive is due."""
        arrivals, unfinished = Arrivals(), len(job.streams)
        readers = [asyncio.create_task(_read(job, index, arrivals)) for index in range(unfinished)]
        try:
            while unfinished:
                try:
                    async with asyncio.timeout(self._patience() if job.streamed else None):
                        arrival = await arrivals.get()
                except TimeoutError:
                    yield None
                    continue
                if isinstance(arrival, Exception):
                    raise job.restate(arrival) if isinstance(arrival, RabbetError) else arrival
                unfinished -= isinstance(arrival[1], Finish)
                yield arrival
        finally:
            for reader, stream in zip(readers, job.streams, strict=True):
                stream.cancel()
                reader.cancel()

    def _patience(self) -> float:
        return self._last_sent + self._keep_alive - time.monotonic()

    async def _pass_on(self, job: Job, arrival: tuple[int, Event] | None) -> None:
        if not self.streaming:
            await self._start(200, _HEADERS)
            await self._write(job.opening())
        await self._write(job.frames(*arrival) if arrival else [_KEEP_ALIVE])

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": headers[:]})

    async def _write(self, frames: Iterable[str], *, last: bool = False) -> None:
        self.streaming = not last
        if (body := "".join(frames).encode()) or last:
            await self._send({"type": "http.response.body", "body": body, "more_body": not last})
            self._last_sent = time.monotonic()
            await asyncio.sleep(0)  # a reply that was held back comes all at once, and others must get their turns


async def _read(job: Job, index: int, arrivals: Arrivals) -> None:
    stream: Stream = job.streams[index]
    try:
        async for event in stream.append_only() if job.streamed else stream.reply_only():
            if not isinstance(event, Retry):
                arrivals.put_nowait((index, event))
    except Exception as error:
        arrivals.put_nowait(error)
