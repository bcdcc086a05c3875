"""What sentence-transformers does around a model, read from its files: prompts, pooling and normalisation."""

from dataclasses import dataclass, field
from typing import Any

from gguf import GGUFWriter, PoolingType
from pydantic import BaseModel, RootModel, ValidationError

from rabbet._core import encoder as keys
from rabbet._models.files import CONFIG, MODULES
from rabbet._models.importer.source import BrokenFile, CannotImport, Count, Source, parse_settings, unsupported
from rabbet._models.importer.vocabulary import TOKENIZER_CONFIG

_SETTINGS, _TRANSFORMER_SETTINGS = "config_sentence_transformers.json", "sentence_bert_config.json"
_POOLINGS = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_PROMPT_NAMES: dict[str, tuple[str, ...]] = {"query": ("query",), "document": ("document", "passage", "corpus")}


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    pooling: PoolingType
    max_length: int
    lowercase: bool
    normalize: bool = False
    sigmoid: bool = False
    prompts: dict[str, str] = field(default_factory=dict)


class _Module(BaseModel):
    type: str
    path: str = ""


class _Settings(BaseModel):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str = ""
    truncate_dim: int | None = None
    activation_fn: str = ""


class _TransformerSettings(BaseModel):
    max_seq_length: Count | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, Any] = {}
    query_length: int | None = None
    document_length: int | None = None


class _TokenizerSettings(BaseModel):
    model_max_length: float = float("inf")  # often 1e30


class _Classifier(BaseModel):
    id2label: dict[str, Any] = {}
    num_labels: int = 2
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str = ""


def read_pipeline(source: Source, config: dict[str, Any], context: int, *, reranks: bool) -> Pipeline:
    settings, own = source.settings(_Settings, _SETTINGS), source.settings(_TransformerSettings, _TRANSFORMER_SETTINGS)
    if "message" in own.modality_config:
        raise unsupported("its texts go through a chat template")
    if own.processing_kwargs or own.query_length or own.document_length:
        raise unsupported(f"its {_TRANSFORMER_SETTINGS} changes how texts are tokenized")
    stated = own.max_seq_length or source.settings(_TokenizerSettings, TOKENIZER_CONFIG).model_max_length
    max_length, prompts = max(1, int(min(stated, context))), _prompts(settings)
    modules = _modules(source)
    names = [module.type.rpartition(".")[2] for module in modules]
    if reranks:
        if names not in ([], ["Transformer"]) or "default" in prompts:
            raise unsupported("rabbet's rerankers are a classifier alone, with no prompt and no further modules")
        sigmoid = _has_sigmoid(parse_settings(_Classifier, config), settings)
        return Pipeline(pooling=PoolingType.RANK, max_length=max_length, lowercase=own.do_lower_case, sigmoid=sigmoid)
    if not modules:
        remedy = "save it with sentence-transformers"
        raise unsupported(f"it has no {MODULES} to say how its tokens are pooled into an embedding", remedy)
    if names not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]) or modules[0].path:
        raise unsupported(
            f"its modules are {', '.join(names):.200}, and rabbet runs Transformer, Pooling and Normalize"
        )
    if settings.truncate_dim:
        raise CannotImport(f"its {_SETTINGS} sets truncate_dim: remove that, and ask for dimensions instead")
    return Pipeline(
        pooling=_pooling(source.json(f"{modules[1].path}/{CONFIG}"), has_prompts=bool(prompts)),
        max_length=max_length,
        lowercase=own.do_lower_case,
        normalize="Normalize" in names,
        prompts=prompts,
    )


def add_pipeline(writer: GGUFWriter, pipeline: Pipeline) -> None:
    writer.add_pooling_type(pipeline.pooling)
    writer.add_uint32(keys.MAX_LENGTH, pipeline.max_length)
    writer.add_bool(keys.NORMALIZE, pipeline.normalize)
    writer.add_bool(keys.LOWERCASE, pipeline.lowercase)
    writer.add_bool(keys.SIGMOID, pipeline.sigmoid)
    for name, prompt in pipeline.prompts.items():
        writer.add_string(keys.PROMPT + name, prompt)


def _modules(source: Source) -> list[_Module]:
    if MODULES not in source.filenames:
        return []
    try:
        return RootModel[list[_Module]].model_validate_json(source.path(MODULES).read_text("utf-8-sig", "replace")).root
    except ValidationError as error:
        raise BrokenFile(MODULES, error.errors()[0]["msg"]) from error


def _prompts(settings: _Settings) -> dict[str, str]:
    """The default is only for a text whose type is not given."""
    given = settings.prompts
    if settings.default_prompt_name and settings.default_prompt_name not in given:
        raise BrokenFile(_SETTINGS, f"it has no prompt {settings.default_prompt_name!r:.40}, which is its default")
    names = _PROMPT_NAMES | {"default": (settings.default_prompt_name,)}
    return {kind: prompt for kind in names if (prompt := next(filter(None, map(given.get, names[kind])), None))}


def _pooling(raw: dict[str, Any], *, has_prompts: bool) -> PoolingType:
    """Older files have a flag for each mode."""
    flags = [
        key.removeprefix("pooling_mode_") for key, value in raw.items() if key.startswith("pooling_mode_") and value
    ]
    named = raw.get("pooling_mode") or [flag.removesuffix("_tokens").removesuffix("_token") for flag in flags]
    mode = "+".join(map(str, named)) if isinstance(named, list) else str(named)
    if mode not in _POOLINGS:
        raise unsupported(f"its pooling is {mode or 'not named':.80}, not {' or '.join(_POOLINGS)}")
    if has_prompts and raw.get("include_prompt") is False and mode != "lasttoken":
        raise unsupported("its pooling leaves out the prompt, which llama.cpp's cannot")
    return _POOLINGS[mode]


def _has_sigmoid(config: _Classifier, settings: _Settings) -> bool:
    if (labels := len(config.id2label) or config.num_labels) != 1:
        raise CannotImport(f"it is a classifier with {labels} labels, and a reranker gives one score")
    named = (
        settings.activation_fn
        or config.sentence_transformers.get("activation_fn")
        or config.sbert_ce_default_activation_function
    )
    if (activation := str(named or "Sigmoid").rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise unsupported(f"its scores go through {activation:.80}, not Sigmoid or Identity")
    return activation == "Sigmoid"
