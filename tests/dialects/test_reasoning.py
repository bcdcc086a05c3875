import json

import pytest
from support.dialect_table import loaded_dialect
from support.fakes import recording_prompts
from support.llama_source import models_folder, template

import rabbet
from rabbet._cli.app import dispatch
from rabbet.testing import scripted

CLOSED, OPENED, CHANNELS = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "openai-gpt-oss-120b"
THEN = "<|end|><|start|>assistant"
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
REPLIES = {
    CLOSED: "<think>\n{}\n</think>\n\n{}",
    OPENED: "{}\n</think>\n\n{}",
    CHANNELS: f"<|channel|>analysis<|message|>{{}}{THEN}<|channel|>final<|message|>{{}}<|return|>",
    "google-gemma-4-31B-it": "<|channel>thought\n{}\n<channel|>{}<turn|>",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[THINK]{}[/THINK]{}",
    "GLM-4.6": "\n<think>{}</think>\n{}",
    "Cohere2MoE": "{}<|END_THINKING|><|START_TEXT|>{}<|END_TEXT|><|END_OF_TURN_TOKEN|>",
    "Kimi-K3": "{}<|close|>think<|sep|><|open|>response<|sep|>{}<|close|>response<|sep|><|close|>message<|sep|>",
    "upstage-Solar-Open-100B": "<|think|>{}<|end|><|begin|>assistant<|content|>{}<|end|>",
    "Apriel-1.6-15b-Thinker-fixed": "{}\n[BEGIN FINAL RESPONSE]\n{}",
}


def answer(name, output, **options):
    return scripted([output], chat_template=template(name)).chat().send("?", **{"thinking": True, **options})


@pytest.mark.parametrize("schema", [None, NUMBER])
@pytest.mark.parametrize("name", REPLIES)
def test_reasoning_and_then_the_answer(name, schema):
    reply = answer(name, REPLIES[name].format('Try {"n": 1}.', '{"n": 12}'), schema=schema)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ('Try {"n": 1}.', '{"n": 12}', "stop")


@pytest.mark.parametrize("schema", [None, {"const": "done"}])
@pytest.mark.parametrize("name", REPLIES)
def test_a_budget_closes_the_block_and_the_answer_follows(name, schema):
    reply = answer(name, REPLIES[name].format("x" * 500, ""), thinking=10, schema=schema, max_tokens=120)
    assert 9 <= len(reply.reasoning) <= 10
    assert reply.value == "done" if schema else set(reply.text) == {"x"}


def test_a_budget_does_not_split_a_character():
    assert answer(OPENED, "🦉" * 50, thinking=6, max_tokens=30).reasoning == "🦉🦉"


@pytest.mark.parametrize("name", [OPENED, "MiniMax-M2"])
def test_thinking_can_be_switched_off_with_or_without_the_template_s_help(name):
    reply = answer(name, "Nine.", thinking=False)
    assert (reply.reasoning, reply.text) == ("", "Nine.")


def test_stop_strings_end_only_the_text():
    reply = answer(CLOSED, "<think>END soon</think>Go END now", stop=["END"])
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("END soon", "Go ", "stop")


def test_a_reply_cut_while_reasoning_has_no_text():
    reply = answer(CLOSED, "<think>First I add these", max_tokens=len("<think>First I add"), schema=NUMBER)
    assert (reply.reasoning, reply.text, reply.finish_reason, reply.valid) == ("First I add", "", "length", False)
    assert reply.usage.reasoning_tokens == len("First I add")


def test_an_opener_in_the_middle_of_the_text_is_text():
    assert answer(CLOSED, "Use <think> tags.").text == "Use <think> tags."


def test_a_channel_follows_the_reasoning():
    model = scripted(['Hm.\n</think>\n\n<n>note</n>\n{"n": 1}'], chat_template=template(OPENED))
    reply = model.chat(channels=[rabbet.Channel("notes", "<n>", "</n>")]).send("?", schema=NUMBER)
    assert (reply.channels, reply.value) == ({"reasoning": "Hm.", "notes": "note"}, {"n": 1})


@pytest.mark.parametrize(("name", "stays"), [(OPENED, False), ("poolside-Laguna-S-2.1", True)])
def test_old_reasoning_stays_or_goes_as_the_template_says(name, stays):
    model = scripted(["Easy.</think>Nine."] * 2, chat_template=template(name))
    prompts, chat = recording_prompts(model), model.chat()
    chat.send("4 + 5?"), chat.send("Why?")
    assert ("Easy." in prompts[1]) == stays and chat.messages[1].reasoning == "Easy."


def test_inspect_shows_the_dialect_and_its_json_can_be_given_back(smollm, capsys):
    path = models_folder() / "templates" / f"{OPENED}.jinja"

    def inspect(*flags):
        assert not dispatch(["inspect", str(smollm), "--chat-template", str(path), *flags])
        return capsys.readouterr().out

    shown, dialect = inspect(), inspect("--dialect-only")
    assert "Tool calls: tagged" in shown and "<parameter=port>\nBrest" in shown
    given = loaded_dialect(scripted([], dialect=json.loads(dialect))).dialect
    assert given == loaded_dialect(scripted([], chat_template=path)).dialect
