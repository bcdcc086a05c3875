"""Regexes of the whole string for the plain spellings of Pydantic's types.

Left out is what a type takes but could only misread or ignore: a count of seconds for a date, and spaces around a
number or a URL. A model that is steered there gives a wrong value, as when `"2024"` becomes a day in 1970.
"""

from collections.abc import Mapping
from typing import Any

from rabbet._schemas.format_regexes import CLOCK, DAY, HEX, IPV4, IPV6, LEAP_YEAR
from rabbet._schemas.python_types.patterns import Outline, outline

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
