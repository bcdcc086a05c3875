"""`/v1/messages`, by its JSON. The real SDK is in tests/clients."""

import base64
import json
from itertools import repeat

import pytest
from starlette.testclient import TestClient
from support.client_bodies import CLAUDE_CODE, MESSAGES_TIDE
from support.fakes import recording_prompts
from support.llama_source import template
from support.requesting import CALL, HELLO, THINKER, chunks, client_of

from rabbet._schemas import compiler
from rabbet._server.app import create_app
from rabbet._server.settings import Settings
from rabbet.testing import scripted

ROUTE = "/v1/messages"
TOOLS = {"tools": [MESSAGES_TIDE]}
THINK = {"thinking": {"type": "adaptive"}}
WORD = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
FORMAT = {"type": "json_schema", "schema": WORD}
USE = {"type": "tool_use", "id": "c", "name": "tide", "input": {"port": "Brest"}}
LOG = {"type": "document", "title": "Log", "source": {"type": "text", "data": "Calm."}}
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}}


def text(words):
    return {"type": "text", "text": words}


def turn(role, *blocks, **more):
    return {"role": role, "content": list(blocks), **more}


def result(content="4 m", **more):
    return {"type": "tool_result", "tool_use_id": "c", "content": content, **more}


def passing(words):
    return turn("system", text(words), clear_at="next_user_message")


def after_call(*blocks):
    return [*HELLO, turn("assistant", USE), turn("user", *blocks)]


def send(model, route=ROUTE, **body):
    model = scripted(model, chat_template=THINKER, context=4096) if isinstance(model, list) else model
    return client_of(model).post(route, json={"model": "any", "max_tokens": 500, "messages": HELLO} | body)


def folded(response):
    """The message that a stream adds up to. Checks the order of its events on the way."""
    start, *middle, ending, stop = events = chunks(response)
    named = [line.removeprefix("event: ") for line in response.text.splitlines() if line.startswith("event: ")]
    assert named == [event["type"] for event in events]
    assert (start["type"], ending.pop("type"), stop) == ("message_start", "message_delta", {"type": "message_stop"})
    blocks, growing = [], None
    for event in middle:
        assert event["index"] == len(blocks) and (growing is None) == (event["type"] == "content_block_start")
        if event["type"] == "content_block_start":
            growing = event["content_block"]
        elif event["type"] == "content_block_delta":
            [(key, piece)] = (item for item in event["delta"].items() if item[0] != "type")
            growing[key] = growing.get(key, "") + piece
        else:
            if (arguments := growing.pop("partial_json", "")).endswith("}"):
                growing["input"] = json.loads(arguments)
            blocks, growing = [*blocks, growing], None
    assert growing is None
    return start["message"] | {"content": blocks} | ending.pop("delta") | ending


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(request):
    def message(model, **body):
        response = send(model, stream=request.param, **body)
        assert response.is_success, response.text
        return folded(response) if request.param else response.json()

    return message


def prompt_of(model=None, **body):
    prompts = recording_prompts(model := model or scripted(["Hi"], chat_template=THINKER))
    assert (response := send(model, **body)).is_success, response.text
    return prompts[0]


def test_a_message(ask):
    message = ask(["Hi 🦉"])
    assert message.pop("id").startswith("msg_")
    assert message.pop("usage")["input_tokens"] == send([], f"{ROUTE}/count_tokens").json()["input_tokens"] > 0
    assert message == {
        "type": "message", "role": "assistant", "model": "fake", "content": [text("Hi 🦉")],
        "stop_reason": "end_turn", "stop_sequence": None,
    }  # fmt: skip


def test_a_stream_begins_with_the_prompts_counts():
    model = scripted(repeat("Hi"))
    for cached in (False, True):
        start, *_, ending, _ = chunks(send(model, stream=True, system="Be brief. " * 20))
        early, final = start["message"]["usage"], ending["usage"]
        assert (early["input_tokens"] > 0, early["cache_read_input_tokens"] > 200) == (True, cached)
        assert all(early[name] == final[name] for name in ("input_tokens", "cache_read_input_tokens"))


