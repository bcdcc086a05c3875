"""The pool's scheduler, on models that only have a size."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support.waiting import until

from rabbet import BackendError, InvalidRequest, ModelError
from rabbet._pool.scheduler import Scheduler


class Fake:
    def __init__(self, name, log, size=1):
        self.name, self.log, self.size = name, log, Counter(size if isinstance(size, dict) else {"CPU": size})
        self.loaded, self.error, self.may_load = False, None, threading.Event()
        self.may_load.set()

    def plan(self):
        return self.size

    def load(self):
        assert self.may_load.wait(30)
        if self.error:
            raise self.error
        self.loaded = True
        self.log.append(f"+{self.name}")

    def unload(self):
        self.loaded = False
        self.log.append(f"-{self.name}")


@pytest.fixture
def log():
    return []


@pytest.fixture
def abc(log):
    return [Fake(name, log) for name in "abc"]


@pytest.fixture
def two():
    """Has room for two models."""
    with closing(Scheduler(Counter(CPU=2, GPU0=1))) as scheduler:
        yield scheduler


def hold(scheduler, model, *outer):
    (lease := scheduler.acquire(model, outer)).granted.result(30)
    return lease


def use(scheduler, *models):
    for model in models:
        scheduler.release(hold(scheduler, model))


def settled(scheduler):
    """Waits until the loader has done all that it can."""
    until(lambda: not scheduler._loader or scheduler._changed._waiters)


def test_the_least_recently_used_idle_model_makes_room(two, abc, log):
    a, b, c = abc
    use(two, a, b, a, c, a, b)
    assert log == ["+a", "+b", "-b", "+c", "-c", "+b"]


def test_a_busy_model_stays_however_long_ago_it_was_asked_for(two, abc, log):
    a, b, c = abc
    hold(two, a)
    use(two, b, c)
    assert log == ["+a", "+b", "-b", "+c"]


def test_no_model_is_unloaded_whose_room_is_not_needed(log):
    small, large, other = Fake("small", log), Fake("large", log, 5), Fake("other", log, 5)
    use(Scheduler(Counter(CPU=7)), small, large, other)
    assert log == ["+small", "+large", "-large", "+other"]


def test_each_device_has_its_own_limit(two, log):
    use(two, Fake("x", log, {"GPU0": 1}), Fake("a", log), Fake("y", log, {"GPU0": 1}))
    assert log == ["+x", "+a", "-x", "+y"]


def test_a_load_holds_up_no_request_for_a_loaded_model(two, abc):
    a, b, _ = abc
    use(two, a)
    b.may_load.clear()
    first, second = two.acquire(b), two.acquire(b)
    assert two.acquire(a).granted.done() and not first.granted.done()
    b.may_load.set()
    assert first.granted.result(30) is second.granted.result(30) is None and b.log.count("+b") == 1


def test_a_busy_model_takes_requests_until_that_would_starve_another(two, log):
    a, large = Fake("a", log), Fake("large", log, 2)
    earlier, waiting = hold(two, a), two.acquire(large)
    settled(two)
    later = two.acquire(a)
    assert later.granted.done()  # the earlier one must end first in any case
    two.release(earlier)
    settled(two)
    latest = two.acquire(a)
    settled(two)
    assert not latest.granted.done() and not waiting.granted.done()
    two.release(later)
    waiting.granted.result(30)
    two.release(waiting)
    latest.granted.result(30)
    assert log == ["+a", "-a", "+large", "-large", "+a"]


def test_only_the_model_that_has_to_go_is_drained(two, abc):
    a, b, c = abc
    earlier, waiting = [hold(two, a), hold(two, b)], two.acquire(c)
    later = [hold(two, a), hold(two, b)]
    for lease in earlier:
        two.release(lease)
    settled(two)
    assert [two.acquire(model).granted.done() for model in (a, b)] == [False, True]
    two.release(later[0])
    assert waiting.granted.result(30) is None


def test_a_request_that_gives_up_ends_the_drain(two, log):
    a = Fake("a", log)
    earlier, waiting = hold(two, a), two.acquire(Fake("large", log, 2))
    hold(two, a)
    two.release(earlier)
    settled(two)
    held_up = two.acquire(a)
    two.release(waiting)
    assert held_up.granted.result(30) is None and log == ["+a"]


def test_a_model_that_fits_need_not_wait_behind_one_that_does_not(two, abc, log):
    a, b, _ = abc
    hold(two, a)
    two.acquire(Fake("large", log, 2))
    use(two, b)
    assert log == ["+a", "+b"]


def test_a_caller_who_holds_a_draining_model_can_take_it_again(two, log):
    a = Fake("a", log)
    earlier, _ = hold(two, a), two.acquire(Fake("large", log, 2))
    later = hold(two, a)
    two.release(earlier)
    settled(two)
    assert two.acquire(a, (later,)).granted.done()


def test_of_two_callers_who_would_wait_for_each_other_one_is_refused(two, abc):
    a, b, c = abc
    holds_a, holds_b = hold(two, a), hold(two, b)
    first = two.acquire(c, (holds_a,))
    with pytest.raises(InvalidRequest, match="c does not fit in memory beside a and b"):
        hold(two, c, holds_b)
    two.release(holds_b)
    assert first.granted.result(30) is None


def test_a_failed_load_takes_no_room_and_is_tried_again(two, abc, log):
    a, b, c = abc
    a.error = ModelError("damaged")
    with pytest.raises(ModelError, match="damaged"):
        hold(two, a)
    a.error = None
    use(two, b, c, a)
    assert log == ["+b", "+c", "-b", "+a"]


def test_closing_refuses_those_who_wait_and_unloads_what_was_loading(two, abc, log):
    a, *_ = abc
    a.may_load.clear()
    waiting = two.acquire(a)
    until(lambda: a in two._sizes)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(two.close)
        assert isinstance(waiting.granted.exception(30), BackendError)
        a.may_load.set()
    assert not a.loaded
    with pytest.raises(BackendError, match="closed"):
        two.acquire(a)


def test_many_threads_all_finish_within_the_budget(log):
    models, scheduler = [Fake(str(n), log, size) for n, size in enumerate([1, 1, 2, 3, 4])], Scheduler(Counter(CPU=5))

    def work(seed):
        chance = random.Random(seed)
        for _ in range(100):
            model, inner = chance.choices(models, k=2)
            lease = hold(scheduler, model)
            if chance.random() < 0.2:
                nested = scheduler.acquire(inner, (lease,))
                assert isinstance(nested.granted.exception(30), InvalidRequest) or inner.loaded
                scheduler.release(nested)
            assert model.loaded
            scheduler.release(lease)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    taken = 0
    for change in log:
        taken += int(change[0] + "1") * models[int(change[1])].size["CPU"]
        assert taken <= 5
    until(lambda: not scheduler._loader)
