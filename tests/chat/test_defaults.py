"""What a chat holds for all its turns, and how that is changed between them."""

import json
from typing import Annotated

import pydantic
import pytest
from support.echo import SCHEMA, echo_model
from support.fakes import recording_prompts
from support.mock_server import call, mock_server, says
from support.requesting import CALL, TIDE, post
from support.serving import serving

import rabbet
from rabbet.testing import scripted
from rabbet.testing._models import CHATML

MODES = ["auto", "none", "required"]


def tide(port: str) -> str:
    return f"4 m at {port}"


def named(name):
    return {"type": "function", "function": {"name": name}}


def test_a_default_holds_until_a_turn_or_the_caller_changes_it():
    chat = scripted(["abcdef"] * 6).chat(max_tokens=2)
    fork = chat.fork()
    assert [chat.send("?", max_tokens=limit).text for limit in (4, None)] == ["abcd", "ab"]
    chat.options = {"stop": "d"}
    assert chat.regenerate().text == "abc" and dict(chat.options) == {"stop": ("d",)}
    assert fork.send("?").text == "ab"
    assert [reply.text for _, reply in fork.map(["?"])] == ["ab"]


def test_bad_defaults_are_refused_at_once_and_change_nothing():
    chat = scripted([]).chat(seed=1)
    for options, error in [({"top_p": 2}, rabbet.InvalidRequest), ({"sead": 1}, TypeError)]:
        with pytest.raises(error):
            scripted([]).chat(**options)
        with pytest.raises(error):
            chat.options = options
    with pytest.raises(TypeError):
        chat.options["seed"] = 2
    assert chat.options == {"seed": 1}


def test_a_default_gives_way_to_the_shape_of_a_turn():
    chat = scripted(["yes", "12", "no"]).chat(regex="yes|no", close_on_length=True)
    assert chat.send("?").value == "yes"
    assert chat.send("?", schema=int).value == 12
    assert chat.send("?", grammar='root ::= "no"').value == "no"


def test_a_default_that_demands_a_call_lets_the_model_answer_its_result():
    chat = scripted([CALL, "4 m."]).chat(tools=[TIDE], tool_choice="required", max_tokens=200)
    [made] = chat.send("Tide?").tool_calls
    assert chat.send(tool_results={made.id: "4 m"}).text == "4 m."


def test_scoring_and_counting_see_the_defaults_that_shape_the_prompt():
    model = scripted(["yes"], chat_template="{{ mood }}" + CHATML)
    prompts = recording_prompts(model)
    chat = model.chat(template_variables={"mood": "calm"}, regex="x", max_tokens=1)
    assert chat.count_tokens("?") == model.chat().count_tokens("?") + len("calm")
    assert chat.score("?", choices=["yes", "no"])["yes"] > 0.9 and prompts[0].startswith("calm")


def test_defaults_are_saved_and_can_be_replaced_on_loading(tmp_path):
    model, path = echo_model(), tmp_path / "chat"
    options = {"stop": "x", "logit_bias": {7: -1}, "tool_choice": named("none"), "logprobs": True, "seed": 3}
    chat = model.chat(**options, validation_context=object())
    model.backend.read_cache = lambda file: None
    chat.save(path, cache=False)
    assert json.loads(path.read_text())["rabbet_chat"] == 2
    assert model.load_chat(path).options == model.chat(**options).options
    changed = model.load_chat(path, seed=None, stop="y").options
    assert "seed" not in changed and changed["stop"] == ("y",)
    with pytest.raises(rabbet.InvalidRequest, match="another model"):
        scripted([]).load_chat(path)
    assert "logit_bias" not in scripted([]).load_chat(path, logit_bias=None).options


def test_variables_that_json_cannot_hold_leave_the_saved_chat_as_it_was(tmp_path):
    (chat := scripted([]).chat(system="Old")).save(tmp_path / "chat")
    chat.system, chat.options = "New", {"template_variables": {"a": object()}}
    with pytest.raises(rabbet.InvalidRequest, match="template_variables"):
        chat.save(tmp_path / "chat")
    assert scripted([]).load_chat(tmp_path / "chat").system == "Old"


def test_the_system_message_can_be_added_changed_and_removed():
    chat = echo_model().chat()
    chat.send("Hi")
    for text in ("One", "", "Two", None, None):
        chat.system = text
        assert chat.system == text
        assert [message.text for message in chat.messages] == [*[text] * (text is not None), "Hi", "Hi"]


