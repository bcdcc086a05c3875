"""Keeps what people and tools wrote from turning into special tokens on its way through a template.

A wedge goes into every place where a special token could begin or end in such text, so that none forms even when a
template joins or edits it. Once the template's own markup has become tokens, the wedges come out.
"""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from rabbet._core.errors import InvalidRequest
from rabbet._core.messages import REASONING, Channel, Image, Message, Part, ToolCall
from rabbet._core.vocabulary import Piece, Prompt, Vocabulary
from rabbet._templates.template import ToolPrompt


def _nonce() -> str:
    """Digits come through every filter unchanged, `tojson` and `upper` included, and no text holds these by chance."""
    return str(secrets.randbelow(9 * 10**17) + 10**17)


_WEDGE, _IMAGE, _MARKUP = _nonce(), _nonce(), _nonce()
IMAGE_MARK = re.compile(rf"{_IMAGE}(\d{{8}})")
_MARKUP_MARK = re.compile(rf"{_MARKUP}(\d{{8}})")
END_MARK = _nonce()
_TAG = r"</?[\w:]{1,40}>"
_WORD = re.compile(r"[\w.-]*")


class Shield:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        spellings = vocabulary.specials
        self._spellings = "\n".join(spellings)
        openers, closers = (_punctuation(spelling[end] for spelling in spellings) for end in (0, -1))
        self._edges = re.compile(f"(?<={openers})|(?={closers})")
        self._tags = re.compile(f"{vocabulary.special_pattern.pattern}|{_TAG}")

    def text(self, text: str) -> str:
        text = self._edges.sub(_WEDGE, text)
        # What is left begins and ends with letters or spaces, which are too common to wedge everywhere.
        cuts = [0, *(start + 1 for start in self.vocabulary.special_starts(text)), len(text)]
        return _WEDGE.join(text[start:end] for start, end in pairwise(cuts))

    def reply(self, text: str) -> str:
        """Leaves tags such as `<think>` whole unless they hold a control token: templates look for them in replies."""
        parts, position = [], 0
        for tag in self._tags.finditer(text):
            specials = (piece for piece in self.vocabulary.parse(tag[0]) if not isinstance(piece, bytes))
            if not any(special.control for special in specials):
                parts += [self.text(text[position : tag.start()]), tag[0]]
                position = tag.end()
        return "".join([*parts, self.text(text[position:])])

    def label(self, label: str) -> str:
        """A name, id or key, which a template may put between brackets of its own."""
        word = found[0] if (found := _WORD.match(label)) else ""
        if not label or word not in self._spellings:
            return self.text(label)
        return self.text(word) + _WEDGE + self.text(label[len(word) :])

    def data(self, value: Any, *, labelled: bool = False) -> Any:
        """A copy of JSON data. Its keys are `labelled` unless templates look them up."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, Mapping):
            key = self.label if labelled else self.text
            return {key(str(name)): self.data(item, labelled=labelled) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(item, labelled=labelled) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        raise InvalidRequest(f"a chat template takes only JSON data, not {type(value).__name__}")

    def tool(self, tool: Mapping[str, Any]) -> dict[str, Any]:
        copy: dict[str, Any] = self.data(tool)
        copy["function"]["name"] = self.label(tool["function"]["name"])
        return copy


class Draft:
    """One prompt in the making. Images, and markup that the template must not touch, travel as numbered marks."""

    def __init__(self, shield: Shield, channels: Sequence[Channel]) -> None:
        self._shield = shield
        self._channels = [channel for channel in channels if channel.in_prompt]
        self._images: list[Image] = []
        self._markup: list[str] = []

    def messages(self, messages: Iterable[Message], tool_prompt: ToolPrompt) -> list[Message]:
        safe = [self._message(message, tool_prompt) for message in messages]
        told = list(
            filter(None, [self._shield.text(tool_prompt.tools), tool_prompt.usage and self._mark(tool_prompt.usage)])
        )
        if not told:
            return safe
        if safe and safe[0].role in ("system", "developer"):
            return [replace(safe[0], content="\n\n".join([safe[0].text, *told])), *safe[1:]]
        return [Message("system", "\n\n".join(told)), *safe]

    def _message(self, message: Message, tool_prompt: ToolPrompt) -> Message:
        """The message made safe, with a string for content and no channel but reasoning that is not yet in it."""
        shield = self._shield
        inline = [channel for channel in self._channels if message.channels.get(channel.name)]
        content = "".join(
            self._mark(channel.opener) + shield.reply(message.channels[channel.name]) + self._mark(channel.closer)
            for channel in inline
        )
        reasoning = "" if any(channel.name == REASONING for channel in inline) else message.reasoning
        return replace(
            message,
            content=content + self._content(message),
            name=message.name and shield.label(message.name),
            channels={REASONING: shield.reply(reasoning)} if reasoning else {},
            tool_calls=tuple(self._call(call, tool_prompt) for call in message.tool_calls),
            tool_call_id=message.tool_call_id and shield.label(message.tool_call_id),
        )

    def _call(self, call: ToolCall, tool_prompt: ToolPrompt) -> ToolCall:
        shield, given = self._shield, call.shown_arguments.items()
        arguments = {key: tool_prompt.spell_string(value) if isinstance(value, str) else value for key, value in given}
        return ToolCall(shield.label(call.id), shield.label(call.name), shield.data(arguments, labelled=True))

    def prompt(self, rendered: str, prefix: Iterable[Piece] = ()) -> Prompt:
        vocabulary, wedge = self._shield.vocabulary, _WEDGE.encode()
        pieces: list[Piece | Image] = list(prefix)
        for index, run in enumerate(IMAGE_MARK.split(self._restore(rendered))):
            pieces += [self._images[int(run)]] if index % 2 else vocabulary.parse(run)
        bare = (piece.replace(wedge, b"") if isinstance(piece, bytes) else piece for piece in pieces)
        return _with_single_bos([piece for piece in bare if piece], vocabulary)

    def text(self, rendered: str) -> str:
        return plain(self._restore(rendered))

    def _content(self, message: Message) -> str:
        guard = self._shield.reply if message.role == "assistant" else self._shield.text
        runs = []
        before: Part | None = None
        for part in message.parts:
            if isinstance(part, Image):
                runs.append(f"{_IMAGE}{len(self._images):08}")
                self._images.append(part)
            else:
                runs += ["\n" if isinstance(before, str) else "", guard(part)]
            before = part
        return "".join(runs)

    def _mark(self, markup: str) -> str:
        self._markup.append(markup)
        return f"{_MARKUP}{len(self._markup) - 1:08}"

    def _restore(self, rendered: str) -> str:
        return _MARKUP_MARK.sub(lambda mark: self._markup[int(mark[1])], rendered)


def disguise(markup: str) -> str:
    """Markup that still becomes tokens, but that a template does not recognise at the start of a message."""
    return _WEDGE + markup


def plain(shielded: str) -> str:
    """For people to read."""
    return IMAGE_MARK.sub("<image>", _MARKUP_MARK.sub("", shielded)).replace(_WEDGE, "").replace(END_MARK, "")


def _punctuation(characters: Iterable[str]) -> str:
    found = sorted({character for character in characters if not (character.isalnum() or character.isspace())})
    return f"[{re.escape(''.join(found))}]" if found else "(?!)"


def _with_single_bos(pieces: list[Piece | Image], vocabulary: Vocabulary) -> Prompt:
    """Drops what precedes the last opening BOS: another BOS, or stray space that would make the tokenizer add one."""
    start = 0
    for index, piece in enumerate(pieces):
        if piece == vocabulary.bos:
            start = index
        elif not (vocabulary.adds_bos and isinstance(piece, bytes) and piece.isspace()):
            break
    return tuple(pieces[start:])
