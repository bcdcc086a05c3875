"""`/v1/responses`"""

from rabbet._chat.model import Model
from rabbet._server.encoder import Job
from rabbet._server.errors import Json
from rabbet._server.known_fields import read_fields
from rabbet._server.responses.request import FIELDS, Request, restating
from rabbet._server.responses.response import Response
from rabbet._server.responses.store import Store

__all__ = ["count", "read"]


def read(model: Model, name: str, store: Store, body: Json, client: str) -> Job:
    with restating(body := read_fields(body, FIELDS)):
        return Response(Request(model, store, body), name, client)


def count(model: Model, store: Store, body: Json) -> int:
    with restating(body := read_fields(body, FIELDS)):
        request = Request(model, store, body)
        return request.chat.count_tokens(**request.options)
