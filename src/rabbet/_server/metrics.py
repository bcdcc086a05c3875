"""What the server has done, in Prometheus's format."""

from collections.abc import Callable, Sequence
from functools import partial

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from rabbet._chat.reply import Reply
from rabbet._core.events import Usage
from rabbet._server.admission import Quota
from rabbet._server.api import Client

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_TOKENS = {
    "prompt": "Tokens in prompts.",
    "cached": "Prompt tokens that did not have to be read.",
    "completion": "Tokens in replies.",
    "reasoning": "Reply tokens that were reasoning.",
    "forced": "Reply tokens that a grammar dictated.",
    "drafted": "Reply tokens that were proposed by speculative decoding and accepted.",
}
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)


class Metrics:
    def __init__(self, admitted: Callable[[], int], *, of_process: bool = True) -> None:
        self._registry = own = CollectorRegistry()
        self._requests = Counter(
            "rabbet_requests", "API requests. 499 is a hang-up.", ["route", "status"], registry=own
        )
        self._replies = Counter("rabbet_replies", "Replies, one for each choice.", ["finish_reason"], registry=own)
        self._tokens = {
            f"{kind}_tokens": Counter(f"rabbet_{kind}_tokens", meaning, registry=own)
            for kind, meaning in _TOKENS.items()
        }
        histogram = partial(Histogram, buckets=_SECONDS, registry=own)
        self._duration = histogram("rabbet_request_duration_seconds", "Time to the end of a reply.")
        self._first_token = histogram("rabbet_time_to_first_token_seconds", "Time to the first token of a reply.")
        if of_process:  # through psutil, because the client's own process collector reads /proc, which only Linux has
            process = psutil.Process()
            memory = Gauge("process_resident_memory_bytes", "Memory in use, weights included.", registry=own)
            memory.set_function(lambda: process.memory_info().rss)
        Gauge("rabbet_requests_admitted", "Requests that are running or waiting.", registry=own).set_function(admitted)

    def count(self, route: str, status: int) -> None:
        """`route` must come from a fixed set: each new one is kept for ever."""
        self._requests.labels(route, str(status)).inc()

    def count_prompt(self, tokens: int) -> None:
        """Of a request that has no reply, such as one for embeddings."""
        self._tokens["prompt_tokens"].inc(tokens)

    def observe(self, replies: Sequence[Reply], usage: Usage) -> None:
        """Takes the replies to one request."""
        for name, counter in self._tokens.items():
            counter.inc(getattr(usage, name))
        self._duration.observe(max(reply.timings.whole for reply in replies))
        self._first_token.observe(min(reply.timings.first_token for reply in replies))
        for reply in replies:
            self._replies.labels(reply.finish_reason).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)


class Monitor:
    """Each tenant has metrics of its own: the totals would tell it how long another's prompt is."""

    def __init__(self, requests: Quota) -> None:
        self.totals = Metrics(requests.held.total)
        self._requests = requests
        self._tenants = {"": self.totals}

    def seen_by(self, client: Client) -> Metrics:
        if client.tenant not in self._tenants:
            self._tenants[client.tenant] = Metrics(lambda: self._requests.held[client.name], of_process=False)
        return self._tenants[client.tenant]

    def recording(self, client: Client) -> set[Metrics]:
        return {self.totals, self.seen_by(client)}
