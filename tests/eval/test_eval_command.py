import json
import re
import shlex
from pathlib import Path

import pytest
from support.mock_server import error, mock_server, says

from rabbet._cli.app import dispatch

ROOT = Path(__file__).parents[2]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}
ROWS = [{"id": n, "prompt": str(n), "expected": {"n": n}} for n in range(20)]


def right_on(numbers, prefix=""):
    return {f"{prefix}{n}": {"n": n if n in numbers else -1} for n in range(20)}


def test_models_are_loaded_in_turn_and_a_small_gain_is_not_called_one(evaluation, monkeypatch):
    monkeypatch.setattr("rabbet._models.resolve.resolve", lambda *_: None)
    evaluation.answers = {"m": right_on(range(10)), "lucky": right_on(range(1, 14)), "good": right_on(range(20))}
    printed = evaluation.run(SCHEMA, ROWS, "--against", "lucky", "--against", "good")
    assert evaluation.log == ["load m", "close m", "load lucky", "close lucky", "load good", "close good"]
    assert re.search(r"Whole records +50.0% +65.0% +100.0%\n", printed)
    assert (
        "4 gained, 1 lost: could be chance (p = 0.750)" in printed
        and "10 gained, 0 lost: better (p = 0.004)" in printed
    )


def test_prompts_system_messages_and_schemas_are_compared_on_one_load(evaluation):
    evaluation.answers["m"] = right_on(range(20)) | right_on(range(5), "Say ")
    (evaluation.folder / "other.json").write_text(json.dumps(SCHEMA | {"description": "A number"}))
    flags = "--prompt {prompt} --prompt 'Say {prompt}' --system '' --system Count --schema other.json --json"
    runs = json.loads(evaluation.run(SCHEMA, ROWS, *shlex.split(flags)))["runs"]
    assert [(run["system"], run["right"]) for run in runs] == [(None, 20), (None, 5), ("Count", 20), ("Count", 5)] * 2
    assert runs[1]["paired"]["records"]["worse"] == 15 and evaluation.log == ["load m", "close m"]
    asked = [(len(turn.messages), "description" in turn.schema.compiled.json) for turn in evaluation.turns[::40]]
    assert asked == [(1, False), (2, False), (1, True), (2, True)]


def test_a_misspelt_second_model_is_found_before_the_first_is_run(evaluation):
    evaluation.run(SCHEMA, ROWS, "--against", "missing.gguf")
    assert evaluation.status == 1 and "missing.gguf" in evaluation.errors and not evaluation.log


def test_ctrl_c_prints_what_there_is(evaluation):
    evaluation.answers["m"] = right_on(range(20)) | right_on(range(20), "Say ") | {"Say 9": KeyboardInterrupt()}
    printed = evaluation.run(SCHEMA, ROWS, "--prompt={prompt}", "--prompt=Say {prompt}", "--prompt=Never {prompt}")
    assert evaluation.status == 130
    assert "20 of 20 right" in printed and "9 of 9 right" in printed and "(9 in both)" in printed
    assert printed.endswith("Unfinished: these are 29 of 60 answers.\n")


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_no_text_can_control_the_terminal(evaluation, flags):
    nasty = "\x1b[2J\x9b\x7f\r\n\u202e[bold]"
    evaluation.answers["m"] = {"t": {nasty: f"{nasty}!"}}
    rows = [{"id": nasty, "prompt": "t", "expected": {nasty: nasty}}]
    printed = evaluation.run({"properties": {nasty: {}}}, rows, "--rows", "--system", nasty, "--system", "", *flags)
    assert "[bold]" in printed and printed.replace("\n", "").isprintable() and "\n\\u202e" not in printed


@pytest.mark.parametrize("refusal", [None, error(400, "logprobs are not supported")])
def test_a_server_without_logprobs_is_still_scored(evaluation, refusal):
    def answer(_, body):
        number = body["messages"][-1]["content"].split()[-1]
        return refusal if refusal and body.get("logprobs") else says(f'{{"n": {number}}}')

    with mock_server(answer) as mock:
        printed = evaluation.run(SCHEMA, ROWS[:3], model=mock.url)
    assert "3 of 3 right" in printed and "Confidence was not measured: this model gave no logprobs" in printed


def test_a_local_models_flags_are_not_held_against_a_server(evaluation):
    with mock_server(lambda *_: says('{"n": 0}')) as mock:
        printed = evaluation.run(SCHEMA, ROWS[:1], "--against", mock.url, "--threads", "1")
    assert re.search(r"Whole records +0.0% +100.0%\n", printed) and re.search(r"Failed rows +1 +0\n", printed)


def test_a_key_goes_only_to_its_own_server_and_is_never_shown(evaluation, monkeypatch):
    monkeypatch.setenv("RABBET_REMOTE_API_KEY", "first-secret")
    monkeypatch.setenv("THIRD", "third-secret")

    def answer(*_):
        return says('{"n": 0}')

    with mock_server(answer, models="ab") as one, mock_server(answer) as two, mock_server(answer) as three:
        rivals = [f"{one.url},model=b", two.url, f"{three.url},key=THIRD", three.url.replace("//", "//me:secret@")]
        printed = evaluation.run(SCHEMA, ROWS[:1], "--name", "a", *(f"--against={r}" for r in rivals), model=one.url)
    keys = [{headers["Authorization"] for headers in mock.headers} for mock in (one, two, three)]
    assert keys == [{"Bearer first-secret"}, {None}, {"Bearer third-secret", "Basic bWU6c2VjcmV0"}]
    assert {body["model"] for body in one.bodies} == {"a", "b"} and "E against A" in printed and "secret" not in printed


def test_the_manuals_example_prints_what_it_shows(smollm, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    page = Path("docs/guides/evaluate.md").read_text()
    command, shown = re.search(r"```sh\n(.*?)```\s*```text\n(.*?)```", page, re.S).groups()
    assert not dispatch([*shlex.split(command.replace("\\\n", ""))[1:], "--threads", "1"])

    def forms(text):  # numbers differ from one CPU to another
        return {re.sub(r'".*|[\d\W]+', "", line) for line in text.splitlines() if not re.match(r" +\d", line)}

    printed = capsys.readouterr().out
    assert forms(shown) <= forms(printed) and int(re.search(r"\nname +\S+ +(\d+)/12", printed)[1]) >= 6
