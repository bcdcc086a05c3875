"""Regexes that match at least every string of a format."""

from rabbet._schemas.format_regexes import CLOCK, DATE, DAY, FORMAT_REGEXES, HEX

_DATE = f"({DATE}|0000-({DAY}|02-29))"
_TIME = rf"({CLOCK}:([0-5]\d(\.\d+)?([zZ]|[+-]{CLOCK})|60(\.\d+)?[+-]{CLOCK})|23:59:60(\.\d+)?[zZ])"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*:"
_URI_PART = rf"[\w.~!$&'()*+,;=:@/?\[\]-]|%{HEX}{{2}}"
_URI = f"({_URI_PART})*(#({_URI_PART})*)?"
_IRI = rf"({_URI_PART}|[^\x00-\x9f])*(#({_URI_PART}|[^\x00-\x9f])*)?"
_SPANS = r"(\d+Y)?(\d+M)?(\d+D)?(T(\d+H)?(\d+M)?(\d+S)?)?"
_QUOTED = r'"[^\n]*"'

EXACT = {
    "date": _DATE,
    **{name: FORMAT_REGEXES[name] for name in ("uuid", "ipv4", "ipv6", "json-pointer", "relative-json-pointer")},
}
LOOSE = {
    "time": _TIME,  # a leap second is let through with any offset
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P(\d+W|{_SPANS})",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"([\w!#$%&'*+/=?^`{{|}}~.-]+|{_QUOTED})@({_LABEL}(\.{_LABEL})*|\[[^\n]+\])",
    "idn-email": "[^\n]+@[^\n]+",
    "uri": _SCHEME + _URI,
    "uri-reference": _URI,
    "iri": _SCHEME + _IRI,
    "iri-reference": _IRI,
}
