"""A URL as MODEL."""

import json
import sys

import pytest
from support.mock_server import mock_server, says

from rabbet._cli.app import dispatch


@pytest.fixture
def rabbet(capsys, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "stdin", None)
        return dispatch(list(map(str, arguments))) or 0, *capsys.readouterr()

    return run


def test_run_and_batch(rabbet, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"type": "integer"}')
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    with mock_server(lambda *_: says("It is: 7"), models=["a", "b"]) as mock:
        flags = ["--schema", schema, "--name", "b", "--api-key", "k", "--timeout", 60, "--capability", "grammar=no"]
        assert rabbet("run", mock.url, "Hello", *flags)[:2] == (0, "7\n")
        assert rabbet("batch", mock.url, rows, tmp_path / "out.jsonl", *flags)[0] == 0
    assert [json.loads(line)["value"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == [7, 7]
    assert {body["model"] for body in mock.bodies} == {"b"} and mock.headers[-1]["Authorization"] == "Bearer k"


def test_inspect(rabbet):
    with mock_server(owner="vllm", card={"max_model_len": 64}) as mock:
        _, shown, _ = rabbet("inspect", mock.url, "--capability", "slots=3", "--capability", "images=false")
    assert {"Model: m", "Server: vllm", "Context: 64", "Slots: 3", "Images: no"} <= set(shown.splitlines())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve", "URL"], "takes no URL"),
        (["bench", "URL"], "--against"),
        (["pull", "URL"], "names a server"),
        (["rm", "URL"], "names a server"),
        (["inspect", "URL", "--dialect-only"], "none to print"),
        (["chat", "URL", "--threads", 2], "threads is for a model on this machine"),
        (["run", "URL", "Hi", "--capability", "grammar"], "true or false"),
        (["run", "model.gguf", "Hi", "--name", "m"], "name is for a server"),
    ],
)
def test_refusals_name_their_cause_and_not_the_password(rabbet, arguments, cause):
    with mock_server() as mock:
        url = mock.url.replace("//", "//ada:sesame@")
        status, _, stderr = rabbet(*(url if argument == "URL" else argument for argument in arguments))
    assert status == 1 and cause in stderr and "sesame" not in stderr
