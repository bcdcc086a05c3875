"""`/v1/models`"""

from rabbet._openai.values import Json
from rabbet._server.api import Context
from rabbet._server.models import find_model


def list_models(created: int, context: Context, _: Json) -> Json:
    context.pool.refresh()
    return {"object": "list", "data": _cards(created, context)}


def retrieve_model(created: int, context: Context, fields: Json) -> Json:
    name = find_model(context.pool, fields["model"]).name
    return next(card for card in _cards(created, context) if card["id"] == name)


def _cards(created: int, context: Context) -> list[Json]:
    """Each model, followed by its adapters."""
    cards = []
    for name, facts in context.pool.describe().items():
        meta = {key: value for key, value in facts.items() if key != "adapters"}
        card = {"id": name, "object": "model", "created": created, "owned_by": "rabbet", "meta": meta}
        cards += [card, *(card | {"id": adapter, "parent": name} for adapter in facts["adapters"])]
    return cards
