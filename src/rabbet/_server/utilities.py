"""The routes that generate no text."""

from collections.abc import Callable

from rabbet._chat.model import Model
from rabbet._core.errors import InvalidRequest, SchemaError
from rabbet._schemas.schema import Schema
from rabbet._server.errors import Json, naming


def describe(model: Model, name: str, created: int) -> Json:
    able = model.backend.capabilities
    meta = {"context": able.context, "images": able.images, "slots": able.slots}
    return {"id": name, "object": "model", "created": created, "owned_by": "rabbet", "meta": meta}


def counting(count: Callable[..., int]) -> Callable[..., Json]:
    return lambda *arguments: {"object": "response.input_tokens", "input_tokens": count(*arguments)}


def gbnf(body: Json) -> Json:
    if not isinstance(source := body.get("schema"), dict | bool):
        raise InvalidRequest("schema must be a JSON Schema", "schema")
    try:
        return {"object": "grammar", "grammar": Schema(source).gbnf()}
    except SchemaError as error:
        raise naming(error, "schema") from None
