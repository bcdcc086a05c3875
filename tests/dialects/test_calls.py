"""Calls that other runtimes lose or corrupt."""

import json
from dataclasses import asdict

import pytest
from support.dialects import INTEGER, STRING, calls
from support.fakes import evaluated, recording_prompts, runtime_of
from support.llama_source import template

import rabbet
from rabbet._dialects.loading import read_dialect
from rabbet.testing import scripted

TAGGED, THINKING, JSON = "Qwen3-Coder", "Qwen3.5-4B", "Qwen-Qwen2.5-7B-Instruct"


def tool(name, required=(), strict=False, more=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required), **(more or {})}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


TIDE, PING = tool("tide", ["port"], port=STRING), tool("ping")


def call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


BREST, CORK = call("tide", port="Brest"), call("tide", port="Cork")


def answer(output, tools=(TIDE, PING), name=TAGGED, **options):
    model = scripted([output], chat_template=name and template(name))
    return model.chat(tools=tools).send("Good evening", **{"max_tokens": 600, **options})


def test_a_call_without_its_outer_tag_counts_if_the_tool_is_declared():
    bare = BREST.removeprefix("<tool_call>\n")
    reply = answer(f"One moment.\n{bare}")
    assert (reply.text, calls(reply), reply.finish_reason) == (
        "One moment.",
        [("tide", {"port": "Brest"})],
        "tool_calls",
    )
    assert answer(bare, [PING]).text == bare


@pytest.mark.parametrize("ending", ["", "\n</think>\n\n"])
def test_a_call_that_ends_the_reasoning_is_a_real_one(ending):
    reply = answer(f"Need data.{BREST}{ending}", name=THINKING)
    assert (reply.reasoning, calls(reply)) == ("Need data.", [("tide", {"port": "Brest"})])


@pytest.mark.parametrize(
    ("inner", "after", "ports"),
    [(BREST, "Done.", []), (BREST, CORK, ["Cork"]), (f"{BREST} or so", "", []), (call("tide", sea="x"), "", [])],
)
def test_any_other_call_in_reasoning_stays_there(inner, after, ports):
    reply = answer(f"Need data.{inner}\n</think>\n\n{after}", name=THINKING)
    assert (reply.reasoning, [call.arguments["port"] for call in reply.tool_calls]) == (f"Need data.{inner}", ports)


def test_reasoning_that_only_mentions_a_call_keeps_streaming():
    model = scripted(["I could use <tool_call> but " + "no " * 100], chat_template=template(THINKING))
    assert max(len(event.text) for event in list(model.chat(tools=[TIDE]).stream("?"))[:-1]) < 30


FIND = tool("find", ["term"], strict=True, term=STRING, page=INTEGER, size=INTEGER)


@pytest.mark.parametrize("name", [TAGGED, JSON])
def test_arguments_come_in_any_order(name):
    arguments = {"size": 5, "term": "owl", "page": 2}
    fenced = f"<tool_call>\n{json.dumps({'name': 'find', 'arguments': arguments})}\n</tool_call>"
    reply = answer(call("find", **arguments) if name == TAGGED else fenced, [FIND], name)
    assert list(reply.tool_calls[0].arguments.items()) == list(arguments.items())


def test_an_argument_is_neither_left_out_nor_repeated():
    repeated = '<tool_call>\n{"name": "find", "arguments": {"term": "a", "term": "b"}}\n</tool_call>'
    assert answer(repeated, [FIND], JSON).tool_calls[0].text.count("term") == 1
    assert "term" in answer(repeated.replace('"term": "a", "term": "b"', '"page": 1'), [FIND], JSON).tool_calls[0].text


def test_more_arguments_than_can_be_unordered_come_in_order():
    wide = tool("wide", ["k1"], **{f"k{n}": INTEGER for n in range(70)})
    assert calls(answer(call("wide", k1=1, k69=2), [wide])) == [("wide", {"k1": 1, "k69": 2})]


def test_only_the_schema_tells_a_string_from_a_number():
    maybe = {"anyOf": [INTEGER, {"type": "null"}]}
    either, more = (
        {"anyOf": [STRING, {**INTEGER, "minimum": 5}]},
        {"$defs": {"Ids": {"type": "array", "items": INTEGER}}},
    )
    f = tool("f", more=more, sku=STRING, note=STRING, qty=maybe, ids={"$ref": "#/$defs/Ids"}, low=either, high=either)
    reply = answer(call("f", sku="0071", note="null", qty=3, ids="[4,5]", low=3, high=7), [f])
    assert calls(reply) == [("f", {"sku": "0071", "note": "null", "qty": 3, "ids": [4, 5], "low": "3", "high": 7})]


