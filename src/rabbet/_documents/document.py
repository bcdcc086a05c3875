"""A document's text, and places in it."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field

from rabbet._core.errors import InvalidRequest
from rabbet._core.messages import Image


@dataclass(frozen=True, slots=True)
class Span:
    """A place in a document: `document.text[start:end]`."""

    start: int
    end: int
    page: int | None = None
    """The page of a PDF on which it starts, counting from 1."""


@dataclass(frozen=True)
class Document:
    """A text to extract from. `rabbet.read_document` makes one of a file, and `Document(text)` of a string."""

    text: str = field(repr=False)
    """All that was read. Offsets count its characters."""
    _: KW_ONLY
    pages: tuple[int, ...] = field(default=(), repr=False)
    """For a PDF, the offset at which each page starts."""
    scans: tuple[int, ...] = ()
    """The pages that show something but have no text. In `text`, a line that says so stands for each."""
    render: Callable[[int], Image] | None = field(default=None, repr=False, compare=False)  # a scan, by its page
    scans_digest: str = field(default="", repr=False)  # tells apart documents whose text is the same
    column_names: Mapping[Span, str] = field(default_factory=dict, repr=False, compare=False)  # of each table's rows

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            cause = f"a document's text must be a string, not {type(self.text).__name__}"
            raise InvalidRequest(f"{cause}: rabbet.read_document reads a file", "document")

    def page_at(self, offset: int) -> int | None:
        """The page of a PDF that holds this offset, counting from 1."""
        return bisect_right(self.pages, offset) or None

    def span(self, start: int, end: int) -> Span:
        return Span(start, end, self.page_at(start))

    def scans_in(self, part: Span) -> list[int]:
        return [page for page in self.scans if part.start <= self.pages[page - 1] < part.end]


class Unreadable(InvalidRequest):
    """Its message says what is wrong with a file, and calls that "it"."""


def scan_line(page: int) -> str:
    return f"[Page {page} is a scan.]"
