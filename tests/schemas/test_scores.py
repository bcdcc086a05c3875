import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared" / "schemas"


@pytest.mark.skipif(not DATA.is_dir(), reason="the public schemas are not beside the project")
@pytest.mark.parametrize(("name", "every", "percent"), [("maskbench", 25, 99), ("suite", 1, 95)])
def test_public_schemas_are_enforced(name, every, percent):
    flags = [f"--every={every}", "--respell"]
    command = [sys.executable, ROOT / "benchmarks" / "score-schemas", DATA / f"{name}.jsonl.gz", *flags]
    score = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert score["accepts_invalid"] == 0 and score["percent"] >= percent
