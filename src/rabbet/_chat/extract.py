"""`Chat.extract`: asks for a document's value at once if it fits the context, and else for each part's."""

import json
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic

from rabbet._backends.backend import Capabilities
from rabbet._backends.overflow import prompt_limit
from rabbet._chat.reply import Reply, T
from rabbet._chat.validation import read_value
from rabbet._core.arguments import check_count, check_flag
from rabbet._core.errors import ContextOverflow, InvalidOutput, InvalidRequest, RabbetError, Unsupported
from rabbet._core.events import Usage, add_up
from rabbet._core.messages import Image, Source
from rabbet._core.options import Options
from rabbet._core.salt import salted
from rabbet._documents.document import Document, Span
from rabbet._documents.merge import Conflict, merge, sources_of
from rabbet._documents.schemas import PartSchema, Rules
from rabbet._documents.split import MAX_SCANS, MIN_PART, split
from rabbet._schemas.digits import Written, dumps
from rabbet._schemas.quotes.keyword import has_quotes
from rabbet._schemas.quotes.passages import Passages
from rabbet._schemas.schema import Schema

if TYPE_CHECKING:
    from rabbet._chat.chat import Chat

Ask = Callable[[str], str]  # makes the message for a text

_ON_PARTS = (
    "\n\n(That is only one part of a longer document. Give all that this part states. "
    "For anything that it does not state, give null, or [] for a list. Never guess.)"
)
_PART_SHARE = 0.4  # of the free context. The rest is for the reply, since JSON can be longer than its text
_MIN_ROOM = 64  # tokens
_LONG_TOKEN = 5  # characters, for the first guess at a part
_SHORT_TOKEN, _IMAGE_TOKENS = 3, 1500  # bytes and tokens, for a server that cannot count
_MARKUP = 300  # tokens that a template may add
_LISTED = 10


@dataclass(frozen=True, kw_only=True)
class Extraction(Generic[T]):
    """What `Chat.extract` took from a document."""

    value: T
    """Of the schema's type, and valid under the whole schema."""
    text: str = field(repr=False)
    """The value as JSON, before a type's validators."""
    sources: Mapping[str, Span] = field(repr=False)
    """By path, where the value's strings stand in the document."""
    conflicts: tuple[Conflict, ...] = ()
    """The fields for which parts gave different values."""
    parts: tuple[Span, ...] = field(repr=False)
    """What the model read at a time. There is only one if the document fits the context."""
    skipped_pages: tuple[int, ...] = ()
    """The scans that `skip_scans` left out."""
    closed: tuple[str, ...] = ()
    """As in `Reply`. Always empty for several parts."""
    overruled: tuple[str, ...] = ()
    """As in `Reply`. For several parts, the paths are those in each part's own value."""
    usage: Usage = field(repr=False)
    """Token counts, summed over the parts."""


def after_prompt(prompt: str | None) -> Ask:
    if not isinstance(prompt, str | None):
        raise InvalidRequest(f"the prompt must be a string, not {type(prompt).__name__}", "prompt")
    return lambda text: f"{prompt}\n\n{text}" if prompt else text


