"""What each kind of server is sent, and how its answers are read. vLLM's and SGLang's shapes follow their source."""

import io
import math
from datetime import datetime

import numpy as np
import PIL.Image
import pytest
from support.mock_server import DONE, HANG, Whole, call, delta, error, mock_server, ollama_says, says
from support.serving import serving

import rabbet
from rabbet.testing import scripted

TIDE = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}
BEGUN = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Well,"}]
PRESETS = {"temperature": 0.8, "top_k": 0, "top_p": 1, "min_p": 0.05, "repetition_penalty": 1}
GBNF = 'root ::= "a"'
PREDICTION = {"type": "content", "content": "b"}


@pytest.mark.parametrize(("owner", "kind"), [("vllm", "vllm"), ("sglang", "sglang"), ("someone", "other")])
def test_a_plain_request(connect, owner, kind):
    mock, model = connect(says("a"), owner=owner, card={"max_model_len": 4096})
    model.chat().send("Hello")
    assert (model.capabilities["server"], model.capabilities["context"]) == (kind, 4096)
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    assert mock.bodies == [{"model": "m", "messages": BEGUN[:1], **stream}]


@pytest.mark.parametrize(
    ("owner", "options", "sent"),
    [
        ("vllm", PRESETS, PRESETS),
        ("sglang", {"top_k": 0}, {"top_k": -1}),
        ("someone", {"top_k": 0, "top_p": 1}, {"top_k": 0, "top_p": 1}),
        ("someone", {"schema": int}, {"temperature": 0}),
        ("someone", {"schema": int, "use_grammar": False, "seed": 1}, {"temperature": 0}),
        ("someone", {"schema": int, "temperature": 0.8}, {"temperature": 0.8}),
        ("someone", {"schema": int, "top_p": 0.9}, {"top_p": 0.9}),
        ("someone", {"schema": int, "greedy_answer": False}, {}),
        ("vllm", {"regex": "1"}, {"temperature": 0, "repetition_penalty": 1}),
    ],
)
def test_sampling_is_sent_as_it_was_given_or_to_make_an_answer_greedy(connect, owner, options, sent):
    mock, model = connect(says("1"), owner=owner)
    model.chat().send("Hello", **options)
    assert {name: value for name, value in mock.bodies[0].items() if name in PRESETS} == sent


def test_a_forced_call_and_a_row_are_greedy(connect):
    mock, model = connect(says(call("{}", "tide")), says("a"), says("a"))
    model.chat(tools=[TIDE]).send("Hello", tool_choice="required")
    list(model.chat().map(["Hello"]))
    model.chat(tools=[TIDE]).send("Hello")
    assert [body.get("temperature") for body in mock.bodies] == [0, 0, None]
    with pytest.raises(rabbet.Unsupported, match="greedy_answer"):
        model.chat().send("Hello", greedy_answer=True, temperature=1)


@pytest.mark.parametrize(
    ("owner", "options", "fields"),
    [
        ("vllm", {"regex": "a"}, {"structured_outputs": {"regex": "a"}}),
        ("vllm", {"grammar": GBNF}, {"structured_outputs": {"grammar": GBNF}}),
        ("vllm", {"thinking": 9}, {"thinking_token_budget": 9, "chat_template_kwargs": {"enable_thinking": True}}),
        ("vllm", {"seed": (1 << 64) - 1, "logit_bias": {5: -1}}, {"seed": (1 << 63) - 1, "logit_bias": {"5": -1}}),
        ("vllm", {"max_tokens": 10**6, "top_k": np.int64(4)}, {"max_tokens": 4096, "top_k": 4}),
        ("sglang", {"regex": "a", "reasoning_effort": "low"}, {"regex": "a", "reasoning_effort": "low"}),
        ("sglang", {"grammar": GBNF, "max_tokens": 10**6}, {"ebnf": GBNF, "max_tokens": 4096}),
        (
            "sglang",
            {"thinking": False, "template_variables": {"x": 1}},
            {"chat_template_kwargs": {"x": 1, "enable_thinking": False}},
        ),
        ("llamacpp", {"repetition_penalty": 1.5, "thinking": 9}, {"repeat_penalty": 1.5, "thinking_budget_tokens": 9}),
        ("llamacpp", {"reasoning_effort": "low"}, {"chat_template_kwargs": {"reasoning_effort": "low"}}),
        *[(owner, {"cache_salt": "s"}, {"cache_salt": "s"}) for owner in ("rabbet", "vllm", "sglang")],
        *[(owner, {"prediction": "b"}, {"prediction": PREDICTION}) for owner in ("rabbet", "someone")],
        ("vllm", {"prediction": "b"}, {"prediction": None}),
    ],
)
def test_options_go_under_the_server_s_own_names(connect, owner, options, fields):
    mock, model = connect(says("a"), owner=owner, card={"max_model_len": 4096})
    model.chat().send("Hello", **options)
    assert {name: mock.bodies[0].get(name) for name in fields} == fields


