"""llguidance's matcher, which gives the token masks and forced tokens of a grammar."""

import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from numpy.typing import NDArray

from rabbet._core.errors import SchemaError
from rabbet._core.salt import salted_cache
from rabbet._core.vocabulary import Special, Vocabulary

Mask = NDArray[np.bool_]

_SPECIAL_MARK = b"\xff"  # how llguidance tells special tokens; no UTF-8 text holds this byte
_ITEMS_IN_ROW = 20_000  # an optional property takes four of the parser's, so the default allows only 500 of them
_ITEMS_IN_STEP = 250_000  # for a mask, which builds about 55 rows where a key may begin
_FUEL_PER_BYTE = 4  # of a grammar: the lexer needs more for a long list of words
_OVER_A_LIMIT = re.compile("(lexer|parser) error: (too many|current row has)", re.IGNORECASE)
_SHALLOW = 1000  # lines of a grammar, which llguidance compiles by recursing along its rules
_DEEP_STACK = 64 << 20  # bytes
_stack_size_lock = threading.Lock()


class Matcher:
    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self.vocabulary = vocabulary

    @property
    def finished(self) -> bool:
        """The text is whole, and nothing can follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    @property
    def accepting(self) -> bool:
        """The text could end here."""
        return self._matcher.is_accepting()

    @property
    def error(self) -> str:
        return _first_cause(self._matcher.get_error())

    @property
    def overloaded(self) -> bool:
        """It failed because the parser or the lexer had too many choices, and not because the text has no way on."""
        return bool(_OVER_A_LIMIT.match(self._matcher.get_error()))

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self.vocabulary)

    def mask(self) -> Mask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=len(self.vocabulary.pieces), bitorder="little").view(np.bool_)
        # A failed matcher offers the end token, which would pass a broken reply off as whole.
        return np.zeros_like(allowed) if self._matcher.is_error() else allowed

    def consume(self, tokens: Sequence[int]) -> bool:
        return self._matcher.consume_tokens(list(tokens))

    def forced(self) -> list[int]:
        """The tokens that must come next, split as the model itself would split them."""
        return self._matcher.compute_ff_tokens()

    def forced_text(self) -> bytes:
        return self._matcher.compute_ff_bytes()

    def rollback(self, count: int) -> bool:
        """False if the matcher has failed, which is permanent."""
        return self._matcher.rollback(count)

    def allows(self, tokens: Sequence[int]) -> int:
        """How many of the tokens could follow. Looser than the mask, so only good for draft tokens."""
        return self._matcher.validate_tokens(list(tokens))


class Matchers:
    """Compiles grammars for one vocabulary, and keeps the latest."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._tokenizer = cache(lambda: _tokenizer(vocabulary))
        self._compiled = salted_cache(32)(self._compile)

    def start(self, grammar: str) -> Matcher:
        return Matcher(self._compiled(grammar).deep_copy(), self.vocabulary)

    def _compile(self, grammar: str) -> LLMatcher:
        build = partial(LLMatcher, self._tokenizer(), grammar, log_level=0, limits=_limits(grammar))
        matcher = build() if grammar.count("\n") < _SHALLOW else _on_deep_stack(build)
        if matcher.is_error():
            raise SchemaError(f"the schema cannot be enforced: {_first_cause(matcher.get_error())}")
        return matcher


_END = Special(256, "<|end|>")
BYTES = Matchers(Vocabulary([*(bytes([byte]) for byte in range(256)), _END], list, frozenset({_END.id})))
"""Matchers whose tokens are single bytes, to try a grammar on text without a model."""


def lark_regex(regex: str) -> str | None:
    """An ECMA regex as a literal for a grammar; None if llguidance cannot match it."""
    try:
        literal = f"/{regex_to_lark(regex, 'dw')}/"
    except UnicodeEncodeError:  # half of a surrogate pair
        return None
    return None if LLMatcher.validate_grammar(f"start: {literal}") else literal


def common_prefix_length(one: bytes, other: bytes) -> int:
    length = min(len(one), len(other))
    if one[:length] == other[:length]:
        return length
    return length - ((int.from_bytes(one[:length]) ^ int.from_bytes(other[:length])).bit_length() + 7) // 8


def _on_deep_stack(build: Callable[[], LLMatcher]) -> LLMatcher:
    """An overflow of the stack would end the process. An executor would refuse work once the main thread has ended."""
    built: Future[LLMatcher] = Future()

    def run() -> None:
        try:
            built.set_result(build())
        except BaseException as error:  # a panic is no Exception
            built.set_exception(error)

    with _stack_size_lock:
        usual = threading.stack_size(_DEEP_STACK)
        try:
            threading.Thread(target=copy_context().run, args=(run,), name="rabbet-grammar").start()
        finally:
            threading.stack_size(usual)
    return built.result()


def _limits(grammar: str) -> LLParserLimits:
    usual, fuel = LLParserLimits(), _FUEL_PER_BYTE * len(grammar)
    return LLParserLimits(
        verbose_errors=False,
        max_items_in_row=_ITEMS_IN_ROW,
        step_max_items=_ITEMS_IN_STEP,
        initial_lexer_fuel=max(usual.initial_lexer_fuel, fuel),
        step_lexer_fuel=max(usual.step_lexer_fuel, fuel),
    )


def _tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    spellings = [
        _SPECIAL_MARK + (piece.text.encode() or b"<>") if isinstance(piece, Special) else _unless_marked(piece)
        for piece in vocabulary.pieces
    ]
    ends = sorted(vocabulary.ends)
    described = _Described(tokens=spellings, eos_token_id=ends[0], bos_token_id=None, encode=vocabulary.encode)
    return LLTokenizer(TokenizerWrapper(described), eos_token=ends)


class _Described(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        return list(self.encode(text))


def _unless_marked(piece: bytes) -> bytes:
    return b"" if piece.startswith(_SPECIAL_MARK) else piece


def _first_cause(error: str) -> str:
    """llguidance's message without its position in, and its excerpt of, a grammar that the user never saw."""
    if error.startswith("panic: assertion failed: grammar.symbols.len()"):
        return "it is too large: its grammar has more than 65,000 symbols"
    cause = error.split("\n<backtrace>")[0].split("\n   1 |")[0].split("failed to compile JSON schema: ")[-1]
    return " ".join(cause.split())[:300]
