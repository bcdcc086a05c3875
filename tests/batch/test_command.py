import csv
import json
import random
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest

TESTS = Path(__file__).parents[1]
# Imports once, and then forks a `rabbet batch` for each line that it is sent. With a count, that process kills itself
# on entering its nth line of the job's code, so that a seed gives the moments, and tidying is hit as well as answering.
FORKER = """
import gc, json, os, resource, signal, sys
import support.echo as echo, rabbet, rabbet._batch.job, rabbet._batch.parquet
from rabbet._cli.app import dispatch
from rabbet._core.options import Options

WRITERS = ("batch/output.py", "batch/export.py")

def trace(frame, event, _):
    global left
    if (left := left - 1) == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return trace

rabbet.load = lambda *_, **__: echo.echo_model()
os.fsync = lambda _: None  # it guards against a power cut, not a kill
Options.of({})  # built once, and not in each child
gc.disable()
for line in sys.stdin:
    arguments, left, size = json.loads(line)
    if not (child := os.fork()):
        if size:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        if left:
            sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename.endswith(WRITERS) else None)
        os._exit(dispatch(["batch", "echo", *arguments]) or 0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def forker():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", FORKER], cwd=TESTS, text=True, **pipes)


def run(process, job, *flags, killed_after=None, file_size=None):
    command = [[str(job.source), str(job.output), *flags], killed_after, file_size]
    print(json.dumps(command), file=process.stdin, flush=True)
    return int(process.stdout.readline())


def whole_rows(job):
    return [json.loads(line) for line in job.output.read_bytes().split(b"\n")[:-1]] if job.output.exists() else []


def test_a_job_that_is_killed_at_20_random_moments_ends_with_each_row_once(job):
    chance, done = random.Random(8), set()
    rows = [{"id": number, "prompt": f"text {number}" if number % 50 else ""} for number in range(400)]
    with forker() as process:
        for turn in range(20):
            rows[chance.randrange(100)]["prompt"] = f"changed {turn}"
            rows.append({"id": len(rows), "prompt": "new"})
            job.write(*rows)
            moment = chance.randint(1, 800 + 16 * len(done))
            assert run(process, job, *["--retry-failed"] * (turn % 2), killed_after=moment) == -signal.SIGKILL
            ids = [row["id"] for row in whole_rows(job)]
            assert len(ids) == len(set(ids)) and {each for each in done if each >= 100 and each % 50} <= set(ids)
            done = set(ids)
        assert len(done) > 100 and run(process, job) == 3
    assert [(row["id"], row.get("value", "")) for row in job.rows()] == [(row["id"], row["prompt"]) for row in rows]


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_table_is_whole_or_absent_wherever_its_job_is_killed(job, name):
    def table():
        if name == "out.csv":
            return [*csv.DictReader(job.output.read_text("utf-8-sig").splitlines())]
        return pyarrow.parquet.read_table(job.output).to_pylist()

    job.output, rows, statuses = job.output.with_name(name), [], []
    with forker() as process:
        for moment in range(40, 1000, 31):  # through answering, writing the table and replacing the one before
            rows += [{"id": f"r{moment}", "prompt": f"text {moment}"}] * (not statuses or statuses[-1] == 0)
            job.write(*rows)
            statuses.append(run(process, job, killed_after=moment // 2))
            assert not job.output.exists() or all(row["value"] == row["prompt"] for row in table())
        assert set(statuses) == {-signal.SIGKILL, 0} and run(process, job) == 0
    assert [(row["id"], row["value"]) for row in table()] == [(row["id"], row["prompt"]) for row in rows]


def test_a_job_goes_on_after_a_full_disk(job):
    job.write(*(prompts := [f"text {number}" for number in range(300)]))
    with forker() as process:
        assert [run(process, job, file_size=size) for size in (10, 1000, 5001)] == [1, 1, 1]
        assert job.output.stat().st_size == 5001 and (answered := whole_rows(job))
        job.write("first", *prompts)  # so that it also fails while it numbers the rows anew
        assert run(process, job, file_size=2000) == 1 and whole_rows(job) == answered
        assert run(process, job) == 0
        errors = process.communicate()[1]
    assert errors.count("File too large. No row is lost") == 4 and "Traceback" not in errors
    assert [(row["id"], row["value"]) for row in job.rows()] == list(enumerate(["first", *prompts]))


def test_a_rows_text_cannot_steer_the_terminal_that_shows_the_log(job):
    job.source = job.source.with_name("texts")
    job.source.mkdir()
    (job.source / "a").write_text("sound")
    (job.source / "\x1b[2J").write_text("")
    with forker() as process:
        assert run(process, job) == 3
        errors = process.communicate()[1]
    assert r"failed: \x1b[2J:" in errors and "\x1b" not in errors


def test_a_table_on_a_real_model(smollm, tmp_path):
    people = "key;text\r\nada;Ada Moreau, 36, lives in Lyon.\r\nnobody;\r\nbo;Bo Lind, 52, lives in Oslo.\r\n"
    (tmp_path / "people.csv").write_bytes(people.encode("utf-8-sig"))
    flags = ["--schema", TESTS.parent / "examples/contact.json", "--prompt", "{text}", "--id=key", "--temperature=0"]
    command = [sys.executable, "-m", "rabbet", "batch", smollm, "people.csv", "out.jsonl", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    ada, nobody, bo = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert ada["value"] == {"name": "Ada Moreau", "age": 36, "city": "Lyon"} and bo["value"]["age"] == 52
    assert (nobody["id"], nobody["error"]) == ("nobody", "line 3: the row has no text in 'text'")
    assert (done.returncode, done.stdout) == (3, "") and "3 of 3 rows, 1 failed" in done.stderr
