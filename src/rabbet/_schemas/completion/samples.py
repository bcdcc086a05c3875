"""Strings that are likely to match a pattern or a format, even a pattern that `regex.parse` gives up on."""

import re
import string
from typing import NamedTuple

from rabbet._core.salt import salted_cache
from rabbet._schemas.formats import matches

LONGEST = 1 << 14  # characters
FORMATS = {
    "date": ["2000-01-01"],
    "time": ["00:00:00Z", "00:00:00+00:00"],
    "date-time": ["2000-01-01T00:00:00Z", "2000-01-01T00:00:00+00:00"],
    "duration": ["P0D", "PT0S", "PT0M"],
    **dict.fromkeys(["email", "idn-email"], ("a@a.aa", "a@[0.0.0.0]")),
    **dict.fromkeys(["hostname", "idn-hostname"], ("a", "a.aa")),
    "ipv4": ["0.0.0.0"],
    "ipv6": ["::", "0:0:0:0:0:0:0:0", "::0.0.0.0"],
    **dict.fromkeys(["uri", "iri", "uri-reference", "iri-reference"], ("a:", "a:%00", "http://a.aa", "a://a@a")),
    "uri-template": ["{a}", "%00"],
    "uuid": ["00000000-0000-0000-0000-000000000000"],
    "json-pointer": ["/~0"],
    "relative-json-pointer": ["0", "0/~0"],
}

_PART = re.compile(
    r"\\[pPu]\{[^}]*\}|\\u\w{4}|\\x\w\w|\\c\w|\\k<\w+>|\\.|\[(?:\\.|[^\]\\])*\]"
    r"|\((?:\?(?:<?[=!]|P?<\w+>|[a-z]*:))?|(?:[*+?]|\{\d+,?\d*\})\??|.",
    re.DOTALL,
)
_REPEAT = re.compile(r"([*+?])\??|\{(\d+)(,?)(\d*)\}\??")
_LIKELY = "a0A" + string.ascii_letters + string.digits + "-_." + string.punctuation + " \t\n\réΩЖ中😀"


class _Piece(NamedTuple):
    body: "str | list[list[_Piece]]"  # the characters to choose from, or a group's alternatives
    least: int = 1
    most: int = 1
    looks_ahead: bool = False


@salted_cache(1024)
def pattern_samples(pattern: str, length: int) -> tuple[str, ...]:
    """The shortest first, as far as can be told. The later ones pass through more of the pattern."""
    try:
        whole = _Piece(_alternatives(_PART.findall(pattern)[::-1]))
        styles = [(0, 0), (0, 1), (1, 0), (1, 1), (2, 1), (3, 1), (0, 4)]
        samples = [_Sampler(choice, extra, LONGEST).write(whole) for choice, extra in styles]
        stretched = [
            _Sampler(choice, LONGEST, length - len(sample)).write(whole)
            for choice, sample in ((0, samples[0]), (1, samples[2]))
            if len(sample) < length
        ]
    except RecursionError:
        return ()
    return tuple(dict.fromkeys([*stretched, *samples]))


class _Sampler:
    """Takes the same alternative everywhere, and up to `extra` repeats more than needed, until `room` is used up."""

    def __init__(self, choice: int, extra: int, room: int) -> None:
        self._choice, self._extra, self._room = choice, extra, room

    def write(self, piece: _Piece) -> str:
        text = ""
        for count in range(min(piece.most, piece.least + self._extra, LONGEST)):
            room = self._room
            if len(text) > LONGEST or (count >= piece.least and room <= 0) or not (more := self._once(piece.body)):
                break
            text += more
            if count >= piece.least:
                self._room = room - len(more)
        return text

    def _once(self, body: str | list[list[_Piece]]) -> str:
        if isinstance(body, str):
            return body and body[self._choice % len(body)]
        pieces = body[self._choice % len(body)]
        # What a lookahead asks for is written in some samples, since the rest may not supply it.
        return "".join(self.write(piece) for piece in pieces if not piece.looks_ahead or self._choice % 2)


def _alternatives(parts: list[str]) -> list[list[_Piece]]:
    """Takes a group's parts off the end of the list."""
    alternatives: list[list[_Piece]] = [[]]
    while parts and (part := parts.pop()) != ")":
        pieces = alternatives[-1]
        if part == "|":
            alternatives.append([])
        elif part[0] == "(":
            group = _alternatives(parts)
            pieces.append(_Piece("" if part[-1] == "!" else group, looks_ahead=part[-1] == "="))
        elif pieces and (repeat := _REPEAT.fullmatch(part)):
            least, most = _counts(*repeat.groups())
            pieces[-1] = pieces[-1]._replace(least=least, most=most)
        else:
            pieces.append(_Piece(_characters(part)))
    return sorted(alternatives, key=_least_length)


def _counts(sign: str | None, least: str, comma: str, most: str) -> tuple[int, int]:
    if sign:
        return int(sign == "+"), 1 if sign == "?" else LONGEST
    return int(least), int(most or (LONGEST if comma else least))


def _least_length(pieces: list[_Piece]) -> int:
    return sum(
        piece.least * (bool(piece.body) if isinstance(piece.body, str) else _least_length(piece.body[0]))
        for piece in pieces
    )


@salted_cache(1024)
def _characters(atom: str) -> str:
    """A few characters that the atom matches. An anchor has none."""
    if atom in ("^", "$", r"\b", r"\B"):
        return ""
    if atom != "." and (len(atom) == 1 or (len(atom) == 2 and not atom[1].isalnum())):
        return atom[-1]
    named = "".join(chr(int(code, 16)) for code in re.findall(r"\\[ux]\{?([\da-fA-F]{2,4})", atom))
    candidates = dict.fromkeys((_LIKELY + atom + named).encode(errors="ignore").decode())
    try:
        return "".join(each for each in candidates if matches(f"^{atom}$", each))[:4]
    except ValueError:  # it is no regex by itself, as a backreference is not
        return ""
