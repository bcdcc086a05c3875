"""Ends the connections of clients that are slow, idle or too many. uvicorn would wait for most of them for ever."""

import asyncio
import sys
import time
from collections import Counter
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from rabbet._server.access_control import network_of
from rabbet._server.settings import MIN_RATE, Settings

ACCEPT_BATCH = 16  # connections accepted in one turn of the loop. It takes a few turns to close the surplus
_SPARE_FILES = 8 * ACCEPT_BATCH  # for those, and for the process's own files


def connection_limit(queue: int) -> int:
    """Also raises the process's limit on open files to what that takes, as far as it may."""
    wanted = max(1024, 4 * queue)
    if sys.platform == "win32":
        return wanted
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (sys.maxsize if limit == resource.RLIM_INFINITY else limit for limit in limits)
    files = min(wanted + _SPARE_FILES, hard)
    if soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, limits[1]))
    return max(files - _SPARE_FILES, files // 4)


class Connection(H11Protocol):
    """The time for a body that a route reads is kept in `receive_body`, which can answer with an error."""

    def __init__(self, settings: Settings, limit: int, **uvicorn: Any) -> None:
        super().__init__(**uvicorn)
        self._settings = settings
        self._limit = limit
        self.network = ""
        self._stage: object = None
        self.since = time.perf_counter()  # when the stage began. uvloop's clock has only whole milliseconds
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    @property
    def is_uploading(self) -> bool:
        return self.cycle is not None and self.cycle.more_body

    @property
    def is_answering(self) -> bool:
        return self.cycle is not None and not (self.cycle.more_body or self.cycle.response_complete)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that `pause_writing` is called for every byte that is not taken
        self.network = network_of(self.client)
        self._time_stage()
        if len(self.connections) > self._limit:
            self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._read_timer)
        _cancel(self._write_timer)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time_stage()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._time_stage()

    def pause_writing(self) -> None:
        super().pause_writing()
        seconds = self._settings.write_timeout + self.transport.get_write_buffer_size() / MIN_RATE
        self._write_timer = self.loop.call_later(seconds, self.transport.abort)

    def resume_writing(self) -> None:
        _cancel(self._write_timer)
        super().resume_writing()

    def _time_stage(self) -> None:
        """Each stage has one deadline, which more bytes do not move."""
        if self.cycle is not None and not self.cycle.response_complete:
            seconds = None
        elif self.cycle is None or self.conn.their_state is h11.SEND_BODY or self.conn.trailing_data[0]:
            seconds = self._settings.header_timeout  # also for the rest of a body that was answered unread
        else:
            seconds = self._settings.idle_timeout
        if (stage := (self.cycle, seconds)) != self._stage:
            self._stage, self.since = stage, time.perf_counter()
            _cancel(self._read_timer)
            if seconds is not None and not self.transport.is_closing():
                self._read_timer = self.loop.call_later(seconds, self.transport.close)

    def _make_room(self) -> None:
        """Of the connections that keep the server waiting, drops the oldest from the network that has the most."""
        own = (each for each in self.connections if isinstance(each, Connection))
        waiting = [each for each in own if not each.is_answering or each.flow.write_paused]
        counts = Counter(each.network for each in waiting)
        dropped = max(waiting, key=lambda each: (counts[each.network], -each.since))
        self.connections.discard(dropped)
        dropped.transport.abort()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
