import ast
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
SCRIPTS = [
    path
    for path in sorted(BENCHMARKS.iterdir())
    if path.is_file() and (path.suffix == ".py" or path.read_bytes().startswith(b"#!/usr/bin/env python"))
]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_all_that_a_benchmark_imports_exists(script, monkeypatch):
    """The scripts take too long to run here, and use internal names, which change."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    imports = [
        node for node in ast.walk(ast.parse(script.read_text())) if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    names = {}
    exec(compile(ast.Module(imports, []), script, "exec"), names)
    assert names.keys() > {"__builtins__"}
