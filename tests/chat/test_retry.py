import asyncio
import json
import math
from dataclasses import replace

import pydantic
import pytest
from support.fakes import recording_prompts
from support.requesting import client_of
from typer.testing import CliRunner

import rabbet
from rabbet._cli.app import app
from rabbet._cli.flags import ModelFlags
from rabbet.testing import noise, scripted


class Even(pydantic.BaseModel):
    n: int = pydantic.Field(description="A count of socks")

    @pydantic.field_validator("n")
    @classmethod
    def even(cls, n):
        if n % 2:
            raise (KeyError if n == 7 else ValueError)("odd")
        return n


ODD, EVEN = '{"n": 3}', '{"n": 4}'
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}
PROSE = f"Sure!\n```json\n{EVEN}\n```\nAnything else?"
PICKY = {"type": "string", "pattern": "^(?!ab$)[a-z]{2}$"}


def sent(chat, **options):
    return chat.send("Socks?", **options)


def awaited(chat, **options):
    return asyncio.run(chat.asend("Socks?", **options))


def streamed(chat, **options):
    text, stream = "", chat.stream("Socks?", **options)
    for event in stream:
        text = "" if isinstance(event, rabbet.Retry) else text
        text += event.text if isinstance(event, rabbet.TextDelta) else ""
    assert text == stream.reply.text
    return stream.reply


@pytest.fixture(params=[sent, awaited, streamed])
def ask(request):
    return request.param


def lacking(capability, replies):
    model = scripted(replies)
    model.backend.capabilities = replace(model.backend.capabilities, **{capability: False})
    return model


def test_a_retry_is_told_why_and_leaves_no_trace(ask):
    model = scripted([ODD, '{"n": 7}', EVEN, "Bye"])
    prompts, chat = recording_prompts(model), model.chat(system="Be brief.")
    reply = ask(chat, schema=Even)
    assert (reply.value.n, reply.text) == (4, EVEN)
    assert [message.text for message in chat.messages] == ["Be brief.", "Socks?", EVEN]
    assert prompts[1].startswith(prompts[0] + ODD) and "/n: Value error, odd" in prompts[1]
    assert prompts[2].startswith(prompts[1]) and "KeyError" in prompts[2]
    assert reply.usage.completion_tokens >= 3 * len(EVEN)
    assert chat.send("Thanks").usage.cached_tokens >= len(prompts[0]) - 60 and ODD not in prompts[3]


@pytest.mark.parametrize("retries", [0, 1, 3])
def test_the_last_failure_is_raised_with_its_text(ask, retries):
    chat = scripted([*[ODD] * retries, '{"n": 5}', EVEN]).chat()
    with pytest.raises(rabbet.InvalidOutput, match="odd") as caught:
        ask(chat, schema=Even, max_retries=retries, keep_partial=True)
    assert caught.value.text == '{"n": 5}' and chat.messages == []


def test_a_stream_announces_each_retry():
    events = scripted([ODD, ODD, EVEN]).chat().stream("?", schema=Even)
    retries = [event for event in events if isinstance(event, rabbet.Retry)]
    assert [retry.attempt for retry in retries] == [1, 2] and "odd" in retries[0].reason


def test_a_cancel_at_a_retry_keeps_nothing_of_the_failure():
    chat = scripted([ODD, EVEN]).chat()
    stream = chat.stream("?", schema=Even)
    next(event for event in stream if isinstance(event, rabbet.Retry))
    stream.cancel()
    assert (stream.reply.finish_reason, stream.reply.text, chat.messages) == ("cancelled", "", [])


def test_raw_hands_back_invalid_text(ask):
    reply = ask(scripted([ODD]).chat(), schema=Even, fallback="raw")
    assert (reply.valid, reply.text) == (False, ODD)
    reply = ask(scripted([f"Here: {ODD}"]).chat(), schema=Even, fallback="raw", use_grammar=False)
    assert (reply.valid, reply.text) == (False, f"Here: {ODD}")


