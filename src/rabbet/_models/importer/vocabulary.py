"""Converts a tokenizer.json, and finds the tokenizer of llama.cpp's that gives the same ids."""

import json
import random
import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType
from pydantic import BaseModel
from tokenizers import AddedToken, CompiledTokenizer, Tokenizer

from rabbet._models.files import first_line
from rabbet._models.importer.source import BrokenFile, Source, parse_settings, unsupported
from rabbet._runtimes.llama_cpp.vocabulary import Tokenizer as LlamaTokenizer
from rabbet._runtimes.llama_cpp.weights import Weights

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))


@dataclass(frozen=True)
class Scheme:
    """One of the tokenizers built into llama.cpp, which a GGUF picks by name."""

    model: str
    pre: str = "default"
    space_prefix: bool = False  # Before every run of text.
    # "first" puts one before the first run alone, and "always" leaves it out of a run that begins with a space.
    prepend_scheme: str = ""


# llama.cpp's pre-tokenizers, by whether a word in the vocabulary skips the merges. The common ones come first.
_WHOLE_WORDS = ("llama-bpe", "tekken", "minicpm5")
_MERGED_WORDS = (
    *("smollm", "gpt-2", "dbrx", "qwen2", "gpt-4o", "deepseek-llm", "deepseek-coder", "deepseek-v3"),
    *("falcon", "bloom", "viking", "seed-coder"),
)
_SENTENCEPIECE = (
    Scheme("llama", space_prefix=True),
    Scheme("llama"),
    # llama.cpp's SentencePiece cannot prefix the first run alone, but this BPE over raw text can.
    Scheme("gpt2", "domyn-small", prepend_scheme="first"),
    Scheme("llama", space_prefix=True, prepend_scheme="always"),
)
# Test texts. Each aims at a place where pre-tokenizers and normalisers differ.
_TEXTS = (
    "Hello world",
    " Hello  world ",
    "The quick brown fox jumps over the lazy dog. Isn't it? I'm sure they've, we'll, he'd; DON'T, IT'S, O'Neil's.",
    "camelCase PascalCase snake_case SCREAMING_CASE HTTPServer iPhone x86_64 (parens) $price #tag @name",
    "1 12 123 1234 12345 1234567890 3.14159 1,000,000 -42 1e-9 2024-02-29T23:59:59Z a1b22c333 ½ ٣٤٥ ２０",
    "a\nb\n\nc\n\n\nd\r\ne \n f\t\tg   h    \n\n  i  7   8",
    "   ",
    "\n",
    '{"name": "Ada", "tags": ["a", "b"], "n": null, "x": {"y": [1, 2.5]}}\n{"a":"\\u00e9\\n"}',
    "def f(x):\n    if x >= 10 and not y:\n        return x**2  # note\n\treturn [i for i in z];\n}\n/* c */\n//d",
    "https://example.com/a/b?c=d&e=f#g user@example.com C:\\dir\\file.txt ... !!! ?! --- === <b>bold</b> `a|b`",
    "Café naïve Straße señor Ærø İstanbul “quoted” — it’s… €5 ﬁne no\u00a0break",
    "Cafe\u0301 n\u0303 a\u0302\u0323 \u1112\u1161\u11ab 5 \u212b",
    "Привет, мир! Γειά σου. مرحبا بالعالم שלום नमस्ते दुनिया สวัสดี",
    "你好，世界。今日は良い天気ですね。カタカナ 안녕하세요 mixed中文text",
    "🙂 👍🏽 👩\u200d💻 🇫🇷 ✓→∑",
)
_RANDOM_TEXTS = 50
_TOKENS_PER_TEXT = 40


@dataclass(frozen=True)
class Vocabulary:
    reference: CompiledTokenizer
    tokens: list[str]  # One for each row of the embeddings.
    types: list[TokenType]
    merges: list[tuple[str, str]]
    schemes: tuple[Scheme, ...]  # The candidates, likeliest first.
    nfc: bool  # Whether it composes accents with their letters first, as Qwen's does.


class _Bpe(BaseModel):
    merges: list[str | tuple[str, str]]
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False


