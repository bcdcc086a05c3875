"""The Kotlin and Swift clients, their examples and their pages. scripts/test-sdks runs this."""

import json
import os
import re
import shutil
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.client_scripts import ADA_TEXT, call
from support.fakes import recording_prompts
from support.sdk_cases import CASES, check, running

from rabbet import Chat
from rabbet.testing import scripted

pytestmark = [
    pytest.mark.skipif(os.environ.get("ALL_SDKS") != "1", reason="scripts/test-sdks runs these"),
    pytest.mark.timeout(60, func_only=True),  # Compiling may take longer.
]

ROOT = Path(__file__).parents[2]
GSON = os.environ.get("GSON_JAR", "/usr/share/java/gson.jar")
URL_IN_PAGES = '"http://127.0.0.1:8000/v1"'


def page_code(language, url):
    """A page's examples, one after another."""
    page = (ROOT / f"docs/reference/{language}.md").read_text()
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)).replace(URL_IN_PAGES, url)


def build(compiler, sources, flag, output):
    """These compilers are slow, so an output is kept until its command or its sources change."""
    command, stamp = [*compiler, *sources, flag, output], output.with_suffix(".inputs")
    inputs = repr([command, *((ROOT / source).read_bytes() for source in sources)])
    if not (stamp.exists() and stamp.read_text() == inputs):
        stamp.unlink(missing_ok=True)
        subprocess.run(command, cwd=ROOT, check=True)
        stamp.write_text(inputs)


def kotlin(folder):
    page, classes = folder / "Page.kt", folder / "classes"
    code = page_code("kotlin", "arguments[0]")
    page.write_text(f"package page\nimport rabbet.*\nsuspend fun main(arguments: Array<String>) {{\n{code}}}\n")
    home = Path(shutil.which("kotlinc") or pytest.fail("kotlinc is not on PATH")).resolve().parents[1]
    names = ("kotlin-stdlib", "kotlin-reflect", "kotlinx-coroutines-core-jvm")  # The compiler comes with these.
    jars = os.pathsep.join([GSON, *(f"{home}/lib/{name}.jar" for name in names)])
    sources = ["sdks/kotlin/Rabbet.kt", "sdks/kotlin/Runner.kt", "examples/contact.kt", page]
    build(["kotlinc", "-Werror", "-cp", jars], sources, "-d", classes)
    java = ["java", "-Dfile.encoding=UTF-8", "-Dstdout.encoding=UTF-8", "-cp", f"{jars}{os.pathsep}{classes}"]
    return SimpleNamespace(runner=[*java, "runner.RunnerKt"], example=[*java, "ContactKt"], page=[*java, "page.PageKt"])


def swift(folder):
    page, with_swift = folder / "Page.swift", ROOT / "scripts/with-swift"
    code = page_code("swift", "CommandLine.arguments[1]")
    page.write_text(f"import Foundation\n@main enum Page {{ static func main() async throws {{\n{code}}} }}\n")
    swiftc = [with_swift, "swiftc", "-swift-version", "6", "-warnings-as-errors", "-wmo"]
    sources = {"runner": "sdks/swift/Runner.swift", "example": "examples/contact.swift", "page": page}
    for name, source in sources.items():
        build(swiftc, ["sdks/swift/Rabbet.swift", source], "-o", folder / name)
    return SimpleNamespace(**{name: [with_swift, folder / name] for name in sources})


@pytest.fixture(scope="module", params=[kotlin, swift])
def programs(request):
    (folder := ROOT / "build/sdks" / request.param.__name__).mkdir(parents=True, exist_ok=True)
    return request.param(folder)


@pytest.fixture(scope="module")
def runner(programs):
    with running(programs.runner) as started:
        yield started


@pytest.fixture
def ask(runner, serve):
    def outcome(model, **job):
        runner.start({"url": serve(model), "call": "value", "prompt": "Hi.", **job})
        return runner.outcome()

    return outcome


