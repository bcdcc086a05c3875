"""Collects the rules of a grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Sequence

from rabbet._dialects.markup import FIELD, ID, INDEX
from rabbet._prompt import Piece
from rabbet._vocabulary import Vocabulary

ANY = "/(?s:.*)/"
MAX_SPACE = 4
SPACE = rf"/[ \n]{{0,{MAX_SPACE}}}/"
ID_CHARACTERS = r"[A-Za-z0-9_-]"
_FIELDS = {ID: f"/{ID_CHARACTERS}{{1,40}}/", INDEX: "/[0-9]{1,3}/"}


def quoted(text: str) -> str:
    """Text that is never a special token."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


class Rules:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        """For a rule that is defined later, because it refers to itself."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, alternatives: Iterable[str]) -> None:
        self._lines.append(f"{name}: " + "\n    | ".join(body.strip() or '""' for body in alternatives))

    def any_of(self, alternatives: Iterable[str]) -> str:
        return self._named("", " | ".join(body.strip() or '""' for body in dict.fromkeys(alternatives)))

    def terminal(self, body: str) -> str:
        """One lexeme. The lexer never backtracks, so text that a wildcard could swallow must be in one with it."""
        return self._named("terminal", body)

    def literal(self, markup: str) -> str:
        return " ".join(_FIELDS.get(part) or self._spell(self.vocabulary.parse(part)) for part in FIELD.split(markup))

    def split(self, markup: str) -> tuple[str, str]:
        """The text that the markup begins with, and the rule for what follows from its first special token on."""
        pieces = self.vocabulary.parse(markup)
        lead = pieces[0] if pieces and isinstance(pieces[0], bytes) else b""
        return lead.decode(), self._spell(pieces[1:] if lead else pieces)

    def until(self, markup: str, body: str = ANY) -> str:
        """`body`, up to and including the first place where the markup stands."""
        lead, rest = self.split(markup)
        terminal = self.terminal(f"{body} {quoted(lead)}")
        return f"{terminal} {rest}" if rest else self.lazy(terminal)

    def lazy(self, terminal: str) -> str:
        """Ends as soon as it can."""
        return self._named("[lazy]", terminal)

    def _named(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            name = self._names[kind, body] = self.new_name().upper() if kind == "terminal" else self.new_name()
            self.define(name if kind == "terminal" else name + kind, [body])
        return self._names[kind, body]

    def _spell(self, pieces: Sequence[Piece]) -> str:
        """A token gets a rule, since each mention of one would be a symbol, and a grammar has room for 65,535."""
        return " ".join(quoted(p.decode()) if isinstance(p, bytes) else self._named("", f"<[{p.id}]>") for p in pieces)
