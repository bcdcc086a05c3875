"""An imported model's prompts get the ids that its own tokenizer gives."""

import json
from contextlib import closing

import pytest
from models.test_importer import LLAMA3_WORDS, SPACES, metadata, split_by
from support import checkpoints, llama_source
from support.models import resolve_error, weights
from tokenizers import Tokenizer as Reference

import rabbet
from rabbet._runtimes.llama_cpp.vocabulary import Tokenizer
from rabbet._runtimes.llama_cpp.weights import Weights

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
APART = "Cafe\u0301 \u1112\u1161\u11ab"  # as macOS spells file names


def with_added(tokenizer, *texts, special=False):
    vocabulary = tokenizer["model"]["vocab"]
    for text in texts:
        token = {"id": vocabulary.setdefault(text, len(vocabulary)), "content": text, "special": special}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | token)
    return tokenizer


def qwen():
    return checkpoints.byte_level_tokenizer(split_by(LLAMA3_WORDS.replace("{1,3}", "")), normalizer={"type": "NFC"})


def tekken():
    tokenizer = checkpoints.byte_level_tokenizer(
        split_by(TEKKEN_WORDS), ["[INST]", *(f"<SPECIAL_{n}>" for n in range(50))]
    )
    tokenizer["model"]["ignore_merges"] = True
    return tokenizer


def metaspace(scheme):
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return with_added(checkpoints.sentencepiece_tokenizer(pre_tokenizer=spaces), "[INST]", special=True)


def gemma():
    words = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
    tokenizer = checkpoints.sentencepiece_tokenizer(normalizer=SPACES, pre_tokenizer=words)
    return with_added(tokenizer, "▁▁", "\n", "\n\n", "<table>", "<unused0>")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "m"


def opened(folder):
    return closing(Tokenizer(Weights(weights(folder), vocabulary_only=True)))


@pytest.mark.parametrize(
    "tokenizer",
    [qwen(), tekken(), metaspace("first"), metaspace("always"), gemma()],
    ids=["qwen", "tekken", "mistral", "legacy mistral", "gemma"],
)
def test_a_prompt_gets_the_models_own_ids_and_keeps_its_spaces(folder, tokenizer):
    reference = Reference.from_str(json.dumps(tokenizer)).compile()
    with opened(checkpoints.write_model(folder, tokenizer=tokenizer)) as imported:
        vocabulary = imported.vocabulary()
        for text in (f"<s>[INST] {APART}</s>the\n\n<table>12345", " Hello</s> world</s>user", "a    b"):
            assert vocabulary.tokenize(vocabulary.parse(text)) == reference.encode(text).ids
        assert vocabulary.decode(reference.encode("a    b").ids).strip() == "a    b"


def test_a_reply_is_never_normalised(folder):
    with rabbet.load(checkpoints.write_model(folder, tokenizer=qwen()), context=256, threads=1) as model:
        schema = {"const": APART}
        assert model.chat().send(APART, schema=schema, include_schema_in_prompt=False).value == APART


def test_a_qwen_that_was_converted_elsewhere_is_normalised_too():
    for name, is_qwen in (("qwen2", True), ("llama-spm", False)):
        vocabulary = llama_source.vocabulary(name)
        apart, composed = (vocabulary.tokenize(vocabulary.parse(text)) for text in ("Cafe\u0301", "Caf\u00e9"))
        assert (apart == composed) == is_qwen


def test_other_normal_forms_are_refused(folder):
    for form in ("NFD", "NFKC"):
        assert "no tokenizer" in resolve_error(
            checkpoints.write_model(folder, tokenizer=qwen() | {"normalizer": {"type": form}})
        )


def test_padding_rows_are_never_sampled(folder):
    size = len(checkpoints.byte_level_tokenizer()["model"]["vocab"])
    with opened(checkpoints.write_model(folder)) as imported:
        assert imported.vocabulary().suppressed == tuple(range(size, checkpoints.VOCAB_SIZE))


def test_a_token_without_a_row_is_dropped_unless_something_would_use_it(folder):
    size = len(gemma()["model"]["vocab"])
    checkpoints.write_model(folder, vocab_size=size, tokenizer=with_added(gemma(), "<image_soft_token>", special=True))
    assert len(metadata(folder)["tokens"]) == size
    (folder / "chat_template.jinja").write_text("<image_soft_token>")
    assert "resize_token_embeddings" in resolve_error(folder)
    assert f"hold {size} tokens" in resolve_error(
        checkpoints.write_model(folder, vocab_size=size, tokenizer=with_added(gemma(), "é"))
    )


def test_an_html_strikethrough_does_not_end_a_qwens_reply():
    vocabulary = llama_source.vocabulary("qwen2")
    assert {vocabulary.pieces[token].text for token in vocabulary.ends} == {"<|endoftext|>", "<|im_end|>"}
    assert vocabulary.decode(vocabulary.encode(b"<s>old</s>")) == "<s>old</s>"
    assert 2 in llama_source.vocabulary("llama-spm").ends


def test_named_templates_as_transformers_5_saves_them(folder):
    (checkpoints.write_model(folder) / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("B")
    (folder / "chat_template.jinja").write_text("A")
    assert {"chat_template": "A", "chat_template.tool_use": "B"}.items() <= metadata(folder).items()


def test_an_ordinary_token_may_end_a_reply(folder):
    letter = checkpoints.byte_level_tokenizer()["model"]["vocab"]["h"]
    assert metadata(checkpoints.write_model(folder, eos_token_id=[2, letter]))["eot_token_id"] == letter