@pytest.fixture
def requests(monkeypatch):
    """The options of each turn that the server begins."""
    seen, stream = [], Chat.stream

    def recording(*arguments, **options):
        seen.append(options)
        return stream(*arguments, **options)

    monkeypatch.setattr(Chat, "stream", recording)
    return seen


@pytest.mark.parametrize("name", CASES)
def test_shared_case(name, runner):
    check(name, runner)


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def nullable(kind):
    return {"anyOf": [{"type": kind}, {"type": "null"}]}


PART = record(name={"type": "string"}, parts={"type": "array", "items": {"$ref": "#/$defs/type1"}})
ORDER_SCHEMA = record(
    id={"type": "string", "format": "uuid"},
    placed={"type": "string", "format": "date-time"},
    size={"enum": ["small", "large"]},
    paid={"type": "boolean"},
    note=nullable("string"),
    tags={"type": "array", "items": {"type": "string"}, "uniqueItems": True},
    prices={"type": "object", "additionalProperties": {"type": "number"}},
    boxes={"type": "array", "items": record(item=nullable("integer"))},
    part=PART,
) | {"$defs": {"type1": PART}}
ORDER = {
    "id": "12345678-1234-4234-8234-123456789012",
    "placed": "2031-05-01T14:30:00.000+02:00",
    "size": "large",
    "paid": True,
    "note": "Fragile",
    "tags": ["gift"],
    "prices": {"saw": 12.5},
    "boxes": [{"item": 3}, {"item": None}],
    "part": {"name": "saw", "parts": [{"name": "blade", "parts": []}]},
}


def test_a_schema_is_derived_in_the_types_order_and_its_value_decoded(ask, requests):
    assert ask([json.dumps(ORDER)], type="Order") == {"value": ORDER | {"placed": "2031-05-01T12:30:00Z"}}
    assert json.dumps(requests[0]["schema"].compiled.json) == json.dumps(ORDER_SCHEMA)


def test_a_type_without_a_schema_is_refused_before_the_model_is_asked(ask, requests):
    error = ask([], type="Underivable")["error"]
    assert error["kind"] == "SchemaError" and re.search("Runnable|Shape", error["message"]) and not requests


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"name": "Ada", "city": "Lyon"}, "/age is missing"),
        ({"name": None, "age": 36, "city": "Lyon"}, "/name"),
        ({"name": "Ada", "age": "36", "city": "Lyon"}, "/age"),
        ({"name": "Ada", "age": 36.5, "city": "Lyon"}, "not whole|/age"),
        ({"name": "Ada", "age": 10**20, "city": "Lyon"}, "too large|/age"),
        ({"name": "", "age": 36, "city": "Lyon"}, "must have a name"),
    ],
)
def test_a_value_that_fits_the_given_schema_but_not_the_type_is_retried(ask, fields, reason):
    outcome = ask([json.dumps(fields), ADA_TEXT], call="stream", type="Given", schema='{"type": "object"}')
    (retry,) = [event for event in outcome["events"] if event["type"] == "retry"]
    assert re.search(reason, retry["reason"]) and outcome["value"] == json.loads(ADA_TEXT)


def test_kotlin_has_defaults_and_descriptions(programs, ask, requests):
    if programs.runner[0] != "java":
        pytest.skip("Decodable has neither")
    assert ask(['{"age": 36}'], type="Defaults") == {"value": {"age": 36, "city": "Lyon"}}
    assert requests[0]["schema"].compiled.json["properties"]["age"]["description"] == "In years."


def test_kotlin_asks_again_for_a_call_that_its_tools_type_refuses(programs, ask):
    if programs.runner[0] != "java":
        pytest.skip("its tools keep only a schema's text")
    tide = {"name": "tide", "description": "The tide.", "parameters": json.dumps(record(port={"type": "string"}))}
    with scripted([call("tide", port="Paris"), call("tide", port="Brest")]) as model:
        prompts = recording_prompts(model)
        outcome = ask(model, call="stream", tools=[tide])
    assert [event["type"] for event in outcome["events"]] == ["retry", "tool_call"]
    assert outcome["reply"]["tool_calls"] == [{"name": "tide", "arguments": {"port": "Brest"}}]
    assert "the call was not run, because the call to tide is invalid: Paris is not by the sea" in prompts[1]


