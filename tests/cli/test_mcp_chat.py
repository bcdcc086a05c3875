import io
import json
import os
import re
import select
import subprocess
import sys

import pytest
from support.mcp_servers import SCRIPT, call, is_gone

import rabbet
from rabbet._cli.app import dispatch

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")


@pytest.fixture
def piped(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"a": {"command": SCRIPT[0], "args": SCRIPT[1:]}}}))

    def run(lines, replies, *flags):
        monkeypatch.setattr(rabbet, "load", lambda *_, **__: rabbet.testing.scripted(replies))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
        return dispatch(["chat", "MODEL", *flags]) or 0, *capsys.readouterr()

    return run


def test_with_yes_calls_run_and_are_shown_also_after_a_load(piped):
    replies = [call("give", content=[{"type": "text", "text": "\x1b[2J"}]), "One.", call("facts"), "Two."]
    lines = ["/tools", "Go", "/save chat", "/load chat", "Go"]
    status, output, stderr = piped(lines, replies, "--mcp", "mcp.json", "--yes")
    assert (status, output) == (0, "One.\nTwo.\n")
    assert stderr.startswith("a: 7 tools\ngive\n") and "\x1b" not in stderr and r"give: \x1b[2J" in stderr
    assert is_gone(int(re.search(r'"pid": (\d+)', stderr)[1]))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--mcp", "mcp.json"], "give --yes"),
        (["--yes"], "--mcp FILE"),
        (["--mcp", "missing.json", "--yes"], "cannot read missing.json"),
    ],
)
def test_mistakes(piped, flags, cause):
    status, _, stderr = piped(["Hi"], [], *flags)
    assert status == 1 and cause in stderr and stderr.count("\n") == 1


def test_a_server_that_cannot_start_is_left_out_unless_it_is_the_only_one(piped, tmp_path):
    servers = {"bad": {"command": "no-such-program"}, "good": {"command": SCRIPT[0], "args": SCRIPT[1:]}}
    (tmp_path / "two.json").write_text(json.dumps({"mcpServers": servers}))
    status, output, stderr = piped(["Go"], [call("good__facts"), "Done."], "--mcp", "two.json", "--yes")
    assert (status, output) == (0, "Done.\n") and re.search("bad could not start.*left out", stderr)
    (tmp_path / "one.json").write_text(json.dumps({"mcpServers": {"bad": servers["bad"]}}))
    status, _, stderr = piped(["Go"], [], "--mcp", "one.json", "--yes")
    assert status == 1 and "cannot run no-such-program" in stderr


def test_a_person_is_asked_before_each_call(piped, tmp_path):
    def after(keys, *expected):
        os.write(ours, keys.encode())
        seen = b""
        while not re.search(".*".join(map(re.escape, expected)).encode(), seen, re.DOTALL):
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 1 << 16)

    learn = call("learn", name="a\u202eb")
    replies = [f"Let me see.\n{call('die')}", call("die"), call("facts"), learn, learn, "Done.", call("die")]
    program = "import os, rabbet, rabbet._cli.main as cli; os.login_tty(os.dup(0)); "
    program += f"rabbet.load = lambda *_, **__: rabbet.testing.scripted({replies!r}); cli.main()"
    ready = "\x1b[?2004h"
    ours, theirs = os.openpty()
    environment = {**os.environ, "TERM": "xterm", "RABBET_HOME": str(tmp_path), "PROMPT_TOOLKIT_NO_CPR": "1"}
    command = [sys.executable, "-c", program, "chat", "MODEL", "--mcp", "mcp.json"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            after("", "/help", ready)
            after("Go\ry\r", "Let me see.", "die {}", "Run it?")  # typed ahead, so it is no answer
            after("\r", "was denied.", "die {}", "Run it?")
            after("too risky\r", "denied: too risky", "facts {}", "Run it?")
            after("y\r", '"pid"', r'"a\u202eb"', "Run it?")
            after("a\r", "Done.", "in the context", ready)
            after("Again\r", "die {}", "Run it?")
            after("\x03", "Cancelled", ready)
            after("/save chat\r", "Saved", ready)
            after("/exit\r", "\x1b[?2004l")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    results = [m.text for m in rabbet.testing.scripted([]).load_chat("chat").messages if m.role == "tool"]
    assert results[:2] == ["The call was denied.", "The call was denied: too risky"] and len(results) == 5
    assert is_gone(json.loads(results[2])["pid"])
