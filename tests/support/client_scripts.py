"""What the scripted models say to real clients."""

import json

import pydantic
from support.llama_source import template

from rabbet.testing import scripted


class Contact(pydantic.BaseModel):
    name: str
    age: int
    city: str | None


ADA = {"name": "Ada 🦉", "age": 36, "city": "Lyon"}
ADA_TEXT = json.dumps(ADA, ensure_ascii=False)
TIDES = {"Brest": "4 m", "Cork": "3 m"}


def call(tool, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


BOTH_PORTS = "\n".join(call("tide", port=port) for port in TIDES)


def reasoner():
    """A model that reasons before its calls, and again before its answer."""
    replies = [f"<think>\nAsk both.\n</think>\n\n{BOTH_PORTS}", "<think>\nFour is more.\n</think>\n\nBrest."]
    return scripted(replies, chat_template=template("Qwen-Qwen3-0.6B"))


def tide(port: str) -> str:
    """The height of the tide at a port."""
    return TIDES[port]


def shows_both_tides(prompt):
    """Whether a prompt holds both calls and then both results, in their order."""
    places = [prompt.rfind(text) for text in [*(f'"{port}"' for port in TIDES), *TIDES.values()]]
    return -1 not in places and places == sorted(places)
