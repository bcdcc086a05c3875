"""Sets up what steers a turn's JSON answer beside the grammar."""

from functools import partial

from rabbet._backends.backend import Turn
from rabbet._constraints.course import Answer, Finder
from rabbet._constraints.guard import Objection
from rabbet._dialects.layout import Layout
from rabbet._dialects.parser import Parser
from rabbet._errors import InvalidRequest
from rabbet._events import TextDelta
from rabbet._prompt import Piece
from rabbet._vocabulary import Vocabulary

BAD_PREFILL = "the last message is the assistant's, and no reply that fits the schema begins so"


def steer(turn: Turn, layout: Layout, vocabulary: Vocabulary, begun: bytes, limit: int) -> tuple[Answer | None, int]:
    """Also gives the tokens that closing needs at the least."""
    if not (turn.schema and layout.answers_in_json):
        return None, 0
    guard = turn.schema._guard().feed(begun)
    if isinstance(guard, Objection):
        raise InvalidRequest(f"{BAD_PREFILL}: {guard.message}", "messages")
    closer = turn.schema._closer() if turn.options.close_on_length else None
    shortest = closer.close(begun) if closer else None
    needed = len(vocabulary.encode(shortest.text)) if shortest else 0
    if needed > limit:
        raise InvalidRequest(
            f"even the shortest value needs {needed} tokens, and there is room for {limit}", "max_tokens"
        )
    finder = partial(_finder, vocabulary, layout)
    return Answer(guard=guard, new_finder=finder, begun=begun, closer=closer, limit=limit), needed


def _finder(vocabulary: Vocabulary, layout: Layout) -> Finder:
    """A parser of its own, since the reply's is not given a token until nothing can take it back."""
    parser, seen = Parser(vocabulary, layout), bytearray()

    def find(piece: Piece) -> bytes:
        seen.extend(piece if isinstance(piece, bytes) else b"")
        text = "".join(event.text for event in parser.feed([piece]) if isinstance(event, TextDelta))
        return bytes(seen[seen.rindex(text.encode()) :]) if text else b""

    return find
