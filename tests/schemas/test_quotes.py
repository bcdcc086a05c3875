"""Strings that must be passages of the user's text, and the offsets of those that are."""

import json
import pickle
from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypedDict

import pydantic
import pytest
from support.echo import Quiet
from support.fakes import recording_prompts
from support.llama_source import template
from support.mock_server import call, mock_server, says
from support.requesting import chunks, client_of, deltas, post
from support.serving import serving

import rabbet
from rabbet import Quote, Source
from rabbet._batch.job import run_job
from rabbet._batch.settings import Settings
from rabbet.testing import scripted

TEXT = "🪚 Ada lives in Lyon. Bo lives in Lyon."
QUOTE = {"type": "string", "x-quote": True}
ONCE = {"max_retries": 0}
CITE = {"type": "function", "function": {"name": "cite", "parameters": {"properties": {"words": QUOTE}}}}


class Person(pydantic.BaseModel, frozen=True):
    name: Quote = pydantic.Field(pattern="^[A-Z]", max_length=5)
    city: Quote | None = pydantic.Field(alias="town")


@dataclass(frozen=True, slots=True)
class Resident:
    name: Quote
    town: Annotated[Quote, pydantic.Field(min_length=1)]


class Entry(TypedDict):
    name: Quote
    town: Quote | int


class Pair(NamedTuple):
    name: Quote
    town: Quote


def ask(replies, schema, text=TEXT, **options):
    return scripted(replies).chat().send(text, schema=schema, **options)


def cite(words):
    return f"<tool_call>\n{json.dumps({'name': 'cite', 'arguments': {'words': words}})}\n</tool_call>"


def offsets(*quotes):
    return [(quote.message, quote.start, quote.end) for quote in quotes]


@pytest.mark.parametrize("kind", [Person, Resident, Entry, Pair])
def test_a_quote_carries_its_offsets_in_any_type(kind):
    people = [[name, "Lyon"] if kind is Pair else {"name": name, "town": "Lyon"} for name in ("Ada", "Bo")]
    reply = scripted([json.dumps(people)]).chat(system="Bo of Lyon").send(TEXT, schema=list[kind])
    parts = {
        Person: lambda each: (each.name, each.city),
        Resident: lambda each: (each.name, each.town),
        Entry: dict.values,
        Pair: lambda each: (each.name, each.town),
    }
    quotes = [quote for each in pickle.loads(pickle.dumps(reply.value)) for quote in parts[kind](each)]
    assert offsets(*quotes) == [(1, 2, 5), (1, 15, 19), (1, 21, 23), (1, 33, 37)]
    assert [TEXT[quote.start : quote.end] for quote in quotes] == quotes == ["Ada", "Lyon", "Bo", "Lyon"]
    assert [Source(*each) for each in offsets(*quotes)] == list(reply.sources.values())


def test_a_model_with_quotes_keeps_its_constraints_and_dumps_as_any_other():
    name = Person.model_json_schema()["properties"]["name"]
    assert name == QUOTE | {"pattern": "^[A-Z]", "maxLength": 5, "title": "Name"}
    assert ask(['{"name": "Bo", "town": null}'], Person).value.model_dump_json() == '{"name":"Bo","city":null}'
    assert offsets(ask(['["Bo"]'], pydantic.RootModel[set[Quote]]).value.root.pop()) == [(0, 21, 23)]


def test_any_string_that_is_in_the_text_has_a_source():
    reply = ask(['{"a/b": ["Paris", "Bo", "", 5], "Ada": "schema"}'], {"type": "object"})
    assert reply.sources == {"/a~1b/1": Source(0, 21, 23)}
    assert type(ask(['"Bo"'], str).value) is type(ask(['"Bo"'], QUOTE).value) is str
    assert ask(['"Bo'], str, max_tokens=3).sources == ask(["Bo"], None).sources == {}


@pytest.mark.parametrize(
    ("text", "written", "passage"),
    [
        ("It was\n  très “bon”.", 'was tres "bon"', "was\n  très “bon”"),
        ("Ada lives in Lyon.", "ada lives", "Ada lives"),
        ("彼は東京に\n住んでいる。", "東京に住んで", "東京に\n住んで"),
        ("قال إنه 🪚 يسكن هنا", "🪚 يسكن", "🪚 يسكن"),
    ],
)
@pytest.mark.parametrize("escaped", [False, True])
def test_a_careless_copy_becomes_the_passage(text, written, passage, escaped):
    stream = scripted([json.dumps([written], ensure_ascii=escaped)]).chat().stream(text, schema=list[Quote], **ONCE)
    streamed = "".join(event.text for event in stream if isinstance(event, rabbet.TextDelta))
    [quote] = stream.reply.value
    assert json.loads(streamed) == [quote] == [passage] == [text[quote.start : quote.end]]
    assert stream.reply.overruled == ()


EITHER = {
    "anyOf": [
        {"properties": {"k": {"const": k}, "v": v}, "required": ["k", "v"], "type": "object"}
        for k, v in (("quoted", QUOTE), ("free", {"type": "string"}))
    ]
}


