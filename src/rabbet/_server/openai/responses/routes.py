"""`/v1/responses`: creates a response, counts its prompt, and reads or deletes a stored one."""

import json
import time
from collections.abc import Callable

from rabbet._chat.chat import Chat
from rabbet._chat.model import Model
from rabbet._core.arguments import check_choice, check_count
from rabbet._core.errors import InvalidRequest
from rabbet._core.misspellings import misplaced, refuse_misspellings
from rabbet._openai.values import Json, invalid, optional, required, without_empty
from rabbet._schemas.schema import Schema
from rabbet._server.api import Context, Encoder, HttpError, Route
from rabbet._server.openai import protocol
from rabbet._server.openai.fields import reading
from rabbet._server.openai.options import open_chat, response_schema, schema_of, turn_options, verbosity_text
from rabbet._server.openai.responses.conversation import Conversation
from rabbet._server.openai.responses.encoder import ResponseEncoder
from rabbet._server.openai.responses.inputs import History, kind_of
from rabbet._server.openai.responses.items import new_id
from rabbet._server.openai.responses.store import Store
from rabbet._server.settings import MAX_IMAGES, Settings

_FORMAT_KEYS = ("type", "name", "description", "schema", "strict")
_PAGE, _MAX_PAGE = "20", 100


def response_routes(settings: Settings) -> list[Route]:
    stores: dict[str, Store] = {}  # by tenant

    def with_store(handle: Callable[[Store, Context, Json], Json | Encoder]) -> Callable[..., Json | Encoder]:
        return lambda context, fields: handle(
            stores.setdefault(context.client.tenant, Store(settings.store)), context, fields
        )

    return [
        Route("POST /v1/responses", with_store(create), protocol.ResponseRequest, protocol.Response,
              "Answers a conversation", event=protocol.ResponseEvent, looks_up=True),
        Route("POST /v1/responses/input_tokens", with_store(_count), protocol.ResponseRequest, protocol.TokenCount,
              "Counts the tokens of a response's prompt", looks_up=True),
        Route("GET /v1/responses/{id}", with_store(_retrieve), None, protocol.Response,
              "Gives a stored response", looks_up=True),
        Route("DELETE /v1/responses/{id}", with_store(_delete), None, protocol.DeletedResponse,
              "Deletes a stored response", looks_up=True),
        Route("GET /v1/responses/{id}/input_items", with_store(_input_items), protocol.PageQuery, protocol.ItemPage,
              "Lists the items that a stored response answered", looks_up=True),
    ]  # fmt: skip


def create(store: Store, context: Context, body: Json) -> Encoder:
    with reading(body, protocol.ResponseRequest, "input") as body:
        conversation = Conversation(store, body, context.client.name)
        chat, options, history = _prepare(context.model, body, conversation)
        heading = {"id": new_id("resp"), "object": "response", "created_at": int(time.time())}
        heading |= {"model": context.model_name, **_repeated(body)}
        heading |= {"store": conversation.stores, "tools": history.tools.served}
        heading |= without_empty({"skipped": [*_skipped(body), *history.tools.skipped, *history.skipped]})
        return ResponseEncoder(chat.stream(**options), body, heading, conversation, history)


def _count(store: Store, context: Context, body: Json) -> Json:
    with reading(body, protocol.ResponseRequest, "input") as body:
        chat, options, _ = _prepare(context.model, body, Conversation(store, body, context.client.name))
        return {"object": "response.input_tokens", "input_tokens": chat.count_tokens(**options)}


def _prepare(model: Model, body: Json, conversation: Conversation) -> tuple[Chat, Json, History]:
    history = History(body, conversation.items, max_images=MAX_IMAGES if model.backend.capabilities.images else 0)
    options = turn_options(body) | {"tool_choice": history.tools.choose(body.get("tool_choice", "auto"))}
    options |= {"max_tokens": body.get("max_output_tokens", options.get("max_tokens")), "schema": _schema(body)}
    if body.get("top_logprobs") or "message.output_text.logprobs" in body.get("include", ()):
        options["logprobs"] = body.get("top_logprobs", 0)
    overflow = {"overflow": "drop_turns" if body.get("truncation") == "auto" else "error"}
    instruction = verbosity_text(_text(body).get("verbosity"), "text.verbosity")
    chat = open_chat(model, overflow | body, history.messages, history.tools.functions(), instruction)
    added = len(chat.messages) - len(history.messages)  # for the verbosity
    history.positions = {index + added: position for index, position in history.positions.items()}
    return chat, options, history


