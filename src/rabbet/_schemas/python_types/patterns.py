r"""A pattern in Rust's or Python's syntax, as an ECMA pattern that matches at least the same strings.

Only the structure is read here. Which characters `\w`, `.` or a class stands for is asked of the type's own engine.
"""

import re
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np
from pydantic_core import SchemaError, SchemaValidator, core_schema

from rabbet._core.salt import salted_cache

ANY = r"[\s\S]"
_LAST = 0x10FFFF
_MAX_RANGES = 100  # `\d` has about 70, and `\w` ten times as many
_FLAGS = {"a": re.ASCII, "i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}
_CODE = r"x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}"
_GROUP = r"\(\?(?:<?[=!]|>|P?<[^>]+>|[a-zA-Z-]*[:)])|\((?!\?)"
_RUST_TOKEN = re.compile(rf"\\(?:[pPxuU]\{{[^}}]*\}}|b\{{[a-z-]+\}}|[pP].|{_CODE}|.)|{_GROUP}|.", re.DOTALL)
_PYTHON_TOKEN = re.compile(
    rf"\\(?:N\{{[^}}]*\}}|{_CODE}|0[0-7]{{0,2}}|[0-7]{{3}}|[0-9]{{1,2}}|.)|\[\^?+\]?+(?:\\.|[^\]\\])*\]"
    rf"|\(\?P=[^)]*\)|{_GROUP}|.",
    re.DOTALL,
)
_RUST_CLASS_PART = re.compile(r"\[\^?+\]?+|\\.|.", re.DOTALL)
_RUST_COUNT = re.compile(r"(?:[*+?]|\{\s*[0-9]+\s*(?:,\s*[0-9]*\s*)?\})\??")
_PYTHON_COUNT = re.compile(r"(?:[*+?]|\{(?:[0-9]+|[0-9]*,[0-9]*)\})[?+]?")
_COMMENTS = re.compile(r"(?:\(\?#[^)]*\))*")
_BLANKS = re.compile(r"(?:\(\?#[^)]*\)|[ \t-\r]|#.*)*")
_REFERENCE = re.compile(r"\\[1-9][0-9]?|\(\?P=.*")
_ASCII_ATOM = re.compile(r"(?!\[\^|\.)(?:[ -\[\]-~]|\\[^a-zA-Z0-9])+")


class Outline(NamedTuple):
    pattern: str
    exact: bool


class _Scope(NamedTuple):
    """The flags in force, as the groups that set them."""

    changes: tuple[str, ...] = ()

    def has(self, flag: str) -> bool:
        last = next((change for change in reversed(self.changes) if flag in change), "")
        return flag in last.partition("-")[0]

    def around(self, atom: str) -> str:
        return "".join(f"(?{change}:" for change in self.changes) + atom + ")" * len(self.changes)


def outline(pattern: str | re.Pattern[str], *, python: bool, padding: str = "") -> Outline:
    """`padding` may stand beyond the anchors."""
    flags = ""
    if isinstance(pattern, re.Pattern):
        flags, pattern, python = flags_of(pattern), pattern.pattern, True
    reader = _Reader(pattern, python, padding)
    try:
        return Outline(reader.group(_Scope((flags,) if flags else ())), reader.exact)
    except (SchemaError, ValueError, RecursionError):
        return Outline("", exact=False)


def flags_of(pattern: re.Pattern[str]) -> str:
    return "".join(letter for letter, flag in _FLAGS.items() if pattern.flags & flag)


class _Reader:
    def __init__(self, text: str, python: bool, padding: str) -> None:
        self._text, self._python, self._padding = text, python, padding
        self._at = 0
        self.exact = True

    def group(self, scope: _Scope) -> str:
        """Reads up to the bracket that closes it."""
        written = ""
        while (token := self._token(scope)) not in ("", ")"):
            if token == "|":
                written += token
            elif re.fullmatch(r"\(\?[a-zA-Z-]+\)", token):
                scope = _Scope((*scope.changes, token[2:-1]))
            else:
                written += self._counted(self._atom(token, scope), scope)
        return written

    def _token(self, scope: _Scope) -> str:
        self._skip(scope)
        token = self._take(_PYTHON_TOKEN if self._python else _RUST_TOKEN)
        if token == "(" and self._text.startswith("?", self._at):
            raise ValueError("a conditional group")
        if token != "[":
            return token
        start, depth = self._at - 1, 0
        for part in _RUST_CLASS_PART.finditer(self._text, start):  # these nest
            depth += part[0].startswith("[") - (part[0] == "]")
            if not depth:
                self._at = part.end()
                return self._text[start : self._at]
        raise ValueError("an open class")

    def _atom(self, token: str, scope: _Scope) -> str:
        if self._python and _REFERENCE.fullmatch(token):
            return self._wider(f"(?:{ANY}*)")
        if token.startswith("("):
            return self._bracketed(token, scope)
        if token in ("^", "$") and scope.has("m"):
            return self._wider("")
        if token in ("^", r"\A"):
            return f"^{self._padding}"
        if token in ("$", r"\z", r"\Z"):
            return self._padding + (r"\n?$" if self._python and token == "$" and not self._padding else "$")
        if token.startswith((r"\b", r"\B")) or (token in (r"\<", r"\>") and not self._python):
            return self._wider("")
        plain = _ASCII_ATOM.fullmatch(token) and not scope.has("i") and "[" not in token[1:]
        written, exact = _characters(scope.around(token), self._python, 0x7F if plain else _LAST)
        return written if exact else self._wider(written)

    def _bracketed(self, opener: str, scope: _Scope) -> str:
        sets_flags = opener.endswith(":") and opener != "(?:"
        inside = self.group(_Scope((*scope.changes, opener[2:-1])) if sets_flags else scope)
        if opener.endswith(("=", "!")):
            return self._wider("")
        group = inside and f"(?:{inside})"
        return self._wider(group) if opener == "(?>" else group

    def _counted(self, atom: str, scope: _Scope) -> str:
        bare = "^" not in atom[:1] and "$" not in atom[-1:]
        while self._skip(scope) and (count := self._take(_PYTHON_COUNT if self._python else _RUST_COUNT)):
            if len(count) > 1 and count[-1] in "?+":  # lazy, or possessive
                count = count[:-1] if count[-1] == "?" else self._wider(count[:-1])
            count = "".join(count.split()).replace("{,", "{0,")
            atom, bare = atom and (atom if bare else f"(?:{atom})") + count, False
        return atom

    def _skip(self, scope: _Scope) -> bool:
        """Whether there is more to read."""
        self._take(_BLANKS if scope.has("x") else _COMMENTS)
        return self._at < len(self._text)

    def _take(self, part: re.Pattern[str]) -> str:
        found = part.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    def _wider(self, written: str) -> str:
        self.exact = False
        return written


@salted_cache(4096)
def _characters(atom: str, python: bool, last: int) -> Outline:
    """What an atom matches, up to a code point. A class of many ranges is exact for Latin-1, and open beyond it."""
    found = list(islice(_ranges(atom, python, last), _MAX_RANGES + 1))
    if not found:
        raise ValueError("a class without characters")
    if not (exact := len(found) <= _MAX_RANGES):
        found = [*((low, min(high, 0xFF)) for low, high in found if low <= 0xFF), (0x100, _LAST)]
    inside = "".join(_spelled(low) + (f"-{_spelled(high)}" if high > low else "") for low, high in found)
    return Outline(inside if found == [found[0][:1] * 2] else f"[{inside}]", exact)


def _ranges(atom: str, python: bool, last: int) -> Iterator[tuple[int, int]]:
    """Pydantic only says whether a pattern is found, so the alphabet is halved until all of a part matches, or none."""
    # Python's search skips to a first character by the pattern's own flags, and not a group's. A look-ahead has none.
    patterns = (f"(?={atom})", rf"\A(?:{atom})*+\Z") if python else (atom, rf"\A(?:{atom})*\z")
    some, every = (
        SchemaValidator(core_schema.str_schema(pattern=each, regex_engine="python-re" if python else "rust-regex"))
        for each in patterns
    )
    waiting, run = [_alphabet()[: last + 1]], None
    while waiting:
        if not some.isinstance_python(part := waiting.pop()):
            yield from [run] if run else []
            run = None
        elif len(part) == 1 or every.isinstance_python(part):
            run = (run[0] if run else ord(part[0])), ord(part[-1])
        else:
            waiting += [part[len(part) // 2 :], part[: len(part) // 2]]
    yield from [run] if run else []


@cache
def _alphabet() -> str:
    """Every character, in order. Surrogates are none."""
    return str(np.r_[:0xD800, 0xE000 : _LAST + 1].astype("<u4").tobytes(), "utf-32-le")


def _spelled(code: int) -> str:
    return chr(code) if chr(code).isalnum() or code > 0xFF else f"\\x{code:02x}"
