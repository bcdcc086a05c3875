"""Sets up the guards of a turn's JSON answer and of its calls' arguments, which enforce what the grammar cannot."""

import json
from dataclasses import replace
from functools import partial

from rabbet._backends.backend import Turn
from rabbet._backends.local.call_ban import AnswerGuard, CallBan, ProseFinder, ProseGuard
from rabbet._constraints.guard import Guard, Violation
from rabbet._constraints.guard_runner import GuardPlan, ValueStart
from rabbet._constraints.matcher import Matchers
from rabbet._core.errors import InvalidRequest
from rabbet._core.events import TextDelta, ToolCallDelta, ToolCallStart
from rabbet._core.messages import Channel
from rabbet._core.vocabulary import Piece, Vocabulary
from rabbet._dialects.dialect import Span
from rabbet._dialects.grammar.rules import FENCE, MAX_SPACE
from rabbet._dialects.layout import Layout
from rabbet._dialects.parser.stream import Parser
from rabbet._schemas.arguments import arguments_of
from rabbet._schemas.quotes.keyword import has_quotes
from rabbet._schemas.quotes.passages import Passages
from rabbet._schemas.schema import Decoder

BAD_PREFILL = "the last message is the assistant's, and no reply that fits the schema begins so"


def decoder_of(turn: Turn) -> Decoder | None:
    """What the caller began cannot be put right, so an answer that goes on from it has no near misses."""
    enforced = turn.schema if turn.options.use_grammar else None
    return enforced.compiled.decoder(lenient=not (turn.prefill and turn.prefill.text)) if enforced else None


def plan_guards(
    turn: Turn, layout: Layout, matchers: Matchers, begun: bytes, limit: int, ban: CallBan | None
) -> GuardPlan | None:
    """`ban` is of calls, if they are ruled out. The caller's own pattern or grammar has the last word."""
    decoder, vocabulary = decoder_of(turn), matchers.vocabulary
    if ban and layout.has_prose:
        has_text = bool(turn.prefill and turn.prefill.text.strip() and layout.start == "text")
        return GuardPlan(matchers=matchers, new_finder=partial(ProseFinder, vocabulary, layout, ban, has_text=has_text))
    if not decoder:
        finder = partial(_JsonFinder, vocabulary, layout, turn.passages, None)
        return GuardPlan(matchers=matchers, new_finder=finder) if layout.tools and layout.choice != "none" else None
    guard: Guard | Violation = decoder.guard.quoting(turn.passages).feed(begun)
    if isinstance(guard, Violation):
        raise InvalidRequest(f"{BAD_PREFILL}: {guard.message}", "messages")
    if ban and not _mentions_calls(turn, ban):
        guard = AnswerGuard(guard, ProseGuard(ban))
    at_once = begun or (layout.start != "reasoning" and not layout.dialect.texts and layout.choice != "required")
    quotable = turn.passages if turn.schema and has_quotes(turn.schema.compiled.json) else None
    return GuardPlan(
        matchers=matchers,
        new_finder=partial(_JsonFinder, vocabulary, layout, turn.passages, guard),
        opening=ValueStart(guard) if at_once else None,
        fence=FENCE.encode() * layout.fenced,
        begun=begun,
        completer=decoder.completers.start(quotable) if turn.options.close_on_length else None,
        limit=limit,
    )


def _mentions_calls(turn: Turn, ban: CallBan) -> bool:
    """Whether the schema or the user's text holds a call's markup, which the answer may then have to copy."""
    given = [turn.schema and turn.schema.compiled.json, *(m.text for m in turn.messages if m.role == "user")]
    return bool(ban.later.whole.search(json.dumps(given, ensure_ascii=False).encode(errors="replace")))


def leave_room(
    decoder: Decoder, layout: Layout, vocabulary: Vocabulary, begun: bytes, limit: int
) -> tuple[Layout, int]:
    """The layout without what leaves the shortest value no room, and the length by which sections must close."""

    def size(*markups: str) -> int:
        return sum(len(vocabulary.encode_markup(markup)) for markup in markups)

    def typing(span: Channel | Span) -> int:
        """What an opener takes more, at worst, if its special tokens are typed."""
        return sum(len(p.text.encode()) - 1 for p in vocabulary.parse(span.opener) if not isinstance(p, bytes))

    dialect, shortest = layout.dialect, decoder.completers.start().complete(begun)
    needed = len(vocabulary.encode(shortest.text)) if shortest else 0
    if layout.start == "reasoning" and dialect.reasoning:
        needed += size(dialect.reasoning.closer) + (0 if dialect.texts else MAX_SPACE)
    if layout.start != "text":
        needed += max((size(text.opener) for text in dialect.texts), default=0)
    if needed > limit:
        raise InvalidRequest(
            f"even the shortest value needs {needed} tokens, and there is room for {limit}", "max_tokens"
        )
    # Each section may yet open, be closed at once, and be followed by whitespace. One may be closing by itself.
    spans: list[Channel | Span] = [*layout.channels, *filter(None, [dialect.reasoning])]
    spare = limit - needed - sum(size(span.opener, span.closer, span.closer) + 2 * MAX_SPACE + 3 for span in spans)
    spare -= sum(map(typing, spans)) + max(map(typing, dialect.texts), default=0)
    if (fence := len(FENCE) + 1) <= spare:
        return layout, spare - fence * layout.fenced
    if spare >= 0:
        return replace(layout, fenced=False), spare
    return replace(layout, channels=(), fenced=False, start="answer" if layout.start == "fresh" else layout.start), 0


class _JsonFinder:
    """Has a parser of its own, since the reply's is not given a token until nothing can take it back."""

    def __init__(self, vocabulary: Vocabulary, layout: Layout, passages: Passages, answer: Guard | None) -> None:
        self._passages = passages
        self._vocabulary = vocabulary
        self._parser = Parser(vocabulary, layout)
        self._tools = {tool.name: tool for tool in layout.tools}
        self._answer = answer
        self._seen = bytearray()
        self._awaited: ValueStart | None = None  # arguments in JSON, whose brace is yet to come

    def read(self, piece: Piece) -> list[ValueStart | bytes]:
        text = piece if isinstance(piece, bytes) else b""
        self._seen += text
        events, found = self._parser.feed([piece]), list[ValueStart | bytes]()
        if self._answer and (shown := "".join(event.text for event in events if isinstance(event, TextDelta))):
            return [ValueStart(self._answer), bytes(self._seen[self._seen.rindex(shown.encode()) :])]
        for event in events:
            if isinstance(event, ToolCallStart):
                decoder, verbatim = arguments_of(self._tools[event.name]).decoder, self._parser.writes_json
                guard = decoder.guard if verbatim else decoder.tagged_guard
                opening = ValueStart(guard.quoting(self._passages), event.index, verbatim)
                self._awaited = opening if opening.verbatim else None
                found += [] if opening.verbatim else [opening]
            elif isinstance(event, ToolCallDelta) and self._awaited:
                opening, self._awaited = self._awaited, None
                return [opening, text[text.index(b"{") :]]
            elif isinstance(event, ToolCallDelta):
                found.append(event.text.encode())
        return found

    def likely_markup(self) -> list[int]:
        return self._vocabulary.encode_pieces(self._parser.propose())
