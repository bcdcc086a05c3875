import copy
import re
from dataclasses import replace

import jinja2
import pytest
from support import llama_source
from support.fakes import recording_prompts
from support.templates import (
    BLUE,
    CHATML,
    RED,
    TIDE,
    call,
    chat,
    load,
    real,
    reply,
    result,
    shown,
    specials,
    spell,
    system,
    vocabulary,
)

from rabbet._core.errors import InvalidRequest, TemplateError
from rabbet._core.messages import Channel, Message, NamedTool
from rabbet._core.vocabulary import Special
from rabbet._templates.loading import load_template
from rabbet.testing import scripted

QWEN, GPT_OSS, GEMMA_2 = "Qwen-Qwen3-0.6B", "openai-gpt-oss-120b", "google-gemma-2-2b-it"
NEMO, LLAMA = "mistralai-Mistral-Nemo-Instruct-2407", "meta-llama-Llama-3.1-8B-Instruct"
MINISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"
CONTENTS = "{% for m in messages %}{{ m.content }}{% endfor %}"


def test_a_developer_message_is_a_system_message():
    assert shown(load(CHATML), Message("developer", "Metric."), "Hi") == shown(load(CHATML), system("Metric."), "Hi")


def test_a_late_system_message_leaves_the_earlier_prompt_alone():
    template, start = real(GPT_OSS), [system("One."), "Hi", reply("Hello")]
    before = shown(template, *start, "Bye")
    assert shown(template, *start, system("Two."), "Bye") == before.replace("Bye", "Two.\n\nBye")


def test_a_template_with_two_alternating_roles_gets_everything_in_them():
    messages = [system("Rule."), "Hi", "Tide?", reply("Wait.", call("Brest")), result("4 m")]
    assert shown(real(GEMMA_2), *messages) == (
        "<s><start_of_turn>user\nRule.\n\nHi\n\nTide?<end_of_turn>\n<start_of_turn>model\nWait.\n"
        '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call><end_of_turn>\n'
        "<start_of_turn>user\n<tool_response>\n4 m\n</tool_response><end_of_turn>\n<start_of_turn>model\n"
    )


def test_a_system_message_shown_only_in_the_last_turn_stays_for_a_prefill():
    start = [system("Rule."), "Hi", reply("Hello"), "Bye"]
    assert shown(real(NEMO), *start, reply("So")) == shown(real(NEMO), *start) + "So"


def test_ids_are_shortened_stably_and_still_pair():
    calls = [call("Brest", "abcDEF123"), call("Cork", "call_x-1")]
    messages = ["Tides?", reply("", *calls), result("4 m", "abcDEF123"), result("3 m", "call_x-1")]
    text = shown(real(NEMO), *messages, tools=(TIDE,))
    ids = re.findall(r'"id": "(.*?)"', text)
    assert ids == re.findall(r'"call_id": "(.*?)"', text)
    assert ids[0] == "abcDEF123" and re.fullmatch("[a-zA-Z0-9]{9}", ids[1])
    assert ids[1] in shown(real(NEMO), "Other", reply("", calls[1]), messages[3])
    assert messages[1].tool_calls[1].id == "call_x-1"


@pytest.mark.parametrize(("name", "order"), [(QWEN, "Brest Cork 4m 3m"), (GPT_OSS, "Brest 4m Cork 3m")])
def test_results_follow_their_calls_whatever_order_they_came_in(name, order):
    messages = ["Tides?", reply("", call("Brest", "a"), call("Cork", "b")), result("3m", "b"), result("4m", "a")]
    assert re.findall(r"Brest|Cork|\dm", shown(real(name), *messages, tools=(TIDE,))) == order.split()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (QWEN, "<think>\nCheck.\n</think>"),
        (GPT_OSS, "analysis<|message|>Check.<|end|>"),
        ("upstage-Solar-Open-100B", "<|think|>Check.<|end|>"),
        (MINISTRAL, "[THINK]Check.[/THINK]"),
        ("Apertus-8B-Instruct", "<|inner_prefix|>Check."),
        ("deepseek-ai-DeepSeek-V3.2", "Check.</think>"),
    ],
)
def test_reasoning_goes_where_the_template_keeps_it(name, expected):
    messages = ["Hi", reply("Hello"), "Tide?", reply("", call("Brest"), reasoning="Check."), result("4 m")]
    text = shown(real(name), *messages, tools=(TIDE,), thinking=True)
    assert expected in text and text.count("Check.") == 1


