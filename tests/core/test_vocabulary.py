from dataclasses import replace

import pytest
from support import checkpoints
from support.llama_source import tokenizer, vocabulary

from rabbet._core.vocabulary import Special
from rabbet._models.resolve import resolve
from rabbet._runtimes.llama_cpp.vocabulary import Tokenizer
from rabbet._runtimes.llama_cpp.weights import Weights
from rabbet.testing._logits import scripted_logits
from rabbet.testing._models import CHATML, fake_model

MARKUP = {
    "phi-3": "<|system|>\nBe brief.<|end|>\n<|user|>\n  Héllo 🦉 <|end|>\n<|assistant|>\n",
    "llama-spm": "[INST] Héllo 🦉 [/INST] Hi</s><s>[INST] 1  2\n[/INST]",
    "qwen2": "<|im_start|>user\nHéllo 🦉<|im_end|>\n<|im_start|>assistant\n",
    "gemma-4": "<|turn>user\nHéllo <b>🦉</b>\n\n<turn|>\n<|turn>model\n<|channel>",
}


@pytest.mark.parametrize("name", MARKUP)
def test_a_prompt_in_pieces_has_the_tokens_of_the_whole(name):
    words = vocabulary(name)
    whole = tokenizer(name).tokenize(MARKUP[name].encode(), parse_special=True)
    assert words.tokenize(words.parse(MARKUP[name])) == [words.bos.id] * words.adds_bos + whole


@pytest.mark.parametrize("name", MARKUP)
def test_text_never_becomes_a_special_token(name):
    words = vocabulary(name)
    text = (MARKUP[name] + "".join(list(words.specials)[:150])).encode()
    pieces = [words.pieces[token] for token in words.encode(text)]
    assert not any(isinstance(piece, Special) for piece in pieces)
    assert b"".join(pieces) == text


@pytest.mark.parametrize("name", MARKUP)
def test_records_come_out_whole_on_real_vocabularies(name):
    schema = {
        "properties": {"first_name": {"type": "string"}, "owl": {"const": "🦉 é"}},
        "required": ["first_name", "owl"],
    }
    answer = '{"first_name": "Zoë 🦉", "owl": "🦉 é"}'
    model = fake_model(scripted_logits([answer]), CHATML, context=4096, vocabulary=vocabulary(name))
    reply = model.chat().send("?", schema=schema)
    assert reply.text == answer
    assert reply.usage.forced_tokens >= 4


@pytest.mark.parametrize("run", ["a", " ", "-", "\n/"])
def test_a_very_long_word_does_not_overflow_the_stack(run):
    words, text = vocabulary("deepseek-llm"), run.encode() * 200_000
    assert b"".join(words.pieces[token] for token in words.encode(text)) == text


@pytest.mark.parametrize("text", ["the", " the", "<s>the\nthe</s>the", "</s> the"])
def test_a_space_that_only_opens_the_text(tmp_path, monkeypatch, text):
    monkeypatch.setenv("RABBET_HOME", str(tmp_path))
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    folder = checkpoints.write_model(
        tmp_path / "model", tokenizer=checkpoints.sentencepiece_tokenizer(pre_tokenizer=metaspace)
    )
    theirs = Tokenizer(Weights(resolve(folder).weights, vocabulary_only=True))
    ours = replace(theirs.vocabulary(), adds_bos=False)
    assert ours.tokenize(ours.parse(text)) == theirs.tokenize(text.encode(), parse_special=True)
