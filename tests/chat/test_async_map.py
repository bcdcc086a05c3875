import asyncio
import threading
from itertools import count

import pytest
from support.echo import answer, echo_model
from support.requesting import CALL
from support.waiting import until

import rabbet


async def texts(results):
    return {row_id: str(outcome) async for row_id, outcome in results}


def no_job_is_left():
    until(lambda: not any(thread.name.startswith("rabbet-map") for thread in threading.enumerate()))


def test_the_loop_runs_while_rows_are_read_started_and_answered():
    async def main():
        loop = asyncio.get_running_loop()

        def needs_the_loop():
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(30)

        def before(text, queue):
            needs_the_loop()
            loop.call_soon_threadsafe(answer, queue, text.upper())
            return True

        return await texts(echo_model(before).chat().map(needs_the_loop() or row for row in "ab"))

    assert asyncio.run(main()) == {0: "A", 1: "B"}
    no_job_is_left()


def test_async_rows_and_tools_run_on_the_callers_loop():
    loops = []

    async def tide(port: str) -> str:
        loops.append(asyncio.get_running_loop())
        return "4 m"

    async def rows():
        loops.append(asyncio.get_running_loop())
        yield "Tide?"

    async def main():
        loops.append(asyncio.get_running_loop())
        return await texts(rabbet.testing.scripted([CALL, "High."]).chat(tools=[tide]).map(rows()))

    assert asyncio.run(main()) == {0: "High."} and loops == [loops[0]] * 3
    with pytest.raises(rabbet.InvalidRequest, match="async for"):
        next(echo_model().chat().map(rows()))


@pytest.mark.parametrize("waits_for", ["the model", "a row"])
def test_cancelling_the_task_cancels_the_rows(waits_for):
    queues = []

    async def rows():
        yield "a"
        if waits_for == "a row":
            await asyncio.Event().wait()

    async def main():
        results = echo_model(lambda _, queue: queues.append(queue) or True).chat().map(rows())
        task = asyncio.create_task(texts(results))
        await asyncio.to_thread(until, lambda: queues)
        task.cancel()
        await asyncio.wait([task])
        assert queues[0].cancelled and await texts(results) == {}
        await asyncio.to_thread(no_job_is_left)

    asyncio.run(main())


def test_leaving_the_loop_early_cancels_the_rest_and_reads_no_further():
    queues, rows = [], map(str, count())

    async def main():
        async for _ in echo_model(lambda text, queue: text != "1" and not queues.append(queue)).chat().map(rows):
            break

    asyncio.run(main())
    no_job_is_left()
    assert queues and all(queue.cancelled for queue in queues) and int(next(rows)) <= 33


def test_a_failure_of_the_rows_is_raised():
    async def rows():
        yield "a"
        raise LookupError("the source broke")

    with pytest.raises(LookupError, match="broke"):
        asyncio.run(texts(echo_model().chat().map(rows())))


def test_results_come_while_the_next_row_is_awaited_and_leaving_ends_the_wait():
    async def main():
        queue, ended, seen = asyncio.Queue(), asyncio.Event(), []

        async def rows():
            try:
                while True:
                    yield await queue.get()
            finally:
                ended.set()

        queue.put_nowait("First")
        async for row_id, reply in rabbet.testing.scripted(["a", "b", "c"]).chat().map(rows()):
            seen.append((row_id, reply.text))
            if len(seen) == 3:
                break
            queue.put_nowait("Next")
        await ended.wait()
        return seen

    assert asyncio.run(asyncio.wait_for(main(), 30)) == [(0, "a"), (1, "b"), (2, "c")]
