"""/v1/responses, driven by the openai package and held to its types."""

import base64
import io
import json
from contextlib import ExitStack

import openai
import PIL.Image
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from support.fakes import recording_prompts, runtime_of
from support.serving import serving

import rabbet
from rabbet.testing._logits import scripted_logits
from rabbet.testing._models import CHATML, fake_model

THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"type": "function", "name": "tide", "description": "Tells the tide.", "parameters": PORT}
WIND = TIDE | {"name": "wind", "description": "Tells the wind."}
NOTE = {"type": "custom", "name": "note"}
QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": QUERY}
ASKED = {"role": "user", "content": "Brest?"}
CALLED = {"type": "function_call", "call_id": "c", "name": "tide", "arguments": "{}"}
ANSWERED = {"type": "function_call_output", "call_id": "c", "output": "4 m"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Harbour(pydantic.BaseModel):
    port: str


class Api:
    def __init__(self, model, url):
        self.model, self.prompts = model, recording_prompts(model)
        http = openai.DefaultHttpxClient(verify=False)  # there is no TLS here, and loading certificates is slow
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http)
        self.responses = self.client.responses

    def whole(self, **body):
        raw = self.responses.with_raw_response.create(model="any", extra_body={"input": "Brest?"} | body)
        return Response.model_validate_json(raw.text, strict=True)

    def events(self, **body):
        """Each is valid, and they are numbered without a gap."""
        creating = self.responses.with_streaming_response.create
        with creating(model="any", stream=True, extra_body={"input": "Brest?"} | body) as raw:
            lines = list(raw.iter_lines())
        events = [EVENT.validate_json(line[6:], strict=True) for line in lines if line.startswith("data: ")]
        assert [line[7:] for line in lines if line.startswith("event: ")] == [event.type for event in events]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        return events

    def streamed(self, **body):
        """The last event's response, once the events before it are seen to add up to it."""
        created, _, *events, last = self.events(**body)
        assert (created.type, created.response.output, created.response.id) == (
            "response.created",
            [],
            last.response.id,
        )
        assert last.type == f"response.{last.response.status}"
        assert [event.output_index for event in events] == sorted(event.output_index for event in events)
        for index, item in enumerate(last.response.output):
            added, *within, done = (event for event in events if event.output_index == index)
            assert (added.item.id, added.item.status, text_of(added.item)) == (item.id, "in_progress", "")
            assert {event.item_id for event in within} == (set() if item.type == "tool_search_call" else {item.id})
            assert "".join(event.delta for event in within if event.type.endswith(".delta")) == text_of(item)
            assert done.item == item
        return last.response


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(*replies, template=CHATML, context=8192, see=None):
            model = fake_model(scripted_logits(replies), template, context=context, see=see)
            api = Api(stack.enter_context(model), stack.enter_context(serving(model)))
            stack.enter_context(api.client)
            return api

        yield start


@pytest.fixture(params=[Api.whole, Api.streamed], ids=["whole", "streamed"])
def ask(request):
    return request.param


def text_of(item):
    if item.type in ("message", "reasoning"):
        return "".join(part.text for part in item.content)
    if item.type == "tool_search_call":  # its arguments are an object, and have no deltas
        return ""
    return item.arguments if item.type == "function_call" else item.input


def summary(response):
    return [(item.type, text_of(item)) for item in response.output]


def sent_back(response):
    return [item.to_dict() for item in response.output]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All of {name}.", "tools": list(tools)}


def grammar(syntax, definition):
    return NOTE | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}


def picture(**fields):
    PIL.Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "input_image", "image_url": url} | fields


def showing(*parts):
    return {"input": [{"role": "user", "content": list(parts)}]}


def reuses_all_of(earlier, later):
    return later.usage.input_tokens_details.cached_tokens >= earlier.usage.total_tokens - 2


