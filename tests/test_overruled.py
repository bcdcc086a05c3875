"""Whoever reads a reply learns of the fields where the schema overruled the model."""

import json

import pytest
from echo import Quiet
from fakes import overruling
from requesting import CALL, TIDE, chunks, client_of, deltas, post, post_to
from serving import serving

import rabbet
from rabbet._cli.app import dispatch
from rabbet._jobs.batch.job import run_job
from rabbet._jobs.batch.settings import Settings
from rabbet.testing import scripted

SCHEMA = TIDE["function"]["parameters"]
VALUE = '{"port": "Brest"}'


def overruled(*replies):
    return overruling(scripted(replies), "/port")


def test_in_the_library_and_through_a_rabbet_server():
    with overruled(*[VALUE, f"{CALL}\n{CALL}"] * 2) as local, serving(local) as url, rabbet.load(url) as remote:
        for model in (local, remote):
            assert model.chat().send("?", schema=SCHEMA).overruled == ("/port",)
            reply = model.chat(tools=[TIDE]).send("?")
            assert [call.overruled for call in reply.tool_calls] == [("/port",)] * 2 and reply.overruled == ()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("chat/completions", {"messages": [{"role": "user", "content": "?"}], "json_schema": SCHEMA}),
        ("completions", {"prompt": "?", "json_schema": SCHEMA}),
        ("responses", {"input": "?", "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}}),
    ],
)
def test_on_every_route(route, body, stream):
    response = client_of(overruled(VALUE)).post(f"/v1/{route}", json=body | {"stream": stream})
    last = chunks(response)[-1] if stream else response.json()
    assert (last["choices"][0] if "choices" in last else last.get("response", last))["overruled"] == ["/port"]


def test_of_a_call_over_http():
    assert post_to(overruled(CALL), tools=[TIDE]).json()["choices"][0]["message"]["tool_calls"][0]["overruled"] == [
        "/port"
    ]
    last = deltas(post_to(overruled(CALL), tools=[TIDE], stream=True), "tool_calls")[-1]
    assert last == [{"index": 0, "function": {"arguments": ""}, "overruled": ["/port"]}]
    client, body = client_of(overruled(CALL, CALL)), {"input": "?", "tools": [{"type": "function", **TIDE["function"]}]}
    assert client.post("/v1/responses", json=body).json()["output"][0]["overruled"] == ["/port"]
    done = chunks(client.post("/v1/responses", json=body | {"stream": True}))[-2]
    assert (done["type"], done["item"]["overruled"]) == ("response.output_item.done", ["/port"])


@pytest.mark.parametrize("stream", [False, True])
def test_nothing_is_said_where_the_model_had_its_way(stream):
    assert "overruled" not in post([CALL], tools=[TIDE], stream=stream).text
    assert "overruled" not in post([VALUE], json_schema=SCHEMA, stream=stream).text


def test_in_the_output_of_a_batch_that_goes_on(tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    for rows, model in enumerate([scripted([VALUE]), overruled(VALUE), scripted([VALUE])], 1):
        source.write_text("".join(f'"Row {row}"\n' for row in range(rows)))
        run_job(lambda model=model: model, source, output, Settings(schema=rabbet.Schema(SCHEMA)), Quiet())
    assert [json.loads(line).get("overruled") for line in output.read_text().splitlines()] == [None, ["/port"], None]


@pytest.mark.parametrize("command", ["run", "chat"])
def test_on_standard_error(command, monkeypatch, capsys, tmp_path):
    (schema := tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    (typed := tmp_path / "typed").write_text("Which port?\n")
    with overruling(scripted([VALUE]), "", "/port") as model, typed.open() as stdin:
        monkeypatch.setattr(rabbet, "load", lambda *_, **__: model)
        monkeypatch.setattr("sys.stdin", stdin)
        assert not dispatch([command, "MODEL", "--schema", str(schema)])
    output, remarks = capsys.readouterr()
    assert output.strip() == VALUE and "The schema overruled the model at: /, /port\n" in remarks
