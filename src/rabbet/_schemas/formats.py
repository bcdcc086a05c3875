"""The keywords `format` and `pattern`: a regex of each format for grammars, and exact checks of a whole string."""

import json
from dataclasses import replace
from functools import cache

import jsonschema_rs

from rabbet._core.messages import Tool
from rabbet._core.salt import salted_cache
from rabbet._schemas.python_types.checks import checked_kind, objection

FORMATS = frozenset({
    "date-time", "date", "time", "duration", "email", "idn-email", "hostname", "idn-hostname", "ipv4", "ipv6", "uri",
    "uri-reference", "iri", "iri-reference", "uuid", "uri-template", "json-pointer", "relative-json-pointer", "regex",
})  # fmt: skip

# A model that starts to copy "4 March 2026" is led on by the grammar to a date that is valid and wrong, "4763-03-26".
_NOTATIONS = {
    "date": "dates as YYYY-MM-DD",
    "time": "times as HH:MM:SS (24-hour)",
    "date-time": "dates with a time as YYYY-MM-DDTHH:MM:SS (24-hour)",
    "duration": "durations in ISO 8601 (PnDTnHnMnS)",
}

HEX = "[0-9A-Fa-f]"
LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
DATE = f"(?:[0-9]{{4}}-{DAY}|(?:{LEAP_YEAR}|0000)-02-29)"
CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_FRACTION = r"(?:\.[0-9]+)?"
_LEAP_SECOND = f"23:59:60{_FRACTION}[Zz]|{CLOCK}:60{_FRACTION}[+-]{CLOCK}"  # with an offset, at any time of day
_TIME = f"(?:{CLOCK}:[0-5][0-9]{_FRACTION}(?:[Zz]|[+-]{CLOCK})|{_LEAP_SECOND})"
_HOURS = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_DAYS = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = f"{HEX}{{1,4}}"
_LOW_BITS = f"(?:{_GROUP}:{_GROUP}|{IPV4})"
_AFTER_GAP = [*(f"(?:{_GROUP}:){{{count}}}{_LOW_BITS}" for count in range(5, -1, -1)), _GROUP, ""]
_GAPPED = [
    (f"(?:(?:{_GROUP}:){{0,{before - 1}}}{_GROUP})?" if before else "") + f"::{after}"
    for before, after in enumerate(_AFTER_GAP)
]
IPV6 = f"(?:(?:{_GROUP}:){{6}}{_LOW_BITS}|{'|'.join(_GAPPED)})"

_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_BEYOND_ASCII = "\u0080-\U0010ffff"
_IDN_HOSTNAME = f"[A-Za-z0-9{_BEYOND_ASCII}][A-Za-z0-9.{_BEYOND_ASCII}-]*"
_POINTER = "(?:/(?:[^/~]|~[01])*)*"
_ESCAPED = f"%{HEX}{{2}}"
_EXPRESSION = r"\{[+#./;?&=,!@|]?[A-Za-z0-9_%][A-Za-z0-9_%.,:*]*\}"
_PLANES = "".join(f"{chr(plane << 16)}-{chr(plane << 16 | 0xFFFD)}" for plane in range(1, 14))
_INTERNATIONAL = f"\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef{_PLANES}\U000e1000-\U000efffd"
_PRIVATE = "\ue000-\uf8ff\U000f0000-\U000ffffd\U00100000-\U0010fffd"


def _email(letters: str, host: str) -> str:
    atom = f"[A-Za-z0-9!#$%&'*+/=?^_`{{|}}~{letters}-]+"
    local = rf'(?:{atom}(?:\.{atom})*|"(?:[\t !#-\[\]-~{letters}]|\\[\t -~{letters}])*")'
    return rf"{local}@(?:{host}|\[(?:{IPV4}|[Ii][Pp][Vv]6:{IPV6})\])"


def _with_display_name(address: str) -> str:
    """The validator also takes `Name <address>`."""
    return rf"{address}|[\s\S]* <[\s\x85]*{address}[\s\x85]*>[\s\x85]*"


