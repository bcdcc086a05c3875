import io
import os
import random
import re
import select
import subprocess
import sys

import PIL.Image
import pytest
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document
from rich.console import Console

import rabbet
from rabbet._cli.app import dispatch
from rabbet._cli.chat import screen
from rabbet._cli.chat.commands import COMMANDS
from rabbet._cli.chat.conversation import Conversation
from rabbet._cli.chat.repl import CommandCompleter
from rabbet._cli.chat.screen import Screen
from rabbet.testing._logits import scripted_logits
from rabbet.testing._models import CHATML, fake_model

NUMBER = '{"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}'
WIDTH, HEIGHT = 40, 10
STYLE = re.compile(r"\x1b\[[\d;]*m")
ERASE_ROW = "\x1b[A\x1b[2K"


@pytest.fixture
def piped(monkeypatch, capsys, tmp_path):
    """Runs the command on piped lines, and gives its status, output and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(lines, replies, *flags, context=4096):
        model = replies if isinstance(replies, rabbet.Model) else rabbet.testing.scripted(replies, context=context)
        monkeypatch.setattr(rabbet, "load", lambda *_, **__: model)
        data = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        with model:
            return dispatch(["chat", "MODEL", *flags]) or 0, *capsys.readouterr()

    return run


def saved(path="chat"):
    return [message.text for message in rabbet.testing.scripted([]).load_chat(path).messages]


def errors(stderr):
    return [line for line in stderr.splitlines() if line.startswith("rabbet: ")]


def test_a_pipe_gets_the_replies_alone_and_as_written(piped):
    lines = "Hi\r\n\r\n/etc/hosts?\r\n /undo\r\n/save chat\r\n/quit\r\nUnread".encode("utf-8-sig")
    status, output, _ = piped(lines, ["**One** <b>", "Two", "Three"], "--system", "Be brief.")
    assert (status, output) == (0, "**One** <b>\nTwo\nThree\n")
    assert saved() == ["Be brief.", "Hi", "**One** <b>", "/etc/hosts?", "Two", " /undo", "Three"]


def test_reasoning_stays_out_of_a_pipe(capsys):
    model = rabbet.testing.scripted(["<aside>Hmm.</aside>Yes."])
    conversation = Conversation(model, Screen(), {})
    conversation.chat = model.chat(channels=[rabbet.Channel("reasoning", "<aside>", "</aside>")])
    conversation.send("Well?")
    output, stderr = capsys.readouterr()
    assert output == "Yes.\n" and stderr.startswith("Hmm.\n")


def test_undo_retry_reset_save_and_load(piped):
    lines = ["a", "b", "/undo", "c", "/retry", "/save 'my chat'", "/reset", "d", "/save other"]
    assert piped([*lines, "/load my chat", "e", "/save"], ["A", "B", "C", "C2", "D", "E"], "--system", "S")[0] == 0
    assert saved("other") == ["S", "d", "D"]
    assert saved("my chat") == ["S", "a", "A", "c", "C2", "e", "E"]


def test_the_system_message_is_set_shown_and_removed(piped):
    lines = ["Hi", "/system Be  brief.", "/system", "/save one", '/system ""', "/save none", "/exit", "Unread"]
    status, _, stderr = piped(lines, ["A"], "--system", "Old")
    assert status == 0 and "Be  brief.\n" in stderr
    assert (saved("one"), saved("none")) == (["Be  brief.", "Hi", "A"], ["Hi", "A"])


def test_options_are_set_unset_and_saved(piped):
    lines = ["?", "/set max-tokens=3", "?", "/save chat", "/set max_tokens", "/set stop 5", "?", "/set thinking off"]
    status, output, stderr = piped([*lines, "/set"], ["123456"] * 3, "--max-tokens", "2")
    assert (status, output.split()) == (0, ["12", "123", "1234"])
    assert stderr.endswith('stop ["5"]\nthinking false\n')
    assert piped(["/load chat", "?"], ["123456"])[1] == "123\n"
    assert piped(["/load chat", "?"], ["123456"], "--max-tokens", "1")[1] == "1\n"


def test_a_seed_repeats_a_chat_but_not_a_retry(piped, monkeypatch):
    seeds, restream = [], rabbet.Chat.stream_again
    monkeypatch.setattr(rabbet.Chat, "stream_again", lambda c, **kw: seeds.append(kw["seed"]) or restream(c, **kw))
    piped(["Hi", "/retry", "/retry"], ["A", "B", "C"], "--seed", "7")
    assert seeds == [8, 9]


def test_a_schema_holds_until_it_is_lifted(piped, tmp_path):
    (tmp_path / "flag.json").write_text('{"type": "boolean"}')
    lines = ["?", f"/schema {NUMBER}", "?", "/schema missing.json", "?", "/schema", "?"]
    _, output, _ = piped(lines, ["true!", '{"n":1}!', '{"n":2}!', "free!"], "--schema", "flag.json")
    assert output.splitlines() == ["true", '{"n":1}', '{"n":2}', "free!"]


def test_a_reply_that_is_cut_off_says_so(piped):
    assert "cut off" in piped(["?"], ["Too long"], "--max-tokens", "3")[2]
    status, _, stderr = piped([f"/schema {NUMBER}", "?"], ['{"n":1}'], "--max-tokens", "3")
    assert status == 1 and "no value" in errors(stderr)[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("/sav", "no command"),
        ("/undo", "nothing to undo"),
        ("/undo 2", "takes nothing"),
        ("/set temprature 1", "did you mean temperature"),
        ("/set temperature hot", "must be a number"),
        ("/set top_p 7", "not 7"),
        ("/retry", "no message"),
        ("/save", "needs the name"),
        ("/save notes.txt", "not a saved chat"),
        ("/save no/such/folder", "cannot save"),
        ("/save a\0b", "NUL"),
        ("/load ~nobody-at-all/chat", "home folder"),
        ("/load missing", "missing"),
        ("/load notes.txt", "not a saved chat"),
        ("/image notes.txt", "notes.txt"),
        ("/schema notes.txt", "no JSON Schema"),
        ('/schema {"type"', "not JSON"),
        ('/schema {"type": "text"}', "/type"),
        ("word " * 1000, "/reset"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_mistake_is_one_line_and_the_chat_goes_on(piped, tmp_path, line, cause):
    (tmp_path / "notes.txt").write_text("Keep me.")
    status, output, stderr = piped([line, "Hi", "/save chat"], ["Hello"])
    assert (status, output, len(stderr.splitlines())) == (1, "Hello\n", 3)
    assert cause in errors(stderr)[0]
    assert saved() == ["Hi", "Hello"] and (tmp_path / "notes.txt").read_text() == "Keep me."


def test_bad_flags_and_bad_bytes_end_the_chat(piped):
    for (status, output, stderr), cause in [
        (piped(["Hi"], ["Hello"], "--temperature", "-1"), "temperature"),
        (piped("Hi\nHo\n".encode("utf-16"), ["Hello"]), "UTF-8"),
    ]:
        [line] = stderr.splitlines()
        assert (status, output) == (1, "") and cause in line


def test_retry_sends_a_message_that_failed(piped):
    lines = ["a" * 100, "b" * 100, "/undo", "/retry", "/save chat"]
    _, _, stderr = piped(lines, ["A", "B"], context=200)
    assert len(errors(stderr)) == 1 and saved() == ["b" * 100, "B"]


def test_the_overflow_flag_holds_for_a_loaded_chat_too(piped):
    piped(["a" * 100, "/save chat"], ["A"])
    status, output, stderr = piped(["/load chat", "b" * 100], ["B"], "--overflow", "drop_turns", context=200)
    assert (status, output) == (0, "B\n") and "2 old messages left out" in stderr


def test_images_go_with_the_next_message_only(piped):
    PIL.Image.new("RGB", (8, 8), "red").save("a b.png")
    model = fake_model(scripted_logits(["Red.", "Yes."]), CHATML, context=4096, see=lambda image: [0])
    assert piped(["/image a b.png", r"/image a\ b.png", "What?", "Sure?", "/save chat"], model)[0] == 0
    assert [len(message.images) for message in rabbet.testing.noise().load_chat("chat").messages] == [2, 0, 0, 0]


def test_a_model_without_vision_says_how_to_go_on(piped):
    PIL.Image.new("RGB", (8, 8), "red").save("red.png")
    _, output, stderr = piped(["/image red.png", "What?", "/image", "/retry", "/save chat"], ["Nothing."])
    [error] = errors(stderr)
    assert "/image alone" in error and output == "Nothing.\n" and saved() == ["What?", "Nothing."]


def test_help_lists_every_command(piped):
    assert set(COMMANDS) <= set(piped(["/help"], [])[2].split())


def test_commands_and_paths_are_completed(tmp_path):
    def completions(text):
        return [found.text for found in CommandCompleter().get_completions(Document(text), CompleteEvent())]

    (tmp_path / "picture.png").touch()
    assert completions("/re") == ["/retry", "/reset"]
    assert completions(f"/image {tmp_path}/pic") == ["ture.png"]
    assert completions("") == completions(f"Look at {tmp_path}/pic") == []


def drawn(*parts, step=3, markdown=True):
    """What a terminal is sent for a reply. A part in a list is reasoning."""
    size = {"width": WIDTH, "height": HEIGHT}
    console = Console(file=io.StringIO(), force_terminal=True, color_system="standard", _environ={}, **size)
    renderer = screen.LiveRenderer(console, markdown=markdown)
    for part in parts:
        text = "".join(part)
        for start in range(0, len(text), step):
            renderer._due = 0  # a frame for every piece
            renderer.add(text[start : start + step], reasoning=isinstance(part, list))
    renderer.close()
    return console.file.getvalue()


def rows_left(sent):
    """What stays on the terminal and in its scrollback, where a row can no longer be erased."""
    rows, lowest = [], 0
    for erase, row in re.findall(f"({re.escape(ERASE_ROW)})|(.*)\n", STYLE.sub("", sent)):
        if erase:
            rows.pop()
        else:
            rows.append(row)
        lowest = max(lowest, len(rows))
        assert lowest - len(rows) < HEIGHT and len(row) <= WIDTH and row.isprintable()
    return rows


def test_markdown_is_rendered():
    reply = "# Title\n\nSome **bold** and `code`,\nthen more.\n\n- a\n- b\n\n```python\nif x:\n\n    y()\n```\nEnd"
    sent = drawn(reply)
    assert "\x1b[1mbold" in sent
    assert rows_left(sent) == [
        *["Title", "", "Some bold and code,", "then more.", "", " • a", " • b", ""],
        *["─── python", "if x:", "", "    y()", "───", "End"],
    ]


@pytest.mark.parametrize(
    "text",
    [
        "<tag>inside</tag> List<int> <!-- c -->",
        "<div>",
        "[red]a[/red] [/] :smile:",
        "[1]: http://example.com/a",
        "[a](http://example.com) ![b](c.png)",
        "&lt; &#27;[2J &#13;",
        r"C:\dir\.git \(x\)",
        "2*3*4 x**2+y**2 __init__",
        "| a |\n|---|\n| b | surplus |",
        "> " * 15 + "deep",
        "#",
    ],
)
def test_no_text_is_swallowed(text):
    assert rows_left(drawn(text)) == text.split("\n")


def test_a_list_keeps_its_numbers():
    assert [row.split() for row in rows_left(drawn("1990. one\n2005. two"))] == [["1990", "one"], ["2005", "two"]]


def test_the_model_cannot_send_escape_sequences():
    attack = "\x1b]0;x\x07\x9b2J\r"
    sent = drawn([attack], f"{attack}\n```{attack}\n{attack}")
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", STYLE.sub("", sent).replace(ERASE_ROW, ""))
    assert rows_left(sent)[0] == r"\x1b]0;x\x07\x9b2J"


def test_reasoning_is_dimmed_and_json_is_not_markdown():
    sent = drawn(["\nLet me *think*.\n\nYes.\n"], '\n\n{"a": "**b**"}', markdown=False)
    assert rows_left(sent) == ["Let me *think*.", "", "Yes.", "", '{"a": "**b**"}']
    assert "\x1b[2;3mLet me *think*." in sent and sent.endswith('{"a": "**b**"}\n')


@pytest.mark.parametrize("seed", range(12))
def test_a_reply_looks_the_same_however_it_arrives(seed):
    pieces = ["word " * 12, "\n", "\n", "\n\n", "- ", "1. ", "  ", "> ", "# ", "```", "**", "|a|b|\n|-|-|\n", "---"]
    text = "".join(random.Random(seed).choices(pieces, k=40))
    assert rows_left(drawn(text, step=7)) == rows_left(drawn(text, step=len(text)))


@pytest.mark.parametrize(("head", "line"), [("```\n", "x{}\n"), ("", "- x{}\n"), ("", "x{}\n\n"), ("", "x{}\n")])
def test_a_long_reply_appears_once_and_costs_in_proportion(monkeypatch, head, line):
    rendered, render = [], screen.markdown_rows
    monkeypatch.setattr(screen, "markdown_rows", lambda console, text: rendered.append(text) or render(console, text))
    rows = rows_left(drawn(head + "".join(map(line.format, range(100))), step=10))
    assert re.findall(r"x(\d+)", "\n".join(rows)) == [str(number) for number in range(100)]
    assert max(text.count("\n") for text in rendered[:-1]) <= HEIGHT


SLOW_MODEL = """
import time, rabbet, rabbet._cli.main, rabbet.testing._runtime as fake
decode = fake.FakeRuntime.decode
fake.FakeRuntime.decode = lambda *arguments: time.sleep(0.01) or decode(*arguments)
rabbet.load = lambda *_, **__: rabbet.testing.scripted(["Endless " * 3000, "**Short** one.", "Last one."])
rabbet._cli.main.main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_on_a_terminal(tmp_path):
    import termios

    def after(keys, *expected):
        os.write(ours, keys.encode())
        seen = b""
        # Bracketed paste is switched on when the editor is ready.
        while not re.search(".*".join(map(re.escape, expected)).encode(), seen, re.DOTALL):
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 1 << 16)

    ready = "\x1b[?2004h"
    ours, theirs = os.openpty()
    settings = termios.tcgetattr(theirs)
    environment = {**os.environ, "TERM": "xterm", "RABBET_HOME": str(tmp_path), "PROMPT_TOOLKIT_NO_CPR": "1"}
    command = [sys.executable, "-c", f"import os; os.login_tty(os.dup(0))\n{SLOW_MODEL}", "chat", "MODEL"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            after("", "/help", ready)
            after("Go on\r", "Endless Endless")
            after("\x03", "Cancelled", ready)
            after("\x1b[A!\r", "\x1b[1mShort", "in the context", ready)
            after("never sent\x03", ready)
            after("\x1b[200~one\rtwo\x1b[201~\x1b\rthree\r", "Last one.", "in the context", ready)
            after(f"/save {tmp_path}/chat\r", "Saved", ready)
            after("\x04", "\x1b[?2004l")
            assert process.wait(60) == 0 and termios.tcgetattr(theirs) == settings
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert saved(tmp_path / "chat") == ["Go on!", "**Short** one.", "one\ntwo\nthree", "Last one."]
    history = tmp_path / "chat-history"
    assert "+Go on!" in history.read_text() and history.stat().st_mode & 0o077 == 0