@pytest.mark.parametrize(
    ("owner", "setup", "options"),
    [
        ("someone", {}, {"top_k": 5}),
        ("someone", {}, {"min_p": 0.2}),
        ("someone", {}, {"repetition_penalty": 1.1}),
        ("someone", {}, {"grammar": GBNF}),
        ("someone", {}, {"thinking": True}),
        ("someone", {}, {"cache_prompt": False}),
        ("someone", {}, {"template_variables": {"x": 1}}),
        ("someone", {"messages": BEGUN}, {}),
        *[(owner, {}, {"cache_salt": "s"}) for owner in ("someone", "library", "llamacpp")],
        ("library", {}, {"logit_bias": {1: 1}}),
        ("library", {"tools": [TIDE]}, {"tool_choice": "required"}),
        ("library", {"tools": [TIDE]}, {"parallel_tool_calls": False}),
        ("llamacpp", {}, {"regex": "a"}),
        ("llamacpp", {"tools": [TIDE]}, {"logprobs": True}),
        ("sglang", {}, {"thinking": 100}),
        ("vllm", {}, {"schema": int, "close_on_length": True}),
        ("vllm", {"tools": [TIDE]}, {"regex": "a"}),
        ("vllm", {"messages": BEGUN}, {"regex": "a"}),
        ("vllm", {"overflow": "slide"}, {}),
        ("vllm", {"overflow": "drop_turns"}, {}),
    ],
)
def test_what_a_server_cannot_honour_is_refused_unsent(connect, owner, setup, options):
    mock, model = connect(owner=owner)
    with pytest.raises(rabbet.Unsupported, match="cannot honour"):
        model.chat(**{"messages": BEGUN[:1], **setup}).send(**options)
    assert not mock.bodies


def test_other_things_that_take_a_model_of_one_s_own(connect):
    _, model = connect(ollama_says("a"), owner="library")
    for attempt in (
        lambda: model.chat().count_tokens("Hello"),
        lambda: model.chat().score("Hello", choices=["a", "b"]),
        lambda: model.complete("Once"),
        lambda: model.chat(now=datetime(2030, 1, 1)),
        lambda: model.chat().send("Hello", logprobs=True),  # asked for, and none came
        lambda: connect()[1].complete("Once"),
        lambda: connect(owner="vllm")[1].complete("Once", parse_special=False),
    ):
        with pytest.raises(rabbet.Unsupported):
            attempt()


def test_capabilities_are_found_and_can_be_overridden(connect):
    props = {"total_slots": 3, "chat_template": "", "chat_template_caps": {"supports_tools": False}}
    mock, model = connect(says("a"), owner="llamacpp", pages={"/props": Whole(props)})
    assert (model.capabilities["slots"], model.capabilities["tools"]) == (3, False)
    with pytest.raises(rabbet.Unsupported, match="no place for tools"):
        model.chat(tools=[TIDE]).send("Hello")
    model.chat().send("Hello", reasoning_effort="low")
    assert mock.bodies[0]["thinking_budget_tokens"] == 1024  # the template has no scale of effort
    overrides = {"server": "vllm", "slots": 900, "context": 64, "logprobs": False}
    mock, model = connect(says("a"), capabilities=overrides)
    assert model.capabilities.items() >= overrides.items()
    assert model.chat().send("Hello", regex="a").valid and "structured_outputs" in mock.bodies[0]
    with pytest.raises(rabbet.Unsupported, match="logprobs"):
        model.chat().send("Hello", logprobs=True)


@pytest.mark.parametrize(
    ("owner", "models", "name", "chosen"),
    [
        ("vllm", ["a", "b"], "b", "b"),
        ("library", ["a:latest", "b:1b"], "a", "a:latest"),
        ("llamacpp", ["a"], "anything", "a"),
        ("someone", ["a", "b"], "alias", "alias"),
        ("vllm", ["a", "b"], None, None),
        ("vllm", ["a"], "typo", None),
        ("someone", [], None, None),
    ],
)
def test_which_model(owner, models, name, chosen):
    with mock_server(owner=owner, models=models) as mock:
        if chosen:
            assert rabbet.load(mock.url, name=name).backend.identity() == chosen
        else:
            with pytest.raises(rabbet.ModelError, match=f"lists {', '.join(models) or 'no models'}"):
                rabbet.load(mock.url, name=name)


