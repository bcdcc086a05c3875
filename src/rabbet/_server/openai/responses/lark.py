"""A custom tool's Lark grammar, as a pattern: that is what a string can be held to in every dialect's notation.

It reads the part of Lark that OpenAI's API takes. Where a rule refers to itself, the pattern allows any text.
"""

import json
import re
from collections.abc import Iterator

from rabbet._constraints.matcher import BYTES
from rabbet._core.errors import SchemaError
from rabbet._schemas.python_types.patterns import ANY, Outline, outline
from rabbet._server.generation.aliases import literal

_MAX_TOKENS = 2000  # llguidance recurses along rules, and a longer chain overflows the stack
_MAX_PATTERN = 20_000  # characters; each mention of a rule is written out
_MAX_REGEXES = 2000  # characters, since each class in them takes a search through Unicode
_MAX_DEPTH = 24
_ANY_TEXT = f"{ANY}*"
_NAME = r"[A-Za-z_][\w-]*+"
_STRING = r'"(?:\\.|[^"\\\n])*+"'
_TOKEN = re.compile(
    rf"(?:\s|(?://|#).*|->[ \t]*{_NAME})*+(?:"  # an alias only names a branch
    rf"(?P<head>[?!]?{_NAME}[ \t]*:|%import[ \t]+common[^\n#/]*|%ignore)"
    rf"|(?P<count>[?*+]|~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?|\{{[\d, ]+\}})"
    rf"|(?P<other>{_STRING}(?:[ \t]*\.\.[ \t]*{_STRING}|i\b)?|/(?:\\.|[^/\\\n])++/[imslux]*|{_NAME}|[|()\[\]])|\Z)"
)
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"(?:[0-9]+[eE][+-]?[0-9]+|{_DECIMAL}(?:[eE][+-]?[0-9]+)?)"
_COMMON = {
    "DIGIT": "[0-9]", "HEXDIGIT": "[0-9a-fA-F]", "INT": "[0-9]+", "SIGNED_INT": "[+-]?[0-9]+", "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT, "SIGNED_FLOAT": f"[+-]?{_FLOAT}", "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)", "ESCAPED_STRING": r'"(?:[^"\\]|\\[^\n])*"',
    "LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[A-Za-z]", "WORD": "[A-Za-z]+",
    "CNAME": "[_A-Za-z][_A-Za-z0-9]*", "WS_INLINE": r"[ \t]+", "WS": r"[ \t\f\r\n]+", "CR": r"\r", "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}  # fmt: skip


def lark_pattern(grammar: str) -> Outline | None:
    """It matches at least the grammar's texts. None if the grammar is malformed, or beyond what can be read."""
    try:
        expansion = _Expansion(grammar)
        BYTES.start(grammar)
    except (SchemaError, ValueError):
        return None
    try:
        return Outline(f"^{expansion.whole()}$", expansion.exact)
    except ValueError:
        return Outline("", exact=False)


def regex_grammar(regex: str) -> str:
    """The API's regexes are Rust's, as those in its grammars are. The whole text must match in any case."""
    escapes = {"/": r"\/", "\n": r"\n"}
    inside = re.sub(r"(?s)\\.|[/\n]", lambda part: escapes.get(part[0], part[0]), regex)
    return f"start: /(?:{inside})/"


class _Expansion:
    def __init__(self, grammar: str) -> None:
        self.exact = True
        self._bodies: dict[str, list[str]] = {}  # of rules and terminals, as tokens
        self._patterns: dict[str, str] = {}  # by name
        self._ignored = ""  # what may stand between a rule's terminals
        self._regexes = 0
        body = list[str]()
        for kind, token in _tokens(grammar):
            if kind != "head":
                body.append(token)
            elif token.startswith("%import"):
                self._import(token)
            elif token == "%ignore":
                body = self._bodies.setdefault(token, [])
                body += ["|"] if body else []
            else:
                body = self._bodies[token.strip("?!: \t")] = []

    def whole(self) -> str:
        if "%ignore" in self._bodies:  # how the lexer then splits the text is for llguidance to say
            self._ignored = self._wider(f"{self._named('%ignore', 0)}*")
        return self._ignored + self._named("start", 0)

    def _import(self, line: str) -> None:
        names = re.findall(r"\w+", line)[2:]
        for name, alias in [names] if "->" in line else zip(names, names, strict=True):
            self._patterns[alias] = f"(?:{_COMMON.get(name) or self._wider(_ANY_TEXT)})"

    def _named(self, name: str, depth: int) -> str:
        if name not in self._patterns:
            self._patterns[name] = ""  # for as long as it is being expanded
            gap = self._ignored if name.islower() else ""
            self._patterns[name] = self._group(iter(self._bodies.get(name, ())), gap, depth)
        return self._patterns[name] or self._wider(f"(?:{_ANY_TEXT})")

    def _group(self, tokens: Iterator[str], gap: str, depth: int) -> str:
        """Reads up to the bracket that closes it."""
        if depth > _MAX_DEPTH:
            raise ValueError("rules and brackets are nested too deep")
        pattern = ""
        for token in tokens:
            if token in ")]":
                break
            pattern += self._part(token, tokens, gap, depth + 1)
            if len(pattern) > _MAX_PATTERN:
                raise ValueError("the pattern is too long")
        return f"(?:{pattern})"

    def _part(self, token: str, tokens: Iterator[str], gap: str, depth: int) -> str:
        match token[0]:
            case "|" | "?" | "*" | "+" | "{":
                return token.replace(" ", "").replace("{,", "{0,")
            case "~":
                return "{" + ",".join(re.findall(r"\d+", token)) + "}"
            case "(":
                return self._group(tokens, gap, depth)
            case "[":
                return f"(?:{self._group(tokens, gap, depth)}?)"
            case '"' | "/":
                terminal = self._terminal(token)
            case _ if token.islower():
                return self._named(token, depth)
            case _:
                terminal = self._named(token, depth)
        return f"(?:{terminal}{gap})" if gap else terminal

    def _terminal(self, token: str) -> str:
        if token.startswith("/"):
            source, _, flags = token[1:].rpartition("/")
            return self._regex(source, flags)
        texts = [literal(_unquoted(string)) for string in re.findall(_STRING, token)]
        if len(texts) == 2:
            return f"[{texts[0]}-{texts[1]}]"
        return self._regex(texts[0], "i") if token.endswith("i") else f"(?:{texts[0]})"

    def _regex(self, source: str, flags: str) -> str:
        self._regexes += len(source)
        if self._regexes > _MAX_REGEXES:
            return self._wider(f"(?:{_ANY_TEXT})")
        flags = flags.replace("l", "")
        pattern, exact = outline(f"(?{flags}:{source})", python=False)
        return f"(?:{pattern})" if exact else self._wider(f"(?:{pattern or _ANY_TEXT})")

    def _wider(self, pattern: str) -> str:
        self.exact = False
        return pattern


def _tokens(grammar: str) -> Iterator[tuple[str, str]]:
    at = 0
    for _ in range(_MAX_TOKENS):
        if not (found := _TOKEN.match(grammar, at)):
            break
        if not (kind := found.lastgroup):
            return
        yield kind, found[kind]
        at = found.end()
    raise ValueError("the grammar cannot be read to its end")


def _unquoted(string: str) -> str:
    """Lark's escapes are JSON's, and `\\x`."""
    return str(json.loads(re.sub(r"(\\\\)|\\x", lambda escape: escape[1] or r"\u00", string), strict=False))
