"""What needs the server's tokenizer: a prompt's length, and the scores of labels."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from rabbet._backends.backend import Turn
from rabbet._backends.remote.connection import Connection
from rabbet._backends.remote.discovery import Server
from rabbet._backends.remote.profiles import LLAMA, RABBET, SGLANG, VLLM
from rabbet._backends.remote.request import Request

_COUNTING = {  # the route, and the field of its answer
    RABBET: ("chat/completions/input_tokens", "input_tokens"),
    VLLM: ("../tokenize", "count"),
    SGLANG: ("tokenize", "count"),
}


async def count_tokens(connection: Connection, server: Server, turn: Turn) -> int:
    body = Request(replace(turn, overflow="error"), server).body
    if server.profile in _COUNTING:
        route, field = _COUNTING[server.profile]
        return int((await connection.ask(route, body))[field])
    if server.profile is not LLAMA:
        raise server.refusal("a count of tokens")
    if any(message.images for message in turn.messages):
        raise server.refusal("a count of tokens for images")
    prompt = (await connection.ask("../apply-template", body))["prompt"]
    answer = await connection.ask("../tokenize", {"model": server.model, "content": prompt, "add_special": True})
    return len(answer["tokens"])


async def label_logprobs(connection: Connection, server: Server, turn: Turn, labels: Sequence[str]) -> list[float]:
    """Has each label read as a finished reply, which takes a server that gives logprobs for a prompt."""
    if server.profile is not VLLM or not server.capabilities.logprobs:
        raise server.refusal("score, which needs the logprobs of a prompt")
    if turn.prefill or any(message.images for message in turn.messages):
        raise server.refusal("score with images, or of an answer that has begun")
    body, slots = Request(turn, server).with_caching().body, asyncio.Semaphore(server.capabilities.slots)
    salt = {"cache_salt": body.pop("cache_salt")} if "cache_salt" in body else {}

    async def tokenize(label: str) -> list[int]:
        messages = [*body["messages"], {"role": "assistant", "content": label}]
        async with slots:
            answer = await connection.ask("../tokenize", body | {"messages": messages, "add_generation_prompt": False})
        return list(answer["tokens"])

    async def score(tokens: list[int]) -> float:
        request = {"model": body["model"], "prompt": tokens, "echo": True, "logprobs": 0, "max_tokens": 1}
        async with slots:
            answer = await connection.ask("completions", request | salt)
        return float(sum(answer["choices"][0]["logprobs"]["token_logprobs"][start : len(tokens)]))

    # Two more replies show what the template puts round one. Of its ending only the first token is the model's.
    first, second, *tokenized = await asyncio.gather(*map(tokenize, ["A", "B", *labels]))
    start = _shared([first, second, *tokenized])
    surplus = max(0, _shared([first[::-1], second[::-1]]) - 1)
    return await asyncio.gather(*(score(tokens[: len(tokens) - surplus]) for tokens in tokenized))


def _shared(rows: list[list[int]]) -> int:
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False)))
