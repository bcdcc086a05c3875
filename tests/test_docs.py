"""Runs the examples of the README and the manual, a page at a time, and builds the manual's site.

The smallest model stands in for those that a page names, so only the form of what is printed can be checked. With
REAL_MODELS=1 the pages' own models run, and a guide must print exactly what it shows.
"""

import csv
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from markdown.extensions.toc import slugify
from support.serving import serving

import rabbet
from rabbet._cli.app import dispatch

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
REAL_MODELS = os.environ.get("REAL_MODELS") == "1"
SERVER = "http://127.0.0.1:8000"
SMALLEST = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = re.compile(r"HuggingFaceTB/(SmolLM2-(360M|1\.7B)-Instruct|SmolLM3-3B:Q4_K_M)")
# An example, and the output that follows it directly, if any.
EXAMPLE = re.compile(r"^```(python|sh)\n(.*?)^```\n(?:\s*^```(json|csv|text)\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
RABBET_COMMAND = re.compile(r"^(?:scripts/)?rabbet (.*)\n", re.MULTILINE)
# These install or wait for a person. The tests of `eval` check its guide's report, and `serving` is a plain `serve`.
NOT_RUN = re.compile(r"scripts/install|rabbet (chat|eval|serve \S+$)")


def tool_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


# The smallest model calls no tool by itself, so a script plays its part.
SCRIPTS = {
    "use-mcp-servers.md": [
        tool_call("count_fruit", fruit="plums"),
        "We have 47 plums.",
        tool_call("order_fruit", fruit="pears", amount=20),
        "That needs the manager.",
    ],
    "build-an-agent.md": [
        tool_call("count_fruit", fruit="plums"),
        "We have 47 plums.",
        tool_call("order_fruit", fruit="pears", amount=500),
        "That needs the manager.",
        tool_call("order_fruit", fruit="pears", amount=20),
        "I ordered 20 pears.",
    ],
}


def examples_of(page):
    """All commands of a tutorial can run. Elsewhere only those that show their output can: the others say MODEL."""
    is_tutorial = page.parent.name == "guides" or page.name == "getting-started.md"
    return [
        (language, code, form, shown)
        for language, code, form, shown in EXAMPLE.findall(page.read_text())
        if language == "python" or ((is_tutorial or shown) and not NOT_RUN.match(code))
    ]


PAGES = [page for page in [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))] if examples_of(page)]


@pytest.fixture(scope="module")
def small_model(smollm):
    """Shared by all pages, many of whose prompts begin alike. An example cannot close it."""
    with rabbet.load(smollm, context=2048) as model, patch.object(model, "close"):
        yield model


def stand_in_loader(small_model, script):
    real_load = rabbet.load

    def load(source, /, **options):
        if script:
            return rabbet.testing.scripted(script)
        is_plain = all(value is None for option, value in options.items() if option != "context")
        return small_model if source == SMALLEST and is_plain else real_load(source, **options)

    return load


class Reader:
    """Runs a page's examples in order, as a reader would."""

    def __init__(self, stack, model):
        self.stack = stack
        self.model = model
        self.names = {"__name__": "__main__"}
        self.url = None

    def run(self, language, code):
        if not REAL_MODELS:
            code = LARGER_MODEL.sub(SMALLEST, code)
        if SERVER in code:
            self.url = self.url or self.stack.enter_context(serving(self.model))
            code = code.replace(SERVER, self.url)
        if language == "python":
            exec(code, self.names)
            return
        # rabbet's commands run in this process, which saves importing everything again for each.
        for index, part in enumerate(RABBET_COMMAND.split(code.replace("\\\n", ""))):
            if index % 2 == 0:
                subprocess.run(["sh", "-ec", part], check=True)
            elif part.startswith("serve "):
                self.serve(shlex.split(part))
            else:
                assert not dispatch(shlex.split(part))

    def serve(self, arguments):
        command = [sys.executable, "-m", "rabbet", *arguments, "--port", "0"]
        server = self.stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        self.stack.callback(server.kill)
        self.url = next(found[1] for line in server.stderr if (found := re.match(r"Serving (.*)/v1", line)))


def parse(form, text):
    """A record for each line of CSV, and for each value of JSON."""
    if form == "json":
        return [json.loads(value) for value in re.split(r"\n(?=\{)", text.strip())]
    header, *rows = csv.reader(text.removeprefix("\ufeff").splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def check_output(form, printed, shown, *, exact):
    if form == "text":
        assert printed == shown if exact else printed.count("\n") == shown.count("\n")
    elif exact:
        assert parse(form, printed) == parse(form, shown)
    else:
        fields = [row.keys() - {"overruled"} for row in parse(form, printed)]  # the smallest model often is
        assert fields == [row.keys() for row in parse(form, shown)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run(page, small_model, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    generator = np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed=None: generator(0 if seed is None else seed))
    if not REAL_MODELS:
        monkeypatch.setattr(rabbet, "load", stand_in_loader(small_model, SCRIPTS.get(page.name)))
    exact = page.parent.name == "guides" if REAL_MODELS else page.name in SCRIPTS

    with ExitStack() as stack:
        monkeypatch.setattr(sys, "stdin", stack.enter_context(Path(os.devnull).open()))
        reader = Reader(stack, small_model)
        for language, code, form, shown in examples_of(page):
            reader.run(language, code)
            printed = capfd.readouterr().out
            if shown:
                check_output(form, printed, shown, exact=exact)


def test_the_site_builds_strictly_and_documents_every_public_name(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path], cwd=ROOT, check=True)
    documented = re.findall(r' id="(rabbet\.[\w.]+)"', (tmp_path / "reference/api/index.html").read_text())
    public = {f"{module.__name__}.{name}" for module in (rabbet, rabbet.testing) for name in module.__all__}
    assert public - set(documented) == {"rabbet.testing"}


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"])
def test_links_outside_the_site_lead_somewhere(name):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", (ROOT / name).read_text()):
        assert (ROOT / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text(), re.MULTILINE)
            assert anchor in [slugify(heading, "-") for heading in headings]
