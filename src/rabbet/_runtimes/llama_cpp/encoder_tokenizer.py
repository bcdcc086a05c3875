"""The tokenizer of an embedding model or a reranker, with the tokens that go around a text or a pair.

llama.cpp's WordPiece differs from the original on Hangul, long words and rare spaces. So `tokenizers` runs an imported
model's own tokenizer.json, and any WordPiece vocabulary. llama.cpp tokenizes only for the other GGUFs.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import tokenizers

from rabbet._core.encoder import TOKENIZER_JSON, EncoderConfig
from rabbet._core.errors import BackendError, ModelError
from rabbet._runtimes.llama_cpp.library import llama
from rabbet._runtimes.llama_cpp.vocabulary import Tokenizer
from rabbet._runtimes.llama_cpp.weights import Weights

# The space on either side of a field is tokenized with the field, as it would be in the whole prompt.
_TEMPLATE = re.compile(r"(.*?)( *)\{query\}(\n*)(.*?)( *)\{document\}(\n*)(.*)", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class EncoderTokenizer:
    """An input is `before`, a text and `after`. A reranker's has the query and `between` before the text."""

    split: Callable[[str], list[int]]
    close: Callable[[], None]
    before: list[int]
    between: list[int]
    after: list[int]
    has_types: bool = False  # whether the document and what follows it are of the second type
    has_template: bool = False
    query_margins: tuple[str, str] = ("", "")
    text_margins: tuple[str, str] = ("", "")


def read_tokenizer(weights: Weights, config: EncoderConfig) -> EncoderTokenizer:
    if source := config.metadata.get(TOKENIZER_JSON):
        return _from_json(source, pairs=config.kind == "reranker")
    if config.metadata.get("tokenizer.ggml.model") == "bert":
        return _wordpiece(weights, config)
    template = config.metadata.get("tokenizer.chat_template.rerank") if config.kind == "reranker" else None
    return _templated(Tokenizer(weights), template) if template else _plain(Tokenizer(weights))


def _from_json(source: str, *, pairs: bool) -> EncoderTokenizer:
    """What goes around the texts is read off a sample."""
    try:
        compiled = tokenizers.Tokenizer.from_str(source).compile()
    except Exception as error:  # The library has no error type of its own.
        raise ModelError(f"the model's tokenizer cannot be read: {str(error).strip():.200}") from error
    own = _Compiled(compiled)
    sample, whole = own.split("a"), compiled.encode(("a", "a") if pairs else "a", padding=None, truncation=None)
    ids = whole.ids
    starts = [start for start in range(len(ids)) if ids[start : start + len(sample)] == sample]
    if len(starts) != 1 + pairs:
        raise ModelError("the model's tokenizer does more to a text than put special tokens around it")
    first, last = starts[0], starts[-1]
    has_types = pairs and any(whole.type_ids)
    if has_types and whole.type_ids != [0] * last + [1] * (len(ids) - last):
        raise ModelError("the model's tokenizer gives a pair other token types than BERT's does")
    between, after = ids[first + len(sample) : last], ids[last + len(sample) :]
    return EncoderTokenizer(
        split=own.split, close=own.close, before=ids[:first], between=between, after=after, has_types=has_types
    )


def _wordpiece(weights: Weights, config: EncoderConfig) -> EncoderTokenizer:
    """A GGUF marks the pieces that begin a word, where BERT marks those that continue one."""
    vocabulary = llama.llama_model_get_vocab(weights.pointer)
    ids = range(llama.llama_vocab_n_tokens(vocabulary))
    texts = [llama.llama_vocab_get_text(vocabulary, token).decode(errors="replace") for token in ids]
    first, separator = llama.llama_vocab_bos(vocabulary), llama.llama_vocab_sep(vocabulary)
    unknown = config.metadata.get("tokenizer.ggml.unknown_token_id", 100)
    if not all(token in ids for token in (first, separator, unknown)):
        raise ModelError("the model's vocabulary lacks BERT's special tokens")
    specials = {first, separator, unknown, *(token for token in ids if llama.llama_vocab_is_control(vocabulary, token))}
    pieces = {
        text if token in specials else text[1:] if text.startswith("▁") else f"##{text}": token
        for token, text in enumerate(texts)
    }
    model = tokenizers.models.WordPiece(pieces, unk_token=texts[unknown], max_input_chars_per_word=100)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(
        lowercase=bool(config.metadata.get("tokenizer.ggml.normalizer.lowercase", True)),
        strip_accents=config.metadata.get("tokenizer.ggml.normalizer.strip_accents"),
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens([texts[token] for token in specials])
    own = _Compiled(tokenizer.compile())
    return EncoderTokenizer(
        split=own.split, close=own.close, before=[first], between=[separator], after=[separator], has_types=True
    )


class _Compiled:
    """Closing lets go of it, since a multilingual one takes more memory than its model."""

    def __init__(self, compiled: tokenizers.CompiledTokenizer) -> None:
        self._compiled: tokenizers.CompiledTokenizer | None = compiled

    def split(self, text: str) -> list[int]:
        if (compiled := self._compiled) is None:
            raise BackendError("the model is closed")
        return compiled.encode(text, add_special_tokens=False, padding=None, truncation=None).ids

    def close(self) -> None:
        self._compiled = None


def _plain(tokenizer: Tokenizer) -> EncoderTokenizer:
    vocabulary = llama.llama_model_get_vocab(tokenizer.weights.pointer)
    bos = [llama.llama_vocab_bos(vocabulary)] * llama.llama_vocab_get_add_bos(vocabulary)
    eos = [llama.llama_vocab_eos(vocabulary)] * llama.llama_vocab_get_add_eos(vocabulary)
    sep = [llama.llama_vocab_sep(vocabulary)] * llama.llama_vocab_get_add_sep(vocabulary)
    return EncoderTokenizer(
        split=lambda text: tokenizer.tokenize(text.encode(), parse_special=True),
        before=bos,
        between=eos + sep,
        after=eos,
        close=tokenizer.close,
    )


def _templated(tokenizer: Tokenizer, template: str) -> EncoderTokenizer:
    """A reranker such as Qwen3's reads a prompt. There the texts stay text, or a document could dictate its score."""
    if not (parts := _TEMPLATE.fullmatch(template)):
        raise ModelError("the model's template for reranking does not hold {query} and then {document}")
    before, between, after = (tokenizer.tokenize(parts[group].encode(), parse_special=True) for group in (1, 4, 7))
    return EncoderTokenizer(
        split=lambda text: tokenizer.tokenize(text.encode()),
        before=before,
        between=between,
        after=after,
        has_template=True,
        query_margins=(parts[2], parts[3]),
        text_margins=(parts[5], parts[6]),
        close=tokenizer.close,
    )
