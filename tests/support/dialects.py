"""Scripted models under real chat templates, and short ways to declare tools and read calls."""

import random
from dataclasses import replace
from functools import cache

from support.dialect_table import TOOLS, loaded_dialect, paths, rendered_reply, scripted_model, template_of
from support.llama_source import template, vocabulary

from rabbet._core.messages import ToolCall
from rabbet._core.vocabulary import Special
from rabbet._dialects.dialect import TAG
from rabbet.testing._logits import Script
from rabbet.testing._models import byte_vocabulary, fake_model

QWEN, CODER, GLM, GEMMA, M3 = "Qwen-Qwen3-0.6B", "Qwen3-Coder", "GLM-4.7-Flash", "google-gemma-4-31B-it", "MiniMax-M3"
FAMILIES = [
    "Qwen-Qwen2.5-7B-Instruct",
    CODER,
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "openai-gpt-oss-120b",
    "LFM2.5-8B-A1B",
    GEMMA,
]
# Its other tags are named for keys, and so are no tokens.
_OWN_TAGS = {M3: ["]<]minimax[>[", "<tool_call>", "</tool_call>", "<mm:think>", "</mm:think>"]}

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
SEAT = {
    "type": "object",
    "properties": {
        "row": {"type": "integer", "minimum": 1, "maximum": 30},
        "side": {"enum": ["aisle", "window"]},
        "code": {"type": "string", "pattern": "^[A-C]{2}$"},
        "meal": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "bags": {"type": "array", "items": {"$ref": "#/$defs/Bag"}, "maxItems": 2},
    },
    "required": ["row", "side"],
    "additionalProperties": False,
    "$defs": {"Bag": {"type": "object", "properties": {"kg": {"enum": [10, 20]}}, "required": ["kg"]}},
}
BOOK = [{"type": "function", "function": {"name": "book", "description": "Books.", "parameters": SEAT, "strict": True}}]


def of(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def tool(schema, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def calls(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


class TagModel:
    """A scripted model in whose vocabulary every tag of the template is a special token, unless `tags` is off."""

    def __init__(self, name, *, tags=True):
        source = template(name)
        words = byte_vocabulary(source)
        found = {tag for tag in TAG.findall(source) if not set(tag) & set("'{}")}
        tags = sorted(set(_OWN_TAGS.get(name, found) if tags else ()) - set(words.specials))
        added = [Special(token, tag, control=False) for token, tag in enumerate(tags, len(words.pieces))]
        self.pieces = []  # of the next reply
        self.words = replace(words, pieces=[*words.pieces, *added])
        self.model = fake_model(lambda words: Script(self.pieces, words), source, context=16384, vocabulary=self.words)

    @property
    def dialect(self):
        return loaded_dialect(self.model).dialect

    def written(self, *made):
        """What the template writes for calls, each a name and arguments."""
        return rendered_reply(template_of(self.model), [ToolCall("call00001", *call) for call in made])

    def send(self, output, types=lambda: True, tools=TOOLS, fill=(), **options):
        """`types` says of each special token whether it is typed. `fill` has words of the output and text for each."""
        self.pieces = as_pieces(self.words, output, types)
        for word, text in fill:
            self.pieces = [p.replace(word.encode(), text.encode()) if isinstance(p, bytes) else p for p in self.pieces]
        return self.model.chat(tools=tools).send("Go.", **{"max_tokens": 600, **options})

    def send_allowed(self, *arguments, **options):
        """Also checks that the grammar allowed it all. The script's own choice of token has a probability of 1."""
        reply = self.send(*arguments, logprobs=True, **options)
        assert all(entry.logprob > -1 for entry in reply.logprobs), self.pieces
        return reply


@cache
def tag_model(name, *, tags=True):
    return TagModel(name, tags=tags)


def as_pieces(words, text, types):
    parsed = words.parse(text)
    return [p.text.encode() if isinstance(p, Special) and p.id not in words.ends and types() else p for p in parsed]


def typing_modes(seed):
    """Special tokens are never typed, always, or at random."""
    chance = random.Random(seed)
    return [lambda: False, lambda: True, lambda: chance.random() < 0.5]


@cache
def families():
    """One template for each way to write calls."""
    found = {}
    for name in (path.stem for path in paths() if "tts" not in path.stem):
        model, _ = scripted_model(name)
        if template_of(model).capabilities.writes_calls and (dialect := loaded_dialect(model).dialect).calls:
            found.setdefault(repr(dialect.calls), name)
    return list(found.values())


@cache
def with_added_tokens(name):
    """llama.cpp's Qwen vocabulary has padding where the chat models have these."""
    words = vocabulary(name)
    added = (
        {151657: "<tool_call>", 151658: "</tool_call>", 151667: "<think>", 151668: "</think>"} if "qwen" in name else {}
    )
    return replace(words, pieces=[Special(n, added[n], False) if n in added else p for n, p in enumerate(words.pieces)])
