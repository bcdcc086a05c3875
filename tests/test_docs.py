"""Runs the Python examples of the README and the manual, a page at a time, on the smallest model."""

import re
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from serving import serving

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
