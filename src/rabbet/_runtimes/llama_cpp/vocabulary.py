"""llama.cpp's tokenizer, and the `Vocabulary` that is read from it."""

import ctypes
import re
from typing import Any

from rabbet._core.errors import ModelError
from rabbet._core.vocabulary import Piece, Special, Vocabulary
from rabbet._runtimes.llama_cpp.library import Handle, llama
from rabbet._runtimes.llama_cpp.weights import Weights

# Tokens that a publisher added are structure if they look like markup, but Gemma also adds HTML tags as plain words.
_MARKUP = re.compile(r"<.+>|\[.+\]")
_HTML_TAG = re.compile(
    r"</?(a|b|i|u|s|em|strong|su[bp]|code|blockquote|h[1-6]|table|caption|t(head|body|foot|[rhd])"
    r"|html|body|img|span|bbox|ul|li|div|iframe|footer)>"
)
# A character that merges with nothing, so it can absorb the space that SentencePiece puts first.
_FILLER = b"\x02"
_LONGEST_PIECE = 1 << 16  # bytes


class Tokenizer:
    """Any thread may use it. Closing it frees the weights."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self._pointer = llama.llama_model_get_vocab(weights.pointer)
        self._handle = Handle(self._pointer)
        if llama.llama_vocab_type(self._pointer) == llama.LLAMA_VOCAB_TYPE_NONE:
            raise ModelError("the model has no tokenizer")

    def tokenize(self, text: bytes, *, parse_special: bool = False) -> list[int]:
        # Escaped spaces and the added one can give more tokens than bytes.
        tokens = (llama.llama_token * (3 * len(text) + 8))()
        with self._handle.in_use() as pointer:
            count = llama.llama_tokenize(pointer, text, len(text), tokens, len(tokens), False, parse_special)
        return list(tokens[:count])

    def vocabulary(self) -> Vocabulary:
        ids = range(llama.llama_vocab_n_tokens(self._pointer))
        is_end, pointer = _unchecked(llama.llama_vocab_is_eog), ctypes.c_void_p(self._pointer)
        ends = frozenset(token for token in ids if is_end(pointer, token))
        pieces = self._pieces(ids, ends)
        # llama.cpp makes every `</s>` an end token, though to Qwen and Gemma 3 it is an HTML tag, as their `<s>` is.
        for token in ends - {llama.llama_vocab_eos(self._pointer)}:
            if llama.llama_vocab_get_text(self._pointer, token) == b"</s>" and b"<s>" in pieces:
                pieces[token], ends = b"</s>", ends - {token}
        spaced = self._gets_space(pieces, b"a")
        marker = next((piece.text.encode() for piece in pieces if isinstance(piece, Special) and piece.text), b"")
        adds_space = spaced and self._gets_space(pieces, marker + b"a")
        filler = _FILLER if spaced else b""
        skip = len(self.tokenize(filler))
        count = ctypes.c_int32()
        suppressed = llama.llama_vocab_get_suppress_tokens(self._pointer, ctypes.byref(count))
        return Vocabulary(
            pieces=pieces,
            split=lambda text: self.tokenize(filler + text)[skip:],
            ends=ends,
            bos=_special(pieces, llama.llama_vocab_bos(self._pointer)),
            eos=_special(pieces, llama.llama_vocab_eos(self._pointer)),
            adds_bos=llama.llama_vocab_get_add_bos(self._pointer),
            adds_space=adds_space,
            opens_with_space=spaced and not adds_space,
            suppressed=tuple(suppressed[: count.value]) if count.value else (),
            # llama.cpp knows these keys, but applies neither to BPE or SentencePiece.
            doubles_space=self.weights.metadata("tokenizer.ggml.metaspace.prepend_scheme") != "always",
            nfc=self._uses_nfc(),
        )

    def close(self) -> None:
        self._handle.close()
        self.weights.close()

    def _uses_nfc(self) -> bool:
        """Qwen's tokenizers all do, and older GGUFs of them do not say so."""
        if stated := self.weights.metadata("tokenizer.ggml.normalizer.nfc"):
            return stated == "true"
        is_qwen = (self.weights.metadata("general.architecture") or "").startswith("qwen")
        return is_qwen and self.weights.metadata("tokenizer.ggml.pre") in ("qwen2", "qwen35", "deepseek-r1-qwen")

    def _gets_space(self, pieces: list[Piece], text: bytes) -> bool:
        decoded = [pieces[token] for token in self.tokenize(text, parse_special=True)]
        return any(isinstance(piece, bytes) and piece.startswith(b" ") for piece in decoded)

    def _pieces(self, ids: range, ends: frozenset[int]) -> list[Piece]:
        """Every start waits for this loop, so it does the least that it can for an ordinary token."""
        spell, flags_of = _unchecked(llama.llama_token_to_piece), _unchecked(llama.llama_vocab_get_attr)
        pointer = ctypes.c_void_p(self._pointer)
        buffer: Any = ctypes.create_string_buffer(_LONGEST_PIECE)
        pieces: list[Piece] = []
        for token in ids:
            size = spell(pointer, token, buffer, _LONGEST_PIECE, 0, True)
            raw, flags = buffer[:size] if size > 0 else b"", flags_of(pointer, token)
            is_ordinary = flags == llama.LLAMA_TOKEN_ATTR_NORMAL and token not in ends
            pieces.append(raw if is_ordinary else _piece(token, raw, flags, token in ends))
        return pieces


def _unchecked(function: Any) -> Any:
    """The same C function without declared arguments, whose conversion takes longer than the call."""
    copy = ctypes.cast(function, type(function))
    copy.restype = function.restype
    return copy


def _piece(token: int, raw: bytes, flags: int, ends: bool) -> Piece:
    control = ends or bool(flags & (llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN))
    if not control and not (flags & llama.LLAMA_TOKEN_ATTR_USER_DEFINED and _is_markup(raw)):
        return raw
    left, right = (bool(flags & flag) for flag in (llama.LLAMA_TOKEN_ATTR_LSTRIP, llama.LLAMA_TOKEN_ATTR_RSTRIP))
    return Special(token, raw.decode(errors="replace"), control, left, right)


def _is_markup(raw: bytes) -> bool:
    text = raw.decode(errors="replace")
    return bool(_MARKUP.fullmatch(text)) and not _HTML_TAG.fullmatch(text)


def _special(pieces: list[Piece], token: int) -> Special | None:
    if token < 0:
        return None
    piece = pieces[token]
    return piece if isinstance(piece, Special) else Special(token, piece.decode(errors="replace"))
