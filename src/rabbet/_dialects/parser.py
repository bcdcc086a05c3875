"""A reply's pieces become events."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from rabbet._dialects.scanner import Delimiters, Reading, Scanner
from rabbet._dialects.symbols import Symbols
from rabbet._events import ChannelDelta, Event, TextDelta
from rabbet._messages import Channel
from rabbet._prompt import Piece
from rabbet._vocabulary import Vocabulary

Section = Callable[[], Reading[None]]
"""Reads what an opener opened, up to and including its end. Each kind of markup brings its own."""

_NEWLINE = Delimiters("\n")


class Parser:
    """With `structured`, sections come before the answer only, so that a JSON string may quote an opener."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        channels: Sequence[Channel] = (),
        stop: Sequence[str] = (),
        *,
        structured: bool = False,
    ) -> None:
        self.stopped = False
        self._symbols = symbols = Symbols(vocabulary)
        self._scanner = Scanner()
        self._events: list[Event] = []
        self._sections: dict[str, Section] = {
            symbols.delimiter(c.opener): partial(self._channel, c.name, Delimiters([symbols.delimiter(c.closer)]))
            for c in channels
        }
        self._stops = {spelling for text in stop for spelling in (text, symbols.delimiter(text))}
        self._reading = self._structured() if structured else self._prose()

    def feed(self, pieces: Iterable[Piece]) -> list[Event]:
        self._scanner.push(self._symbols.read(pieces))
        return self._resume()

    def finish(self) -> list[Event]:
        """Gives up what was held back."""
        self._scanner.push(self._symbols.flush(), last=True)
        return self._resume()

    def _resume(self) -> list[Event]:
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _prose(self) -> Reading[None]:
        # Whatever begins with a stop string is already a stop, so there is nothing to wait for.
        candidates = [*self._sections, *self._stops]
        delimiters = Delimiters(d for d in candidates if not any(d != s and d.startswith(s) for s in self._stops))
        while (found := (yield from self._scanner.until(delimiters, self._text))) and found not in self._stops:
            yield from self._sections[found]()
        self.stopped = found is not None

    def _structured(self) -> Reading[None]:
        openers = Delimiters(self._sections)
        while found := (yield from self._scanner.take(openers)):
            yield from self._sections[found]()
            while (yield from self._scanner.take(_NEWLINE)):
                pass
        self._sections = {}
        yield from self._prose()

    def _channel(self, name: str, closer: Delimiters) -> Reading[None]:
        yield from self._scanner.until(closer, partial(self._channel_text, name))

    def _text(self, symbols: str) -> None:
        if text := self._symbols.text(symbols):
            self._events.append(TextDelta(text))

    def _channel_text(self, name: str, symbols: str) -> None:
        if text := self._symbols.text(symbols):
            self._events.append(ChannelDelta(name, text))