class _AddedToken(BaseModel):
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


class _AddedTokens(BaseModel):
    added_tokens_decoder: dict[int, _AddedToken] = {}


def read_vocabulary(source: Source, size: int) -> Vocabulary:
    if TOKENIZER not in source.filenames:
        raise unsupported(f"it has no {TOKENIZER}", "save its AutoTokenizer there with save_pretrained()")
    raw = source.json(TOKENIZER)
    reference = load_tokenizer(raw, source).compile()
    if raw["model"].get("type", "BPE") != "BPE":
        raise unsupported(f"its tokenizer is {raw['model']['type']}, not BPE")
    bpe = parse_settings(_Bpe, raw["model"], TOKENIZER)
    ids = reference.get_vocab()
    added = reference.added_tokens
    # Gemma 3 1B has no row for its image token, and many a fine-tune none for its padding. No text becomes those.
    if beyond := [token for token in ids.values() if token >= size and not (token in added and added[token].special)]:
        raise unsupported(f"its tokenizer has ids up to {max(beyond)}, but its weights hold {size} tokens")
    # llama.cpp aborts on a character that it can encode neither whole nor in bytes.
    if bpe.byte_fallback and not _BYTE_TOKENS.issubset(ids):
        raise unsupported("its tokenizer falls back on bytes, but lacks a token for some")
    texts = {token_id: text for text, token_id in ids.items()}
    tokens = [texts.get(token_id, f"<|rabbet_padding_{token_id}|>") for token_id in range(size)]
    types = [_token_type(texts.get(token_id), added.get(token_id), bpe) for token_id in range(size)]
    apart, composed = (reference.encode(text).ids for text in ("e\u0301", "\u00e9"))
    nfc = apart == composed
    return Vocabulary(reference, tokens, types, [_pair(merge) for merge in bpe.merges], _schemes(bpe, nfc), nfc)


def find_scheme(vocabulary: Vocabulary, write_trial: Callable[[Scheme], Path]) -> Scheme:
    """`write_trial` writes a GGUF that has the vocabulary under a scheme."""
    texts = [*_TEXTS, *_added_token_texts(vocabulary), *_random_texts(vocabulary)]
    expected = {text: vocabulary.reference.encode(text, add_special_tokens=False).ids for text in texts}
    failures = []
    for scheme in vocabulary.schemes:
        with closing(LlamaTokenizer(Weights([write_trial(scheme)], vocabulary_only=True))) as tokenizer:
            trial = replace(tokenizer.vocabulary(), adds_bos=False)
            wrong = [text for text, ids in expected.items() if trial.tokenize(trial.parse(text)) != ids]
        if not wrong:
            return scheme
        failures.append(wrong)
    nearest = min(failures, key=len)
    example = min(nearest, key=len)
    raise unsupported(f"no tokenizer in llama.cpp matches its {TOKENIZER} (the nearest differs on {example!r})")


def add_vocabulary(writer: GGUFWriter, vocabulary: Vocabulary, scheme: Scheme) -> None:
    writer.add_tokenizer_model(scheme.model)
    writer.add_tokenizer_pre(scheme.pre)
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types([int(kind) for kind in vocabulary.types])
    writer.add_add_space_prefix(scheme.space_prefix)
    if scheme.prepend_scheme:
        writer.add_string("tokenizer.ggml.metaspace.prepend_scheme", scheme.prepend_scheme)
    writer.add_bool("tokenizer.ggml.normalizer.nfc", vocabulary.nfc)
    # The rows that only round the embeddings up were never trained, and have no text.
    padding = [token for token, kind in enumerate(vocabulary.types) if kind == TokenType.UNUSED]
    writer.add_array("tokenizer.ggml.suppress_tokens", padding)
    if scheme.model == "llama":
        writer.add_token_scores(_scores(vocabulary))
    else:
        writer.add_token_merges([" ".join(pair) for pair in vocabulary.merges])


