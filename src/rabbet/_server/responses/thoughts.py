"""Reasoning as `encrypted_content`, which is all that some clients send back. It is encoded, and no secret."""

import base64

from rabbet._server.responses.values import refusal

_MARK = "rabbet:"


def packed(text: str) -> str:
    return _MARK + base64.b64encode(text.encode(errors="replace")).decode()


def unpacked(content: str, where: str) -> str:
    """Empty if another server wrote it."""
    if not content.startswith(_MARK):
        return ""
    try:
        return base64.b64decode(content.removeprefix(_MARK), validate=True).decode()
    except ValueError as error:
        raise refusal(where, "is damaged: send it back as it came") from error
