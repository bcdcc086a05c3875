"""Short ways to make conversations and read prompts."""

import re
from datetime import datetime
from functools import cache

from support import llama_source

from rabbet._core.messages import Image, Message, ToolCall
from rabbet._core.vocabulary import Special, Vocabulary
from rabbet._templates.loading import load_template
from rabbet._templates.template import Conversation

NOW = datetime(2031, 3, 4, 5, 6, 7)
RED, BLUE = Image(b"red", "image/png"), Image(b"blue", "image/png")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": ["port"]}
TIDE = {"type": "function", "function": {"name": "tide", "description": "High water.", "parameters": PORT}}
_MARKUP = re.compile(r"<[|｜][^<>\s'{}]+[|｜]>|</?[a-z_]+>|\[/?[A-Z_]{4,}\]")
_SPELLED_OUT = ("<think>", "</think>")


def vocabulary(source="", **settings):
    """Bytes, and a special token for whatever looks like markup in the source."""
    names = dict.fromkeys(["<s>", "</s>", "<|im_start|>", "<|im_end|>", *_SPELLED_OUT, *_MARKUP.findall(source)])
    specials = [Special(token, name, name not in _SPELLED_OUT) for token, name in enumerate(names, 256)]
    pieces = [*(bytes([byte]) for byte in range(256)), *specials]
    return Vocabulary(pieces, list, frozenset({257}), bos=specials[0], eos=specials[1], **settings)


def load(source):
    return load_template(source, vocabulary(source))


@cache
def real(name):
    return load(llama_source.template(name))


def chat(*messages, **settings):
    """A bare string is the user's."""
    messages = tuple(Message("user", m) if isinstance(m, str) else m for m in messages)
    return Conversation(messages=messages, now=NOW, **settings)


def system(text):
    return Message("system", text)


def reply(text="", *calls, **channels):
    return Message("assistant", text, tool_calls=calls, channels=channels)


def call(port, call_id="call_1"):
    return ToolCall(call_id, "tide", {"port": port})


def result(content, call_id="call_1"):
    return Message("tool", content, tool_call_id=call_id)


def spell(prompt):
    return "".join(
        p.decode() if isinstance(p, bytes) else p.text if isinstance(p, Special) else f"({p.data.decode()})"
        for p in prompt
    )


def shown(template, *messages, **settings):
    return spell(template.render(chat(*messages, **settings)))


def specials(prompt):
    return [piece.text for piece in prompt if isinstance(piece, Special)]
