"""Numbers with commas in them, as people write them: `1,250.10`, `12,50` and `1.250,10`."""

import re

_THOUSANDS = r"-?[1-9][0-9]{0,2}(?:,[0-9]{2,3})*,[0-9]{3}(?:\.[0-9]+)?"  # India groups by two
_DECIMAL_COMMA = r"-?(?:0|[1-9][0-9]*|[1-9][0-9]{0,2}(?:\.[0-9]{3})+),[0-9]+"
SEPARATED = f"{_THOUSANDS}|{_DECIMAL_COMMA}"


def meaning(number: str) -> str | None:
    """In JSON's spelling. None if the commas make no sense."""
    if re.fullmatch(_THOUSANDS, number):
        return number.replace(",", "")
    return number.replace(".", "").replace(",", ".") if re.fullmatch(_DECIMAL_COMMA, number) else None


def is_ambiguous(number: str) -> bool:
    """`1,250` is taken for thousands, but much of the world means one and a quarter."""
    return bool(re.fullmatch(_THOUSANDS, number) and re.fullmatch(_DECIMAL_COMMA, number))