def test_text_with_instructions_and_usage(serve, ask):
    api = serve("Calm 🦉.")
    response = ask(api, instructions="Be brief.", metadata={"job": "7"}, temperature=0, unheard_of=1)
    assert (response.status, summary(response)) == ("completed", [("message", "Calm 🦉.")])
    assert (response.instructions, response.metadata, response.temperature) == ("Be brief.", {"job": "7"}, 0)
    assert "system\nBe brief.‹<|im_end|>›\n‹<|im_start|>›user\nBrest?" in api.prompts[0]
    assert response.usage.total_tokens == response.usage.input_tokens + response.usage.output_tokens
    assert response.usage.extra["e2e_latency_s"] > 0
    counted = api.responses.input_tokens.count(model="any", input="Brest?", instructions="Be brief.")
    assert counted.input_tokens == response.usage.input_tokens


def test_an_empty_reply_still_has_a_message(serve, ask):
    assert summary(ask(serve(""))) == [("message", "")]


def test_the_helpers_parse_structured_output_and_strict_calls(serve):
    api = serve('{"port": "Cork"}', '{"port": "Oban"}', call("Harbour", port="Hull"))
    assert api.responses.parse(model="any", input="?", text_format=Harbour).output_parsed == Harbour(port="Cork")
    with api.responses.stream(model="any", input="?", text_format=Harbour) as stream:
        assert stream.get_final_response().output_parsed == Harbour(port="Oban")
    with api.responses.stream(model="any", input="?", tools=[openai.pydantic_function_tool(Harbour)]) as stream:
        assert stream.get_final_response().output[0].parsed_arguments == Harbour(port="Hull")


def test_json_object_and_rabbet_s_own_fields(serve, ask):
    api = serve("Nonsense", "a12b", "Prose", "One. Two.")
    assert json.loads(ask(api, text={"format": {"type": "json_object"}}).output_text) == {"Nonsense": ""}
    assert ask(api, regex="a[0-9]").output_text == "a1"
    form = {"format": {"type": "json_schema", "name": "harbour", "schema": PORT}}
    raw = ask(api, text=form, use_grammar=False, fallback="raw")
    assert (raw.output_text, raw.valid) == ("Prose", False)
    assert ask(api, stop=".", top_k=1).output_text == "One"


def test_other_servers_constraints_are_honoured(serve):
    api = serve("a12b", "Cork", '{"port": "Oban"}')
    assert api.whole(guided_regex="a[0-9]").output_text == "a1"
    assert api.whole(guided_choice=["Hull"]).output_text == "Hull"
    assert api.whole(guided_json=PORT).output_text == '{"port": "Oban"}' and '"required"' in api.prompts[2]


def test_verbosity_gives_the_prompt_that_it_does_in_a_chat_completion(serve):
    api, system = serve(*["Calm."] * 6), {"role": "system", "content": "Be kind."}
    for verbosity, items in (("low", [ASKED]), ("high", [system, ASKED]), ("medium", [ASKED])):
        assert api.whole(input=items, text={"verbosity": verbosity}).text.verbosity == verbosity
        api.client.chat.completions.create(model="any", messages=items, verbosity=verbosity)
    assert api.prompts[::2] == api.prompts[1::2] and api.prompts[0] != api.prompts[4]


def test_the_fields_that_openai_s_client_knows_are_no_near_misses(serve):
    labels = dict.fromkeys(["user", "safety_identifier", "prompt_cache_key"], "ada")
    hints = {"service_tier": "auto", "prompt_cache_retention": "24h", "prompt_cache_options": {"mode": "explicit"}}
    codex = {"client_metadata": {"a": "b"}, "stream_options": {"include_obfuscation": False}, "background": False}
    assert serve("Calm.").whole(**labels, **hints, **codex).output_text == "Calm."


def test_a_failed_attempt_is_never_seen(serve, ask):
    form = {"format": {"type": "json_schema", "name": "harbour", "schema": PORT}}
    response = ask(serve("Prose", '{"port": "Cork"}'), text=form, use_grammar=False)
    assert summary(response) == [("message", '{"port": "Cork"}')]


def test_logprobs_are_those_of_the_text_alone(serve, ask):
    api = serve("<think>Hm.</think>🦉!", "Hi", template=THINKING)
    [part] = ask(api, include=["message.output_text.logprobs"], top_logprobs=2).output[1].content
    assert b"".join(bytes(entry.bytes) for entry in part.logprobs).decode() == "🦉!"
    assert {len(entry.top_logprobs) for entry in part.logprobs} == {2}
    assert ask(api).output[0].content[0].logprobs == []


