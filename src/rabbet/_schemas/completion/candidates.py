"""Candidates for the next step of a completion, the best first. Each ends a key or scalar, or is punctuation."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, product

from rabbet._json.scanner import Frame, Path, Scanner
from rabbet._json.strings import ends_inside_character
from rabbet._json.values import Kind
from rabbet._schemas.completion.hints import Hints, to_json
from rabbet._schemas.completion.probe import Probe
from rabbet._schemas.quotes.passages import Passages
from rabbet._schemas.shapes import Shape

_DIGITS = [b"%d" % digit for digit in range(10)]
_PLAIN = b"a0A1bcdefghijklmnopqrstuvwxyz23456789BCDEFGHIJKLMNOPQRSTUVWXYZ"
_SEPARATORS = b".:@/-_"
_WORDS = (b"null", b"true", b"false")
_LONGEST_WALK = 80  # bytes
_MAX_PASSAGES = 1000


class Cursor(Scanner[Path]):
    """The position in the text as the grammar reads it, with no near miss repaired. A frame's context is its path."""

    begun = b""  # the open key or scalar, as it is written
    last = b""  # the last byte

    @property
    def begun_at(self) -> int:
        return self.offset - len(self.begun)

    @property
    def path(self) -> Path:
        """Of the value that is open or next. Between values, of their container."""
        if not self.frame:
            return ()
        return (*self.frame.context, self.frame.step) if self.expects == "value" else self.frame.context

    def after(self, text: bytes) -> "Cursor":
        after = self.copy()
        after.scan(text)
        after.begun = (self.begun + text)[after.start - self.begun_at :] if after.lexeme else b""
        after.last = text[-1:] or self.last
        return after

    def _on_open(self, kind: Kind) -> Path:
        return (*self.frame.context, self.frame.step) if self.frame else ()


