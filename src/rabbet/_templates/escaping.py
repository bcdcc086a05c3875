"""Escapes special tokens in what users and tools wrote, so that only a template's own markup becomes special tokens.

An escape marker is inserted wherever a special token could begin or end in such text, so that none forms even when a
template joins or edits it. The markers are removed once the rendered text has been split at its special tokens.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

from rabbet._core.errors import InvalidRequest
from rabbet._core.messages import REASONING, Image, Message, Part, ToolCall
from rabbet._core.vocabulary import Piece, Prompt, Vocabulary
from rabbet._templates.template import Conversation


def _nonce() -> str:
    """Digits come through every filter unchanged, `tojson` and `upper` included, and no text holds these by chance."""
    return str(secrets.randbelow(9 * 10**17) + 10**17)


_MARKER, _IMAGE, _MARKUP = _nonce(), _nonce(), _nonce()
IMAGE_PLACEHOLDER = re.compile(rf"{_IMAGE}(\d{{8}})")
_MARKUP_PLACEHOLDER = re.compile(rf"{_MARKUP}(\d{{8}})")
END_PLACEHOLDER = _nonce()
_TAG = r"</?[\w:]{1,40}>"
_WORD = re.compile(r"[\w.-]*")


class Escaper:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._special_texts = "\n".join(vocabulary.specials)
        openers, closers = (_punctuation(text[end] for text in vocabulary.specials) for end in (0, -1))
        self._edges = re.compile(f"(?<={openers})|(?={closers})")
        self._tags = re.compile(f"{vocabulary.special_pattern.pattern}|{_TAG}")

    def escape_text(self, text: str) -> str:
        text = self._edges.sub(_MARKER, text)
        # What is left begins and ends with letters or spaces, which are too common to mark everywhere.
        cuts = [0, *(start + 1 for start in self.vocabulary.special_starts(text)), len(text)]
        return _MARKER.join(text[start:end] for start, end in pairwise(cuts))

    def escape_reply(self, text: str) -> str:
        """Leaves tags such as `<think>` whole unless they hold a control token: templates look for them in replies."""
        parts, position = [], 0
        for tag in self._tags.finditer(text):
            specials = (piece for piece in self.vocabulary.parse(tag[0]) if not isinstance(piece, bytes))
            if not any(special.control for special in specials):
                parts += [self.escape_text(text[position : tag.start()]), tag[0]]
                position = tag.end()
        return "".join([*parts, self.escape_text(text[position:])])

    def escape_label(self, label: str) -> str:
        """A name, id or key, which a template may put between brackets of its own."""
        word = found[0] if (found := _WORD.match(label)) else ""
        if not label or word not in self._special_texts:
            return self.escape_text(label)
        return self.escape_text(word) + _MARKER + self.escape_text(label[len(word) :])

    def escape_json(self, value: Any, *, labelled: bool = False) -> Any:
        """A copy of JSON data. Pass `labelled` to escape its keys as labels, unless templates look them up."""
        if isinstance(value, str):
            return self.escape_text(value)
        if isinstance(value, Mapping):
            key = self.escape_label if labelled else self.escape_text
            return {key(str(name)): self.escape_json(item, labelled=labelled) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape_json(item, labelled=labelled) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        raise InvalidRequest(f"a chat template takes only JSON data, not {type(value).__name__}")

    def escape_tool(self, tool: Mapping[str, Any]) -> dict[str, Any]:
        copy: dict[str, Any] = self.escape_json(tool)
        copy["function"]["name"] = self.escape_label(tool["function"]["name"])
        return copy


class PromptEscaper:
    """Escapes one conversation. Images, and markup that the template must not touch, become numbered placeholders."""

    def __init__(self, escaper: Escaper, conversation: Conversation) -> None:
        self._escaper = escaper
        self._channels = [channel for channel in conversation.channels if channel.in_prompt]
        self._tool_prompt = conversation.tool_prompt
        self._images: list[Image] = []
        self._markup: list[str] = []
        self.messages = self._with_tool_prompt([*map(self._message, conversation.messages)])

    def to_prompt(self, rendered: str, prefix: Iterable[Piece] = ()) -> Prompt:
        """Splits a template's output into text, special tokens and images, and undoes the escaping."""
        vocabulary, marker = self._escaper.vocabulary, _MARKER.encode()
        pieces: list[Piece | Image] = list(prefix)
        for index, run in enumerate(IMAGE_PLACEHOLDER.split(self._restore(rendered))):
            pieces += [self._images[int(run)]] if index % 2 else vocabulary.parse(run)
        unescaped = (piece.replace(marker, b"") if isinstance(piece, bytes) else piece for piece in pieces)
        return _with_single_bos([piece for piece in unescaped if piece], vocabulary)

    def to_text(self, rendered: str) -> str:
        return unescape(self._restore(rendered))

    def _with_tool_prompt(self, messages: list[Message]) -> list[Message]:
        usage = self._tool_prompt.usage and self._placeholder(self._tool_prompt.usage)
        if not (added := [text for text in (self._escaper.escape_text(self._tool_prompt.tools), usage) if text]):
            return messages
        if messages and messages[0].role in ("system", "developer"):
            return [replace(messages[0], content="\n\n".join([messages[0].text, *added])), *messages[1:]]
        return [Message("system", "\n\n".join(added)), *messages]

    def _message(self, message: Message) -> Message:
        """Its content becomes one string, inline channels included. Of the other channels, only reasoning is kept."""
        escaper = self._escaper
        inline = [channel for channel in self._channels if message.channels.get(channel.name)]
        content = "".join(
            self._placeholder(c.opener) + escaper.escape_reply(message.channels[c.name]) + self._placeholder(c.closer)
            for c in inline
        )
        reasoning = "" if any(channel.name == REASONING for channel in inline) else message.reasoning
        return replace(
            message,
            content=content + self._content(message),
            name=message.name and escaper.escape_label(message.name),
            channels={REASONING: escaper.escape_reply(reasoning)} if reasoning else {},
            tool_calls=tuple(map(self._call, message.tool_calls)),
            tool_call_id=message.tool_call_id and escaper.escape_label(message.tool_call_id),
        )

    def _call(self, call: ToolCall) -> ToolCall:
        escaper, serialize = self._escaper, self._tool_prompt.serialize_string
        arguments = {key: serialize(v) if isinstance(v, str) else v for key, v in call.shown_arguments.items()}
        call_id, name = map(escaper.escape_label, (call.id, call.name))
        return ToolCall(call_id, name, escaper.escape_json(arguments, labelled=True))

    def _content(self, message: Message) -> str:
        escape = self._escaper.escape_reply if message.role == "assistant" else self._escaper.escape_text
        runs = []
        before: Part | None = None
        for part in message.parts:
            if isinstance(part, Image):
                runs.append(f"{_IMAGE}{len(self._images):08}")
                self._images.append(part)
            else:
                runs += ["\n" if isinstance(before, str) else "", escape(part)]
            before = part
        return "".join(runs)

    def _placeholder(self, markup: str) -> str:
        self._markup.append(markup)
        return f"{_MARKUP}{len(self._markup) - 1:08}"

    def _restore(self, rendered: str) -> str:
        return _MARKUP_PLACEHOLDER.sub(lambda found: self._markup[int(found[1])], rendered)


def hide_from_template(markup: str) -> str:
    """Markup that still becomes tokens, but that a template does not recognise at the start of a message."""
    return _MARKER + markup


def unescape(escaped: str) -> str:
    """Removes markers and placeholders, for people to read."""
    text = IMAGE_PLACEHOLDER.sub("<image>", _MARKUP_PLACEHOLDER.sub("", escaped))
    return text.replace(_MARKER, "").replace(END_PLACEHOLDER, "")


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
