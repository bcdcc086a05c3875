import asyncio
import gc
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.fakes import runtime_of

import rabbet
from rabbet import Channel, ChannelDelta, Finish, TextDelta
from rabbet.testing import noise, scripted

RECORD = {
    "type": "object",
    "properties": {"approved_by_manager": {"type": "boolean"}, "kind_of_request": {"enum": ["holiday", "training"]}},
    "required": ["approved_by_manager", "kind_of_request"],
    "additionalProperties": False,
}
ANSWER = '{"approved_by_manager": true, "kind_of_request": "training"}'
THINK = Channel("reasoning", "<think>", "</think>")


def history(chat):
    return [(message.role, message.text) for message in chat.messages]


def test_a_chat_keeps_its_history_and_reads_it_once():
    chat = scripted(["Hello!", "Bye!"]).chat(system="Be kind.")
    first, second = chat.send("Hi"), chat.send("Go")
    assert [text for _, text in history(chat)] == ["Be kind.", "Hi", "Hello!", "Go", "Bye!"]
    assert second.new_messages == tuple(chat.messages[-2:])
    assert second.usage.cached_tokens >= first.usage.prompt_tokens + len("Hello!")


def test_a_reply_is_its_stream_folded_up():
    stream = scripted(["<think>Hm 🦉</think>Yes."]).chat(channels=[THINK]).stream("?")
    *deltas, finish = stream
    reply = stream.reply
    assert reply.text == "".join(event.text for event in deltas if isinstance(event, TextDelta)) == "Yes."
    assert reply.reasoning == "".join(event.text for event in deltas if isinstance(event, ChannelDelta)) == "Hm 🦉"
    assert finish == Finish("stop", reply.usage)


def test_async_callers_get_the_same():
    async def converse(chat):
        async with chat.stream("?") as stream:
            events = [event async for event in stream]
        return events[0], stream.reply.text, (await chat.asend("?", schema=RECORD)).value

    assert asyncio.run(converse(scripted(["Hi", ANSWER]).chat())) == (TextDelta("H"), "Hi", json.loads(ANSWER))


def test_the_rest_of_a_key_costs_no_pass():
    model = scripted([ANSWER])
    reply = model.chat().send("?", schema=RECORD)
    assert reply.text == ANSWER
    assert reply.usage.forced_tokens == sum(map(len, ['pproved_by_manager":', 'kind_of_request":']))
    assert len(runtime_of(model).batches) <= 8


def test_the_answer_is_as_the_model_laid_it_out_and_nothing_follows_it():
    text = '{"kind_of_request":"training",\n"approved_by_manager":true}'
    assert scripted([text + " Hope this helps!"]).chat().send("?", schema=RECORD).text == text


def test_forced_tokens_have_the_model_s_own_logprobs():
    reply = noise().chat().send("?", schema=RECORD, logprobs=2)
    written = b"".join(entry.bytes for entry in reply.logprobs)
    assert json.loads(written[written.index(b"{") :]).keys() == reply.value.keys()
    assert all(-15 < entry.logprob <= entry.top[0].logprob < -1 and len(entry.top) == 2 for entry in reply.logprobs)


@pytest.mark.parametrize("logprobs", [None, True])
@pytest.mark.parametrize("limit", [1, 24, 25, 26, len(ANSWER) - 1, len(ANSWER)])
def test_a_cut_record_says_so_and_has_no_value(limit, logprobs):
    reply = scripted([ANSWER]).chat().send("?", schema=RECORD, max_tokens=limit, logprobs=logprobs)
    whole = limit == len(ANSWER)
    assert (reply.text, reply.usage.completion_tokens) == (ANSWER[:limit], limit)
    assert (reply.finish_reason, reply.valid) == ("stop" if whole else "length", whole)


