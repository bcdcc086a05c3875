import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.fakes import evaluated

import rabbet
from rabbet._chat import storage
from rabbet.testing import scripted
from rabbet.testing._models import CHATML

FORMATS = Path(__file__).parents[1] / "formats"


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


@pytest.mark.parametrize("writer", ["another installation", "a checksum that anyone can compute"])
def test_state_that_this_installation_did_not_write_is_never_restored(saved, writer, tmp_path, monkeypatch):
    chat, path = saved
    if writer == "another installation":
        monkeypatch.setenv("RABBET_HOME", str(tmp_path / "other"))
    else:
        messages, fingerprint, _, state = path.read_bytes().split(b"\n", 3)
        path.write_bytes(b"\n".join([messages, fingerprint, hashlib.sha256(state).hexdigest().encode(), state]))
    loaded = scripted(["Bye"]).load_chat(path)
    assert loaded.messages == chat.messages and loaded.send("Go").usage.cached_tokens == 0


def test_the_key_is_private_and_a_chat_is_saved_without_one(saved, tmp_path, monkeypatch):
    chat, path = saved
    monkeypatch.setenv("RABBET_HOME", str(tmp_path / "home"))
    chat.save(path)
    assert [file.stat().st_mode & 0o777 for file in (tmp_path / "home").iterdir()] == [0o600]
    monkeypatch.setenv("RABBET_HOME", str(path / "no folder"))
    chat.save(path)
    assert json.loads(path.read_text())["messages"] == chat.to_openai()


@pytest.mark.parametrize("content", [b"my notes\n", b'{"name": "Ada"}', b"\n", b"GGUF" + bytes(99)])
def test_saving_replaces_no_other_kind_of_file(saved, content):
    chat, path = saved
    path.write_bytes(content)
    with pytest.raises(rabbet.InvalidRequest, match="not a saved chat"):
        chat.save(path)
    assert path.read_bytes() == content


@pytest.mark.parametrize("content", [b"", b'{"rabbet_chat": 1, "mess'])
def test_saving_replaces_an_empty_file_or_a_damaged_chat(saved, content):
    chat, path = saved
    path.write_bytes(content)
    chat.save(path)
    assert scripted([]).load_chat(path).messages == chat.messages


def test_what_a_killed_save_left_is_deleted_by_the_next(tmp_path):
    code = "import os, sys, rabbet.testing as t; os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
    code += "t.scripted([]).chat().save(sys.argv[1])"
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "killed"]).returncode == -signal.SIGKILL
    assert len(list(tmp_path.iterdir())) == 1
    scripted([]).chat().save(tmp_path / "next")
    assert list(tmp_path.iterdir()) == [tmp_path / "next"]


def test_a_save_that_was_killed_before_or_after_writing_leaves_nothing_for_good(tmp_path):
    for name in ("old", "new"):
        (tmp_path / f".{name}.rabbet-saving").mkdir()
    os.utime(tmp_path / ".old.rabbet-saving", (0, 0))
    scripted([]).chat().save(tmp_path / "next")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".new.rabbet-saving", "next"]


def test_a_save_that_is_under_way_is_left_alone(tmp_path, monkeypatch):
    chat, other = scripted([]).chat(), threading.Thread(target=lambda: chat.save(tmp_path / "other"))

    def save_meanwhile(_):
        monkeypatch.undo()
        storage._sweep.cache_clear()
        other.start(), other.join()

    monkeypatch.setattr("os.fsync", save_meanwhile)
    chat.save(tmp_path / "slow")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "slow"]


def test_a_saved_chat_keeps_its_salt(tmp_path):
    chat = scripted(["Hi"]).chat(system="s" * 600, cache_salt="ada")
    chat.send("Hello")
    chat.save(tmp_path / "chat")
    model = scripted(["ok"] * 2)
    loaded = model.load_chat(tmp_path / "chat")
    assert model.chat(system="s" * 600).send("Hello").usage.cached_tokens == 0
    assert evaluated(loaded.send("Go")) < 30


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
