"""Which parts of a reply are sampled. The model here prefers `q` to `z` by a hair, so a `z` shows a draw."""

import json
from typing import Annotated

import pytest
from pydantic import AfterValidator
from support import checkpoints
from support.requesting import THINKER, TIDE, post_to
from support.serving import serving
from typer.testing import CliRunner

import rabbet
from rabbet._cli.app import app
from rabbet._cli.flags import ModelFlags
from rabbet.testing._logits import scripted_logits
from rabbet.testing._models import CHATML, fake_model

RUN = "q" * 24
STRING, THOUGHT = f'"{RUN}"', f"<think>{RUN}</think>"
CALL = f'<tool_call>\n{{"name": "tide", "arguments": {{"port": {STRING}}}}}\n</tool_call>'


def torn(*replies, template=CHATML, **own):
    scripts = scripted_logits(replies)

    def next_writer(vocabulary):
        script = scripts(vocabulary)

        def write(written):
            logits = script(written)
            if logits.argmax() == ord("q"):
                logits[ord("z")] = logits[ord("q")] - 0.01
            return logits

        return write

    model = fake_model(next_writer, template, context=4096)
    model.backend._sampling = own
    return model


def drawn(text):
    assert text.count("q") == len(RUN)
    return "z" in text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, False),
        ({"seed": 1}, False),
        ({"top_p": 1, "top_k": 0, "min_p": 0, "presence_penalty": 0}, False),
        ({"use_grammar": False}, False),
        ({"close_on_length": True, "max_tokens": 200}, False),
        ({"temperature": 0.8}, True),
        ({"top_p": 0.9}, True),
        ({"top_k": 5}, True),
        ({"min_p": 0.05}, True),
        ({"greedy_answer": False}, True),
        ({"greedy_answer": False, "temperature": 0}, False),
        ({"greedy_answer": True, "temperature": 1}, False),
    ],
    ids=str,
)
def test_a_value_is_greedy_unless_the_caller_asks_for_a_draw(options, expected):
    assert drawn(torn(STRING, temperature=1).chat().send("?", schema=str, **options).value) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, True), ({"regex": "[qz]+"}, False), ({"grammar": "root ::= [qz]+"}, False), ({"greedy_answer": True}, False)],
    ids=str,
)
def test_text_is_sampled_unless_it_is_constrained(options, expected):
    assert drawn(torn(RUN).chat().send("?", **options).text) == expected
    assert drawn(torn(RUN).complete("?", **options).text) == expected


@pytest.mark.parametrize("options", [{}, {"logprobs": True}, {"close_on_length": True, "max_tokens": 400}], ids=str)
def test_reasoning_is_sampled_before_a_greedy_answer(options):
    reply = torn(THOUGHT + STRING, template=THINKER).chat().send("?", schema=str, **options)
    assert drawn(reply.reasoning) and not drawn(reply.value)


def test_a_temperature_holds_for_reasoning_too():
    assert not drawn(torn(THOUGHT + STRING, template=THINKER).chat().send("?", schema=str, temperature=0).reasoning)


@pytest.mark.parametrize("choice", ["auto", "required", "tide"])
@pytest.mark.parametrize("temperature", [None, 1])
def test_a_call_is_greedy_without_a_temperature(choice, temperature):
    chat = torn(THOUGHT + CALL, template=THINKER).chat(tools=[TIDE])
    reply = chat.send("?", tool_choice=choice, temperature=temperature)
    assert drawn(reply.reasoning) and drawn(reply.tool_calls[0].arguments["port"]) == bool(temperature)


def test_the_text_around_a_call_is_sampled():
    def tide(port: str):
        return "4 m"

    reply = torn(RUN + CALL).chat(tools=[TIDE]).send("?")
    assert drawn(reply.text) and not drawn(reply.tool_calls[0].arguments["port"])
    assert drawn(torn(CALL, RUN).chat(tools=[tide]).send("?", tool_choice="required").text)


