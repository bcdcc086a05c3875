import json

import pytest
from support.echo import Quiet, echo_model

from rabbet._batch.job import run_job
from rabbet._batch.settings import Settings


class Job:
    """Runs jobs on one output, and notes what the model is asked."""

    def __init__(self, folder):
        self.source, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.before = lambda text, queue: None

    def write(self, *rows):
        self.source.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def given(self, name, content):
        self.source = self.source.with_name(name)
        self.source.write_bytes(content if isinstance(content, bytes) else content.encode())
        return self

    def run(self, **settings):
        self.finish(**settings)
        return [(row["id"], row["value"] if "value" in row else row["error"]) for row in self.rows()]

    def finish(self, *, model="echo", retry_failed=False, **settings):
        """`model` is one, or the name of one that echoes."""
        self.asked, self.reporter = [], Quiet()
        echo = echo_model(lambda text, queue: self.asked.append(text) or self.before(text, queue), name=model)
        loaded = echo if isinstance(model, str) else model
        self.progress = run_job(
            lambda: loaded, self.source, self.output, Settings(**settings), self.reporter, retry_failed=retry_failed
        )

    def rows(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)