def test_thinking_text_and_calls_are_blocks_in_their_order(ask):
    message = ask([f"<think>Hm.</think>Wait.\n{CALL}\n{CALL}"], **TOOLS, **THINK)
    thought, said, first, second = message["content"]
    assert (thought["thinking"], said, message["stop_reason"]) == ("Hm.", text("Wait."), "tool_use")
    assert first | {"id": "c"} == second | {"id": "c"} == USE and first["id"] != second["id"]
    assert thought["signature"] and message["usage"]["output_tokens_details"]["thinking_tokens"] >= 3


@pytest.mark.parametrize(
    ("body", "kept", "reason", "sequence"),
    [
        ({"stop_sequences": ["six", " two", "three"]}, "One", "stop_sequence", " two"),
        ({"stop_sequences": ["six"]}, "One two three", "end_turn", None),
        ({"max_tokens": 3}, "One", "max_tokens", None),
    ],
)
def test_why_it_stopped(ask, body, kept, reason, sequence):
    message = ask(["One two three"], **body)
    assert (message["content"], message["stop_reason"], message["stop_sequence"]) == ([text(kept)], reason, sequence)


def test_a_full_context_is_told_from_max_tokens(ask):
    assert ask(scripted(["word " * 50], context=64))["stop_reason"] == "model_context_window_exceeded"


def test_a_call_that_was_cut_off_can_be_sent_back(ask):
    cut = ask([CALL], max_tokens=len(CALL) - 18, **TOOLS)
    [use] = cut["content"]
    assert (cut["stop_reason"], use["input"]) == ("max_tokens", {})
    messages = [*HELLO, turn("assistant", use), turn("user", result("cut", tool_use_id=use["id"], is_error=True))]
    assert ask(["Sorry."], messages=messages, **TOOLS)["content"] == [text("Sorry.")]


def test_no_tokens_only_fills_the_cache(ask):
    model = scripted(repeat("Hi"))
    warming = ask(model, max_tokens=0, system="Be brief. " * 20)
    assert (warming["content"], warming["stop_reason"]) == ([], "max_tokens")
    assert ask(model, system="Be brief. " * 20)["usage"]["cache_read_input_tokens"] > 200


def test_a_prefill_is_continued_and_not_repeated(ask):
    prompts = recording_prompts(model := scripted(["B)"]))
    assert ask(model, messages=[*HELLO, turn("assistant", text("It is ("))])["content"] == [text("B)")]
    assert prompts[0].endswith("assistant\nIt is (")
    assert prompt_of(messages=[*HELLO, turn("assistant")]) == prompt_of()


@pytest.mark.parametrize(
    "body", [{"output_config": {"format": FORMAT}}, {"output_format": FORMAT}, {"guided_json": WORD}]
)
def test_a_schema_is_enforced(ask, body):
    message = ask(['{"word": "Hello"} and more'], **body)
    assert json.loads(message["content"][0]["text"]) == {"word": "Hello"}
    assert message["sources"] == {"/word": {"message": 0, "start": 0, "end": 5}}


@pytest.mark.parametrize(
    ("choice", "reply", "kinds"),
    [
        ({"type": "auto"}, "Hi", ["text"]),
        ({"type": "none"}, f"Hi\n{CALL}", ["text"]),
        ({"type": "any"}, f"{CALL}\n{CALL}", ["tool_use"] * 2),
        ({"type": "any", "disable_parallel_tool_use": True}, f"{CALL}\n{CALL}", ["tool_use"]),
        ({"type": "tool", "name": "tide"}, f"{CALL}\n{CALL}", ["tool_use"]),
    ],
)
def test_tool_choice(choice, reply, kinds):
    message = send([reply], tool_choice=choice, **TOOLS).json()
    assert [block["type"] for block in message["content"]] == kinds


@pytest.mark.parametrize("name", ["auto", "none", "required", "any"])
def test_a_tool_may_have_the_name_of_a_choice(ask, name):
    body = {"tools": [MESSAGES_TIDE, MESSAGES_TIDE | {"name": name}], "tool_choice": {"type": "tool", "name": name}}
    call = CALL.replace("tide", name)
    assert [block["name"] for block in ask([f"{call}\n{CALL}"], **body)["content"]] == [name]