def test_swift_does_not_take_an_enum_for_any_integer(programs, ask):
    if programs.runner[0] == "java":
        pytest.skip("Kotlin lists every enum's members")
    error = ask([], type="Priority")["error"]
    assert error["kind"] == "SchemaError" and "CaseIterable" in error["message"]


@pytest.mark.parametrize(
    ("job", "kind", "words"),
    [
        ({"schema": '{"type": "string"}, "n": 2'}, "SchemaError", "not JSON"),
        ({"schema": "{}", "options": {"extra": {"stream": False}}}, "InvalidRequest", "stream cannot be in extra"),
        ({"schema": "{}", "images": ["data:image/png;base64,AAAA"]}, "InvalidRequest", "messages[0].content[0]"),
    ],
)
def test_bad_input_is_named(ask, job, kind, words):
    error = ask([], **job)["error"]
    assert error["kind"] == kind and words in error["message"]


@pytest.mark.parametrize("text", ['{"a": [1, tru, 2]}', '["a\\qb", "cdefghijklmnop"]', '{"a" 1}', "[1}", "[[]],[]"])
def test_text_that_stops_being_json_gives_only_sound_partial_values(ask, text):
    outcome = ask([text], call="stream", schema='{"const": 0}', options={"use_grammar": False, "fallback": "raw"})
    partials = [event["value"] for event in outcome["events"] if event["type"] == "partial"]
    assert outcome["reply"]["text"] == text and outcome["error"]["kind"] == "InvalidOutput"
    assert all(value in ({}, {"a": []}, {"a": [1]}, [], [""], ["a"], [1], [[]]) for value in partials), partials


def test_a_redirect_is_not_followed(runner, serve, requests):
    target = f"{serve([ADA_TEXT])}/chat/completions"

    class Redirect(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(f"HTTP/1.0 307 Moved\r\nLocation: {target}\r\nContent-Length: 0\r\n\r\n".encode())

    with HTTPServer(("127.0.0.1", 0), Redirect) as server:
        runner.start({"url": f"http://127.0.0.1:{server.server_port}/v1", "call": "send", "prompt": "Hi."})
        server.handle_request()
        error = runner.outcome()["error"]
    assert error["kind"] == "ServerError" and "307" in error["message"] and not requests


def test_the_pages_examples_run(programs, run, serve):
    script = [ADA_TEXT, '{"name": "Bo", "age": 41, "city": null}', *['{"name": "Kim", "age": 12, "city": null}'] * 2]
    lines = run(*programs.page, serve([*script, call("tide", port="Brest"), "It is 4 m."])).splitlines()
    assert [lines[0], *lines[-3:]] == ["Ada 🦉", "41", "the age must be 18 or more", "It is 4 m."]


def test_the_example_streams_a_contact_and_sets_the_policy(programs, run, serve, requests):
    *partials, last = run(*programs.example, serve([ADA_TEXT])).splitlines()
    assert {"name": "Ad"} in map(json.loads, partials) and last == "Ada 🦉 is 36 and lives in Lyon."
    assert [(options["fallback"], options["max_retries"]) for options in requests] == [("retry", 2)]


def test_the_example_fails_in_the_servers_words(programs, serve):
    with scripted([ADA_TEXT], context=16) as model:
        done = subprocess.run([*programs.example, serve(model)], capture_output=True, encoding="utf-8", timeout=60)
    assert done.returncode != 0 and "maximum context length is 16" in done.stderr


def test_the_example_reads_a_real_models_reply(programs, run, serve, model):
    assert "\nAda Moreau is 36 and lives in " in run(*programs.example, serve(model))
