import pytest
from support.fakes import evaluated, recording_prompts, runtime_of

import rabbet
from rabbet.testing import noise, scripted


def converse(overflow, turns=30):
    model = scripted([f"answer {index:02}" for index in range(turns)], context=512)
    prompts = recording_prompts(model)
    chat = model.chat(system="Be brief.", overflow=overflow)
    return chat, prompts, [chat.send(f"question {index:02}", max_tokens=20) for index in range(turns)]


def test_overflow_is_an_error_by_default():
    with pytest.raises(rabbet.ContextOverflow, match=r"\d+ tokens.*512"):
        converse("error")


def test_whole_old_turns_go_and_are_reported():
    chat, prompts, replies = converse("drop_turns")
    dropped = replies[-1].dropped
    assert not replies[0].dropped and len(chat.messages) == 61
    assert dropped.messages == tuple(chat.messages[1 : 1 + len(dropped.messages)])
    assert dropped.messages[-1].role == "assistant" and dropped.tokens == sum(len(m.text) for m in dropped.messages)
    assert [m.text in prompts[-1] for m in chat.messages[:-1]] == [
        m not in dropped.messages for m in chat.messages[:-1]
    ]


@pytest.mark.parametrize("overflow", ["drop_turns", "slide"])
def test_a_full_chat_is_not_reread_at_every_turn(overflow):
    _, prompts, replies = converse(overflow)
    assert all(reply.usage.prompt_tokens <= 384 and reply.finish_reason == "stop" for reply in replies)
    assert all(prompt.startswith("‹<|im_start|>›system\nBe brief.") for prompt in prompts)
    assert replies[-1].dropped.tokens and sum(evaluated(reply) > 40 for reply in replies[1:]) <= 8


@pytest.mark.parametrize("context", range(200, 400, 23))
def test_calls_stay_with_their_results(context):
    def turn(n):
        call = {"id": f"c{n}", "function": {"name": "f", "arguments": "{}"}}
        return [
            {"role": "user", "content": f"ask {n}"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "user", "content": "hurry up, please, I do not have all day"},
            {"role": "tool", "tool_call_id": f"c{n}", "content": f"result {n}"},
            {"role": "assistant", "content": "done"},
        ]

    history = [message for n in range(9) for message in turn(n)]
    dropped = scripted(["ok"], context=context).chat(messages=history, overflow="drop_turns").send("?").dropped
    assert dropped.messages and len(dropped.messages) % 5 == 0


def test_a_turn_that_cannot_fit_alone_is_still_an_error():
    with pytest.raises(rabbet.ContextOverflow):
        scripted([], context=512).chat(overflow="drop_turns").send("x" * 700)
    with pytest.raises(rabbet.InvalidRequest, match="no room to slide"):
        scripted([], context=512).chat(system="x" * 300, overflow="slide").send("?")


def test_a_window_slides_while_the_reply_is_written():
    model = noise(context=128)
    letters = dict.fromkeys(range(97, 123), 100)
    reply = model.chat(system="Head.", overflow="slide").send("?", max_tokens=500, logit_bias=letters)
    assert (len(reply.text), reply.finish_reason) == (500, "length")
    assert 0 < reply.usage.prompt_tokens + 500 - reply.dropped.tokens <= 128
    assert bytes(max(runtime_of(model)._slots.values(), key=len)[1:13]) == b"system\nHead."


def test_the_schema_counts_towards_what_a_turn_takes():
    chat = scripted(["1"] * 30, context=1024).chat(overflow="drop_turns")
    sizes = [chat.send("?", schema=int).usage.prompt_tokens for _ in range(30)]
    assert min(sizes[10:]) > 1024 * 0.4


def test_a_sliding_chat_has_no_longest_history():
    history = [{"role": role, "content": "x" * 1000} for role in ["user", "assistant"] * 600]
    reply = scripted(["ok"], context=2048).chat(messages=history, overflow="slide").send("?")
    assert reply.usage.prompt_tokens > 1000 and reply.dropped.tokens > 1_190_000
