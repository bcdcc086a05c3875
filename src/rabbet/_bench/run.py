"""Measures a model under `rabbet serve`, alone or against other servers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from rabbet._bench.child import RABBET_SERVE, started
from rabbet._bench.client import Server
from rabbet._bench.race import connected, race
from rabbet._bench.report import OURS, Report
from rabbet._bench.workloads import Name, workload


def count_requests(names: Sequence[Name], size: int, rivals: int) -> int:
    return sum(len(workload(name, size)) for name in names) * (1 + rivals)


def measure(
    serve_arguments: Sequence[str],
    rivals: Sequence[Server],
    names: Sequence[Name],
    size: int,
    advance: Callable[[Name, int], None],
) -> Report:
    """The rivals are tried first, so that a wrong URL is reported before a model has taken its time to load."""
    with (
        connected(_named_apart(rivals)) as others,
        started(OURS, [*RABBET_SERVE, *serve_arguments]) as child,
        connected([child.server]) as ours,
    ):
        rows = {name: race([*ours, *others], name, size, partial(advance, name)) for name in names}
        return Report(rows, child.peak_memory())


def _named_apart(rivals: Sequence[Server]) -> list[Server]:
    names = [OURS, *(rival.name for rival in rivals)]
    return [
        replace(rival, name=f"{rival.name} ({number})") if names.count(rival.name) > 1 else rival
        for number, rival in enumerate(rivals, 1)
    ]
