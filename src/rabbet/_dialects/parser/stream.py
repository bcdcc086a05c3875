"""A reply's pieces become events."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from rabbet._core.errors import InvalidOutput
from rabbet._core.events import ChannelDelta, OutputEvent, TextDelta, ToolCallDelta
from rabbet._core.messages import REASONING, Channel
from rabbet._core.vocabulary import Piece, Vocabulary
from rabbet._dialects.dialect import Calls, Span
from rabbet._dialects.grammar.rules import FENCE, MAX_SPACE
from rabbet._dialects.layout import Layout
from rabbet._dialects.parser.buffers import HeldCalls, Judge, Trimmer
from rabbet._dialects.parser.calls import CallReader
from rabbet._dialects.parser.scanner import Cut, Delimiters, Reading, Scanner, marks_of
from rabbet._dialects.symbols import Symbols, rest_of, typed

Section = Callable[[str], Reading[None]]
"""Reads what its opener opened, up to and including the end."""

_SPACE, _LEADING, _NEWLINES = re.compile(r"\s*"), re.compile(r"[ \n]*"), re.compile(r"\n*")
_FENCES = Delimiters([FENCE.strip(), "```"])


class Parser:
    """`judge` tells whether text inside reasoning is a call that the grammar would allow."""

    def __init__(
        self, vocabulary: Vocabulary, layout: Layout, stop: Sequence[str] = (), judge: Judge | None = None
    ) -> None:
        self.stopped = False
        self.stopped_short = False  # by a stop string, inside a constrained answer
        texts = layout.dialect.texts
        self._lead_in = texts[0].opener if texts and (layout.bans_calls or not layout.triggers) else ""
        self.closer = self._lead_in  # of the reasoning or the channel that is open, or else the way into the answer
        self.cut = False  # inside a call
        self.in_reasoning = self.in_call = False
        self._layout = layout
        self._judge = judge
        self._symbols = symbols = Symbols(vocabulary)
        self._scanner = Scanner()
        self._events: list[OutputEvent] = []
        self._whole = False
        self._has_text = self._resumes = False
        self._calls = CallReader(symbols, layout.tools, self._emit)
        symbols.delimiter(repr(layout.dialect))  # declares every special token in it
        triggers = () if layout.choice == "none" else layout.triggers
        self._triggers = {symbols.delimiter(trigger.markup): trigger.calls for trigger in triggers}
        longer = layout.typed_triggers if triggers else ()
        self._typed_triggers = {symbols.delimiter(trigger.markup): trigger.calls for trigger in longer}
        self._tags = {symbols.delimiter(trigger.markup) for trigger in triggers if trigger.is_tag}
        self._text = Trimmer(self._emit_text, " \t\r\n" if triggers else "")
        self._channels: dict[str, Section] = {
            symbols.delimiter(c.opener): partial(self._channel, c, Delimiters([symbols.delimiter(c.closer)]))
            for c in layout.channels
        }
        self._stops = set(map(symbols.delimiter, stop))
        self._ends = set(map(symbols.delimiter, layout.dialect.ends))
        self._reading = self._turn()
        self._resume()

    @property
    def calls(self) -> int:
        return self._calls.count

    @property
    def writes_json(self) -> bool:
        """Whether the latest call's arguments are JSON as they stand."""
        return self._calls.writes_json

    @property
    def holding(self) -> bool:
        """Whether the text so far ends inside a character, or what may be a delimiter."""
        return bool(self._scanner.pending) or self._symbols.inside_character

    def feed(self, pieces: Iterable[Piece]) -> list[OutputEvent]:
        self._scanner.push(self._symbols.read(pieces))
        return self._resume()

    def finish(self, *, whole: bool = True) -> list[OutputEvent]:
        """Gives up what was held back. `whole` if the model ended its turn itself."""
        self._whole = whole
        self._scanner.push(self._symbols.flush(), last=True)
        return self._resume()

    def guess(self) -> list[Piece]:
        """The rest of the way to the schema's next key, if the reply has set out on it, or else of the markup.

        The grammar forces no special token, since the model may type it. The guess is in its latest spelling.
        """
        scanner, expected = self._scanner, self._calls.expected and self._symbols.delimiter(self._calls.expected)
        text, recent, due = typed(expected), typed(scanner.recent) if expected else "", scanner.due
        begun = next((n for n in range(len(text), 0, -1) if recent.endswith(text[:n])), 0)
        rest = rest_of(expected, begun)
        if not rest.startswith(due) or not (due or text[:begun].strip()):
            rest = due
        return self._symbols.pieces(typed(rest) if scanner.types_tokens else rest)

    def _resume(self) -> list[OutputEvent]:
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _turn(self) -> Reading[None]:
        try:
            yield from self._opening()
            if not self.stopped:
                yield from self._body()
        except Cut:
            if not self._scanner.ended:
                raise InvalidOutput("a call is not in the syntax of the model's dialect") from None
            self.cut = True
        self._text.flush()

    def _opening(self) -> Reading[None]:
        if self._layout.start == "reasoning":
            yield from self._reasoning()
        elif self._layout.start != "text":
            yield from self._before_text(self._layout.dialect.reasoning)

    def _before_text(self, reasoning: Span | None) -> Reading[None]:
        scanner, dialect = self._scanner, self._layout.dialect
        space = (yield from scanner.run(_LEADING)) if dialect.lead or (reasoning and not dialect.texts) else ""
        # Some families begin a turn without reasoning with the closer alone.
        opener, closer = (
            map(self._symbols.delimiter, dialect.marks) if reasoning and len(space) <= MAX_SPACE else ("", "")
        )
        found = yield from scanner.take(Delimiters(filter(None, (opener, closer))))
        if reasoning and found == opener:
            yield from self._reasoning()
        elif found:
            yield from scanner.run(_NEWLINES)
        else:
            scanner.put_back(space.removeprefix(dialect.lead))

    def _reasoning(self) -> Reading[None]:
        """A call that nothing follows but the end of the turn is a real one, although the model left it in here."""
        scanner, closer = self._scanner, self._symbols.delimiter(self._layout.dialect.marks[1])
        trimmer = Trimmer(partial(self._emit_channel, REASONING), "\n", at_start=True)
        held = HeldCalls(self._symbols, self._judge, trimmer.add)
        ends = self._ends if self._triggers else set()
        delimiters = Delimiters([closer, *ends, *(self._triggers if self._judge else ())])
        self.in_reasoning, self.closer = True, (self._layout.dialect.reasoning or Span("", "")).closer
        while (found := (yield from scanner.until(delimiters, held.add))) not in (closer, None):
            if found in self._triggers:
                held.open(scanner.taken)
            elif held or scanner.taken == found:
                break
            else:  # an end that is typed counts only after a call
                held.add(scanner.taken)
        self.in_reasoning, self.closer = False, self._lead_in
        if found == closer:
            if not self._layout.dialect.texts:
                yield from scanner.run(_SPACE if held or self._layout.answers_in_json else _NEWLINES)
            found = (yield from scanner.take(Delimiters(ends))) if held else None
        self.stopped = found in ends
        if calls := held.settle(promote=self.stopped or (self._whole and not scanner.pending)):
            self._promote(calls)

    def _promote(self, text: str) -> None:
        scanner, triggers = Scanner(), Delimiters(self._triggers)
        scanner.push(text, last=True)

        def blocks() -> Reading[None]:
            while found := (yield from scanner.until(triggers, lambda _: None)):
                scanner.put_back(found)
                yield from self._calls.block(scanner, self._triggers[found])

        next(blocks(), None)

    def _body(self) -> Reading[None]:
        delimiter, texts = self._symbols.delimiter, self._layout.dialect.texts
        triggers = (self._typed_triggers if self._layout.has_prose else {}) | self._triggers
        sections: dict[str, Section] = {found: partial(self._block, calls) for found, calls in triggers.items()}
        wrappers: dict[str, Section] = {
            delimiter(text.opener): partial(self._wrapped, delimiter(text.closer)) for text in texts
        }
        if texts and (opener := self._layout.dialect.marks[0]):
            wrappers[delimiter(opener)] = lambda _: self._reasoning()
        if texts and self._layout.start == "text":
            yield from self._wrapped(delimiter(texts[0].closer))
        if not self.stopped:
            yield from self._sections({**self._channels, **sections, **wrappers}, in_text=not texts)

    def _sections(self, sections: dict[str, Section], closer: str = "", *, in_text: bool = True) -> Reading[None]:
        """Text and what opens in it. Nothing opens inside an answer, so JSON may quote an opener."""
        scanner, marks = self._scanner, [*sections, *self._ends, *filter(None, [closer])]
        # Whatever begins with a stop string is already a stop, so there is nothing to wait for.
        candidates = (
            mark for mark in [*marks, *self._stops] if not any(mark != s and mark.startswith(s) for s in self._stops)
        )
        prose = self._layout.has_prose
        # Typed in prose, an end or a tag by itself is only being spoken of.
        as_tokens = (self._ends | self._tags) - self._stops - {closer} if prose and in_text else ()
        delimiters = Delimiters(candidates if prose else marks, as_tokens)
        while not self.stopped:
            if prose:
                found = yield from scanner.until(delimiters, self._text.add)
            elif not (found := (yield from self._next_section(delimiters))):
                if self._layout.fenced and (yield from scanner.take(_FENCES)):
                    yield from scanner.run(_SPACE)
                found = yield from scanner.until(Delimiters(self._stops), self._emit_text)
                self.stopped = self.stopped_short = found is not None
            if found is None or found == closer:
                return
            if found in self._stops or found not in sections:
                self.stopped = True
            else:
                yield from sections[found](found)

    def _next_section(self, delimiters: Delimiters) -> Reading[str | None]:
        """Whitespace before a section is framing. Before a pattern's text, it is part of that."""
        space = "" if self._layout.dialect.texts else (yield from self._scanner.run(_SPACE))
        found = yield from self._scanner.take(delimiters)
        if (
            not found
            and self._layout.dialect.texts
            and self._scanner.ended
            and delimiters.begins(self._scanner.pending)
        ):
            raise Cut  # inside a section's opener, which is no text
        if not found and (self._layout.start == "text" or not self._layout.answers_in_json):
            self._scanner.put_back(space)
        return found

    def _wrapped(self, closer: str, _opener: str = "") -> Reading[None]:
        self.closer = ""
        yield from self._sections(self._channels, closer)
        self._resumes = self._has_text

    def _channel(self, channel: Channel, closer: Delimiters, _opener: str) -> Reading[None]:
        self._text.flush()
        self.in_reasoning, self.closer = channel.name == REASONING, channel.closer
        yield from self._scanner.until(closer, partial(self._emit_channel, channel.name))
        self.in_reasoning, self.closer = False, ""
        if not self._layout.has_prose:
            yield from self._scanner.run(_NEWLINES)

    def _block(self, calls: Calls, trigger: str) -> Reading[None]:
        """The whitespace on both sides of a block is its framing."""
        self._text.drop()
        self._scanner.put_back(trigger)
        self.in_call = True
        yield from self._calls.block(self._scanner, calls)
        self.in_call = False
        self._resumes = self._has_text
        if not self._layout.dialect.texts:
            yield from self._scanner.run(_SPACE)
            ends = Delimiters(end for end in self._ends if not any(t.startswith(end) for t in self._triggers))
            self.stopped = bool((yield from self._scanner.take(ends)))
        elif joint := self._layout.dialect.joint:
            marks = marks_of(self._symbols, joint, *self._layout.dialect.ends)  # an end may begin like it
            self.stopped = (yield from self._scanner.take(marks)) in self._ends

    def _emit_text(self, symbols: str) -> None:
        if text := self._symbols.text(symbols):
            self._emit(TextDelta("\n" + text if self._resumes else text))
            self._has_text, self._resumes = True, False

    def _emit_channel(self, name: str, symbols: str) -> None:
        if text := self._symbols.text(symbols):
            self._emit(ChannelDelta(name, text))

    def _emit(self, event: OutputEvent) -> None:
        match event, self._events[-1:]:
            case ToolCallDelta(text=""), _:
                pass
            case ToolCallDelta(text=text), [ToolCallDelta() as last] if len(last.text) < 256:
                self._events[-1] = replace(last, text=last.text + text)
            case _:
                self._events.append(event)
