"""What is written beside the values, and outputs that are tables."""

import csv
import io
import json
import subprocess
import sys
from datetime import date
from decimal import Decimal

import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.echo import answer

import rabbet
import rabbet.testing
from rabbet import InvalidRequest, Schema

TEXT = {"type": "string"}
PERSON = {
    "type": "object",
    "properties": {
        "name": TEXT,
        "age": {"type": ["integer", "null"]},
        "height": {"type": "number"},
        "address": {"type": "object", "properties": {"city": TEXT}},
        "tags": {"type": "array", "items": TEXT},
    },
}
ADA = '{"name": "Zoë", "age": -36, "height": 2, "address": {"city": "Lyon"}, "tags": ["a"]}'


def answered(job, name, **settings):
    """Each prompt is its own reply."""
    job.output = job.output.with_name(name)
    job.before = lambda text, queue: answer(queue, text) or True
    job.finish(**settings)
    if name.endswith(".parquet"):
        return pq.read_table(job.output)
    with job.output.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter="\t" if name.endswith(".tsv") else ","))


def test_a_line_repeats_the_other_fields_of_its_row_as_they_now_are(job):
    for price in ("1.10", "12345678901234567.89"):
        job.given("in.jsonl", f'{{"ID": 1, "prompt": "a", "price": {price}, "gap": NaN}}').run()
        assert f'"value": "a", "input": {{"price": {price}, "gap": null}}' in job.output.read_text()
    assert not job.asked


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_a_table_has_the_inputs_columns_beside_the_fields(job, name):
    job.write({"ID": "a", "Name": "x", "prompt": ADA}, {"ID": "b", "prompt": "no JSON", "note": [1.5]})
    header, ada, failed = answered(job, name, schema=Schema(PERSON), options={"max_retries": 0})
    fields = ["answer.name", "age", "height", "address.city", "tags"]
    assert header == ["ID", "Name", "prompt", "note", *fields, "error", "reply"]
    assert ada == ["a", "x", ADA, "", "Zoë", "-36", "2", "Lyon", '["a"]', "", ""]
    assert failed[:4] == ["b", "", "no JSON", "[1.5]"] and "JSON" in failed[-2] and failed[-1] == "no JSON"
    assert job.progress.failed == 1


def test_no_column_is_lost_for_its_name(job):
    job.given("in.csv", ",prompt,note,note,error,\n0,a,x,y,z,\n")
    header = ["id", "column 1", "prompt", "note", "note (2)", "error", "value", "answer.error"]
    assert answered(job, "out.csv") == [header, ["0", "0", "a", "x", "y", "z", "a", ""]]


def test_keys_that_the_schema_does_not_name_are_kept(job):
    job.write('{"name": "A", "x": 1}')
    header, row = answered(job, "out.csv", schema=Schema({"properties": {"name": TEXT}}))
    assert (header[2:], row[2:]) == (["name", "value", "error"], ["A", '{"x": 1}', ""])


def test_no_cell_is_a_formula(job):
    cells = ["=1+1", "+1", "-1+1", "@SUM(1)", " =1", "\t=1", "＝1"]
    job.write(*({"prompt": cell, "=A1": cell} for cell in cells))
    header, *rows = answered(job, "out.csv")
    assert header[2] == "'=A1" and [row[1:4] for row in rows] == [[f"'{cell}"] * 3 for cell in cells]


def test_parquet_has_the_types_of_the_schema(job):
    job.write(ADA, '{"name": "=\\ud83d\\ude00"}')
    table = answered(job, "out.parquet", schema=Schema(PERSON)).drop_columns("prompt")
    assert [str(kind) for kind in table.schema.types[:4]] == ["int64", "string", "int64", "double"]
    ada = {"id": 0, "name": "Zoë", "age": -36, "height": 2.0, "address.city": "Lyon", "tags": ["a"], "error": None}
    assert table.to_pylist() == [ada, dict.fromkeys(ada) | {"id": 1, "name": "=😀"}]


