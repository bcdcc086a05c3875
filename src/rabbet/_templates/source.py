"""Finds the chat template that a caller means."""

import os
from pathlib import Path

from rabbet._errors import TemplateError


def read_template(path_or_text: str | os.PathLike[str]) -> str:
    if isinstance(path_or_text, str) and ("{{" in path_or_text or "{%" in path_or_text):
        return path_or_text
    try:
        return Path(path_or_text).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it is not UTF-8 text"
        raise TemplateError(f"cannot read the chat template {os.fspath(path_or_text):.200}: {cause}") from error
