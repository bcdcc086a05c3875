"""A model's tokens, and prompts as pieces: flat text could not tell a typed `<|im_end|>` from the control token."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from rabbet._core.messages import Image
from rabbet._core.salt import salted_cache


@dataclass(frozen=True, slots=True)
class Special:
    """A token that marks structure, and that plain text never turns into."""

    id: int
    text: str
    # A control token has no place in a reply's text. The others, such as `<think>`, can be written as text.
    control: bool = True
    # Some tokenizers swallow the whitespace beside a special token.
    strips_left: bool = False
    strips_right: bool = False


Piece = bytes | Special  # a token's content
Prompt = tuple[Piece | Image, ...]


# Some of llama.cpp's tokenizers recurse once for each character of a word, and overflow the stack on a very long one.
_LONGEST_RUN = 2000
_RUN = re.compile(rf"[\s/]{{{_LONGEST_RUN // 20},{_LONGEST_RUN}}}|\S{{{_LONGEST_RUN // 20},{_LONGEST_RUN}}}")
_SHORT = 128  # bytes


@dataclass(frozen=True, eq=False)
class Vocabulary:
    pieces: Sequence[Piece]  # by token id
    # Tokenizes as in the middle of a text, with no space put in front. It may give special tokens: use `encode`.
    split: Callable[[bytes], list[int]]
    ends: frozenset[int]  # every token that ends a reply
    bos: Special | None = None
    eos: Special | None = None
    adds_bos: bool = False
    adds_space: bool = False  # SentencePiece puts a space before each run of text
    opens_with_space: bool = False  # its Metaspace variant puts one only at the very start, if there is none
    suppressed: tuple[int, ...] = ()
    doubles_space: bool = True  # whether `adds_space` holds for a run that begins with a space too
    nfc: bool = False  # prompts are normalised; never replies, whose tokens must be exactly what a grammar dictates

    @cached_property
    def specials(self) -> dict[str, Special]:
        return {piece.text: piece for piece in self.pieces if isinstance(piece, Special) and piece.text}

    @cached_property
    def blanks(self) -> list[int]:
        """The tokens that are all whitespace."""
        return [token for token, piece in enumerate(self.pieces) if isinstance(piece, bytes) and piece.isspace()]

    @cached_property
    def number_parts(self) -> list[int]:
        """The tokens that could make a number longer."""
        parts = tuple(bytes([byte]) for byte in b"0123456789.eE")
        return [
            token for token, piece in enumerate(self.pieces) if isinstance(piece, bytes) and piece.startswith(parts)
        ]

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """Finds the text of any special token, the longest first."""
        return re.compile(_trie_pattern(sorted(self.specials)) if self.specials else "(?!)")

    def encode(self, text: bytes) -> list[int]:
        """Plain text as tokens, none of them special."""
        return list(self._encode_cached(text)) if len(text) <= _SHORT else self._encode(text)

    @cached_property
    def _encode_cached(self) -> Callable[[bytes], list[int]]:
        """A grammar dictates the same few texts over and over."""
        return salted_cache(4096)(self._encode)

    def _encode(self, text: bytes) -> list[int]:
        decoded = text.decode(errors="replace")
        # Cutting each special token's text in two keeps the tokenizer from seeing it.
        cuts = [0, *(found + 1 for found in self.special_starts(decoded)), len(decoded)]
        cuts = sorted([*cuts, *(run.end() for run in _RUN.finditer(decoded) if len(run[0]) == _LONGEST_RUN)])
        return [token for i in range(1, len(cuts)) for token in self.split(decoded[cuts[i - 1] : cuts[i]].encode())]

    def encode_pieces(self, pieces: Iterable[Piece]) -> list[int]:
        """Tokens for the middle of a reply, where nothing is put in front."""
        return [token for p in pieces for token in (self.encode(p) if isinstance(p, bytes) else [p.id])]

    def encode_markup(self, markup: str) -> list[int]:
        return self.encode_pieces(self.parse(markup))

    def decode(self, tokens: Iterable[int]) -> str:
        """For people to read. Images are left out."""
        pieces = (self.pieces[token] for token in tokens if token >= 0)
        return b"".join(p if isinstance(p, bytes) else p.text.encode() for p in pieces).decode(errors="replace")

    def special_starts(self, text: str) -> Iterator[int]:
        """Where `text` holds the text of a special token, overlapping ones included."""
        position = 0
        while found := self.special_pattern.search(text, position):
            yield found.start()
            position = found.start() + 1

    def parse(self, markup: str) -> tuple[Piece, ...]:
        """Trusted text as pieces: here the text of a special token is that token."""
        pieces: list[Piece] = []
        position = 0
        for found in self.special_pattern.finditer(markup):
            pieces += [markup[position : found.start()].encode(errors="replace"), self.specials[found[0]]]
            position = found.end()
        pieces.append(markup[position:].encode(errors="replace"))
        return tuple(piece for piece in pieces if piece)

    def tokenize(self, prompt: Prompt, image_tokens: Callable[[Image], list[int]] | None = None) -> list[int]:
        """The tokens that the model's own tokenizer gives for the whole prompt, with one BOS if it wants one."""
        pieces = list(_join_text(prompt))
        if self.opens_with_space and pieces and isinstance(pieces[0], bytes):
            pieces[0] = b" " + pieces[0].removeprefix(b" ")
        if self.adds_bos and self.bos and pieces[:1] != [self.bos]:
            pieces.insert(0, self.bos)
        tokens: list[int] = []
        for before, piece, after in zip([None, *pieces], pieces, [*pieces[1:], None], strict=False):
            if isinstance(piece, Special):
                tokens.append(piece.id)
                continue
            if isinstance(piece, Image):
                assert image_tokens, "only a model with a projector is given images"
                tokens += image_tokens(piece)
                continue
            if isinstance(before, Special) and before.strips_right:
                piece = piece.lstrip()
            if isinstance(after, Special) and after.strips_left:
                piece = piece.rstrip()
            tokens += self.encode(self._normalised(piece))
        return tokens

    def _normalised(self, run: bytes) -> bytes:
        if self.nfc and not run.isascii():
            run = unicodedata.normalize("NFC", run.decode(errors="replace")).encode()
        if self.adds_space and run and (self.doubles_space or not run.startswith(b" ")):
            return b" " + run
        return run


def _join_text(pieces: Iterable[Piece | Image]) -> Iterator[Piece | Image]:
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, bytes)):
        if is_text:
            yield b"".join(piece for piece in run if isinstance(piece, bytes))
        else:
            yield from run


def _trie_pattern(words: list[str]) -> str:
    """A regex for any of the sorted words. Nested, since some vocabularies have thousands that begin alike."""
    if len(words) == 1:
        return re.escape(words[0])
    branches = [
        re.escape(first) + _trie_pattern([word[1:] for word in group])
        for first, group in groupby(filter(None, words), lambda word: word[0])
    ]
    return f"(?:{'|'.join(branches)})" + ("" if words[0] else "?")
