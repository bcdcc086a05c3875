"""Histories that hold a call whose arguments are no JSON object, and tools as MCP gateways name them."""

import json

import pytest
from support.fakes import recording_prompts
from support.mock_server import mock_server, says
from support.requesting import CALL, HELLO, TIDE, post_to

import rabbet
from rabbet.testing import scripted

CUT = '{"port": "Br'
MALFORMED = [
    CUT,
    "{'port': 'Brest'}",
    '{"a": 1}{"a": 2}',
    "[]",
    '"Brest"',
    '{"a": NaN}',
    "[" * 5000,
    '{"a":' * 300 + "1" + "}" * 300,
]


def calling(arguments, *, answered=True):
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    result = {"role": "tool", "content": "Bad JSON", "tool_call_id": "1"}
    return [*HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}, *[result] * answered]


@pytest.mark.parametrize("text", MALFORMED, ids=range(len(MALFORMED)))
def test_the_text_survives_a_saved_chat(text, tmp_path):
    model = scripted([])
    model.chat(messages=calling(text)).save(tmp_path / "chat")
    chat = model.load_chat(tmp_path / "chat")
    [call] = chat.messages[1].tool_calls
    assert (call.complete, call.arguments, call.text) == (False, {}, text)
    assert chat.to_openai() == calling(text)


@pytest.mark.parametrize("nothing", ["", " ", "null", None])
def test_no_arguments_make_a_whole_call(nothing):
    assert scripted([]).chat(messages=calling(nothing)).messages[1].tool_calls == (rabbet.ToolCall("1", "tide", {}),)


@pytest.mark.parametrize("text", [CUT, ""])
def test_such_a_call_is_never_run(text, tmp_path):
    ran = []

    def tide(port: str = "Cork"):
        ran.append(port)

    cut = rabbet.Message("assistant", tool_calls=(rabbet.ToolCall("1", "tide", {}, complete=False, text=text),))
    model = scripted(["Sorry."])
    model.chat(messages=[*HELLO, cut]).save(tmp_path / "chat")
    result, _ = model.load_chat(tmp_path / "chat", tools=[tide]).send().new_messages
    assert not ran and result.text.startswith("Error: the call was not run")


@pytest.mark.parametrize("after", [[], [{"role": "user", "content": "Go on."}], "result"], ids=range(3))
def test_the_server_takes_back_the_cut_call_that_it_gave(after):
    prompts = recording_prompts(model := scripted([CALL, "Sorry."]))
    message = post_to(model, tools=[TIDE], max_tokens=CALL.index("est")).json()["choices"][0]["message"]
    [call] = message["tool_calls"]
    assert call["function"]["arguments"] == CUT
    after = [{"role": "tool", "tool_call_id": call["id"], "content": "Bad JSON"}] if after == "result" else after
    response = post_to(model, tools=[TIDE], messages=[*HELLO, message, *after])
    assert response.json()["choices"][0]["message"]["content"] == "Sorry."
    assert json.dumps(CUT) in prompts[1]


def test_a_remote_server_gets_arguments_that_parse():
    with mock_server(says("Sorry.")) as mock, rabbet.load(mock.url) as model:
        model.chat(messages=calling(CUT), tools=[TIDE]).send()
    [call] = mock.bodies[0]["messages"][1]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"INVALID_JSON": CUT}


@pytest.mark.parametrize("name", ["harbour/tide", "harbour:tide", "@coast/harbour.tide"])
def test_a_tool_may_bear_its_server_s_name(name):
    model = scripted([CALL.replace("tide", name), "Low."])
    prompts = recording_prompts(model)
    chat = model.chat(tools=[{"type": "function", "function": TIDE["function"] | {"name": name}}])
    [call] = chat.send("Hello", tool_choice=name).tool_calls
    assert call.name == name and chat.send(tool_results={call.id: "4 m"}).text == "Low."
    assert prompts[1].count(name) == 2
