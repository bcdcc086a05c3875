"""Regexes that match at least every string of a format."""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"({_CLOCK}:([0-5]\d(\.\d+)?([zZ]|[+-]{_CLOCK})|60(\.\d+)?[+-]{_CLOCK})|23:59:60(\.\d+)?[zZ])"
_HEX = "[0-9a-fA-F]"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"
_LAST_TWO = f"({_GROUP}:{_GROUP}|{_IPV4})"
_AFTER_GAP = [*(f"({_GROUP}:){{{count}}}{_LAST_TWO}" for count in range(5, -1, -1)), _GROUP, ""]
_IPV6 = f"({_GROUP}:){{6}}{_LAST_TWO}|" + "|".join(
    (f"(({_GROUP}:){{0,{room - 1}}}{_GROUP})?" if room else "") + f"::{after}" for room, after in enumerate(_AFTER_GAP)
)
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*:"
_URI_PART = rf"[\w.~!$&'()*+,;=:@/?\[\]-]|%{_HEX}{{2}}"
_URI = f"({_URI_PART})*(#({_URI_PART})*)?"
_IRI = rf"({_URI_PART}|[^\x00-\x9f])*(#({_URI_PART}|[^\x00-\x9f])*)?"
_POINTER = "(/([^~/]|~[01])*)*"
_SPANS = r"(\d+Y)?(\d+M)?(\d+D)?(T(\d+H)?(\d+M)?(\d+S)?)?"
_QUOTED = r'"[^\n]*"'

EXACT = {
    "date": _DATE,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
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
