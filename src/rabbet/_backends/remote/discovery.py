"""Finds out which model a server has, what kind of server it is, and what it can do. Nothing is generated for that."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, get_args
from urllib.parse import quote, urlencode

from rabbet._backends.backend import Capabilities
from rabbet._backends.remote import ollama
from rabbet._backends.remote.connection import Connection
from rabbet._backends.remote.errors import ServerError
from rabbet._backends.remote.profiles import LLAMA, OLLAMA, OLLAMA_V1, OTHER, PROFILES, Profile
from rabbet._core.arguments import Kind, check_choice, check_count, check_flag
from rabbet._core.errors import BackendError, InvalidRequest, ModelError, Unsupported
from rabbet._openai.values import Json

_OWNERS = {"rabbet": "rabbet", "llamacpp": "llama-server", "vllm": "vllm", "sglang": "sglang", "library": "ollama"}
_MAX_SLOTS = 4096
_LISTED = 8


@dataclass(frozen=True)
class Server:
    model: str
    profile: Profile
    capabilities: Capabilities
    has_efforts: bool = True  # False if the template is known to have no scale of reasoning effort

    def refusal(self, what: str) -> Unsupported:
        advice = ' (if you know its kind, set the capability "server")' if self.profile is OTHER else ""
        return Unsupported(f"{self.profile.title} cannot honour {what}{advice}")


def check_overrides(overrides: object) -> None:
    if not isinstance(overrides, Mapping):
        raise InvalidRequest("capabilities must map names to values", "capabilities")
    settable = tuple(known.name for known in fields(Capabilities) if known.name != "adapters")
    for name, value in overrides.items():
        check_choice("a capability", name, settable)
        if name == "server":
            check_choice(name, value, tuple(PROFILES))
        elif name == "kind":
            check_choice(name, value, get_args(Kind))
        elif name in ("context", "slots"):
            check_count(name, value or 0, 1, _MAX_SLOTS if name == "slots" else 1 << 30)
        else:
            check_flag(name, value)


async def discover(connection: Connection, name: str | None, overrides: Mapping[str, Any]) -> Server:
    cards = await _cards(connection, name)
    owners = (_OWNERS.get(str(card.get("owned_by"))) for card in cards.values())
    kind = overrides.get("server") or next(filter(None, owners), None)
    # Ollama gives a model's namespace as its owner, which may be anyone, but every name has a tag.
    may_be_ollama = kind == "ollama" or (kind is None and cards and all(":" in name for name in cards))
    version = await ollama.version(connection) if may_be_ollama else None
    profile = PROFILES[kind := kind or ("ollama" if version else "other")]
    if profile is OLLAMA and not await ollama.can_refuse(connection, version):
        profile = OLLAMA_V1
    if kind == "rabbet" and len(cards) > 1 and name not in cards:
        name = await _meant(connection, cards, name)
    # A LoRA adapter is listed like a model, with its base as its parent.
    parents = {each: parent for each, card in cards.items() if each != (parent := str(card.get("parent"))) in cards}
    model = _chosen(connection, [each for each in cards if each not in parents or name is not None], name, profile)
    card = cards.get(model, {})
    facts = {"context": card.get("max_model_len")} | (card["meta"] if isinstance(card.get("meta"), dict) else {})
    if profile is LLAMA:
        facts = await _properties(connection, model)
    found = Capabilities(
        server=kind,
        kind=next((each for each in get_args(Kind) if each == facts.get("kind")), None),
        grammar=True,
        logprobs=True,
        images=facts.get("images") is not False,
        tools=facts.get("tools") is not False,
        context=_count(facts.get("context")),
        slots=min(_count(facts.get("slots")) or profile.slots, _MAX_SLOTS),
        adapters=tuple(each for each, parent in parents.items() if parent == model),
    )
    return Server(model, profile, replace(found, **overrides), facts.get("efforts") is not False)


async def _cards(connection: Connection, name: str | None) -> dict[str, Json]:
    """By name. Some servers, and some keys, cannot list models."""
    try:
        listed = (await connection.ask("models")).get("data")
    except ServerError as error:
        if name is None or error.status not in (403, 404, 405, 501):
            raise
        return {}
    cards = listed if isinstance(listed, list) else []
    return {card["id"]: card for card in cards if isinstance(card, dict) and isinstance(card.get("id"), str)}


async def _meant(connection: Connection, cards: Mapping[str, Json], name: str | None) -> str | None:
    """rabbet's server knows its models' short names. No name means its only chat model."""
    if name is None:
        kinds = {each: card.get("meta", {}).get("kind") for each, card in cards.items() if "parent" not in card}
        chats = [each for each in kinds if kinds[each] == "chat"]
        return chats[0] if len(chats) == 1 else None
    with suppress(ServerError):
        return str((await connection.ask(f"models/{quote(name, safe='')}")).get("id"))
    return name


def _chosen(connection: Connection, names: list[str], name: str | None, profile: Profile) -> str:
    if len(names) == 1 and (name is None or profile.any_name):
        return names[0]
    if name is not None and f"{name}:latest" in names and name not in names:  # Ollama's default tag
        return f"{name}:latest"
    if name is not None and (name in names or not names or profile is OTHER):
        return name
    url, listed = connection.address.url, ", ".join(names[:_LISTED]) + (", ..." if len(names) > _LISTED else "")
    wanted = "say which model you want with name= or --name" if name is None else f"it has no model {name!r:.100}"
    raise ModelError(f"{url} lists {connection.address.quote(listed) or 'no models'}: {wanted}")


async def _properties(connection: Connection, model: str) -> Json:
    """llama-server tells more than its list of models does, where a proxy lets that through."""
    try:
        answer = await connection.ask(f"../props?{urlencode({'model': model})}")
    except BackendError as error:
        if isinstance(error, ServerError) and error.details.get("type") == "authentication_error":
            raise  # it lists its models to anyone, so a wrong key first shows here
        return {}

    def inside(part: str, key: str) -> object:
        return answer[part].get(key) if isinstance(answer.get(part), dict) else None

    return {
        "context": inside("default_generation_settings", "n_ctx"),
        "slots": answer.get("total_slots"),
        "images": inside("modalities", "vision"),
        "tools": inside("chat_template_caps", "supports_tools"),
        "efforts": "reasoning_effort" in str(answer.get("chat_template")),
    }


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and value > 0 else None
