"""`Results`: what `Chat.map` returns, for `for` or `async for`."""

import asyncio
from collections.abc import AsyncIterable, Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, Generic, Self

from rabbet._chat.map import NextRow, Result, Row, RowPool
from rabbet._chat.reply import Reply, T
from rabbet._chat.waits import CallerLoop
from rabbet._core.errors import InvalidRequest, RabbetError

_END: Any = object()


class Results(Generic[T]):
    """Each row's id with its reply or its error, for `for` or `async for`.

    Work starts with the first read. It stops if this is closed or dropped, or the task that waits on it is cancelled.
    """

    def __init__(
        self,
        rows: Iterable[Row] | AsyncIterable[Row],
        answer: Callable[[Iterable[Row | NextRow], RowPool], Generator[Result, None, None]],
        pool: RowPool,
    ) -> None:
        self._pool = pool
        self._caller = CallerLoop()
        self._needs_loop = not isinstance(rows, Iterable)
        self._results = answer(rows if isinstance(rows, Iterable) else _awaited(rows, self._caller), pool)
        # Under `async for` the job has a thread, since reading rows, making prompts and validating may all block.
        self._thread: ThreadPoolExecutor | None = None
        self._closed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, Reply[T] | RabbetError]:
        if self._needs_loop:
            raise InvalidRequest("the rows come from an async iterator: read the results with async for", "rows")
        return next(self._results)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[Any, Reply[T] | RabbetError]:
        if self._closed:
            raise StopAsyncIteration
        self._thread = self._thread or ThreadPoolExecutor(1, "rabbet-map")
        context, loop = copy_context(), asyncio.get_running_loop()
        context.run(self._caller.attach, loop)
        try:
            result = await loop.run_in_executor(self._thread, context.run, lambda: next(self._results, _END))
            if result is _END:
                raise StopAsyncIteration
        except BaseException:
            self.close()
            raise
        return result

    def close(self) -> None:
        """Cancels the rows that are under way."""
        if self._thread is None:
            self._results.close()
        elif not self._closed:
            self._pool.close()
            self._caller.cancel()
            self._thread.submit(self._results.close)
            self._thread.shutdown(wait=False)
        self._closed = True

    async def aclose(self) -> None:
        """The same, for `contextlib.aclosing`."""
        self.close()


def _awaited(rows: AsyncIterable[Row], caller: CallerLoop) -> Iterator[Row | NextRow]:
    iterator = aiter(rows)
    while True:
        with caller.running(anext(iterator, _END)) as future:
            yield NextRow(future)
            if (row := future.result()) is _END:
                return
        yield row
