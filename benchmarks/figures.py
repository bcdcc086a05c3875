"""What `table` says of a row: each server's profile, the speed-up, and the limit that the CPU sets."""

from collections import Counter

from rabbet._bench.client import Answer
from rabbet._bench.race import OURS, Result


def profile(answers: list[Answer]) -> dict[str, float]:
    """Summed over the requests, so with several in flight the times and the passes overlap."""
    total = Counter()
    for answer in answers:
        if usage := answer.completion.get("usage"):
            uncached = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
            total.update(prompt_tokens=usage["prompt_tokens"], prefill_tokens=uncached)
            total.update(_ours(answer, uncached) if "extra" in usage else _theirs(answer))
    return {name: round(value, 3) for name, value in total.items()}


def _ours(answer: Answer, uncached: int) -> dict[str, float]:
    """Usage does not count the drafted tokens that were rejected. A pass ends in one sampled token."""
    extra = answer.completion["usage"]["extra"]
    return {
        "forced": extra["forced_tokens"],
        "accepted": extra["drafted_tokens"],
        "passes": extra["sampled_tokens"],
        "prefill_seconds": uncached / extra["prefill_tokens_per_s"] if extra["prefill_tokens_per_s"] else 0,
        "decode_seconds": extra["time_per_output_token_s"] * answer.tokens,
        "grammar_seconds": extra["grammar_init_s"] + extra["grammar_per_token_s"] * answer.tokens,
    }


def _theirs(answer: Answer) -> dict[str, float]:
    timings = answer.completion["timings"]
    accepted = timings.get("draft_n_accepted", 0)
    return {
        "drafted": timings.get("draft_n", 0),
        "accepted": accepted,
        "passes": answer.tokens - accepted,
        "prefill_seconds": timings["prompt_ms"] / 1000,
        "decode_seconds": timings["predicted_ms"] / 1000,
    }


def comparison(results: dict[str, Result]) -> dict:
    """Against the fastest llama-server."""
    rates = {name: result.rate for name, result in results.items() if name != OURS and result.rate}
    peer = max(rates, key=rates.get, default=None)
    speedup = results[OURS].times_as_fast_as(results[peer]) if peer and OURS in results else None
    return {"peer": peer, "speedup": speedup}


def limit(ours: Result, same_work: list[Result], cpu: dict, speedup: float | None, *, predictable: bool) -> dict:
    """The least time for rabbet's replies, if it read as few prompt tokens as any server did for the same work.

    A `predictable` reply could be processed as fast as a prompt. Any other takes a pass for each token. The last token
    of a reply is never processed.
    """
    counts = [profile(result.answers).get("prefill_tokens") for result in same_work if not result.refusal]
    if not ours.rate or not any(counts):
        return {}
    reply_token_ms = cpu["prompt_token_ms" if predictable else "pass_ms"]
    reply_tokens = ours.tally["tokens"] - ours.tally["requests"]
    seconds = (min(filter(None, counts)) * cpu["prompt_token_ms"] + reply_tokens * reply_token_ms) / 1000
    share = seconds / ours.seconds
    return {"limit_seconds": round(seconds, 3), "share": share, "limit_speedup": speedup and speedup / share}
