"""The parts of a streamed chunk, written and read: its delta, its logprobs and its usage."""

import heapq
import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

from rabbet._core.events import (
    ChannelDelta,
    Event,
    Logprob,
    TextDelta,
    Timings,
    ToolCallDelta,
    ToolCallStart,
    Usage,
    add_up,
)
from rabbet._core.messages import REASONING
from rabbet._openai.messages import write_call
from rabbet._openai.values import Json

_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text")


def write_delta(event: Event) -> Json:
    match event:
        case TextDelta(text):
            return {"content": text}
        case ChannelDelta(channel, text):
            return {"reasoning_content": text} if channel == REASONING else {"channels": {channel: text}}
        case ToolCallStart(index, call_id, name):
            return {"tool_calls": [{"index": index, **write_call(call_id, name, "")}]}
        case ToolCallDelta(index, text):
            return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}
    return {}


def read_delta(delta: Json) -> Iterator[TextDelta | ChannelDelta]:
    """All but its `tool_calls`, whose pieces make sense only together."""
    reasoning = delta.get("reasoning_content") or delta.get("reasoning")
    channels = {REASONING: reasoning, **(delta.get("channels") or {})}
    yield from (ChannelDelta(name, printable(text)) for name, text in channels.items() if text)
    content = delta.get("content") or delta.get("refusal")
    for part in content if isinstance(content, list) else [content]:
        if text := printable(_text_of(part)):
            reasons = isinstance(part, dict) and part.get("type") in _REASONING_PARTS
            yield ChannelDelta(REASONING, text) if reasons else TextDelta(text)


def printable(text: str) -> str:
    """JSON can hold half of a surrogate pair, which nothing can print."""
    return text.encode(errors="replace").decode()


def _text_of(part: Any) -> str:
    """A part of a content may hold its text in further parts. One without any, such as a reference, adds nothing."""
    if isinstance(part, str | None):
        return part or ""
    if isinstance(part, list):
        return "".join(map(_text_of, part))
    return _text_of(next(filter(None, map(part.get, ("text", "thinking", "reasoning", "summary", "refusal"))), None))


def write_logprobs(logprobs: Sequence[Logprob]) -> list[Json]:
    def entry(logprob: Logprob) -> Json:
        return {"token": logprob.token, "logprob": logprob.logprob, "bytes": list(logprob.bytes)}

    return [{**entry(each), "top_logprobs": [entry(other) for other in each.top]} for each in logprobs]


def write_logprob_columns(logprobs: Sequence[Logprob], offsets: list[int]) -> Json:
    return {
        "tokens": [logprob.token for logprob in logprobs],
        "token_logprobs": [logprob.logprob for logprob in logprobs],
        "top_logprobs": [{each.token: each.logprob for each in (*logprob.top, logprob)} for logprob in logprobs],
        "text_offset": offsets,
    }


def read_logprobs(logprobs: Json, alternatives: int) -> list[Logprob]:
    """Chats have a list of entries. Text completions mostly have columns."""
    if "tokens" not in logprobs:
        rows = [(entry, entry.get("top_logprobs") or []) for entry in logprobs.get("content") or []]
    else:
        tops = logprobs.get("top_logprobs") or [None] * len(logprobs["tokens"])
        rows = [
            ({"token": token, "logprob": value}, [{"token": key, "logprob": top[key]} for key in top or ()])
            for token, value, top in zip(logprobs["tokens"], logprobs["token_logprobs"], tops, strict=True)
        ]
    return [
        _logprob(entry, tuple(heapq.nlargest(alternatives, map(_logprob, top), lambda other: other.logprob)))
        for entry, top in rows
    ]


def _logprob(entry: Json, top: tuple[Logprob, ...] = ()) -> Logprob:
    token, listed, value = entry["token"], entry.get("bytes"), entry["logprob"]
    data = token.encode(errors="replace") if listed is None else bytes(list(listed))
    return Logprob(token, data, -math.inf if value is None else float(value), top)


def write_usage(usage: Usage, extra: Json) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "extra": extra,
    }


def write_extra_usage(usages: Sequence[Usage], timings: Sequence[Timings]) -> Json:
    """WebLLM's timings, and where the tokens came from. Choices run side by side, so their times overlap."""
    usage = reduce(add_up, usages)
    tokens, decoding = usage.completion_tokens, max(timing.decode for timing in timings)
    return {
        "e2e_latency_s": max(timing.whole for timing in timings),
        "time_to_first_token_s": min(timing.first_token for timing in timings),
        "time_per_output_token_s": _ratio(decoding, tokens),
        "prefill_tokens_per_s": _ratio(usage.prompt_tokens - usage.cached_tokens, max(t.prefill for t in timings)),
        "decode_tokens_per_s": _ratio(tokens, decoding),
        "grammar_init_s": max(timing.compiling for timing in timings),
        "grammar_per_token_s": _ratio(sum(timing.masking for timing in timings), tokens),
        "forced_tokens": usage.forced_tokens,
        "drafted_tokens": usage.drafted_tokens,
        "sampled_tokens": tokens - usage.forced_tokens - usage.drafted_tokens,
    }


def read_usage(chunk: Json) -> Usage | None:
    """A count that a server does not report is 0."""
    if usage := chunk.get("usage"):
        extra, prompt, reply = (
            usage.get(part) or {} for part in ("extra", "prompt_tokens_details", "completion_tokens_details")
        )
        return Usage(
            prompt_tokens=_count(usage, "prompt_tokens"),
            cached_tokens=_count(prompt, "cached_tokens"),
            completion_tokens=_count(usage, "completion_tokens"),
            reasoning_tokens=_count(reply, "reasoning_tokens") or _count(usage, "reasoning_tokens"),
            forced_tokens=_count(extra, "forced_tokens"),
            drafted_tokens=_count(extra, "drafted_tokens"),
        )
    if timings := chunk.get("timings"):  # llama-server's
        cached, new = _count(timings, "cache_n"), _count(timings, "prompt_n")
        return Usage(prompt_tokens=cached + new, cached_tokens=cached, completion_tokens=_count(timings, "predicted_n"))
    return None


def _count(counts: Json, name: str) -> int:
    return int(counts.get(name) or 0)


def _ratio(amount: float, base: float) -> float:
    return amount / base if base else 0.0
