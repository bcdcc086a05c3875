"""Runs a workload on several servers in turns, so that noise on the machine hits all alike."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from rabbet._bench.child import RABBET_SERVE, started
from rabbet._bench.client import Answer, Client, Server
from rabbet._bench.workloads import CLIENTS, Case, Name, workload
from rabbet._core.errors import RequestFailed

OURS = "rabbet"
# A valid record or call is the unit of work however many tokens it takes. Free text is compared token for token.
_UNITS = {"prose": "tokens", "rewrite": "tokens", "file": "tokens", "chats": "requests"}


@dataclass
class Result:
    unit: str
    seconds: float = 0
    tally: Counter[str] = field(default_factory=Counter)
    refusal: str | None = None
    answers: list[Answer] = field(default_factory=list)

    def add(self, cases: Sequence[Case], answers: Sequence[Answer], seconds: float) -> None:
        self.seconds += seconds
        self.answers += answers
        for case, answer in zip(cases, answers, strict=True):
            self.tally.update(case.check(answer.message), requests=1, tokens=answer.tokens)

    @property
    def rate(self) -> float | None:
        """Units a second. None if there is nothing to compare."""
        return self.tally[self.unit] / self.seconds if self.tally[self.unit] and not self.refusal else None

    def times_as_fast_as(self, other: "Result") -> float | None:
        return self.rate / other.rate if self.rate and other.rate else None

    def json(self) -> dict[str, object]:
        if self.refusal:
            return {"refusal": self.refusal}
        return {"seconds": round(self.seconds, 3), **self.tally, "rate": self.rate}


def measure(
    serve_arguments: Sequence[str],
    rivals: Sequence[Server],
    names: Sequence[Name],
    size: int,
    advance: Callable[[Name, int], None],
) -> tuple[dict[Name, dict[str, Result]], int | None]:
    """Races `rabbet serve` against any rivals. Gives the results by workload and server, and rabbet's peak memory.

    The rivals are tried first, so that a wrong URL is reported before a model has taken its time to load.
    """
    with (
        connected(_with_unique_names(rivals)) as others,
        started(OURS, [*RABBET_SERVE, *serve_arguments]) as process,
        connected([process.server]) as ours,
    ):
        rows = {name: race([*ours, *others], name, size, partial(advance, name)) for name in names}
        return rows, process.peak_memory()


def _with_unique_names(rivals: Sequence[Server]) -> list[Server]:
    names = [OURS, *(rival.name for rival in rivals)]
    return [
        replace(rival, name=f"{rival.name} ({number})") if names.count(rival.name) > 1 else rival
        for number, rival in enumerate(rivals, 1)
    ]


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
    in_flight = CLIENTS if name == "clients" else 1
    return race_cases(clients, workload(name, size), _UNITS.get(name, "valid"), in_flight, advance)


def race_cases(
    clients: Sequence[Client],
    cases: list[Case],
    unit: str,
    in_flight: int,
    advance: Callable[[int], None] = lambda requests: None,
) -> dict[str, Result]:
    """A turn is one request, or all of them if several are kept in flight. A server that refuses one sits out."""
    results = {client.server.name: Result(unit) for client in clients}
    for turn, group in enumerate([cases] if in_flight > 1 else [[case] for case in cases]):
        first = turn % len(clients)
        for client in (*clients[first:], *clients[:first]):
            result = results[client.server.name]
            if not result.refusal:
                _run(client, group, in_flight, result)
            advance(len(group))
    return results


def _run(client: Client, group: list[Case], in_flight: int, result: Result) -> None:
    pool = ThreadPoolExecutor(in_flight)
    began = time.perf_counter()
    try:
        answers = list(pool.map(client.ask, [case.body for case in group]))
    except RequestFailed as error:
        result.refusal = str(error)
        pool.shutdown(cancel_futures=True)  # those in flight must not run into a rival's time
        return
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for replies
    if group[0].timed:
        result.add(group, answers, max(answer.arrived for answer in answers) - began)
