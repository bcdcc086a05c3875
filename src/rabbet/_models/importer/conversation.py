"""A model's chat settings: its templates, its BOS and end tokens, and its default sampling."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Annotated, Any

from gguf import GGUFWriter
from pydantic import BaseModel, BeforeValidator, Field

from rabbet._models.files import NAMED_TEMPLATES
from rabbet._models.importer.source import BrokenFile, Source, parse_settings, unsupported
from rabbet._models.importer.vocabulary import TOKENIZER_CONFIG, Vocabulary
from rabbet._runtimes.llama_cpp.weights import SAMPLING_KEYS

_GENERATION_CONFIG = "generation_config.json"
_SPECIAL_TOKENS_MAP = "special_tokens_map.json"
_TEMPLATE = "chat_template.jinja"
_PROCESSOR_TEMPLATE = "chat_template.json"
# A GGUF has three keys for end tokens. llama.cpp knows these by their text, so they need none.
_KNOWN_ENDS = frozenset(
    ("</s>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<eos>")
)
# A token is its text, or an object that holds that.
_Token = Annotated[str, BeforeValidator(lambda token: token.get("content") if isinstance(token, dict) else token)]
_Number = Annotated[float, Field(gt=-(2**31), lt=2**31)]


class _Sampling(BaseModel):
    temperature: _Number | None = None
    top_k: Annotated[int, Field(gt=-(2**31), lt=2**31)] | None = None
    top_p: _Number | None = None
    min_p: _Number | None = None
    repetition_penalty: _Number | None = None


@dataclass(frozen=True)
class Conversation:
    templates: dict[str, str]  # By name; "default" is the usual one.
    bos: int | None
    add_bos: bool
    ends: tuple[int, ...]  # The EOS token, and up to two more.
    sampling: _Sampling


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _TokenizerConfig(BaseModel):
    bos_token: _Token = ""
    eos_token: _Token = ""
    add_bos_token: bool = False
    chat_template: str | list[_NamedTemplate] = []


class _TokenIds(BaseModel):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] = []

    @property
    def ends(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id


def read_conversation(source: Source, model_config: dict[str, Any], vocabulary: Vocabulary) -> Conversation:
    raw = source.optional_json(_SPECIAL_TOKENS_MAP) | source.optional_json(TOKENIZER_CONFIG)
    config = parse_settings(_TokenizerConfig, raw, TOKENIZER_CONFIG)
    model = parse_settings(_TokenIds, model_config)
    generation = source.settings(_TokenIds, _GENERATION_CONFIG)

    def valid(ids: list[int | None]) -> list[int]:
        return [token for token in dict.fromkeys(ids) if token is not None and 0 <= token < len(vocabulary.tokens)]

    prefix = _automatic_prefix(vocabulary)
    starts = valid([prefix, _token_id(config.bos_token, vocabulary), model.bos_token_id])
    # transformers stops at the ids of config.json only where generation_config.json gives none.
    ends = valid([_token_id(config.eos_token, vocabulary), *(generation.ends or model.ends)])
    templates = _read_templates(source, config)
    _require_rows(vocabulary, [*templates.values(), config.bos_token, config.eos_token])
    return Conversation(
        templates=templates,
        bos=starts[0] if starts else None,
        add_bos=bool(starts) and (prefix is not None or config.add_bos_token),
        ends=_ends_to_record(ends, vocabulary),
        sampling=source.settings(_Sampling, _GENERATION_CONFIG),
    )


def add_conversation(writer: GGUFWriter, conversation: Conversation) -> None:
    writer.add_chat_template([{"name": name, "template": text} for name, text in conversation.templates.items()])
    if conversation.bos is not None:
        writer.add_bos_token_id(conversation.bos)
    writer.add_add_bos_token(conversation.add_bos)
    keys = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in zip(keys, conversation.ends, strict=False):
        add(token)
    for option, value in conversation.sampling.model_dump(exclude_none=True).items():
        (writer.add_int32 if option == "top_k" else writer.add_float32)(SAMPLING_KEYS[option], value)


def _require_rows(vocabulary: Vocabulary, markup: list[str]) -> None:
    for token_id, token in vocabulary.reference.added_tokens.items():
        if token_id >= len(vocabulary.tokens) and any(token.content in text for text in markup):
            raise unsupported(
                f"its chats use the token {token.content!r}, but its weights hold {len(vocabulary.tokens)} tokens",
                "train it after resize_token_embeddings()",
            )


def _token_id(text: str, vocabulary: Vocabulary) -> int | None:
    if not text:
        return None
    token_id = vocabulary.reference.token_to_id(text)
    if token_id is None:
        raise BrokenFile(TOKENIZER_CONFIG, f"its token {text!r} is not in the vocabulary")
    return token_id


def _automatic_prefix(vocabulary: Vocabulary) -> int | None:
    """The token that tokenizer.json puts before every text."""
    plain = vocabulary.reference.encode("a", add_special_tokens=False).ids
    with_special = vocabulary.reference.encode("a").ids
    prefix = with_special[: with_special.index(plain[0])] if plain else []
    if len(prefix) > 1:
        raise unsupported("its tokenizer puts more than one token before every text")
    return prefix[0] if prefix else None


def _ends_to_record(ends: list[int], vocabulary: Vocabulary) -> tuple[int, ...]:
    if not ends:
        raise unsupported("it names no token that ends a text")
    unknown = [token for token in ends[1:] if vocabulary.tokens[token] not in _KNOWN_ENDS]
    if len(unknown) > 2:
        raise unsupported(f"it has {len(ends)} end tokens, more than a GGUF can record")
    return (ends[0], *unknown)


def _read_templates(source: Source, config: _TokenizerConfig) -> dict[str, str]:
    """Template files win over tokenizer_config.json, as in transformers."""
    named = [name for name in source.filenames if name.startswith(f"{NAMED_TEMPLATES}/") and name.endswith(".jinja")]
    files = {PurePosixPath(name).stem: name for name in named}
    if _TEMPLATE in source.filenames:
        files["default"] = _TEMPLATE
    if files:
        return {name: _read_text(source, filename) for name, filename in files.items()}
    if _PROCESSOR_TEMPLATE in source.filenames:
        config = source.settings(_TokenizerConfig, _PROCESSOR_TEMPLATE)
    if isinstance(config.chat_template, str):
        return {"default": config.chat_template}
    return {item.name: item.template for item in config.chat_template}


def _read_text(source: Source, filename: str) -> str:
    try:
        return source.path(filename).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BrokenFile(filename, "it is not UTF-8") from error
