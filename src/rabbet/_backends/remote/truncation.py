"""Finds that Ollama's OpenAI route has cut a prompt, which shows only in how many tokens it counts.

It drops the oldest messages that do not fit. If the last one alone is too long, it keeps as many of its tokens as fill
the context, or in later versions half of it.
"""

import re
from contextlib import suppress

from rabbet._backends.remote.connection import Connection
from rabbet._backends.remote.errors import Json, ServerError
from rabbet._backends.remote.usage import read_usage
from rabbet._core.errors import BackendError

_SMALLEST_CUT = 1024  # half of the smallest context that Ollama has had by default
_FEW = 8  # tokens, which a server reads again even of a prompt that is wholly cached
_PADDING = " 1 2 3 4"
_SPACELESS = "\u0e00-\u0eff\u2e80-\u9fff\uff00-\uffef"  # scripts whose tokens seldom have more than six letters
_MARKS = r"!-&(-/:-@\[-`{-~"  # ASCII's, but for the apostrophe
# Tokenizers split between these: words, and the marks that end them.
_PIECE = re.compile(rf"[{_SPACELESS}]{{1,6}}|[^\s{_MARKS}{_SPACELESS}]+|[{_MARKS}](?=\s)")
_MERGED = 0.1  # the share of pieces that some tokenizer may join to a neighbour all the same


async def was_cut(connection: Connection, route: str, body: Json, counted: int) -> bool:
    """A count that looks wrong is tested with a request for one token, so that it raises no false alarm."""
    messages = body["messages"]
    least = _least_tokens(body)
    if least > _SMALLEST_CUT and _FEW < counted < least:
        pass  # a few versions leave cached tokens out, and then count the same prompt otherwise the second time
    elif counted >= _SMALLEST_CUT and _could_be_a_limit(counted):
        messages = [*messages[:-1], _padded(messages[-1])]  # only a whole prompt grows
    else:
        return False
    probe = body | {"messages": messages, "stream": False, "max_tokens": 1}
    probe.pop("stream_options", None)
    with suppress(ServerError, BackendError):
        usage = read_usage(await connection.ask(route, probe))
        return usage is not None and usage.prompt_tokens == counted
    return False


def _least_tokens(body: Json) -> int:
    """Of the text that every template shows, so without earlier reasoning, or results where there are no tools."""
    shown = (message for message in body["messages"] if message["role"] != "tool" or "tools" in body)
    return int((1 - _MERGED) * sum(len(_PIECE.findall(_answer_or_text(message))) for message in shown))


def _answer_or_text(message: Json) -> str:
    content = message["content"] or ""
    text = content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
    return text.rpartition("</think>")[2] if message["role"] == "assistant" else text


def _could_be_a_limit(count: int) -> bool:
    """Contexts are round numbers. What is kept differs by a token of headroom, or by the first few tokens."""
    return any((count + 1) % step <= 4 for step in (500, 512))


def _padded(message: Json) -> Json:
    if isinstance(content := message["content"], list):
        return message | {"content": [*content, {"type": "text", "text": _PADDING}]}
    return message | {"content": (content or "") + _PADDING}
