"""Turns images into marker tokens and chunks, each of which is encoded once. Text models never import Pillow."""

import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rabbet._core.errors import InvalidRequest, ModelError
from rabbet._core.gguf_header import read_header
from rabbet._core.images import upright_pixels
from rabbet._core.messages import Detail, Image
from rabbet._core.salt import current_salt
from rabbet._engine.images import ImageChunk
from rabbet._runtimes.llama_cpp.library import interruptibly
from rabbet._runtimes.llama_cpp.mtmd import Chunk, Encoder
from rabbet._runtimes.llama_cpp.vocabulary import Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

# 448 is one tile to most models that cut tiles, and 896 is four, or all that Gemma 3 sees.
_EDGES: dict[Detail, int] = {"low": 448, "auto": 896, "high": 4096}
_SHORTEST_EDGE = 32
_WIDEST_RATIO = 64
_STRETCH = 0.25  # of a tile: an edge that falls short of another tile by more is shrunk instead
_AROUND = "<fake_token_around_image>"
_BYTES_PER_PIXEL = 12  # mtmd holds three floats.
_BATCH_STEP, _LARGEST_BATCH = 256, 2048


class Projector:
    """Close it before its weights, whose vocabulary it uses."""

    def __init__(self, path: Path, tokenizer: Tokenizer, *, threads: int, on_gpu: bool, cache_bytes: int) -> None:
        self._tokenizer, self._cache_bytes = tokenizer, cache_bytes
        self._tiling = tiling = read_tiling(path)
        self._encoder = Encoder(path, tokenizer.weights, threads=threads, on_gpu=on_gpu, max_tokens=tiling.max_tokens)
        self._cache: OrderedDict[tuple[str | None, bytes], list[int | Chunk]] = OrderedDict()
        self._lock = threading.Lock()
        self.min_batch = 0 if self._encoder.causal else self._batch_for_whole_chunks()

    def preprocess(self, image: Image) -> list[int | ImageChunk]:
        """The model's marker tokens and the image's chunks, in order. Nothing is encoded yet."""
        self._encoder.handle.check_open()
        key = current_salt(), image.digest
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return list(self._cache[key])
        items = interruptibly(self._prepare, image)
        with self._lock:
            items = self._cache.setdefault(key, items)  # Another thread may have been quicker.
            self._trim()
        return list(items)

    def prefill(self, context: Any, slot: int, position: int, chunk: ImageChunk, batch: int) -> None:
        assert isinstance(chunk, Chunk)
        self._encoder.decode(context, slot, position, chunk, max(batch, self.min_batch))

    def close(self) -> None:
        self._encoder.close()
        with self._lock:
            self._cache.clear()

    def _prepare(self, image: Image) -> list[int | Chunk]:
        pixels = upright_pixels(image, self._tiling.edges[image.detail])
        items = list(self._split(pixels))
        cells = [item.cells for item in items if isinstance(item, Chunk)]
        if self.min_batch and max(cells) > self.min_batch:
            raise InvalidRequest(
                f"the image takes {max(cells)} tokens, and this model reads at most {self.min_batch} at once: "
                "shrink it, or lower its detail",
                "images",
            )
        size = _BYTES_PER_PIXEL * max(pixels.width * pixels.height // len(cells), self._tiling.tile**2)
        for index, item in enumerate(items):
            if isinstance(item, Chunk):
                item.digest, item.size = hashlib.sha256(image.digest + index.to_bytes(4)).digest(), size
        return items

    def _split(self, pixels: "Pixels") -> Iterator[int | Chunk]:
        if not isinstance(self._tiling, _IdeficsTiling):
            pixels = _padded(pixels)
            yield from self._encoder.split(pixels.size, pixels.tobytes())
            return
        for part in self._tiling.layout(pixels):
            if isinstance(part, str):
                yield from self._tokenizer.tokenize(part.encode(), parse_special=True)
            else:
                yield next(item for item in self._encoder.split(part.size, part.tobytes()) if isinstance(item, Chunk))

    def _trim(self) -> None:
        sizes = [sum(item.size for item in items if isinstance(item, Chunk)) for items in self._cache.values()]
        excess = sum(sizes) - self._cache_bytes
        for size in sizes[:-1]:
            if excess <= 0:
                break
            self._cache.popitem(last=False)
            excess -= size

    def _batch_for_whole_chunks(self) -> int:
        """Where an image's tokens all attend to each other, a chunk split over batches would abort llama.cpp."""
        edge = self._tiling.edges["high"]
        cells = max(item.cells for item in self._encoder.split((edge, edge), None) if isinstance(item, Chunk))
        # Rounded up, since other shapes than a square take a few more tokens.
        return min(math.ceil(cells / _BATCH_STEP) * _BATCH_STEP, _LARGEST_BATCH)


@dataclass(frozen=True)
class Tiling:
    """How large an image is made. For most models, mtmd chooses tiles and tokens by the size that it is given."""

    tile: int  # The edge of the square that the encoder was built for.
    edges: dict[Detail, int]  # The longest edge of the whole image.
    max_tokens: int = -1  # The limit to give mtmd; -1 leaves the model's own.


class _IdeficsTiling(Tiling):
    """mtmd stretches every image to the most tiles that SmolVLM takes, so for this family they are cut here."""

    def layout(self, pixels: "Pixels") -> Iterator["str | Pixels"]:
        """Marker text and tiles, as the family was trained: the rows of tiles, if several, then the whole."""
        from PIL.Image import Resampling

        tile = self.tile
        columns, rows = (max(1, int(edge / tile + _STRETCH)) for edge in pixels.size)
        if columns * rows > 1:
            grid = pixels.resize((columns * tile, rows * tile), Resampling.LANCZOS)
            for row in range(rows):
                for column in range(columns):
                    line_break = "\n" if row and not column else ""
                    yield f"{line_break}{_AROUND}<row_{row + 1}_col_{column + 1}>"
                    yield grid.crop((column * tile, row * tile, (column + 1) * tile, (row + 1) * tile))
            yield "\n\n"
        yield f"{_AROUND}<global-img>"
        yield pixels.resize((tile, tile), Resampling.LANCZOS)
        yield _AROUND


def read_tiling(path: Path) -> Tiling:
    """Also rejects a file that is not a complete vision projector, in plainer words than mtmd's."""
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelError(f"the projector {path} is not a GGUF file")
    except OSError as error:
        raise ModelError(f"cannot read the projector {path}: {error.strerror}") from error
    header = None
    with suppress(ModelError):
        header = read_header(path)
    if not header or header.size > path.stat().st_size:
        raise ModelError(f"the projector {path} is cut short or damaged")
    setting = header.metadata.get
    if not setting("clip.has_vision_encoder"):
        raise ModelError(f"{path} is not a vision projector: that file's name usually starts with mmproj")
    tile = setting("clip.vision.image_size") or _EDGES["low"]
    if "idefics3" in (setting("clip.projector_type"), setting("clip.vision.projector_type")):
        # The vocabulary has markers for six rows and six columns.
        full = min(setting("clip.vision.preproc_image_size") or 4 * tile, 6 * tile)
        # With a limit of one token, mtmd makes a single tile of whatever it is given.
        return _IdeficsTiling(tile, {"low": min(tile, full), "auto": min(2 * tile, full), "high": full}, max_tokens=1)
    return Tiling(tile, _EDGES)


def _padded(pixels: "Pixels") -> "Pixels":
    """Gives a very thin image a white margin, so that no edge shrinks to nothing inside mtmd."""
    from PIL.Image import new

    least = max(_SHORTEST_EDGE, max(pixels.size) // _WIDEST_RATIO)
    if min(pixels.size) >= least:
        return pixels
    page = new("RGB", (max(pixels.width, least), max(pixels.height, least)), "white")
    page.paste(pixels)
    return page
