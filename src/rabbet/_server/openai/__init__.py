"""OpenAI's API: its table of routes, and the routes that generate no text."""

import time
from functools import partial

from rabbet._core.errors import SchemaError
from rabbet._openai.errors import write_error
from rabbet._openai.values import Json, invalid
from rabbet._schemas.schema import Schema
from rabbet._server.api import Api, Context, Route
from rabbet._server.generation.fields import with_checks, with_field
from rabbet._server.openai import chat, completions, models, protocol
from rabbet._server.openai.embeddings import embedding_routes
from rabbet._server.openai.responses.routes import response_routes
from rabbet._server.settings import Settings

_CHECKED: dict[object, tuple[str, str]] = {  # the requests that take a prompt: its field, and the schema's
    protocol.ChatRequest: ("messages", "response_format"),
    protocol.CompletionRequest: ("prompt", "response_format"),
    protocol.ResponseRequest: ("input", "text.format.schema"),
}


def create_api(settings: Settings) -> Api:
    started = int(time.time())
    routes = [
        Route("POST", "/v1/chat/completions", chat.create, protocol.ChatRequest, protocol.ChatCompletion,
              "Answers a conversation", event=protocol.ChatChunk | protocol.ErrorResponse),
        Route("POST", "/v1/chat/completions/input_tokens", chat.count_tokens, protocol.ChatRequest,
              protocol.TokenCount, "Counts the tokens of a chat completion's prompt"),
        Route("POST", "/v1/completions", completions.create, protocol.CompletionRequest, protocol.Completion,
              "Continues raw text", event=protocol.Completion | protocol.ErrorResponse),
        *response_routes(settings),
        *embedding_routes(),
        Route("POST", "/v1/gbnf", _gbnf, protocol.GrammarRequest, protocol.Grammar, "Converts a JSON Schema to GBNF",
              kind=None),
        Route("GET", "/v1/models", partial(models.list_models, started), None, protocol.ModelList, "Lists the models",
              queued=False),
        Route("GET", "/v1/models/{model:path}", partial(models.retrieve_model, started), None, protocol.ModelCard,
              "Describes a model", looks_up=True, queued=False),
    ]  # fmt: skip
    checked = [with_checks(each, *_CHECKED[each.request]) if each.request in _CHECKED else each for each in routes]
    return Api(checked, write_error, protocol.ErrorResponse)


def _gbnf(_: Context, body: Json) -> Json:
    if not isinstance(source := body.get("schema"), dict | bool):
        raise invalid("schema", "must be a JSON Schema")
    try:
        return {"object": "grammar", "grammar": Schema(source).gbnf()}
    except SchemaError as error:
        raise with_field(error, "schema") from None