def test_prompt_only_makes_one_free_attempt_after_a_failure(ask):
    model = scripted([ODD, PROSE])
    prompts = recording_prompts(model)
    assert ask(model.chat(), schema=Even, fallback="prompt_only", include_schema_in_prompt=False).text == EVEN
    assert ["A count of socks" in prompt for prompt in prompts] == [False, True]
    for replies, options in ([ODD, "No.", EVEN], {}), (["No.", EVEN], {"use_grammar": False}):
        with pytest.raises(rabbet.InvalidOutput, match="not JSON"):
            ask(scripted(replies).chat(), schema=Even, fallback="prompt_only", **options)


@pytest.mark.parametrize("cause", ["option", "backend", "start"])
@pytest.mark.parametrize("fallback", ["retry", "prompt_only", "raw"])
def test_without_a_grammar_the_schema_is_shown_and_the_json_is_found(ask, cause, fallback, monkeypatch):
    model, schema = lacking("grammar", [PROSE]) if cause == "backend" else scripted([PROSE]), rabbet.Schema(Even)
    if cause == "start":
        monkeypatch.setattr(schema.compiled.decoder(), "rule", "%json {")
    prompts, chat = recording_prompts(model), model.chat()
    reply = ask(chat, schema=schema, fallback=fallback, use_grammar=cause != "option", include_schema_in_prompt=False)
    assert (reply.value.n, reply.text, chat.messages[-1].text) == (4, EVEN, EVEN)
    assert "A count of socks" in prompts[0] and reply.usage.completion_tokens >= len(PROSE)


def test_the_schema_is_shown_with_its_descriptions_after_earlier_turns():
    model = scripted(["Hi", EVEN])
    prompts, chat = recording_prompts(model), model.chat()
    chat.send("Hello")
    chat.send("Socks?", schema=Even)
    assert prompts[1].startswith(prompts[0] + "Hi") and "A count of socks" in prompts[1]


@pytest.mark.parametrize(
    ("capability", "options"),
    [
        ("grammar", {"regex": "a"}),
        ("grammar", {"schema": COUNT, "close_on_length": True}),
        ("logprobs", {"logprobs": 0}),
    ],
)
def test_what_a_backend_cannot_do_is_refused(capability, options):
    with pytest.raises(rabbet.Unsupported, match=capability):
        lacking(capability, [EVEN]).chat().send("?", **options)


def test_a_cut_reply_is_not_retried(ask):
    reply = ask(scripted([EVEN]).chat(), schema=Even, max_tokens=4)
    assert (reply.finish_reason, reply.valid, reply.closed) == ("length", False, ())


def test_a_closed_reply_has_a_value(ask):
    reply = ask(scripted([json.dumps(["long " * 20])]).chat(), schema=list[str], max_tokens=20, close_on_length=True)
    assert reply.finish_reason == "length" and reply.value[0].startswith("long") and "/0" in reply.closed


def test_a_dead_end_is_a_failed_attempt(ask):
    model = scripted([EVEN])
    start, ends = model.backend.start, [rabbet.InvalidOutput("a dead end", "{")]
    model.backend.start = lambda turn, queue: queue.put(ends.pop()) if ends else start(turn, queue)
    assert ask(model.chat(), schema=COUNT).value == {"n": 4}


@pytest.mark.parametrize("constraint", [{"regex": "[a-c]{3}"}, {"grammar": "root ::= [a-c] [a-c] [a-c]"}])
def test_the_value_of_a_regex_or_a_grammar_is_the_text(constraint):
    reply = noise().chat().send("?", **constraint)
    assert reply.value == reply.text and len(reply.text) == 3
    assert not noise().chat().send("?", max_tokens=1, **constraint).valid


