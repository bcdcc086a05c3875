"""Parses a reply's tokens into events while they arrive: text, reasoning, channels and tool calls.

The parser is one generator, `_turn`, that reads the reply from start to end and pauses whenever the lexer runs out of
text. `feed` gives the lexer more and resumes it. A reply of plain text needs only the methods down to `_emit`.
"""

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
from rabbet._dialects.parser.buffers import CallCheck, HeldCalls, Trimmer
from rabbet._dialects.parser.calls import CallParser
from rabbet._dialects.parser.lexer import Delimiters, Lexer, Parse, ParseError, Symbols, rest_of, typed

Sections = dict[str, Callable[[str], Parse[None]]]
"""By its opener, what parses a section through to its end: a channel, a block of calls or wrapped text."""

_SPACE, _LEADING, _NEWLINES = re.compile(r"\s*"), re.compile(r"[ \n]*"), re.compile(r"\n*")
_FENCES = Delimiters([FENCE.strip(), "```"])


class Parser:
    def __init__(
        self, vocabulary: Vocabulary, layout: Layout, stop: Sequence[str] = (), check_calls: CallCheck | None = None
    ) -> None:
        texts, triggers = layout.dialect.texts, layout.allowed_triggers
        self._text_opener = texts[0].opener if texts and not triggers else ""

        # What callers read between tokens.
        self.stopped = False  # at a stop string, or at markup that ends the turn
        self.stopped_short = False  # by a stop string, inside a constrained answer
        self.stop_string: str | None = None  # the one that was found
        self.cut = False  # the reply ended inside a call
        self.in_reasoning = self.in_call = False
        self.closer = self._text_opener  # the markup to force, to get from here into the reply's text

        self._layout = layout
        self._check_calls = check_calls
        self._symbols = symbols = Symbols(vocabulary)  # detokenizes, but keeps special tokens apart from text
        self._lexer = Lexer()
        self._events: list[OutputEvent] = []  # since the last `feed`
        self._ended_itself = self._has_text = self._needs_newline = False
        self._text = Trimmer(self._emit_text, " \t\r\n" if triggers else "")  # whitespace before a call is no text
        self._calls = CallParser(symbols, layout.tools, self._emit)

        # The delimiters that interrupt text. A trigger is one that opens a block of tool calls.
        symbols.delimiter(repr(layout.dialect))  # declares every special token in it
        self._stops = {symbols.delimiter(text): text for text in stop}
        self._ends = set(map(symbols.delimiter, layout.dialect.ends))
        self._triggers = {symbols.delimiter(trigger.markup): trigger.calls for trigger in triggers}
        self._typed_triggers = {symbols.delimiter(trigger.markup): trigger.calls for trigger in layout.typed_triggers}
        self._tags = {symbols.delimiter(trigger.markup) for trigger in triggers if trigger.is_tag}
        self._channels: Sections = {
            symbols.delimiter(c.opener): partial(self._channel, c, symbols.delimiters(c.closer))
            for c in layout.channels
        }

        self._generator = self._turn()
        self._resume()

    def feed(self, pieces: Iterable[Piece]) -> list[OutputEvent]:
        """Holds back what may still become a delimiter, and the bytes of an unfinished character."""
        self._lexer.push(self._symbols.decode(pieces))
        return self._resume()

    def finish(self, *, whole: bool = True) -> list[OutputEvent]:
        """Flushes what was held back. `whole` if the model ended its turn itself."""
        self._ended_itself = whole
        self._lexer.push(self._symbols.flush(), last=True)
        return self._resume()

    def _resume(self) -> list[OutputEvent]:
        next(self._generator, None)  # runs `_turn` on, until it needs more text
        events, self._events = self._events, []
        return events

    def _turn(self) -> Parse[None]:
        try:
            if self._layout.start == "reasoning":  # the prompt has opened it
                yield from self._reasoning()
            elif self._layout.start != "text":
                yield from self._opening()
            if not self.stopped:
                yield from self._body()
        except ParseError:
            if not self._lexer.ended:
                raise InvalidOutput("a call is not in the syntax of the model's dialect") from None
            self.cut = True
        self._text.flush()

    def _opening(self) -> Parse[None]:
        """Takes the whitespace that the dialect begins a reply with, and the reasoning if there is any."""
        lexer, dialect, reasoning = self._lexer, self._layout.dialect, self._layout.dialect.reasoning
        space = (yield from lexer.run(_LEADING)) if dialect.lead or (reasoning and not dialect.texts) else ""
        # Some families begin a turn without reasoning with the closer alone.
        opener, closer = map(self._symbols.delimiter, dialect.reasoning_marks if len(space) <= MAX_SPACE else ("", ""))
        found = yield from lexer.take(Delimiters(filter(None, (opener, closer))))
        if found == opener:
            yield from self._reasoning()
        elif found:
            yield from lexer.run(_NEWLINES)
        else:
            lexer.put_back(space.removeprefix(dialect.lead))

    def _body(self) -> Parse[None]:
        triggers = (self._typed_triggers if self._layout.has_prose else {}) | self._triggers
        sections = self._channels | {opener: partial(self._call_block, calls) for opener, calls in triggers.items()}
        if self._layout.dialect.texts:
            yield from self._wrapped_body(sections)
        else:
            yield from self._text_and_sections(sections)

    def _text_and_sections(self, sections: Sections, closer: str = "", *, in_text: bool = True) -> Parse[None]:
        """The main loop. Text goes to `_emit_text` up to a delimiter, which opens a section or ends the reply."""
        delimiters = self._delimiters(sections, closer, in_text=in_text)
        while not self.stopped:
            if self._layout.has_prose:
                found = yield from self._lexer.until(delimiters, self._text.add)
            else:
                found = yield from self._constrained_answer(delimiters)
            if found is None or found == closer:
                return
            if found in self._stops or found not in sections:
                self.stopped, self.stop_string = True, self._stops.get(found)
            else:
                yield from sections[found](found)

    def _delimiters(self, sections: Sections, closer: str, *, in_text: bool) -> Delimiters:
        markup, stops = [*sections, *self._ends, *filter(None, [closer])], self._stops
        if not self._layout.has_prose:
            return Delimiters(markup)
        # Whatever begins with a stop string is already a stop, so there is nothing to wait for.
        kept = (each for each in [*markup, *stops] if not any(each != stop and each.startswith(stop) for stop in stops))
        # Text may mention a tag such as <tool_call> in ordinary tokens, so there only the special token counts.
        return Delimiters(kept, as_tokens=(self._ends | self._tags) - {*stops, closer} if in_text else ())

    def _emit_text(self, symbols: str) -> None:
        if text := self._symbols.text(symbols):
            self._emit(TextDelta("\n" + text if self._needs_newline else text))
            self._has_text, self._needs_newline = True, False

    def _emit(self, event: OutputEvent) -> None:
        """Queues an event. A call's small deltas are merged."""
        match event, self._events[-1:]:
            case ToolCallDelta(text=""), _:
                pass
            case ToolCallDelta(text=text), [ToolCallDelta() as last] if len(last.text) < 256:
                self._events[-1] = replace(last, text=last.text + text)
            case _:
                self._events.append(event)

    # What else a reply may hold.

    def _reasoning(self) -> Parse[None]:
        """Through its closer. A call inside it counts as a real one if only the end of the turn follows."""
        lexer, closer = self._lexer, self._symbols.delimiter(self._layout.dialect.reasoning_marks[1])
        trimmer = Trimmer(partial(self._emit_channel, REASONING), "\n", at_start=True)
        held = HeldCalls(self._symbols, self._check_calls, trimmer.add)
        ends = self._ends if self._triggers else set()
        delimiters = Delimiters([closer, *ends, *(self._triggers if self._check_calls else ())])
        self.in_reasoning, self.closer = True, (self._layout.dialect.reasoning or Span("", "")).closer
        while (found := (yield from lexer.until(delimiters, held.add))) not in (closer, None):
            if found in self._triggers:
                held.open(lexer.taken)
            elif held or lexer.taken == found:
                break
            else:  # an end that is typed counts only after a call
                held.add(lexer.taken)
        self.in_reasoning, self.closer = False, self._text_opener
        if found == closer:
            if not self._layout.dialect.texts:
                yield from lexer.run(_SPACE if held or self._layout.answers_in_json else _NEWLINES)
            found = (yield from lexer.take(Delimiters(ends))) if held else None
        self.stopped = found in ends
        if calls := held.finish(promote=self.stopped or (self._ended_itself and not lexer.pending)):
            self._promote(calls)

    def _promote(self, text: str) -> None:
        """Emits the calls that ended the reasoning."""
        lexer, triggers = Lexer(), Delimiters(self._triggers)
        lexer.push(text, last=True)

        def blocks() -> Parse[None]:
            while found := (yield from lexer.until(triggers, lambda _: None)):
                lexer.put_back(found)
                yield from self._calls.block(lexer, self._triggers[found])

        next(blocks(), None)

    def _channel(self, channel: Channel, closer: Delimiters, _opener: str) -> Parse[None]:
        self._text.flush()
        self.in_reasoning, self.closer = channel.name == REASONING, channel.closer
        yield from self._lexer.until(closer, partial(self._emit_channel, channel.name))
        self.in_reasoning, self.closer = False, ""
        if not self._layout.has_prose:
            yield from self._lexer.run(_NEWLINES)

    def _emit_channel(self, name: str, symbols: str) -> None:
        if text := self._symbols.text(symbols):
            self._emit(ChannelDelta(name, text))

    def _call_block(self, calls: Calls, trigger: str) -> Parse[None]:
        """The whitespace on both sides is dropped."""
        self._text.drop()
        self._lexer.put_back(trigger)
        self.in_call = True
        yield from self._calls.block(self._lexer, calls)
        self.in_call = False
        self._needs_newline = self._has_text
        if not self._layout.dialect.texts:
            yield from self._lexer.run(_SPACE)
            ends = Delimiters(end for end in self._ends if not any(t.startswith(end) for t in self._triggers))
            self.stopped = bool((yield from self._lexer.take(ends)))
        elif joiner := self._layout.dialect.call_joiner:
            marks = self._symbols.delimiters(joiner, *self._layout.dialect.ends)  # an end may begin like it
            self.stopped = (yield from self._lexer.take(marks)) in self._ends

    def _constrained_answer(self, delimiters: Delimiters) -> Parse[str | None]:
        """Returns the delimiter that comes next, or else emits the answer. An opener inside that is only quoted."""
        lexer, layout = self._lexer, self._layout
        space = "" if layout.dialect.texts else (yield from lexer.run(_SPACE))
        if found := (yield from lexer.take(delimiters)):
            return found
        if layout.dialect.texts and lexer.ended and delimiters.begins(lexer.pending):
            raise ParseError  # the reply ended inside an opener, which is no text
        if layout.start == "text" or not layout.answers_in_json:  # then the whitespace is part of the answer
            lexer.put_back(space)
        if layout.fenced and (yield from lexer.take(_FENCES)):
            yield from lexer.run(_SPACE)
        found = yield from lexer.until(Delimiters(self._stops), self._emit_text)
        self.stopped = self.stopped_short = found is not None
        return found

    def _wrapped_body(self, sections: Sections) -> Parse[None]:
        """For a family that wraps even plain text in markup, and may reason again later in the turn."""
        delimiter, dialect = self._symbols.delimiter, self._layout.dialect
        sections |= {delimiter(text.opener): partial(self._wrapped, delimiter(text.closer)) for text in dialect.texts}
        if opener := dialect.reasoning_marks[0]:
            sections[delimiter(opener)] = lambda _: self._reasoning()
        if self._layout.start == "text":
            yield from self._wrapped(delimiter(dialect.texts[0].closer))
        yield from self._text_and_sections(sections, in_text=False)

    def _wrapped(self, closer: str, _opener: str = "") -> Parse[None]:
        self.closer = ""
        yield from self._text_and_sections(self._channels, closer)
        self._needs_newline = self._has_text

    # What guards, budgets and speculative decoding ask.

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
        return bool(self._lexer.pending) or self._symbols.inside_character

    def propose(self) -> list[Piece]:
        """For speculative decoding: the rest of the markup that has begun, through the schema's next key if it can.

        The grammar forces no special token, since the model may type it. The proposal types it if the model last did.
        """
        lexer, expected = self._lexer, self._calls.expected and self._symbols.delimiter(self._calls.expected)
        text, recent, required = typed(expected), typed(lexer.recent) if expected else "", lexer.expected
        begun = next((n for n in range(len(text), 0, -1) if recent.endswith(text[:n])), 0)
        rest = rest_of(expected, begun)
        if not rest.startswith(required) or not (required or text[:begun].strip()):
            rest = required
        return self._symbols.pieces(typed(rest) if lexer.types_tokens else rest)