@pytest.mark.parametrize("kept", ["content", "encrypted_content"])
def test_reasoning_comes_out_and_goes_back(serve, ask, kept):
    api = serve("<think>West 🦉.</think>High.", "Low.", template=THINKING)
    first = ask(api, include=["reasoning.encrypted_content"])
    assert summary(first) == [("reasoning", "West 🦉."), ("message", "High.")]
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    thought, said = sent_back(first)
    second = ask(api, input=[ASKED, {"type": "reasoning", "summary": [], kept: thought[kept]}, said, ASKED])
    assert "assistant\n<think>West 🦉.</think>High." in api.prompts[1]
    assert reuses_all_of(first, second)


def test_reasoning_effort_none_switches_it_off(serve):
    response = serve("High.", template=THINKING.replace("assistant\n", "assistant\n<think>")).whole(
        reasoning={"effort": "none"}
    )
    assert (summary(response), response.reasoning.effort) == ([("message", "High.")], "none")


def test_a_turn_sent_back_is_one_message_and_stays_cached(serve, ask):
    api = serve(f"Looking.\n{call('tide', port='Brest')}\n{call('wind', port='Cork')}", "4 m.")
    first = ask(api, tools=[TIDE, WIND])
    calls = [("function_call", '{"port": "Brest"}'), ("function_call", '{"port": "Cork"}')]
    assert summary(first) == [("message", "Looking."), *calls]
    outputs = [ANSWERED | {"call_id": item.call_id} for item in first.output[1:]]
    second = ask(api, tools=[TIDE, WIND], input=[ASKED, *sent_back(first), *outputs])
    assert (second.output_text, api.prompts[1].count("›assistant\n")) == ("4 m.", 2)
    assert reuses_all_of(first, second)


def test_text_that_a_call_interrupts_keeps_its_order(serve, ask):
    response = ask(serve(f"Before.\n{call('tide', port='Cork')}\nAfter."), tools=[TIDE])
    assert [item.type for item in response.output] == ["message", "function_call", "message"]


def test_channels_come_out_and_go_back(serve, ask):
    api = serve("<mood>glad</mood>Hello.", "Bye.")
    channels = [{"name": "mood", "opener": "<mood>", "closer": "</mood>", "in_prompt": True}]
    first = ask(api, channels=channels)
    assert (first.output_text, first.channels) == ("Hello.", {"mood": "glad"})
    said = sent_back(first)[0] | {"channels": first.channels}
    assert reuses_all_of(first, ask(api, channels=channels, input=[ASKED, said, ASKED]))


def test_the_limit_marks_what_it_cuts(serve, ask):
    api = serve("A long reply.", "Looking." + call("tide", port="B" * 99), "Sorry.")
    cut = ask(api, max_output_tokens=6)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (cut.output_text, cut.output[0].status) == ("A long", "incomplete")
    cut = ask(api, tools=[TIDE], max_output_tokens=70)
    assert [item.status for item in cut.output] == ["completed", "incomplete"]
    assert cut.output[1].arguments.startswith('{"port": "BB')
    assert ask(api, tools=[TIDE], input=[ASKED, *sent_back(cut), ASKED]).output_text == "Sorry."


def test_images_in_messages_and_in_outputs(serve):
    seen = []
    api = serve("Dark.", see=lambda image: seen.append(image.detail) or [0])
    output = ANSWERED | {"output": [{"type": "input_text", "text": "A chart:"}, picture(detail="low")]}
    items = [*showing(picture(detail="original"))["input"], CALLED, output]
    assert api.whole(input=items, tools=[TIDE]).output_text == "Dark."
    assert set(seen) == {"high", "low"} and "A chart:" in api.prompts[0]