@pytest.mark.parametrize("route", [ROUTE, f"{ROUTE}/count_tokens"])
def test_too_many_tools_are_refused_before_any_is_compiled(route, monkeypatch):
    model, compile_, compiled = scripted([]), compiler.compile, []
    monkeypatch.setattr(compiler, "compile", lambda root: (compiled.append(1), compile_(root))[-1])
    tools = [{"name": f"t{n}", "input_schema": WORD | {"title": f"{route} {n}"}} for n in range(513)]
    error = send(model, route, tools=tools).json()["error"]
    assert (error["param"], "512" in error["message"], len(compiled)) == ("tools", True, 0)


def test_a_base_url_with_v1_is_named_as_the_cause():
    response = send([], f"/v1{ROUTE}")
    assert response.status_code == 404 and "take it off the base URL" in response.json()["error"]["message"]


def test_thinking_is_off_unless_asked_for_and_keeps_to_its_budget():
    assert prompt_of().endswith("<think></think>") and not prompt_of(**THINK).endswith("</think>")
    assert prompt_of(thinking={"type": "disabled"}, output_config={"effort": "high"}) == prompt_of()
    for body, most in (
        ({"thinking": {"type": "enabled", "budget_tokens": 5}}, 5),
        (THINK | {"output_config": {"effort": "low"}}, 1024),
        (THINK | {"messages": [*HELLO, turn("system", output_config={"effort": "low"})]}, 1024),
    ):
        message = send([f"<think>{'x' * 1100}</think>Hi"], max_tokens=most + 20, **body).json()
        assert len(message["content"][0]["thinking"]) == most


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_coding_agents_history_stays_in_the_cache(ask, display):
    replies = [f"<think>\nAsk.\n</think>\n\nLet me see.\n{CALL}", f"<think>\nAgain.\n</think>\n\n{CALL}", "Four."]
    model, messages, read = scripted(replies, chat_template=template("Qwen-Qwen3-0.6B")), [*HELLO], 0
    for step in range(3):
        system = [text(f"x-anthropic-billing-header: cc_version=2.1; cch={step};"), *CLAUDE_CODE["system"][1:]]
        thinking = {"type": "adaptive", "display": display}
        message = ask(model, **CLAUDE_CODE | {"messages": messages, "system": system, "thinking": thinking})
        usage, [first, *_, last] = message["usage"], message["content"] * 2
        assert usage["cache_read_input_tokens"] >= read - 1
        read = usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["output_tokens"] - 1
        if last["type"] == "tool_use":
            assert bool(first["thinking"]) == (display == "summarized")
            answer = result([text("4 m")], tool_use_id=last["id"], cache_control={"type": "ephemeral"})
            messages += [turn("assistant", *message["content"]), turn("user", answer)]
            messages.append({"role": "system", "content": f"<total_tokens>{9 - step} left</total_tokens>"})
    assert message["content"] == [text("Four.")]


@pytest.mark.parametrize(
    ("body", "shown", "hidden"),
    [
        ({"system": [text("x-anthropic-billing-header: a;\nOne."), text("Two.")]}, "system\nOne.\n\nTwo.‹", "billing"),
        ({"messages": [*HELLO, *HELLO]}, "user\nHello\nHello‹", "system"),
        ({"messages": after_call(result("No such port", is_error=True))}, "Error: No such port", "failed"),
        ({"messages": after_call(result("Error 7", is_error=True))}, "\nError 7", "Error: "),
        ({"messages": after_call(result(None, is_error=True))}, "Error: the call failed.", "None"),
        ({"messages": after_call(text("And Cork?"), result())}, "4 m‹<|im_end|>›\n‹<|im_start|>›user\nAnd", "Error"),
        (
            {"messages": [*HELLO, turn("assistant", {"type": "redacted_thinking", "data": "zz"}, text("A")), *HELLO]},
            "assistant\nA‹", "zz",
        ),
        (
            {"messages": [*HELLO, passing("Old."), turn("assistant", text("A")), *HELLO, passing("New.")]},
            "New.", "Old.",
        ),
        ({"messages": [turn("user", LOG)]}, "<document>\ntitle: Log\nCalm.\n</document>", "context"),
        (
            {"messages": after_call(result([{"type": "search_result", "source": "a.md", "content": [text("Calm.")]}]))},
            "source: a.md\nCalm.", "title",
        ),
        ({"tools": [MESSAGES_TIDE | {"input_examples": [{"port": "Vigo"}]}]}, "Vigo", "input_examples"),
    ],
)  # fmt: skip
def test_what_the_model_is_shown(body, shown, hidden):
    prompt = prompt_of(**body)
    assert shown in prompt and hidden not in prompt


