"""A hit in any cache shows in timing. This finds every `lru_cache`, so that a new one cannot be overlooked."""

import gc
import json
from collections import Counter
from contextlib import contextmanager
from functools import cache
from itertools import cycle

import httpx
import pytest
from support.fakes import runtime_of
from support.llama_source import template
from support.serving import serving

from rabbet._core.salt import current_salt, salted
from rabbet.testing import scripted


def requests_about(word):
    """With the reply to each. Words of the same letters give requests that differ in nothing but the word."""
    name = {"type": "string", "pattern": f"^{word}+$", "maxLength": 20}
    number = {"type": "number", "enum": [int.from_bytes(word.encode()[:4]), 1.5]}
    schema = {"type": "object", "properties": {word: name, "n": number}, "required": [word], f"x{word}": 1}
    value = {word: word, "n": 1.5}
    tool = {"type": "function", "function": {"name": word, "parameters": schema | {"title": word}}}
    return [
        ({"schema": schema, "close_on_length": True, "max_tokens": 99}, json.dumps(value)),
        ({"tools": [tool]}, f"<tool_call>\n{json.dumps({'name': word, 'arguments': value})}\n</tool_call>"),
        ({"grammar": f'root ::= "{word}"'}, word),
        ({"regex": f"{word}!?"}, word),
    ]


@contextmanager
def in_the_library(model):
    def ask(text, salt, tools=None, **options):
        chat = model.chat(tools=tools, cache_salt=salt)
        assert chat.count_tokens(text, **options) and chat.send(text, **options).finish_reason != "length"

    yield ask


@contextmanager
def through_the_server(model):
    def ask(text, salt, schema=None, **fields):
        body = {"model": "fake", "messages": [{"role": "user", "content": text}], "cache_salt": salt, **fields}
        for route in ("chat/completions/input_tokens", "chat/completions"):
            client.post(route, json=body | {"json_schema": schema}).raise_for_status()

    with serving(model) as url, httpx.Client(base_url=f"{url}/v1", trust_env=False) as client:
        yield ask


def name_of(cached):
    """A `salted_cache` has its function in a closure."""
    is_salted = cached.__module__ == current_salt.__module__
    function = cached.__wrapped__.__closure__[0].cell_contents if is_salted else cached.__wrapped__
    return f"{function.__module__}.{function.__qualname__} at {id(cached)}"


@pytest.mark.parametrize(
    ("way", "words"),
    [(in_the_library, ("stale", "least")), (through_the_server, ("slate", "tales"))],
    ids=["library", "server"],
)
def test_a_request_misses_every_cache_as_often_whether_or_not_another_salt_has_sent_it(way, words):
    usual, secret = words
    order = [(usual, "first"), (usual, "second"), (secret, "owner"), (secret, "prober")]
    replies = [reply for word, _ in order for _, reply in requests_about(word)]
    with scripted(cycle(replies), chat_template=template("Qwen-Qwen2.5-7B-Instruct")) as model, way(model) as ask:
        caches, misses, decode = [], [], runtime_of(model).decode
        for word, salt in order:
            runtime_of(model).decode = salted(f"script of {salt}")(decode)  # a fake model tokenises its script
            before = [each.cache_info().misses for each in caches]
            for fields, _ in requests_about(word):
                ask(f"Say {word}.", f"{salt} of {usual}", **fields)
            counts = (each.cache_info().misses - known for each, known in zip(caches, before, strict=True))
            misses.append(+Counter(dict(zip(map(name_of, caches), counts, strict=True))))
            caches = caches or [
                each for each in gc.get_objects() if type(each) is type(cache(str)) and "rabbet" in each.__module__
            ]
    assert misses[2] and misses[3] == misses[2]
