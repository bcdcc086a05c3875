"""Reads a chunk's token counts and logprobs. A figure that a server does not report is 0."""

import heapq
import math

from rabbet._backends.remote.errors import Json
from rabbet._core.events import Logprob, Usage


def read_usage(chunk: Json) -> Usage | None:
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
        cached, read = _count(timings, "cache_n"), _count(timings, "prompt_n")
        return Usage(
            prompt_tokens=cached + read, cached_tokens=cached, completion_tokens=_count(timings, "predicted_n")
        )
    return None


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
    token, spelling, value = entry["token"], entry.get("bytes"), entry["logprob"]
    spelled = token.encode(errors="replace") if spelling is None else bytes(list(spelling))
    return Logprob(token, spelled, -math.inf if value is None else float(value), top)


def _count(figures: Json, name: str) -> int:
    return int(figures.get(name) or 0)
