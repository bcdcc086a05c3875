"""`/openapi.json`, made from the shapes that the routes declare."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter

from rabbet._server.access_control import is_public
from rabbet._server.api import Api, Json, Route
from rabbet._server.settings import Settings

_JSON = "application/json"
_OWN_ROUTES = {
    "/health": ("Says that the server is up", _JSON),
    "/metrics": ("Metrics in Prometheus's format", "text/plain"),
    "/openapi.json": ("This document", _JSON),
    "/": ("The playground", "text/html"),
    "/playground/{name}": ("A file of the playground", "*/*"),
}
_QUEUE_ERRORS = {
    400: "The request is invalid, or no reply fitted its schema",
    408: "The body came too slowly",
    413: "The request is too large",
    429: "The queue is full",
    500: "The server failed",
}
_KEYS = {
    "key": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_NOT_FOUND = {404: "Nothing has that id or name"}


def describe(apis: Sequence[Api], settings: Settings) -> Json:
    shapes: list[Any] = [api.error_shape for api in apis]
    for route in (route for api in apis for route in api.routes):
        shapes += [route.request if route.method == "POST" else None, route.response, route.event]
    found, definitions = TypeAdapter.json_schemas(
        [(shape, "validation", TypeAdapter(shape)) for shape in dict.fromkeys(shapes) if shape],
        ref_template="#/components/schemas/{model}",
    )
    schemas = {shape: schema for (shape, _), schema in found.items()}
    paths: dict[str, Json] = {}

    def add(method: str, path: str, operation: Json, errors: dict[int, str], api: Api) -> None:
        errors = errors | {403: "The Host or the Origin is not allowed"}
        if (settings.api_keys and not is_public(method, path)) or (path == "/metrics" and settings.metrics_key):
            operation["security"], errors[401] = [{name: []} for name in _KEYS], "The key is missing or wrong"
        for status, cause in sorted(errors.items()):
            operation["responses"][str(status)] = _response(cause, {_JSON: schemas[api.error_shape]})
        for name in re.findall(r"{(\w+)}", path := path.replace(":path}", "}")):
            parameter = {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            operation.setdefault("parameters", []).append(parameter)
        paths.setdefault(path, {})[method.lower()] = operation

    for api in apis:
        for route in api.routes:
            errors = (_QUEUE_ERRORS if route.queued else {}) | (
                _NOT_FOUND if route.looks_up or route.takes_model else {}
            )
            add(route.method, route.path, _operation(route, schemas), errors, api)
    for path, (summary, media_type) in _OWN_ROUTES.items():
        operation = {"summary": summary, "responses": {"200": _response("OK", {media_type: {}})}}
        add("GET", path, operation, _NOT_FOUND if "{" in path else {}, apis[0])
    components = {"schemas": definitions["$defs"], "securitySchemes": _KEYS}
    info = {"title": "rabbet", "version": version("rabbet")}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": components}


def _operation(route: Route, schemas: dict[object, Json]) -> Json:
    content, meaning = {_JSON: schemas[route.response]}, "OK"
    if route.event:
        content["text/event-stream"] = schemas[route.event]
        meaning = "The whole reply, or with `stream` server-sent events, each with data of the shape given"
    operation: Json = {"summary": route.summary, "responses": {"200": _response(meaning, content)}}
    if route.method == "POST":
        operation["requestBody"] = {"required": True, "content": {_JSON: {"schema": schemas[route.request]}}}
    elif route.request:
        query = TypeAdapter[Any](route.request).json_schema()["properties"]
        operation["parameters"] = [{"name": name, "in": "query", "schema": schema} for name, schema in query.items()]
    return operation


def _response(description: str, schemas: dict[str, Json]) -> Json:
    return {"description": description, "content": {kind: {"schema": schema} for kind, schema in schemas.items()}}
