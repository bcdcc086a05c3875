import json
import subprocess
import sys
from argparse import Namespace
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.serving import serving
from support.tiny_models import write_model

from rabbet import testing
from rabbet._bench.client import Server, read_completion
from rabbet._bench.race import Result, connected, race
from rabbet._bench.workloads import Case
from rabbet._runtimes.llama_cpp import tuning

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def figures(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return import_module("figures")


def one_reply(seconds, *, cached):
    usage = {"prompt_tokens": 100, "completion_tokens": 21, "prompt_tokens_details": {"cached_tokens": cached}}
    completion = {"choices": [{"message": {}}], "usage": usage, "timings": {"prompt_ms": 1, "predicted_ms": 1}}
    (result := Result("tokens")).add([Case({})], [read_completion(completion)], seconds)
    return result


@pytest.mark.parametrize(("predictable", "seconds"), [(True, 0.6), (False, 1.4)])
def test_the_speedup_and_its_limit_are_against_the_faster_peer(figures, predictable, seconds):
    results = {"defaults": one_reply(8, cached=60), "drafts": one_reply(6, cached=0), "rabbet": one_reply(2, cached=0)}
    assert figures.comparison(results) == {"peer": "drafts", "speedup": pytest.approx(3)}
    cpu = {"prompt_token_ms": 10, "pass_ms": 50}
    limit = figures.limit(results["rabbet"], list(results.values()), cpu, 3, predictable=predictable)
    assert limit == pytest.approx({"limit_seconds": seconds, "share": seconds / 2, "limit_speedup": 6 / seconds})


def test_a_profile_accounts_for_all_of_rabbets_tokens(figures):
    with testing.noise() as model, serving(model) as url, connected([Server("rabbet", f"{url}/v1")]) as clients:
        result = race(clients, "calls", 1)["rabbet"]
    profile = figures.profile(result.answers)
    assert profile["forced"] + profile["accepted"] + profile["passes"] == result.tally["tokens"]
    assert 0 < profile["prefill_tokens"] < profile["prompt_tokens"]


def test_a_race_does_not_begin_until_rabbet_is_tuned(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(BENCHMARKS)
    tune, arguments = (
        import_module("servers").tune,
        Namespace(gguf=write_model("plain", tmp_path), threads=1, context=512),
    )
    untuned = tune(arguments)
    monkeypatch.delenv("RABBET_TUNE")
    monkeypatch.setenv("RABBET_HOME", str(tmp_path))
    monkeypatch.setattr(tuning, "_LOAD_SAMPLE_SECONDS", 0)
    monkeypatch.setattr(tuning, "_had_cores", lambda *_: False)
    with pytest.raises(SystemExit, match="too busy"):
        tune(arguments)
    monkeypatch.setattr(tuning, "_had_cores", lambda *_: True)
    assert tune(arguments)["costs"] != untuned["costs"]


def test_the_chart_and_the_report_show_medians(tmp_path):
    servers = {"drafts": {"peak_mib": 200, "right": 7, "fields": 9}, "rabbet": {"peak_mib": 210, "right": 8}}
    row = {"row": "file", "model": "<m>", "peer": "drafts", "limit_speedup": 3, "share": 0.5, "servers": servers}
    results = tmp_path / "results"
    results.write_text("".join(f"{json.dumps(row | {'speedup': ratio})}\n" for ratio in (1.5, 0.5, 9)))
    svg = ElementTree.fromstring(subprocess.check_output([sys.executable, BENCHMARKS / "chart", results]))
    assert [element.text for element in svg if element.get("class") == "value"] == ["1.50×"]
    report = subprocess.check_output([sys.executable, BENCHMARKS / "report", results], encoding="utf-8").splitlines()
    assert report[2] == "| Rewriting a file | **1.50×** | 3.00× | 50% | drafts | 7, 8 of 9 |"
    assert report[3].startswith("| Peak memory, 210 MiB against 200 | **1.05×** |")
