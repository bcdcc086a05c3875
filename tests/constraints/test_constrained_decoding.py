"""Guards, completion, patterns and labels, through the engine."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from support.fakes import recording_prompts, runtime_of
from support.llama_source import template
from support.tiny_models import KINDS, write_model

import rabbet
from rabbet._schemas.completion import Completers
from rabbet.testing import noise, scripted
from rabbet.testing._models import CHATML, fake_model

ONCE = {"max_retries": 0, "include_schema_in_prompt": False}
UNIQUE = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
RECORD = {
    "type": "object",
    "properties": {"title": {"type": "string"}, "tags": UNIQUE, "year": {"type": "integer", "minimum": 1990}},
    "required": ["title", "tags", "year"],
    "additionalProperties": False,
}


def obsessed(favourite, after=""):
    """A model that always ranks one byte first, once it has written `after`."""

    def writers(vocabulary):
        def logits(written):
            scores = np.zeros(len(vocabulary.pieces), np.float32)
            scores[ord(after[len(written)] if len(written) < len(after) else favourite)] = 50
            return scores

        return logits

    return fake_model(writers, CHATML, context=4096)


def streamed(stream):
    return [event.text for event in stream if isinstance(event, rabbet.TextDelta)]


@pytest.mark.parametrize("logprobs", [None, True])
def test_a_repeated_item_is_written_again_and_never_streamed(logprobs):
    stream = (
        scripted(['["owl", "owl", "cat"]']).chat().stream("?", schema=UNIQUE, temperature=0, logprobs=logprobs, **ONCE)
    )
    text = "".join(streamed(stream))
    value = stream.reply.value
    assert json.loads(text) == value and value[0] == "owl" and len(set(value)) == len(value) > 1
    assert stream.reply.usage.completion_tokens == len(text.encode())
    assert not logprobs or b"".join(entry.bytes for entry in stream.reply.logprobs).decode() == text


def test_after_the_last_unused_item_only_the_end_can_follow():
    schema = {"type": "array", "items": {"enum": ["n", "s"]}, "uniqueItems": True}
    assert scripted(['["n", "n", "n", "n"]']).chat().send("?", schema=schema, **ONCE).value in (["n", "s"], ["n"])


def test_where_every_choice_is_banned_the_reply_goes_back_one_more():
    schema = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "uniqueItems": True}
    script = json.dumps([*range(100), 1, 2])
    assert scripted([script]).chat().send("?", schema=schema, temperature=0, **ONCE).value == list(range(100))


def test_the_guard_starts_where_the_answer_does():
    model = scripted(['["a", "a"]?\n</think>\n\n["a", "a"]'], chat_template=template("Qwen3.5-4B"))
    reply = model.chat().send("?", schema=UNIQUE, temperature=0, **ONCE)
    assert reply.reasoning == '["a", "a"]?' and reply.value[0] == "a" and reply.value.count("a") == 1


def test_whitespace_cannot_run_away():
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    reply = obsessed("\n").chat().send("?", schema=schema, **ONCE)
    assert len(reply.text) < 30 and reply.valid


@pytest.mark.parametrize(
    ("number", "start", "tokens"),
    [({}, "1.", 440), ({"type": "integer"}, "1", 840), ({}, "1e-", 40), ({"type": "integer", "maximum": 500}, "1", 40)],
)
def test_digits_cannot_run_away(number, start, tokens):
    schema = {"type": "object", "properties": {"x": {"type": "number"} | number}, "required": ["x"]}
    reply = obsessed("0", '{"x": ' + start).chat().send("?", schema=schema, max_tokens=tokens, **ONCE)
    assert reply.valid and reply.overruled == ("/x",)


def test_a_dead_end_is_an_error_and_not_a_hang():
    impossible = {"type": "string", "pattern": "^(?=a)b"}
    with pytest.raises(rabbet.InvalidOutput):
        scripted(['"b"']).chat().send("?", schema={**impossible, "maxLength": 3}, **ONCE)


@pytest.mark.parametrize("logprobs", [None, True])
@pytest.mark.parametrize("limit", range(39, 90, 5))
def test_a_value_is_closed_in_time_and_the_stream_is_that_value(limit, logprobs):
    script = json.dumps(
        {"title": "Owls of the 🦉 north", "tags": ["birds", "night", "woods", "maps"], "year": 2001}, ensure_ascii=False
    )
    stream = (
        scripted([script])
        .chat()
        .stream("?", schema=RECORD, max_tokens=limit, close_on_length=True, logprobs=logprobs, **ONCE)
    )
    text, reply = "".join(streamed(stream)), stream.reply
    assert json.loads(text) == reply.value and len(text.encode()) == reply.usage.completion_tokens <= limit
    assert reply.finish_reason == "length" and "/year" in reply.closed
    assert "Owls of the 🦉 north".startswith(reply.value["title"]) and len(text.encode()) > limit - 20


def test_a_value_that_ends_in_time_is_left_alone():
    reply = scripted(['["a"]']).chat().send("?", schema=UNIQUE, max_tokens=5, close_on_length=True, **ONCE)
    assert (reply.value, reply.finish_reason, reply.closed) == (["a"], "stop", ())


def test_a_limit_below_the_shortest_value_is_an_error():
    with pytest.raises(rabbet.InvalidRequest, match="shortest value needs 39"):
        scripted([""]).chat().send("?", schema=RECORD, max_tokens=38, close_on_length=True)


def test_completion_still_streams():
    events = streamed(scripted([f'"{"x" * 900}"']).chat().stream("?", schema=str, max_tokens=500, close_on_length=True))
    assert len("".join(events)) == 500


def test_reasoning_leaves_room_for_the_value():
    model = scripted(["so " * 300], chat_template=template("Qwen3.5-4B"))
    reply = model.chat().send("?", schema=RECORD, max_tokens=120, close_on_length=True, **ONCE)
    assert reply.valid and reply.reasoning.startswith("so so") and reply.usage.completion_tokens <= 120


@pytest.mark.parametrize("seed", range(8))
def test_noise_closes_to_a_valid_value(seed):
    assert noise(seed).chat().send("?", schema=RECORD, max_tokens=200, close_on_length=True, **ONCE).valid


def test_completion_on_real_tokens_with_little_to_spare(model):
    shortest = len(model.backend._vocabulary.encode(b'{"title": "", "tags": [], "year": 1990}'))
    ask = "Give a very long title and thirty tags for a book on owls."
    for seed in range(2):
        reply = model.chat().send(
            ask, schema=RECORD, max_tokens=shortest + 32, close_on_length=True, seed=seed, temperature=0.8, **ONCE
        )
        assert reply.valid and reply.usage.completion_tokens <= shortest + 32


@pytest.mark.parametrize("kind", KINDS)
def test_a_rollback_leaves_every_kind_of_model_s_state_right(kind, tmp_path):
    schema = {
        "type": "array",
        "items": {"type": "integer", "minimum": 0, "maximum": 99},
        "uniqueItems": True,
        "minItems": 16,
        "maxItems": 16,
    }
    path, options = write_model(kind, tmp_path), {"temperature": 0, "logprobs": True}
    with rabbet.load(path, threads=1, cache_type="f32") as model:
        reply = model.chat().send("Count.", schema=schema, **options, **ONCE)
    with rabbet.load(path, threads=1, cache_type="f32") as model:
        written = b"".join(entry.bytes for entry in reply.logprobs).decode()
        straight = model.chat().send("Count.", grammar=f"root ::= {json.dumps(written)}", **options, **ONCE)
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(
        [e.logprob for e in straight.logprobs], abs=2e-3
    )


@pytest.mark.parametrize(
    ("option", "fits"),
    [
        ({"regex": r" ?\d{3}-[a-c]+/\."}, r" ?[0-9]{3}-[a-c]+/\."),
        ({"regex": "^(yes|no)$"}, "yes|no"),
        ({"grammar": '\ufeffroot ::= pair\r\npair ::= "(" (pair | [0-9]) ")"'}, r"\(+[0-9]\)+"),
    ],
)
def test_a_regex_or_a_grammar_shapes_the_text(option, fits):
    for seed in range(5):
        assert re.fullmatch(fits, noise(seed).chat().send("?", **option).text)


@pytest.mark.parametrize(
    "option", [{"regex": "(["}, {"regex": r"(a)\1"}, {"grammar": "root ::= gone"}, {"grammar": "{"}]
)
def test_a_bad_regex_or_grammar_is_named(option):
    with pytest.raises(rabbet.InvalidRequest) as caught:
        scripted([""]).chat().send("?", **option)
    assert [caught.value.field] == list(option)


@pytest.mark.parametrize("best", ["yes", "yes, but", "no"])
def test_labels_are_scored_whole(best):
    chat = scripted([best]).chat()
    scores = chat.score("Well?", choices=["yes", "yes, but", "no"])
    assert scores[best] == pytest.approx(1) == sum(scores.values()) and chat.messages == []


def test_labels_follow_closed_reasoning_and_share_one_reading_of_the_prompt():
    model = scripted(["\n</think>\n\nb"], chat_template=template("MiniMax-M2"))
    prompts = recording_prompts(model)
    assert model.chat().score("x" * 2000, choices=list("abcd"))["b"] == pytest.approx(1)
    assert sum(runtime_of(model).batches) < len(prompts[0]) + 4 * 50


def test_a_real_model_scores_labels(model):
    scores = model.chat().score("What is the capital of France? One word.", choices=["Paris", "Parma", "Rome"])
    assert max(scores, key=scores.get) == "Paris" and min(scores.values()) > 0


@pytest.mark.parametrize("choices", [[], "ab", ["a", "a"], ["a", ""], [1]])
def test_bad_labels_are_refused(choices):
    with pytest.raises(rabbet.InvalidRequest, match="choices"):
        scripted([]).chat().score("?", choices=choices)


def test_a_string_whose_end_is_always_refused_does_not_grow_for_ever():
    with pytest.raises(rabbet.InvalidOutput, match="dead end") as caught:
        obsessed('"').chat().send("?", schema={"type": "string", "pattern": "^(?=a)x+$"}, temperature=0, **ONCE)
    assert len(caught.value.text) < 3000


def test_an_attempt_that_reached_a_dead_end_is_counted_and_its_prompt_reused():
    schema = {"type": "string", "pattern": "^(?=ok)..$", "maxLength": 2}
    reply = scripted(['"no"', '"ok"']).chat(system="s" * 500).send("?", schema=schema, temperature=0)
    assert reply.value == "ok" and reply.usage.prompt_tokens > 1000 and reply.usage.cached_tokens > 500


def test_a_long_chain_of_rules_is_refused_before_it_can_overflow_the_stack():
    chain = "root ::= r0\n" + "".join(f'r{n} ::= "a" r{n + 1}?\n' for n in range(5000)) + "r5000 ::= root"
    with pytest.raises(rabbet.InvalidRequest, match="2000 rules"):
        scripted([""]).chat().send("?", grammar=chain)


def test_a_value_that_cannot_be_closed_is_never_passed_off_as_closed(monkeypatch):
    monkeypatch.setattr(Completers, "start", lambda *_: SimpleNamespace(complete=lambda begun: None))
    with pytest.raises(rabbet.InvalidOutput, match="no way was found to close"):
        scripted(["12345"]).chat().send("?", schema=int, max_tokens=3, close_on_length=True, **ONCE)


@pytest.mark.parametrize("option", [{"schema": int}, {"regex": r"\d{4}"}])
def test_an_answer_that_a_stop_string_cut_has_no_value(option):
    reply = scripted(["1234"]).chat().send("?", stop="3", fallback="raw", **option)
    assert (reply.text, reply.valid) == ("12", False)


def test_a_pattern_s_own_spaces_survive_after_reasoning():
    model = scripted(["<think>\nx\n</think>\n\n  a"], chat_template=template("Qwen-Qwen3-0.6B"))
    assert model.chat().send("?", regex=" {2}a").value == "  a"


def test_a_rollback_past_a_sliding_window_is_a_dead_end():
    schema = {"type": "string", "minLength": 150, "maxLength": 160, "pattern": "^(?!.*[a-z])"}
    with pytest.raises(rabbet.InvalidOutput, match="window"):
        scripted([f'"{"a" * 155}"'], context=96).chat(overflow="slide").send("?", schema=schema, max_tokens=999, **ONCE)


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "Qwen-Qwen3-0.6B", "openai-gpt-oss-120b"])
def test_at_any_limit_completion_gives_a_value_or_refuses_at_once(name):
    model, channels = noise(chat_template=template(name)), [rabbet.Channel("note", "<n>", "</n>")]
    for limit in range(1, 150, 2):
        try:
            reply = model.chat(channels=channels).send(
                "?", schema=UNIQUE, max_tokens=limit, close_on_length=True, **ONCE
            )
        except rabbet.InvalidRequest:
            assert limit < 30
        else:
            assert reply.valid and reply.usage.completion_tokens <= limit


@pytest.mark.parametrize("script", ['     x"]', "🦉🦉"])
def test_a_prefill_is_closed_too(script):
    history = [{"role": "user", "content": "?"}, {"role": "assistant", "content": '["a'}]
    assert (
        scripted([script]).chat(messages=history).send(schema=UNIQUE, max_tokens=3, close_on_length=True, **ONCE).valid
    )


def test_a_dead_end_keeps_the_last_text():
    schema = {"type": "string", "pattern": "^(?=a)(?=b)", "maxLength": 3}
    with pytest.raises(rabbet.InvalidOutput) as caught:
        noise().chat().send("?", schema=schema, **ONCE)
    assert caught.value.text.startswith('"') and noise().chat().send("?", schema=schema, fallback="raw").text
