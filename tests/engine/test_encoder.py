"""How the sequences of embedding jobs are packed into passes."""

import threading

import numpy as np
import pytest

from rabbet._core.errors import BackendError
from rabbet._engine.encoder import EncoderEngine, Tokens


class Runtime:
    """A sequence's row is its first token. Each pass waits for a permit."""

    width, batch, slots = 1, 10, 4

    def __init__(self):
        self.passes, self.closed = [], False
        self.permits, self.began = threading.Semaphore(0), threading.Semaphore(0)

    def encode(self, sequences):
        self.passes.append([(int(each.ids[0]), len(each.ids)) for each in sequences])
        self.began.release()
        self.permits.acquire()
        if any(each.ids[0] == 500 for each in sequences):
            raise BackendError("broken")
        return np.array([[each.ids[0] if each.ids[0] >= 0 else np.nan] for each in sequences], np.float32)

    def rest(self):
        pass

    def close(self):
        self.closed = True


@pytest.fixture
def runtime():
    return Runtime()


@pytest.fixture
def engine(runtime):
    """Held in a first pass, so that what a test submits waits together."""
    engine = EncoderEngine(runtime)
    engine.submit(sequences([0], 1))
    runtime.began.acquire()
    runtime.passes.clear()
    yield engine
    runtime.permits.release(1000)
    engine.close()


def sequences(names, *lengths):
    return [Tokens(np.full(lengths[index % len(lengths)], name, np.int32)) for index, name in enumerate(names)]


def test_passes_are_filled_and_rows_keep_their_order(engine, runtime):
    future = engine.submit(sequences(range(9), 2, 30, 8, 1, 7, 3, 1, 1, 1))
    runtime.permits.release(100)
    assert future.result().ravel().tolist() == list(range(9))
    assert [[length for _, length in each] for each in runtime.passes] == [[30], [8, 1, 1], [7, 3], [2, 1, 1]]


def test_small_jobs_share_a_pass(engine, runtime):
    futures = [engine.submit(sequences([name], 1), str(name)) for name in range(5)]
    runtime.permits.release(100)
    assert [future.result().item() for future in futures] == list(range(5))
    assert list(map(len, runtime.passes)) == [4, 1]


def test_many_jobs_gain_a_client_nothing(engine, runtime):
    greedy = [engine.submit(sequences([name] * 3, 10), "greedy") for name in (1, 2)]
    other = engine.submit(sequences([9] * 2, 10), "other")
    runtime.permits.release(100)
    assert all(future.result().size for future in (*greedy, other))
    assert [each[0][0] for each in runtime.passes] == [1, 9, 2, 9, 1, 2, 1, 2]


def test_a_cancelled_job_stops_after_its_pass(engine, runtime):
    cancelled = engine.submit(sequences([1] * 50, 10))
    runtime.permits.release()
    runtime.began.acquire()
    assert cancelled.cancel()
    later = engine.submit(sequences([2], 10))
    runtime.permits.release(100)
    assert later.result().item() == 2 and len(runtime.passes) == 2


def test_a_failure_ends_only_its_own_job(engine, runtime):
    broken, nan, sound = (engine.submit(sequences([name] * 2, size)) for name, size in ((500, 10), (-1, 1), (3, 1)))
    runtime.permits.release(100)
    assert "broken" in str(broken.exception()) and "NaN" in str(nan.exception())
    assert sound.result().ravel().tolist() == [3, 3]


def test_closing_fails_what_waits(engine, runtime):
    waiting = engine.submit(sequences([1], 1))
    (closing := threading.Thread(target=engine.close)).start()
    while not engine._closed:
        closing.join(0.001)
    runtime.permits.release()
    closing.join()
    assert runtime.closed and "closed" in str(waiting.exception())
    with pytest.raises(BackendError, match="closed"):
        engine.submit([])