@pytest.mark.parametrize(
    ("values", "kept"),
    [
        (["1", "2.5"], [1, 2.5]),
        (["1", "true"], ["1", "true"]),
        (["0.12345678901234567891", "1"], ["0.12345678901234567891", "1"]),
        ([str(2**53 + 1), "0.5"], [str(2**53 + 1), "0.5"]),
        ([str(2**53 + 1), "1"], [2**53 + 1, 1]),
        ([str(2**70)], [str(2**70)]),
        (['[{"a": 1}, {"b": []}]', "[]"], [[{"a": 1, "b": None}, {"a": None, "b": []}], []]),
        (["{}", "[1]", '"a"'], ["{}", "[1]", "a"]),
        (["{}"], ["{}"]),
    ],
)
def test_parquet_rounds_no_value(job, values, kept):
    job.write(*values)
    assert answered(job, "out.parquet", schema=Schema(True))["value"].to_pylist() == kept


def test_parquet_is_read_and_its_columns_keep_their_types(job, monkeypatch):
    monkeypatch.setattr("rabbet._batch.parquet._ROWS", 2)
    columns = {
        "ID": pa.array([7, 8, 9], pa.int8()),
        "day": [date(2024, 3, 15), None, None],
        "at": pa.array([1_000_000_001] * 3, pa.timestamp("ns")),
        "price": [Decimal("1.10")] * 3,
        "score": [float("nan"), 0.5, None],
    }
    job.source = job.source.with_name("in.parquet")
    pq.write_table(given := pa.table(columns), job.source, row_group_size=1)
    prompt = "{day}|{price}|{score}"
    assert job.run(prompt=prompt) == [(7, "2024-03-15|1.10|"), (8, "|1.10|0.5"), (9, "|1.10|")]
    assert job.rows()[0]["input"] == {"at": "1970-01-01T00:00:01"}
    table = answered(job, "out.parquet", prompt=prompt)
    assert table.schema.types[:5] == given.schema.types and table["at"].equals(given["at"])
    assert table["value"].to_pylist() == ["2024-03-15|1.10|", "|1.10|0.5", "|1.10|"]


def test_parquet_may_hold_messages_and_images(job):
    PIL.Image.new("RGB", (2, 2)).save(image := io.BytesIO(), "PNG")
    row = {"messages": [{"role": "user", "content": "a"}], "images": [{"bytes": image.getvalue(), "path": "x"}]}
    job.source = job.source.with_name("in.parquet")
    pq.write_table(pa.Table.from_pylist([row]), job.source)
    assert job.run() == [(0, "a")]


def test_without_pyarrow_the_job_is_refused_before_it_begins(job):
    job.write("a")
    script = "import sys; sys.modules['pyarrow'] = None; from rabbet._cli.main import main; main()"
    command = [sys.executable, "-c", script, "batch", "no-model", job.source, job.output.with_suffix(".parquet")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "pip install pyarrow" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("after_a_job", [False, True])
def test_a_table_that_somebody_else_wrote_or_edited_is_left_alone(job, after_a_job):
    job.write("a")
    if after_a_job:
        answered(job, "out.csv")
    job.output.with_name("out.csv").write_text("precious")
    with pytest.raises(InvalidRequest, match="delete it"):
        answered(job, "out.csv")
    assert job.output.read_text() == "precious"
    job.output.unlink()
    assert answered(job, "out.csv")[1] == ["0", "a", "a", ""] and job.asked == ["a"] * (not after_a_job)


def test_a_table_is_not_written_beside_rows_that_have_moved(job):
    job.write("a", "b")
    job.output = job.output.with_name("out.csv")
    job.before = lambda text, queue: text == "b" and job.write("new", "a", "b")
    with pytest.raises(InvalidRequest, match="changed while the job ran"):
        job.finish()
    assert [row[1:3] for row in answered(job, "out.csv")[1:]] == [["new"] * 2, ["a"] * 2, ["b"] * 2]
    assert job.asked == ["new"]


def test_a_value_that_had_to_be_closed_is_no_value(job):
    job.write("a")
    model, options = rabbet.testing.scripted([json.dumps(["bird"] * 50)]), {"max_tokens": 20, "close_on_length": True}
    job.finish(model=model, schema=Schema(list[str]), options=options)
    [row] = job.rows()
    assert "cut off" in row["error"] and row["partial"][0] == "bird" and row["closed"] and "value" not in row
    assert job.progress.failed == 1