def load_tokenizer(raw: dict[str, Any], source: Source) -> Tokenizer:
    """The tokenizer as transformers builds it, with the tokens that only tokenizer_config.json adds."""
    config = source.settings(_AddedTokens, TOKENIZER_CONFIG)
    try:
        tokenizer = Tokenizer.from_str(json.dumps(raw | {"padding": None, "truncation": None}))
        known = tokenizer.compile().added_tokens
        extra = {key: token for key, token in sorted(config.added_tokens_decoder.items()) if key not in known}
        tokenizer.add_tokens([AddedToken(**token.model_dump()) for token in extra.values()])
        reference = tokenizer.compile()
    except Exception as error:  # The library has no error type of its own.
        raise BrokenFile(TOKENIZER, first_line(error)) from error
    for token_id, token in config.added_tokens_decoder.items():
        if reference.token_to_id(token.content) != token_id:
            raise unsupported(f"{TOKENIZER_CONFIG} and {TOKENIZER} disagree on the id of {token.content!r}")
    return tokenizer


def _token_type(text: str | None, added: AddedToken | None, bpe: _Bpe) -> TokenType:
    if text is None:
        return TokenType.UNUSED
    if bpe.byte_fallback and text in _BYTE_TOKENS:
        return TokenType.BYTE
    # Gemma adds its runs of spaces as tokens. llama.cpp would decode those with the mark that stands for a space.
    if added is None or (bpe.byte_fallback and not added.special and not text.strip("▁")):
        return TokenType.NORMAL
    if text == bpe.unk_token and bpe.byte_fallback:
        return TokenType.UNKNOWN
    return TokenType.CONTROL if added.special else TokenType.USER_DEFINED


def _pair(merge: str | tuple[str, str]) -> tuple[str, str]:
    if isinstance(merge, tuple):
        return merge
    left, _, right = merge.partition(" ")
    return left, right


def _schemes(bpe: _Bpe, nfc: bool) -> tuple[Scheme, ...]:
    if bpe.byte_fallback:
        return _SENTENCEPIECE
    names = _WHOLE_WORDS + _MERGED_WORDS if bpe.ignore_merges else _MERGED_WORDS + _WHOLE_WORDS
    return tuple(Scheme("gpt2", name) for name in dict.fromkeys(("qwen2", *names) if nfc else names))


def _scores(vocabulary: Vocabulary) -> list[float]:
    """SentencePiece first joins the pair whose result scores highest, so an early merge means a high score."""
    ranks: dict[str, int] = {}
    for left, right in vocabulary.merges:
        ranks.setdefault(left + right, len(ranks))
    return [-float(ranks.get(token, len(ranks))) for token in vocabulary.tokens]


def _added_token_texts(vocabulary: Vocabulary) -> list[str]:
    """Added tokens may swallow the space around them, or change how the text after them begins."""
    kinds = {}  # Thousands differ only by a number.
    for token_id, token in sorted(vocabulary.reference.added_tokens.items()):
        # An HTML `</s>` is encoded as ordinary tokens, since llama.cpp keeps that token from any text.
        is_tag = token.content == "</s>" and not token.special
        if token_id < len(vocabulary.types) and vocabulary.types[token_id] != TokenType.NORMAL and not is_tag:
            flags = token.special, token.lstrip, token.rstrip, token.single_word, token.normalized
            kinds[re.sub(r"\d+", "0", token.content), flags] = token.content
    return [f"{text}user\nHi{text}\n{text} a {text}{text}" for text in kinds.values()]


def _random_texts(vocabulary: Vocabulary) -> list[str]:
    """Runs of the model's own tokens, which reach merges that no fixed text does."""
    ordinary = [token for token, kind in enumerate(vocabulary.types) if kind == TokenType.NORMAL]
    if not ordinary:
        return []
    sample = random.Random(0).choices(ordinary, k=_RANDOM_TEXTS * _TOKENS_PER_TEXT)
    # Half a character decodes to U+FFFD, and rare scripts would test the libraries' Unicode versions instead.
    decoded = (vocabulary.reference.decode(sample[start::_RANDOM_TEXTS]) for start in range(_RANDOM_TEXTS))
    return ["".join(c for c in text if " " <= c <= "~" or c in "\n\t") for text in decoded]
