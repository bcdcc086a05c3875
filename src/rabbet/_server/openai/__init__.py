"""OpenAI's API: its table of routes, and the routes that generate no text."""

import time
from functools import partial

from rabbet._core.errors import SchemaError
from rabbet._openai.errors import write_error
from rabbet._openai.values import Json, invalid
from rabbet._schemas.schema import Schema
from rabbet._server.api import Api, Context, Route
from rabbet._server.openai import chat, completions, protocol
from rabbet._server.openai.fields import checked, with_field
from rabbet._server.openai.responses.routes import response_routes
from rabbet._server.settings import Settings


def create_api(settings: Settings) -> Api:
    card = partial(_model_card, int(time.time()))

    def list_models(context: Context, query: Json) -> Json:
        return {"object": "list", "data": [card(context, query)]}

    routes = [
        Route("POST", "/v1/chat/completions", chat.create, protocol.ChatRequest, protocol.ChatCompletion,
              "Answers a conversation", event=protocol.ChatChunk | protocol.ErrorResponse),
        Route("POST", "/v1/chat/completions/input_tokens", chat.count_tokens, protocol.ChatRequest,
              protocol.TokenCount, "Counts the tokens of a chat completion's prompt"),
        Route("POST", "/v1/completions", completions.create, protocol.CompletionRequest, protocol.Completion,
              "Continues raw text", event=protocol.Completion | protocol.ErrorResponse),
        *response_routes(settings),
        Route("POST", "/v1/gbnf", _gbnf, protocol.GrammarRequest, protocol.Grammar, "Converts a JSON Schema to GBNF"),
        Route("GET", "/v1/models", list_models, None, protocol.ModelList, "Lists the model", queued=False),
        Route("GET", "/v1/models/{model:path}", card, None, protocol.ModelCard, "Describes the model", queued=False),
    ]  # fmt: skip
    return Api([*map(checked, routes)], write_error, protocol.ErrorResponse)


def _model_card(created: int, context: Context, _: Json) -> Json:
    capabilities = context.model.backend.capabilities
    meta = {"context": capabilities.context, "images": capabilities.images, "slots": capabilities.slots}
    return {"id": context.model_name, "object": "model", "created": created, "owned_by": "rabbet", "meta": meta}


def _gbnf(_: Context, body: Json) -> Json:
    if not isinstance(source := body.get("schema"), dict | bool):
        raise invalid("schema", "must be a JSON Schema")
    try:
        return {"object": "grammar", "grammar": Schema(source).gbnf()}
    except SchemaError as error:
        raise with_field(error, "schema") from None
