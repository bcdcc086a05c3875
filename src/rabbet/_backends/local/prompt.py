"""A turn becomes the tokens that the model reads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, takewhile

from rabbet._backends.backend import CHARACTERS_PER_TOKEN, Turn
from rabbet._core.errors import ContextOverflow, InvalidRequest, TemplateError, Unsupported
from rabbet._core.messages import Image, Message
from rabbet._core.salt import current_salt
from rabbet._core.vocabulary import Prompt, Vocabulary
from rabbet._engine.images import ImageChunk, placeholder_tokens
from rabbet._templates.template import Conversation, Template, ToolPrompt

ImageTokenizer = Callable[[Image], Sequence[int | ImageChunk]]

# Far more than text needs, so a prompt past this is refused without the time that tokenising it would take.
MAX_CHARACTERS_PER_TOKEN = 64
MIN_PROMPT_LIMIT = 1 << 20
_COUNTED_IMAGES = 1 << 16
_NO_CALLS = "\n\nNo tool can be called now. Answer without one."


@dataclass(frozen=True)
class Tokenized:
    tokens: list[int]
    images: dict[int, ImageChunk]  # by their first stand-in


class PromptBuilder:
    def __init__(
        self,
        vocabulary: Vocabulary,
        template: Template | None,
        context: int,
        see: ImageTokenizer | None,
        tool_prompt: Callable[[Turn], ToolPrompt],
    ) -> None:
        self.vocabulary = vocabulary
        self.template = template
        self.context = context
        self.max_characters = max(MIN_PROMPT_LIMIT, MAX_CHARACTERS_PER_TOKEN * context)
        self.see = see
        self._tool_prompt = tool_prompt
        self._cells: dict[tuple[str | None, bytes], int] = {}  # so that a dropped image is not prepared again

    def tokenize(self, turn: Turn) -> Tokenized:
        if (size := _characters(turn)) > self.max_characters:
            raise ContextOverflow(size // CHARACTERS_PER_TOKEN, self.context, estimated=True)
        images = [image for message in turn.messages for image in message.images]
        sizes = (cells for index, message in enumerate(turn.messages) for cells in self._cells_in(index, message))
        for count, cells in enumerate(accumulate(sizes), 1):
            if cells > 2 * self.context:  # before all their pixels are held at once
                raise ContextOverflow(cells * len(images) // count, self.context, estimated=True)
        chunks: dict[int, ImageChunk] = {}
        return Tokenized(self.vocabulary.tokenize(self._render(turn), partial(self._look_at, chunks)), chunks)

    def size_of(self, index: int, message: Message) -> int:
        """Its tokens, without the template's framing."""
        text = _all_text(message)
        tokens = (
            len(self.vocabulary.encode(text.encode(errors="replace"))) if len(text) < self.max_characters else len(text)
        )
        return tokens + sum(self._cells_in(index, message))

    def shared_length(self, turn: Turn, tokens: list[int], index: int) -> int:
        """How much of the prompt stays the same whatever a user says in place of the message at `index`."""
        probes = (replace(turn, messages=(*turn.messages[:index], Message("user", text))) for text in "AB")
        columns = zip(tokens, *(self.tokenize(probe).tokens for probe in probes), strict=False)
        return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))

    def _cells_in(self, index: int, message: Message) -> Iterator[int]:
        """Of each image. This is the first look at its pixels, which may be damaged."""
        for place, part in enumerate(message.parts):
            if isinstance(part, Image):
                try:
                    yield self._cells_of(part)
                except InvalidRequest as error:
                    where = f"messages[{index}].content[{place}]"
                    raise InvalidRequest(f"{where}: {error}", where) from error

    def _cells_of(self, image: Image) -> int:
        if (cells := self._cells.get(key := (current_salt(), image.digest))) is None:
            if len(self._cells) > _COUNTED_IMAGES:
                self._cells.clear()
            cells = self._cells[key] = len(self._look_at({}, image)) if self.see else 0
        return cells

    def _look_at(self, images: dict[int, ImageChunk], image: Image) -> list[int]:
        assert self.see
        tokens: list[int] = []
        for part in self.see(image):
            if isinstance(part, int):
                tokens.append(part)
            else:
                tokens += (cells := placeholder_tokens(part))
                images[cells[0]] = part
        return tokens

    def _render(self, turn: Turn) -> Prompt:
        if raw := turn.raw:
            return self.vocabulary.parse(raw.text) if raw.parse_special else (raw.text.encode(errors="replace"),)
        if not self.template:
            raise TemplateError("the model has no chat template: give one with --chat-template or chat_template=")
        if not self.see and (places := [index for index, message in enumerate(turn.messages) if message.images]):
            raise Unsupported(
                f"messages[{places[0]}] holds an image, but the model reads text only: it has no projector"
            )
        conversation = Conversation(
            messages=_shown_messages(turn),
            now=turn.now,
            channels=turn.channels,
            tools=tuple(tool.as_openai() for tool in turn.tools if self.template.capabilities.shows_tools),
            tool_choice=turn.options.tool_choice,
            tool_prompt=self._tool_prompt(turn),
            thinking=None if turn.options.thinking is None else bool(turn.options.thinking),
            variables=turn.options.template_variables,
        )
        return self.template.render(conversation)


def _shown_messages(turn: Turn) -> tuple[Message, ...]:
    """A model that is kept from calling, and not told so, writes scraps of a call. Told last, it keeps its cache."""
    messages = [message.with_preamble() for message in turn.messages]
    asking = [index for index, message in enumerate(messages) if message.role in ("user", "tool")]
    if turn.tools and turn.options.tool_choice == "none" and asking:
        content = (last := messages[asking[-1]]).content
        told = content + _NO_CALLS if isinstance(content, str) else (*content, _NO_CALLS)
        messages[asking[-1]] = replace(last, content=told)
    return tuple(messages)


def _characters(turn: Turn) -> int:
    """About how much the prompt is made from."""
    if turn.raw:
        return len(turn.raw.text)
    said = sum(len(_all_text(each)) + len(each.name or "") + len(each.tool_call_id or "") for each in turn.messages)
    return said + sum(len(tool.description) + len(str(tool.parameters)) for tool in turn.tools)


def _all_text(message: Message) -> str:
    calls = (f"{call.name}{call.shown_arguments}" for call in message.tool_calls)
    return "".join([message.preamble, message.text, *message.channels.values(), *calls])
