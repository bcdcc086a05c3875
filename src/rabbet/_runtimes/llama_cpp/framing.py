"""How much of an image a model is shown, and in what tiles. Text models need neither Pillow nor gguf loaded."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rabbet._core.errors import ModelError

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

    from rabbet._core.messages import Detail

# 448 is one tile to most models that cut tiles, and 896 is four, or all that Gemma 3 sees.
_EDGES = {"low": 448, "auto": 896, "high": 4096}
_SHORTEST_EDGE = 32
_WIDEST_RATIO = 64
_STRETCH = 0.25  # of a tile: an edge that falls short of another tile by more is shrunk instead
_AROUND = "<fake_token_around_image>"


@dataclass(frozen=True)
class Framing:
    """For most models, mtmd chooses tiles and tokens by the size of the pixels that it is given."""

    tile: int  # The edge of the square that the encoder was built for.

    @property
    def max_tokens(self) -> int:
        """The limit to give mtmd; -1 leaves the model's own."""
        return -1

    def longest_edge(self, detail: "Detail") -> int:
        return _EDGES[detail]


@dataclass(frozen=True)
class Idefics(Framing):
    """mtmd stretches every image to the most tiles that SmolVLM takes, so for this family they are cut here."""

    full_edge: int

    @property
    def max_tokens(self) -> int:
        return 1  # mtmd then makes a single tile of whatever it is given.

    def longest_edge(self, detail: "Detail") -> int:
        return min({"low": self.tile, "auto": 2 * self.tile, "high": self.full_edge}[detail], self.full_edge)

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


def read_framing(path: Path) -> Framing:
    """Also refuses what is no whole vision projector, in plainer words than mtmd's."""
    from gguf import GGUFReader, Keys

    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelError(f"the projector {path} is not a GGUF file")
        fields = GGUFReader(path).fields
    except OSError as error:
        raise ModelError(f"cannot read the projector {path}: {error.strerror}") from error
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise ModelError(f"the projector {path} is cut short or damaged") from error

    def setting(key: str) -> Any:
        return fields[key].contents() if key in fields else None

    if not setting(Keys.Clip.HAS_VISION_ENCODER):
        raise ModelError(f"{path} is not a vision projector: that file's name usually starts with mmproj")
    tile = setting(Keys.ClipVision.IMAGE_SIZE) or _EDGES["low"]
    if "idefics3" in (setting(Keys.Clip.PROJECTOR_TYPE), setting(Keys.ClipVision.PROJECTOR_TYPE)):
        # The vocabulary has markers for six rows and six columns.
        return Idefics(tile, min(setting(Keys.ClipVision.PREPROC_IMAGE_SIZE) or 4 * tile, 6 * tile))
    return Framing(tile)


def padded(pixels: "Pixels") -> "Pixels":
    """Gives a sliver a white margin, so that no edge shrinks to nothing inside mtmd."""
    from PIL.Image import new

    least = max(_SHORTEST_EDGE, max(pixels.size) // _WIDEST_RATIO)
    if min(pixels.size) >= least:
        return pixels
    page = new("RGB", (max(pixels.width, least), max(pixels.height, least)), "white")
    page.paste(pixels)
    return page