def _repeated(body: Json) -> Json:
    """The settings that a response repeats."""
    as_given = ("instructions", "max_output_tokens", "temperature", "top_logprobs", "top_p")
    return {name: body.get(name) for name in as_given} | {
        "background": False,
        "metadata": body.get("metadata", {}),
        "parallel_tool_calls": body.get("parallel_tool_calls", True),
        "previous_response_id": body.get("previous_response_id") or None,
        "reasoning": {"effort": body.get("reasoning_effort"), "summary": None},
        "text": {"format": _format(body), "verbosity": _text(body).get("verbosity") or "medium"},
        "tool_choice": body.get("tool_choice", "auto"),
        "truncation": body.get("truncation", "disabled"),
    }


def _text(body: Json) -> Json:
    text: Json = optional(body, "text", dict)
    refuse_misspellings(text, ("format", "verbosity"), "text")
    if stray := next((key for key in ("type", "schema", "json_schema") if text.get(key)), None):
        raise misplaced(f"text.{stray}", "text.format")
    return text


def _schema(body: Json) -> Schema | None:
    """`json_schema` is also what other servers' fields, such as `guided_json`, have become."""
    formatted = schema_of(_format(body), "text.format.schema")
    if formatted and "json_schema" in body:
        raise InvalidRequest("text.format also shapes the reply: give one of them", "json_schema")
    return formatted or response_schema(body)


def _format(body: Json) -> Json:
    where = "text.format"
    form = optional(_text(body), "format", dict, "text") or {"type": "text"}
    refuse_misspellings(form, _FORMAT_KEYS, where)
    check_choice(f"{where}.type", form.get("type"), ("text", "json_object", "json_schema"))
    if form["type"] != "json_schema":
        return dict(form)
    return {
        "type": "json_schema",
        "name": optional(form, "name", str, where),
        "description": optional(form, "description", str, where) or None,
        "schema": required(form, "schema", dict, where),
        "strict": optional(form, "strict", bool, where),
    }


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
    if not (response := store.response(fields["id"])):
        raise _not_found(fields)
    return response


def _delete(store: Store, _: Context, fields: Json) -> Json:
    if not store.remove(fields["id"]):
        raise _not_found(fields)
    return {"id": fields["id"], "object": "response.deleted", "deleted": True}


def _input_items(store: Store, _: Context, fields: Json) -> Json:
    check_choice("order", order := fields.get("order", "desc"), ("asc", "desc"))
    limit = fields.get("limit", _PAGE)
    check_count("limit", limit := int(limit) if limit.isdecimal() and len(limit) < 9 else limit, 1, _MAX_PAGE)
    if not (transcript := store.transcript(fields["id"])):
        raise _not_found(fields)
    items: dict[str, Json] = {}
    for link_id, encoded in transcript.inputs:
        own = (item := json.loads(encoded.data)).get("id")
        items[own if own and isinstance(own, str) and own not in items else link_id] = item
    ids = list(items if order == "asc" else reversed(items))
    if "after" in fields:
        if fields["after"] not in items:
            raise HttpError(404, f"Item with id '{fields['after']:.80}' not found.", field="after")
        ids = ids[ids.index(fields["after"]) + 1 :]
    page = ids[:limit]
    return {
        "object": "list",
        "data": [_listed(items[item_id]) | {"id": item_id} for item_id in page],
        "first_id": page[0] if page else None,
        "last_id": page[-1] if page else None,
        "has_more": len(ids) > limit,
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


def _not_found(fields: Json) -> HttpError:
    return HttpError(404, f"Response with id '{fields['id']:.80}' not found.")