def test_a_deferred_tool_is_hidden_until_it_is_named():
    tools = [MESSAGES_TIDE, {"name": "wind", "description": "In knots.", "input_schema": {}, "defer_loading": True}]
    added, removed = (
        {"type": f"tool_{how}", "tool": {"type": "tool_reference", "name": "wind"}} for how in ("addition", "removal")
    )
    for body, offered in [
        ({}, False),
        ({"messages": after_call(result([{"type": "tool_reference", "tool_name": "wind"}]))}, True),
        ({"messages": [*HELLO, turn("system", added)]}, True),
        ({"messages": [*HELLO, turn("system", added, removed)]}, False),
        ({"tools": [*tools, {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}]}, True),
    ]:
        assert ("In knots." in prompt_of(**{"tools": tools} | body)) == offered


def test_images_reach_the_model_from_messages_and_results():
    model, seen = scripted(["Hi"]), []
    model.backend.capabilities = type(model.backend.capabilities)(grammar=True, images=True, logprobs=True)
    model.backend.count_tokens = lambda asked: seen.extend(asked.messages) or 1
    messages = [turn("user", IMAGE, text("Hello")), *after_call(result([text("See:"), IMAGE]))[1:]]
    assert send(model, f"{ROUTE}/count_tokens", messages=messages).is_success
    assert [(m.role, i.data) for m in seen for i in m.images] == [
        (r, base64.b64decode(PIXEL)) for r in ("user", "tool")
    ]
    for blocks, cause in [
        ([IMAGE] * 65, "up to 64"),
        ([{"type": "image", "source": {"type": "url", "url": "http://localhost:1/a.png"}}], "fetches no image"),
        ([{"type": "image", "source": {"type": "file", "file_id": "a"}}], "files are not stored"),
        ([{"type": "image", "source": {"type": "base64", "data": "AAAA"}}], "is damaged"),
    ]:
        error = send(model, messages=[turn("user", *blocks)]).json()["error"]
        assert cause in error["message"] and error["param"] == f"messages[0].content[{len(blocks) - 1}].source"


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="}}
CITED = LOG | {"citations": {"enabled": True}}


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [], "system": "Hi"}, "messages"),
        ({"messages": HELLO * 10_001}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ({"messages": [*HELLO, turn("assistant", tool_calls=[{}])]}, "messages[1].tool_calls"),
        ({"messages": [turn("user", {"type": "image_url"})]}, "messages[0].content[0].type"),
        ({"messages": [turn("user", IMAGE)]}, "messages[0].content[0].source"),
        ({"messages": [turn("user", PDF)]}, "messages[0].content[0].source"),
        ({"messages": [turn("user", CITED)]}, "messages[0].content[0].citations"),
        ({"messages": [*HELLO, turn("assistant", USE | {"type": "server_tool_use"})]}, "messages[1].content[0].type"),
        ({"messages": [*HELLO, turn("assistant", USE)]}, "messages"),
        ({"messages": [*HELLO, turn("assistant", USE, USE), turn("user", result())]}, "messages[1].content[1].id"),
        ({"messages": after_call(text("Well?"))}, "messages[1].content[0]"),
        ({"messages": after_call(result(), result())}, "messages[2].content[1].tool_use_id"),
        ({"messages": after_call(result(isError=True))}, "messages[2].content[0].isError"),
        ({"system": [IMAGE]}, "system[0].type"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences"),
        ({"stop_sequences": ["a"], "stop": ["b"]}, "stop"),
        ({"stopSequences": ["a"]}, "stopSequences"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"thinking": {"type": "enabled", "budgetTokens": 5}}, "thinking.budgetTokens"),
        ({"thinking": {"type": "on"}}, "thinking.type"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0]"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0]"),
        ({"tools": [{"type": "mcp_toolset", "mcp_server_name": "a"}]}, "tools[0]"),
        ({"tools": [{"input_schema": WORD}]}, "tools[0].name"),
        ({"tools": [MESSAGES_TIDE] * 2}, "tools[1]"),
        ({"tools": [{"name": "tide", "parameters": WORD}]}, "tools[0]"),
        ({"tools": [{"name": "tide", "input_schema": {"type": "array"}}]}, "tools[0].input_schema"),
        ({"tools": [MESSAGES_TIDE | {"allowed_callers": ["code_execution_20250825"]}]}, "tools[0].allowed_callers"),
        ({"tool_choice": "any", **TOOLS}, "tool_choice"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tool_choice": {"type": "tool", "name": "wind"}, **TOOLS}, "tool_choice.name"),
        ({"output_config": FORMAT}, "output_config.type"),
        ({"output_config": {"format": FORMAT | {"schema": {"type": "bird"}}}}, "output_config.format"),
        ({"output_config": {"format": FORMAT}, "output_format": FORMAT}, "output_format"),
        ({"output_config": {"task_budget": {"type": "tokens", "total": 9}}}, "output_config.task_budget"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0]"),
        ({"mcp_servers": [{"type": "url", "name": "a", "url": "http://localhost:1"}]}, "mcp_servers"),
        ({"resumption": {"type": "enabled"}}, "resumption"),
        ({"container": "a"}, "container"),
    ],
)
def test_what_is_refused_is_named(body, field):
    response = send([], stream=True, **body)
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert (response.json()["error"]["type"], response.json()["error"]["param"]) == ("invalid_request_error", field)


