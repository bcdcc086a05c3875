import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.serving import serving

from rabbet.testing import scripted

ROOT = Path(__file__).parents[2]
CLIENT_SETTINGS = ("OPENAI_", "ANTHROPIC_", "LANGSMITH_", "LANGCHAIN_", "LOGFIRE_", "OTEL_")


@pytest.fixture(autouse=True)
def factory_settings(monkeypatch):
    """A developer's own keys, endpoints and tracing stay out of the clients, which talk to the server alone."""
    for name in [name for name in os.environ if name.startswith(CLIENT_SETTINGS)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("PYDANTIC_AI_NO_VERSION_CHECK", "1")


@pytest.fixture
def serve():
    """Serves a model, or else a script of replies, and gives the base URL."""
    with ExitStack() as stack:

        def start(model):
            if isinstance(model, list):
                model = stack.enter_context(scripted(model))
            return stack.enter_context(serving(model)) + "/v1"

        yield start


@pytest.fixture(scope="session")
def run():
    """Runs a program that must succeed, and gives what it printed."""

    def output(*command):
        done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", timeout=240)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return output


@pytest.fixture(scope="session")
def javascript(run):
    """The folder of the project's TypeScript, checked and compiled."""
    if not shutil.which("node") or not (ROOT / "node_modules").is_dir():
        pytest.skip("needs Node 20 or newer, and the npm packages that scripts/test installs")
    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as folder:  # Node looks for packages in the folders above.
        run("node", "node_modules/typescript/bin/tsc", "--outDir", folder)
        yield Path(folder)