@pytest.mark.parametrize(
    "schema", [QUOTE, {"anyOf": [QUOTE, {"type": "null"}]}, {"anyOf": [QUOTE, {"const": "none"}]}, EITHER]
)
def test_a_quote_cannot_be_made_up_while_decoding(schema):
    schema = schema if schema is EITHER else {"type": "object", "properties": {"k": {}, "v": schema}}
    reply = ask(['{"k": "quoted", "v": "Ada lives in Paris"}'], schema, **ONCE)
    assert reply.value["v"].startswith("Ada lives in") and reply.value["v"] in TEXT and reply.overruled == ("/v",)


def test_what_need_not_be_a_quote_is_left_alone():
    assert ask(['{"k": "free", "v": "ada"}'], EITHER, **ONCE).value["v"] == "ada"
    assert ask(['"none"'], {"anyOf": [QUOTE, {"const": "none"}]}, **ONCE).value == "none"


@pytest.mark.parametrize("seed", range(5))
def test_noise_can_only_quote(seed):
    text = " ".join(f"слово{n} word{n}, 語{n}" for n in range(60))
    schema = {"type": "array", "items": QUOTE | {"minLength": 3, "maxLength": 12}, "minItems": 3, "maxItems": 3}
    reply = rabbet.testing.noise(seed=seed).chat().send(text, schema=schema, max_tokens=2000, **ONCE)
    assert len(reply.value) == 3 and all(quote in text for quote in reply.value)


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", '<tool_call>\n{"name": "cite", "arguments": {"words": "%s"}}\n</tool_call>'),
        ("Qwen3-Coder", "<tool_call>\n<function=cite>\n<parameter=words>\n%s\n</parameter>\n</function>\n</tool_call>"),
        ("LFM2.5-8B-A1B", "<|tool_call_start|>[cite(words='%s')]<|tool_call_end|>"),
    ],
)
def test_arguments_are_held_to_the_text_in_every_notation(name, script):
    model = scripted([script % "ada  lives", script % "Ada lives in yon"], chat_template=template(name))
    [careless], [made_up] = (model.chat(tools=[CITE]).send(TEXT, **ONCE).tool_calls for _ in range(2))
    assert (careless.arguments, careless.overruled) == ({"words": "Ada lives"}, ())
    assert made_up.arguments["words"] in ("Ada lives in ", "Ada lives in Lyon") and made_up.overruled == ("/words",)


def test_null_leaves_an_optional_quote_out_where_strings_are_bare():
    script = "<tool_call>\n<function=cite>\n<parameter=words>\nnull\n</parameter>\n</function>\n</tool_call>"
    [call] = scripted([script], chat_template=template("Qwen3-Coder")).chat(tools=[CITE]).send(TEXT, **ONCE).tool_calls
    assert (call.arguments, call.overruled) == ({}, ())


@pytest.mark.parametrize("more", [{"minLength": 3}, {"pattern": "^[A-Z][a-z]{3}"}])
def test_a_close_fills_a_quote_in_from_the_text(more):
    schema = {
        "type": "object",
        "properties": {"note": {"type": "string"}, "words": QUOTE | more},
        "required": ["words"],
    }
    reply = ask(['{"note": "' + "x" * 90], schema, max_tokens=50, close_on_length=True, **ONCE)
    assert reply.value["note"] and reply.value["words"] in TEXT and "/words" in reply.closed


def test_an_empty_quote_says_that_there_is_nothing_to_quote():
    reply = ask(['""'], Quote)
    assert (reply.value, offsets(reply.value), reply.sources) == ("", [(0, 0, 0)], {})


@pytest.mark.parametrize("schema", [Quote, Quote | None, {"oneOf": [QUOTE, {"const": "none"}]}])
def test_without_a_grammar_a_made_up_quote_is_retried(schema):
    prompts = recording_prompts(model := scripted(['"Paris"', '"ada lives"', '"Ada lives"']))
    reply = model.chat().send(TEXT, schema=schema, use_grammar=False)
    assert (reply.value, reply.sources) == ("Ada lives", {"": Source(0, 2, 11)})
    assert "in place of 'Paris', copy word for word" in prompts[1] and "which has 'Ada lives'" in prompts[2]


@pytest.mark.parametrize("words", ["Be brief", "Hello there", "follows this schema", "That was refused"])
def test_only_what_the_user_wrote_can_be_quoted(words):
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello there"}]
    model = scripted([json.dumps(words)] * 4)
    with pytest.raises(rabbet.InvalidOutput, match="no passage"):
        model.chat(system="Be brief", messages=history).send(TEXT, schema=Quote, use_grammar=False, max_retries=1)
    with pytest.raises(rabbet.InvalidOutput, match="no passage"):
        model.complete(TEXT, schema=Quote, use_grammar=False, max_retries=1)


def test_raw_text_is_one_message():
    assert offsets(scripted(['"Bo"']).complete(TEXT, schema=Quote, use_grammar=False).value) == [(0, 21, 23)]


