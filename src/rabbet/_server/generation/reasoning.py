"""Reasoning in the opaque field that is all that some clients send back. It is no secret."""

import base64

from rabbet._openai.values import invalid

_MARK = "rabbet:"


def encode_reasoning(text: str) -> str:
    return _MARK + base64.b64encode(text.encode(errors="replace")).decode()


def decode_reasoning(content: str, where: str) -> str:
    """Empty if another server wrote it."""
    if not content.startswith(_MARK):
        return ""
    try:
        return base64.b64decode(content.removeprefix(_MARK), validate=True).decode()
    except ValueError as error:
        raise invalid(where, "is damaged: send it back as it came") from error
