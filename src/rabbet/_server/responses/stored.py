"""The routes that read and delete a stored response."""

import json

from rabbet._core.arguments import check_choice, check_count
from rabbet._server.errors import Json, Refusal
from rabbet._server.responses.inputs import kind_of
from rabbet._server.responses.store import Store
from rabbet._server.responses.values import refusal

_PAGE, _MAX_PAGE = "20", 100


def retrieve(store: Store, fields: Json) -> Json:
    if fields.get("stream", "false") != "false":
        raise refusal("stream", "is for background responses, which are not supported: get the response whole")
    if not (response := store.response(fields["id"])):
        raise _not_found(fields)
    return response


def delete(store: Store, fields: Json) -> Json:
    if not store.remove(fields["id"]):
        raise _not_found(fields)
    return {"id": fields["id"], "object": "response.deleted", "deleted": True}


def input_items(store: Store, fields: Json) -> Json:
    check_choice("order", order := fields.get("order", "desc"), ("asc", "desc"))
    limit = fields.get("limit", _PAGE)
    check_count("limit", limit := int(limit) if limit.isdecimal() and len(limit) < 9 else limit, 1, _MAX_PAGE)
    if not (transcript := store.transcript(fields["id"])):
        raise _not_found(fields)
    items: dict[str, Json] = {}
    for place, encoded in transcript.inputs:
        own = (item := json.loads(encoded.data)).get("id")
        items[own if own and isinstance(own, str) and own not in items else place] = item
    ids = list(items if order == "asc" else reversed(items))
    if "after" in fields:
        if fields["after"] not in items:
            raise Refusal(404, f"Item with id '{fields['after']:.80}' not found.", field="after")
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


def _not_found(fields: Json) -> Refusal:
    return Refusal(404, f"Response with id '{fields['id']:.80}' not found.")
