"""A server's chunks become the events that a local model would have given."""

import time
from collections.abc import Iterable
from dataclasses import replace

from rabbet._backends.backend import EventQueue, Turn
from rabbet._backends.remote import ollama
from rabbet._backends.remote.calls import Calls
from rabbet._backends.remote.discovery import Server
from rabbet._backends.remote.errors import NO_ANSWER, ServerError
from rabbet._backends.remote.profiles import OLLAMA, OLLAMA_V1, RABBET
from rabbet._core.events import (
    STOPPED_SHORT,
    Dropped,
    Finish,
    FinishReason,
    Logprob,
    OutputEvent,
    TextDelta,
    Timings,
    Usage,
)
from rabbet._core.vocabulary import Vocabulary
from rabbet._dialects.layout import Layout
from rabbet._dialects.parser.buffers import Trimmer
from rabbet._dialects.parser.stream import Parser
from rabbet._openai.chunks import read_delta, read_logprobs, read_usage
from rabbet._openai.values import Json

_PLAIN_TEXT = Vocabulary([], list, frozenset())
_WHOLE = {"stop", "stop_sequence", "eos", "eos_token", "end_turn", "tool_calls", "function_call"}  # finish reasons
_CUT = {"length", "model_length", "max_tokens"}


class Stopped(Exception):
    """A stop string has ended the reply, although the server is still writing."""


class ResponseReader:
    """For one try. While it has `posted` nothing, another can take its place."""

    def __init__(self, turn: Turn, server: Server, queue: EventQueue, dropped: Dropped) -> None:
        self.posted = False
        self.ending: str | None = None  # the server's finish reason
        self.may_truncate = server.profile is OLLAMA_V1  # whether the server truncates a long prompt silently
        self._turn, self._server, self._queue = turn, server, queue
        self._layout = layout = _layout(turn, server)
        self._parser = Parser(_PLAIN_TEXT, layout, () if server.profile is RABBET else turn.options.stop)
        self._calls = Calls(turn)
        # Whitespace before a call, or after a value, is framing.
        self._text = Trimmer(self._post_text, " \t\r\n" if turn.tools or layout.answers_in_json else "")
        self._finish = Finish("stop", Usage(), dropped=dropped)
        self._logprobs: list[Logprob] = []  # of tokens that have given no event yet
        self._has_logprobs = False
        self._asked_at = self._begun_at = time.perf_counter()

    def take(self, chunk: Json) -> None:
        try:
            self._take(ollama.as_chunk(chunk) if self._server.profile is OLLAMA else chunk)
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError):
            raise ServerError(NO_ANSWER, "its reply does not have the shape of OpenAI's") from None
        if self._parser.stopped and not self.ending:
            raise Stopped

    def finish(self) -> Finish:
        parser, calls = self._parser, self._calls
        if not parser.stopped:
            _check_ending(self.ending)
        self._pass_on(parser.finish())
        whole = parser.stopped or self.ending in _WHOLE
        if not (calls or (whole and self._layout.answers_in_json)):
            self._text.flush()
        self._post(calls.finish(whole=whole and not parser.stopped))
        if self._turn.options.logprobs is not None and self.posted and not (self._has_logprobs or calls):
            raise self._server.refusal("logprobs: it sent none")
        reason: FinishReason = "length" if calls.cut or not whole else "tool_calls" if calls.complete else "stop"
        timings = Timings(prefill=self._begun_at - self._asked_at, decode=time.perf_counter() - self._begun_at)
        return replace(
            self._finish,
            reason=reason,
            relaxed=tuple(dict.fromkeys((*self._finish.relaxed, *calls.relaxed))),
            logprobs=tuple(self._logprobs),
            timings=timings,
            stopped_short=parser.stopped_short or self._finish.stopped_short,
            stop_string=parser.stop_string,
            faults=calls.faults,
        )

    def _take(self, chunk: Json) -> None:
        self.may_truncate |= chunk.get("system_fingerprint") == "fp_ollama"
        if usage := read_usage(chunk):
            self._finish = replace(self._finish, usage=usage)
        for choice in (chunk.get("choices") or [])[:1]:
            if choice.get("logprobs") and (alternatives := self._turn.options.logprobs) is not None:
                self._logprobs += read_logprobs(choice["logprobs"], alternatives)
                self._has_logprobs |= bool(self._logprobs)
            self._take_delta(choice.get("delta") or choice.get("message") or {"content": choice.get("text")})
            if reason := choice.get("finish_reason"):
                self.ending = str(reason)
                if self._server.profile is RABBET:
                    self._take_extras(choice)

    def _take_delta(self, delta: Json) -> None:
        for event in read_delta(delta):
            if self._parser.stopped:
                break
            if isinstance(event, TextDelta):
                self._pass_on(self._parser.feed([event.text.encode()]))
            else:
                self._post([event])
        for call in () if self._parser.stopped else delta.get("tool_calls") or ():
            self._text.drop()
            self._post(self._calls.take(call))

    def _take_extras(self, choice: Json) -> None:
        lost = choice.get("dropped") or {}
        turns = [message for message in self._turn.messages if message.role not in ("system", "developer")]
        dropped = Dropped(tuple(turns[: lost.get("messages", 0)]), lost.get("tokens", 0))
        closed, overruled, relaxed = (tuple(choice.get(name, ())) for name in ("closed", "overruled", "relaxed"))
        self._finish = replace(
            self._finish,
            dropped=dropped,
            closed=closed,
            overruled=overruled,
            relaxed=relaxed,
            stopped_short=choice.get("problem") == STOPPED_SHORT,
            confidence=dict(choice.get("confidence") or {}),
        )

    def _pass_on(self, events: Iterable[OutputEvent]) -> None:
        for event in events:
            if isinstance(event, TextDelta):
                self._text.add(event.text)
            else:
                self._post([event])

    def _post_text(self, text: str) -> None:
        self._post([TextDelta(text)] if text else [])

    def _post(self, events: Iterable[OutputEvent]) -> None:
        for event in events:
            if not self.posted:
                self.posted, self._begun_at = True, time.perf_counter()
            if self._logprobs:
                event, self._logprobs = replace(event, logprobs=tuple(self._logprobs)), []
            self._queue.put(event)


def _check_ending(reason: str | None) -> None:
    if reason is None:
        raise ServerError(NO_ANSWER, "the stream ended before the reply did")
    if reason not in _WHOLE | _CUT:
        raise ServerError(NO_ANSWER, f"the server broke off the reply, giving the reason {reason!r}", {"code": reason})


def _layout(turn: Turn, server: Server) -> Layout:
    """What is left to find in the text, once the server has taken out reasoning and calls."""
    if server.profile is RABBET:
        return Layout()
    options = turn.options
    if options.regex is not None or options.grammar is not None:
        return Layout(answer="/.*/")
    in_json = bool(turn.schema and options.use_grammar)
    return Layout(channels=turn.channels, answer="/.*/" * in_json, answers_in_json=in_json)
