import sys
from dataclasses import fields

import pytest

from rabbet._cli.app import dispatch
from rabbet._cli.flags import AnswerFlags, LocalModelFlags
from rabbet._core.options import LoadOptions, Options

COMMANDS = {
    "run": ["Hi"],
    "chat": [],
    "batch": ["in.jsonl", "out.jsonl"],
    "eval": ["in.jsonl", "--schema", "schema.json"],
    "inspect": [],
    "serve": [],
    "bench": [],
}


@pytest.fixture
def refusal(capsys, monkeypatch, tmp_path):
    """The one line of a command that must fail before it looks for its model, which does not exist."""

    def run(command, *flags):
        assert dispatch([command, "missing.gguf", *COMMANDS[command], *flags]) == 1
        [line] = capsys.readouterr().err.splitlines()
        return line.removeprefix("rabbet: ")

    (tmp_path / "schema.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", None)
    return run


def test_the_flags_have_the_names_and_defaults_of_the_options():
    assert Options.of(AnswerFlags().arguments()) == Options()
    assert LoadOptions.model_fields.keys() <= {field.name for field in fields(LocalModelFlags)}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_bad_load_option_names_its_flag(refusal, command):
    assert refusal(command, "--threads=0") == "--threads must be a whole number from 1 to 512, not 0"


@pytest.mark.parametrize("command", ["run", "chat", "batch", "eval"])
def test_a_bad_sampling_option_names_its_flag(refusal, command):
    assert refusal(command, "--max-tokens=0").startswith("--max-tokens must be a whole number")


@pytest.mark.parametrize(
    ("command", "flags", "start"),
    [
        ("run", ["--temperature=nan"], "--temperature must be a number"),
        ("run", ["--max-retries=-1"], "--max-retries must be"),
        ("run", ["--thinking-budget=-1"], "--thinking-budget must be"),
        ("run", ["--thinking-budget=1", "--no-thinking"], "--no-thinking leaves nothing"),
        ("run", ["--close-on-length"], "--close-on-length needs a schema"),
        ("run", ["--regex=a", "--schema=schema.json"], "--regex: schema and regex cannot both"),
        ("run", ["--cache-memory=0"], "--cache-memory must be"),
        ("run", ["--api-key=k"], "--api-key is for a server"),
        ("run", ["--capability=grammar=no"], "--capability is for a server"),
        ("bench", ["--only=poems"], "--only must be one of records"),
        ("bench", ["--size=5"], "--size must be"),
    ],
)
def test_other_mistakes_name_their_flags(refusal, command, flags, start):
    assert refusal(command, *flags).startswith(start)
