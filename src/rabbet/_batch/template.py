"""A prompt with `{fields}` in it."""

import re
from collections.abc import Mapping

from rabbet._core.errors import InvalidRequest
from rabbet._schemas.digits import dumps

_MARK = re.compile(r'\{\{([^{}"\n]+)\}\}|\{([^{}"\n]+)\}')  # without quotes, so that an example in JSON is text


class PromptTemplate:
    """Not `str.format`, to which a dot or a colon in a column's name means something."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.fields = list(dict.fromkeys(name for _, name in _MARK.findall(text) if name))

    def fill(self, record: Mapping[str, object]) -> str:
        """In one pass, so that braces in a field's text stay text."""
        if missing := [name for name in self.fields if name not in record]:
            raise InvalidRequest(f"the row has no field {missing[0]!r:.80}: its fields are {list(record)!r:.200}")
        texts = self.texts(record)
        if texts and not any(text.strip() for text in texts.values()) and not record.get("images"):
            raise InvalidRequest(f"the row has no text in {', '.join(map(repr, self.fields)):.200}")
        return _MARK.sub(lambda mark: texts[mark[2]] if mark[2] else f"{{{mark[1]}}}", self._text)

    def texts(self, record: Mapping[str, object]) -> dict[str, str]:
        return {name: as_text(record[name]) for name in self.fields}


def as_text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else dumps(value, ensure_ascii=False)
