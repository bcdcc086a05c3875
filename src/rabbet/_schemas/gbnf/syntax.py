"""GBNF's syntax, within the limits of llama.cpp's loader and of llguidance's converter."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from rabbet._schemas.graph.node import reachable
from rabbet._schemas.regex import LAST, Ranges, invert

_STRIDE = 1000  # llama.cpp refuses a least count over 2000, and silently drops such a greatest count
_MAX_NESTING = 8
_SHORT = 200  # llama.cpp refuses to repeat a group that brings in many rules
_REFERENCE = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|([a-z][a-z0-9-]*)')


@dataclass(frozen=True)
class Expression:
    text: str
    form: Literal["atom", "repeat", "sequence", "choice"] = "atom"
    nesting: int = 0


EMPTY = Expression("")
NEVER = Expression("nothing")
# llama.cpp matches no NUL, but lets bytes beyond Unicode into the empty class. llguidance sees that the class is empty.
_NOTHING = rf"[\x00] [^\x00-{chr(LAST)}]"


def literal(text: str) -> Expression:
    return Expression('"' + "".join("\\" + c if c in '"\\' else _visible(c) for c in text) + '"') if text else EMPTY


def one_of(ranges: Ranges) -> Expression:
    if not ranges:
        return NEVER
    if ranges[0][0] == ranges[-1][1]:
        return literal(chr(ranges[0][0]))
    # Where a class excludes one character beyond ASCII, llama.cpp refuses the first bytes of its neighbours too.
    negated = ranges[-1][0] <= 0x80 and ranges[-1][1] == LAST and ranges[0][0] > 0
    spans = (
        _in_class(low) + (f"-{_in_class(high)}" if high > low else "")
        for low, high in (invert(ranges) if negated else ranges)
    )
    return Expression(f"[{'^' * negated}{''.join(spans)}]")


def sequence(*items: Expression) -> Expression:
    parts = [item for item in items if item != EMPTY]
    if NEVER in parts or len(parts) < 2:
        return NEVER if NEVER in parts else parts[0] if parts else EMPTY
    parts = [_grouped(part) if part.form == "choice" else part for part in parts]
    return Expression(" ".join(part.text for part in parts), "sequence", max(part.nesting for part in parts))


class Grammar:
    """The rules of one grammar, and the operators that may have to add one."""

    def __init__(self) -> None:
        self._bodies = {"root": "", "start": "", NEVER.text: _NOTHING}  # llguidance renames `root` to `start`
        self._names: dict[str, Expression] = {}
        self._uses: Counter[str] = Counter()

    def reserve(self, hint: str) -> Expression:
        stem = "-".join(re.findall("[a-z][a-z0-9]*", hint[:60].lower())) or "part"
        self._uses[stem] += 1
        name = stem if stem not in self._bodies else f"{stem}-{self._uses[stem]}"
        self._bodies[name] = ""
        return Expression(name)

    def define(self, name: Expression, body: Expression) -> None:
        self._bodies[name.text] = body.text

    def name(self, hint: str, body: Expression) -> Expression:
        if body.form == "atom":
            return body
        if body.text not in self._names:
            self._names[body.text] = self.reserve(hint)
            self.define(self._names[body.text], body)
        return self._names[body.text]

    def choice(self, *items: Expression) -> Expression:
        options = [item for item in dict.fromkeys(items) if item not in (NEVER, EMPTY)]
        if len(options) > 1:
            text = " | ".join(option.text for option in options)
            either = self._shallow(Expression(text, "choice", max(option.nesting for option in options)))
        else:
            either = options[0] if options else NEVER
        return self.optional(either) if EMPTY in items else either

    def optional(self, item: Expression) -> Expression:
        return self.repeat(item, 0, 1)

    def repeat(self, item: Expression, least: int = 0, most: int | None = None) -> Expression:
        """Without `most`, `item` must not match the empty text: llama.cpp calls that left recursion."""
        if most is not None and most < least:
            return NEVER
        if most == 0 or item in (EMPTY, NEVER):
            return item if least else EMPTY
        if least == most == 1:
            return item
        if max(least, most or 0) > _STRIDE:
            return self._repeat_in_strides(self.name("part", item), least, most)
        count = f"{{{least}}}" if least == most else f"{{{least},{most or ''}}}"
        suffix = {(0, 1): "?", (0, None): "*", (1, None): "+"}.get((least, most), count)
        # llguidance's converter drops the brackets of `(x+)?`, and then cannot read it.
        if suffix == count or item.form == "repeat" or len(item.text) > _SHORT or re.search(r"\{\d", item.text):
            item = self.name("part", item)
        atom = item if item.form == "atom" else _grouped(item)
        return self._shallow(Expression(atom.text + suffix, "repeat", atom.nesting))

    def text(self, root: Expression) -> str:
        """The rules that `root` leads to, in the order in which they are met."""
        self.define(Expression("root"), root)
        order = reachable(["root"], lambda name: filter(None, _REFERENCE.findall(self._bodies[name])))
        return "".join(f"{name} ::= {self._bodies[name]}\n" for name in order)

    def _shallow(self, item: Expression) -> Expression:
        return self.name("part", item) if item.nesting >= _MAX_NESTING else item

    def _repeat_in_strides(self, item: Expression, least: int, most: int | None) -> Expression:
        stride = self.name("thousand", self.repeat(item, _STRIDE, _STRIDE))

        def exactly(count: int) -> Expression:
            strides, rest = divmod(count, _STRIDE)
            return sequence(self.repeat(stride, strides, strides), self.repeat(item, rest, rest))

        if most is None:
            return sequence(exactly(least), self.repeat(item))
        strides, rest = divmod(most - least, _STRIDE)
        fewer = sequence(self.repeat(stride, 0, strides - 1), self.repeat(item, 0, _STRIDE - 1))
        last = sequence(exactly(strides * _STRIDE), self.repeat(item, 0, rest))
        return sequence(exactly(least), self.choice(fewer, last))


def _grouped(item: Expression) -> Expression:
    return Expression(f"({item.text})", "atom", item.nesting + 1)


def _in_class(code: int) -> str:
    return rf"\x{code:02x}" if chr(code) in '\\[]^-&~/" ' else _visible(chr(code))


def _visible(character: str) -> str:
    """llguidance garbles an escape with leading zeros, so the characters that need one stay as they are."""
    code = ord(character)
    if character.isprintable() or 0x100 <= code < 0x1000 or code > 0xFFFF:
        return character
    return rf"\x{code:02x}" if code < 0x100 else rf"\u{code:04x}"
