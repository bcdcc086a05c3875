"""`/v1/responses`, without state."""

from rabbet._chat.model import Model
from rabbet._server.errors import Json
from rabbet._server.job import Job
from rabbet._server.responses.request import Request, restating
from rabbet._server.responses.response import Response

__all__ = ["count", "read"]


def read(model: Model, name: str, body: Json) -> Job:
    with restating(body):
        return Response(Request(model, body), name)


def count(model: Model, body: Json) -> int:
    with restating(body):
        request = Request(model, body)
        return request.chat.count_tokens(**request.options)
