import base64
import io
import json
import math
import subprocess
import sys

import httpx
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from PIL import Image
from support.fakes import recording_prompts
from support.llama_source import template
from support.requesting import CALL, HELLO, THINKER, TIDE, chunks, client_of, deltas, post, post_to

from rabbet._chat.tools import MAX_TOOLS
from rabbet._core.options import MAX_ARGUMENT_DEPTH
from rabbet._server import settings
from rabbet.testing import noise, scripted


def test_the_openai_client_gets_records_from_a_real_model(smollm):
    class Person(pydantic.BaseModel):
        name: str
        city: str

    command = [sys.executable, "-m", "rabbet", "serve", smollm, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stderr.readline().split()[-1]
            assert httpx.get(url.replace("/v1", "/health"), timeout=60).json() == {"status": "ok"}
            completions = openai.OpenAI(base_url=url, api_key="none").chat.completions
            request = {"model": "any", "messages": [{"role": "user", "content": "Ada Moreau lives in Lyon."}]}
            whole = completions.parse(**request, response_format=Person, temperature=0)
            with completions.stream(**request, response_format=Person, temperature=0) as stream:
                streamed = stream.get_final_completion()
        finally:
            server.terminate()
    assert (
        whole.choices[0].message.parsed == streamed.choices[0].message.parsed == Person(name="Ada Moreau", city="Lyon")
    )


def test_options_reach_the_engine():
    body = post(
        ["abcdef"], max_completion_tokens=3, logprobs=True, top_logprobs=2, logit_bias={"200": -5}, n=None
    ).json()
    [choice] = body["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("abc", "length")
    assert [len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]] == [2, 2, 2]
    assert body["usage"]["completion_tokens"] == 3


def test_a_stream_ends_with_its_usage():
    *_, finish, usage, done = (
        post(["Hi"], stream=True, stream_options={"include_usage": True}).text.strip().split("\n\n")
    )
    assert '"finish_reason": "stop"' in finish and '"choices": []' in usage and done == "data: [DONE]"
    assert all(chunk["choices"] for chunk in chunks(post(["Hi"], stream=True)))


def test_streamed_calls_join_into_the_unstreamed_ones():
    [choice] = post([CALL], tools=[TIDE]).json()["choices"]
    [whole] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert json.loads(whole["function"]["arguments"]) == {"port": "Brest"}
    [first], *pieces = deltas(post([CALL], tools=[TIDE], stream=True), "tool_calls")
    assert first.pop("id") and first == {"index": 0, "type": "function", "function": {"name": "tide", "arguments": ""}}
    assert all(piece.keys() == {"index", "function"} and [*piece["function"]] == ["arguments"] for [piece] in pieces)
    assert "".join(piece["function"]["arguments"] for [piece] in pieces) == whole["function"]["arguments"]


def test_a_cut_call_is_sent_as_far_as_it_got():
    request = {"tools": [TIDE], "max_tokens": len(CALL) + 1 + CALL.index("est")}
    [choice] = post([f"{CALL}\n{CALL}"], **request).json()["choices"]
    assert choice["finish_reason"] == "length"
    assert choice["message"]["tool_calls"][1]["function"]["arguments"] == '{"port": "Br'
    assert chunks(post([f"{CALL}\n{CALL}"], **request, stream=True))[-1]["choices"][0]["finish_reason"] == "length"


def test_the_choice_of_calls_is_obeyed():
    def calls(reply, **body):
        return len(post([reply], tools=[TIDE], **body).json()["choices"][0]["message"].get("tool_calls", []))

    assert calls(f"{CALL}\n{CALL}") == 2
    assert calls(f"{CALL}\n{CALL}", parallel_tool_calls=False) == 1
    assert calls(CALL, tool_choice="none", max_tokens=100) == 0


def test_relaxed_keywords_are_reported():
    parameters = {"type": "object", "properties": {"port": {"$ref": "other.json"}}}
    tools = [{"type": "function", "function": {"name": "tide", "parameters": parameters}}]
    [relaxed] = post([CALL], tools=tools).json()["choices"][0]["relaxed"]
    assert relaxed.startswith("tide: /properties/port")
    assert chunks(post([CALL], tools=tools, stream=True))[-1]["choices"][0]["relaxed"] == [relaxed]


def test_reasoning_has_its_own_field_a_budget_and_a_switch():
    model = scripted(["<think>Easy.</think>Nine."] * 3 + ["Nine."], chat_template="{{ mood }}" + THINKER)
    prompts = recording_prompts(model)
    message = post_to(model).json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Easy.", "Nine.")
    assert "".join(deltas(post_to(model, stream=True), "reasoning_content")) == "Easy."
    assert post_to(model, reasoning_budget_tokens=2).json()["choices"][0]["message"]["reasoning_content"] == "Ea"
    post_to(model, chat_template_kwargs={"enable_thinking": False, "mood": "calm"})
    assert "calm" in prompts[-1] and prompts[-1].endswith("<think></think>")


def test_shapes_are_those_of_the_openai_package():
    request = {"tools": [TIDE], "logprobs": True, "top_logprobs": 1, "stream_options": {"include_usage": True}}
    whole = ChatCompletion.model_validate(post([f"Wait.\n{CALL}"], **request).json(), strict=True)
    pieces = [ChatCompletionChunk.model_validate(c) for c in chunks(post([f"Wait.\n{CALL}"], **request, stream=True))]
    assert whole.usage.total_tokens == pieces[-1].usage.total_tokens and len({piece.id for piece in pieces}) == 1


def test_usage_has_timings_and_the_source_of_each_token():
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    usage = post(['{"name": "Ada"}'], json_schema=schema).json()["usage"]
    extra = usage["extra"]
    counts = [extra.pop(f"{source}_tokens") for source in ("forced", "drafted", "sampled")]
    assert min(counts) > 0 and sum(counts) == usage["completion_tokens"]
    assert len(extra) == 7 and all(0 < value < math.inf for value in extra.values())
    assert extra["time_to_first_token_s"] < extra["e2e_latency_s"]
    assert extra["time_per_output_token_s"] * extra["decode_tokens_per_s"] == pytest.approx(1)


@pytest.mark.parametrize("stream", [False, True])
def test_choices_differ_and_pay_for_the_prompt_once(stream):
    request = {"seed": 5, "regex": "[a-z]{12}", "temperature": 5, "stream_options": {"include_usage": True}}
    response = post(["a"] * 3, n=3, stream=stream, logit_bias={"97": -100}, **request)
    bodies = chunks(response) if stream else [response.json()]
    texts = ["", "", ""]
    for choice in (choice for body in bodies for choice in body["choices"]):
        texts[choice["index"]] += choice["delta" if stream else "message"].get("content", "")
    alone = post(["a"], logit_bias={"97": -100}, **request).json()
    assert [len(text) for text in set(texts)] == [12] * 3 and texts[0] == alone["choices"][0]["message"]["content"]
    assert bodies[-1]["usage"]["prompt_tokens"] == alone["usage"]["prompt_tokens"]
    assert bodies[-1]["usage"]["completion_tokens"] == 36


def test_named_channels_have_their_own_field():
    request = {"channels": [{"name": "plan", "opener": "<plan>", "closer": "</plan>"}]}
    message = post(["<plan>Add.</plan>Nine."], **request).json()["choices"][0]["message"]
    assert (message["channels"], message["content"]) == ({"plan": "Add."}, "Nine.")
    streamed = deltas(post(["<plan>Add.</plan>Nine."], **request, stream=True), "channels")
    assert "".join(piece["plan"] for piece in streamed) == "Add."


def test_a_character_that_spans_tokens_is_sent_once_and_whole():
    reply = "<think>🦉</think>🦉\n" + CALL.replace("Brest", "🦉")
    response = post_to(scripted([reply], chat_template=THINKER), tools=[TIDE], stream=True)
    assert [piece for piece in deltas(response, "content") if piece] == deltas(response, "reasoning_content") == ["🦉"]
    arguments = [piece["function"]["arguments"] for [piece] in deltas(response, "tool_calls")]
    assert json.loads("".join(arguments)) == {"port": "🦉"}
    assert "".join(deltas(post(["🦉"], max_tokens=2, stream=True), "content")) == "\ufffd"


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_hold_raw_bytes_and_finite_numbers(stream):
    def entries(reply, **body):
        response = post([reply], logprobs=True, top_logprobs=3, stream=stream, **body)
        choices = [body["choices"][0] for body in (chunks(response) if stream else [response.json()])]
        return [entry for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"]]

    assert bytes(byte for entry in entries("🦉") for byte in entry["bytes"]) == "🦉".encode()
    forced = entries("No.", json_schema={"const": {"owl": True}})
    assert forced and all(math.isfinite(each["logprob"]) for e in forced for each in (e, *e["top_logprobs"]))


def test_a_seed_repeats_its_reply_on_a_real_model(model):
    def ask(content="Name a bird.", **body):
        request = {"temperature": 0.9, "max_tokens": 10, "seed": 0, "cache_prompt": False, "logprobs": True} | body
        return post_to(model, messages=[{"role": "user", "content": content}], **request).json()

    first, _, again = ask(), ask("Name a fish.", seed=1, cache_prompt=True), ask()
    assert first["choices"] == again["choices"]
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    warm = [ask(cache_prompt=True) for _ in range(2)]
    assert warm[0]["choices"][0]["message"] == warm[1]["choices"][0]["message"]
    assert warm[1]["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


@pytest.mark.parametrize(
    ("effort", "shown"), [("low", "low"), ("minimal", "low"), ("medium", "medium"), ("xhigh", "high")]
)
def test_an_effort_becomes_the_template_s_own_setting(effort, shown):
    model = scripted(["Hi"], chat_template="Reasoning: {{ reasoning_effort | default('medium') }}." + THINKER)
    prompts = recording_prompts(model)
    post_to(model, reasoning_effort=effort)
    assert f"Reasoning: {shown}." in prompts[0]


@pytest.mark.parametrize(
    ("name", "efforts"),
    [
        ("openai-gpt-oss-120b", ("low", "medium", "high")),
        ("tencent-Hy3", ("low", "high")),
        ("deepseek-ai-DeepSeek-V4", ("max",)),
        ("Qwen-Qwen3-0.6B", ()),
    ],
)
def test_the_efforts_of_real_templates_are_learned(name, efforts):
    assert scripted([], chat_template=template(name)).backend._plain[0].template.capabilities.efforts == efforts


@pytest.mark.parametrize(("effort", "length"), [("none", 0), ("minimal", 256), ("high", 300)])
def test_without_such_a_setting_an_effort_is_a_budget(effort, length):
    model = scripted([f"<think>{'x' * 300}</think>Nine." if length else "Nine."], chat_template=THINKER)
    message = post_to(model, reasoning_effort=effort, max_tokens=320).json()["choices"][0]["message"]
    assert len(message.get("reasoning_content", "")) == length


def test_allowed_tools_narrow_the_choice():
    ping = {"type": "function", "function": {"name": "ping"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [ping]}}
    message = post([CALL], tools=[TIDE, ping], tool_choice=choice, max_tokens=200).json()["choices"][0]["message"]
    assert message["tool_calls"][0]["function"]["name"] == "ping"


def test_dropped_turns_are_reported():
    turns = [{"role": role, "content": "x" * 900} for role in ("user", "assistant", "user")]
    [choice] = post(["Hi"], messages=turns, overflow="drop_turns", max_tokens=9).json()["choices"]
    assert choice["dropped"]["messages"] == 2


def test_tokens_are_counted_as_a_request_would_have_them():
    request = {"messages": HELLO, "tools": [TIDE], "response_format": {"type": "json_object"}}
    client = client_of(scripted(["{}"]))
    counted = client.post("/v1/chat/completions/input_tokens", json=request).json()["input_tokens"]
    assert counted == client.post("/v1/chat/completions", json=request).json()["usage"]["prompt_tokens"]


def test_the_model_is_listed_and_answers_to_any_name():
    client = client_of(noise(context=512))
    [listed] = client.get("/v1/models").json()["data"]
    assert openai.types.Model.model_validate(listed).id == "fake" and listed["meta"]["context"] == 512
    assert client.get("/v1/models/some/other").json() == listed
    assert post(["Hi"], model="/etc/other.gguf", no_such_field=1).json()["model"] == "fake"


def test_a_schema_becomes_gbnf():
    client = client_of(noise())
    assert "root ::=" in client.post("/v1/gbnf", json={"schema": {"type": "boolean"}}).json()["grammar"]
    for schema in ("schema.json", {"type": "text"}):
        assert client.post("/v1/gbnf", json={"schema": schema}).json()["error"]["param"] == "schema"


def image(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def data_url():
    Image.new("RGB", (2, 2)).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def calling(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Low"},
    ]


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


def test_the_deepest_arguments_allowed_reach_the_prompt():
    model = scripted(["Low."], context=8192)
    prompts = recording_prompts(model)
    assert post_to(model, messages=calling(nested(MAX_ARGUMENT_DEPTH)), tools=[TIDE]).is_success
    assert prompts[0].count('"a"') == MAX_ARGUMENT_DEPTH


def test_the_model_is_shown_a_format_s_description():
    model = scripted(["true"])
    prompts = recording_prompts(model)
    form = {"name": "open", "description": "Whether the lock is open.", "schema": {"type": "boolean"}}
    assert post_to(model, response_format={"type": "json_schema", "json_schema": form}).is_success
    assert form["description"] in prompts[0]


def test_tools_that_are_far_too_long_are_refused_by_an_estimate():
    tool = {"type": "function", "function": {"name": "tide", "description": "x" * (2 << 20)}}
    assert "the prompt has about" in post([], tools=[tool]).json()["error"]["message"]


def test_a_body_may_begin_with_a_byte_order_mark():
    content = json.dumps({"messages": HELLO}).encode("utf-8-sig")
    response = client_of(scripted(["Hi."])).post("/v1/chat/completions", content=content)
    assert response.json()["choices"][0]["message"]["content"] == "Hi."


def test_health_answers_probes_that_send_head():
    assert client_of(noise()).head("/health").status_code == 200


BAD_TOOL = {"type": "function", "function": {"name": "ship", "strict": True, "parameters": {"pattern": "(["}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"messages": "Hello"}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "text": "Hello"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "x" * 2100}]}, "messages"),
        ({"messages": HELLO * (settings.MAX_MESSAGES + 1)}, "messages"),
        ({"messages": image("photo.png")}, "messages[0].content[0]"),
        ({"messages": image("https://example.invalid/photo.png")}, "messages[0].content[0]"),
        ({"messages": image("") * (settings.MAX_IMAGES + 1)}, "messages"),
        ({"messages": image(data_url())}, "messages"),
        ({"temperature": "hot"}, "temperature"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": "tide"}, "tools"),
        ({"tools": [BAD_TOOL]}, "tools"),
        ({"tools": [TIDE] * (MAX_TOOLS + 1)}, "tools"),
        ({"tools": [TIDE], "tool_choice": {"type": "function", "function": {"name": "ping"}}}, "tool_choice"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": []}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"enable_thinking": 5}}, "chat_template_kwargs.enable_thinking"),
        ({"reasoning_budget_tokens": -2}, "reasoning_budget_tokens"),
        ({"reasoning_effort": "heroic"}, "reasoning_effort"),
        ({"n": 0}, "n"),
        ({"n": settings.MAX_CHOICES + 1}, "n"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"channels": [{"name": "plan"}]}, "channels"),
        ({"stream_options": {"include_usage": "yes"}}, "stream_options.include_usage"),
        ({"messages": calling("{}")[:-1]}, "messages"),
        ({"regex": "a\ud800"}, "regex"),
        ({"response_format": {"type": "json_object", "schema": {}, "description": 5}}, "response_format"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"regex": "(["}, "regex"),
        ({"grammar": "root ::= ("}, "grammar"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": "schema.json"}}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "response_format"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_field(body, field, stream):
    content = json.dumps({"messages": HELLO, "stream": stream, **body})
    response = client_of(scripted([], context=2048)).post("/v1/chat/completions", content=content)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        (b"", 400, "not JSON"),
        (b"[]", 400, "must be a JSON object"),
        (b'{"temperature": NaN}', 400, "NaN"),
        (b'{"a": ' + b"[" * settings.MAX_NESTING + b"]" * settings.MAX_NESTING + b"}", 400, "nested"),
        (b"[" * 100_000, 400, "nested"),
        (b" " * (settings.MAX_BODY + 1), 413, "32 MiB"),
        (iter([b" " * settings.MAX_BODY, b" "]), 413, "32 MiB"),
        (b'{"a": [' + b"[]," * (settings.MAX_MARKS // 2) + b"[]]}", 413, "commas"),
    ],
    ids=range(8),
)
def test_a_bad_body_is_refused(content, status, cause):
    response = client_of(noise()).post("/v1/chat/completions", content=content)
    assert response.status_code == status and cause in response.json()["error"]["message"]


def test_an_unknown_route_is_an_error_in_the_same_shape():
    client = client_of(noise())
    assert "/v1/moderations" in client.post("/v1/moderations").json()["error"]["message"]
    assert client.get("/v1/chat/completions").status_code == 405