def test_each_attempt_has_a_seed_of_its_own():
    model, seeds = scripted([ODD, ODD, EVEN]), []
    start = model.backend.start
    model.backend.start = lambda turn, queue: (seeds.append(turn.options.sampling["seed"]), start(turn, queue))
    model.chat().send("?", schema=Even, seed=(1 << 64) - 1)
    assert len(set(seeds)) == 3 and seeds[0] == (1 << 64) - 1


def test_regenerate_complete_and_a_begun_answer_retry_too():
    chat = scripted(["Hi", ODD, EVEN]).chat()
    chat.send("?")
    assert chat.regenerate(schema=Even).text == EVEN and len(chat.messages) == 2
    assert scripted([ODD, EVEN]).complete("Socks: ", schema=Even).text == EVEN
    assert scripted(["No", PROSE]).complete("Socks: ", schema=Even, use_grammar=False).text == EVEN
    begun = [{"role": "user", "content": "?"}, {"role": "assistant", "content": '{"n": '}]
    chat = scripted(["3}", "4}"]).chat(messages=begun)
    assert chat.send(schema=Even).value.n == 4 and chat.messages[-1].text == EVEN


def test_a_retry_that_has_no_room_reports_the_failure():
    size = scripted([]).chat().count_tokens("?", schema=Even)
    with pytest.raises(rabbet.InvalidOutput, match=r"odd.*no room"):
        scripted([ODD, EVEN], context=size + 30).chat().send("?", schema=Even)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_a_strict_call_is_validated_and_earlier_rounds_survive_its_retry(ask):
    def look() -> str:
        return "Two."

    parameters = {"type": "object", "properties": {"code": PICKY}, "required": ["code"]}
    ship = {"type": "function", "function": {"name": "ship", "strict": True, "parameters": parameters}}
    model = scripted(["Wait." + call("look"), "Oops." + call("ship", code="ab"), call("ship", code="cd")])
    start = model.backend.start
    lax = {"type": "object", "properties": {"code": {"type": "string"}}}  # a decoder that enforces less than all
    model.backend.start = lambda turn, queue: start(
        replace(turn, tools=(turn.tools[0], replace(turn.tools[1], parameters=lax))), queue
    )
    prompts, chat = recording_prompts(model), model.chat(tools=[look, ship])
    reply = ask(chat)
    assert [each.arguments for each in reply.tool_calls] == [{"code": "cd"}] and reply.text == "Wait."
    assert "the call of ship does not fit the schema at /code" in prompts[2] and len(chat.messages) == 4


@pytest.mark.parametrize(
    "options",
    [
        *({"max_retries": count} for count in (-1, 1.5, math.nan, True, "2", 101)),
        {"fallback": "ignore"},
        {"use_grammar": "no"},
        {"regex": 1},
        {"grammar": b"root"},
        {"schema": COUNT, "regex": "a"},
        {"grammar": 'root ::= "a"', "regex": "a"},
        {"regex": "a", "use_grammar": False},
        {"close_on_length": True},
        {"schema": COUNT, "use_grammar": False, "close_on_length": True},
    ],
)
def test_options_that_make_no_sense_are_refused(options):
    for send in (scripted([]).chat().stream, scripted([]).complete):
        with pytest.raises(rabbet.InvalidRequest) as caught:
            send("?", **options)
        assert caught.value.field == list(options)[-1]


@pytest.mark.parametrize(("text", "use_grammar"), [(EVEN, True), (PROSE, False)])
def test_a_stream_gives_values_and_a_reply_confidence(text, use_grammar):
    stream = scripted([text]).chat().stream("?", schema=COUNT, use_grammar=use_grammar, logprobs=True)
    updates = [(event.path, event.value) for event in stream if isinstance(event, rabbet.ValueUpdate)]
    assert updates == [("/n", 4), ("", {"n": 4})]
    assert stream.reply.confidence == pytest.approx({"/n": 1, "": 1})


