import json
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.llama_source import models_folder

from rabbet import load
from rabbet._cli.app import dispatch
from rabbet._cli.terminal import escape_controls

RABBET = [sys.executable, "-m", "rabbet"]
CONTACT = Path(__file__).parents[2] / "examples" / "contact.json"


def rabbet(*arguments, piped=b""):
    return subprocess.run([*RABBET, *map(str, arguments)], input=piped, capture_output=True, timeout=120)


@pytest.fixture
def in_process(capfd, monkeypatch, tmp_path):
    """Runs a command without the cost of a new interpreter, and gives its status, output and stderr."""

    def run(*arguments, piped=b""):
        (tmp_path / "stdin").write_bytes(piped)
        with ExitStack() as stack:
            monkeypatch.setattr("rabbet.load", lambda *given, **options: stack.enter_context(load(*given, **options)))
            monkeypatch.setattr(sys, "stdin", stack.enter_context((tmp_path / "stdin").open()))
            return dispatch([*map(str, arguments)]) or 0, *capfd.readouterr()

    monkeypatch.chdir(tmp_path)
    return run


def test_standard_output_holds_the_record_alone(smollm):
    piped = "Ada Moreau, 36, lives in Lyon.\r\n".encode("utf-8-sig")
    done = rabbet("run", smollm, "--schema", CONTACT, "--temperature", 0, piped=piped)
    assert json.loads(done.stdout) == {"name": "Ada Moreau", "age": 36, "city": "Lyon"}
    assert done.returncode == 0 and b"forced" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "piped", "cause"),
    [
        (["missing.gguf", "Hi"], b"", "missing.gguf"),
        (["text.json", "Hi"], b"", "not a GGUF"),
        (["MODEL", "Hi", "--schema", "text.json"], b"", "not JSON"),
        (["MODEL", "Hi", "--schema", "type.json"], b"", "/type"),
        (["MODEL", "Hi", "--chat-template", "text.json"], b"", "malformed at line 1"),
        (["MODEL", "Summarise:", "--context", 64], b"word " * 100, "context of 64"),
        (["MODEL", "Hi", "--schema", CONTACT, "--max-tokens", 3], b"", "cut off"),
        (["MODEL", "Hi", "--temperature", "hot"], b"", "--temperature"),
        (["MODEL", "Hi", "--cache-memory", "lots"], b"", "512M"),
        (["MODEL"], b"", "empty"),
        (["MODEL"], b"caf\xe9", "UTF-8"),
        (["MODEL", "caf\udce9"], b"", "UTF-8"),
        (["MODEL", "Hi", "--system", "caf\udce9"], b"", "'--system': it is not UTF-8"),
        (["MODEL", "Hi", "--schema", CONTACT, "--context", 64], b"", "--no-schema-in-prompt"),
    ],
)
def test_bad_input_gets_one_line(smollm, in_process, tmp_path, arguments, piped, cause):
    (tmp_path / "text.json").write_text("{% oops, and some more text")
    (tmp_path / "type.json").write_text('{"type": "text"}')
    status, _, stderr = in_process("run", *(smollm if word == "MODEL" else word for word in arguments), piped=piped)
    [line] = stderr.splitlines()
    assert status in (1, 2) and cause in line


def test_an_argument_is_read_as_utf8_under_an_ascii_locale(smollm, in_process):
    status, output, _ = in_process("run", smollm, "Hi", "--regex", "café".encode().decode("ascii", "surrogateescape"))
    assert (status, output) == (0, "café\n")


def test_ctrl_c_stops_without_a_traceback(smollm):
    command = [*RABBET, "run", smollm, "Write a long story.", "--temperature", "0"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors.strip()) == (130, b"")


def test_a_library_that_does_not_load_is_named(smollm, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path))
    [line] = rabbet("run", smollm, "Hi").stderr.decode().splitlines()
    assert "the llama.cpp library does not load" in line


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rabbet", "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "run" in done.stdout and not imported & {"numpy", "pydantic", "llama_cpp", "starlette", "jinja2", "rich"}


def test_a_terminal_is_sent_no_escape_sequence():
    assert escape_controls("a\x1b[2J\x9b\r\n\tb") == "a\\x1b[2J\\x9b\n\tb"


@pytest.mark.parametrize(("flag", "reasons"), [("--thinking-budget=4", True), ("--no-thinking", False)])
def test_reasoning_goes_to_standard_error(smollm, in_process, flag, reasons):
    template = models_folder() / "templates" / "Qwen3.5-4B.jinja"
    flags = ["--chat-template", template, "--schema", CONTACT, "--temperature", 0, flag]
    _, output, stderr = in_process("run", smollm, "Ada Moreau, 36, lives in Lyon.", *flags)
    assert json.loads(output).keys() == {"name", "age", "city"}
    assert (len(stderr.strip().splitlines()) > 1) == reasons