class Candidates:
    """Its iterators ask the probe as they go, so it must be at the cursor's text whenever one is advanced."""

    def __init__(self, probe: Probe, hints: Callable[[Path], Hints], passages: Passages | None) -> None:
        self._passages = passages
        self._probe = probe
        self._hints = hints

    def at(self, cursor: Cursor, shape: Shape) -> Iterator[bytes]:
        frame = cursor.frame
        if not cursor.begun and cursor.last in (b",", b":"):
            return iter([b" "])
        if cursor.expects == "colon":
            return iter([b": "])
        if cursor.expects == "delimiter":
            return self._allowed(_delimiters(frame))
        empty = self._allowed(_delimiters(frame)[:1] if not cursor.begun and cursor.last in (b"[", b"{") else [])
        hints = self._hints(cursor.path)
        if frame and cursor.expects == "key":
            return _unique(chain(empty, (key + b": " for key in self._keys(cursor.begun, frame, hints))))
        quotes = self._quotes(cursor.begun, hints) if shape.only_quotes and "null" not in shape.kinds else ()
        return _unique(chain(empty, quotes, self._values(cursor.begun, frame, hints)))

    def may_lack_members(self, frame: Frame[Path]) -> bool:
        hints = self._hints(frame.context)
        return frame.keys.size < hints.most_keys if frame.keys else int(frame.step) + 1 < hints.most_items

    def _keys(self, begun: bytes, frame: Frame[Path], hints: Hints) -> Iterator[bytes]:
        present = set(map(str, frame.keys.items() if frame.keys else ()))

        def absent(names: list[tuple[str, bytes]]) -> Iterator[bytes]:
            return self._allowed(_rests(begun, (text for name, text in names if name not in present)))

        yield from absent(hints.needed_by(present))
        yield from absent(hints.required)
        yield from absent(hints.optional)
        yield from self._allowed(_rests(begun, hints.for_keys.constants))
        taken = {name.encode(errors="replace") for name in present}
        yield from (rest for rest in self._strings(begun, hints.for_keys) if (begun + rest)[1:-1] not in taken)

    def _values(self, begun: bytes, frame: Frame[Path] | None, hints: Hints) -> Iterator[bytes]:
        if not begun:
            yield from self._numbers([b"0"], frame)
            yield from self._allowed([b'""', b"[]", b"{}"])
        elif begun[0] in b"-0123456789":
            yield from self._numbers([b""], frame)
        for rest in _rests(begun, chain(hints.constants, _WORDS)):
            is_number = (begun + rest)[0] in b"-0123456789"
            yield from self._numbers([rest], frame) if is_number else self._allowed([rest])
        if begun[0] in b"-0123456789" if begun else any(map(self._probe.allows, [b"-", *_DIGITS])):
            near, further = _rests(begun, hints.numbers), _rests(begun, hints.further_numbers())
            yield from self._numbers(chain(near, _DIGITS, further, self._digits(begun)), frame)
        if begun[:1] in b'"':
            yield from self._strings(begun, hints)
        if not begun:
            yield from self._allowed(hints.brackets)

    def _quotes(self, begun: bytes, hints: Hints) -> Iterator[bytes]:
        """The quote as far as it has got, or else the shortest passages that begin a word."""
        yield from self._allowed([b'"' if begun else b'""'])
        least, texts = max([1, *hints.lengths]), self._passages.texts if self._passages else ()
        found = (
            text[word.start() : end]
            for text in reversed(texts)
            for word in re.finditer(r"\S+", text)
            for end in (word.start() + least, word.end())
        )
        yield from self._allowed(_rests(begun, map(to_json, islice(found, _MAX_PASSAGES))))

    def _numbers(self, rests: Iterable[bytes], frame: Frame[Path] | None) -> Iterator[bytes]:
        """Only what follows a number shows that it is whole, so that is part of the candidate."""
        for rest in self._allowed(rests):
            if frame:
                yield from self._allowed(rest + delimiter for delimiter in _delimiters(frame))
            elif self._probe.allows_end(rest):
                yield rest

    def _digits(self, begun: bytes) -> Iterator[bytes]:
        yield from (b".5", b"-1") if begun else (b"0.5", b"-1")
        yield from map(b"".join, product(self._allowed(_DIGITS), _DIGITS))
        for first in islice(self._allowed([*_DIGITS, b".", b"-"]), 3):
            yield from (first + digit * count for count in range(2, 20) for digit in (b"0", b"9"))

    def _strings(self, begun: bytes, hints: Hints) -> Iterator[bytes]:
        opening = b"" if begun else b'"'
        if not self._probe.allows(opening):
            return
        lead = opening + self._finish_character(begun)
        if ends_inside_character(begun + lead):
            return
        yield from self._allowed([lead + b'"'])
        samples = hints.strings
        if begun:
            yield from self._allowed(_rests(begun[1:], samples))
            written = len(json.loads((begun + lead + b'"').decode(errors="replace"))) if hints.lengths else 0
            missing = [length - written for length in hints.lengths if length > written]
            yield from self._allowed(lead + sample[-count - 1 :] for count in missing for sample in samples)
            yield from self._allowed(lead + suffix for suffix in _suffixes(samples))
        else:
            yield from self._allowed(lead + sample for sample in samples)
        # Other strings of the same kind, for items and keys that must differ.
        fitting = next((sample for sample in [b'"', *samples] if self._probe.allows(lead + sample)), None)
        if fitting:
            yield from self._allowed(lead + varied for varied in _variations(fitting))
        yield from self._walk(lead, samples)

    def _finish_character(self, begun: bytes) -> bytes:
        rest = b""
        while ends_inside_character(begun + rest) and (allowed := self._probe.next_bytes(rest)):
            rest += b'"' if b'"' in allowed else allowed[:1]
        return rest

    def _walk(self, text: bytes, samples: list[bytes]) -> Iterator[bytes]:
        """Follows the grammar alone. Where it offers the same bytes again, another is tried, to get out of loops."""
        visits: Counter[bytes] = Counter()
        ends = list(islice(_suffixes(samples[:2]), 40))
        for step in range(_LONGEST_WALK):
            allowed = self._probe.next_bytes(text).replace(b'"', b"").replace(b"\\", b"")
            if not allowed:
                return
            ranked = sorted(allowed, key=_rank)
            separators = [byte for byte in ranked if byte in _SEPARATORS or byte not in _PLAIN][:6]
            choices = [ranked[0], *separators]
            text += bytes([choices[visits[allowed] % len(choices)]])
            visits[allowed] += 1
            for end in self._allowed(text + end for end in [b'"', *(ends if step < 3 else ())]):
                yield end
                return

    def _allowed(self, texts: Iterable[bytes]) -> Iterator[bytes]:
        return filter(self._probe.allows, texts)


def _delimiters(frame: Frame[Path] | None) -> list[bytes]:
    return [b"]" if frame.keys is None else b"}", b", "] if frame else []


def _rests(begun: bytes, texts: Iterable[bytes]) -> Iterator[bytes]:
    return (text[len(begun) :] for text in texts if text.startswith(begun))


def _suffixes(samples: list[bytes]) -> Iterator[bytes]:
    """The shortest first, each with its closing quote."""
    longest = max(map(len, samples), default=0)
    suffixes = (sample[-length:] for length in range(2, longest + 1) for sample in samples if length <= len(sample))
    return _unique(suffix for suffix in suffixes if suffix[0] != ord('"'))


def _variations(sample: bytes) -> Iterator[bytes]:
    body = sample[:-1]
    for before, after in ((body[:-1], b""), (b"", body[1:]), (body, b"")):
        yield from (before + bytes([byte]) + after + b'"' for byte in _PLAIN)


def _rank(byte: int) -> int:
    place = (_PLAIN + _SEPARATORS).find(byte)
    return place if place >= 0 else 256 + byte


def _unique(texts: Iterable[bytes]) -> Iterator[bytes]:
    seen = set()
    for text in texts:
        if text not in seen:
            seen.add(text)
            yield text
