"""The code that the playground copies is run, and must send what the page sends."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.browsing import (
    PERSON,
    THINKER,
    TOOLS,
    attach,
    begin,
    button,
    call,
    field,
    pausing,
    png,
    request_of,
    say,
    seeing,
    texts,
    use_key,
)

from rabbet._server.openai import chat
from rabbet.testing import scripted

ROOT = Path(__file__).parents[2]
LANGUAGES = ("curl", "Python", "TypeScript")
AWKWARD = 'It\'s "$HOME" `id` $(id) ${x} !! \\n \\\nJSON\n\'\'\'""" true\t%s é 🪚 \x7f\x85\u2028\u202e </script> \\'
PRECISE = r"""{"type": "object", "description": "a\/b \ud83e\ude9a `${x}`", "additionalProperties": false,
    "properties": {"2": {"enum": [12345678901234567891, null, true]}, "1": {"const": 1.5},
    "__proto__": {"type": "string"}}}"""
ONLY_LIVE = ("stream", "stream_options", "fallback")


@pytest.fixture
def bodies(monkeypatch):
    """What the server is sent, with every digit and the order of keys."""
    seen, read = [], chat.create

    def recording(context, body):
        seen.append({key: json.dumps(body[key]) for key in body.keys() - {"model", "cache_salt", *ONLY_LIVE}})
        return read(context, body)

    monkeypatch.setattr(chat, "create", recording)
    return seen


@pytest.fixture
def run():
    """Runs a program in one of the languages, and gives what it printed."""
    if not (shutil.which("curl") and shutil.which("node") and (ROOT / "node_modules").is_dir()):
        pytest.skip("needs curl, Node 20 or newer, and the npm packages that scripts/test installs")

    def output(*command, **variables):
        environment = {"PATH": os.environ["PATH"], "PYTHONUTF8": "1", **variables}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8", timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def run(language, code, **variables):
        name = {"curl": "code.sh", "Python": "request.py", "TypeScript": "code.mts"}[language]
        Path(folder, name).write_text(code, encoding="utf-8")
        if language != "TypeScript":
            return output("sh" if language == "curl" else sys.executable, name, **variables)
        options = ["--ignoreConfig", "--strict", "--module", "nodenext", "--types", "node", "--skipLibCheck"]
        output("node", ROOT / "node_modules/typescript/bin/tsc", *options, name)
        return output("node", "code.mjs", **variables)

    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as folder:  # Node looks for packages in the folders above.
        yield run


def copied(page, *languages):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    button(page, "Copy as code").click()
    codes = []
    for language in languages:
        page.get_by_role("radio", name=language).check()
        button(page, "Copy").click()
        expect(page.get_by_role("status")).to_have_text("Copied.")
        codes.append(page.evaluate("() => navigator.clipboard.readText()"))
    page.keyboard.press("Escape")
    return codes


def test_the_code_sends_awkward_text_and_a_large_picture_with_the_key_from_the_environment(visit, bodies, run):
    answer = '{"name": "Zoé", "age": 36}'
    page = visit(seeing([f"<think>Hm.</think>{call(port=AWKWARD)}", *[answer] * 5], THINKER), api_key="sesame")
    use_key(page, "sesame")
    for label, text in {"System prompt": AWKWARD, "Temperature": ",5", "Schema": PERSON, "Tools": TOOLS}.items():
        field(page, label).fill(text)
    say(page, "Tides?")
    field(page, "Result").fill(AWKWARD)
    request_of(page, button(page, "Continue").click)
    field(page, "Tool choice").select_option(label="None: no call")
    attach(page, large=png(padded_to=1 << 17))  # more than a command's argument holds
    field(page, "Message").fill(AWKWARD)
    for language, code in zip(LANGUAGES, copied(page, *LANGUAGES), strict=True):
        assert "sesame" not in code and not set("\t\x7f\x85\u2028\u202e") & set(code)
        printed = run(language, code, RABBET_API_KEY="sesame")
        assert (
            json.loads(printed)["choices"][0]["message"]["content"] if language == "curl" else printed.strip()
        ) == answer
    assert len(page.locator("#code").text_content()) < 5000
    request_of(page, button(page, "Send").click)
    assert [body == bodies[-1] for body in bodies[2:]] == [True] * 4
    assert json.loads(bodies[-1]["messages"])[-1]["content"][-1]["text"] == AWKWARD


def test_the_code_repeats_the_last_request_with_every_digit_and_key_in_place(visit, bodies, run):
    page = visit(scripted(['{"1": 1.5}'] * 4))
    field(page, "Schema").fill(PRECISE)
    say(page, AWKWARD)
    for language, code in zip(LANGUAGES, copied(page, *LANGUAGES), strict=True):
        assert "RABBET_API_KEY" not in code and "1.5" in run(language, code)
    assert bodies == [bodies[0]] * 4
    assert json.dumps(json.loads(PRECISE)) in bodies[0]["response_format"]


def test_the_code_sends_the_results_that_wait(visit, bodies, run):
    page = visit(scripted([call(), "Noon.", "Noon."]))
    page.evaluate("() => Object.defineProperty(navigator, 'clipboard', {value: undefined, configurable: true})")
    field(page, "Tools").fill(TOOLS)
    say(page, "Tides?")
    field(page, "Result").fill("noon")
    button(page, "Copy as code").click()
    button(page, "Copy").click()  # as over plain HTTP from another machine
    button(page, "Close").click()
    field(page, "Message").press("ControlOrMeta+v")
    assert "Noon." in run("curl", field(page, "Message").input_value())
    request_of(page, button(page, "Continue").click)
    assert bodies[1] == bodies[2]


def test_the_dialog_needs_a_request_and_closes_without_stopping_the_reply(visit):
    model, resume = pausing(["Once upon a time"], after=4)
    page = visit(model)
    button(page, "Copy as code").click()
    expect(page.get_by_role("alert")).to_contain_text("Write a message first")
    begin(page, "A story")
    assert '"A story"' in copied(page, "curl")[0]
    expect(page.get_by_role("dialog")).to_be_hidden()
    resume.set()
    texts(page).to_have_text(["A story", "Once upon a time"])
