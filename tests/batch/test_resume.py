import json
import random
import shutil
from pathlib import Path

import pytest
from support.echo import SCHEMA, Echo, answer

import rabbet
from rabbet import InvalidRequest, Schema
from rabbet._batch.job import Progress

FORMATS = Path(__file__).parents[1] / "formats"


def row(row_id, prompt):
    return {"id": row_id, "prompt": prompt}


def refusing(*texts):
    def before(text, queue):
        if text in texts:
            raise rabbet.ContextOverflow(9, 9)

    return before


def test_only_new_and_changed_rows_are_asked_and_no_answer_is_thrown_away(job):
    job.write(row("a", "1"), row("b", "2"), row("c", "3"))
    job.run()
    job.write(row("d", "4"), {**row("c", "3"), "note": "new"}, row("a", "5"))
    assert job.run() == [("d", "4"), ("c", "3"), ("a", "5")] and sorted(job.asked) == ["4", "5"]
    replaced = job.output.with_name("out.jsonl.job") / f"replaced-{job.rows()[0]['job']}.jsonl"
    assert job.reporter.notes == [f"Answers to rows that have changed or gone: 2, moved to {replaced}"]
    job.output.write_text(job.output.read_text() + replaced.read_text())
    job.write(row("a", "1"), row("b", "2"))
    assert job.run() == [("a", "1"), ("b", "2")] and not job.asked


def test_numbers_keep_the_model_s_digits_even_when_their_line_is_written_again(job):
    digits = f"[12345678901234567.89, 0.1000000000000000055511, 19.90, 1e-7, {'7' * 40}]"
    job.before = lambda text, queue: answer(queue, f'{{"a": {digits},\n"n": 1e3}}') or True
    for prompts in (["x"], ["y", "x"]):  # the row gets another id
        job.write(*prompts)
        job.run(schema=Schema({"properties": {"n": {"type": "integer"}}}))
        assert job.output.read_text().count(f'"value": {{"a": {digits}, "n": 1000}}') == len(prompts)
    assert job.asked == ["y"]


def test_rows_without_ids_are_known_wherever_they_move(job):
    chance = random.Random(0)
    earlier = []
    for _ in range(15):
        prompts = chance.choices("abcdefgh", k=chance.randint(1, 14))
        job.write(*prompts)
        assert job.run() == list(enumerate(prompts))
        assert len(job.asked) == sum(max(0, prompts.count(each) - earlier.count(each)) for each in set(prompts))
        earlier = prompts


def test_failed_rows_are_asked_again_only_on_request(job):
    job.write("a", "b")
    job.before = refusing("a")
    failed = job.run()
    job.before = refusing()
    assert (job.run(), job.asked, job.progress.failed) == (failed, [], 1)
    assert (job.run(retry_failed=True), job.asked, job.progress.failed) == ([(0, "a"), (1, "b")], ["a"], 0)


def test_a_row_that_was_cut_off_can_be_retried_with_more_tokens(job):
    job.write("a")
    job.before = lambda text, queue: answer(queue, '{"echo', "length") or True
    job.run(schema=Schema(SCHEMA), options={"max_tokens": 2})
    assert "cut off" in job.rows()[0]["error"] and job.rows()[0]["text"] == '{"echo'
    job.before = refusing()
    assert job.run(schema=Schema(SCHEMA), options={"max_tokens": 99}, retry_failed=True) == [(0, {"echo": "a"})]


def test_text_that_was_cut_off_is_no_value_and_can_be_retried_with_more_tokens(job):
    job.write("a")
    job.before = lambda text, queue: answer(queue, "Once", "length") or True
    assert job.run(options={"max_tokens": 1}) == [(0, "the reply was cut off at its token limit")]
    assert job.rows()[0]["text"] == "Once" and job.progress.failed == 1
    job.before = refusing()
    assert job.run(options={"max_tokens": 99}, retry_failed=True) == [(0, "a")]


def test_any_text_stays_on_its_line(job):
    job.write(row("\ud800", text := "é\n\r\x85\u2028\u2029\x0b\ud800"), row(10**30, "a"))
    assert job.run() == job.run() == [("\ud800", text), (10**30, "a")] and not job.asked


def test_an_output_that_is_cut_anywhere_is_repaired(job):
    job.write("é", "b")
    job.run()
    whole = job.output.read_bytes()
    for torn in [*(whole[:length] for length in range(0, len(whole), 3)), whole[:-1], whole[:-9] + bytes(99)]:
        job.output.write_bytes(torn)
        job.run()
        assert job.output.read_bytes() == whole and len(job.asked) == 2 - torn.count(b"}")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "other"}, "model"),
        ({"schema": None}, "schema"),
        ({"schema": Schema({"properties": {"b": {}, "echo": {}}})}, "schema"),
        ({"system": "Be kind."}, "system message"),
        ({"prompt": "Say {prompt}"}, "prompt"),
        ({"options": {"temperature": 0, "seed": 1}}, "temperature and seed"),
    ],
)
def test_other_settings_are_refused_until_the_output_is_deleted(job, change, cause):
    job.write("a")
    job.run(schema=(schema := Schema({"properties": {"echo": {}, "b": {}}})))
    before = job.output.read_bytes()
    job.write("b")
    with pytest.raises(InvalidRequest, match=f"begun with a different {cause}:"):
        job.run(**{"schema": schema, **change})
    assert job.output.read_bytes() == before
    job.output.unlink()
    assert len(job.run(**{"schema": schema, **change})) == 1