@pytest.mark.parametrize("value", ["\t  total += 1\n", "cut at </parameter> or </tool_call> here", "", '"q"', "🦉"])
@pytest.mark.parametrize("name", [TAGGED, JSON])
def test_a_string_arrives_whole(value, name):
    fenced = f"<tool_call>\n{json.dumps({'name': 'tide', 'arguments': {'port': value}})}\n</tool_call>"
    assert calls(answer(call("tide", port=value) if name == TAGGED else fenced, name=name)) == [
        ("tide", {"port": value})
    ]


def test_several_calls_unless_they_are_ruled_out():
    stream = scripted([f"{BREST}\n{CORK}"], chat_template=template(TAGGED)).chat(tools=[TIDE]).stream("?")
    starts = [event for event in stream if isinstance(event, rabbet.ToolCallStart)]
    assert [(start.index, start.id) for start in starts] == list(enumerate(call.id for call in stream.reply.tool_calls))
    assert len({start.id for start in starts}) == 2
    assert calls(answer(f"{BREST}\n{CORK}", parallel_tool_calls=False)) == [("tide", {"port": "Brest"})]


def test_text_may_follow_a_call():
    assert answer(f"First.\n{BREST}\n\nThen.").text == "First.\nThen."


@pytest.mark.parametrize(
    ("name", "output"),
    [
        (TAGGED, f"{call('ping')}\n{BREST}"),
        (
            None,
            '<tool_call>{"name":"ping","arguments":{}}</tool_call><tool_call>{"name":"tide","arguments":{"port":"Brest"}}</tool_call>',
        ),
    ],
)
def test_a_call_without_arguments(name, output):
    assert [call.text for call in answer(output, name=name).tool_calls] == ["{}", '{"port": "Brest"}']


def test_what_cannot_be_enforced_is_relaxed_and_reported():
    loose = tool("loose", a={"description": "anything"}, b=True, c={"type": "object"}, d={"$ref": "#/$defs/Gone"})
    reply = answer(call("loose", a="[1]", b="text", c='{"x": null}', d=4), [loose, TIDE])
    assert calls(reply) == [("loose", {"a": [1], "b": "text", "c": {"x": None}, "d": 4})]
    assert reply.relaxed == ("loose: /properties/d/$ref",)


@pytest.mark.parametrize("strict", [False, True])
def test_guards_run_on_arguments(strict):
    ids = tool("f", strict=strict, ids={"type": "array", "items": INTEGER, "uniqueItems": True})
    reply = answer(call("f", ids=[1, 1]), [ids])
    [made] = reply.tool_calls
    assert len(set(made.arguments["ids"])) == 2 and (made.overruled, reply.relaxed) == (("/ids/1",), ())


def test_a_tool_or_an_answer_that_fits_the_schema():
    schema = {"type": "object", "properties": {"metres": INTEGER}, "required": ["metres"]}
    model = scripted([f"Hm.\n</think>\n\n{BREST}", 'So.\n</think>\n\n{"metres": 4}'], chat_template=template(THINKING))
    chat = model.chat(tools=[TIDE])
    [asked] = chat.send("Tide?", schema=schema).tool_calls
    assert chat.send(tool_results={asked.id: "4 m"}, schema=schema).value == {"metres": 4}


def test_stop_strings_leave_calls_alone():
    assert calls(answer(call("tide", port="END"), stop="END")) == [("tide", {"port": "END"})]


@pytest.mark.parametrize("name", [TAGGED, JSON, "meta-llama-Llama-3.1-8B-Instruct"])
def test_tool_choice(name):
    required, named = (answer("Good evening!", name=name, tool_choice=choice) for choice in ("required", "ping"))
    assert (required.text, len(required.tool_calls), calls(named)) == ("", 1, [("ping", {})])
    output = '{"name": "ping", "parameters": {}}' if "Llama" in name else BREST
    forbidden = answer(output, name=name, tool_choice="none")
    assert not forbidden.tool_calls and "<tool_call>" not in forbidden.text and forbidden.text != output
    assert answer("Hi", [], name, tool_choice="none").text == "Hi"


@pytest.mark.parametrize(("tools", "choice"), [([TIDE], "wave"), ([], "required"), ([TIDE], {"type": "any"})])
def test_an_unknown_choice_is_an_error(tools, choice):
    with pytest.raises(rabbet.InvalidRequest, match="tool_choice"):
        answer("", tools, tool_choice=choice)