def test_what_is_not_served_is_reported(serve, ask):
    api = serve("Hi.")
    foreign = {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"}
    hints = {"reasoning": {"summary": "auto"}}
    response = ask(api, tools=[TIDE, {"type": "web_search"}], input=[ASKED, foreign, ASKED], **hints)
    assert sorted(response.skipped) == [
        "input[1].encrypted_content",
        "reasoning.summary",
        "tools[1]: web_search",
    ]
    assert [tool.name for tool in response.tools] == ["tide"]
    assert "web_search" not in api.prompts[0]


def test_namespaces_are_flattened_and_calls_come_back_in_them(serve, ask):
    tools = [namespace("sea", TIDE, WIND), TIDE | {"name": "sea__tide"}, TIDE]
    api = serve("\n".join(call(name, port="Cork") for name in ["sea__tide_2", "sea__tide", "sea__wind", "tide"]), "Ok")
    first = ask(api, tools=tools)
    names = [(item.namespace, item.name) for item in first.output]
    assert names == [("sea", "tide"), (None, "sea__tide"), ("sea", "wind"), (None, "tide")]
    assert api.prompts[0].count("All of sea.") == 1
    outputs = [ANSWERED | {"call_id": item.call_id} for item in first.output]
    assert reuses_all_of(first, ask(api, tools=tools, input=[ASKED, *sent_back(first), *outputs]))


def test_tools_can_come_among_the_items(serve):
    added = {"type": "additional_tools", "role": "developer", "tools": [TIDE]}
    assert serve(call("tide", port="Cork")).whole(input=[added, ASKED]).output[0].name == "tide"


@pytest.mark.parametrize("after", [[ANSWERED], [ANSWERED, ASKED], [ASKED], []])
def test_a_history_with_malformed_arguments_goes_on(serve, after):
    api = serve(*["Sorry."] * 4)
    for arguments in ('{"port": "Bre', "[]", "port=Brest", json.dumps('{"port')):
        assert api.whole(tools=[TIDE], input=[ASKED, CALLED | {"arguments": arguments}, *after]).output_text == "Sorry."
        assert json.dumps(arguments) in api.prompts[-1]


def test_names_with_a_slash_come_back_as_they_were(serve, ask):
    tools = [TIDE | {"name": "sea/tide"}, namespace("mcp/sky", WIND)]
    api = serve(f"{call('sea/tide', port='Cork')}\n{call('mcp/sky__wind', port='Cork')}", "Ok")
    first = ask(api, tools=tools)
    assert [(item.namespace, item.name) for item in first.output] == [(None, "sea/tide"), ("mcp/sky", "wind")]
    outputs = [ANSWERED | {"call_id": item.call_id} for item in first.output]
    assert reuses_all_of(first, ask(api, tools=tools, input=[ASKED, *sent_back(first), *outputs]))


def found(call_id, *tools, execution="client"):
    output = {"type": "tool_search_output", "call_id": call_id, "status": "completed", "execution": execution}
    return output | {"tools": list(tools)}


def test_codex_searches_for_tools_and_calls_what_it_finds(serve, ask):
    api = serve(call("tool_search", query="tides"), call("tool_search", query="sea"), call("sea__tide", port="Cork"))
    items, sea = [ASKED], namespace("sea", TIDE | {"defer_loading": True, "strict": False})
    for query in ("tides", "sea"):  # both find the same tool
        [search] = sent_back(ask(api, tools=[SEARCH], input=items, store=False))
        assert (search["type"], search["execution"]) == ("tool_search_call", "client")
        assert search["arguments"] == {"query": query}
        items += [search, found(search["call_id"], sea)]
    last = ask(api, tools=[SEARCH], input=items, store=False)
    assert (last.output[0].namespace, last.output[0].name) == ("sea", "tide")
    assert [tool.type for tool in last.tools] == ["tool_search"] and "skipped" not in last.model_extra
    assert [prompt.count("Tells the tide.") for prompt in api.prompts] == [0, 1, 1]
    assert "Finds tools." in api.prompts[0] and "can now be called: sea__tide" in api.prompts[1]


def test_a_deferred_tool_is_hidden_only_while_a_search_could_find_it(serve):
    api, deferred = serve(*[""] * 9), TIDE | {"defer_loading": True}
    searched = {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {"query": "tide"}}
    hosted = [searched | {"call_id": None, "execution": "server"}, found(None, deferred, execution="server")]
    cases = [
        ({"tools": [SEARCH, deferred]}, False),
        ({"tools": [SEARCH, deferred], "input": [ASKED, searched, found("s")]}, False),
        ({"tools": [SEARCH, deferred], "input": [ASKED, searched, found("s", deferred)]}, True),
        ({"tools": [SEARCH, deferred], "tool_choice": {"type": "function", "name": "tide"}}, True),
        ({"tools": [SEARCH], "input": [ASKED, *hosted, ASKED]}, True),
        ({"tools": [{"type": "tool_search"}, deferred]}, True),
        ({"tools": [deferred]}, True),
    ]
    for body, shown in cases:
        api.whole(max_output_tokens=1, **body)
        assert ("Tells the tide." in api.prompts[-1]) == shown, body


def test_a_search_is_apart_from_a_function_of_its_name_and_may_be_cut(serve, ask):
    api = serve(f"{call('tool_search', port='Cork')}\n{call('tool_search_2', query='x' * 99)}", "Sorry.")
    tools = [SEARCH, TIDE | {"name": "tool_search"}]
    cut = ask(api, tools=tools, max_output_tokens=170)
    assert [(item.type, item.status) for item in cut.output] == [
        ("function_call", "completed"),
        ("tool_search_call", "incomplete"),
    ]
    output = ANSWERED | {"call_id": cut.output[0].call_id}
    assert ask(api, tools=tools, input=[ASKED, *sent_back(cut), output]).output_text == "Sorry."


def test_a_custom_tool_takes_free_text(serve, ask):
    text = 'print("é 🦉")\n\t\\u0041 \\'
    api = serve(call("note", input=text), "Done.")
    first = ask(api, tools=[NOTE])
    assert summary(first) == [("custom_tool_call", text)]
    output = {"type": "custom_tool_call_output", "call_id": first.output[0].call_id, "output": "Noted."}
    second = ask(api, tools=[NOTE], input=[ASKED, *sent_back(first), output])
    assert "Noted." in api.prompts[1] and reuses_all_of(first, second)


def test_custom_input_streams_in_whole_characters(serve):
    reply = '<tool_call>\n{"name": "note", "arguments": {"input": "a\\ud83e\\udd89\\nb"}}\n</tool_call>'
    events = serve(reply).events(tools=[NOTE])
    assert [event.delta for event in events if event.type.endswith("input.delta")] == ["a", "🦉", "\n", "b"]


def test_a_cut_custom_call_keeps_its_text(serve, ask):
    [item] = ask(serve(call("note", input="x" * 99)), tools=[NOTE], max_output_tokens=70).output
    assert (item.status, set(item.input)) == ("incomplete", {"x"})


@pytest.mark.parametrize("regex", ["[0-9]{2}|no", "^[0-9]{2}$"])
def test_a_custom_tool_s_regex_is_enforced(serve, regex):
    response = serve(call("note", input="1234")).whole(tools=[grammar("regex", regex)], max_output_tokens=99)
    assert response.output[0].input == "12" and "relaxed" not in response.model_extra


@pytest.mark.parametrize(("syntax", "definition"), [("lark", "start: WORD+"), ("regex", r"\p{Nonesuch}")])
def test_a_grammar_that_is_not_enforced_is_shown_and_reported(serve, ask, syntax, definition):
    api = serve(call("desk__note", input="a"))
    assert ask(api, tools=[namespace("desk", grammar(syntax, definition))]).relaxed == ["desk.note: /format"]
    assert json.dumps(definition)[1:-1] in api.prompts[0]


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ({"type": "function", "name": "wind"}, "wind"),
        ({"type": "function", "name": "none"}, "none"),
        ({"type": "custom", "name": "note"}, "note"),
        ({"type": "allowed_tools", "mode": "required", "tools": [WIND, {"type": "web_search"}]}, "wind"),
        ({"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "desk"}]}, "note"),
    ],
)
def test_a_forced_tool_is_called(serve, choice, name):
    tools = [TIDE, WIND, TIDE | {"name": "none"}, namespace("desk", NOTE)]
    response = serve("").whole(tools=tools, tool_choice=choice, parallel_tool_calls=False, max_output_tokens=99)
    assert [item.name for item in response.output] == [name]
    assert response.tool_choice.type == choice["type"]


def test_tool_choice_modes(serve):
    api = serve(call("tide", port="Cork"), "", "Calm.")
    assert [item.type for item in api.whole(tools=[TIDE], tool_choice="none").output] == ["message"]
    assert api.whole(tools=[TIDE], tool_choice="required", max_output_tokens=99).output[0].name == "tide"
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [WIND]}
    assert api.whole(tools=[TIDE, WIND], tool_choice=allowed).output_text == "Calm."
    assert "Tells the wind." in api.prompts[2] and "Tells the tide." not in api.prompts[2]


