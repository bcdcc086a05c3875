"""What the rows of a job share is prefilled once, and by a later run not at all."""

import errno
import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime
from functools import partial

import numpy as np
import pytest
from support.echo import Quiet
from support.prefill import PrefillCount, ways_to_run
from support.tiny_models import KINDS, write_model

import rabbet
from rabbet._batch.job import run_job
from rabbet._batch.settings import Settings
from rabbet._cli.app import dispatch
from rabbet._engine.kv import prefix_files
from rabbet._engine.kv.offload import Block
from rabbet._engine.kv.prefix_files import PrefixFiles
from rabbet._engine.kv.snapshot import Snapshot
from rabbet.testing._models import CHATML

INSTRUCTION = "Find the person in the text, and give the name as it is written there. Never guess. " * 3
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
TEXTS = [f"{letter} is a PRIVATE person of some age." for letter in "abcdef"]
WAYS = ways_to_run(INSTRUCTION, SCHEMA, TEXTS)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("RABBET_HOME", str(tmp_path / "home"))
    return PrefixFiles(tmp_path / "home" / "prefixes", min_free=0)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return {kind: write_model(kind, tmp_path_factory.mktemp(kind)) for kind in KINDS}


def saved_texts(files):
    """A token is a byte."""
    layouts = (json.loads(path.read_bytes().split(b"\n")[2]) for path in files.folder.glob("*"))
    return [bytes(token for token in layout["tokens"] if token < 256).decode() for layout in layouts]


@pytest.mark.parametrize(
    ("kind", "way"), [*(("hybrid", way) for way in WAYS), *((kind, "template") for kind in KINDS if kind != "hybrid")]
)
def test_what_rows_share_is_prefilled_once(tiny, kind, way, files, tmp_path):
    with rabbet.load(tiny[kind], threads=1, context=4096) as model:
        counted = PrefillCount(model)
        WAYS[way](model, tmp_path, files)
    assert len(counted.prompts) >= len(TEXTS)
    # Where only the rows tell what they share, so small a model may be past that before the second row comes.
    # A document's parts have a schema of their own, and share only its first words with whole documents.
    twice = counted.shared if way in ("map", "map-retries", "openai-one-message", "documents") else 0
    assert counted.total < counted.least + twice + len(INSTRUCTION) // 2
    assert all("PRIVATE" not in text for text in saved_texts(files))
    assert len(saved_texts(files)) == {"documents": 2, "map": 0, "map-retries": 0}.get(way, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_the_next_run_starts_from_the_file_and_answers_alike(tiny, kind, files, tmp_path):
    def run(name):
        with rabbet.load(tiny[kind], threads=1, context=4096, cache_type="f32") as model:
            counted, folder = PrefillCount(model), tmp_path / name
            folder.mkdir()
            ways_to_run(INSTRUCTION, SCHEMA, TEXTS, logprobs=True)["openai"](model, folder, files)
        bodies = [json.loads(line)["response"]["body"] for line in (folder / "out.jsonl").read_text().splitlines()]
        return counted, [token["logprob"] for body in bodies for token in body["choices"][0]["logprobs"]["content"]]

    (first, cold), (again, warm) = run("first"), run("again")
    assert first.total - again.total >= first.shared > len(INSTRUCTION)
    assert cold and warm == pytest.approx(cold, abs=1e-3)
    (path,) = files.folder.iterdir()
    assert (stat.S_IMODE(path.stat().st_mode), stat.S_IMODE(files.folder.stat().st_mode)) == (0o600, 0o700)


@pytest.fixture
def prefilled(tiny, files, tmp_path):
    """Runs a job on a newly loaded model, and gives the tokens that it prefilled."""

    def run(rows=TEXTS[:2], *, load={}, options={}, kind="plain", files=files, **settings):  # noqa: B006
        source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        source.write_text("".join(json.dumps(row) + "\n" for row in rows))
        output.unlink(missing_ok=True)
        if not (isinstance(rows[0], dict) and "body" in rows[0]):
            settings = {"system": INSTRUCTION, "options": {"max_tokens": 1, **options}} | settings
        with rabbet.load(tiny[kind], threads=1, context=1024, **load) as model:
            counted, run.reporter = PrefillCount(model), Quiet()
            assert run_job(lambda: model, source, output, Settings(**settings), run.reporter, prefix_files=files).done
        assert len(counted.prompts) == len(rows)
        return counted.total

    return run


def asked(system, text, **fields):
    return {"messages": [{"role": "system", "content": system}, {"role": "user", "content": text}], **fields}


def requests(*bodies):
    return [{"custom_id": str(index), "body": {"max_tokens": 1, **body}} for index, body in enumerate(bodies)]


def choice_of(word):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": [word]}}}}


@pytest.mark.parametrize(
    "rows",
    [
        ["PRIVATE " * 20],
        ["PRIVATE " * 20 + "one", "PRIVATE " * 20 + "two"],
        [asked("PRIVATE " * 20, "one")] * 2,
        [asked("PRIVATE " * 20, "one"), asked("PRIVATE " * 20, "two"), asked("other", "three")],
        requests(asked("PRIVATE " * 20, "one")),
        requests(asked(INSTRUCTION, "one", **choice_of("PRIVATE")), asked(INSTRUCTION, "two", **choice_of("x"))),
    ],
    ids=["one row", "alike", "twice", "not all", "one request", "own schema"],
)
def test_no_row_s_own_text_is_saved(prefilled, files, rows):
    prefilled(rows)
    assert all("PRIVATE" not in text for text in saved_texts(files))
    assert len(saved_texts(files)) == ("custom_id" not in rows[0])


@pytest.mark.parametrize(
    "change",
    [
        {"kind": "sliding"},
        {"load": {"cache_type": "f32"}},
        {"options": {"cache_salt": "other"}},
        {"options": {"cache_prompt": False}},
    ],
    ids=str,
)
def test_a_file_serves_only_its_own_model_and_salt(prefilled, change):
    cold = prefilled()
    assert prefilled(**change) >= cold > prefilled() + len(INSTRUCTION)


def test_a_template_s_new_date_costs_only_the_prefill(prefilled, monkeypatch):
    dated = {"chat_template": "{{ strftime_now('%Y') }}" + CHATML}
    cold = prefilled(load=dated)
    assert prefilled(load=dated) < cold
    monkeypatch.setattr("rabbet._batch.settings.datetime", type("Later", (datetime,), {"now": lambda: datetime.max}))
    assert prefilled(load=dated) == cold


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: path.write_bytes(path.read_bytes()[:-4] + b"oops"),
        lambda path: (path.parents[1] / "state.key").unlink(),
    ],
    ids=["empty", "cut", "changed", "foreign"],
)
def test_a_damaged_file_costs_the_prefill_and_is_replaced(prefilled, files, damage):
    cold = prefilled()
    damage(*files.folder.iterdir())
    assert prefilled() == cold > prefilled()


