"""`/v1/responses`: creates a response, counts its prompt, and reads or deletes a stored one."""

import json
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from rabbet._chat.chat import Chat
from rabbet._chat.model import Model
from rabbet._core.errors import InvalidRequest
from rabbet._core.misspellings import misplaced
from rabbet._openai.values import Json, invalid, optional, required, without_empty
from rabbet._schemas.schema import Schema
from rabbet._server.api import Context, Encoder, HttpError, Route
from rabbet._server.generation.fields import validated
from rabbet._server.generation.options import open_chat, response_schema, schema_of, turn_options
from rabbet._server.openai import protocol
from rabbet._server.openai.responses.encoder import ResponseEncoder
from rabbet._server.openai.responses.inputs import Conversation, History, kind_of
from rabbet._server.openai.responses.items import new_id
from rabbet._server.openai.responses.store import Store
from rabbet._server.settings import MAX_IMAGES, Settings

T = TypeVar("T")

_PAGE = 20  # items
_REPEATED: Json = {  # settings that a response repeats, with their defaults
    **dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_logprobs", "top_p")),
    "metadata": {},
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "truncation": "disabled",
}


def response_routes(settings: Settings) -> list[Route]:
    stores: dict[str, Store] = {}  # by tenant

    def route(method: str, path: str, handler: Callable[..., Json | Encoder], *described: Any) -> Route:
        def handle(context: Context, fields: Json) -> Json | Encoder:
            return handler(stores.setdefault(context.client.tenant, Store(settings.store)), context, fields)

        return replace(Route(method, f"/v1/responses{path}", handle, *described), looks_up=True)

    request, response = protocol.ResponseRequest, protocol.Response
    return [
        route("POST", "", _create, request, response, "Answers a conversation", protocol.ResponseEvent),
        route("POST", "/input_tokens", _count, request, protocol.TokenCount, "Counts a response's prompt tokens"),
        route("GET", "/{id}", _retrieve, None, response, "Gives a stored response"),
        route("DELETE", "/{id}", _delete, None, protocol.DeletedResponse, "Deletes a stored response"),
        route("GET", "/{id}/input_items", _input_items, protocol.PageQuery, protocol.ItemPage, "Lists its input items"),
    ]


def _create(store: Store, context: Context, body: Json) -> Encoder:
    body = _with_previous_adapter(store, context, body)
    conversation = Conversation(store, body, context.client.name)
    chat, options, history = _prepare(context.model, body, conversation)
    heading = {
        "id": new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": context.model_name,
        **{name: body.get(name, default) for name, default in _REPEATED.items()},
        "background": False,
        "previous_response_id": body.get("previous_response_id") or None,
        "reasoning": {"effort": body.get("reasoning_effort"), "summary": None},
        "text": _text(body),
        "store": conversation.stores,
        "tools": history.tools.served,
        **without_empty({"adapter": body.get("adapter")}),
        **without_empty({"skipped": [*_skipped(body), *history.tools.skipped, *history.skipped]}),
    }
    return ResponseEncoder(chat.stream(**options), body, heading, conversation, history)


def _count(store: Store, context: Context, body: Json) -> Json:
    chat, options, _ = _prepare(context.model, body, Conversation(store, body, context.client.name))
    return {"object": "response.input_tokens", "input_tokens": chat.count_tokens(**options)}


def _with_previous_adapter(store: Store, context: Context, body: Json) -> Json:
    """A conversation keeps its weights, unless the request names an adapter or another model."""
    previous = store.response(body.get("previous_response_id", "")) or {}
    same_model = not body.get("model") or context.model_name == previous.get("model")
    return {"adapter": previous["adapter"]} | body if "adapter" in previous and same_model else body


def _prepare(model: Model, body: Json, conversation: Conversation) -> tuple[Chat, Json, History]:
    history = History(body, conversation.items, max_images=MAX_IMAGES if model.backend.capabilities.images else 0)
    options = turn_options(body) | {"tool_choice": history.tools.choose(body.get("tool_choice", "auto"))}
    options |= {"max_tokens": body.get("max_output_tokens", options.get("max_tokens")), "schema": _schema(body)}
    if body.get("top_logprobs") or "message.output_text.logprobs" in body.get("include", ()):
        options["logprobs"] = body.get("top_logprobs", 0)
    overflow = {"overflow": "drop_turns" if body.get("truncation") == "auto" else "error"}
    tools, verbosity = history.tools.functions(), _text(body)["verbosity"]
    chat = open_chat(model, overflow | body, history.messages, tools, verbosity)
    history.positions[:0] = [-1] * (len(chat.messages) - len(history.messages))  # for the verbosity
    return chat, options, history


