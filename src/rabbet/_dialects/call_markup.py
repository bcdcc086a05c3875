"""Regexes that find the markup of a call in text, for `tool_choice="none"`.

A model that is kept from a call's opener may write the rest of it, so a match may begin anywhere up to the tool's name.
A tag by itself is no match, since prose may mention one.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rabbet._core.vocabulary import Special, Vocabulary
from rabbet._dialects.dialect import FIELD, NAME, TAG, Calls, atoms, first_atom
from rabbet._dialects.layout import Layout

# No UTF-8 text holds these bytes. One follows the text of a special token that opens a call, and one is an end token.
OPENS, ENDS = b"\xfe", b"\xff"
_GAP = rb"(?:[\s\xfe]|\\[nrt]){0,40}"


class _Pattern(NamedTuple):
    whole: bytes
    begun: bytes  # also matches a prefix at the end of the text, since `re` has no partial matching


@dataclass(frozen=True, eq=False)
class CallMarkup:
    whole: re.Pattern[bytes]
    begun: re.Pattern[bytes]  # matches an end of the text that may become whole
    initials: frozenset[str]  # the characters that a call's markup may begin with


def opening_tokens(vocabulary: Vocabulary, layout: Layout) -> dict[Special, str]:
    """The special tokens that can only begin a call in prose, each with the text that comes before it."""
    ends, found = "".join(layout.dialect.ends), dict[Special, str]()
    for trigger in () if layout.dialect.texts else layout.triggers:
        token = next((piece for piece in vocabulary.parse(trigger.markup) if isinstance(piece, Special)), None)
        if token and token.text not in ends:
            found[token] = trigger.markup.partition(token.text)[0]
    return found


def call_markup(vocabulary: Vocabulary, layout: Layout, *, in_json: bool = False, first: bool = False) -> CallMarkup:
    """`in_json` finds it only inside strings. With `first`, an end of the turn before any text also matches."""
    builder = _Patterns(in_json=in_json)
    patterns = [*builder.named(layout), *builder.unnamed(layout)]
    for token, lead in opening_tokens(vocabulary, layout).items():
        patterns += [_literal(text.encode() + OPENS) for text in (lead + token.text, token.text)]
    if first:
        marks = filter(None, [*layout.dialect.ends, *(text.closer for text in layout.dialect.texts)])
        ends = [ENDS, *((tag[0] if (tag := TAG.match(mark)) else mark).encode() for mark in marks)]
        patterns.append(_concat([_Pattern(*[rb"\A\s*(?=\S)"] * 2), _union(map(_literal, ends))]))
    whole, begun = _union(patterns)
    return CallMarkup(re.compile(whole), re.compile(rb"(?=(?s:.))%b\Z" % begun), frozenset(builder.initials))


class _Patterns:
    def __init__(self, *, in_json: bool) -> None:
        self.initials: set[str] = set()
        self._quote = '\\"' if in_json else '"'

    def named(self, layout: Layout) -> Iterator[_Pattern]:
        """What stands around a declared name. The less of it comes before, the more must follow."""
        names = _union(_literal(tool.name.encode()) for tool in layout.tools)
        syntaxes = {repr(trigger.calls): trigger.calls for trigger in layout.triggers}.values()
        starts = list(dict.fromkeys(start for calls in syntaxes for start in _starts(calls)))
        follows = list(dict.fromkeys(after for calls in syntaxes for after in _follows(calls)))
        tagged, plain = [s for s in starts if _has_tag(s)], [s for s in starts if not _has_tag(s)]
        for before, after in ((tagged, [first_atom(after) for after in follows]), (plain, follows)):
            if before and after:
                yield _gapped([_union(map(self._start, before)), names, _union(map(self._spaced, after))])
        if alone := [after for after in follows if TAG.search(after) or not starts]:
            self.initials.update(tool.name[0] for tool in layout.tools)
            yield _gapped([_concat([_WORD_START, names]), _union(map(self._spaced, alone))])

    def unnamed(self, layout: Layout) -> Iterator[_Pattern]:
        """What begins a call whatever its name, since a model may make one up."""
        for trigger in layout.triggers:
            opener = trigger.calls.opener.strip()
            if trigger.is_tag:
                tag, rest = self._start(trigger.markup), opener.removeprefix(trigger.markup)
                yield _concat([tag, _union([_literal(b"\n"), _literal(b"\\n")])])
                yield (
                    _gapped([tag, self._spaced(first_atom(rest))]) if rest else _concat([tag, _one_of(rb"[A-Za-z]")])
                )
            elif not trigger.tool or (TAG.search(opener) and not TAG.fullmatch(opener)):
                yield self._start(opener)

    def _start(self, markup: str) -> _Pattern:
        self.initials.add(markup[0])
        return _concat([*([_WORD_START] if markup[0].isalnum() else []), self._spaced(markup)])

    def _spaced(self, markup: str) -> _Pattern:
        """With any whitespace between its parts."""
        parts = (atom for atom in atoms(markup) if not atom.isspace())
        return _gapped([_ID if FIELD.fullmatch(a) else _literal(a.replace('"', self._quote).encode()) for a in parts])


def _starts(calls: Calls) -> Iterator[str]:
    """The markup before the name, from each of its words, tags and brackets on."""
    parts = atoms((calls.opener + calls.header).partition(NAME)[0].strip())
    for index, part in enumerate(parts):
        if not index or part[0].isalpha() or part[0] in "<[{":
            yield (start := "".join(parts[index:]))
            if part in "[{":
                yield from (fence + start for fence in ("```json", "```"))


def _follows(calls: Calls) -> Iterator[str]:
    """The markup from the name into the arguments."""
    after = calls.header.partition(NAME)[2]
    for start in (calls.arguments.fence + "<",) if calls.arguments.notation == "elements" else _openings(calls):
        if (after + start).strip():
            yield after + start


def _openings(calls: Calls) -> list[str]:
    return [first_atom(mark) for mark in (calls.arguments.opener, calls.arguments.empty)]


def _has_tag(markup: str) -> bool:
    return "<" in markup or bool(TAG.search(markup))


def _one_of(characters: bytes) -> _Pattern:
    return _Pattern(characters, rb"(?:%b|\Z)" % characters)


def _literal(text: bytes) -> _Pattern:
    return _concat([_one_of(re.escape(bytes([byte]))) for byte in text])


def _concat(parts: Sequence[_Pattern], between: _Pattern | None = None) -> _Pattern:
    whole, begun = between or (b"", b"")
    return _Pattern(whole.join(part.whole for part in parts), begun.join(part.begun for part in parts))


def _gapped(parts: Sequence[_Pattern]) -> _Pattern:
    return _concat(parts, _Pattern(_GAP + b"+", _GAP + rb"+(?:\\\Z)?"))


def _union(options: Iterable[_Pattern]) -> _Pattern:
    either = _concat(list(dict.fromkeys(options)), _Pattern(b"|", b"|"))
    return _Pattern(*(rb"(?:%b)" % (each or b"(?!)") for each in either))


_WORD_START = _Pattern(rb"(?<!\w)", rb"(?<!\w)")
_ID = _one_of(rb"[\w./:@-]{1,128}")
