"""For tests that hold the engine still, and wait for what other threads do."""

import threading
import time

from support.fakes import runtime_of


class Brake:
    """Holds the engine in the batch after the first `free` ones."""

    def __init__(self, model, free):
        self.holding, self._released = threading.Event(), threading.Event()
        self.batches, runtime = runtime_of(model).batches, runtime_of(model)
        decode = runtime.decode

        def braked(feeds):
            if len(self.batches) >= free:
                self.holding.set()
                assert self._released.wait(30)
            return decode(feeds)

        runtime.decode, self.release = braked, self._released.set


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