@pytest.mark.parametrize("channel", [THINK, Channel("reasoning", "<|im_start|>", "\n<|bos|>!")])
def test_channels_come_before_a_structured_answer(channel):
    model = scripted([f'{channel.opener}So {{\n{channel.closer}\n\n"<think>"'])
    reply = model.chat(channels=[channel]).send("?", schema={"type": "string"})
    assert (reply.reasoning, reply.text) == ("So {\n", '"<think>"')


def test_the_schema_is_shown_unless_declined_and_stays_out_of_the_history():
    shown, hidden = (scripted([ANSWER]).chat() for _ in range(2))
    with_schema = shown.send("?", schema=RECORD).usage.prompt_tokens
    without = hidden.send("?", schema=RECORD, include_schema_in_prompt=False).usage.prompt_tokens
    assert with_schema > without + len(json.dumps(RECORD))
    assert shown.messages == hidden.messages


def test_a_stop_string_ends_the_work():
    reply = scripted(["Go END " + "on " * 100]).chat().send("?", stop="END")
    assert (reply.text, reply.finish_reason, reply.usage.completion_tokens) == ("Go ", "stop", 6)


def test_cancel_leaves_the_chat_as_it_was():
    chat = scripted(["long " * 50, "Next."]).chat()
    stream = chat.stream("One")
    next(stream)
    with pytest.raises(rabbet.InvalidRequest, match="still writing"):
        chat.send("Too soon")
    stream.cancel()
    chat.send("Two")
    assert (stream.reply.text, stream.reply.finish_reason) == ("l", "cancelled")
    assert history(chat) == [("user", "Two"), ("assistant", "Next.")]


def test_dropping_a_stream_cancels_it():
    model = noise(context=1 << 20)
    chat = model.chat()
    endless = dict.fromkeys(runtime_of(model).vocabulary.ends, -100)
    for _ in chat.stream("One", logit_bias=endless):
        break
    chat.send("Two", max_tokens=3)
    assert len(chat.messages) == 2
    assert not model.backend._engine.scheduler.running


def test_threads_share_a_model():
    model = noise()
    words = ["alpha", "bravo", "charlie", "delta"] * 5

    def echo(word):
        return model.chat().send(word, schema={"enum": [word + "1", word + "2"]}).value[:-1]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(echo, words)) == words


def test_a_dropped_model_ends_its_thread():
    before = set(threading.enumerate())
    noise().chat().send("?", max_tokens=1)
    gc.collect()
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 1.5},
        {"max_tokens": 0},
        {"max_tokens": True},
        {"seed": "1"},
        {"logprobs": 21},
        {"logit_bias": {10**6: 1}},
        {"logit_bias": {None: 1}},
        {"logit_bias": [1]},
        {"stop": [1]},
        {"stop": 1},
        {"include_schema_in_prompt": "no"},
    ],
)
def test_a_bad_option_is_named(options):
    chat = scripted([]).chat()
    with pytest.raises(rabbet.InvalidRequest) as caught:
        chat.send("?", **options)
    assert [caught.value.field] == list(options)
    assert chat.messages == []


def test_an_unknown_option_is_a_type_error():
    with pytest.raises(TypeError, match="temprature"):
        scripted([]).chat().send("?", temprature=0)


def test_a_prompt_beyond_the_context_gives_both_numbers():
    chat = scripted([], context=512).chat()
    with pytest.raises(rabbet.ContextOverflow) as caught:
        chat.send("x" * 700)
    assert (caught.value.prompt_tokens, caught.value.context) == (719, 512)
    with pytest.raises(rabbet.ContextOverflow, match="about 500000 tokens"):
        chat.send("x" * 2_000_000)


def test_a_forked_process_is_told_to_load_its_own_model():
    script = "import os, rabbet; m = rabbet.testing.noise(); os.wait() if os.fork() else m.chat().send('?')"
    assert "before a fork" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr


def test_an_opener_that_json_could_begin_with_is_refused():
    with pytest.raises(rabbet.InvalidRequest, match="start of the JSON"):
        scripted([]).chat(channels=[Channel("aside", "[", "]")]).send("?", schema=list[int])
