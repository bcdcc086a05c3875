"""A call's result, as the model is shown it."""

import base64
import json
from typing import TYPE_CHECKING, Any

from rabbet._core.errors import InvalidRequest
from rabbet._core.images import read_image
from rabbet._core.messages import Part

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock


def parts_of(result: "CallToolResult", *, images: bool) -> list[Part]:
    """What the model cannot take in is named, and not dropped in silence."""
    parts = [_part(block, images) for block in result.content]
    texts = [block.text for block in result.content if block.type == "text"]
    # Beside media, the structured form would repeat it as base64.
    has_media = any(block.type in ("image", "audio", "resource") for block in result.content)
    if (value := result.structured_content) is not None and not has_media and not _is_repeated(value, texts):
        parts.append(json.dumps(value, ensure_ascii=False))
    return parts


def _part(block: "ContentBlock", images: bool) -> Part:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"{block.name}: {block.uri}"
    if block.type != "resource":
        return _media(block.data, block.mime_type, images)
    if hasattr(resource := block.resource, "text"):
        return str(resource.text)
    return _media(resource.blob, resource.mime_type or "binary data", images)


def _media(data: str, kind: str, images: bool) -> Part:
    if not (images and kind.startswith("image/")):
        return f"[Left out: {kind:.60}, which this model cannot read.]"
    try:
        return read_image(base64.b64decode(data))
    except (InvalidRequest, ValueError) as error:
        return f"[Left out: {kind:.60}, since {error}.]"


def _is_repeated(value: Any, texts: list[str]) -> bool:
    """Most servers send a value both ways. One that is no object they wrap in one, and a list is a text an item."""
    forms = [value, *value.values()] if isinstance(value, dict) and len(value) == 1 else [value]
    parsed = [*map(_parsed, texts)]
    return bool(texts) and any(form in (*texts, *parsed, texts, parsed) for form in forms)


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