def test_truncation_drops_old_turns_only_when_asked(serve, ask):
    api = serve("Calm.", context=300)
    items = [{"role": "user", "content": "x" * 300}, {"role": "assistant", "content": "Yes."}, ASKED]
    with pytest.raises(openai.BadRequestError) as caught:
        ask(api, input=items)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    response = ask(api, input=items, truncation="auto")
    assert (response.output_text, response.truncation) == ("Calm.", "auto") and response.dropped


def test_a_failure_mid_stream_is_an_error_event(serve):
    api = serve("A long reply.", "A long reply.", "Fine.")
    runtime = runtime_of(api.model)
    decode = runtime.decode

    def failing(feeds):
        if any(ord("g") in feed.tokens for feed in feeds):
            raise RuntimeError("out of order")
        return decode(feeds)

    runtime.decode = failing
    *earlier, error, failed = api.events()
    assert (error.type, failed.type, failed.response.error.code) == ("error", "response.failed", "server_error")
    assert [item.status for item in failed.response.output] == ["incomplete"]
    assert not any(event.type.endswith((".done", ".completed")) for event in earlier)
    with pytest.raises(openai.APIError, match=error.message):
        list(api.responses.create(model="any", input="Brest?", stream=True))
    assert api.whole().output_text == "Fine."