@dataclass(frozen=True)
class Extractor:
    """`arguments` are the caller's options, and `options` the same once they are checked."""

    chat: "Chat"
    capabilities: Capabilities
    schema: Schema | None
    arguments: Mapping[str, Any]
    options: Options
    part_size: int | None = None
    skip_scans: bool = False

    def __post_init__(self) -> None:
        check_count("part_size", self.part_size, MIN_PART)
        check_flag("skip_scans", self.skip_scans)

    def extract(self, document: Document, ask: Ask) -> Extraction:
        if self.schema is None:
            raise InvalidRequest("extract needs a schema, by which the parts' answers are merged", "schema")
        self.check(document)
        outcome = self._at_once(document, ask) if self.fits(document, ask) else self.in_parts(document, ask)
        if isinstance(outcome, RabbetError):
            raise outcome
        return outcome

    def check(self, document: Document) -> None:
        """Raises unless the model can read all that it is to read."""
        if not document.text.strip() or (self.skip_scans and 0 < len(document.scans) == len(document.pages)):
            raise InvalidRequest("the document has no text" + ", only scans" * bool(document.scans), "document")
        if document.scans and not self.skip_scans:
            cause = f"{name_pages(document.scans)} scanned, with no text"
            remedy = "run OCR on the file, or leave that out with --skip-scans or skip_scans=True"
            if not self.capabilities.images:
                raise Unsupported(f"{cause}, and the model reads text only: use a vision model, {remedy}")
            if self.schema and has_quotes(self.schema.compiled.json):
                raise Unsupported(f"{cause} for the schema to quote: {remedy}")

    def fits(self, document: Document, ask: Ask) -> bool:
        """Whether to send it whole. So it is if no part would fit either, for the error that says why."""
        if self.schema is None:
            return True
        if self.part_size and len(document.text) > self.part_size:
            return False
        if not (context := self.capabilities.context):
            return True
        limit = context - min(self.options.max_tokens or context, context - prompt_limit(context))
        if not self._shows_scans(document) and self._bytes(ask(document.text), self.schema) + _MARKUP <= limit:
            return True  # no token is shorter than a byte, so a server need not be asked to count
        if self._room(ask) < _MIN_ROOM:
            return True
        if len(document.text) > 4 * _LONG_TOKEN * context or (
            self._shows_scans(document) and document.scans[MAX_SCANS:]
        ):
            return False
        return self._count(ask(document.text), self.images(document), self.schema) <= limit

    def images(self, document: Document, part: Span | None = None) -> list[Image]:
        pages = () if self.skip_scans else document.scans_in(part) if part else document.scans
        return [document.render(page) for page in pages if document.render]

    def needs_smaller_parts(self, outcome: Reply | RabbetError) -> bool:
        """Whether the context cut the reply off, and the text took enough of it for less text to help."""
        if not (self.schema and isinstance(outcome, Reply)) or outcome.finish_reason != "length":
            return False
        taken = outcome.usage.prompt_tokens - self._overhead
        return self.options.max_tokens is None and taken > ((self.capabilities.context or 0) - self._overhead) // 8

    def in_parts(self, document: Document, ask: Ask, *, halved: bool = False) -> Extraction | RabbetError:
        """As in `Chat.map`, a failure is returned if it is the document's fault, and raised if it is not."""
        whole = document.span(0, len(document.text))
        waiting = self._halves(document, whole, ask) if halved else self._split(document, whole, ask)
        replies: dict[Span, Reply] = {}
        spent = Usage()
        while waiting:
            rows = ({"id": part, **self._request(document, part, ask)} for part in waiting)
            again: list[Span] = []
            with closing(self.chat.map(rows, schema=self._part_schema, **self.arguments)) as outcomes:
                for part, outcome in outcomes:
                    spent = add_up(spent, outcome.usage) if isinstance(outcome, Reply) else spent
                    if self.needs_smaller_parts(outcome) and len(halves := self._halves(document, part, ask)) > 1:
                        again += halves
                    elif isinstance(outcome, Reply) and outcome.valid and not outcome.closed:
                        replies[part] = outcome
                    else:
                        return _failure(outcome, part)
            waiting = again
        try:
            return self._merged(document, dict(sorted(replies.items(), key=lambda each: each[0].start)), spent)
        except InvalidOutput as error:
            return error

    def _at_once(self, document: Document, ask: Ask) -> Extraction | RabbetError:
        row = {"prompt": ask(document.text), "images": self.images(document)}
        [(_, reply)] = self.chat.map([row], schema=self.schema, **self.arguments)
        if self.needs_smaller_parts(reply):
            return self.in_parts(document, ask, halved=True)
        if isinstance(reply, RabbetError):
            return reply
        value, text = reply.value, _answer(reply)
        sources = sources_of(document, json.loads(text, parse_float=Written))
        has_offsets = self.schema and has_quotes(self.schema.compiled.json)  # which count from the message's start
        return Extraction(
            value=self._validated(document, text, sources) if has_offsets else value,
            text=text,
            sources=sources,
            parts=(document.span(0, len(document.text)),),
            skipped_pages=document.scans * self.skip_scans,
            closed=reply.closed,
            overruled=reply.overruled,
            usage=reply.usage,
        )

    def _merged(self, document: Document, replies: dict[Span, Reply], usage: Usage) -> Extraction:
        assert self.schema
        values = ((part, json.loads(_answer(reply), parse_float=Written)) for part, reply in replies.items())
        merged = merge(document, values, Rules.of(self.schema))
        text = dumps(merged.value, ensure_ascii=False)
        try:
            value = self._validated(document, text, merged.sources)
        except InvalidOutput as error:
            missing = ", ".join(path or "/" for path in merged.missing[:_LISTED])
            cause = f"no part of the document states {missing:.300}, which the schema requires"
            problem = str(error).replace("the reply", f"the value that was merged from {len(replies)} parts", 1)
            raise InvalidOutput(cause if missing else problem, text) from None
        return Extraction(
            value=value,
            text=text,
            sources=merged.sources,
            conflicts=tuple(replace(each, values=tuple(json.loads(dumps(each.values)))) for each in merged.conflicts),
            parts=tuple(replies),
            skipped_pages=document.scans * self.skip_scans,
            overruled=tuple(dict.fromkeys(path for reply in replies.values() for path in reply.overruled)),
            usage=usage,
        )

    def _validated(self, document: Document, text: str, sources: Mapping[str, Span]) -> Any:
        assert self.schema
        with salted(self.options.cache_salt):
            validation = read_value(
                self.schema, text, (0, len(text)), _Located(document, sources), self.options.validation_context
            )
        if validation.problem:
            raise InvalidOutput(validation.problem, text)
        return validation.value

    def _halves(self, document: Document, part: Span, ask: Ask) -> list[Span]:
        return self._split(document, part, ask, (part.end - part.start) * 2 // 3)  # with their overlap

    def _split(self, document: Document, whole: Span, ask: Ask, size: int | None = None) -> list[Span]:
        size = size or self.part_size or len(document.text)
        if not self.capabilities.context or (free := self._room(ask)) < _MIN_ROOM:
            return list(split(document, whole, size, lambda part: 0))
        fixed = self._count(ask("…") + _ON_PARTS, [], self._part_schema)
        room = max(_MIN_ROOM // 2, int((self.capabilities.context - fixed) * _PART_SHARE))

        def load(part: Span) -> float:
            request = self._request(document, part, ask)
            return (self._count(request["prompt"], request["images"], self._part_schema) - fixed) / room

        return list(split(document, whole, min(size, _LONG_TOKEN * min(room, free)), load))

    def _request(self, document: Document, part: Span, ask: Ask) -> dict[str, Any]:
        tables = (names for rows, names in document.column_names.items() if rows.start < part.start < rows.end)
        columns = "".join(f"(The columns are: {names})\n" for names in tables)
        prompt = ask(columns + document.text[part.start : part.end].rstrip()) + _ON_PARTS
        return {"prompt": prompt, "images": self.images(document, part)}

    def _shows_scans(self, document: Document) -> bool:
        return bool(document.scans) and not self.skip_scans

    def _room(self, ask: Ask) -> int:
        """About the tokens that are left for a text and the reply."""
        return (self.capabilities.context or 0) - self._overhead - _size(ask("…")) // _LONG_TOKEN

    @cached_property
    def _overhead(self) -> int:
        """The tokens of the chat's own messages and of the schema."""
        return self._count("…", [], self.schema)

    @cached_property
    def _part_schema(self) -> Schema:
        assert self.schema
        with salted(self.options.cache_salt):
            return PartSchema(self.schema)

    def _count(self, prompt: str, images: list[Image], schema: Schema | None) -> int:
        try:
            return self.chat.count_tokens(prompt, images=images, schema=schema, **self.arguments)
        except ContextOverflow as error:
            return error.prompt_tokens
        except RabbetError:  # some servers cannot count, and any other fault comes up again with the request
            return self._bytes(prompt, schema) // _SHORT_TOKEN + len(images) * _IMAGE_TOKENS

    def _bytes(self, prompt: str, schema: Schema | None) -> int:
        history = (each.preamble + each.text for each in self.chat.messages)
        return sum(map(_size, [prompt, *history, schema.compiled.instruction if schema else ""]))


class _Located(Passages):
    """A document whose value's strings have been found already, each in the part that gave it."""

    def __init__(self, document: Document, sources: Mapping[str, Span]) -> None:
        super().__init__([document.text])
        self._sources = {path: Source(0, span.start, span.end) for path, span in sources.items()}
        self._strings = {document.text[span.start : span.end] for span in sources.values()}

    def __contains__(self, string: str) -> bool:
        return string in self._strings or string in self.texts[0]

    def locate(self, strings: Mapping[str, str]) -> dict[str, Source]:
        others = {path: string for path, string in strings.items() if path not in self._sources}
        return super().locate(others) | self._sources


def name_pages(pages: tuple[int, ...]) -> str:
    """The start of a sentence about them."""
    listed = ", ".join(map(str, pages[:_LISTED])) + f" and {len(pages) - _LISTED} more" * (len(pages) > _LISTED)
    return f"page {listed} is" if len(pages) == 1 else f"pages {listed} are"


def _answer(reply: Reply) -> str:
    """Without what the model wrote before it called a tool."""
    return reply.new_messages[-1].text


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def _failure(outcome: Reply | RabbetError, part: Span) -> RabbetError:
    where = f"in the part from character {part.start:,} to {part.end:,}" + f" (page {part.page})" * bool(part.page)
    if isinstance(outcome, Reply):
        return InvalidOutput(f"{where}, {outcome.problem or 'the reply was cut short'}", outcome.text)
    return InvalidOutput(f"{where}, {outcome}", outcome.text) if isinstance(outcome, InvalidOutput) else outcome
