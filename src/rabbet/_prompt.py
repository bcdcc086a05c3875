"""Prompts as pieces. Flat text could not tell a typed `<|im_end|>` from the control token."""

from dataclasses import dataclass

from rabbet._messages import Image


@dataclass(frozen=True, slots=True)
class Special:
    """A token that marks structure, and that plain text never turns into."""

    id: int
    text: str
    # A control token has no place in a reply's text. The others, such as `<think>`, can be spelled out.
    control: bool = True
    # Some tokenizers swallow the whitespace beside a special token.
    strips_left: bool = False
    strips_right: bool = False


Piece = bytes | Special  # what a token spells, and so what a model can write
Prompt = tuple[Piece | Image, ...]