def test_rows_are_greedy_even_without_a_schema():
    ((_, reply),) = torn(THOUGHT + RUN, template=THINKER).chat().map(["?"])
    assert drawn(reply.reasoning) and not drawn(reply.text)


def test_free_text_takes_the_models_settings_where_the_caller_has_none():
    assert not drawn(torn(RUN, top_k=1).chat().send("?").text)
    assert not drawn(torn(RUN, top_k=1).chat().send("?", temperature=1).text)
    assert drawn(torn(RUN, top_k=1).chat().send("?", top_k=0).text)
    assert drawn(post_to(torn(RUN, top_k=1), top_k=-1).json()["choices"][0]["message"]["content"])


def test_the_models_penalty_is_for_sampled_text_alone():
    def text(reply, **options):
        return torn(reply, top_k=1, repetition_penalty=1.1).chat().send("?", **options).text

    assert drawn(text(RUN))
    assert not drawn(text(RUN, temperature=0))
    assert not drawn(text(STRING, schema=str, temperature=1))
    assert drawn(text(STRING, schema=str, repetition_penalty=1.1))


@pytest.mark.parametrize(("top_k", "shown"), [(20, "temperature 0.6, top_k 20"), (-1, "temperature 0.6")])
def test_the_settings_come_from_the_gguf(tmp_path, monkeypatch, top_k, shown):
    monkeypatch.setenv("RABBET_HOME", str(tmp_path / "home"))
    folder = checkpoints.write_model(tmp_path / "tiny")
    checkpoints.write_json(folder / "generation_config.json", {"temperature": 0.6, "top_k": top_k, "top_p": 7})
    with rabbet.load(folder, threads=1) as model:
        assert model.backend.inspect().facts["Sampling"] == shown


def test_only_the_first_of_several_choices_is_greedy():
    choices = post_to(torn(*[STRING] * 3), n=3, json_schema={"type": "string"}).json()["choices"]
    assert [drawn(choice["message"]["content"]) for choice in choices] == [False, True, True]


def needs_z(tried):
    def check(text):
        tried.append(drawn(text))
        assert "z" in text
        return text

    return Annotated[str, AfterValidator(check)]


def test_a_retry_is_sampled_once_greedy_attempts_repeat_themselves():
    torn(*[STRING] * 4).chat().send("?", schema=needs_z(tried := []))
    assert tried == [False, False, True]
    with pytest.raises(rabbet.InvalidOutput):
        torn(*[STRING] * 4).chat().send("?", schema=needs_z([]), temperature=0)


@pytest.mark.parametrize("options", [{"parse_special": True}, {"fallback": "prompt_only"}], ids=str)
def test_a_retry_that_is_told_nothing_is_sampled(options):
    torn(STRING, STRING).complete("?", schema=needs_z(tried := []), **options)
    assert tried == [False, True]


def test_a_rabbet_server_samples_as_the_library_does():
    with serving(torn(*[THOUGHT + RUN] * 2, template=THINKER)) as url, rabbet.load(f"{url}/v1") as model:
        ((_, reply),) = model.chat().map(["?"])
        assert drawn(reply.reasoning) and not drawn(reply.text)
        assert drawn(model.chat().send("?").text)


@pytest.mark.parametrize(("flags", "expected"), [([], False), (["--temperature=0.8"], True)])
def test_the_commands_fill_in_no_temperature(tmp_path, monkeypatch, flags, expected):
    monkeypatch.setattr(ModelFlags, "load", lambda _: torn(RUN))
    monkeypatch.setattr("rabbet._cli.terminal.piped_text", str)
    (tmp_path / "in.jsonl").write_text('"?"\n')
    CliRunner().invoke(app, ["batch", "m", str(tmp_path / "in.jsonl"), str(tmp_path / "out.jsonl"), *flags])
    assert drawn(json.loads((tmp_path / "out.jsonl").read_text())["value"]) == expected
    assert drawn(CliRunner().invoke(app, ["run", "m", "?", "--regex=[qz]+", *flags]).stdout) == expected