def test_confidence_is_low_where_the_grammar_overruled_the_model():
    schema = {**COUNT, "properties": {"n": {"type": "integer"}, "b": {"const": 1}}, "required": ["n", "b"]}
    confidence = scripted(['{"n": 4, "b": 2}']).chat().send("?", schema=schema, logprobs=True).confidence
    assert confidence["/n"] > 0.99 and confidence["/b"] < 0.01


def post(replies, schema=COUNT, **fields):
    shape = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}} if schema else {}
    body = {"messages": [{"role": "user", "content": "?"}], **shape, **fields}
    response = client_of(scripted(replies)).post("/v1/chat/completions", json=body)
    if "event-stream" not in response.headers["content-type"]:
        last = response.json()
        return [choice["message"]["content"] for choice in last.get("choices", ())], last
    chunks = [json.loads(line[6:]) for line in response.text.split("\n\n") if line.startswith("data: {")]
    pieces = (choice["delta"].get("content") for chunk in chunks for choice in chunk.get("choices", ()))
    return list(filter(None, pieces)), chunks[-1]


@pytest.mark.parametrize("stream", [False, True])
def test_the_policy_over_http(stream):
    assert post(["No.", PROSE], use_grammar=False, stream=stream)[0] == [EVEN]
    pieces, last = post(["No.", "Never."], use_grammar=False, max_retries=1, stream=stream)
    assert (pieces, last["error"]["code"], last["error"]["text"]) == ([], "invalid_output", "Never.")
    pieces, last = post(["No."], use_grammar=False, fallback="raw", stream=stream)
    [choice] = last["choices"]
    assert ("".join(pieces), choice["valid"]) == ("No.", False) and "not JSON" in choice["problem"]
    assert "".join(post(["42 socks"], None, regex=r"\d\d", grammar="", stream=stream)[0]) == "42"
    assert "".join(post(["no"], None, grammar='root ::= "yes"', stream=stream)[0]) == "yes"
    _, last = post(['"' + "a" * 50], {"type": "string"}, close_on_length=True, max_tokens=9, stream=stream)
    assert last["choices"][0]["closed"]
    assert post([], fallback="never", stream=stream)[1]["error"]["param"] == "fallback"


def test_over_http_a_reply_that_a_guard_could_fail_is_held_back():
    unique = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    assert "".join(post(["[1, 2]", "[3]"], unique, stop="2", stream=True)[0]) == "[3]"


def test_text_that_streams_as_it_comes_is_never_retried():
    pieces, last = post([EVEN, EVEN], stop="4", stream=True)
    assert "".join(pieces) == '{"n": ' and last["error"]["code"] == "invalid_output"


def test_a_reader_who_cannot_take_text_back_gets_only_the_attempt_that_counts():
    events = list(scripted([ODD, EVEN]).chat().stream("?", schema=Even).append_only())
    assert "".join(event.text for event in events if isinstance(event, rabbet.TextDelta)) == EVEN


def test_the_flags_of_run(monkeypatch, tmp_path):
    def run(reply, *flags):
        monkeypatch.setattr(ModelFlags, "load", lambda _: scripted([reply]))
        return CliRunner().invoke(app, ["run", "fake", "?", *map(str, flags)])

    monkeypatch.setattr("rabbet._cli.terminal.piped_text", str)
    (grammar := tmp_path / "g.gbnf").write_bytes('root ::= "oui" | word\r\nword ::= "né"\r\n'.encode("utf-8-sig"))
    (schema := tmp_path / "s.json").write_text('{"type": "string"}')
    assert run("né", "--grammar", grammar).stdout == "né\n"
    assert run("42 socks", "--regex", r"\d\d", "--fallback", "raw").stdout == "42\n"
    closed = run('"' + "a" * 50, "--schema", schema, "--close-on-length", "--max-tokens", 9)
    assert json.loads(closed.stdout).startswith("aaa") and "Cut short" in closed.stderr
    assert "--max-retries" in str(run("", "--max-retries", -1).exception)
    assert "cannot read the grammar" in str(run("", "--grammar", tmp_path / "gone").exception)