def test_urls_as_people_write_them():
    with mock_server(lambda *_: says("a"), pages={"/site/models": Whole(b"<html>")}) as mock:
        root = mock.url.removesuffix("/v1")
        for url in (
            root,
            f"{root}/",
            f"{root}/#/",
            f"{mock.url}/",
            f"{mock.url}/models",
            f" {mock.url}/chat/completions\n",
        ):
            rabbet.load(url).chat().send("Hello")
        assert set(mock.paths) == {"/v1/chat/completions"}
        assert rabbet.load(f"{root}/unlisted", name="x").chat().send("Hello").text == "a"
        rabbet.load(f"{root}/chat/completions", name="x").chat().send("Hello")
        assert mock.paths[-1] == "/chat/completions"
        for path, cause in (("unlisted", "404"), ("site", "JSON")):
            with pytest.raises(rabbet.ModelError, match=cause):
                rabbet.load(f"{root}/{path}")


@pytest.mark.parametrize(
    "typed", ["localhost:8000", "ada:sesame@localhost:8000/v1", "[::1]:8000", "127.0.0.1/api/v1/", "http:/localhost"]
)
def test_a_url_without_its_scheme_is_told_so(typed):
    with pytest.raises(rabbet.ModelError, match="must begin with http://") as caught:
        rabbet.load(typed)
    assert "sesame" not in str(caught.value)


def test_a_bare_list_of_models_and_a_proxy_that_answers_everything_with_its_page(connect):
    pages = {"/v1/models": Whole([{"id": "bare", "owned_by": "llamacpp"}]), "/props": Whole(b"<html>")}
    _, model = connect(pages=pages)
    assert (model.backend.identity(), model.capabilities["server"]) == ("bare", "llama-server")


@pytest.mark.parametrize(
    ("remote", "options"),
    [
        (True, {"context": 64}),
        (True, {"chat_template": "x"}),
        (True, {"gpu_layers": 0}),
        (True, {"timeout": 0}),
        (True, {"name": ""}),
        (True, {"capabilities": {"gramar": False}}),
        (True, {"capabilities": {"grammar": "no"}}),
        (True, {"capabilities": {"slots": None}}),
        (True, {"capabilities": {"server": "vlm"}}),
        (False, {"name": "m"}),
        (False, {"api_key": ""}),
        (False, {"timeout": 5}),
        (False, {"capabilities": {}}),
    ],
)
def test_a_load_option_that_does_not_apply_is_an_error(remote, options):
    with mock_server() as mock, pytest.raises(rabbet.InvalidRequest):
        rabbet.load(mock.url if remote else "model.gguf", **options)


@pytest.mark.parametrize(
    ("answer", "counts"),
    [
        (
            error(
                400, "This model's maximum context length is 64 tokens. However, your prompt contains 90 input tokens"
            ),
            (90, 64),
        ),
        (error(400, "Input length (90) exceeds model's maximum context length (64)."), (90, 64)),
        (error(400, "The decoder prompt (length 90) is longer than the maximum model length of 64."), (90, 64)),
        (
            error(400, "This model's maximum context length is 64 tokens. However, your prompt contains 9 characters"),
            (64, 64),
        ),
        (
            Whole(
                {"object": "error", "message": "Input length (90 tokens) ... maximum context length is 64 tokens"}, 400
            ),
            (90, 64),
        ),
        ([{"error": {"message": "maximum context length is 64, resulted in 90 tokens", "code": 400}}, DONE], (90, 64)),
    ],
)
def test_a_full_context_is_recognised(connect, answer, counts):
    with pytest.raises(rabbet.ContextOverflow) as caught:
        connect(answer)[1].chat().send("Hello", schema=int, max_tokens=5)
    assert (caught.value.prompt_tokens, caught.value.context) == counts


@pytest.mark.parametrize(
    ("message", "gone", "added"),
    [
        ("maximum context length is 64 tokens. 20 tokens from the input messages", "", {"max_tokens": 43}),
        ("Use 'max_completion_tokens' instead.", "max_tokens", {"max_completion_tokens": 60}),
        ("stream_options: extra inputs are not permitted", "stream_options", {}),
    ],
)
def test_a_request_is_adjusted_where_it_then_means_the_same(connect, message, gone, added):
    mock, model = connect(error(400, message), says("a"))
    assert model.chat().send("Hello", max_tokens=60).text == "a"
    first, second = mock.bodies
    assert second == {name: value for name, value in first.items() if name != gone} | added


