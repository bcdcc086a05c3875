import json

import pytest
from support.templates import BLUE, RED, TIDE, call, chat, reply, result, shown, specials, system, vocabulary

from rabbet._core.errors import InvalidRequest, TemplateError, Unsupported
from rabbet._core.messages import Message, NamedTool
from rabbet._templates.loading import load_template

WORDS = vocabulary(adds_bos=True)
BASE = {
    "system_template": "[{system_message}]",
    "system_message": "Help.",
    "roles": {"user": "U", "assistant": "A", "tool": "T"},
    "seps": [" ", "</s>"],
}
PING = {"type": "function", "function": {"name": "ping"}}


def mlc(file=None, **fields):
    return load_template(json.dumps({"conv_template": BASE | fields, **(file or {})}), WORDS)


def test_separators_take_turns_and_skip_the_system_message():
    assert shown(mlc(), "a", reply("b"), "c") == "[Help.]U: a A: b</s>U: c A: "
    assert shown(mlc(), system("Mine."), "a", reply("b"), "c") == "[Mine.]U: a A: b</s>U: c A: "
    assert shown(mlc(), system(""), "a") == "[]U: a A: "


def test_header_separators_are_a_colon_when_absent_and_nothing_when_empty():
    assert shown(mlc(role_content_sep=None, role_empty_sep=""), "a") == "[Help.]U: a A"
    assert shown(mlc(role_content_sep="", role_empty_sep="\n"), "a") == "[Help.]Ua A\n"


def test_conv_config_is_laid_over_the_template_field_by_field():
    template = mlc({"conv_config": {"system_message": "Other.", "roles": {"user": "Q", "assistant": "R"}}})
    assert shown(template, "a") == "[Other.]Q: a R: "


def test_a_name_replaces_the_header_but_not_a_tools():
    messages = [Message("user", "a", name="</s>"), reply("", call("Brest")), result("4 m")]
    assert shown(mlc(), *messages) == (
        '[Help.]</s>: a A: <tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call></s>T: 4 m A: '
    )
    assert specials(mlc().render(chat(*messages))) == ["</s>"]


def test_the_first_header_is_dropped_only_after_a_system_prompt():
    assert shown(mlc(add_role_after_system_message=False), "a", reply("b"), "c") == "[Help.]a A: b</s>U: c A: "
    bare = mlc(add_role_after_system_message=False, system_template="{system_message}", system_message="")
    assert shown(bare, "a") == "U: a A: "


@pytest.mark.parametrize(
    ("tools", "choice", "functions"),
    [
        ((PING, TIDE), "auto", json.dumps([PING["function"], TIDE["function"]], separators=(",", ":"))),
        ((PING, TIDE), NamedTool("ping"), '[{"name":"ping"}]'),
        ((PING,), "required", '[{"name":"ping"}]'),
        ((PING,), "none", ""),
        ((), "auto", ""),
    ],
)
def test_the_function_string_follows_the_choice(tools, choice, functions):
    template = mlc(role_templates={"user": "({user_message}|{function_string})"})
    assert shown(template, "a", tools=tools, tool_choice=choice) == f"[Help.]U: (a|{functions}) A: "


def test_an_unknown_choice_or_variable_is_refused():
    with pytest.raises(InvalidRequest, match="pong"):
        shown(mlc(), "a", tools=(PING,), tool_choice=NamedTool("pong"))
    with pytest.raises(Unsupported, match="effort"):
        shown(mlc(), "a", variables={"effort": "low"})


def test_text_is_never_a_placeholder_or_a_token():
    text = "{function_string} {user_message} {system_message} $& \\1 </s>"
    template = mlc(role_templates={"user": "{user_message}|{function_string}"})
    tools = ({"type": "function", "function": {"name": "{user_message}</s>"}},)
    expected = f'[{text}]U: {text}|[{{"name":"{{user_message}}</s>"}}] A: '
    assert template.render(chat(system(text), text, tools=tools)) == (expected.encode(),)


def test_text_without_a_place_goes_to_the_user():
    template = mlc(system_template="", roles={"user": "U", "assistant": "A"})
    assert shown(template, system("Rule."), "a", reply("b"), result("4 m"), system("Late.")) == (
        "U: Rule.\n\na A: b</s>U: <tool_response>\n4 m\n</tool_response>\n\nLate. A: "
    )


def test_thinking_off_opens_the_reply_with_an_empty_block():
    for settings in ({"thinking": False}, {"variables": {"enable_thinking": False}}):
        assert shown(mlc(), "a", **settings) == "[Help.]U: a A: <think>\n\n</think>\n\n"
    assert shown(mlc(), "a", reply("So "), thinking=False) == "[Help.]U: a A: <think>\n\n</think>\n\nSo "
    assert shown(mlc(), "a", thinking=True) == "[Help.]U: a A: "


def test_a_prefill_stays_open():
    assert shown(mlc(role_templates={"assistant": "({assistant_message})"}), "a", reply("b ")) == "[Help.]U: a A: (b "


@pytest.mark.parametrize(("model_type", "images"), [("phi3_v", "(red)\n(blue)\n"), ("llava", "(red)(blue)")])
def test_images_come_before_the_text(model_type, images):
    template = mlc({"model_type": model_type}, role_templates={"user": "<{user_message}>"})
    assert shown(template, Message("user", ("a", RED, "b", BLUE))) == f"[Help.]U: {images}<a\nb> A: "


@pytest.mark.parametrize("prefix", [None, [256], [256, 258]])
@pytest.mark.parametrize("start", ["", "<s>"])
def test_prefix_tokens_go_first_with_one_bos(prefix, start):
    tokens = WORDS.tokenize(mlc(system_prefix_token_ids=prefix, system_template=start + "[").render(chat("a")))
    assert tokens[: tokens.index(ord("["))] == (prefix or [256])


def test_stops_and_ends():
    template = mlc(stop_str=["</s>", ""], stop_token_ids=[257, 99999])
    assert (template.stops, template.ends) == (("</s>",), {257})


@pytest.mark.parametrize(
    ("file", "fields", "named"),
    [
        ({"conv_template": "llama-2"}, {}, "conv_template must be an object"),
        ({"conv_config": [1]}, {}, "conv_config must be an object"),
        ({"conv_config": {"stop_str": "</s>"}}, {}, "conv_config.stop_str"),
        ({}, {"seps": []}, "conv_template.seps"),
        ({}, {"seps": None}, "conv_template.seps"),
        ({}, {"roles": ["U", "A"]}, "conv_template.roles"),
        ({}, {"roles": {"user": "U"}}, "conv_template.roles.assistant"),
        ({}, {"stop_token_ids": ["2"]}, "stop_token_ids.0"),
        ({}, {"system_prefix_token_ids": [99999]}, "system_prefix_token_ids"),
        ({}, {"role_templates": {"user": "{text}"}}, "role_templates.user"),
    ],
)
def test_a_malformed_config_is_refused_by_field(file, fields, named):
    with pytest.raises(TemplateError, match=named):
        mlc(file, **fields)
