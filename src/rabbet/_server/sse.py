"""Reads a request's streams, and sends what its encoder makes of them: whole, or as SSE with keep-alives."""

import asyncio
import json
import time
from collections.abc import Callable, Iterable

from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from rabbet._chat.stream import Stream
from rabbet._core.errors import RabbetError
from rabbet._core.events import Event, Finish, Retry
from rabbet._server.api import Encoder, Json, json_response

# Proxies would otherwise buffer a stream before they pass it on.
_HEADERS = StreamingResponse(
    (), headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, media_type="text/event-stream"
).raw_headers

_Queue = asyncio.Queue[tuple[int, Event] | Exception]  # events, each with the index of its stream


class Sender:
    """The status waits for the first event, or for one keep-alive period, so that a bad request gets its own."""

    def __init__(self, send: Send, keep_alive: float) -> None:
        self.streaming: Encoder | None = None  # while a stream has begun, and not ended
        self._send = send
        self._keep_alive = keep_alive
        self._last_sent = time.monotonic()

    async def send_replies(self, encoder: Encoder) -> None:
        queue, unfinished = _Queue(), len(encoder.streams)
        kept: list[list[Event]] = [[] for _ in encoder.streams]
        streams = encoder.streams
        if not encoder.shows_retries:
            streams = [stream.append_only() if encoder.streamed else stream.reply_only() for stream in streams]
        readers = [asyncio.create_task(_read(stream, index, queue)) for index, stream in enumerate(streams)]
        try:
            while unfinished:
                index, event = await self._next_event(queue, encoder)
                unfinished -= isinstance(event, Finish)
                if isinstance(event, Retry) and not encoder.shows_retries:
                    kept[index].clear()
                elif encoder.streamed:
                    await self._begin(encoder)
                    await self.write(encoder.encode(index, event))
                else:
                    kept[index].append(event)
        finally:
            for reader, stream in zip(readers, streams, strict=True):
                stream.cancel()
                reader.cancel()
        if encoder.streamed:
            await self.write(encoder.end(), last=True)
        else:
            await self.send_json(lambda: encoder.whole(kept))

    async def send_json(self, payload: Callable[[], Json]) -> None:
        """Serialized on the request's thread, since logprobs can run to many MB."""
        await self.send_response(await asyncio.to_thread(lambda: json_response(payload())))

    async def send_response(self, response: Response) -> None:
        """The end is sent apart, since it waits for the body to be taken. So an unread response stays admitted."""
        await self._start(response.status_code, response.raw_headers)
        await self._send({"type": "http.response.body", "body": response.body, "more_body": True})
        await self._send({"type": "http.response.body"})

    async def _next_event(self, queue: _Queue, encoder: Encoder) -> tuple[int, Event]:
        while True:
            due = self._last_sent + self._keep_alive - time.monotonic()
            try:
                async with asyncio.timeout(due if encoder.streamed else None):
                    item = await queue.get()
            except TimeoutError:
                await self._begin(encoder)
                await self.write([": keep-alive\n\n"])
                continue
            if isinstance(item, Exception):
                raise encoder.name_field(item) if encoder.name_field and isinstance(item, RabbetError) else item
            return item

    async def _begin(self, encoder: Encoder) -> None:
        if not self.streaming:
            await self._start(200, _HEADERS)
            self.streaming = encoder
            await self.write(encoder.start())

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": headers[:]})

    async def write(self, frames: Iterable[str], *, last: bool = False) -> None:
        body = "".join(frames).encode()
        if last:
            self.streaming = None
        if body or last:
            await self._send({"type": "http.response.body", "body": body, "more_body": not last})
            self._last_sent = time.monotonic()
            await asyncio.sleep(0)  # a reply that was held back comes all at once, and others must get their turns


async def _read(stream: Stream, index: int, queue: _Queue) -> None:
    try:
        async for event in stream:
            queue.put_nowait((index, event))
    except (RabbetError, asyncio.CancelledError) as error:
        drop_tracebacks(error)
        if isinstance(error, RabbetError):
            queue.put_nowait(error)
    except Exception as error:  # its traceback is to be logged
        queue.put_nowait(error)


def frame(payload: Json, event: str | None = None) -> str:
    """One server-sent event."""
    data = f"data: {json.dumps(payload)}\n\n"
    return f"event: {event}\n{data}" if event else data


def drop_tracebacks(error: BaseException | None) -> None:
    """Their frames hold the request's body, and often the error too: a cycle that only a full collection frees."""
    while error is not None:
        cause = error.__cause__ or error.__context__
        error.__traceback__ = error.__cause__ = error.__context__ = None
        error = cause