def test_json_that_names_no_tool_is_text_where_calls_have_no_fence():
    assert answer('{"name": "Ada"}', name="meta-llama-Llama-3.1-8B-Instruct").text == '{"name": "Ada"}'


def test_a_cut_call_is_marked_and_not_repaired():
    reply = answer(f"{BREST}\n{CORK}", max_tokens=len(BREST) + 1 + CORK.index("rk"))
    assert reply.finish_reason == "length"
    assert [(call.complete, call.text) for call in reply.tool_calls] == [
        (True, '{"port": "Brest"}'),
        (False, '{"port": "Co'),
    ]


@pytest.mark.parametrize(
    "output",
    [
        '<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port":"Brest"}<|call|>',
        ' to=functions.tide<|channel|>commentary json<|message|>{"port": "Brest"}<|call|>',
    ],
)
def test_channels_in_the_model_s_syntax_and_the_template_s(output):
    then = "<|end|><|start|>assistant"
    lead = f"<|channel|>analysis<|message|>Hm.{then}<|channel|>commentary<|message|>Checking.{then}"
    reply = answer(lead + output, name="openai-gpt-oss-120b")
    assert (reply.reasoning, reply.text, calls(reply)) == ("Hm.", "Checking.", [("tide", {"port": "Brest"})])


def test_keys_are_forced_or_proposed_in_the_schema_s_order():
    arguments = {f"{word}_of_the_booking": 1 for word in ("north", "east", "south", "west")}
    output = f"<tool_call>\n{json.dumps({'name': 'book', 'arguments': arguments})}\n</tool_call>"
    model = scripted([output])
    chat = model.chat(tools=[tool("book", **dict.fromkeys(arguments, INTEGER))])
    assert calls(chat.send("?", tool_choice="book")) == [("book", arguments)]
    assert len([size for size in runtime_of(model).batches if size < 512]) <= 2 + 2 * len(arguments)


def test_a_template_without_tools_is_told_of_them_and_the_call_is_reused():
    model = scripted(['<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>', "4 m."])
    prompts, chat = recording_prompts(model), model.chat(system="Be brief.", tools=[TIDE])
    [asked] = chat.send("Tide?").tool_calls
    assert prompts[0].startswith('‹<|im_start|>›system\nBe brief.\n\nYou can call these tools:\n{"name": "tide"')
    assert evaluated(chat.send(tool_results={asked.id: "4"})) == len("#\n#tool\n4#\n#assistant\n")


def test_calls_that_cannot_be_read_are_refused_and_plain_chat_goes_on():
    model = scripted(["</mm:think>Hi[e~["], chat_template=template("MiniMax-M3").replace("minimax[", "other["))
    with pytest.raises(rabbet.Unsupported, match="notation"):
        model.chat(tools=[TIDE]).send("?")
    assert model.chat().send("?").text == "Hi"


def test_a_dialect_of_one_s_own():
    arguments = {"opener": " ", "assign": "=", "separator": " ", "closer": ";", "empty": ";", "notation": "python"}
    dialect = {"calls": [{"opener": "<run>", "header": "$name", "arguments": arguments}]}
    reply = scripted(["So. <run>tide port='Brest';"], dialect=dialect).chat(tools=[TIDE]).send("?")
    assert (reply.text, calls(reply)) == ("So.", [("tide", {"port": "Brest"})])


def test_every_field_of_a_dialect_file_keeps_its_name():
    span = {"opener": "<a>", "closer": "</a>"}
    arguments = {"opener": "(", "assign": "=", "separator": "; ", "closer": ";)", "empty": "()", "bare_strings": True}
    arguments |= {"typed": {"string": ":"}, "wrapper": span, "notation": "fenced", "fence": "~"}
    arguments |= {"comma": ",", "colon": ":", "indented": True}
    block = {"opener": "<run>", "header": "$name", "arguments": arguments, "trailer": "$id", "separator": "&"}
    block |= {"closer": "</run>", "several": False}
    file = {"format": 1, "lead": " ", "reasoning": span, "texts": (span,), "calls": (block,), "ends": ("<end>",)}
    assert asdict(read_dialect(file)) == file


@pytest.mark.parametrize(
    ("dialect", "cause"),
    [
        ({"calls": [{"opener": "<run>", "header": "name"}]}, r"\$name"),
        ({"reasoning": {"opener": "<t>"}}, "/reasoning/closer"),
        ({"reasonning": None}, "/reasonning"),
        ({"format": 2}, "/format"),
        ("missing.json", "cannot read"),
    ],
)
def test_a_malformed_dialect_is_named(dialect, cause):
    with pytest.raises(rabbet.TemplateError, match=cause):
        scripted([], dialect=dialect)


