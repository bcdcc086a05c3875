"""The TypeScript package, as `npm pack` makes it and a project installs it: in Node, in Chromium and in the manual."""

import json
import re
import shutil
import tempfile
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import sync_playwright
from support.client_scripts import ADA, ADA_TEXT, call
from support.fakes import recording_prompts
from support.sdk_cases import CASES, check, running
from support.sse_proxy import listening

from rabbet.testing import scripted

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "sdks/typescript"
MANUAL = re.compile(r"^```ts\n(.*?)^```", re.DOTALL | re.MULTILINE)
IMPORTS = {"rabbet": "/node_modules/rabbet/dist/index.js", "zod": "/node_modules/zod/index.js"}
PAGE = f"""<!doctype html><script type="importmap">{json.dumps({"imports": IMPORTS})}</script>
<script type="module">
import {{ outcomeOf }} from "/outcome.js";
window.start = (job) => {{
  window.controller = new AbortController();
  window.outcome = outcomeOf(job, controller.signal).then(JSON.stringify);
}};
</script>"""


@pytest.fixture(scope="module")
def project(run):
    """A folder with the package installed, and the programs that use it checked and compiled."""
    if not shutil.which("npm") or not (ROOT / "node_modules").is_dir():
        pytest.skip("needs Node 20 or newer, and the npm packages that scripts/test installs")
    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as name:  # tsc and Node's types are in a folder above
        folder, offline = Path(name), ["--offline", "--no-audit", "--no-update-notifier"]
        source = shutil.copytree(PACKAGE, folder / "source", ignore=shutil.ignore_patterns("dist"))
        run("npm", "pack", source, "--pack-destination", folder, *offline)
        (folder / "package.json").write_text('{"type": "module"}')
        run("npm", "install", "--prefix", folder, *folder.glob("*.tgz"), *offline)
        (folder / "node_modules/zod").symlink_to(ROOT / "node_modules/zod")
        for program in [*PACKAGE.glob("test/*.ts"), ROOT / "examples/contact.ts"]:
            shutil.copy(program, folder)
        (folder / "manual.ts").write_text("".join(MANUAL.findall((ROOT / "docs/reference/typescript.md").read_text())))
        config = {"extends": "../../tsconfig.json", "compilerOptions": {"rootDir": ".", "outDir": "."}}
        (folder / "tsconfig.json").write_text(json.dumps(config | {"include": ["*.ts"], "exclude": []}))
        run("node", "node_modules/typescript/bin/tsc", "-p", folder)
        yield folder


@pytest.fixture(scope="module")
def node(project):
    with running(["node", project / "runner.js"]) as runner:
        yield runner


class TestInChromium:
    @pytest.fixture(scope="class")  # no longer, since its event loop is in the way of other tests' loops
    @staticmethod
    def page(project):
        """Of another origin than the server's."""
        if not (chromium := shutil.which("chromium")):
            pytest.skip("chromium is not on PATH")
        (project / "index.html").write_text(PAGE)
        with (
            listening(partial(SimpleHTTPRequestHandler, directory=project)) as url,
            sync_playwright() as playwright,
            playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"]) as browser,
        ):
            (page := browser.new_page()).goto(url)
            yield page

    @pytest.mark.parametrize("name", CASES)
    def test_case(self, name, page):
        runner = SimpleNamespace(
            start=lambda job: page.evaluate("(job) => start(job)", job),
            cancel=lambda: page.evaluate("controller.abort()"),
            outcome=lambda: json.loads(page.evaluate("outcome")),
        )
        check(name, runner)

    def test_a_page_that_is_not_allowed_is_told_the_flag(self, page, serve):
        page.evaluate("(url) => start({url, call: 'send', prompt: 'Hi.'})", serve([]))
        assert f"--allow-origin {page.url.rstrip('/')}?" in json.loads(page.evaluate("outcome"))["error"]["message"]


@pytest.mark.parametrize("name", CASES)
def test_case_in_node(name, node):
    check(name, node)


def test_what_is_typescripts_own(project, run, serve, monkeypatch):
    trip, odd_keys = '{"by": "rail", "on": "2031-05-02"}', '{"__proto__": {"a": 1}, "b": "ray"}'
    with scripted(
        [trip, "[1, 2]", odd_keys, call("tide", port="Paris"), call("tide", port="Brest"), "On and on.", "[3]"]
    ) as model:
        prompts = recording_prompts(model)
        monkeypatch.setenv("SERVER", serve(model))
        run("node", project / "package.test.js")
    assert '"rail"' in prompts[0] and "json-schema.org" not in prompts[0]  # small models copy Zod's $schema
    assert (
        len(prompts) == 7 and "the call was not run, because the call to tide is invalid: /port: is not" in prompts[4]
    )


def test_the_playground_has_the_present_build(project):
    built, served = project / "node_modules/rabbet/dist", ROOT / "src/rabbet/_server/playground/static/client"
    fresh, kept = ({file.name: file.read_text() for file in folder.glob("*.js")} for folder in (built, served))
    assert fresh == kept, "run: npm run playground --prefix sdks/typescript"


def test_the_example(project, run, serve):
    *partials, last = run("node", project / "contact.js", serve([ADA_TEXT])).splitlines()
    assert '{"name":"Ad"}' in partials and json.loads(partials[-1]) == ADA
    assert last == "Ada 🦉 is 36 and lives in Lyon."


def test_the_example_on_a_real_model(project, run, serve, model):
    assert "\nAda Moreau is 36 and lives in " in run("node", project / "contact.js", serve(model))


def test_the_manual(project, run, serve):
    child = '{"name": "Ada", "age": 6, "city": "Lyon"}'
    url = serve(
        [ADA_TEXT, "36", ADA_TEXT, child, ADA_TEXT, call("tide", port="Brest"), "It is 4 m.", "Once upon a time."]
    )
    program = project / "manual.js"
    program.write_text(program.read_text().replace("http://127.0.0.1:8000/v1", url))
    assert "It is 4 m.\n" in run("node", program)
