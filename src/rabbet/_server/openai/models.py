"""`/v1/models`. Anthropic's API has the same path, so the list and each card have its fields too."""

from datetime import UTC, datetime

from rabbet._openai.values import Json
from rabbet._server.api import Context
from rabbet._server.models import find_model


def list_models(created: int, context: Context, _: Json) -> Json:
    context.pool.refresh()
    cards = _cards(created, context)
    ends = {"first_id": cards[0]["id"] if cards else None, "last_id": cards[-1]["id"] if cards else None}
    return {"object": "list", "data": cards, "has_more": False, **ends}


def retrieve_model(created: int, context: Context, fields: Json) -> Json:
    name = find_model(context.pool, context.pool.describe(), fields["model"]).name
    return next(card for card in _cards(created, context) if card["id"] == name)


def _cards(created: int, context: Context) -> list[Json]:
    """Each model, followed by its adapters."""
    cards = []
    for name, facts in context.pool.describe().items():
        meta = {key: value for key, value in facts.items() if key != "adapters"}
        card = {"id": name, "object": "model", "created": created, "owned_by": "rabbet", "meta": meta}
        cards += [card, *(card | {"id": adapter, "parent": name} for adapter in facts["adapters"])]
    return [card | _anthropic_fields(card) for card in cards]


def _anthropic_fields(card: Json) -> Json:
    return {
        "type": "model",
        "display_name": card["id"],
        "created_at": datetime.fromtimestamp(card["created"], UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": card["meta"]["context"],
    }