def test_a_temperature_that_nobody_asked_for_is_left_out_if_the_server_refuses_it(connect):
    mock, model = connect(error(400, "'temperature' does not support 0 with this model"), says("1"))
    assert model.chat().send("Hello", schema=int).value == 1
    assert mock.bodies[1].keys() == mock.bodies[0].keys() - {"temperature"}


def test_an_option_that_asks_for_nothing_and_a_prediction_are_left_out_if_the_server_refuses_them(connect):
    mock, model = connect(error(400, "Unrecognized request argument supplied: top_k"), says("a"))
    assert model.chat().send("Hello", top_k=0, min_p=0, prediction="b").text == "a"
    assert mock.bodies[0].keys() - mock.bodies[1].keys() == {"top_k", "prediction"}


PARTS = [
    {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "."}]},
    {"type": "text", "text": "Ni"},
    {"type": "reference", "reference_ids": [1]},
    {"type": "text", "text": "ne."},
]


@pytest.mark.parametrize(
    "answer",
    [
        Whole({"choices": [{"message": {"content": PARTS}, "finish_reason": "stop"}]}),
        says(*(delta(content=[part]) for part in PARTS)),
        says(delta(content=[{"type": "thinking", "thinking": "Hm."}]), "Nine."),
    ],
)
def test_a_content_may_be_a_list_of_parts(connect, answer):
    reply = connect(answer)[1].chat().send("Hello")
    assert (reply.reasoning, reply.text) == ("Hm.", "Nine.")


def test_a_refused_schema_is_not_held_against_a_request_with_a_salt(connect):
    mock, model = connect(error(400, "bad schema"), says("1"), says("1"), owner="vllm")
    schema = rabbet.Schema({"type": "integer"})
    assert [model.chat().send("Hello", schema=schema, cache_salt=salt).value for salt in (None, "s")] == [1, 1]
    assert ["response_format" in body for body in mock.bodies] == [True, False, True]


def test_one_mend_follows_another(connect):
    messages = ("Use 'max_completion_tokens' instead.", "maximum context length is 64 tokens (20 in the messages)")
    mock, model = connect(*(error(400, message) for message in messages), says("a"))
    assert model.chat().send("Hello", max_tokens=60).text == "a" and mock.bodies[2]["max_completion_tokens"] == 43


def test_what_is_also_seen_to_here_is_left_out_if_the_server_refuses_it(connect):
    _, model = connect(error(400, "Invalid 'stop': array too long"), says("ab", "3c"))
    assert model.chat().send("Hello", stop=list("12345")).text == "ab"
    _, model = connect(error(400, "Unsupported parameter: 'parallel_tool_calls'"), says(call("{}", "tide")))
    assert model.chat(tools=[TIDE]).send("Hello", tool_choice="tide").finish_reason == "tool_calls"


def test_raw_text_for_an_unknown_kind_shows_the_schema_since_openai_has_no_field_for_it(connect):
    mock, model = connect([{"choices": [{"text": " 36", "finish_reason": "stop"}]}, DONE])
    assert model.complete("Age:", schema=int, max_tokens=5).value == 36
    assert "integer" in mock.bodies[0]["prompt"] and "response_format" not in mock.bodies[0]


def test_an_option_that_was_asked_for_is_never_dropped(connect):
    _, model = connect(error(400, "temperature is fixed", param="temperature"))
    with pytest.raises(rabbet.InvalidRequest, match="temperature is fixed") as caught:
        model.chat().send("Hello", temperature=0)
    assert caught.value.field == "temperature"


@pytest.mark.parametrize(("owner", "key"), [("vllm", "reasoning"), ("sglang", "reasoning_content")])
def test_reasoning_logprobs_and_usage(connect, owner, key):
    piece = delta(content="é")
    entry = {"token": "é", "logprob": -0.5, "bytes": [195, 169]}
    piece["choices"][0]["logprobs"] = {"content": [entry | {"top_logprobs": [entry | {"logprob": -2}, entry]}]}
    thought = {"completion_tokens_details": {"reasoning_tokens": 2}} if owner == "vllm" else {"reasoning_tokens": 2}
    usage = {"prompt_tokens": 9, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 4}, **thought}
    answer = [delta(**{key: "Stop?"}), piece, delta("stop"), {"choices": [], "usage": usage}, DONE]
    mock, model = connect(answer, says("a"), owner=owner)
    chat = model.chat()
    reply = chat.send("Hello", logprobs=1, stop="Stop", cache_prompt=False)
    best = rabbet.Logprob("é", "é".encode(), -0.5)
    assert (reply.reasoning, reply.text, reply.logprobs[0].top) == ("Stop?", "é", (best,))
    assert reply.usage == rabbet.Usage(prompt_tokens=9, cached_tokens=4, completion_tokens=3, reasoning_tokens=2)
    chat.send("More", cache_prompt=False)
    first, second = mock.bodies
    assert "stop" not in first and first["stream_options"]["continuous_usage_stats"]
    assert first["cache_salt"] != second["cache_salt"] and second["messages"][1]["reasoning_content"] == "Stop?"


