"""A dialect as data. The stream parser and the turn's grammar are both compiled from it, so they cannot drift apart.

Every literal is markup: where it spells a special token of the model, it means that token.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from rabbet._dialects.markup import common_start, first_atom
from rabbet._schemas.shapes import Kind


@dataclass(frozen=True)
class Span:
    opener: str
    closer: str


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """`empty`, or else `opener`, each key `assign` value with `separator` between them, and `closer`."""

    opener: str = '{"'
    assign: str = '": '
    separator: str = ', "'
    closer: str = "}"
    empty: str = "{}"
    typed: Mapping[Kind, str] = field(default_factory=dict)  # in place of `assign`, where that names the value's kind
    bare_strings: bool = False  # an argument that is a string has no quotes and no escapes
    wrapper: Span | None = None  # what a bare string may stand in, such as CDATA
    # How values are spelled. "fenced" puts `fence` on both sides of a string, escapes nothing, and leaves keys bare.
    # "elements" nests `<key>` and `<item>` tags, with `fence` before each tag. Of the above it has only `closer`.
    notation: Literal["json", "python", "fenced", "elements"] = "json"
    fence: str = ""
    comma: str = ", "
    colon: str = ": "
    indented: bool = False

    @property
    def is_json(self) -> bool:
        return self.notation == "json" and not self.bare_strings and self.opener.startswith("{")

    @property
    def string_end(self) -> str:
        """What follows a bare string, whether or not it is the last."""
        return common_start(self.separator, self.closer).rstrip("\n")

    @property
    def after_fence(self) -> tuple[str, ...]:
        """What may follow a string in the fenced notation. A typed fence before anything else is text."""
        return self.comma, "]", "}", self.separator, self.closer

    def assign_for(self, kind: Kind) -> str:
        return self.typed.get(kind, self.assign)


@dataclass(frozen=True, kw_only=True)
class Calls:
    """A block: `opener`, each call's `header` arguments `trailer` with `separator` between them, and `closer`."""

    opener: str
    header: str  # holds $name, and may hold $id and $index
    arguments: Arguments = field(default_factory=Arguments)
    trailer: str = ""  # may hold $id
    separator: str | None = None  # None if each call has a block of its own
    closer: str = ""
    several: bool = True  # in one turn

    @property
    def followers(self) -> tuple[str, ...]:
        """The tags before which a bare string's closing tag ends it. Before anything else, that tag is text.

        They are the next argument's and the closer's, and then one that comes too early if a model forgets the closer.
        Empty unless the arguments are written in tags.
        """
        syntax = self.arguments
        tags = [mark.removeprefix(syntax.string_end).lstrip("\n") for mark in (syntax.separator, syntax.closer)]
        if not syntax.bare_strings or not all(tag.startswith("<") for tag in tags) or not _are_apart(*tags):
            return ()
        early = first_atom((self.trailer + self.closer).lstrip())
        return (*tags, early) if early.startswith("</") and all(_are_apart(early, t) for t in tags) else tuple(tags)

    @property
    def family(self) -> str:
        """For people to read. Nothing is decided by it."""
        if self.arguments.notation == "elements":
            return "nested tags"
        if self.arguments.is_json:
            return "JSON object" if self.trailer.lstrip().startswith(("}", ",")) else "header and JSON"
        return "tagged" if self.arguments.bare_strings else "Gemma" if self.arguments.fence else "pythonic"


def _are_apart(one: str, other: str) -> bool:
    """Whether each can be told from the other before its last character."""
    return not (one.startswith(other[:-1]) or other.startswith(one[:-1]))


@dataclass(frozen=True, kw_only=True)
class Dialect:
    format: Literal[1] = 1
    lead: str = ""  # whitespace that opens a reply and is no part of it
    reasoning: Span | None = None
    texts: tuple[
        Span, ...
    ] = ()  # for families that wrap even plain text; those that close like the first hold the answer
    calls: tuple[Calls, ...] = ()  # the template's own spelling first, then others that models use
    ends: tuple[str, ...] = ()  # markup that ends a turn, beside the model's end tokens

    @property
    def joint(self) -> str:
        """Where each call is a message of its own, what leads from one to the next message, whatever that holds."""
        if not (self.texts and self.calls) or self.calls[0].closer:
            return ""
        separator, opener = self.calls[0].separator or "", self.calls[0].opener
        return separator.removesuffix(opener) if separator.endswith(opener) else ""

    @property
    def marks(self) -> tuple[str, str]:
        """The reasoning's opener and closer, less the whitespace that a model may write or not."""
        span = self.reasoning or Span("", "")
        return (span.opener, span.closer) if self.texts else (span.opener.strip(), span.closer.strip())
