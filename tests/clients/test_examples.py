"""The clients in examples/, compiled and run. Kotlin and Swift are skipped without their compilers."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support.client_scripts import ADA_TEXT

from rabbet import Chat
from rabbet.testing import scripted

GSON = Path(os.environ.get("GSON_JAR", "/usr/share/java/gson.jar"))


@pytest.fixture(scope="module")
def typescript(javascript):
    return ["node", javascript / "examples/contact.js"]


@pytest.fixture(scope="module")
def kotlin(run, tmp_path_factory):
    if not shutil.which("kotlinc") or not GSON.exists():
        pytest.skip("needs kotlinc, and Debian's libgoogle-gson-java or GSON_JAR")
    jar = tmp_path_factory.mktemp("kotlin") / "contact.jar"
    run("kotlinc", "-Werror", "-cp", GSON, "examples/contact.kt", "-d", jar)
    return ["kotlin", "-Dstdout.encoding=UTF-8", "-cp", f"{GSON}{os.pathsep}{jar}", "ContactKt"]


@pytest.fixture(scope="module")
def swift(run, tmp_path_factory):
    if not shutil.which("swiftc"):
        pytest.skip("needs swiftc")
    program = tmp_path_factory.mktemp("swift") / "contact"
    run("swiftc", "-warnings-as-errors", "examples/contact.swift", "-o", program)
    return [program]


@pytest.fixture(params=["typescript", "kotlin", "swift"])
def example(request):
    return request.getfixturevalue(request.param)


def test_it_streams_a_contact_and_sets_the_policy(example, run, serve, monkeypatch):
    requests, stream = [], Chat.stream

    def recording(*arguments, **options):
        requests.append(options)
        return stream(*arguments, **options)

    monkeypatch.setattr(Chat, "stream", recording)
    assert run(*example, serve([ADA_TEXT])) == f"{ADA_TEXT}\nAda 🦉 is 36 and lives in Lyon.\n"
    assert [(options["fallback"], options["max_retries"]) for options in requests] == [("retry", 2)]


def test_it_fails_in_the_servers_words(example, serve):
    url = serve(scripted([ADA_TEXT], context=16))
    done = subprocess.run([*example, url], capture_output=True, encoding="utf-8", timeout=60)
    assert done.returncode != 0 and "context" in done.stderr


def test_it_reads_a_real_models_reply(example, run, serve, model):
    assert "\nAda Moreau is 36 and lives in " in run(*example, serve(model))
