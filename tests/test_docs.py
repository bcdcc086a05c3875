"""Runs the examples of the README and the manual, a page at a time, on the smallest model."""

import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from support.serving import serving

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMANDS = re.compile(r"^```sh\n([^`]*)```\s*```json\n([^`]*)```", re.MULTILINE)  # those that show their result
SERVER = "http://127.0.0.1:8000"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed=None: generator(0 if seed is None else seed))
    names = {"__name__": "__main__"}
    examples = EXAMPLE.findall(page.read_text())
    with serving(request.getfixturevalue("model")) if SERVER in "".join(examples) else nullcontext(SERVER) as url:
        for example in examples:
            exec(
                compile(example.replace("SmolLM2-360M", "SmolLM2-135M").replace(SERVER, url), str(page), "exec"), names
            )
    assert "rabbet" in names


@pytest.mark.parametrize("page", [page for page in PAGES if COMMANDS.search(page.read_text())], ids=lambda p: p.name)
def test_commands_give_json_with_the_keys_that_are_shown(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for commands, shown in COMMANDS.findall(page.read_text()):
        script = commands.replace("SmolLM2-360M", "SmolLM2-135M").replace("scripts/rabbet", "rabbet")
        printed = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=environment, input="", text=True)
        lines = (printed or (tmp_path / "contacts.jsonl").read_text()).splitlines()
        assert [json.loads(line).keys() for line in lines] == [json.loads(line).keys() for line in shown.splitlines()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
