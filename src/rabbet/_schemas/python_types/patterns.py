r"""Outlines: ECMA patterns that match at least the strings that a Pydantic type or one of its patterns takes.

Of a pattern in Rust's or Python's syntax, only the structure is parsed here. Which characters `\w`, `.` or a class
stands for is asked of the type's own regex engine.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from pydantic_core import SchemaError, SchemaValidator, core_schema

from rabbet._core.salt import salted_cache
from rabbet._schemas.formats import CLOCK, DAY, HEX, IPV4, IPV6, LEAP_YEAR
from rabbet._schemas.regex import LAST, find_ranges

ANY = r"[\s\S]"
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
        written, exact = _characters(scope.around(token), self._python, 0x7F if plain else LAST)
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
        found = [*((low, min(high, 0xFF)) for low, high in found if low <= 0xFF), (0x100, LAST)]
    inside = "".join(_spelled(low) + (f"-{_spelled(high)}" if high > low else "") for low, high in found)
    return Outline(inside if found == [found[0][:1] * 2] else f"[{inside}]", exact)


def _ranges(atom: str, python: bool, last: int) -> Iterator[tuple[int, int]]:
    # Python's search skips to a first character by the pattern's own flags, and not a group's. A look-ahead has none.
    patterns = (f"(?={atom})", rf"\A(?:{atom})*+\Z") if python else (atom, rf"\A(?:{atom})*\z")
    some, every = (
        SchemaValidator(core_schema.str_schema(pattern=each, regex_engine="python-re" if python else "rust-regex"))
        for each in patterns
    )
    return find_ranges(some.isinstance_python, every.isinstance_python, last)


def _spelled(code: int) -> str:
    return chr(code) if chr(code).isalnum() or code > 0xFF else f"\\x{code:02x}"


_YEAR = "(?:000[1-9]|00[1-9][0-9]|0[1-9][0-9]{2}|[1-9][0-9]{3})"  # Python has no year 0
_DATE = f"(?:{_YEAR}-{DAY}|{LEAP_YEAR}-02-29)"
_TIME = f"{CLOCK}(?::[0-5][0-9](?:[.,][0-9]+)?)?"
_ZONE = "(?:[Zz]|[+\u2212-](?:[01][0-9]|2[0-3]):?[0-5][0-9])"
_MIDNIGHT = "00:00(?::00(?:[.,]0+)?)?"
# No more digits than Pydantic has room for, and a fraction only in the last part.
_DAYS, _SECONDS = "[0-9]{1,9}", "[0-9]{1,10}"
_PART = "(?:[.,][0-9]*)?"
_ISO_TIME = f"T(?:{_SECONDS}[SMH]){{0,2}}{_SECONDS}{_PART}[SMH]"
_ISO_SPAN = f"P(?:{_DAYS}[DWMY]){{0,3}}(?:{_DAYS}{_PART}[DWMY]|(?:{_DAYS}[DWMY])?{_ISO_TIME})"
_MINUTES = ":[0-5][0-9](?::[0-5][0-9](?:[.,][0-9]+)?)?"
_IN_WORDS = f"{_DAYS} ?[Dd](?:[Aa][Yy][Ss]?)?(?:,? ?(?:[01]?[0-9]|2[0-3]){_MINUTES})?"
_SPAN = f"[+-]?(?:{_ISO_SPAN}|{_IN_WORDS}|{_SECONDS}{_MINUTES})"
_LINE = r"[^\x00-\x1f]"
_WEB_SCHEMES = {"http", "https", "ws", "wss", "ftp"}
_SCOPED = f"{IPV6}(?:%[^%/]+)?"
_IPV4_NET, _IPV6_NET = f"{IPV4}(?:/(?:[0-9]+|{IPV4}))?", f"{_SCOPED}(?:/[0-9]+)?"
_ADDRESS = r"[^\x00-\x20@<>]+@[^\x00-\x20@<>]+[.\u3002\uff0e\uff61][^\x00-\x20@<>]+"
_EMAIL = f"{_ADDRESS}|{_LINE}*< *{_ADDRESS} *>"

_EXACT = {"ipv4": IPV4, "ipv6": _SCOPED, "ipvanyaddress": f"{IPV4}|{_SCOPED}"}
_LOOSE = {
    **dict.fromkeys(("ipv4network", "ipv4interface"), _IPV4_NET),
    **dict.fromkeys(("ipv6network", "ipv6interface"), _IPV6_NET),
    **dict.fromkeys(("ipvanynetwork", "ipvanyinterface"), f"{_IPV4_NET}|{_IPV6_NET}"),
    **dict.fromkeys(("email", "name-email"), _EMAIL),
    "timedelta": _SPAN,
    "zoneinfo": "[A-Za-z0-9_+/-]+",
    "int": "[+-]?[0-9]+",  # this and `float` for keys
}

# In Python's syntax, since Python reads the digits of any script.
_DIGITS = r"\d[\d_]*"
_REAL = rf"(?:{_DIGITS}(?:\.[\d_]*)?|\.{_DIGITS})(?:[eE][+-]?[0-9]+)?"
_UNBOUNDED = "[Ii][Nn][Ff](?:[Ii][Nn][Ii][Tt][Yy])?|[Nn][Aa][Nn]"
_COMPLEX = f"[+-]?(?:(?:{_REAL}|{_UNBOUNDED})[+-]?)?(?:(?:{_REAL}|{_UNBOUNDED})?[jJ])?"
_NUMBERS = {
    "decimal": f"[+-]?{_REAL}",
    "float": f"[+-]?{_REAL}",
    "fraction": f"[+-]?(?:{_DIGITS} ?/ ?{_DIGITS}|{_REAL})",
    "complex": rf"{_COMPLEX}|\({_COMPLEX}\)",
}
# The options that an exact outline follows.
_FOLLOWED = {"type", "tz_constraint", "version", "microseconds_precision"}


def outline_of(schema: Mapping[str, Any]) -> Outline:
    """`schema` is as for `type_format`. The pattern is empty where any text can begin a value."""
    regex, exact = _regex(schema)
    plain = schema.keys() <= _FOLLOWED and schema.get("microseconds_precision") != "error"
    return Outline(regex and f"^(?:{regex})$", exact and plain and not isinstance(schema.get("tz_constraint"), int))


def _regex(schema: Mapping[str, Any]) -> tuple[str, bool]:
    zone = {None: f"{_ZONE}?", "naive": ""}.get(schema.get("tz_constraint"), _ZONE)
    match kind := schema["type"]:
        case "date":
            return f"{_DATE}(?:[Tt _]{_MIDNIGHT}{zone})?", True
        case "time":
            return _TIME + zone, True
        case "datetime":
            return f"{_DATE}(?:[Tt _]{_TIME}{zone}){'' if zone == _ZONE else '?'}", True
        case "uuid":
            return _uuid(schema.get("version")), True
        case "url" | "multi-host-url":
            return _url(schema), False
        case _ if kind in _NUMBERS:
            unbounded = schema.get("allow_inf_nan", schema.get("config", {}).get("allow_inf_nan", kind == "float"))
            words = f"|[+-]?(?:{_UNBOUNDED})" if unbounded and kind != "fraction" else ""
            return outline(_NUMBERS[kind] + words, python=True).pattern, False
    return _EXACT.get(kind) or _LOOSE.get(kind, ""), kind in _EXACT


def _uuid(version: int | None) -> str:
    marked = [f"{version}{HEX}{{3}}", f"[89abAB]{HEX}{{3}}"] if version else [f"{HEX}{{4}}"] * 2
    groups = [f"{HEX}{{8}}", f"{HEX}{{4}}", *marked, f"{HEX}{{12}}"]
    dashed = "-".join(groups)
    return rf"{''.join(groups)}|(?:urn:uuid:)?{dashed}|\{{{dashed}\}}"


def _url(schema: Mapping[str, Any]) -> str:
    names = schema.get("allowed_schemes") or ()
    spelled = (
        "".join(f"[{char.lower()}{char.upper()}]" if char.isalpha() else f"[{char}]" for char in n) for n in names
    )
    scheme = f"(?:{'|'.join(spelled)})" if names else "[A-Za-z][A-Za-z0-9+.-]*"
    if names and _WEB_SCHEMES.issuperset(names):
        return rf"{scheme}://[^\x00-\x20/?#]+(?:[/?#]{_LINE}*)?"
    return f"{scheme}://{_LINE}+" if schema.get("host_required") else f"{scheme}:{_LINE}*"
