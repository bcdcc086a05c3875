"""One generation, from its first event to its validated value."""

from dataclasses import replace
from functools import cached_property

from rabbet._backends.backend import Turn
from rabbet._chat.reply import Accumulator
from rabbet._chat.validation import NO_SCHEMA, Validation, validate
from rabbet._core.errors import InvalidOutput
from rabbet._core.events import Finish, OutputEvent, TextDelta, ToolCallEnd, ToolCallStart, Usage, ValueUpdate
from rabbet._core.messages import Message, Source, ToolCall
from rabbet._json.partial import PartialParser, spans
from rabbet._schemas.confidence import confidence
from rabbet._schemas.quotes.keyword import has_quotes
from rabbet._schemas.quotes.passages import strings_of

_CANCELLED, _EMPTY = Finish("cancelled", Usage()), Message("assistant")


class Attempt:
    """`answer` accumulates what the history would get. Without a grammar, text waits until the JSON in it is known."""

    def __init__(self, turn: Turn, answer: Accumulator) -> None:
        self.finish = _CANCELLED
        self.message = _EMPTY  # as it was generated, with the caller's prefill
        self.confidence: dict[str, float] = {}
        self.sources: dict[str, Source] = {}
        self._turn = turn
        self._answer = answer
        self._prefill = turn.prefill.text if turn.prefill else ""
        self._extracts_json = bool(turn.schema) and not turn.options.use_grammar
        self._prose: list[TextDelta] = []
        self._parser: PartialParser | None = None
        if turn.schema and not self._extracts_json:
            self._start_parser(self._prefill)

    @cached_property
    def validation(self) -> Validation:
        """Before `end`, that of a cancelled reply."""
        if self._turn.is_structured or self.message.tool_calls or self.finish.faults:
            return validate(self._turn, self.message, self.finish)
        return NO_SCHEMA

    def take(self, event: OutputEvent) -> list[OutputEvent]:
        """The events that can be passed on."""
        if isinstance(event, ToolCallEnd):
            event = replace(event, call=self._with_sources(event.call))
        self._answer.add(event)
        if self._extracts_json and isinstance(event, TextDelta):
            self._prose.append(event)
            return []
        return [*self._release(), event] if isinstance(event, ToolCallStart) else [event]

    def end(self, finish: Finish, dead_end: InvalidOutput | None = None) -> list[TextDelta]:
        """Validates the answer, and gives the text that was waiting."""
        written = self._answer.message()
        if dead_end and dead_end.text.startswith(written.text):  # with the part that was never streamed
            written = replace(written, content=dead_end.text)
            if self._turn.options.fallback == "raw" and (rest := dead_end.text[len(self._answer.message().text) :]):
                self._prose.append(TextDelta(rest))
                self._answer.add(self._prose[-1])
        self.finish = finish
        self.message = replace(written, content=self._prefill + written.text) if self._prefill else written
        if dead_end:
            self.validation = Validation(problem=str(dead_end), failed=True)
        if not self.validation.place:
            return self._release()
        (start, end), text = self.validation.place, self.message.text
        raw = finish.raw_answer or written.text
        self._find_confidence(raw, start, end + len(raw) - len(written.text))
        self.sources = self._turn.passages.locate(strings_of(text[start:end]))
        if not self._extracts_json:
            return []
        self._start_parser(self._prefill[start:end])
        self._answer.replace_text(found := text[max(start, len(self._prefill)) : end])
        return [TextDelta(found, logprobs=tuple(token for event in self._release() for token in event.logprobs))]

    def updates(self, event: OutputEvent | None) -> list[ValueUpdate]:
        """What an event adds to the value; with none, what the end of the text does."""
        if not (parser := self._parser):
            return []
        if event is None:
            return [*map(parser.update, parser.finish())] if self.validation.place else []
        return [*map(parser.update, parser.feed(event.text))] if isinstance(event, TextDelta) else []

    def _with_sources(self, call: ToolCall) -> ToolCall:
        """Only where they are asked for, since clients send calls on to servers that refuse unknown keys."""
        if call.complete and any(tool.name == call.name and has_quotes(tool.parameters) for tool in self._turn.tools):
            return replace(call, sources=self._turn.passages.locate(strings_of(call.text)))
        return call

    def _start_parser(self, prefill: str) -> None:
        self._parser = PartialParser()
        self._parser.feed(prefill)

    def _release(self) -> list[TextDelta]:
        prose, self._prose = self._prose, []
        return prose

    def _find_confidence(self, written: str, start: int, end: int) -> None:
        if self.finish.confidence:
            self.confidence = dict(self.finish.confidence)
            return
        logprobs, text = [*self._answer.logprobs, *self.finish.logprobs], self._prefill + written
        # The tokens also hold reasoning and markup, which come first.
        found = b"".join(token.bytes for token in logprobs).rfind(written.encode(errors="replace"))
        if logprobs and found >= 0:
            lead = len(text[:start].encode(errors="replace")) - len(self._prefill.encode(errors="replace"))
            fields = confidence(text[start:end], logprobs, found + lead)
            # A `null` that left its key out was written, but is no part of the value.
            kept = {span.path for span in spans(self.message.text[slice(*self.validation.place or (0, 0))])}
            self.confidence = {
                path: chance for path, chance in fields.items() if path in kept and path not in self.finish.closed
            }
