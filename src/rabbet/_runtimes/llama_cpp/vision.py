"""A model's eyes: images become marker tokens and pictures, each of which is encoded once."""

import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rabbet._core.errors import InvalidRequest
from rabbet._core.images import upright_pixels
from rabbet._core.salt import current_salt
from rabbet._engine.images import ImageChunk
from rabbet._runtimes.llama_cpp.framing import Idefics, padded, read_framing
from rabbet._runtimes.llama_cpp.library import interruptibly
from rabbet._runtimes.llama_cpp.mtmd import Chunk, Embeddings, Encoder
from rabbet._runtimes.llama_cpp.vocabulary import Tokenizer
from rabbet._runtimes.llama_cpp.weights import Weights

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

    from rabbet._core.messages import Image

CACHE_BYTES = 512 << 20
_BYTES_PER_PIXEL = 12  # mtmd holds three floats.
_BATCH_STEP, _LARGEST_BATCH = 256, 2048


class _Picture:
    """Holds pixels until it is encoded, and embeddings from then on."""

    def __init__(self, encoder: Encoder, chunk: Chunk, digest: bytes, size: int) -> None:
        self.digest, self.cells, self.positions = digest, chunk.cells, chunk.positions
        self.chunk = chunk
        self.embeddings: Embeddings | None = None
        self.size = size
        self._encoder = encoder
        self._encoding = threading.Lock()

    def encode(self) -> None:
        if self.embeddings is None:
            interruptibly(self._encode)

    def _encode(self) -> None:
        with self._encoding:
            if self.embeddings is None:
                embeddings = self._encoder.encode(self.chunk)
                self.chunk, self.size = self.chunk.without_pixels(), embeddings.nbytes
                self.embeddings = embeddings


class Projector:
    """Close it before its weights, whose vocabulary it uses."""

    def __init__(self, path: Path, weights: Weights, *, threads: int, on_gpu: bool) -> None:
        self._framing = read_framing(path)
        self._encoder = Encoder(path, weights, threads=threads, on_gpu=on_gpu, max_tokens=self._framing.max_tokens)
        self._tokenizer = Tokenizer(weights)
        self._seen: OrderedDict[tuple[str | None, bytes], list[int | _Picture]] = OrderedDict()
        self._lock = threading.Lock()
        self.min_batch = 0 if self._encoder.causal else self._batch_for_whole_chunks()

    @property
    def encodes(self) -> int:
        """How many chunks have been encoded."""
        return self._encoder.encodes

    def see(self, image: "Image") -> list[int | ImageChunk]:
        """The model's marker tokens and the image's pictures, in order. Nothing is encoded yet."""
        self._encoder.handle.check_open()
        key = current_salt(), image.digest
        with self._lock:
            if key in self._seen:
                self._seen.move_to_end(key)
                return list(self._seen[key])
        items = interruptibly(self._prepare, image)
        with self._lock:
            items = self._seen.setdefault(key, items)  # Another thread may have been quicker.
            self._trim()
        return list(items)

    def read(self, context: Any, slot: int, position: int, picture: ImageChunk, batch: int) -> None:
        assert isinstance(picture, _Picture) and batch >= self.min_batch
        picture.encode()
        assert picture.embeddings is not None
        self._encoder.decode(context, slot, position, picture.chunk, picture.embeddings, batch)

    def close(self) -> None:
        self._encoder.close()
        with self._lock:
            self._seen.clear()

    def _prepare(self, image: "Image") -> list[int | _Picture]:
        pixels = upright_pixels(image, self._framing.longest_edge(image.detail))
        items = list(self._split(pixels))
        cells = [item.cells for item in items if isinstance(item, Chunk)]
        if self.min_batch and max(cells) > self.min_batch:
            raise InvalidRequest(
                f"the image takes {max(cells)} tokens, and this model reads at most {self.min_batch} at once: "
                "shrink it, or lower its detail",
                "images",
            )
        size = _BYTES_PER_PIXEL * max(pixels.width * pixels.height // len(cells), self._framing.tile**2)
        return [
            _Picture(self._encoder, item, hashlib.sha256(image.digest + index.to_bytes(4)).digest(), size)
            if isinstance(item, Chunk)
            else item
            for index, item in enumerate(items)
        ]

    def _split(self, pixels: "Pixels") -> Iterator[int | Chunk]:
        if not isinstance(self._framing, Idefics):
            pixels = padded(pixels)
            yield from self._encoder.split(pixels.size, pixels.tobytes())
            return
        for part in self._framing.layout(pixels):
            if isinstance(part, str):
                with self._encoder.handle.in_use():  # Or the weights might be closed meanwhile.
                    tokens = self._tokenizer.tokenize(part.encode(), parse_special=True)
                yield from tokens
            else:
                yield next(item for item in self._encoder.split(part.size, part.tobytes()) if isinstance(item, Chunk))

    def _trim(self) -> None:
        sizes = [sum(item.size for item in items if isinstance(item, _Picture)) for items in self._seen.values()]
        excess = sum(sizes) - CACHE_BYTES
        for size in sizes[:-1]:
            if excess <= 0:
                break
            self._seen.popitem(last=False)
            excess -= size

    def _batch_for_whole_chunks(self) -> int:
        """Where an image's tokens all attend to each other, a chunk split over batches would abort llama.cpp."""
        edge = self._framing.longest_edge("high")
        cells = max(item.cells for item in self._encoder.split((edge, edge), None) if isinstance(item, Chunk))
        # Rounded up, since other shapes than a square take a few more tokens.
        return min(math.ceil(cells / _BATCH_STEP) * _BATCH_STEP, _LARGEST_BATCH)