def test_a_stop_string_hangs_up(connect):
    mock, model = connect([delta(content="one, t"), delta(content="wo, three"), HANG], owner="vllm")
    reply = model.chat().send("Count", stop="two")
    assert (reply.text, reply.finish_reason) == ("one, ", "stop") and mock.hung_up.wait(30)


def test_channels_images_and_a_begun_answer(connect):
    mock, model = connect(says("<no", "tes>Easy.</n", "otes>Nine."), says("!"), owner="vllm")
    PIL.Image.new("RGB", (1, 1)).save(png := io.BytesIO(), "PNG")
    notes = rabbet.Channel("notes", "<notes>", "</notes>", in_prompt=True)
    chat = model.chat(messages=[{"role": "developer", "content": "Add."}], channels=[notes])
    reply = chat.send("4 + 5?", images=[png.getvalue()])
    assert (reply.channels, reply.text) == ({"notes": "Easy."}, "Nine.")
    chat.send()
    system, asked, begun = (body := mock.bodies[1])["messages"]
    assert system["role"] == "system" and asked["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")
    assert begun == {"role": "assistant", "content": "<notes>Easy.</notes>Nine."}
    assert (body["continue_final_message"], body["add_generation_prompt"]) == (True, False)


@pytest.mark.parametrize(("owner", "route", "limit"), [("vllm", "/tokenize", None), ("sglang", "/v1/tokenize", 64)])
def test_counting_and_raw_text(connect, owner, route, limit):
    columns = {"tokens": [" a"], "token_logprobs": [-1], "top_logprobs": [{" a": -1, " the": -0.5}]}
    completion = [{"choices": [{"text": " a", "logprobs": columns, "finish_reason": "stop"}]}, DONE]
    mock, model = connect(Whole({"count": 3, "tokens": [1, 2, 3]}), completion, owner=owner, card={"max_model_len": 64})
    assert model.chat(tools=[TIDE]).count_tokens("Hello") == 3
    reply = model.complete("Once upon", logprobs=1)
    assert (reply.text, reply.logprobs[0].logprob, reply.logprobs[0].top[0].token) == (" a", -1, " the")
    assert mock.paths == [route, "/v1/completions"]
    assert (mock.bodies[0]["tools"], mock.bodies[1]["max_tokens"]) == ([TIDE], limit)


def test_vllm_scores_whole_labels_down_to_the_token_that_ends_them(connect):
    chances = {"y": 0.5, "n": 0.25, "o": 0.8, "$": 0.5}

    def answer(path, body):
        if path == "/tokenize":
            assert body["add_generation_prompt"] is False
            return Whole({"tokens": list(f"^Q:{body['messages'][-1]['content']}$\n".encode())})
        assert body["cache_salt"] == "s" and body["echo"] and bytes(body["prompt"]).endswith(b"$")
        read = [math.log(chances.get(chr(token), 1 / len(body["prompt"]))) for token in body["prompt"][1:]]
        return Whole({"choices": [{"logprobs": {"token_logprobs": [None, *read, -len(read)]}}]})

    _, model = connect(answer, owner="vllm")
    assert model.chat().score("Q", choices=["y", "no"], cache_salt="s") == pytest.approx({"y": 5 / 7, "no": 2 / 7})


def test_rabbet_s_server_keeps_what_only_rabbet_does():
    replies = ['<notes>Hm.</notes>["a long story", "that goes on and on and on"]', "abc", "Fine."]
    with scripted(replies, context=256) as local, serving(local) as url, rabbet.load(url) as model:
        chat = model.chat(channels=[rabbet.Channel("notes", "<notes>", "</notes>")])
        reply = chat.send("List", schema=list[str], close_on_length=True, max_tokens=55)
        assert reply.valid and reply.closed and reply.value[0] == "a long story"
        assert model.chat().send("Hello", regex="[a-c]+").value == "abc"
        assert model.chat(overflow="slide").send("word " * 100).dropped.tokens
