"""The formats that the specification defines, and the regexes of `pattern`."""

from functools import cache

import jsonschema_rs

from rabbet._core.salt import salted_cache
from rabbet._schemas.python_types.checks import checked_kind, objection

FORMATS = frozenset({
    "date-time", "date", "time", "duration", "email", "idn-email", "hostname", "idn-hostname", "ipv4", "ipv6", "uri",
    "uri-reference", "iri", "iri-reference", "uuid", "uri-template", "json-pointer", "relative-json-pointer", "regex",
})  # fmt: skip


def is_known(name: object) -> bool:
    """Any other format is an annotation."""
    return isinstance(name, str) and (name in FORMATS or checked_kind(name) is not None)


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