def test_tools_change_between_turns_and_approval_stays():
    model, asked = scripted(["No idea.", CALL, "4 m.", "Bye."]), []
    prompts = recording_prompts(model)
    chat = model.chat(approve=lambda call: asked.append(call.name) or True)
    chat.send("Well?")
    fork, chat.tools = chat.fork(), [tide]
    assert chat.send("Now?").new_messages[2].text == "4 m at Brest" and asked == ["tide"]
    with pytest.raises(rabbet.InvalidRequest, match="two tools"):
        chat.tools = [*chat.tools, TIDE]
    assert (chat.tools, fork.tools) == ((tide,), ())
    chat.tools = []
    chat.send("Thanks.")
    assert ['"properties"' in prompt for prompt in prompts] == [False, True, True, False]


@pytest.mark.parametrize(("name", "value"), [("tools", []), ("system", "S"), ("options", {})])
def test_nothing_changes_under_a_reply(name, value):
    chat = scripted(["Hello"]).chat()
    with chat.stream("Hi"), pytest.raises(rabbet.InvalidRequest, match="still writing"):
        setattr(chat, name, value)


def known(port: str, info: pydantic.ValidationInfo) -> str:
    if port not in info.context:
        raise ValueError("unknown port")
    return port


Port = Annotated[str, pydantic.AfterValidator(known)]


@pytest.mark.parametrize("use_grammar", [True, False])
def test_validators_get_the_context(use_grammar):
    chat = scripted(['"Brest"', '"Cork"', '"Brest"']).chat(validation_context={"Cork"}, use_grammar=use_grammar)
    assert chat.send("?", schema=Port).value == "Cork"
    assert chat.send("?", schema=Port, validation_context={"Brest"}).value == "Brest"


def test_the_context_reaches_rows_completions_and_tools_uncopied():
    seen, context = [], {"Brest": object()}
    watched = Annotated[str, pydantic.AfterValidator(lambda text, info: seen.append(info.context) or text)]

    def tide(port: watched) -> str:
        return port

    model = scripted(['"a"', '"b"', CALL, "Done."])
    list(model.chat(validation_context=context).map(["?"], schema=watched))
    model.complete("?", schema=watched, validation_context=context)
    model.chat(tools=[tide]).send("?", validation_context=context)
    assert len(seen) == 3 and all(each is context for each in seen)


def test_a_context_is_not_sent_to_a_server():
    with mock_server(says('{"echo": "a"}')) as mock, rabbet.load(mock.url) as model:
        assert model.chat(validation_context="a secret").send("?", schema=SCHEMA).valid
    assert "secret" not in json.dumps(mock.bodies)


@pytest.mark.parametrize("name", MODES)
def test_a_tool_with_the_name_of_a_mode_can_be_chosen(name):
    options = {"tool_choice": named(name), "max_tokens": 200}
    tools = [TIDE, *map(named, MODES)]
    tools = [{"type": "function", "function": {**each["function"], "parameters": {}}} for each in tools]
    model = scripted([""] * 2)
    assert [each.name for each in model.chat(tools=tools).send("?", **options).tool_calls] == [name]
    [made] = post([""], tools=tools, **options).json()["choices"][0]["message"]["tool_calls"]
    assert made["function"]["name"] == name
    with serving(model) as url, rabbet.load(f"{url}/v1") as remote:
        assert [each.name for each in remote.chat(tools=tools).send("?", **options).tool_calls] == [name]


@pytest.mark.parametrize("name", MODES)
def test_another_server_is_held_to_that_choice(name):
    answers = (says(call("{}", each), reason="tool_calls") for each in ("tide", name))
    with mock_server(*answers) as mock, rabbet.load(mock.url) as model:
        reply = model.chat(tools=[TIDE, named(name)]).send("?", tool_choice=named(name))
    assert [each.name for each in reply.tool_calls] == [name]
    assert [body["tool_choice"] for body in mock.bodies] == [named(name)] * 2


def test_the_bare_word_stays_a_mode():
    assert scripted(["Hello."]).chat(tools=[named("auto")]).send("?", tool_choice="auto").text == "Hello."
    with pytest.raises(rabbet.InvalidRequest, match="no such tool"):
        scripted([]).chat(tools=[TIDE]).send("?", tool_choice=named("auto"))
