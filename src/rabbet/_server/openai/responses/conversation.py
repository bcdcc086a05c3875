"""A request's items, after those of its previous response and with its references resolved."""

import json
from itertools import dropwhile

from rabbet._openai.values import Json, required
from rabbet._server.api import HttpError
from rabbet._server.body import check_limit, check_size
from rabbet._server.openai.responses.inputs import Item, items_of, kind_of
from rabbet._server.openai.responses.store import Encoded, Store, Transcript
from rabbet._server.settings import MAX_MESSAGES

_PREVIOUS = "previous_response_id"
_WHY = "It was not stored, or has been deleted, or was lost to newer responses or a restart."


class Conversation:
    """Holds all that it needs, so the responses that it came from may be evicted while the model writes."""

    def __init__(self, store: Store, body: Json, client: str) -> None:
        self._store, self._client = store, client
        self.stores = body.get("store", True) and store.limit > 0
        previous, sent = self._previous(body.get(_PREVIOUS, "")), items_of(body)
        earlier = [item for _, item in (*previous.inputs, *previous.outputs)]
        given = [(self._encoded(item, where), where) for item, where in sent]
        check_limit("input", len(earlier) + len(given), MAX_MESSAGES, "items with those before it")
        if earlier or any(kind_of(item) == "item_reference" for item, _ in sent):
            check_size([item.data for item in earlier] + [item.data for item, _ in given], "the conversation")
        entries = [(item, f"{_PREVIOUS}[{index}]") for index, item in enumerate(earlier)]
        # Vercel's AI SDK sends a response's calls and text again, even when it names that response.
        answered = {each for _, item in previous.outputs for each in _ids_of(item)}
        entries += dropwhile(lambda entry: bool(answered and answered & _ids_of(entry[0])), given)
        self._encoded_items = [item for item, _ in entries]
        self.items: list[Item] = [(json.loads(item.data), where) for item, where in entries]

    def keep(self, response: Json) -> Json:
        """Gives the response, with `store` telling whether it was kept."""
        if self.stores:
            outputs = [self._store.encode(item, item["id"]) for item in _as_input(response)]
            self.stores = self._store.add(response, self._encoded_items, outputs, self._client)
        return response | {"store": self.stores}

    def _previous(self, response_id: str) -> Transcript:
        if not response_id:
            return Transcript([], [])
        if not (transcript := self._store.transcript(response_id)):
            message = f"Previous response with id '{response_id:.80}' not found. {_WHY}"
            raise HttpError(400, message, code="previous_response_not_found", field=_PREVIOUS)
        return transcript

    def _encoded(self, item: Json, where: str) -> Encoded:
        if kind_of(item) != "item_reference":
            return self._store.encode(item)
        if not (found := self._store.item(item_id := required(item, "id", str, where))):
            raise HttpError(404, f"Item with id '{item_id:.80}' not found. {_WHY}", field="input")
        return found


def _ids_of(encoded: Encoded) -> set[str]:
    """The ids by which an item of the model's is known again. A call's output has the call's id too."""
    item = json.loads(encoded.data)
    ids = [item.get("id"), item.get("call_id") if str(item.get("type")).endswith("_call") else None]
    return {each for each in ids if isinstance(each, str)}


def _as_input(response: Json) -> list[Json]:
    """The output as a client would send it back: without logprobs, and with the channels in a message."""
    items = [dict(item) for item in response["output"]]
    messages = [item for item in items if item["type"] == "message"]
    for message in messages:
        message["content"] = [part | {"logprobs": []} for part in message["content"]]
    if messages and "channels" in response:
        messages[0]["channels"] = response["channels"]
    return items
