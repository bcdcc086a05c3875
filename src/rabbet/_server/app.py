"""The routes."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from rabbet._chat.model import Model
from rabbet._chat.stream import Stream
from rabbet._errors import RabbetError
from rabbet._events import Retry
from rabbet._server import responses
from rabbet._server.requests import read_request


def create_app(model: Model, name: str) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.get("/health")
    async def health() -> Response:
        return _json(200, {"status": "ok"})

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        try:
            completion = await asyncio.to_thread(read_request, model, await request.body())
            async with _cancelled_on_hang_up(request, completion.stream):
                if completion.streamed:
                    # Awaited first, so that a bad request gets a status of its own and not an error event.
                    while isinstance(first := await anext(completion.stream), Retry):
                        pass
                    return StreamingResponse(responses.chunks(completion, first, name), media_type="text/event-stream")
                async for _ in completion.stream:
                    pass
            return _json(200, responses.whole(completion, name))
        except RabbetError as error:
            return _json(*responses.failure(error))

    return app


@asynccontextmanager
async def _cancelled_on_hang_up(request: Request, stream: Stream) -> AsyncIterator[None]:
    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        stream.cancel()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()


def _json(status: int, payload: responses.Json) -> Response:
    """Escaped to ASCII, since an error may quote a request that is not valid Unicode."""
    return Response(json.dumps(payload), status, media_type="application/json")
