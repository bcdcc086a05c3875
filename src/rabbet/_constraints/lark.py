"""Collects the rules of a grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable


def quoted(text: str) -> str:
    """Text that is never a special token."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


class Lark:
    def __init__(self) -> None:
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

    def lazy(self, terminal: str) -> str:
        """Ends as soon as it can."""
        return self._named("[lazy]", terminal)

    def _named(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            name = self._names[kind, body] = self.new_name().upper() if kind == "terminal" else self.new_name()
            self.define(name if kind == "terminal" else name + kind, [body])
        return self._names[kind, body]
