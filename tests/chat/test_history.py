"""A chat's life."""

import pytest
from support.fakes import recording_prompts, runtime_of

import rabbet
from rabbet.testing import scripted

CALL = {"id": "call_x-1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}


def texts(chat):
    return [message.text for message in chat.messages]


def test_history_comes_in_and_goes_out_as_openai_dicts():
    history = [
        {"role": "developer", "content": "Use metric."},
        {"role": "user", "content": "Tide?", "name": "ada"},
        {"role": "assistant", "content": "", "reasoning_content": "Check.", "tool_calls": [CALL]},
        {"role": "tool", "content": "4 m", "tool_call_id": "call_x-1"},
        {"role": "assistant", "content": "4 m.", "channels": {"notes": "Done"}},
    ]
    assert scripted([]).chat(messages=history).to_openai() == history


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"content": None, "tool_calls": [CALL]}, {"content": "", "tool_calls": [CALL]}),
        ({"tool_calls": [CALL]}, {"content": "", "tool_calls": [CALL]}),
        ({"reasoning": "Check tide."}, {"reasoning_content": "Check tide."}),
        ({"content": [{"type": "text", "text": "4 m"}]}, {"content": "4 m"}),
    ],
)
def test_spellings_of_one_message_are_the_same_message(one, other):
    first, second = (scripted([]).chat(messages=[{"role": "assistant", **fields}]).messages for fields in (one, other))
    assert first == second


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"content": 4}, "content"),
        ({"content": [{"type": "input_audio"}]}, "content[0]"),
        ({"content": [{"type": "image_url", "image_url": {"url": "photo.png"}}]}, "content[0]"),
        ({"name": 4}, "name"),
        ({"tool_calls": [{"id": "a"}]}, "tool_calls[0]"),
        (
            {"tool_calls": [{"id": "a", "function": {"name": "f", "arguments": {1}}}]},
            "tool_calls[0].function.arguments",
        ),
    ],
)
def test_a_bad_message_is_refused_by_its_place(fields, field):
    with pytest.raises(rabbet.InvalidRequest) as caught:
        scripted([]).chat(messages=[{"role": "assistant", **fields}])
    assert caught.value.field == f"messages[0].{field}"


def test_fork_undo_reset_and_regenerate():
    chat = scripted(["A", "B", "C", "D"]).chat(system="S")
    chat.send("1")
    fork = chat.fork()
    chat.send("2"), fork.send("3")
    assert chat.regenerate().new_messages == (rabbet.Message("assistant", "D"),)
    assert (texts(chat), texts(fork)) == (["S", "1", "A", "2", "D"], ["S", "1", "A", "3", "C"])
    assert [message.text for message in chat.undo()] == ["2", "D"]
    fork.reset()
    assert (texts(chat), texts(fork), fork.undo(), texts(fork)) == (["S", "1", "A"], ["S"], [], ["S"])


def test_a_failed_regeneration_keeps_the_old_reply():
    chat = scripted(["A"]).chat()
    chat.send("1")
    with pytest.raises(rabbet.BackendError):
        chat.regenerate()
    assert texts(chat) == ["1", "A"]


def test_count_tokens_foretells_the_prompt():
    chat = scripted(["1"]).chat(system="S")
    count = chat.count_tokens("Hello", schema=int)
    assert chat.send("Hello", schema=int).usage.prompt_tokens == count > chat.fork().count_tokens() - 10


def test_a_final_assistant_message_is_continued():
    model = scripted(['ris"}'])
    prompts = recording_prompts(model)
    chat = model.chat(messages=[{"role": "user", "content": "?"}, {"role": "assistant", "content": '{"city": "Pa'}])
    reply = chat.send(schema={"properties": {"city": {"type": "string"}}})
    assert prompts[0].endswith('assistant\n{"city": "Pa')
    assert (reply.text, reply.value, texts(chat)) == ('ris"}', {"city": "Paris"}, ["?", '{"city": "Paris"}'])
    with pytest.raises(rabbet.InvalidRequest, match="begins so"):
        chat.send(schema=int)


@pytest.mark.parametrize("in_prompt", [False, True])
def test_a_channel_goes_back_into_the_prompt_only_if_it_says_so(in_prompt):
    model = scripted(["<n>secret</n>Hi", "Bye"])
    prompts = recording_prompts(model)
    chat = model.chat(channels=[rabbet.Channel("notes", "<n>", "</n>", in_prompt=in_prompt)])
    chat.send("1"), chat.send("2")
    assert chat.messages[1].channels == {"notes": "secret"}
    assert ("assistant\n<n>secret</n>Hi" if in_prompt else "assistant\nHi") in prompts[1]


@pytest.mark.parametrize("keep_partial", [False, True])
@pytest.mark.parametrize("ending", ["cancel", "error"])
def test_a_partial_reply_stays_only_if_asked(keep_partial, ending):
    model = scripted(["abcdefgh"])
    runtime, chat = runtime_of(model), model.chat()
    decode = runtime.decode
    runtime.decode = lambda feeds: decode(feeds) if ending == "cancel" or len(runtime.batches) < 3 else 1 / 0
    stream = chat.stream("?", keep_partial=keep_partial)
    next(stream), next(stream), next(stream)
    if ending == "cancel":
        stream.cancel()
    else:
        with pytest.raises(rabbet.BackendError):
            next(stream)
    assert texts(chat) == ["?", "abc"] * keep_partial


def test_a_raw_completion_has_no_chat_formatting():
    model = scripted([" a time", "", ""])
    prompts = recording_prompts(model)
    assert model.complete("Once upon").text == " a time"
    model.complete("<|im_end|>"), model.complete("<|im_end|>", parse_special=True)
    assert prompts == ["Once upon", "<|im_end|>", "‹<|im_end|>›"]
