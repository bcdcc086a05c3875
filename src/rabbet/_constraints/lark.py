"""Collects the rules of a grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable

from llguidance.gbnf_to_lark import gbnf_to_lark

from rabbet._constraints.matcher import BYTES, lark_regex
from rabbet._core.errors import InvalidRequest, SchemaError
from rabbet._core.salt import salted_cache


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


MAX_SIZE = 1 << 20
MAX_RULES = 2000  # llguidance recurses along them, and a longer chain overflows the stack


def regex_rule(regex: str) -> str:
    """The whole reply must match, so anchors at the ends change nothing."""
    if len(regex) > MAX_SIZE or not (rule := lark_regex(regex)):
        raise InvalidRequest(f"regex {regex!r:.80} is malformed, too large, or looks around or back", "regex")
    return rule


@salted_cache(32)
def gbnf_rule(grammar: str) -> str:
    if len(grammar) > MAX_SIZE or grammar.count("::=") > MAX_RULES:
        raise InvalidRequest(f"grammar has more than {MAX_SIZE} characters or {MAX_RULES} rules", "grammar")
    try:
        rule = "%lark {\n" + gbnf_to_lark(grammar.removeprefix("\ufeff").replace("\r\n", "\n") + "\n") + "\n}"
    except Exception as error:  # the converter raises nothing more particular
        raise InvalidRequest(f"grammar is not GBNF: {' '.join(str(error).split()):.200}", "grammar") from error
    try:
        BYTES.start(f"start: {rule}")
    except SchemaError as error:
        raise InvalidRequest(f"grammar cannot be enforced: {str(error).partition(': ')[2]}", "grammar") from error
    return rule
