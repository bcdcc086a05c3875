"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.routing import Route

from rabbet._chat.model import Model
from rabbet._server import chat, completions, playground, responses, utilities
from rabbet._server.access_control import AccessControl
from rabbet._server.admission import Quota
from rabbet._server.clients import Client
from rabbet._server.encoder import Job
from rabbet._server.endpoint import Endpoint, Reader
from rabbet._server.errors import Json, Refusal, error_response, json_response
from rabbet._server.limits import MAX_BODY
from rabbet._server.metrics import CONTENT_TYPE, Monitor
from rabbet._server.responses import stored
from rabbet._server.responses.store import Store
from rabbet._server.settings import Settings
from rabbet._server.workers import RequestExecutor, Workers

_THREADS_EACH = 4


def create_app(model: Model, settings: Settings) -> FastAPI:
    app = FastAPI(openapi_url=None, lifespan=_with_executor)
    uploads = Quota(settings.queue * MAX_BODY, "the server is receiving too many bodies")
    places = Quota(settings.queue, f"the server's queue of {settings.queue} requests is full")
    # On loopback without several keys, one client may stand for many, whose requests must not wait for each other.
    workers = Workers(settings.queue if settings.loopback and len(settings.api_keys) < 2 else _THREADS_EACH)
    monitor = Monitor(places)
    description = utilities.describe(model, settings.name, int(time.time()))

    for (method, route), read in _readers(model, settings).items():
        endpoint = Endpoint(route, read, settings, uploads, places, workers, monitor)
        app.routes.append(Route(route, endpoint, methods=[method]))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def figures(request: Request) -> Response:
        metrics = monitor.totals if request.state.operator else monitor.seen_by(request.state.client)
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
    app.add_middleware(AccessControl, settings)
    return app


def _readers(model: Model, settings: Settings) -> dict[tuple[str, str], Reader]:
    name, stores = settings.name, dict[str, Store]()

    def plain(read: Callable[[Json], Json | Job]) -> Reader:
        return lambda _, fields: read(fields)

    def store_of(client: Client) -> Store:
        return stores.setdefault(client.tenant, Store(settings.store))

    def with_store(read: Callable[[Store, Json], Json | Job]) -> Reader:
        return lambda client, fields: read(store_of(client), fields)

    def respond(client: Client, body: Json) -> Job:
        return responses.read(model, name, store_of(client), body, client.name)

    return {
        ("POST", "/v1/chat/completions"): plain(partial(chat.read, model, name)),
        ("POST", "/v1/chat/completions/input_tokens"): plain(utilities.counting(partial(chat.count, model))),
        ("POST", "/v1/completions"): plain(partial(completions.read, model, name)),
        ("POST", "/v1/gbnf"): plain(utilities.gbnf),
        ("POST", "/v1/responses"): respond,
        ("POST", "/v1/responses/input_tokens"): with_store(utilities.counting(partial(responses.count, model))),
        ("GET", "/v1/responses/{id}"): with_store(stored.retrieve),
        ("DELETE", "/v1/responses/{id}"): with_store(stored.delete),
        ("GET", "/v1/responses/{id}/input_items"): with_store(stored.input_items),
    }


@asynccontextmanager
async def _with_executor(_: FastAPI) -> AsyncIterator[None]:
    asyncio.get_running_loop().set_default_executor(RequestExecutor())
    yield
