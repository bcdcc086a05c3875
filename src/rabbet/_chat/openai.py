"""Messages as OpenAI's API spells them."""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

from rabbet._errors import InvalidRequest
from rabbet._messages import Message, Role
from rabbet._options import check_choice


def from_openai(messages: Iterable[Mapping[str, Any] | Message]) -> list[Message]:
    return [m if isinstance(m, Message) else _message(m, f"messages[{index}]") for index, m in enumerate(messages)]


def _message(message: object, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise InvalidRequest(f"{where} must be an object with a role and content", where)
    check_choice(f"{where}.role", message.get("role"), get_args(Role))
    return Message(message["role"], _text(message.get("content") or "", f"{where}.content"))


def _text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        return "\n".join(part["text"] for part in content)
    raise InvalidRequest(f"{where} must be a string or a list of text parts", where)