def _text(body: Json) -> Json:
    """With its defaults, as a response repeats it."""
    text = body.get("text", {})
    if stray := next((key for key in ("type", "schema", "json_schema") if text.get(key)), None):
        raise misplaced(f"text.{stray}", "text.format")
    form = text.get("format") or {"type": "text"}
    if required(form, "type", str, "text.format") == "json_schema":
        form = {
            "type": "json_schema",
            "name": form.get("name", ""),
            "description": form.get("description") or None,
            "schema": required(form, "schema", dict, "text.format"),
            "strict": form.get("strict", False),
        }
    return {"format": form, "verbosity": text.get("verbosity", "medium")}


def _schema(body: Json) -> Schema | None:
    """`json_schema` is also what other servers' fields, such as `guided_json`, have become."""
    formatted = schema_of(_text(body)["format"], "text.format.schema")
    if formatted and "json_schema" in body:
        raise InvalidRequest("text.format also shapes the reply: give one of them", "json_schema")
    return formatted or response_schema(body)


def _skipped(body: Json) -> list[str]:
    """Settings that clients send unasked, so that a refusal would lock them out. The response lists them."""
    reasoning = optional(body, "reasoning", dict)
    asked = {
        "reasoning.summary": reasoning.get("summary") or reasoning.get("generate_summary"),
        "reasoning.mode": reasoning.get("mode") not in (None, "standard"),
        "reasoning.context": reasoning.get("context") not in (None, "auto"),
    }
    return [name for name, value in asked.items() if value]


def _retrieve(store: Store, _: Context, fields: Json) -> Json:
    if fields.get("stream", "false") != "false":
        raise invalid("stream", "is for background responses, which are not supported: get the response whole")
    return _found(store.response, fields["id"])


def _delete(store: Store, _: Context, fields: Json) -> Json:
    _found(store.remove, fields["id"])
    return {"id": fields["id"], "object": "response.deleted", "deleted": True}


def _input_items(store: Store, _: Context, fields: Json) -> Json:
    query = {"order": "desc", "limit": _PAGE} | validated(fields, protocol.PageQuery, strict=False)
    items: dict[str, Json] = {}
    for link_id, encoded in _found(store.transcript, fields["id"]).inputs:
        own = (item := json.loads(encoded.data)).get("id")
        items[own if own and isinstance(own, str) and own not in items else link_id] = item
    ids = list(items if query["order"] == "asc" else reversed(items))
    if "after" in fields:
        if fields["after"] not in items:
            raise HttpError(404, f"Item with id '{fields['after']:.80}' not found.", field="after")
        ids = ids[ids.index(fields["after"]) + 1 :]
    page = ids[: query["limit"]]
    return {
        "object": "list",
        "data": [_listed(items[item_id]) | {"id": item_id} for item_id in page],
        "first_id": page[0] if page else None,
        "last_id": page[-1] if page else None,
        "has_more": len(ids) > len(page),
    }


def _listed(item: Json) -> Json:
    """In full, where a request may abbreviate."""
    item = item | {"type": kind_of(item), "status": item.get("status") or "completed"}
    if item["type"] == "message":
        content = [{"type": "text", "text": item["content"]}] if isinstance(item["content"], str) else item["content"]
        item["content"] = [_listed_part(part, item["role"]) for part in content]
    return item


def _listed_part(part: Json, role: str) -> Json:
    if part["type"] == "input_image":
        return part | {"detail": part.get("detail") or "auto"}
    if part["type"] == "refusal":
        return part
    if role == "assistant":
        return {"annotations": []} | part | {"type": "output_text"}
    return part | {"type": "input_text"}


def _found(look_up: Callable[[str], T | None], response_id: str) -> T:
    if not (found := look_up(response_id)):
        raise HttpError(404, f"Response with id '{response_id:.80}' not found.")
    return found