REFUSED = [
    ({"previous_response_id": "resp_1"}, "previous_response_id"),
    ({"conversation": "conv_1"}, "conversation"),
    ({"background": True}, "background"),
    ({"prompt": {"id": "pmpt_1"}}, "prompt"),
    ({"moderation": {"model": "any"}}, "moderation"),
    ({"context_management": [{"type": "compaction"}]}, "context_management"),
    ({"n": 2}, "n"),
    ({"response_format": {"type": "json_object"}}, "response_format"),
    ({"previous_responce_id": "resp_1"}, "previous_responce_id"),
    ({"instruction": "Be brief."}, "instruction"),
    ({"text": {"fromat": {"type": "json_object"}}}, "text.fromat"),
    ({"text": {"type": "json_object"}}, "text.type"),
    ({"text": {"format": {"type": "json_object", "shema": PORT}}}, "text.format.shema"),
    ({"text": {"format": {"type": "json_object"}}, "guided_json": PORT}, "guided_json"),
    ({"text": {"verbosity": "vast"}}, "text.verbosity"),
    ({"reasoning": {"efort": "low"}}, "reasoning.efort"),
    ({"guided_regex": "("}, "guided_regex"),
    ({"tools": [{"type": "function", "name": "tide", "input_schema": PORT}]}, "tools[0].input_schema"),
    ({"input": []}, "input"),
    ({"input": 5}, "input"),
    ({"input": [ASKED] * 10_001}, "input"),
    ({"input": [5]}, "input[0]"),
    ({"input": [{"type": "item_reference"}]}, "input[0].id"),
    ({"input": [{"type": "web_search_call", "id": "ws_1"}]}, "input[0].type"),
    ({"input": [{"role": "tool", "content": ""}]}, "input[0].role"),
    ({"input": [{"role": "user"}]}, "input[0].content"),
    ({"input": [ASKED, CALLED]}, "input[1]"),
    ({"input": [ASKED, ANSWERED]}, "input[1].call_id"),
    ({"input": [ASKED, CALLED, ANSWERED | {"output": [{"type": "input_file"}]}]}, "input[2].output[0]"),
    ({"input": [{"type": "reasoning", "encrypted_content": "rabbet:?"}, ASKED]}, "input[0].encrypted_content"),
    (showing({"type": "input_file", "file_id": "file_1"}), "input[0].content[0]"),
    (showing({"type": "input_image", "file_id": "file_1"}), "input[0].content[0].file_id"),
    (showing(picture(image_url="https://example.invalid/a.png")), "input[0].content[0].image_url"),
    (showing(picture(image_url=__file__)), "input[0].content[0].image_url"),
    (showing(*[picture()] * 65), "input[0].content[64]"),
    ({"instructions": 5}, "instructions"),
    ({"metadata": {"job": 7}}, "metadata.job"),
    ({"max_output_tokens": 0}, "max_output_tokens"),
    ({"top_logprobs": 99}, "top_logprobs"),
    ({"truncation": "middle"}, "truncation"),
    ({"reasoning": {"effort": "vast"}}, "reasoning.effort"),
    ({"text": {"format": {"type": "yaml"}}}, "text.format.type"),
    ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
    ({"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": 5}}}}, "text.format.schema"),
    ({"tools": [TIDE, TIDE]}, "tools[1].name"),
    ({"tools": [{"type": "function", "function": TIDE}]}, "tools[0].name"),
    ({"tools": [namespace("sea", TIDE | {"parameters": {"type": "array"}})]}, "tools[0].tools[0].parameters"),
    ({"tools": [namespace("sea", *(TIDE | {"name": f"t{n}"} for n in range(513)))]}, "tools"),
    ({"tools": [grammar("regex", "(")]}, "tools"),
    ({"tools": [grammar("ebnf", "")]}, "tools[0].format.syntax"),
    ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
    ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
    ({"tools": [TIDE], "tool_choice": {"type": "function", "name": "wind"}}, "tool_choice.name"),
    ({"tools": [namespace("a", TIDE), namespace("b", TIDE)], "tool_choice": TIDE}, "tool_choice.name"),
]


