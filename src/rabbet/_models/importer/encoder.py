"""An embedding model or a reranker: a BERT or a decoder, with its pipeline and its own tokenizer."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gguf import GGUFWriter, TokenType
from tokenizers import CompiledTokenizer

from rabbet._core.encoder import TOKENIZER_JSON
from rabbet._models.files import CONFIG, MODULES
from rabbet._models.importer import bert
from rabbet._models.importer.decoder import Decoder, add_hyperparameters, plan_tensors
from rabbet._models.importer.pipeline import Pipeline, add_pipeline, read_pipeline
from rabbet._models.importer.source import Source, unsupported
from rabbet._models.importer.tensors import StoredTensor, Tensor
from rabbet._models.importer.vocabulary import TOKENIZER, TOKENIZER_CONFIG, load_tokenizer

# transformers lets tokenizer_config.json overrule these settings of BERT's normaliser.
_NORMALIZER_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_SPECIAL_KEYS = {"[CLS]": "bos", "[SEP]": "seperator", "[UNK]": "unknown", "[PAD]": "padding", "[MASK]": "mask"}


@dataclass(frozen=True)
class _PooledDecoder:
    """Such as Qwen3-Embedding. It is saved without its head, and often without the prefix of its tensors."""

    decoder: Decoder

    @property
    def architecture(self) -> str:
        return self.decoder.architecture

    @property
    def context(self) -> int:
        return self.decoder.context

    @property
    def vocab_size(self) -> int:
        return self.decoder.config.vocab_size

    def add_hyperparameters(self, writer: GGUFWriter) -> None:
        add_hyperparameters(writer, self.decoder)

    def plan_tensors(self, stored: dict[str, StoredTensor]) -> list[Tensor]:
        body = {f"model.{name.removeprefix('model.')}": each for name, each in stored.items() if "lm_head" not in name}
        return plan_tensors(self.decoder, body)


@dataclass(frozen=True)
class Encoder:
    model: bert.Bert | _PooledDecoder
    pipeline: Pipeline
    tokenizer: dict[str, Any]
    compiled: CompiledTokenizer

    def add_metadata(self, writer: GGUFWriter) -> None:
        self.model.add_hyperparameters(writer)
        add_pipeline(writer, self.pipeline)
        writer.add_string(TOKENIZER_JSON, json.dumps(self.tokenizer, separators=(",", ":")))
        normalizer = self.tokenizer.get("normalizer") or {}
        if self.tokenizer["model"].get("type") == "WordPiece" and normalizer.get("type") == "BertNormalizer":
            _add_wordpiece(writer, self.compiled, normalizer, self.model.vocab_size)
        else:  # so that other programs refuse the file, and do not tokenize it wrongly
            writer.add_tokenizer_model("none")


def is_encoder(source: Source) -> bool:
    return MODULES in source.filenames or source.json(CONFIG).get("model_type") in bert.FAMILIES


def read_encoder(source: Source, decoders: Mapping[str, Callable[[dict[str, Any]], Decoder]]) -> Encoder:
    config = source.json(CONFIG)
    family, reranks = str(config.get("model_type")), "ForSequenceClassification" in str(config.get("architectures"))
    model: bert.Bert | _PooledDecoder
    if config.get("auto_map"):
        raise unsupported("it runs modelling code of its own")
    if config.get("quantization_config"):
        raise unsupported("its weights are already quantised", "save it in 16 bits")
    if family in bert.FAMILIES:
        model = bert.read_bert(config, reranks=reranks)
    elif family not in decoders or reranks:
        known = ", ".join(sorted([*bert.FAMILIES, *(() if reranks else decoders)]))
        kind = "rerankers" if reranks else "embedding models"
        raise unsupported(f"its architecture is {family}, and rabbet imports {kind} only of {known}")
    elif config.get("use_bidirectional_attention") or config.get("is_causal") is False:
        raise unsupported("it is a decoder that attends in both directions")
    else:
        model = _PooledDecoder(decoders[family](config | {"architectures": None, "tie_word_embeddings": True}))
    pipeline = read_pipeline(source, config, model.context, reranks=reranks)
    return Encoder(model, pipeline, *_read_tokenizer(source, model.vocab_size))


def _read_tokenizer(source: Source, size: int) -> tuple[dict[str, Any], CompiledTokenizer]:
    if TOKENIZER not in source.filenames:
        raise unsupported(f"it has no {TOKENIZER}", "save its AutoTokenizer there with save_pretrained()")
    raw, config = source.json(TOKENIZER), source.optional_json(TOKENIZER_CONFIG)
    if isinstance(normalizer := raw.get("normalizer"), dict) and normalizer.get("type") == "BertNormalizer":
        normalizer |= {name: config[key] for key, name in _NORMALIZER_KEYS.items() if key in config}
    tokenizer = load_tokenizer(raw, source)
    compiled = tokenizer.compile()
    if (last := max(compiled.get_vocab().values(), default=0)) >= size:
        raise unsupported(f"its tokenizer has ids up to {last}, but its weights hold {size} tokens")
    return json.loads(tokenizer.to_str()), compiled


def _add_wordpiece(writer: GGUFWriter, tokenizer: CompiledTokenizer, normalizer: dict[str, Any], size: int) -> None:
    """rabbet does not read this. It lets llama.cpp's own programs run the file."""
    texts = {token: text for text, token in tokenizer.get_vocab().items()}
    specials = {token for token, added in tokenizer.added_tokens.items() if added.special}

    def piece(token: int) -> str:
        text = texts.get(token, f"[rabbet_padding_{token}]")
        return text if token in specials else text[2:] if text.startswith("##") and text[2:] else f"▁{text}"

    writer.add_tokenizer_model("bert")
    writer.add_token_list([piece(token) for token in range(size)])
    writer.add_token_types([int(TokenType.CONTROL if token in specials else TokenType.NORMAL) for token in range(size)])
    lowercase, strips = bool(normalizer["lowercase"]), normalizer.get("strip_accents")
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase)
    writer.add_bool("tokenizer.ggml.normalizer.strip_accents", lowercase if strips is None else strips)
    for text, name in _SPECIAL_KEYS.items():
        if (token := tokenizer.token_to_id(text)) is not None:
            writer.add_uint32(f"tokenizer.ggml.{name}_token_id", token)