def test_a_long_prompt_gets_the_words_that_make_agents_compact():
    model, body = scripted([], context=64), {"messages": [{"role": "user", "content": "word " * 40}]}
    count = send(model, f"{ROUTE}/count_tokens", **body).json()["input_tokens"]
    error = send(model, stream=True, **body).json()["error"]
    assert (error["type"], error["message"]) == (
        "invalid_request_error",
        f"prompt is too long: {count} tokens > 63 maximum",
    )


@pytest.mark.parametrize("block", [IMAGE, PDF])
def test_a_file_that_the_model_cannot_read_gets_the_words_that_make_claude_code_drop_it(block):
    message = send([], messages=after_call(result([block]))).json()["error"]["message"]
    assert f"capability_rejected: {block['type']}_block" in message


def test_a_failure_in_a_stream_is_an_event_and_ends_no_block():
    response = send(['{"word": "Hello"}'], stream=True, output_format=FORMAT, stop_sequences=["ell"])
    assert [event["type"] for event in chunks(response)[-2:]] == ["content_block_delta", "error"]
    assert "event: error\n" in response.text and chunks(response)[-1]["error"]["code"] == "invalid_output"


@pytest.mark.parametrize(
    ("settings", "method", "headers", "status", "kind"),
    [
        ({"api_keys": ("k",)}, "POST", {}, 401, "authentication_error"),
        ({"api_keys": ("k",)}, "POST", {"x-api-key": "j"}, 401, "authentication_error"),
        ({}, "POST", {"Origin": "http://localhost:1"}, 403, "permission_error"),
        ({}, "GET", {}, 405, "invalid_request_error"),
        ({}, "POST", {"Content-Length": str(33 << 20)}, 413, "request_too_large"),
        ({"queue": 0}, "POST", {}, 429, "rate_limit_error"),
    ],
)
@pytest.mark.parametrize("route", [ROUTE, f"{ROUTE}/count_tokens"])
def test_the_servers_own_refusals_have_this_apis_shape(route, settings, method, headers, status, kind):
    client = TestClient(create_app(scripted([]), Settings(name="fake", **settings)), base_url="http://localhost")
    response = client.request(method, f"{route}?beta=true", json={"messages": HELLO}, headers=headers)
    assert (response.status_code, response.json()["type"], response.json()["error"]["type"]) == (status, "error", kind)


def test_keys_share_no_cache_whichever_header_they_come_in():
    app = create_app(scripted(repeat("Hi")), Settings(name="fake", api_keys=("ada", "bo")))
    client, body = TestClient(app, base_url="http://localhost"), {"messages": HELLO, "system": "Be brief. " * 20}
    sent = [{"x-api-key": "ada"}, {"x-api-key": "bo"}, {"x-api-key": "none", "Authorization": "Bearer ada"}]
    usages = [client.post(ROUTE, json=body, headers=headers).json()["usage"] for headers in sent]
    assert [usage["cache_read_input_tokens"] > 0 for usage in usages] == [False, False, True]
