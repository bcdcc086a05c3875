"""Templates that write no calls: what they explain themselves, and what rabbet adds."""

import pytest
from dialects.test_calls import TIDE
from support.dialects import calls
from support.fakes import recording_prompts
from support.llama_source import template

from rabbet.testing import scripted

# As SmolLM3's: it lists the tools and explains calls, drops those of the history, and gives results to the user.
EXPLAINS = (
    "<|im_start|>system\n{% for tool in tools or [] %}{{ tool | string }}\n{% endfor %}{% if tools %}HOW{% endif %}"
    "<|im_end|>\n{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n{{ m.content }}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n\n"
)
GRANITE = "ibm-granite-granite-3.3-2B-Instruct"


def loop(source, written, system=None, **settings):
    """The prompt that holds the call and its result."""
    model = scripted([written, "4 m."], chat_template=source, **settings)
    prompts, chat = recording_prompts(model), model.chat(tools=[TIDE], system=system)
    reply = chat.send("Tide?", logprobs=True)
    assert (reply.text, calls(reply)) == ("", [("tide", {"port": "Brest"})])
    assert all(entry.logprob > -1 for entry in reply.logprobs)
    chat.send(tool_results={reply.tool_calls[0].id: "4"})
    return prompts[1]


def plain(prompt):
    return prompt.replace("‹", "").replace("›", "")


@pytest.mark.parametrize(
    ("how", "written"),
    [
        (
            'Use <tool_call></tool_call>:\n<tool_call>\n{"name": <name>, "arguments": <args-object>}\n</tool_call>',
            '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>',
        ),
        (
            'So: <|run|>[{"input": {...}, "tool": "its name"}, ...]',
            '<|run|>[{"tool": "tide", "input": {"port": "Brest"}}]',
        ),
        (
            'Reply {"name": function name, "parameters": dictionary of values}',
            '{"name": "tide", "parameters": {"port": "Brest"}}',
        ),
        ("Say <go> followed by a JSON object.", '<go>{"name": "tide", "arguments": {"port": "Brest"}}'),
    ],
)
def test_a_template_s_own_explanation_is_the_only_one_and_gives_the_syntax(how, written):
    tool = {"type": "function", "function": {"name": "tide", "parameters": TIDE["function"]["parameters"]}}
    assert plain(loop(EXPLAINS.replace("HOW", how), written)) == (
        f"<|im_start|>system\n{tool}\n"
        f"{how}<|im_end|>\n<|im_start|>user\nTide?<|im_end|>\n<|im_start|>assistant\n{written}<|im_end|>\n"
        "<|im_start|>user\n4<|im_end|>\n<|im_start|>assistant\n"
    )


def test_results_come_in_the_tags_that_the_explanation_names():
    source = EXPLAINS.replace("HOW", "Say <go> followed by a JSON object, and wait for <fn_result>.")
    source = source.replace("in messages", "in messages if m.role != 'tool'")
    assert "<fn_result>\n4\n</fn_result>" in loop(source, '<go>{"name": "tide", "arguments": {"port": "Brest"}}')


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_an_explanation_that_a_system_message_replaces_is_made_up_for(system):
    prompt = loop(template(GRANITE), '<|tool_call|>[{"name": "tide", "arguments": {"port": "Brest"}}]', system)
    assert ("To call a tool" in prompt, "respond only with" in prompt) == (bool(system), not system)
    assert prompt.count("‹<|tool_call|>›") == 2 and "<tool_call>" not in prompt


@pytest.mark.parametrize(
    ("arguments", "written"),
    [
        (
            {"opener": "(", "assign": "=", "separator": ", ", "closer": ")", "empty": "()", "notation": "python"},
            "(port='Brest')",
        ),
        (
            {"opener": " ", "assign": "=", "separator": ";; ", "closer": ";;.", "empty": ".", "bare_strings": True},
            " port=Brest;;.",
        ),
    ],
)
def test_history_and_example_are_in_a_given_dialect(arguments, written):
    dialect = {"calls": [{"opener": "<run>", "header": "$name", "arguments": arguments}]}
    prompt = loop(EXPLAINS, f"<run>tide{written}", dialect=dialect)
    assert f"assistant\n<run>tide{written}‹" in prompt and "write:\n<run>tool_name" in prompt


def test_the_example_has_special_tokens_and_a_tool_s_description_has_none():
    source = "{# <|run|> #}{% for m in messages %}{{ m.content }}{% endfor %}"
    model = scripted([""], chat_template=source, dialect={"calls": [{"opener": "<|run|>", "header": "$name"}]})
    prompts = recording_prompts(model)
    model.chat(tools=[{"type": "function", "function": {"name": "f", "description": "<|run|>"}}]).send("<|run|>")
    assert prompts[0].count("‹<|run|>›") == 1 and "write:\n‹<|run|>›" in prompts[0]
