"""Whatever a server sends as a value or as a call is checked here."""

import re
from datetime import time
from decimal import Decimal

import pytest
from support.mock_server import Whole, call, error, says

import rabbet

AGE = {"type": "object", "properties": {"age": {"type": "integer", "minimum": 0}}, "required": ["age"]}
PORT = {"type": "object", "properties": {"port": {"enum": ["Brest", "Dover"]}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PORT}} for name in ("tide", "wind")]
BREST, DOVER = '{"port": "Brest"}', '{"port": "Dover"}'
FENCED = 'Sure:\n```json\n{"age": 36}\n```'


def shows_schema(body):
    return body["messages"][0]["content"].startswith("Answer with JSON that follows this schema")


def test_a_value_that_the_server_s_grammar_let_through_is_asked_for_again(connect):
    mock, model = connect(says('{"age": -1}'), says(' {"age": ', "36}", "\n\n"))
    stream = model.chat().stream("Ada", schema=AGE)
    assert sum(isinstance(event, rabbet.Retry) for event in stream) == 1
    assert (stream.reply.text, stream.reply.usage.prompt_tokens) == ('{"age": 36}', 14)
    for body in mock.bodies:
        assert body["response_format"]["json_schema"]["schema"] == AGE | {"additionalProperties": False}
        assert shows_schema(body)
    assert "/age" in mock.bodies[1]["messages"][-1]["content"]


@pytest.mark.parametrize("number", ["NaN", "Infinity", "1e999"])
@pytest.mark.parametrize("grammar", [True, False])
def test_a_number_that_json_lacks_slips_past_no_bound(connect, number, grammar):
    _, model = connect(says(f'{{"age": {number}}}'), capabilities={"grammar": grammar})
    with pytest.raises(rabbet.InvalidOutput, match=r"no NaN or Infinity|greater than the maximum"):
        model.chat().send("Ada", schema={"properties": {"age": {"maximum": 150}}}, max_retries=0)


def test_a_reader_who_cannot_take_text_back_gets_only_the_valid_attempt(connect):
    _, model = connect(says('{"age": -1}'), says('{"age": 36}'))
    events = model.chat().stream("Ada", schema=AGE).append_only()
    assert [event.text for event in events if isinstance(event, rabbet.TextDelta)] == ['{"age": 36}']


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "The provided JSON schema contains features not supported by xgrammar.", code=400),
        Whole({"object": "error", "message": "Failed to compile json grammar", "code": 400}, 400),
        [{"error": {"message": "Failed to compile json grammar", "code": 400}}],
        error(500, "JSON schema conversion failed"),
        Whole({"detail": [{"loc": ["body", "response_format"], "msg": "extra"}]}, 422),
    ],
)
def test_a_refused_schema_is_shown_instead_and_not_sent_again(connect, refusal):
    mock, model = connect(refusal, says(FENCED), says(FENCED))
    for _ in range(2):
        reply = model.chat().send("Ada", schema=AGE, include_schema_in_prompt=False, max_retries=0)
        assert reply.text == '{"age": 36}' and reply.valid
    assert [("response_format" in body, shows_schema(body)) for body in mock.bodies] == [
        (True, False),
        (False, True),
        (False, True),
    ]


def test_a_refusal_that_was_not_the_schema_s_fault_shows_its_cause(connect):
    mock, model = connect(*[error(400, "roles must alternate")] * 2, says('{"age": 1}'))
    with pytest.raises(rabbet.InvalidRequest, match="roles must alternate"):
        model.chat().send("Ada", schema=AGE)
    assert model.chat().send("Ada", schema=AGE).valid and "response_format" in mock.bodies[2]


def test_a_server_that_ignores_schemas_or_is_declared_to_take_none(connect):
    mock, model = connect(says("She is 36."), says(FENCED))
    assert model.chat().send("Ada", schema=AGE, include_schema_in_prompt=False).value == {"age": 36}
    assert shows_schema(mock.bodies[1])
    mock, model = connect(says(FENCED), *[says("No.")] * 3, capabilities={"grammar": False})
    assert model.chat().send("Ada", schema=AGE).value == {"age": 36}
    assert not model.chat().send("Ada", schema=AGE, fallback="raw").valid
    with pytest.raises(rabbet.InvalidOutput):
        model.chat().send("Ada", schema=AGE, max_retries=1)
    assert not any("response_format" in body for body in mock.bodies)


def test_a_regex_is_checked_here_too(connect):
    _, model = connect(says("abc"), says("12"), owner="vllm")
    assert model.chat().send("A number", regex=r"\d+").value == "12"
    with pytest.raises(rabbet.InvalidRequest, match="malformed"):
        model.chat().send("A number", regex="(")


def test_a_function_s_arguments_are_read_by_its_types(connect):
    paid = []

    def pay(amount: Decimal, at: time, times: int):
        paid.append((amount, at, times))

    calls = (f'{{"amount": {amount}, "at": "14:30", "times": 1e23}}' for amount in ('"$5"', "12345678901234567.89"))
    mock, model = connect(*(says(call(text, "pay")) for text in calls), says("Paid."))
    reply = model.chat(tools=[pay]).send("?")
    assert paid == [(Decimal("12345678901234567.89"), time(14, 30), 10**23)]
    assert reply.new_messages[-3].tool_calls[0].arguments["times"] == 10**23
    assert re.match(mock.bodies[0]["tools"][0]["function"]["parameters"]["properties"]["at"]["pattern"], "14:30")


