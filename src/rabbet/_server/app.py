"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.routing import Route

from rabbet._chat.model import Model
from rabbet._server import chat, completions, playground, responses, utilities
from rabbet._server.admission import Admission
from rabbet._server.endpoint import Endpoint
from rabbet._server.errors import Json, Refusal, error_response, json_response
from rabbet._server.gate import Gate
from rabbet._server.job import Job
from rabbet._server.metrics import CONTENT_TYPE, Metrics
from rabbet._server.settings import Settings


def create_app(model: Model, settings: Settings) -> FastAPI:
    app = FastAPI(openapi_url=None, lifespan=partial(_with_threads, settings.queue))
    admission = Admission(settings.queue)
    metrics = Metrics(lambda: admission.held)
    description = utilities.describe(model, settings.name, int(time.time()))

    for route, read in _readers(model, settings.name).items():
        endpoint = Endpoint(route, read, admission, metrics, settings.keep_alive)
        app.routes.append(Route(route, endpoint, methods=["POST"]))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def figures() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [description]})

    @app.get("/v1/models/{_:path}")
    async def any_model() -> Response:
        return json_response(description)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path:.200}"
        return error_response(Refusal(error.status_code, message, headers=error.headers))

    app.include_router(playground.router)
    app.add_middleware(Gate, settings)
    return app


def _readers(model: Model, name: str) -> dict[str, Callable[[Json], Json | Job]]:
    return {
        "/v1/chat/completions": partial(chat.read, model, name),
        "/v1/completions": partial(completions.read, model, name),
        "/v1/responses": partial(responses.read, model, name),
        "/v1/chat/completions/input_tokens": partial(utilities.counting(chat.count), model),
        "/v1/responses/input_tokens": partial(utilities.counting(responses.count), model),
        "/v1/gbnf": partial(utilities.gbnf, model),
    }


@asynccontextmanager
async def _with_threads(count: int, _: FastAPI) -> AsyncIterator[None]:
    """A thread for each request that needs one, or a few slow schemas would keep all others waiting."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(count, "rabbet-request"))
    yield
