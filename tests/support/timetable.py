"""Runs requests that arrive at given passes, and counts the passes that each takes."""

from support.fakes import Collector, HashingRuntime, engine_on

from rabbet._core.options import Sampling
from rabbet._engine.request import Request
from rabbet._engine.runtime import Costs


class Timed(Collector):
    def __init__(self, runtime, due):
        super().__init__()
        self.runtime, self._due = runtime, due

    def finish(self, finish):
        self.passes = len(self.runtime.batches) - self._due
        super().finish(finish)


class Timetable(HashingRuntime):
    """Has requests arrive during a given pass, so that a test does not depend on how threads are scheduled."""

    def decode(self, feeds):
        for submit in self.arrivals.pop(len(self.batches) + 1, []):
            submit()
        return super().decode(feeds)


def run(*arrivals, **capacity):
    """Each arrival is a pass, a prompt and a request's fields. Gives the replies, with the passes that they took."""
    engine = engine_on(**{"runtime": Timetable, "costs": Costs.linear(1), **capacity})
    due = engine.runtime.arrivals = {}
    replies = [Timed(engine.runtime, at) for at, _, _ in arrivals]
    for (at, prompt, fields), reply in zip(arrivals, replies, strict=True):
        request = Request(prompt=list(prompt), output_processor=reply, sampling=Sampling(temperature=0), **fields)
        due.setdefault(at, []).append(lambda request=request: engine.submit(request))
    engine.between_steps(lambda: [submit() for submit in due.pop(0)])
    assert [reply.wait().error for reply in replies] == [None] * len(replies)
    engine.close()
    return replies
