"""Sets up what steers a turn's JSON answer beside the grammar."""

from dataclasses import replace
from functools import partial

from rabbet._backends.backend import Turn
from rabbet._constraints.course import Answer, Finder
from rabbet._constraints.guard import Objection
from rabbet._dialects.description import Span
from rabbet._dialects.layout import Layout
from rabbet._dialects.parser import Parser
from rabbet._dialects.rules import MAX_SPACE
from rabbet._errors import InvalidRequest
from rabbet._events import TextDelta
from rabbet._messages import Channel
from rabbet._prompt import Piece
from rabbet._schemas.schema import Schema
from rabbet._vocabulary import Vocabulary

BAD_PREFILL = "the last message is the assistant's, and no reply that fits the schema begins so"


def steer(turn: Turn, layout: Layout, vocabulary: Vocabulary, begun: bytes, limit: int) -> Answer | None:
    if not (turn.schema and layout.answers_in_json):
        return None
    guard = turn.schema._guard().feed(begun)
    if isinstance(guard, Objection):
        raise InvalidRequest(f"{BAD_PREFILL}: {guard.message}", "messages")
    closer = turn.schema._closer() if turn.options.close_on_length else None
    finder = partial(_finder, vocabulary, layout)
    return Answer(guard=guard, new_finder=finder, begun=begun, closer=closer, limit=limit)


def leave_room(schema: Schema, layout: Layout, vocabulary: Vocabulary, begun: bytes, limit: int) -> tuple[Layout, int]:
    """The layout without what leaves the shortest value no room, and the length by which sections must close."""

    def size(*markups: str) -> int:
        return sum(len(vocabulary.encode_pieces(vocabulary.parse(markup))) for markup in markups)

    def typing(span: Channel | Span) -> int:
        """What an opener takes more, at worst, if its special tokens are typed."""
        return sum(len(p.text.encode()) - 1 for p in vocabulary.parse(span.opener) if not isinstance(p, bytes))

    dialect, shortest = layout.dialect, schema._closer().close(begun)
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
    if spare >= 0:
        return layout, spare
    return replace(layout, channels=(), start="answer" if layout.start == "fresh" else layout.start), 0


def _finder(vocabulary: Vocabulary, layout: Layout) -> Finder:
    """A parser of its own, since the reply's is not given a token until nothing can take it back."""
    parser, seen = Parser(vocabulary, layout), bytearray()

    def find(piece: Piece) -> bytes:
        seen.extend(piece if isinstance(piece, bytes) else b"")
        text = "".join(event.text for event in parser.feed([piece]) if isinstance(event, TextDelta))
        return bytes(seen[seen.rindex(text.encode()) :]) if text else b""

    return find
