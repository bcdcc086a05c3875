"""A turn becomes the tokens that the model reads: rendered by the chat template, and fitted into the context."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, takewhile

from rabbet._backends.backend import CHARACTERS_PER_TOKEN, Turn
from rabbet._backends.overflow import cut_turns, is_instruction, prompt_limit
from rabbet._core.errors import ContextOverflow, InvalidRequest, TemplateError
from rabbet._core.events import Dropped
from rabbet._core.messages import Image, Message
from rabbet._core.salt import current_salt
from rabbet._core.vocabulary import Prompt, Vocabulary
from rabbet._engine.images import ImageChunk, placeholder_tokens
from rabbet._engine.kv.sliding_window import slide
from rabbet._schemas.formats import with_notation_note
from rabbet._templates.template import Conversation, Template, ToolPrompt

ImageTokenizer = Callable[[Image], Sequence[int | ImageChunk]]

# Far more than text needs, so a prompt past this is refused without the time that tokenising it would take.
MAX_CHARACTERS_PER_TOKEN = 64
MIN_PROMPT_LIMIT = 1 << 20
_COUNTED_IMAGES = 1 << 16
_SINKS = 4  # attention sinks: models lean on their very first tokens, whatever those say
_NEAR = 8  # contexts, beyond which a sliding window drops whole turns
_NO_CALLS = "\n\nNo tool can be called now. Answer without one."


@dataclass(frozen=True)
class TokenizedPrompt:
    tokens: list[int]
    images: dict[int, ImageChunk]  # by their first placeholder token
    dropped: Dropped = field(default_factory=Dropped)
    head: int | None = None  # the tokens that a sliding window keeps
    turn: Turn = field(kw_only=True)  # without the messages that were dropped


class PromptBuilder:
    def __init__(
        self,
        vocabulary: Vocabulary,
        template: Template | None,
        context: int,
        tokenize_image: ImageTokenizer | None,
        tool_prompt: Callable[[Turn], ToolPrompt],
    ) -> None:
        self.vocabulary = vocabulary
        self.template = template
        self.context = context
        self._max_characters = max(MIN_PROMPT_LIMIT, MAX_CHARACTERS_PER_TOKEN * context)
        self.tokenize_image = tokenize_image
        self._tool_prompt = tool_prompt
        self._cells: dict[tuple[str | None, bytes], int] = {}  # so that a dropped image is not prepared again

    def build(self, turn: Turn) -> TokenizedPrompt:
        """The prompt, after the turn's overflow policy."""
        if turn.overflow == "error":
            return self.tokenize(turn)
        if turn.overflow == "slide":
            return self._slide(turn)
        return self._drop_turns(turn, prompt_limit(self.context), step=self.context // 4)

    def tokenize(self, turn: Turn) -> TokenizedPrompt:
        """The whole prompt. One that is far too long is refused before it takes time or memory."""
        if (size := _characters(turn)) > self._max_characters:
            raise ContextOverflow(size // CHARACTERS_PER_TOKEN, self.context, estimated=True)
        if any(message.images for message in turn.messages):
            self._check_images(turn.messages)
        chunks: dict[int, ImageChunk] = {}
        tokens = self.vocabulary.tokenize(self._render(turn), partial(self._image_tokens, chunks))
        return TokenizedPrompt(tokens, chunks, turn=turn)

    def _render(self, turn: Turn) -> Prompt:
        if raw := turn.raw:
            return self.vocabulary.parse(raw.text) if raw.parse_special else (raw.text.encode(errors="replace"),)
        if not self.template:
            raise TemplateError("the model has no chat template: give one with --chat-template or chat_template=")
        shown_tools = turn.tools if self.template.capabilities.shows_tools else ()
        conversation = Conversation(
            messages=_shown_messages(turn),
            now=turn.now,
            channels=turn.channels,
            tools=tuple(with_notation_note(tool).as_openai() for tool in shown_tools),
            tool_choice=turn.options.tool_choice,
            tool_prompt=self._tool_prompt(turn),
            thinking=None if turn.options.thinking is None else bool(turn.options.thinking),
            variables=turn.options.template_variables,
        )
        return self.template.render(conversation)

    def checkpoints(self, prompt: TokenizedPrompt) -> list[int]:
        """Where later prompts are likely to diverge: after the system message, and at the last user message."""
        if prompt.head is not None and prompt.dropped:
            return [prompt.head]
        users = [index for index, message in enumerate(prompt.turn.messages) if message.role == "user"]
        return [self._length_before(prompt, index) for index in {*users[:1], *users[-1:]}]

    def shared_length(self, prompt: TokenizedPrompt, begun: Turn) -> int:
        """How much of the prompt is also that of `begun`, however the text of its last message goes on."""
        *earlier, last = begun.messages
        probes = (replace(begun, messages=(*earlier, replace(last, content=last.text + text))) for text in "AB")
        columns = zip(prompt.tokens, *(self.tokenize(probe).tokens for probe in probes), strict=False)
        return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))

    def _drop_turns(self, turn: Turn, limit: int, *, step: int) -> TokenizedPrompt:
        sizes = [self._size_of(index, message) for index, message in enumerate(turn.messages)]
        kept, dropped = cut_turns(turn, sizes, lambda each: len(self.tokenize(each).tokens), limit, step)
        return replace(self.tokenize(kept), dropped=dropped)

    def _slide(self, turn: Turn) -> TokenizedPrompt:
        # Turns that lie far outside the window go whole, so that the history can grow without end.
        context = self.context
        near = self._drop_turns(turn, _NEAR * context, step=_NEAR * context // 2)
        opening = next((index for index, message in enumerate(near.turn.messages) if not is_instruction(message)), 0)
        head = max(self._length_before(near, opening), min(_SINKS, context // 4))
        while head < len(near.tokens) and near.tokens[head - 1] < 0 and near.tokens[head] < 0:  # an image stays whole
            head += 1
        if head > context // 2:
            cause = f"the system message takes {head} tokens, more than half of a context of {context}"
            raise InvalidRequest(f"{cause}, which leaves a window no room to slide", "overflow")
        tokens = slide(near.tokens, head, prompt_limit(context), context)
        dropped = replace(near.dropped, tokens=near.dropped.tokens + len(near.tokens) - len(tokens))
        return replace(near, tokens=tokens, dropped=dropped, head=head)

    def _size_of(self, index: int, message: Message) -> int:
        """Its tokens, without the template's framing."""
        text = _all_text(message)
        tokens = (
            len(self.vocabulary.encode(text.encode(errors="replace")))
            if len(text) < self._max_characters
            else len(text)
        )
        return tokens + sum(self._cells_in(index, message))

    def _length_before(self, prompt: TokenizedPrompt, index: int) -> int:
        """How much of the prompt stays the same whatever a user says in place of the message at `index`."""
        begun = replace(prompt.turn, messages=(*prompt.turn.messages[:index], Message("user")))
        return self.shared_length(prompt, begun)

    def _check_images(self, messages: Sequence[Message]) -> None:
        """Refuses far too many, before all their pixels are held at once."""
        sizes = (cells for index, message in enumerate(messages) for cells in self._cells_in(index, message))
        for count, cells in enumerate(accumulate(sizes), 1):
            if cells > 2 * self.context:
                total = sum(len(message.images) for message in messages)
                raise ContextOverflow(cells * total // count, self.context, estimated=True)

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
            cells = self._cells[key] = len(self._image_tokens({}, image))
        return cells

    def _image_tokens(self, chunks: dict[int, ImageChunk], image: Image) -> list[int]:
        assert self.tokenize_image
        tokens: list[int] = []
        for part in self.tokenize_image(image):
            if isinstance(part, int):
                tokens.append(part)
            else:
                tokens += (cells := placeholder_tokens(part))
                chunks[cells[0]] = part
        return tokens


def _shown_messages(turn: Turn) -> tuple[Message, ...]:
    """A model that may not call is told so, or it writes scraps of a call. At the end, so that the cache is kept."""
    messages = [message.with_preamble() for message in turn.messages]
    asking = [index for index, message in enumerate(messages) if message.role in ("user", "tool")]
    if turn.tools and turn.options.tool_choice == "none" and asking:
        content = (last := messages[asking[-1]]).content
        content = content + _NO_CALLS if isinstance(content, str) else (*content, _NO_CALLS)
        messages[asking[-1]] = replace(last, content=content)
    return tuple(messages)


def _characters(turn: Turn) -> int:
    """About how much the prompt is made from."""
    if turn.raw:
        return len(turn.raw.text)
    messages = sum(len(_all_text(each)) + len(each.name or "") + len(each.tool_call_id or "") for each in turn.messages)
    return messages + sum(len(tool.description) + len(str(tool.parameters)) for tool in turn.tools)


def _all_text(message: Message) -> str:
    calls = (f"{call.name}{call.shown_arguments}" for call in message.tool_calls)
    return "".join([message.preamble, message.text, *message.channels.values(), *calls])
