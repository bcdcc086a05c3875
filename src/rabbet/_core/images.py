"""Image files in, upright RGB pixels out. Pillow is imported on first use."""

import base64
import io
import os
import re
import reprlib
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from rabbet._core.errors import InvalidRequest
from rabbet._core.messages import Detail, Image

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

MAX_BYTES = 32 << 20
MAX_PIXELS = 64_000_000
# Pillow's other decoders are little used, and some run outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_URL = re.compile(r"data:|[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_DATA_URL_HEAD = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_warning_filters = threading.Lock()  # They belong to the whole process.


def read_image(source: str | os.PathLike[str] | bytes | Image, detail: Detail = "auto") -> Image:
    """Checks the header alone, so damage further in is found by `upright_pixels`."""
    if isinstance(source, Image):
        checked = _from_bytes(source.data, source.detail if detail == "auto" else detail)
        return source if source == checked else checked
    if isinstance(source, bytes | bytearray | memoryview):
        return _from_bytes(bytes(source), detail)
    if isinstance(source, str) and _URL.match(source):
        return from_data_url(source, detail)
    if not isinstance(source, str | os.PathLike):
        raise _refusal(f"an image is a path, bytes or a data URL, not {type(source).__name__}")
    path = os.fspath(source)
    name = f"the image {path!r}" if len(path) < 300 else f"the image {reprlib.repr(path)}"
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise _refusal(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error
    return _from_bytes(data, detail, name)


def from_data_url(url: str, detail: Detail = "auto") -> Image:
    """Touches neither a file nor the network. The bytes decide the media type, whatever the URL claims."""
    head = _DATA_URL_HEAD.match(url)
    if head is None:
        raise _refusal(f"rabbet fetches no image: {reprlib.repr(url)} must be of the form data:image/png;base64,...")
    if len(url) > 2 * MAX_BYTES:
        raise _too_many_bytes("the image")
    try:
        data = base64.b64decode("".join(url[head.end() :].split()), validate=True)
    except ValueError as error:
        raise _refusal(f"the image's data URL is not valid base64: {error}") from error
    return _from_bytes(data, detail)


def to_data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}"


def upright_pixels(image: Image, longest_edge: int) -> "Pixels":
    """The first frame as a viewer shows it on a white page, shrunk to fit `longest_edge` and never enlarged."""
    from PIL import ImageOps
    from PIL.Image import Resampling

    with _opened(image.data, "the image") as file:
        file.draft(None, (2 * longest_edge, 2 * longest_edge))  # A JPEG decodes several times faster at a smaller size.
        ImageOps.exif_transpose(file, in_place=True)
        pixels = _rgb(file)
    pixels.thumbnail((longest_edge, longest_edge), Resampling.LANCZOS)
    return pixels


def _from_bytes(data: bytes, detail: Detail, name: str = "the image") -> Image:
    if detail not in get_args(Detail):
        raise InvalidRequest(f"an image's detail is auto, low or high, not {reprlib.repr(detail)}", "detail")
    with _opened(data, name) as file:
        # Phones' JPEGs that carry a second picture count as MPO.
        return Image(data, f"image/{file.format}".lower().replace("mpo", "jpeg"), detail)


@contextmanager
def _opened(data: bytes, name: str) -> Iterator["Pixels"]:
    import PIL.Image

    if len(data) > MAX_BYTES:
        raise _too_many_bytes(name)
    too_many_pixels = _refusal(f"{name} has more than {MAX_PIXELS // 10**6} million pixels: shrink it")
    try:
        with _warning_filters, warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
            file = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        with file:
            if file.width * file.height > MAX_PIXELS:
                raise too_many_pixels
            yield file
    except PIL.Image.DecompressionBombError as error:
        raise too_many_pixels from error
    except PIL.UnidentifiedImageError as error:
        problem = "is damaged, or is not a PNG, JPEG, WebP, GIF or BMP file" if data else "is empty"
        raise _refusal(f"{name} {problem}") from error
    except InvalidRequest:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise _refusal(f"{name} is cut short or damaged: {' '.join(str(error).split())}") from error


def _rgb(pixels: "Pixels") -> "Pixels":
    import PIL.Image

    if pixels.mode.startswith("I"):  # Converting 16-bit grey would clip it, not scale it.
        wide = pixels.convert("I")
        pixels = wide.point(lambda level: level / 257 + 0.5).convert("L")
        if "transparency" in wide.info:
            pixels.info["transparency"] = round(wide.info["transparency"] / 257)
    if not pixels.has_transparency_data:
        return pixels.convert("RGB")
    layer = pixels.convert("RGBA")
    page = PIL.Image.new("RGB", layer.size, "white")
    page.paste(layer, mask=layer)
    return page


def _too_many_bytes(name: str) -> InvalidRequest:
    return _refusal(f"{name} is larger than {MAX_BYTES >> 20} MiB: shrink it")


def _refusal(message: str) -> InvalidRequest:
    return InvalidRequest(message, "images")