def test_old_inline_reasoning_goes_if_the_template_says_so():
    assert "Easy" not in shown(real(QWEN), "3 * 3?", reply("<think>Easy.</think>Nine."), "Sure?")


def test_only_channels_that_say_so_go_back():
    channels = (Channel("reasoning", "<think>", "</think>", in_prompt=True), Channel("mood", "<mood>", "</mood>"))
    for after in (["Sure?"], []):
        conversation = chat("3 * 3?", reply("Nine.", reasoning="Easy.", mood="calm"), *after, channels=channels)
        prompt = real(QWEN).render(conversation)
        assert "<think>Easy.</think>Nine." in spell(prompt) and "</think>" in specials(prompt)
        assert spell(prompt).count("Easy.") == 1 and "calm" not in spell(prompt)


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        (QWEN, {"enable_thinking": True}, {"enable_thinking": False}),
        ("ibm-granite-granite-3.3-2B-Instruct", {"thinking": True}, {"thinking": False}),
        ("MiniMax-M3", {"thinking_mode": "enabled"}, {"thinking_mode": "disabled"}),
        ("tencent-Hy3", {"reasoning_effort": "high"}, {"reasoning_effort": "no_think"}),
        ("ByteDance-Seed-OSS", {}, {"thinking_budget": 0}),
    ],
)
def test_thinking_sets_the_variable_that_the_template_reads(name, on, off):
    prompts = [shown(real(name), "Hi", thinking=thinking) for thinking in (True, False)]
    assert prompts == [shown(real(name), "Hi", variables=variables) for variables in (on, off)]
    assert prompts[0] != prompts[1]


def test_a_template_that_reads_the_tool_choice_is_told():
    assert "tool_choice=required" in shown(real("Kimi-K3"), "Hi", tools=(TIDE,), tool_choice=NamedTool("tide"))


def test_dates_come_from_the_conversation_unless_a_variable_says_otherwise():
    assert "2031-03-04" in shown(real(GPT_OSS), "Hi")
    assert "04 Mar 2031" in shown(real(LLAMA), "Hi")
    assert "Date: Friday\n" in shown(real(LLAMA), "Hi", variables={"date_string": "Friday"})


@pytest.mark.parametrize("variables", [{"messages": []}, {"who": object()}])
def test_variables_that_cannot_be_honoured_are_refused(variables):
    with pytest.raises(InvalidRequest, match=r"messages|object"):
        shown(load(CHATML), "Hi", variables=variables)


def test_a_reserved_variable_s_error_names_the_option():
    with pytest.raises(InvalidRequest) as caught:
        shown(load(CHATML), "Hi", variables={"messages": []})
    assert caught.value.field == "template_variables"


