"""Grammar rules for markup, in which each special token may be written as the token or typed as text."""

from collections.abc import Sequence

from rabbet._constraints.lark import Lark, quoted
from rabbet._core.vocabulary import Piece, Special, Vocabulary
from rabbet._dialects.dialect import FIELD, ID, INDEX

ANY = "/(?s:.*)/"
FENCE = "```json\n"  # as most models write it
ANY_FENCE = r"/```(json)?[ \r\n]{0,2}/"
MAX_SPACE = 4
SPACE = rf"/[ \n]{{0,{MAX_SPACE}}}/"
ID_CHARACTERS = r"[A-Za-z0-9_-]"
_FIELDS = {ID: f"/{ID_CHARACTERS}{{1,40}}/", INDEX: "/[0-9]{1,3}/"}


class Rules(Lark):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.vocabulary = vocabulary

    def literal(self, markup: str) -> str:
        """The markup, with a pattern for each of its fields."""
        *parts, last = FIELD.split(markup)
        fields = (self._with_field(*pair) for pair in zip(parts[::2], parts[1::2], strict=True))
        return " ".join([*fields, self._sequence(self.vocabulary.parse(last))])

    def endings(self, markup: str) -> tuple[str, str]:
        """For markup that ends in a special token: the rule with that token, and the one with it typed."""
        *pieces, last = self.vocabulary.parse(markup)
        assert isinstance(last, Special)
        start, lead = _last_text(pieces)
        return f"{self._sequence(pieces)} {self._token(last)}", f"{self._sequence(start)} {quoted(lead + last.text)}"

    def split(self, markup: str) -> tuple[str, str]:
        """The text that the markup begins with, and the rule for what follows from its first special token on.

        Not for after a wildcard, which would swallow a typed token. That takes `until` or `splits`.
        """
        pieces = self.vocabulary.parse(markup)
        lead = pieces[0] if pieces and isinstance(pieces[0], bytes) else b""
        return lead.decode(), self._sequence(pieces[1:] if lead else pieces)

    def splits(self, markup: str) -> list[tuple[str, str]]:
        """For each special token, the text before it, and the rule from that token itself on.

        With the whole markup as text, these are all the ways to write it.
        """
        pieces = self.vocabulary.parse(markup)
        return [
            (_typed(pieces[:index]), f"{self._token(piece)} {self._sequence(pieces[index + 1 :])}")
            for index, piece in enumerate(pieces)
            if isinstance(piece, Special)
        ]

    def with_token(self, markup: str, body: str, limit: str = "") -> list[str]:
        """The ways to write `body` and then the markup, not all typed. `limit` narrows the lexeme before the token."""
        return [f"{self.terminal(f'(({body}) {quoted(lead)}) {limit}')} {rest}" for lead, rest in self.splits(markup)]

    def until(self, markup: str, body: str = ANY, *, first_typed: bool = False) -> str:
        """`body`, up to and including the first place where the markup stands, typed or not."""
        ways = [*self.with_token(markup, body), self.lazy(self.terminal(f"{body} {quoted(markup)}"))]
        return self.any_of(ways[1:] if first_typed else ways)

    def until_token(self, markup: str, body: str = ANY) -> str:
        """As `until`, but the markup's first special token is not typed."""
        return (self.with_token(markup, body) or [self.until(markup, body)])[0]

    def _with_field(self, markup: str, field: str) -> str:
        """A field is one lexeme with the text before it, or `a:` and an index could not be told from the name `a:1`."""
        start, lead = _last_text(self.vocabulary.parse(markup))
        return f"{self._sequence(start)} {self.terminal(f'{quoted(lead)} {_FIELDS.get(field) or quoted(field)}')}"

    def _sequence(self, pieces: Sequence[Piece]) -> str:
        """A typed token is one lexeme with the text before it, or the lexer could run on into a longer one."""
        parts, text = [], ""
        for piece in pieces:
            if isinstance(piece, bytes):
                text = piece.decode()
            else:
                parts.append(self.any_of([f"{quoted(text)} {self._token(piece)}", quoted(text + piece.text)]))
                text = ""
        return " ".join(filter(None, [*parts, quoted(text)]))

    def _token(self, special: Special) -> str:
        """A token gets a rule, since each mention of one would be a symbol, and a grammar has room for 65,535."""
        return self._named("", f"<[{special.id}]>")


def _last_text(pieces: Sequence[Piece]) -> tuple[Sequence[Piece], str]:
    """The pieces before the text that they end in, and that text."""
    last = pieces[-1] if pieces else None
    return (pieces[:-1], last.decode()) if isinstance(last, bytes) else (pieces, "")


def _typed(pieces: Sequence[Piece]) -> str:
    return "".join(piece.decode() if isinstance(piece, bytes) else piece.text for piece in pieces)