def test_markup_that_the_grammar_refuses_never_becomes_part_of_a_string():
    both = tool("f", ["a", "b"], a=STRING, b=STRING)
    assert calls(answer(call("tide", port="x", sea="y")))[0] == ("tide", {"port": "x"})
    assert calls(answer(call("f", a="", b="y").replace("\n\n", "\n"), [both])) == [("f", {"a": "", "b": "y"})]
    assert '{"a": "x", "b": ' in answer(call("f", a="x"), [both], max_tokens=150).tool_calls[0].text


@pytest.mark.parametrize("name", [TAGGED, JSON, "google-gemma-4-31B-it"])
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"type": "string", "maxLength": 100}, {"a": "x"}),
        ({"type": "string", "minLength": 1, "maxLength": 5000}, {"a": "x"}),
        ({"enum": ["x", *(str(n) for n in range(2500))]}, {"a": "x"}),
        ({"type": "string", "minLength": 3, "maxLength": 2}, {}),
    ],
)
def test_large_and_contradictory_bounds(name, schema, arguments):
    gemma = '<|tool_call>call:f{a:<|"|>x<|"|>}<tool_call|>'
    output = {TAGGED: call("f", a="x"), JSON: '<tool_call>{"name": "f", "arguments": {"a": "x"}}</tool_call>'}.get(
        name, gemma
    )
    reply = answer(output, [tool("f", a=schema)], name)
    assert (calls(reply), reply.relaxed) == ([("f", arguments)], ())


@pytest.mark.parametrize("key", ["city", "name"])
def test_an_answer_beside_calls_that_are_json_too(key):
    schema = {"type": "object", "properties": {key: STRING}, "required": [key]}
    assert answer(json.dumps({key: "Ada"}), name="meta-llama-Llama-3.1-8B-Instruct", schema=schema).value == {
        key: "Ada"
    }


@pytest.mark.parametrize("schema", [None, {"type": "object"}])
@pytest.mark.parametrize("start", ['{"name": "ping", ', '{"name":"ping",', '{"type": "function", "name": "ping", '])
def test_variants_of_a_call_without_a_fence(start, schema):
    reply = answer(
        start + '"parameters":{}}' if ", " not in start else start + '"parameters": {}}',
        name="meta-llama-Llama-3.1-8B-Instruct",
        schema=schema,
    )
    assert calls(reply) == [("ping", {})]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_after_reasoning_in_messages_of_their_own(choice):
    thought = "<|channel|>analysis<|message|>a<|end|><|start|>assistant"
    output = thought + " to=functions.ping<|channel|>commentary json<|message|>{}<|call|>"
    assert calls(answer(output, name="openai-gpt-oss-120b", tool_choice=choice)) == [("ping", {})]
    for tools in ([], [PING]):
        reply = answer(thought * 2 + "<|channel|>final<|message|>Hi", tools, "openai-gpt-oss-120b")
        assert (reply.reasoning, reply.text) == ("aa", "Hi")


def test_a_key_has_the_kinds_of_every_branch():
    either = {
        "type": "function",
        "function": {
            "name": "f",
            "parameters": {"anyOf": [{"type": "object", "properties": {"a": kind}} for kind in (STRING, INTEGER)]},
        },
    }
    assert calls(answer(call("f", a="hi there"), [either])) == [("f", {"a": "hi there"})]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "properties": {"dc:title": INTEGER}},
        {"type": "object", "required": ["dc:title"]},
        {"const": {"dc:title": 1}},
        {"$ref": "#/$defs/Page"},
    ],
)
def test_a_bare_nested_key_may_hold_a_colon(schema):
    page = {"type": "object", "properties": {"dc:title": INTEGER, "next": {"$ref": "#/$defs/Page"}}}
    nested = tool("f", more={"$defs": {"Page": page}}, o=schema)
    reply = answer("<|tool_call>call:f{o:{dc:title:1}}<tool_call|>", [nested], "google-gemma-4-31B-it")
    assert calls(reply) == [("f", {"o": {"dc:title": 1}})]


@pytest.mark.parametrize(
    ("prefill", "options"), [("<tool_call>\n", {}), ("1", {"schema": int, "tool_choice": "required"})]
)
def test_a_prefill_that_rules_out_reading_calls_is_refused(prefill, options):
    history = [{"role": "user", "content": "?"}, {"role": "assistant", "content": prefill}]
    with pytest.raises(rabbet.InvalidRequest, match="last message"):
        scripted([""]).chat(messages=history, tools=[TIDE]).send(**options)