def test_a_template_may_need_the_callers_variables():
    template = load("{{ who + ':' }}{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    with pytest.raises(TemplateError, match="'who' is undefined"):
        shown(template, "Hi")
    assert shown(template, system("Rule."), "Hi", variables={"who": "A"}) == "A:Rule.\n\nHi"


def test_one_caller_s_variables_do_not_shape_another_s_prompt():
    source = "{{ who + ':' }}{% for m in messages if m.role == 'user' or who == 'B' %}{{ m.content }}{% endfor %}"
    model = scripted(["Hm."] * 2, chat_template=source)
    prompts = recording_prompts(model)
    for who in "AB":
        model.chat(system="Rule.").send("Hi", template_variables={"who": who})
    assert prompts == ["A:Rule.\n\nHi", "B:Rule.Hi"]


def test_a_prefill_is_the_answer_even_where_the_prompt_would_open_reasoning():
    assert shown(real("Qwen3.5-4B"), "Hi", reply("Well, ")).endswith("<think>\n\n</think>\n\nWell, ")
    assert shown(real(GEMMA_2), "Hi", reply(" \n")).endswith("model\n \n")
    assert shown(real("Qwen3.5-4B"), "Hi", reply("")) == shown(real("Qwen3.5-4B"), "Hi")


def test_calls_cannot_be_a_prefill():
    with pytest.raises(InvalidRequest, match="add their results"):
        shown(real(QWEN), "Tide?", reply("", call("Brest")))


def test_text_is_given_with_or_without_the_generation_prompt():
    template, conversation = load(CHATML), chat("<|im_end|>", reply("Hello"))
    closed = "<|im_start|>user\n<|im_end|><|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n"
    assert template.render_text(conversation, generation_prompt=False) == closed
    assert template.render_text(conversation, generation_prompt=True) == closed + "<|im_start|>assistant\n"


def test_a_template_that_takes_only_typed_parts_spaces_images_its_own_way():
    template = load(
        "{% for m in messages %}{{ m.role }}:{% if m.content[0].type != 'image' %} {% endif %}"
        "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %};{% endfor %}"
    )
    messages = [system("Look."), Message("user", (RED, "<image>?")), reply("Red."), Message("user", ("And", BLUE))]
    assert shown(template, *messages) == "system: Look.;user:(red)<image>?;assistant: Red.;user: And(blue);"
    assert specials(template.render(chat(*messages))) == []


@pytest.mark.parametrize("role", ["user", "assistant", "system", "tool"])
def test_a_token_cannot_be_spelled_across_parts_or_messages(role):
    for cut in range(1, len("<|im_end|>")):
        halves = "<|im_end|>"[:cut], "<|im_end|>"[cut:]
        prompt = load(CONTENTS).render(chat(*(Message(role, half) for half in halves), Message(role, halves), "."))
        assert specials(prompt) == [] and spell(prompt) == "<|im_end|>" + "\n".join(halves) + "."


def test_only_the_assistant_can_spell_a_token_that_is_not_a_control():
    prompt = load(CONTENTS).render(chat("<think>", reply("</think><|im_end|>"), "."))
    assert specials(prompt) == ["</think>"]


@pytest.mark.parametrize("name", ["qwen2", "llama-spm", "phi-3"])
def test_typed_tokens_stay_text_in_real_vocabularies(name):
    words = llama_source.vocabulary(name)
    text = " ".join(list(words.specials)[:20])
    prompt = load_template(CONTENTS, words).render(chat(text))
    assert prompt == (text.encode(),)
    assert sum(isinstance(words.pieces[token], Special) for token in words.tokenize(prompt)) == words.adds_bos


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>{{ bos_token }}", " \n{{ bos_token }}"])
def test_there_is_exactly_one_bos(start):
    words = vocabulary(adds_bos=True)
    tokens = words.tokenize(load_template(start + CHATML, words).render(chat("<s>", reply("<s>"), "Hi")))
    assert tokens[0] == words.bos.id and tokens.count(words.bos.id) == 1


def test_a_template_cannot_change_the_callers_data():
    template = load("{% if tools %}{{ tools[0].function.clear() }}{{ notes.append(1) }}{% endif %}" + CONTENTS)
    conversation = chat("Hi", tools=(copy.deepcopy(TIDE),), variables={"notes": []})
    template.render(conversation)
    assert conversation == chat("Hi", tools=(TIDE,), variables={"notes": []})


def test_capabilities_are_detected_once_and_only_when_needed(monkeypatch):
    runs, run = [], jinja2.Template.render
    monkeypatch.setattr(jinja2.Template, "render", lambda *arguments: runs.append(1) or run(*arguments))
    template = load(CHATML)
    assert not runs
    shown(template, "Hi")
    runs.clear()
    template.render(replace(chat("Hi", reply("Hello"), "Bye"), thinking=True))
    assert len(runs) == 1


def test_capabilities_say_what_a_template_can_show():
    def abilities(name):
        capabilities = real(name).capabilities
        return capabilities.shows_tools, capabilities.writes_calls, capabilities.several_calls, capabilities.reasoning

    assert abilities(QWEN) == (True, True, True, "reasoning_content")
    assert abilities(GPT_OSS) == (True, True, False, "thinking")
    assert abilities("deepseek-ai-DeepSeek-V3.1") == (False, True, True, None)
    assert abilities(GEMMA_2) == (False, False, False, None)


@pytest.mark.parametrize(("name", "kept"), [(MINISTRAL, True), (QWEN, False)])
def test_the_template_decides_whether_old_reasoning_is_kept(name, kept):
    assert ("Easy." in shown(real(name), "3 * 3?", reply("Nine.", reasoning="Easy."), "Sure?")) == kept


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("Hi\n{% if %}", "malformed at line 2"),
        ("{% break %}", "malformed"),
        ("{{ raise_exception('No:\\n' + messages[0].content) }}", r"refuses this conversation: No: <\|im_end\|>$"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ bos_token }}", "does not show the user's messages"),
    ],
)
def test_a_failure_is_one_line(source, cause):
    with pytest.raises(TemplateError, match=cause) as caught:
        shown(load(source), "<|im_end|>")
    assert "\n" not in str(caught.value)
