"""The text that is likely to come next: keys in the schema's order, laid out as the model has laid out the rest."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain, islice
from json.encoder import encode_basestring
from typing import TYPE_CHECKING

from rabbet._json.scanner import Frame
from rabbet._schemas.shapes import Shape

if TYPE_CHECKING:
    from rabbet._schemas.guards.tracker import Tracker

_DEPTH = 3  # of containers that are opened ahead
_PLAIN_KEY = re.compile(r"\w*", re.ASCII)


def likely(at: "Tracker") -> bytes:
    frame = at.frame
    if at.lexeme == "key" and frame:
        begun = at.begun()
        key = None if begun is None else _next_key(frame, begun)
        return b"" if key is None else _member(at, frame.context, frame.lead, key)[1 + len(_quoted(begun or "")) - 2 :]
    if at.lexeme == "string":
        begun = at.begun() if at.shape.words and not at.shape.texts else None
        words = [] if begun is None else list(islice(_with_prefix(at.shape.words, begun), 2))
        return _quoted(words[0])[len(_quoted(begun or "")) - 1 :] + _after_member(at, frame) if len(words) == 1 else b""
    if at.lexeme == "literal":
        return at.rest + _after_member(at, frame)
    text = b"" if at.lexeme else _between(at)
    return text[len(at.gap) :] if text.startswith(at.gap) else text.lstrip()


def certain(at: "Tracker") -> bytes:
    """The rest of a key that can only be one. No model escapes letters or digits."""
    frame = at.frame
    if not (at.lexeme == "key" and frame and frame.context.closed) or (begun := at.begun()) is None:
        return b""
    keys = list(islice(unwritten_keys(frame, begun), 2))
    return keys[0][len(begun) :].encode() + b'":' if len(keys) == 1 and _PLAIN_KEY.fullmatch(keys[0]) else b""


def unwritten_keys(frame: Frame[Shape], begun: str) -> Iterator[str]:
    """The named keys with this prefix that the object lacks. The next two in order come first, to spare a search."""
    shape = frame.context
    start = shape.places.get(frame.step, -1) + 1
    following = [key for key in shape.order[start : start + 2] if key.startswith(begun)]
    others = (key for key in _with_prefix(shape.sorted_keys, begun) if key not in following)
    return (key for key in chain(following, others) if not (frame.keys and key in frame.keys))


def _with_prefix(words: list[str], begun: str) -> Iterator[str]:
    """Those of the sorted words that have the prefix."""
    for index in range(bisect_left(words, begun), len(words)):
        if not words[index].startswith(begun):
            return
        yield words[index]


def _between(at: "Tracker") -> bytes:
    """What comes between keys and scalars, from before the whitespace that has just been written."""
    frame = at.frame
    if not frame:
        return _opening(at, at.shape, b"", 0) if at.expects == "value" else b""
    if at.expects == "delimiter":
        return _closing(at, frame) if at.gap else _after_member(at, frame)  # no model puts a space before a comma
    if at.expects == "colon" or (at.expects == "value" and frame.keys):
        return b":" * (at.expects == "colon") + at.after_colon + _opening(at, at.shape, frame.lead or b"", 0)
    lead = (
        _inner_lead(at, frame.parent.lead if frame.parent else b"") if frame.lead is None else _after_comma(at, frame)
    )
    if frame.lead is None and not (frame.parent or at.gap) and frame.keys:
        lead = b"\n" + at.indent  # or the token with the brace would have had the quote too
    elif frame.lead is None and not lead.startswith(at.gap):
        lead = at.gap + _rest_of_indent(at)
    if at.expects == "key":
        key = _next_key(frame, "")
        return b"" if key is None else lead + _member(at, frame.context, frame.lead or lead, key)
    return lead + _opening(at, at.shape, lead, 0) if at.expects == "value" else b""


def _rest_of_indent(at: "Tracker") -> bytes:
    """Indents are even, and tokenizers leave the last space of one to the token after it."""
    _, line_break, begun = at.gap.rpartition(b"\n")
    return b"" if not line_break or b"\t" in begun else b" " * (len(begun) % 2) if begun else at.indent


def _after_member(at: "Tracker", frame: Frame[Shape] | None) -> bytes:
    """What follows a member. In an array nothing is predicted, since its length is unknown."""
    if not (frame and frame.keys):
        return b""
    if (key := _next_key(frame, "", optional_before=False)) is not None:
        return b"," + _after_comma(at, frame) + _member(at, frame.context, frame.lead, key)
    return _closing(at, frame) if frame.context.closed else b""


def _closing(at: "Tracker", frame: Frame[Shape]) -> bytes:
    outer = frame.parent and frame.parent.lead
    closing = (outer if outer and b"\n" in outer else b"\n") if b"\n" in (frame.lead or b"") else frame.lead or b""
    return closing + (b"}" if frame.keys else b"]") + _after_member(at, frame.parent)


def _member(at: "Tracker", shape: Shape, lead: bytes | None, key: str, depth: int = 0) -> bytes:
    return _quoted(key) + b":" + at.after_colon + _opening(at, shape.member(key), lead or b"", depth)


def _opening(at: "Tracker", shape: Shape, outer: bytes, depth: int) -> bytes:
    """How a value begins, unless it is null."""
    kinds = shape.kinds - {"null"}
    if kinds == {"string"}:
        return b'"'
    lead = _inner_lead(at, outer)
    if kinds == {"array"}:
        item = _opening(at, shape.item(0), lead, depth + 1) if depth < _DEPTH else b""
        return b"[" + (lead + item if item else b"")
    if kinds != {"object"}:
        return b""
    first = next(iter(shape.keys), None) if depth < _DEPTH else None
    return b"{" + (b"" if first is None else lead + _member(at, shape, lead, first, depth + 1))


def _next_key(frame: Frame[Shape], begun: str, *, optional_before: bool = True) -> str | None:
    """The first key after the latest one in the schema's order, or else one that was skipped."""
    shape, written = frame.context, frame.keys or ()
    start = shape.places.get(frame.step, -1) + 1
    if begun:
        fitting = unwritten_keys(frame, begun)
        if (first := next(fitting, None)) is None or shape.places[first] == start:
            return first
        return min([first, *islice(fitting, 64)], key=lambda key: (shape.places[key] < start, shape.places[key]))
    later = (shape.order[index] for index in range(start, len(shape.order)))
    earlier = shape.order if optional_before else shape.required
    return next(
        (key for key in chain(later, earlier) if key not in written and shape.go_together(frame.step, key)), None
    )


def _inner_lead(at: "Tracker", outer: bytes | None) -> bytes:
    """The whitespace before a container's first member, given that of the container around it."""
    return outer + at.indent if outer and b"\n" in outer else b""


def _after_comma(at: "Tracker", frame: Frame[Shape]) -> bytes:
    return frame.lead if frame.lead and b"\n" in frame.lead else at.after_colon


def _quoted(text: str) -> bytes:
    return encode_basestring(text).encode()
