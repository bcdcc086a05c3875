"""What the generating routes report beside the text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

from rabbet._chat.reply import Reply
from rabbet._core.events import Logprob, Usage, add_up
from rabbet._core.messages import Source, ToolCall
from rabbet._server.errors import Json

Positions = Mapping[int, int]  # of the chat's messages in the request, where that counts otherwise


def total(replies: Sequence[Reply], choices: int | None = None) -> Usage:
    """A prompt counts once, however many `choices` answer it. By default all replies answer the same one."""
    size = choices or len(replies)
    groups = [[reply.usage for reply in replies[start : start + size]] for start in range(0, len(replies), size)]
    return replace(
        reduce(add_up, (reply.usage for reply in replies)),
        prompt_tokens=sum(min(usage.prompt_tokens for usage in group) for group in groups),
        cached_tokens=sum(min(usage.cached_tokens for usage in group) for group in groups),
    )


def extra(replies: Sequence[Reply]) -> Json:
    """WebLLM's timings, and where the tokens came from. Choices run side by side, so their times overlap."""
    usage, timings = reduce(add_up, (reply.usage for reply in replies)), [reply.timings for reply in replies]
    written, writing = usage.completion_tokens, max(timing.writing for timing in timings)
    return {
        "e2e_latency_s": max(timing.whole for timing in timings),
        "time_to_first_token_s": min(timing.first_token for timing in timings),
        "time_per_output_token_s": _ratio(writing, written),
        "prefill_tokens_per_s": _ratio(usage.prompt_tokens - usage.cached_tokens, max(t.reading for t in timings)),
        "decode_tokens_per_s": _ratio(written, writing),
        "grammar_init_s": max(timing.compiling for timing in timings),
        "grammar_per_token_s": _ratio(sum(timing.masking for timing in timings), written),
        "forced_tokens": usage.forced_tokens,
        "drafted_tokens": usage.drafted_tokens,
        "sampled_tokens": written - usage.forced_tokens - usage.drafted_tokens,
    }


def completion_usage(replies: Sequence[Reply], choices: int | None = None) -> Json:
    usage = total(replies, choices)
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "extra": extra(replies),
    }


def caveats(reply: Reply, positions: Positions | None = None) -> Json:
    """What OpenAI's shapes have no place for, where there is anything to say."""
    dropped = reply.dropped and {"messages": len(reply.dropped.messages), "tokens": reply.dropped.tokens}
    said = {
        "relaxed": reply.relaxed,
        "closed": reply.closed,
        "overruled": reply.overruled,
        "sources": _sources(reply.sources, positions),
        "confidence": reply.confidence,
        "dropped": dropped,
    }
    invalid = {"valid": False, "problem": reply.problem} if reply.failed else {}
    return {name: value for name, value in said.items() if value} | invalid


def call_caveats(call: ToolCall, positions: Positions | None = None) -> Json:
    said = {"overruled": call.overruled, "sources": _sources(call.sources, positions)}
    return {name: value for name, value in said.items() if value}


def logprob_entries(logprobs: Sequence[Logprob]) -> list[Json]:
    def entry(logprob: Logprob) -> Json:
        return {"token": logprob.token, "logprob": logprob.logprob, "bytes": list(logprob.bytes)}

    return [{**entry(each), "top_logprobs": [entry(other) for other in each.top]} for each in logprobs]


def _sources(sources: Mapping[str, Source], positions: Positions | None) -> Json:
    return {
        path: {"message": positions[each.message] if positions else each.message, "start": each.start, "end": each.end}
        for path, each in sources.items()
    }


def _ratio(amount: float, base: float) -> float:
    return amount / base if base else 0.0
