"""Runs a workload on several servers in turns, so that noise on the machine hits all alike."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

from rabbet._bench.client import Client, Refusal, Server
from rabbet._bench.workloads import CLIENTS, Case, Name, workload

# A record or a call is the unit of work however many tokens spell it. Free text is compared token for token.
UNITS: dict[Name, str] = {
    "records": "valid",
    "calls": "valid",
    "clients": "valid",
    "prose": "tokens",
    "rewrite": "tokens",
    "chats": "requests",
}


@dataclass
class Result:
    unit: str
    seconds: float = 0
    tally: Counter[str] = field(default_factory=Counter)
    refusal: str | None = None

    @property
    def rate(self) -> float | None:
        """Units a second. None if there is nothing to compare."""
        return self.tally[self.unit] / self.seconds if self.tally[self.unit] and not self.refusal else None

    def times_as_fast_as(self, other: "Result") -> float | None:
        return self.rate / other.rate if self.rate and other.rate else None

    def figures(self) -> dict[str, object]:
        if self.refusal:
            return {"refusal": self.refusal}
        return {"seconds": round(self.seconds, 3), **self.tally, "rate": self.rate}


@contextmanager
def connected(servers: Sequence[Server]) -> Iterator[list[Client]]:
    with ExitStack() as stack:
        clients = [stack.enter_context(closing(Client(server))) for server in servers]
        for client in clients:
            client.warm_up()
        yield clients


def race(
    clients: Sequence[Client], name: Name, size: int, advance: Callable[[int], None] = lambda requests: None
) -> dict[str, Result]:
    """A server that refuses a request sits out the rest of the workload."""
    cases, width = workload(name, size), CLIENTS if name == "clients" else 1
    results = {client.server.name: Result(UNITS[name]) for client in clients}
    for turn, start in enumerate(range(0, len(cases), width)):
        group, first = cases[start : start + width], turn % len(clients)
        for client in (*clients[first:], *clients[:first]):
            result = results[client.server.name]
            if not result.refusal:
                _run(client, group, result)
            advance(len(group))
    return results


def _run(client: Client, group: list[Case], result: Result) -> None:
    pool = ThreadPoolExecutor(len(group))
    began = time.perf_counter()
    try:
        answers = list(pool.map(client.ask, [case.body for case in group]))
    except Refusal as refusal:
        result.refusal = str(refusal)
        pool.shutdown()  # the rest of the group must not run into a rival's time
        return
    finally:
        pool.shutdown(wait=False)  # Ctrl-C must not wait for replies
    if group[0].timed:
        result.seconds += max(answer.arrived for answer in answers) - began
        for case, answer in zip(group, answers, strict=True):
            result.tally.update(case.check(answer.message), requests=1, tokens=answer.tokens)
