"""One generation, from its first event to its verdict."""

from dataclasses import replace
from functools import cached_property

from rabbet._backends.backend import Turn
from rabbet._chat.reply import Fold
from rabbet._chat.validation import Validation, judge
from rabbet._core.errors import InvalidOutput
from rabbet._core.events import Finish, OutputEvent, TextDelta, ToolCallEnd, ToolCallStart, Usage, ValueUpdate
from rabbet._core.messages import Message, Source, ToolCall
from rabbet._json.partial import PartialParser
from rabbet._schemas.confidence import confidence
from rabbet._schemas.quotes.keyword import has_quotes
from rabbet._schemas.quotes.passages import strings_of

_CANCELLED, _SILENCE = Finish("cancelled", Usage()), Message("assistant")


class Attempt:
    """`draft` gathers what the history would get. Without a grammar, text waits until the JSON in it is known."""

    def __init__(self, turn: Turn, draft: Fold) -> None:
        self.finish = _CANCELLED
        self.answer = _SILENCE  # as it was written, with what the caller began
        self.confidence: dict[str, float] = {}
        self.sources: dict[str, Source] = {}
        self._turn = turn
        self._draft = draft
        self._begun = turn.prefill.text if turn.prefill else ""
        self._searches = bool(turn.schema) and not turn.options.use_grammar
        self._prose: list[TextDelta] = []
        self._reader: PartialParser | None = None
        if turn.schema and not self._searches:
            self._follow(self._begun)

    @cached_property
    def verdict(self) -> Validation:
        """Until `end` sets it, that of a cancelled reply."""
        return judge(self._turn, self.answer, self.finish)

    def take(self, event: OutputEvent) -> list[OutputEvent]:
        """The events that can be passed on."""
        if isinstance(event, ToolCallEnd):
            event = replace(event, call=self._with_sources(event.call))
        self._draft.add(event)
        if self._searches and isinstance(event, TextDelta):
            self._prose.append(event)
            return []
        return [*self._release(), event] if isinstance(event, ToolCallStart) else [event]

    def end(self, finish: Finish, dead_end: InvalidOutput | None = None) -> list[TextDelta]:
        """Judges the answer, and gives the text that was waiting."""
        written = self._draft.message()
        if dead_end and dead_end.text.startswith(written.text):  # with the part that was never streamed
            written = replace(written, content=dead_end.text)
            if self._turn.options.fallback == "raw" and (rest := dead_end.text[len(self._draft.message().text) :]):
                self._prose.append(TextDelta(rest))
                self._draft.add(self._prose[-1])
        self.finish = finish
        self.answer = replace(written, content=self._begun + written.text) if self._begun else written
        if dead_end:
            self.verdict = Validation(problem=str(dead_end), failed=True)
        else:
            self.verdict = judge(self._turn, self.answer, finish)
        if not self.verdict.place:
            return self._release()
        (start, end), text = self.verdict.place, self.answer.text
        spelled = finish.raw_answer or written.text
        self._weigh(spelled, start, end + len(spelled) - len(written.text))
        self.sources = self._turn.passages.locate(strings_of(text[start:end]))
        if not self._searches:
            return []
        self._follow(self._begun[start:end])
        self._draft.replace_text(found := text[max(start, len(self._begun)) : end])
        return [TextDelta(found, logprobs=tuple(token for event in self._release() for token in event.logprobs))]

    def updates(self, event: OutputEvent | None) -> list[ValueUpdate]:
        """What an event adds to the value; with none, what the end of the text does."""
        if not (reader := self._reader):
            return []
        if event is None:
            return [*map(reader.update, reader.finish())] if self.verdict.place else []
        return [*map(reader.update, reader.feed(event.text))] if isinstance(event, TextDelta) else []

    def _with_sources(self, call: ToolCall) -> ToolCall:
        """Only where they are asked for, since clients send calls on to servers that refuse unknown keys."""
        if call.complete and any(tool.name == call.name and has_quotes(tool.parameters) for tool in self._turn.tools):
            return replace(call, sources=self._turn.passages.locate(strings_of(call.text)))
        return call

    def _follow(self, begun: str) -> None:
        self._reader = PartialParser()
        self._reader.feed(begun)

    def _release(self) -> list[TextDelta]:
        prose, self._prose = self._prose, []
        return prose

    def _weigh(self, written: str, start: int, end: int) -> None:
        if self.finish.confidence:
            self.confidence = dict(self.finish.confidence)
            return
        logprobs, text = [*self._draft.logprobs, *self.finish.logprobs], self._begun + written
        # The tokens also spell reasoning and markup, which come first.
        found = b"".join(token.bytes for token in logprobs).rfind(written.encode(errors="replace"))
        if logprobs and found >= 0:
            lead = len(text[:start].encode(errors="replace")) - len(self._begun.encode(errors="replace"))
            fields = confidence(text[start:end], logprobs, found + lead)
            # A `null` that left its key out was written, but is no part of the value.
            reader = PartialParser()
            kept = {
                span.path
                for span in [*reader.feed(self.answer.text[slice(*self.verdict.place or (0, 0))]), *reader.finish()]
            }
            self.confidence = {
                path: chance for path, chance in fields.items() if path in kept and path not in self.finish.closed
            }
