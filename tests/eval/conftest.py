import json
import math
import re

import pytest
from support.echo import Echo

import rabbet
from rabbet._backends.backend import Capabilities
from rabbet._chat.model import Model
from rabbet._cli.app import dispatch
from rabbet._core.events import Finish, Logprob, TextDelta, Usage


class Oracle(Echo):
    """Answers each prompt from a table. In an answer, `<0.5>` is the probability of the character after it."""

    def __init__(self, name, evaluation):
        self.capabilities = Capabilities(grammar=True, images=False, logprobs=True, slots=1)
        self._name, self._evaluation = name, evaluation
        evaluation.log.append(f"load {name}")

    def start(self, turn, queue):
        self._evaluation.turns.append(turn)
        answer = self._evaluation.answers[self._name].get(turn.messages[-1].text, "no JSON")
        if isinstance(answer, BaseException):
            raise answer
        answer, overruled = answer if isinstance(answer, tuple) else (answer, ())
        tokens = re.findall(r"(?:<(0\.\d+)>)?(.)", answer if isinstance(answer, str) else json.dumps(answer))
        logprobs = (Logprob(token=text, bytes=text.encode(), logprob=math.log(float(p or 1))) for p, text in tokens)
        queue.put(TextDelta("".join(text for _, text in tokens), logprobs=tuple(logprobs)))
        queue.put(Finish("stop", Usage(), overruled=overruled))

    def close(self):
        self._evaluation.log.append(f"close {self._name}")


class Evaluation:
    def __init__(self, folder, capsys):
        self.folder, self.capsys = folder, capsys
        self.answers, self.log, self.turns = {"m": {}}, [], []

    def run(self, schema, rows, *flags, model="m", name=None):
        """Rows are a table's text, or else objects. Gives what was printed."""
        source = self.folder / (name or ("in.csv" if isinstance(rows, str) else "in.jsonl"))
        source.write_text(rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows))
        (self.folder / "schema.json").write_text(json.dumps(schema))
        self.status = dispatch(["eval", model, source.name, "--schema", "schema.json", "--max-retries", "0", *flags])
        printed, self.errors = self.capsys.readouterr()
        return printed

    def metrics(self, schema, pairs, *flags):
        """Of one run, on pairs of an expected value and a reply."""
        self.answers["m"] = {f"row {n}": reply for n, (_, reply) in enumerate(pairs)}
        rows = [{"id": n, "prompt": f"row {n}", "expected": expected} for n, (expected, _) in enumerate(pairs)]
        printed = self.run(schema, rows, "--json", "--rows", *flags)
        assert not self.status, self.errors
        return json.loads(printed)["runs"][0]


@pytest.fixture
def evaluation(tmp_path, capsys, monkeypatch):
    made, load = Evaluation(tmp_path, capsys), rabbet.load
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        rabbet, "load", lambda name, /, **o: Model(Oracle(name, made)) if name in made.answers else load(name, **o)
    )
    return made
