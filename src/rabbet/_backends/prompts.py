"""A turn becomes the tokens that the model reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rabbet._backends.backend import Turn
from rabbet._engine.pictures import Picture, stand_ins
from rabbet._errors import InvalidRequest, TemplateError, Unsupported
from rabbet._messages import Image, Message
from rabbet._prompt import Prompt
from rabbet._templates.template import Conversation, Template
from rabbet._vocabulary import Vocabulary

Sight = Callable[[Image], Sequence[int | Picture]]

# Far more than text needs, so a prompt past this is refused without the time that tokenising it would take.
MAX_CHARACTERS_PER_TOKEN = 64
MIN_PROMPT_LIMIT = 1 << 20


@dataclass(frozen=True)
class Tokenized:
    tokens: list[int]
    pictures: dict[int, Picture]  # by their first stand-in


@dataclass(frozen=True)
class Prompter:
    vocabulary: Vocabulary
    template: Template | None
    context: int
    see: Sight | None = None

    def tokenize(self, turn: Turn) -> Tokenized:
        size = len(turn.raw.text) if turn.raw else sum(len(m.text) + len(m.reasoning) for m in turn.messages)
        if size > max(MIN_PROMPT_LIMIT, MAX_CHARACTERS_PER_TOKEN * self.context):
            raise InvalidRequest(
                f"the prompt has {size} characters, far beyond a context of {self.context} tokens", "messages"
            )
        pictures: dict[int, Picture] = {}

        def look_at(image: Image) -> list[int]:
            assert self.see
            tokens: list[int] = []
            for part in self.see(image):
                if isinstance(part, int):
                    tokens.append(part)
                else:
                    tokens += (cells := stand_ins(part))
                    pictures[cells[0]] = part
            return tokens

        return Tokenized(self.vocabulary.tokenize(self._render(turn), look_at), pictures)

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
            messages=tuple(map(_with_preamble, turn.messages)),
            now=turn.now,
            channels=turn.channels,
            thinking=turn.options.thinking,
            variables=turn.options.template_variables,
        )
        return self.template.render(conversation)


def _with_preamble(message: Message) -> Message:
    if not message._preamble:
        return message
    if isinstance(message.content, str):
        return replace(message, content=message._preamble + message.content)
    return replace(message, content=(message._preamble, *message.content))
