"""A model may write a delimiter as its special token, or type it in ordinary tokens."""

import pytest
from dialects.test_reasoning import NUMBER, REPLIES
from support.dialect_table import loaded_dialect, paths, rendered_reply, some, template_of
from support.dialects import BOOK, FAMILIES, GEMMA, GLM, QWEN, SEAT, TagModel, calls, tag_model, typing_modes
from support.fakes import runtime_of
from support.llama_source import template

from rabbet import Schema
from rabbet._core.messages import ToolCall
from rabbet._dialects.parser.stream import Parser
from rabbet.testing._logits import noise_logits
from rabbet.testing._models import fake_model

NOTE = ToolCall("call00001", "file_note", {"code": "a<b", "count": 3})
FENCED = '<tool_call>\n{"name": "file_note", "arguments": {"code": "a<b", "count": 3}}\n</tool_call>'
TAGGED = "<tool_call>{}<arg_key>code</arg_key><arg_value>{}</arg_value></tool_call>"


def tool(name, **code):
    parameters = {"type": "object", "properties": {"code": {"type": "string", **code}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def test_every_family_s_calls_typed_or_not():
    tried = 0
    for path in some(paths()):
        model = tag_model(path.stem)
        writes_calls = template_of(model.model).capabilities.writes_calls and "tts" not in path.stem
        if not writes_calls or loaded_dialect(model.model).tool_error:
            continue
        tried += 1
        made = [NOTE] * (2 if model.dialect.calls[0].several else 1)
        written = rendered_reply(template_of(model.model), made)
        for types in typing_modes(path.stem):
            reply = model.send_allowed(written, types, thinking="</think>" in written or None)
            assert (reply.text, calls(reply)) == ("", [(NOTE.name, NOTE.arguments)] * len(made)), path.stem
    assert tried >= len(some(paths())) * 2 // 3


@pytest.mark.parametrize("schema", [None, NUMBER])
@pytest.mark.parametrize("name", REPLIES)
def test_reasoning_typed_or_not(name, schema):
    model, output = tag_model(name), REPLIES[name].format("a < b", '{"n": 12}')
    for end in model.dialect.ends:
        output = output.removesuffix(end)
    for types in typing_modes(name):
        reply = model.send_allowed(output, types, tools=(), thinking=True, schema=schema)
        assert (reply.reasoning, reply.text) == ("a < b", '{"n": 12}')


def test_a_budget_holds_for_typed_reasoning_and_lets_a_typed_closer_end():
    model = tag_model(QWEN)
    assert len(model.send(f"<think>{'x' * 99}", thinking=10, max_tokens=50).reasoning) == 10
    reply = model.send_allowed("<think>12345678</think>Nine.", thinking=10)
    assert (reply.reasoning, reply.text) == ("12345678", "Nine.")


@pytest.mark.parametrize("choice", ["auto", "required", "file_note"])
def test_a_typed_call_under_each_choice(choice):
    assert calls(tag_model(QWEN).send_allowed(FENCED, tool_choice=choice)) == [(NOTE.name, NOTE.arguments)]


def test_no_call_can_be_typed_where_calls_are_ruled_out():
    reply = tag_model(QWEN).send(FENCED, tool_choice="none")
    assert not reply.tool_calls and "<tool_call>" not in reply.text


@pytest.mark.parametrize("space", ["", " ", "\n"])
def test_a_typed_call_after_text(space):
    reply = tag_model(QWEN).send_allowed("So. " + FENCED.replace("\n", space, 1))
    assert (reply.text, calls(reply)) == ("So.", [(NOTE.name, NOTE.arguments)])


def test_a_typed_call_that_ends_the_reasoning_is_a_real_one():
    reply = tag_model(QWEN).send_allowed(f"<think>Hm.{FENCED}")
    assert (reply.reasoning, calls(reply)) == ("Hm.", [(NOTE.name, NOTE.arguments)])


@pytest.mark.parametrize(
    ("name", "text"),
    [(QWEN, "Write `<tool_call>`, as <tool_call> opens a call: <tool_call>"), (GEMMA, "A <|tool_response> follows.")],
)
def test_prose_may_speak_of_a_tag(name, text):
    assert tag_model(name).send_allowed(text).text == text


def test_reasoning_keeps_a_control_token_that_it_typed():
    reply = tag_model("Kimi-K2-Thinking").send_allowed("<think>Not <|tool_calls_section_begin|> yet.</think>No.")
    assert (reply.reasoning, reply.text) == ("Not <|tool_calls_section_begin|> yet.", "No.")


def test_a_delimiter_in_a_json_string_is_text():
    model, quoted = tag_model(QWEN), "</think> <tool_call>{ </tool_call>"
    assert model.send_allowed(FENCED.replace("a<b", quoted)).tool_calls[0].arguments["code"] == quoted
    assert model.send_allowed(f'["{quoted}"]', schema=list[str]).value == [quoted]


@pytest.mark.parametrize("limit", [{}, {"minLength": 2}, {"maxLength": 9}, {"pattern": "^a"}, {"enum": ["a", "a<b"]}])
def test_a_bare_string_ends_at_its_tag_typed_or_not(limit):
    model = tag_model(GLM)
    for types in typing_modes(0):
        reply = model.send_allowed("</think>" + TAGGED.format("f", "a<b"), types, tools=[tool("f", **limit)])
        assert calls(reply) == [("f", {"code": "a<b"})]


@pytest.mark.parametrize("name", ["get", "get_all"])
def test_one_name_may_begin_another(name):
    reply = tag_model(GLM).send_allowed("</think>" + TAGGED.format(name, "x"), tools=[tool("get"), tool("get_all")])
    assert calls(reply) == [(name, {"code": "x"})]


@pytest.mark.parametrize("types", [False, True])
def test_markup_that_is_not_forced_is_proposed(types, monkeypatch):
    def passes():
        model = TagModel(GLM)
        assert model.send("</think>" + TAGGED.format("file_note", "x"), lambda: types).tool_calls
        return len(runtime_of(model.model).batches)

    speculating = passes()
    monkeypatch.setattr(Parser, "propose", lambda _: [])
    assert speculating <= passes() - 3


@pytest.mark.parametrize("name", [*FAMILIES, GLM, "Kimi-K3"])
def test_noise_that_mixes_typed_and_special_tokens_makes_valid_calls(name):
    model = fake_model(noise_logits(0), template(name), context=8192, vocabulary=tag_model(name).words)
    for _ in range(6):
        [call] = model.chat(tools=BOOK).send("Go.", tool_choice="book", thinking=3, max_tokens=1500).tool_calls
        assert call.complete and Schema(SEAT).compiled.validator.is_valid(call.arguments), call.text
