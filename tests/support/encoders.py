"""Tiny BERTs with random weights, saved as sentence-transformers saves them, and what they compute in NumPy."""

import math
import string
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file
from support.checkpoints import write_json
from tokenizers import Tokenizer

from rabbet._models.importer.convert import import_model

WIDTH, INNER, HEADS, LAYERS, POSITIONS, MAX_LENGTH = 40, 50, 4, 2, 64, 48
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_LETTERS = [*string.ascii_lowercase, *string.digits, "ᄒ", "ᅡ", "ᆫ"]
PIECES = [*SPECIALS, *_LETTERS, *(f"##{letter}" for letter in _LETTERS), *".,:?中文", "the", "tide", "cafe", "query"]
_BERT_NAMES = {
    "encoder.layer": "transformer.layer",
    "attention.self.query": "attention.q_lin",
    "attention.self.key": "attention.k_lin",
    "attention.self.value": "attention.v_lin",
    "attention.output.dense": "attention.out_lin",
    "attention.output.LayerNorm": "sa_layer_norm",
    "intermediate.dense": "ffn.lin1",
    "output.dense": "ffn.lin2",
    "output.LayerNorm": "output_layer_norm",
}


def write_bert(folder: Path, family="bert", *, reranks=False, files=None, **overrides) -> Path:
    """`files` replaces JSON files by name, and None leaves one out."""
    config = {"model_type": family, "vocab_size": len(PIECES), "max_position_embeddings": POSITIONS, "pad_token_id": 0}
    if family == "distilbert":
        config |= {"dim": WIDTH, "hidden_dim": INNER, "n_layers": LAYERS, "n_heads": HEADS}
    else:
        config |= {"hidden_size": WIDTH, "intermediate_size": INNER, "type_vocab_size": 2 if family == "bert" else 1}
        config |= {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
    contents = {"tokenizer.json": _tokenizer(typed=family == "bert")}
    if reranks:
        config |= {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
        contents["tokenizer_config.json"] = {"model_max_length": MAX_LENGTH}
    else:
        contents |= pipeline_files()
    write_files(folder, contents | {"config.json": config | overrides} | (files or {}))
    save_file(
        {_stored_name(name, family, reranks): each for name, each in _weights(family, reranks).items()},
        folder / "model.safetensors",
    )
    return folder


def imported_bert(folder: Path, **options) -> Path:
    """A GGUF that is in no store."""
    names = tuple(path.relative_to(folder).as_posix() for path in write_bert(folder, **options).rglob("*.*"))
    import_model(folder.name, names, folder.joinpath, folder / "tiny.gguf", "Q8_0")
    return folder / "tiny.gguf"


def pipeline_files(pooling="mean_tokens", modules=("Transformer", "Pooling", "Normalize")):
    paths = ["", *(f"{index}_{name}" for index, name in enumerate(modules) if index)]
    return {
        "modules.json": [
            {"type": f"sentence_transformers.models.{name}", "path": path}
            for name, path in zip(modules, paths, strict=True)
        ],
        "1_Pooling/config.json": {"pooling_mode_max_tokens": False, f"pooling_mode_{pooling}": True},
        "sentence_bert_config.json": {"max_seq_length": MAX_LENGTH},
    }


def write_files(folder: Path, contents) -> None:
    for name, content in contents.items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_json(folder / name, content)


def hidden_states(folder: Path, text, family="bert"):
    """Of a text, or of a pair."""
    weights = _weights(family, reranks=False)
    encoding = Tokenizer.from_file(folder / "tokenizer.json").compile().encode(text)
    first = 1 if "roberta" in family else 0

    def linear(name, values):
        return values @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, values):
        centred = values - values.mean(-1, keepdims=True)
        return centred / centred.std(-1, keepdims=True) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    states = weights["embeddings.word_embeddings.weight"][encoding.ids]
    states += weights["embeddings.position_embeddings.weight"][first : first + len(states)]
    if family != "distilbert":
        states += weights["embeddings.token_type_embeddings.weight"][encoding.type_ids]
    states = norm("embeddings.LayerNorm", states)
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        query, key, value = (
            linear(f"{layer}.attention.self.{name}", states).reshape(len(states), HEADS, -1).swapaxes(0, 1)
            for name in ("query", "key", "value")
        )
        scores = np.exp(query @ key.swapaxes(1, 2) / math.sqrt(WIDTH / HEADS))
        mixed = (scores / scores.sum(-1, keepdims=True) @ value).swapaxes(0, 1).reshape(states.shape)
        states = norm(f"{layer}.attention.output.LayerNorm", states + linear(f"{layer}.attention.output.dense", mixed))
        inner = linear(f"{layer}.intermediate.dense", states)
        inner *= (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
        states = norm(f"{layer}.output.LayerNorm", states + linear(f"{layer}.output.dense", inner))
    return states


def logit(folder: Path, query, document, family="bert"):
    stored = load_file(folder / "model.safetensors")
    pooler, last = (_stored_name(name, family, True) for name in ("pooler.dense", "classifier"))
    first = hidden_states(folder, (query, document), family)[0]
    pooled = np.tanh(stored[f"{pooler}.weight"] @ first + stored[f"{pooler}.bias"])
    return float((stored[f"{last}.weight"] @ pooled + stored[f"{last}.bias"])[0])


def unit(vector):
    return vector / np.linalg.norm(vector)


def rewrite_gguf(source: Path, target: Path, *, without=(), edit=lambda writer: None) -> Path:
    """Leaves out the keys and tensors whose names begin with one of `without`."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture", *without)):
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1] if field.types[1:] else None)
    for tensor in reader.tensors:
        if not tensor.name.startswith(tuple(without)):
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def _tokenizer(*, typed):
    def part(kind, name, type_id):
        return {kind: {"id": name, "type_id": type_id * typed}}

    single = [part("SpecialToken", "[CLS]", 0), part("Sequence", "A", 0), part("SpecialToken", "[SEP]", 0)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": text, "special": True, **flags} for token, text in enumerate(SPECIALS)
        ],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "lowercase": True,
            "strip_accents": None,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, part("Sequence", "B", 1), part("SpecialToken", "[SEP]", 1)],
            "special_tokens": {
                text: {"id": text, "ids": [PIECES.index(text)], "tokens": [text]} for text in ("[CLS]", "[SEP]")
            },
        },
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {text: token for token, text in enumerate(PIECES)},
        },
    }


def _weights(family, reranks):
    """By BERT's names."""
    shapes = {"embeddings.LayerNorm": (WIDTH,)}
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        shapes |= {f"{layer}.attention.self.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value")}
        shapes |= {f"{layer}.attention.output.dense": (WIDTH, WIDTH), f"{layer}.attention.output.LayerNorm": (WIDTH,)}
        shapes |= {f"{layer}.intermediate.dense": (INNER, WIDTH), f"{layer}.output.dense": (WIDTH, INNER)}
        shapes[f"{layer}.output.LayerNorm"] = (WIDTH,)
    tables = {"word": len(PIECES), "position": POSITIONS, "token_type": {"bert": 2, "distilbert": 0}.get(family, 1)}
    random = np.random.default_rng(0)
    weights = {
        f"embeddings.{name}_embeddings.weight": random.normal(size=(rows, WIDTH))
        for name, rows in tables.items()
        if rows
    }
    for name, shape in (
        shapes | {"pooler.dense": (WIDTH, WIDTH)} | ({"classifier": (1, WIDTH)} if reranks else {})
    ).items():
        weights[f"{name}.weight"] = random.normal(len(shape) == 1, shape[-1] ** -0.5, shape)
        weights[f"{name}.bias"] = random.normal(0, 0.1, shape[0])
    return {name: values.astype(np.float32) for name, values in weights.items()}


def _stored_name(name, family, reranks):
    for old, new in _BERT_NAMES.items() if family == "distilbert" else ():
        name = name.replace(old, new)
    if reranks and family != "bert":
        name = name.replace("classifier", "classifier.out_proj").replace("pooler.", "classifier.")
    prefixed = reranks and not name.startswith("classifier")
    return f"{family.removeprefix('xlm-')}.{name}" if prefixed else name
