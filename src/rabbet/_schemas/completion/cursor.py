"""Where a JSON text has got to. It has passed a grammar, so nothing is checked here."""

import json
import re
from typing import Literal, NamedTuple

_LEXEME = re.compile(rb'\s|[\[\]{},:]|"(?:[^"\\]++|\\.)*+"|true|false|null|[-+.\deE]++(?=.)')

Path = tuple[str | int, ...]


class Frame(NamedTuple):
    """An open array or object."""

    outer: "Frame | None"
    start: int
    path: Path
    step: str | int  # the latest key, or the index of the item in hand
    keys: "Keys | None" = None

    @property
    def is_array(self) -> bool:
        return isinstance(self.step, int)

    def names(self) -> set[str]:
        names, keys = set(), self.keys
        while keys:
            names.add(keys.latest)
            keys = keys.earlier
        return names


class Keys(NamedTuple):
    latest: str
    earlier: "Keys | None"


class Cursor(NamedTuple):
    expects: Literal["value", "key", "colon", "delimiter"] = "value"
    frame: Frame | None = None
    offset: int = 0  # of `begun`
    begun: bytes = b""  # a key or scalar that is not finished
    previous: bytes = b""  # the first byte of the lexeme before

    @property
    def path(self) -> Path:
        """Of the value in hand, or between values of their container."""
        if not self.frame:
            return ()
        return (*self.frame.path, self.frame.step) if self.expects == "value" else self.frame.path

    def after(self, text: bytes) -> "Cursor":
        expects, frame, offset, begun, previous = self
        text, at = begun + text, 0
        while found := _LEXEME.match(text, at):
            previous = text[at : at + 1]
            if previous in b"[{":
                path = (*frame.path, frame.step) if frame else ()
                frame = Frame(frame, offset + at, path, 0 if previous == b"[" else "")
                expects = "value" if frame.is_array else "key"
            elif frame and previous in b"]}":
                expects, frame = "delimiter", frame.outer
            elif frame and previous == b"," and isinstance(frame.step, int):
                expects, frame = "value", frame._replace(step=frame.step + 1)
            elif previous in b",:":
                expects = "key" if previous == b"," else "value"
            elif frame and previous == b'"' and expects == "key":
                key = json.loads(found[0].decode(errors="replace"))
                expects, frame = "colon", frame._replace(step=key, keys=Keys(key, frame.keys))
            elif not previous.isspace():
                expects = "delimiter"
            at = found.end()
        return Cursor(expects, frame, offset + at, text[at:], previous)
