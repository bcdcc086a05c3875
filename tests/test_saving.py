import json
from pathlib import Path

import pytest
from fakes import evaluated

import rabbet
from rabbet.testing import scripted
from rabbet.testing._models import CHATML

FORMATS = Path(__file__).parent / "formats"


@pytest.fixture
def saved(tmp_path):
    chat = scripted(["<n>é\ud83d</n>Hi"]).chat(
        system="s" * 600, channels=[rabbet.Channel("n", "<n>", "</n>", in_prompt=True)]
    )
    chat.send("Hello\n🦉")
    chat.save(tmp_path / "chat")
    return chat, tmp_path / "chat"


def test_a_saved_chat_resumes_without_rereading(saved):
    chat, path = saved
    loaded = scripted(["<n>more</n>"]).load_chat(path)
    assert loaded.messages == chat.messages
    reply = loaded.send("Go")
    assert reply.channels == {"n": "more"} and evaluated(reply) < 30


def test_a_real_model_resumes_with_the_same_words(model, smollm, tmp_path):
    chat = model.chat(system="The password is heron. " * 8)
    chat.send("Hello", max_tokens=5, temperature=0)
    chat.save(tmp_path / "chat")
    expected = chat.send("The password?", max_tokens=8, temperature=0)
    for cache_type, warm in [("f16", True), ("q8_0", False)]:
        with rabbet.load(smollm, context=256, cache_type=cache_type) as fresh:
            reply = fresh.load_chat(tmp_path / "chat").send("The password?", max_tokens=8, temperature=0)
        assert reply.usage.cached_tokens == expected.usage.cached_tokens * warm
        assert reply.text == expected.text or not warm


def test_declining_the_cache_leaves_plain_json(saved):
    chat, path = saved
    chat.save(path, cache=False)
    assert json.loads(path.read_text())["messages"] == chat.to_openai()


@pytest.mark.parametrize("place", [1, 40, 120, 3000, -1])
@pytest.mark.parametrize("damage", ["cut", "flip"])
def test_damaged_cache_state_costs_only_the_reread(saved, place, damage):
    chat, path = saved
    data = bytearray(path.read_bytes())
    index = data.index(b"\n") + place if place > 0 else len(data) - 1
    data[index] ^= 1
    path.write_bytes(data[:index] if damage == "cut" else data)
    loaded = scripted(["Bye"]).load_chat(path)
    assert loaded.messages == chat.messages and loaded.send("Go").usage.cached_tokens == 0


def test_a_file_holds_nothing_of_another_chat(tmp_path):
    model = scripted(["ok"] * 2)
    private, public = model.chat(system="Shared."), model.chat(system="Shared.")
    private.send("Z" * 50), public.send("Hi")
    public.save(tmp_path / "chat")
    assert b"Z\0\0\0" not in (tmp_path / "chat").read_bytes().replace(b"Z\0\0\0", b"", 1)  # one position is 90 too


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    chat, path = saved
    before = path.read_bytes()

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(rabbet.InvalidRequest, match="No space left"):
        chat.save(path, cache=False)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_chat_can_be_saved_after_its_model_is_closed(tmp_path):
    with scripted(["Hi"]) as model:
        chat = model.chat()
        chat.send("Hello")
    chat.save(tmp_path / "chat")
    assert scripted([]).load_chat(tmp_path / "chat").messages == chat.messages


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "not a saved chat"),
        (b"[1]", "not a saved chat"),
        (b'{"rabbet_chat": 99}', "newer"),
    ],
)
def test_a_file_that_is_no_chat_is_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "chat").write_bytes(content)
    with pytest.raises(rabbet.InvalidRequest, match=cause):
        scripted([]).load_chat(tmp_path / "chat")


@pytest.mark.parametrize("edit", [lambda text: text, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_format_1_opens_whole(tmp_path, edit):
    original = (FORMATS / "chat-1.json").read_text()
    (tmp_path / "old").write_bytes(edit(original).encode())
    chat = scripted([]).load_chat(tmp_path / "old")
    chat.save(tmp_path / "new", cache=False)
    assert json.loads((tmp_path / "new").read_text()) == json.loads(original)
    assert chat.messages[1].images[0].media_type == "image/gif"


def test_the_cache_is_saved_for_the_options_last_used_and_while_a_reply_is_written(tmp_path):
    template = "{{ mood }}" + CHATML
    options = {"template_variables": {"mood": "calm"}}
    chat = scripted(["Hi", "long " * 2000], chat_template=template).chat(system="s" * 600)
    chat.send("Hello", **options)
    with chat.stream("More", **options) as stream:
        next(stream)
        chat.save(tmp_path / "chat")
    assert evaluated(scripted([""], chat_template=template).load_chat(tmp_path / "chat").send("Go", **options)) < 30


@pytest.mark.parametrize("path", ["~nobody-at-all/chat", "a\0b", "."])
def test_a_path_that_cannot_hold_a_chat_is_named(saved, path):
    with pytest.raises(rabbet.InvalidRequest, match="cannot save"):
        saved[0].save(path)


def test_a_chat_saved_while_a_call_waits_goes_on_from_its_cache(tmp_path):
    def tide(port: str):
        return f"4 m at {port}"

    call = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'
    chat = scripted([call]).chat(system="s" * 600, tools=[tide])
    chat.send("Tide?", max_tool_rounds=0)
    chat.save(tmp_path / "chat")
    asked = []
    loaded = scripted(["4 m."]).load_chat(tmp_path / "chat", tools=[tide], approve=lambda c: not asked.append(c))
    reply = loaded.send()
    assert [message.text for message in reply.new_messages] == ["4 m at Brest", "4 m."]
    assert tuple(asked) == chat.messages[-1].tool_calls and evaluated(reply) < 100