def test_a_schema_beside_tools_leaves_the_model_free_to_call(connect):
    def age(name: str):
        """Somebody's age."""
        return 36

    mock, model = connect(says("\n", call('{"name": "Ada"}', "age", call_id="c1")), says(FENCED), owner="vllm")
    assert model.chat(tools=[age]).send("Ada", schema=AGE).value == {"age": 36}
    assert not any("response_format" in body for body in mock.bodies)
    assert mock.bodies[1]["messages"][-1] == {"role": "tool", "content": "36", "tool_call_id": "c1"}


@pytest.mark.parametrize(
    "chunks",
    [
        [call("", "tide", 0, "a"), call(BREST[:5]), call(BREST[5:]), call(None, "wind", 1, "b"), call(DOVER, index=1)],
        [call(BREST[:5], "tide", 0, "a"), call(DOVER, "wind", 1, "b"), call(BREST[5:], "tide", 0, "a")],
        [call(BREST, "tide", 0, "a"), call(DOVER, "wind", 0, "b")],
        [call({"port": "Brest"}, "tide", None, "a"), call({"port": "Dover"}, "wind", None, "b")],
        [call("", "ti"), call(BREST, "de"), call(DOVER, "wind", 1)],
        [call(BREST, "tide", 0, "same"), call(DOVER, "wind", 1, "same")],
        [call(BREST, "tide", None, ""), call(DOVER, "wind", None, "")],
        [call(BREST[:5], "tide"), call(BREST[5:], "tide"), call("", "tide"), call(DOVER, "wind")],
    ],
    ids=["in turn", "interleaved", "one index", "objects", "no ids", "one id", "neither", "names again"],
)
@pytest.mark.parametrize("reason", ["stop", "tool_calls"])
def test_calls_in_every_shape(connect, chunks, reason):
    _, model = connect(says("Looking.", "\n\n", *chunks, reason=reason))
    stream = model.chat(tools=TOOLS).stream("Weather?")
    starts = [(event.index, event.name) for event in stream if isinstance(event, rabbet.ToolCallStart)]
    reply, (first, second) = stream.reply, stream.reply.tool_calls
    assert (reply.text, reply.finish_reason, starts) == ("Looking.", "tool_calls", [(0, "tide"), (1, "wind")])
    assert (first.arguments, second.arguments) == ({"port": "Brest"}, {"port": "Dover"}) and first.id != second.id


@pytest.mark.parametrize(
    ("chunks", "options", "cause"),
    [
        ([call('{"port": "Paris"}', "tide")], {}, "the call of tide does not fit the schema at /port"),
        ([call("", "tide")], {}, "required"),
        ([call('{"port": ', "tide")], {}, "not a JSON object"),
        ([call("[]", "tide")], {}, "not a JSON object"),
        ([call(BREST, "fog")], {}, "no tool named 'fog'"),
        ([call(BREST, "wind")], {"tool_choice": "tide"}, "may not be called"),
        ([call(BREST, "tide"), call(BREST, "wind", 1)], {"parallel_tool_calls": False}, "only one"),
        (["It is high."], {"tool_choice": "required"}, "had to be called"),
    ],
)
def test_a_wrong_call_is_asked_for_again_and_never_handed_on(connect, chunks, options, cause):
    mock, model = connect(says(*chunks), says(call(BREST, "tide")), says(*chunks))
    chat = model.chat(tools=TOOLS)
    assert [(each.name, each.text) for each in chat.send("Tide?", **options).tool_calls] == [("tide", BREST)]
    assert cause in mock.bodies[1]["messages"][-1]["content"] and len(chat.messages) == 2
    with pytest.raises(rabbet.InvalidOutput, match=cause):
        model.chat(tools=TOOLS).send("Tide?", max_retries=0, **options)


@pytest.mark.parametrize(
    ("answer", "options"),
    [
        (says(call('{"all": fal', "wipe"), reason="length"), {}),
        (says(call('{"all": fal', "wipe")), {"fallback": "raw"}),
        (says(call("{}", "wipe")), {"fallback": "raw", "tool_choice": "none"}),
    ],
)
def test_a_broken_or_forbidden_call_never_runs(connect, answer, options):
    ran = []

    def wipe(all: bool = True):
        """Deletes files."""
        ran.append(all)

    reply = connect(answer)[1].chat(tools=[wipe]).send("Tidy up.", **options)
    assert not ran and not reply.tool_calls[0].complete


def test_a_whole_call_is_judged_even_if_the_reply_is_cut_after_it(connect):
    _, model = connect(says(call('{"port": "Paris"}', "tide"), call('{"po', "wind", 1), reason="length"))
    with pytest.raises(rabbet.InvalidOutput, match="the call of tide does not fit"):
        model.chat(tools=TOOLS).send("Tide?", max_retries=0)


def test_what_cannot_be_enforced_of_a_tool_is_reported_as_relaxed(connect):
    odd = {"type": "function", "function": {"name": "odd", "parameters": {"properties": {"a": {"$ref": "b"}}}}}
    reply = connect(says(call('{"a": 1}', "odd")))[1].chat(tools=[odd]).send("Go")
    assert reply.tool_calls[0].arguments == {"a": 1} and reply.relaxed[0].startswith("odd: /properties/a")


def test_half_a_surrogate_pair_reaches_no_event(connect):
    _, model = connect(says("\ud800", call('{"port": "Brest", "note": "\ud800"}', "tide")))
    reply = model.chat(tools=TOOLS).send("Tide?")
    assert (reply.text, reply.tool_calls[0].arguments["note"]) == ("?", "?")
