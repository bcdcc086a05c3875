"""The characters of a JSON string, in bytes that may be cut inside an escape or a UTF-8 sequence."""

import json
import re
from functools import lru_cache

_HEX = rb"[0-9a-fA-F]"
_UNICODE = rb"\\u(?:[dD][89abAB]%s{2}\\u[dD][c-fC-F]%s{2}|(?![dD][89a-fA-F])%s{4})" % (_HEX, _HEX, _HEX)
CHARACTERS = re.compile(rb'(?:[^"\\]++|\\[^u]|%s)*+' % _UNICODE)
"""Stops at the closing quote, or at an escape that is cut or is no character."""
CUT_ESCAPE = re.compile(rb"\\(?:u%s{0,3})?\Z" % _HEX)
_HIGH, _LOW, _ASTRAL = range(0xD800, 0xDC00), range(0xDC00, 0xE000), 0x10000


def ends_inside_character(data: bytes) -> bool:
    """Whether a string stops within an escape or a UTF-8 sequence."""
    if CUT_ESCAPE.search(data.replace(b"\\\\", b"")[-6:]):
        return True
    return data[-4:].decode(errors="replace").endswith("\ufffd") and not data.endswith("\ufffd".encode())


@lru_cache(maxsize=1 << 16)
def decode_character(data: bytes) -> str | tuple[range, ...]:
    """The character that these bytes encode, or else the code points that they may still become, if any."""
    return _decode_escape(data) if data.startswith(b"\\") else _decode_utf8(data)


def _decode_utf8(data: bytes) -> str | tuple[range, ...]:
    lead, *rest = data
    if lead < 0x80:
        return chr(lead) if lead >= 0x20 else ()
    size = 8 - (lead ^ 0xFF).bit_length()
    if size not in (2, 3, 4) or any(byte & 0xC0 != 0x80 for byte in rest):
        return ()
    code, missing = lead & 0x7F >> size, 6 * (size - len(data))
    for byte in rest:
        code = code << 6 | byte & 0x3F
    if not missing:
        return data.decode(errors="ignore") or ()
    return (range(max(code << missing, (0x80, 0x800, _ASTRAL)[size - 2]), code + 1 << missing),)


def _decode_escape(data: bytes) -> str | tuple[range, ...]:
    if re.fullmatch(rb'\\["\\/bfnrt]', data):
        return str(json.loads(b'"%s"' % data))
    first = _code_units(data[:6])
    single = range(0) if first.start in _HIGH or first.start in _LOW else first
    if len(data) == 6 and single:
        return chr(single.start)
    high, low = _overlap(first, _HIGH), _overlap(_code_units(data[6:]), _LOW)
    pairs = range(_paired(high[0], low[0]), _paired(high[-1], low[-1]) + 1) if high and low else range(0)
    return chr(pairs.start) if len(data) == 12 and pairs else tuple(filter(None, (pairs, single)))


def _code_units(escape: bytes) -> range:
    """The UTF-16 code units that the beginning of a `\\uXXXX` may become."""
    if not re.fullmatch(rb"(\\(u[0-9a-fA-F]*)?)?", escape):
        return range(0)
    return range(int(escape[2:].ljust(4, b"0"), 16), int(escape[2:].ljust(4, b"f"), 16) + 1)


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _paired(high: int, low: int) -> int:
    return _ASTRAL + (high - _HIGH.start << 10) + low - _LOW.start
