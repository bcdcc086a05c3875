"""A dialect as data. The stream parser and the turn's grammar are both compiled from it, so they cannot drift apart.

Every literal in it is markup: where it holds the text of one of the model's special tokens, it means that token. A
model may write that token, or *type* it: write the same text in ordinary tokens.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal

from rabbet._core.vocabulary import Special, Vocabulary
from rabbet._json.values import Kind

NAME, ID, INDEX = "$name", "$id", "$index"  # fields of a header
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_][A-Z_ ]+\]")
FIELD = re.compile("(" + "|".join(map(re.escape, (NAME, ID, INDEX))) + ")")
_ATOM = re.compile(rf"{TAG.pattern}|\$?\w+|.", re.DOTALL)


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
    # How values are serialized. "fenced" puts `fence` on both sides of a string, escapes nothing, and leaves keys bare.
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

    def quoting_tag(self, vocabulary: Vocabulary) -> str:
        """The special token that opens a bare string, if one closes it too. Typed inside, it begins a quote."""
        last = vocabulary.parse(self.assign_for("string"))[-1]
        closes = any(isinstance(piece, Special) for piece in vocabulary.parse(self.string_end))
        return last.text if closes and isinstance(last, Special) else ""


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
        if not syntax.bare_strings or not all(tag.startswith("<") for tag in tags) or not _are_distinct(*tags):
            return ()
        early = first_atom((self.trailer + self.closer).lstrip())
        return (*tags, early) if early.startswith("</") and all(_are_distinct(early, t) for t in tags) else tuple(tags)

    @property
    def heads(self) -> list[str]:
        """Each follower without its last character, by which point it is known that the string has ended."""
        return [tag[:-1] for tag in self.followers]

    @property
    def family(self) -> str:
        """A name for `rabbet inspect` to show."""
        if self.arguments.notation == "elements":
            return "nested tags"
        if self.arguments.is_json:
            return "JSON object" if self.trailer.lstrip().startswith(("}", ",")) else "header and JSON"
        return "tagged" if self.arguments.bare_strings else "Gemma" if self.arguments.fence else "pythonic"


def _are_distinct(one: str, other: str) -> bool:
    """Whether each can be told from the other before its last character."""
    return not (one.startswith(other[:-1]) or other.startswith(one[:-1]))


@dataclass(frozen=True, kw_only=True)
class Dialect:
    format: Literal[1] = 1
    lead: str = ""  # whitespace that opens a reply and is no part of it
    reasoning: Span | None = None
    texts: tuple[Span, ...] = ()  # for families that wrap even plain text; those closed like the first hold the answer
    calls: tuple[Calls, ...] = ()  # the template's own syntax first, then others that models use
    ends: tuple[str, ...] = ()  # markup that ends a turn, beside the model's end tokens

    @property
    def call_joiner(self) -> str:
        """Where each call is a message of its own, the markup between it and the next message, of any kind."""
        if not (self.texts and self.calls) or self.calls[0].closer:
            return ""
        separator, opener = self.calls[0].separator or "", self.calls[0].opener
        return separator.removesuffix(opener) if separator.endswith(opener) else ""

    @property
    def reasoning_marks(self) -> tuple[str, str]:
        """The reasoning's opener and closer, less the whitespace that a model may write or not."""
        span = self.reasoning or Span("", "")
        return (span.opener, span.closer) if self.texts else (span.opener.strip(), span.closer.strip())


def atoms(markup: str) -> list[str]:
    """Splits markup into tags, words and single characters, so that no cut falls inside a special token."""
    return _ATOM.findall(markup)


def common_start(*markups: str) -> str:
    return "".join(_alike([atoms(markup) for markup in markups]))


def common_end(*markups: str) -> str:
    return "".join(reversed(_alike([atoms(markup)[::-1] for markup in markups])))


def first_atom(markup: str) -> str:
    """Includes the whitespace before it."""
    rest = markup.lstrip()
    return markup[: len(markup) - len(rest)] + "".join(atoms(rest)[:1])


def _alike(rows: Sequence[list[str]]) -> list[str]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))]
