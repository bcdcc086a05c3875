"""The ASGI application: each API's routes, and the server's own."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Scope

from rabbet._chat.model import Model
from rabbet._pool.pool import ModelPool
from rabbet._server import anthropic, openai, openapi, playground
from rabbet._server.access_control import AccessControl
from rabbet._server.admission import Admission, RequestExecutor
from rabbet._server.api import HttpError, json_response
from rabbet._server.endpoint import Endpoint
from rabbet._server.metrics import CONTENT_TYPE, Monitor
from rabbet._server.models import pool_of
from rabbet._server.settings import Settings

APIS = [openai.create_api, anthropic.create_api]


def create_app(models: Model | ModelPool, settings: Settings) -> Starlette:
    pool = pool_of(models, settings)
    apis = [create_api(settings) for create_api in APIS]
    admission = Admission(settings)
    monitor = Monitor(admission.requests)
    routes = [
        (api, Route(route.path, Endpoint(api, route, pool, settings, admission, monitor), methods=[route.method]))
        for api in apis
        for route in api.routes
    ]
    document = cache(lambda: openapi.describe(apis, settings))

    async def health(_: Request) -> Response:
        return json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        seen = monitor.totals if request.state.operator else monitor.seen_by(request.state.client)
        return Response(seen.render(), media_type=CONTENT_TYPE)

    def error_response(scope: Scope, error: HttpError) -> Response:
        """In the shape of the API that has the path, or else of the first."""
        owners = (api for api, route in routes if route.matches(scope)[0] is not Match.NONE)
        return next(owners, apis[0]).error_response(error)

    async def no_route(request: Request, error: Any) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path:.200}"
        if request.url.path.startswith("/v1/v1/"):  # Anthropic's SDKs add what OpenAI's expect in the base URL
            message += ". This client adds /v1 itself: take it off the base URL"
        return error_response(request.scope, HttpError(error.status_code, message, headers=error.headers))

    app = Starlette(
        routes=[
            *(route for _, route in routes),
            Route("/health", health),
            Route("/metrics", metrics),
            Route("/openapi.json", lambda _: json_response(document())),
            Route("/", playground.serve_file),
            Route("/playground/{name:path}", playground.serve_file),
        ],
        exception_handlers={HTTPException: no_route},
        lifespan=_with_executor,
    )
    app.add_middleware(AccessControl, settings, error_response)
    return app


@asynccontextmanager
async def _with_executor(_: Starlette) -> AsyncIterator[None]:
    asyncio.get_running_loop().set_default_executor(RequestExecutor())
    yield