def test_a_function_gets_quotes_and_its_result_can_be_quoted():
    def tool(words: Quote):
        got.append(words)
        return "Bo is 52."

    got, tool.__name__ = [], "cite"
    chat = scripted([cite("Bo") + "\n" + cite("Bo"), '"Bo is 52"']).chat(tools=[tool])
    quote = chat.send(TEXT, schema=Quote).value
    assert offsets(*got) == [(0, 21, 23)] * 2 and offsets(quote) == [(3, 0, 8)]
    assert chat.messages[quote.message].text[quote.start : quote.end] == quote


def test_another_server_s_made_up_quotes_are_retried():
    answers = says('"Paris"'), says('"Bo"'), *(says(call(json.dumps({"words": w}), "cite")) for w in ("Paris", "Bo"))
    with mock_server(*answers) as mock, rabbet.load(mock.url) as model:
        assert offsets(model.chat().send(TEXT, schema=Quote).value) == [(0, 21, 23)]
        [made] = model.chat(tools=[CITE]).send(TEXT).tool_calls
        assert (made.arguments, made.sources) == ({"words": "Bo"}, {"/words": Source(0, 21, 23)})


def test_through_a_rabbet_server_offsets_do_not_count_the_schema():
    with scripted(['"Bo"']) as local, serving(local) as url, rabbet.load(url) as model:
        assert offsets(model.chat().send(TEXT, schema=Quote).value) == [(0, 21, 23)]


def test_the_keyword_is_true_or_false_and_needs_a_text():
    assert rabbet.Schema(Quote).accepts('"anything"') and not rabbet.Schema(Quote).accepts("5")
    assert ask(['"Paris"'], QUOTE | {"x-quote": False}).value == "Paris"
    assert ask(["5"], {"x-quote": True}).value == 5
    assert ask(['"Paris"'], QUOTE | {"x-quote": "yes"}).overruled == ("",)
    with pytest.raises(rabbet.SchemaError, match="/x-quote"):
        rabbet.Schema({"x-quote": "the title"})


SAID = [
    {"role": "user", "content": "Hi"},
    *[{"role": "assistant", "content": "Hm."}] * 2,
    {"role": "user", "content": TEXT},
]
FORMAT = {"format": {"type": "json_schema", "name": "a", "schema": QUOTE}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("chat/completions", {"messages": [SAID[0], *SAID[2:]], "json_schema": QUOTE}, 2),
        ("completions", {"prompt": TEXT, "json_schema": QUOTE}, 0),
        ("responses", {"input": SAID, "text": FORMAT}, 3),
        ("responses", {"input": TEXT, "instructions": "Quote.", "text": FORMAT}, 0),
    ],
)
def test_the_server_counts_messages_as_the_request_does(route, body, message, stream):
    response = client_of(scripted(['"Bo"'])).post(f"/v1/{route}", json=body | {"stream": stream})
    last = chunks(response)[-1] if stream else response.json()
    sources = (last["choices"][0] if "choices" in last else last.get("response", last))["sources"]
    assert sources == {"": {"message": message, "start": 21, "end": 23}}


def test_the_server_gives_the_sources_of_a_call_that_quotes():
    sources, body = {"/words": {"message": 0, "start": 21, "end": 23}}, {"messages": SAID[3:], "tools": [CITE]}
    assert post([cite("Bo")], **body).json()["choices"][0]["message"]["tool_calls"][0]["sources"] == sources
    assert deltas(post([cite("Bo")], **body, stream=True), "tool_calls")[-1][0]["sources"] == sources
    body = {"input": TEXT, "instructions": "Quote.", "tools": [{"type": "function", **CITE["function"]}]}
    assert client_of(scripted([cite("Bo")])).post("/v1/responses", json=body).json()["output"][0]["sources"] == sources


@pytest.mark.parametrize(
    ("row", "prompt", "place"),
    [
        (TEXT, None, {"message": 0}),
        ({"messages": [SAID[0], *SAID[2:]]}, None, {"message": 2}),
        ({"title": "People", "text": TEXT}, "Is Bo in {title}? {text}", {"field": "text"}),
    ],
)
def test_a_batch_counts_within_the_row(row, prompt, place, tmp_path):
    (source := tmp_path / "in.jsonl").write_text(json.dumps(row))
    settings = Settings(schema=rabbet.Schema(QUOTE), system="Quote.", prompt=prompt)
    run_job(lambda: scripted(['"Bo"']), source, output := tmp_path / "out.jsonl", settings, Quiet())
    assert json.loads(output.read_text())["sources"] == {"": place | {"start": 21, "end": 23}}


def test_a_history_without_a_user_keeps_its_indexes():
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    items = [call, {"type": "function_call_output", "call_id": "a", "output": "Ada"}]
    form = {"type": "json_schema", "name": "a", "schema": {"type": "string"}}
    response = client_of(scripted(['"Ada"'])).post("/v1/responses", json={"input": items, "text": {"format": form}})
    assert response.json()["sources"] == {"": {"message": 1, "start": 0, "end": 3}}