def _identifier(letters: str = "", private: str = "", *, relative: bool) -> str:
    def character(extra: str) -> str:
        return f"(?:[A-Za-z0-9._~!$&'()*+,;={letters}{extra}-]|{_ESCAPED})"

    address = rf"\[(?:{IPV6}|[Vv]{HEX}+\.[A-Za-z0-9._~!$&'()*+,;=:-]+)\]"
    authority = f"//(?:{character(':')}*@)?(?:{address}|{character('')}*)(?::[0-9]*)?"
    segments = f"(?:/{character(':@/')}*)?"
    rootless = f"{character(':@')}+{segments}"
    scheme = "[A-Za-z][A-Za-z0-9+.-]*:"
    rooted = f"(?:{authority}{segments}|/(?:{rootless})?)?"
    path = f"(?:{scheme})?{rooted}|{character('@')}+{segments}" if relative else scheme + rooted
    return rf"(?:{path}|{scheme}{rootless})(?:\?{character(':@/?' + private)}*)?(?:#{character(':@/?')}*)?"


BARE_EMAIL = _email("", _HOSTNAME)
FORMAT_REGEXES = {
    "date": DATE,
    "time": _TIME,
    "date-time": f"{DATE}[Tt]{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)",
    "ipv4": IPV4,
    "ipv6": IPV6,
    "uuid": f"{HEX}{{8}}(?:-{HEX}{{4}}){{3}}-{HEX}{{12}}",
    "uri": _identifier(relative=False),
    "uri-reference": _identifier(relative=True),
    "iri": _identifier(_INTERNATIONAL, _PRIVATE, relative=False),
    "iri-reference": _identifier(_INTERNATIONAL, _PRIVATE, relative=True),
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
    "hostname": _HOSTNAME,
    "idn-hostname": _IDN_HOSTNAME,
    "email": _with_display_name(BARE_EMAIL),
    "idn-email": _with_display_name(_email(_BEYOND_ASCII, _IDN_HOSTNAME)),
    "uri-template": rf'(?:[^\x00-\x20"%<>\\^`{{|}}\x7f]|{_ESCAPED}|{_EXPRESSION})*',
}


# Their regexes, if they have one, allow too much: lengths, Punycode and leap seconds are left to `is_format`.
LOOSE_FORMATS = frozenset({
    "time", "date-time", "hostname", "idn-hostname", "email", "idn-email", "uri-template", "regex",
})  # fmt: skip


def is_known(name: object) -> bool:
    """Any other format is an annotation."""
    return isinstance(name, str) and (name in FORMATS or checked_kind(name) is not None)


def is_loose(name: str) -> bool:
    """Whether a grammar allows more than the format does."""
    return name in LOOSE_FORMATS or checked_kind(name) is not None


def is_format(name: str, text: str) -> bool:
    return objection(name, text) is None if checked_kind(name) else _format_validator(name).is_valid(text)


def matches(pattern: str, text: str) -> bool:
    """Whether the pattern is found anywhere in the text, as the final validator sees it."""
    return pattern_validator(pattern).is_valid(text)


@salted_cache(4096)
def pattern_validator(pattern: str) -> jsonschema_rs.Validator:
    """Raises ValueError if the pattern is no regex."""
    return jsonschema_rs.Draft202012Validator({"pattern": pattern})


@cache
def _format_validator(name: str) -> jsonschema_rs.Validator:
    return jsonschema_rs.Draft202012Validator({"format": name}, validate_formats=True)


def notation_note(schema: object) -> str:
    """Tells a model how to write the schema's dates, times and durations. Empty if it has none."""
    text = json.dumps(schema)
    notations = [notation for name, notation in _NOTATIONS.items() if f'"format": "{name}"' in text]
    return f"In JSON, write {' and '.join(notations)}, however the text writes them." if notations else ""


def with_notation_note(tool: Tool) -> Tool:
    note = notation_note(tool.parameters)
    return replace(tool, description=f"{tool.description} {note}".lstrip()) if note else tool