@pytest.mark.parametrize("content", ["precious", '{"id": 0, "value": 1}', '{"id": 0, "value": 1}\n'])
@pytest.mark.parametrize("after_a_job", [False, True])
def test_a_file_of_somebody_elses_is_left_alone(job, content, after_a_job):
    job.write("a")
    if after_a_job:
        job.run()
    job.output.write_text(content)
    with pytest.raises(InvalidRequest, match="name another output"):
        job.run()
    assert job.output.read_text() == content


@pytest.mark.parametrize("other", [{"model": "other"}, {"schema": Schema(SCHEMA)}])
def test_outputs_can_be_joined_only_if_their_jobs_are_alike(job, other):
    def part(text, **settings):
        job.output.unlink(missing_ok=True)
        job.write(row(text, text))
        job.run(**settings)
        return job.output.read_text()

    foreign, first, second = part("a", **other), part("a"), part("b")
    job.write(row("a", "a"), row("b", "b"))
    job.output.write_text(second + foreign)
    with pytest.raises(InvalidRequest, match=r"line 2 of .* is of a job with another model or other settings"):
        job.run()
    job.output.write_text(second + first)
    assert job.run() == [("a", "a"), ("b", "b")] and not job.asked


@pytest.mark.parametrize("name", ["out.XLSX", "out.jsonl.gz", "-"])
def test_an_output_whose_name_promises_something_else_is_refused(job, name, monkeypatch):
    monkeypatch.chdir(job.source.parent)
    job.write("a")
    job.output = Path(name)
    with pytest.raises(InvalidRequest, match="plain file of JSON Lines"):
        job.run()


def test_a_file_that_is_edited_under_a_job_holds_up_no_other(job):
    job.source = job.source.with_name("texts")
    job.source.mkdir()
    for number in range(100, 200):
        (job.source / str(number)).write_text(str(number))
    job.before = lambda text, queue: text == "100" and not (job.source / "150").write_text("new")
    with pytest.raises(InvalidRequest, match="texts changed while"):
        job.run()
    assert len(job.rows()) == 99
    assert job.run()[50] == ("150", "new") and job.asked == ["new"]


def test_the_input_is_no_output(job):
    job.write("a")
    job.output.symlink_to(job.source)
    with pytest.raises(InvalidRequest, match="is the input"):
        job.run()


def test_a_second_job_on_the_output_is_refused(job):
    refusals = []

    def second(text, queue):
        with pytest.raises(InvalidRequest, match="another job is writing") as refusal:
            type(job)(job.source.parent).run()
        refusals.append(refusal)

    job.write("a")
    job.before = second
    assert job.run() == [(0, "a")] and refusals


def test_a_dead_backend_stops_the_job_and_marks_no_row(job):
    def dead(text, queue):
        raise rabbet.BackendError("the key was refused")

    job.write(*map(str, range(500)))
    job.before = dead
    with pytest.raises(rabbet.BackendError, match="key"):
        job.run()
    assert job.rows() == [] and len(job.asked) < 100


def test_files_that_change_under_a_job_are_noticed(job):
    prompts = [f"{number:999}" for number in range(200)]
    job.write(*prompts)
    job.before = lambda text, queue: text == prompts[0] and job.write(*prompts[:-1], "new")
    with pytest.raises(InvalidRequest, match=r"in\.jsonl changed while"):
        job.run()
    job.write(*prompts)
    job.before = lambda text, queue: text == prompts[-1] and job.output.unlink()
    with pytest.raises(InvalidRequest, match=r"out\.jsonl was changed while"):
        job.run()


def test_a_job_of_the_first_format_goes_on(job):
    shutil.copytree(FORMATS / "batch-1", job.source.parent, dirs_exist_ok=True)
    settings = {"schema": Schema(SCHEMA), "system": "Repeat.", "options": {"temperature": 0.0}}
    results = job.run(**settings)
    assert job.asked == ["not yet"] and job.progress.failed == 1
    assert [row_id for row_id, _ in results] == ["a", 2, "line 3", "picture", "empty", "last"]
    saved = job.output.with_name("out.jsonl.job") / "settings.json"
    for text, cause in [(json.dumps({"rabbet_batch": 3}), "newer rabbet"), ("{", "damaged")]:
        saved.write_text(text)
        with pytest.raises(InvalidRequest, match=cause):
            job.run(**settings)


@pytest.mark.parametrize("temperature", [None, 0.8])
def test_a_job_of_the_first_format_keeps_that_formats_default_temperature(job, monkeypatch, temperature):
    shutil.copytree(FORMATS / "batch-1", job.source.parent, dirs_exist_ok=True)
    saved = job.output.with_name("out.jsonl.job") / "settings.json"
    record = json.loads(saved.read_text())
    del record["settings"]["temperature"]
    saved.write_text(json.dumps(record))
    asked, start = [], Echo.start
    monkeypatch.setattr(Echo, "start", lambda *given: (asked.append(given[1].options.sampling), start(*given)))
    settings = {"schema": Schema(SCHEMA), "system": "Repeat."}
    with pytest.raises(InvalidRequest, match="different temperature"):
        job.run(**settings, options={"temperature": 0})
    job.run(**settings, options={"temperature": temperature})
    assert asked == [{"temperature": 0.8}]


def test_progress_gives_the_rate_of_this_run_and_the_time_left(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 40)
    progress = Progress(rows=20_000, done=10_000, failed=3, answered=100, began=0)
    assert progress.describe() == "10,000 of 20,000 rows, 3 failed, 2.5 rows/s, 1:06:40 left"