def test_a_full_or_unusable_disk_does_not_fail_the_job(prefilled, files, tmp_path, monkeypatch):
    def fill(file, *_):
        file.write(b"some")
        raise OSError(errno.ENOSPC, "No space left on device")

    cold = prefilled(files=replace(files, folder=tmp_path / "in.jsonl" / "no folder"))
    assert prefilled(files=replace(files, min_free=1 << 60)) == prefilled(files=replace(files, max_bytes=9)) == cold
    assert prefilled(files=replace(files, folder=tmp_path / ("too long" * 99))) == cold
    monkeypatch.setattr(prefix_files, "write_snapshot", fill)
    assert prefilled() == cold
    assert (list(files.folder.iterdir()), prefilled.reporter.notes) == ([], [])


def snapshot(fill=0):
    return Snapshot([1], [Block(np.full(1 << 20, fill, np.uint8), 1)], {}, 0)


def test_the_least_recently_used_files_go_first_and_old_ones_in_any_case(files):
    files = replace(files, max_bytes=7 << 19)
    for age, key in enumerate("cba", 1):
        assert files.write(key, snapshot())
        os.utime(path := files.folder / f"{key}.kv", (0, path.stat().st_mtime - age))
    assert files.read("a") and files.write("d", snapshot())
    assert sorted(path.stem for path in files.folder.iterdir()) == ["a", "c", "d"]
    os.utime(files.folder / "c.kv", (0, 0))
    (files.folder / "d.kv").rename(files.folder / "e.kv")
    files.evict()
    assert files.read("e") is None and not (files.folder / "c.kv").exists()


def test_an_old_file_goes_at_a_job_that_has_no_prefix(prefilled, files):
    assert files.write("a", snapshot())
    os.utime(files.folder / "a.kv", (0, 0))
    prefilled(system="Be brief.")
    assert not list(files.folder.iterdir())


def test_jobs_at_once_read_only_whole_files(files):
    files.write("a", snapshot())

    def use(fill):
        return files.write("a", snapshot(fill)) and np.ptp(files.read("a").blocks[0].state) == 0

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(use, range(20)))
    assert [path.name for path in files.folder.iterdir()] == ["a.kv"]


def test_the_command_says_where_the_prefix_is_and_can_keep_none(tiny, files, tmp_path, monkeypatch, capfd):
    def run(output, *flags):
        arguments = [tiny["plain"], source, tmp_path / output, "--system", INSTRUCTION, "--regex", "[ab]", *flags]
        assert not dispatch(["batch", *map(str, arguments), "--threads=1", "--context=1024"])
        return str(files.folder) in capfd.readouterr().err, files.folder.exists()

    (source := tmp_path / "in.jsonl").write_text('"Ada"\n')
    monkeypatch.setattr("rabbet._engine.kv.prefix_files.PrefixFiles", partial(PrefixFiles, min_free=0))
    monkeypatch.setenv("RABBET_PREFIX_CACHE", "0")
    assert run("1.jsonl") == (False, False)
    monkeypatch.delenv("RABBET_PREFIX_CACHE")
    assert run("2.jsonl", "--no-prefix-cache") == (False, False)
    assert run("3.jsonl") == (True, True)


def test_a_long_instruction_after_the_row_s_text_is_pointed_out(job):
    job.write({"text": "Ada"})
    job.finish(prompt="{text}" + INSTRUCTION * 2)
    assert "reads again for each row" in job.reporter.notes[0]
