"""Half-done jobs that the first release wrote, of files that it misread. Each lacks its last row."""

import json
import shutil
from pathlib import Path

import pytest

from rabbet import InvalidRequest

BEGUN = Path(__file__).parents[1] / "formats/batch-1/misread"


def begun(job, name):
    shutil.copytree(BEGUN, job.source.parent, dirs_exist_ok=True)
    job.source = job.source.with_name(name)
    job.output = job.source.with_name(f"{job.source.stem}-out.jsonl")
    return job


def test_rows_keep_their_answers_under_their_real_ids_and_one_that_was_cut_off_has_failed(job):
    cut = "the reply was cut off at its token limit"
    assert begun(job, "ids.jsonl").run() == [("r1", "a"), ("r2", "a"), ("r3", cut), ("r4", "last")]
    assert (job.asked, job.reporter.notes, job.progress.failed, job.rows()[2]["text"]) == (["last"], [], 1, "lo")
    assert job.run(retry_failed=True)[2] == ("r3", "long") and job.asked == ["long"]


def test_its_rows_may_stay_numbered(job):
    assert [row_id for row_id, _ in begun(job, "ids.jsonl").run(id_field="")] == [0, 1, 2, 3]
    assert job.asked == ["last"]


def test_rows_that_were_merged_are_asked_for_and_the_answer_to_the_merged_one_is_kept_aside(job):
    assert [row_id for row_id, _ in begun(job, "quotes.tsv").run()] == list("zabcd") and "Fine" not in job.asked
    [replaced] = job.source.parent.glob("quotes-out.jsonl.job/replaced-*")
    assert "Awful battery" in json.loads(replaced.read_text())["value"]
    assert f"misread when the job began: 1, moved to {replaced}" in job.reporter.notes[-1]


def test_columns_that_it_did_not_use_stay_data(job):
    assert begun(job, "system.csv").run() == [("a", "first"), ("b", "last")] and job.asked == ["last"]
    assert job.rows()[0]["input"] == {"system": "Be brief.", "temperature": "21"}
    assert "begun without its rows' system messages" in job.reporter.notes[0]


def test_its_sampled_lines_cannot_join_those_of_a_greedy_job(job):
    saved = json.loads((BEGUN / "system-out.jsonl.job/settings.json").read_text())
    sampled = begun(job, "system.csv").output.read_text()
    job.output.unlink()
    job.given("in.jsonl", '"a"').run()
    job.output.write_text(job.output.read_text() + sampled)
    assert "temperature" not in saved["settings"]
    with pytest.raises(InvalidRequest, match="other settings"):
        job.run()