def test_refusals_name_the_field_as_the_client_spelled_it(serve, ask):
    api, named = serve(see=lambda image: [0]), []
    for body, _ in REFUSED:
        with pytest.raises(openai.BadRequestError) as caught:
            ask(api, **body)
        assert "messages" not in caught.value.body["message"]
        named.append((body, caught.value.param))
    assert named == REFUSED


def test_a_real_model_calls_a_tool_and_reads_its_output(smollm):
    with (
        rabbet.load(smollm, context=2048, threads=1) as model,
        serving(model) as url,
        (api := Api(model, url)).client,
    ):
        shared = {"tools": [grammar("regex", "[A-Z][a-z]{2,8}")], "temperature": 0, "max_output_tokens": 99}
        first = api.streamed(tool_choice=NOTE, **shared)
        [item] = first.output
        assert item.input.istitle()
        output = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Noted."}
        items = [ASKED, *sent_back(first), output]
        second = api.whole(input=items, tool_choice="none", regex="yes|no", **shared)
    assert second.output_text in ("yes", "no")
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_a_text_model_refuses_an_image(serve):
    with pytest.raises(openai.BadRequestError, match="reads text only") as caught:
        serve().whole(instructions="Look.", **showing(picture()))
    assert caught.value.param == "input[0].content[0]"


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def test_a_wrong_kind_of_value_anywhere_is_refused_or_answered_validly(serve):
    api = serve(*[""] * 999)
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    body = {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "?"}]},
            thought,
            {**CALLED},
            {**ANSWERED},
            {"type": "tool_search_call", "call_id": "s", "arguments": None},
            found("s", namespace("desk", NOTE | {"name": "memo"})),
        ],
        "tools": [namespace("sea", grammar("regex", "a")), TIDE | {"parameters": None, "strict": True}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{**NOTE}]},
        "text": {"format": {"type": "json_schema", "name": "a", "schema": {}, "strict": True}, "verbosity": "low"},
        "reasoning": {"effort": "low", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "truncation": "auto",
        "parallel_tool_calls": True,
        "store": False,
        "top_p": 1,
    }
    refused = 0
    for owner, key in list(places(body)):
        right = owner[key]
        for owner[key] in (None, 7, [[]]):
            try:
                api.whole(max_output_tokens=1, **body)
            except openai.BadRequestError:
                refused += 1
        owner[key] = right
    assert refused > 100
