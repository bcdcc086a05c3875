"""Eval reads files as batch does, and takes no reply for more than it is."""

import json
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rabbet
import rabbet.testing
from rabbet._eval.dataset import read_dataset

SCHEMA = {"properties": {"price": {"type": "number"}, "day": {"type": "string", "format": "date"}}}


def read(path):
    cases = read_dataset(path, [rabbet.Schema(SCHEMA)], [None], None, ())
    asked = (cases.sources[None].row(case.record).messages for case in cases.rows)
    return [
        (case.id, [m.text for m in messages], case.expected) for case, messages in zip(cases.rows, asked, strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", "sep=;\r\nPrices\r\nID;System;Prompt;Price\r\na;Hi;5 €;5,5\r\nb;;Müller;NaN\r\n".encode("cp1252")),
        ("in.tsv", "id\tsystem\tprompt\tprice\na\tHi\t5 €\t5.5\nb\t\tMüller\t\n".encode("utf-16")),
        (
            "in.jsonl",
            b'{"ID": "a", "system": "Hi", "prompt": "5 \\u20ac", "price": 5.5}\n'
            b'{"ID": "b", "system": NaN, "prompt": "M\\u00fcller", "price": NaN}',
        ),
    ],
    ids=["csv", "tsv", "jsonl"],
)
def test_files_as_people_have_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == [("a", ["Hi", "5 €"], {"price": 5.5}), ("b", ["Müller"], {})]


def test_parquet(tmp_path):
    columns = {"prompt": ["a"], "price": [Decimal("1.10")], "day": [date(2024, 3, 15)]}
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    assert read(tmp_path / "in.parquet") == [("row 1", ["a"], {"price": Decimal("1.10"), "day": "2024-03-15"})]


def test_no_row_of_a_tsv_goes_unscored(evaluation):
    table = 'prompt\tprice\n"Great\t1\nAwful\t2\n6"\t3\n'
    assert json.loads(evaluation.run(SCHEMA, table, "--json", name="in.tsv"))["rows"] == 3
    assert json.loads(evaluation.run(SCHEMA, table, "--json", "--quoted", name="in.tsv"))["rows"] == 1


def test_a_value_that_was_filled_in_is_not_right_by_chance(evaluation, monkeypatch):
    monkeypatch.setattr(rabbet, "load", lambda *_, **__: rabbet.testing.scripted([json.dumps({"a": "x" * 99})]))
    schema = {"properties": {"a": {"type": "string"}, "b": {"const": 1}}, "required": ["a", "b"], "type": "object"}
    flags = ["--json", "--rows", "--close-on-length", "--max-tokens", "30", "--ignore", "a"]
    [run] = json.loads(evaluation.run(schema, [{"prompt": "p", "b": 1}], *flags))["runs"]
    assert (run["right"], run["failed"]) == (0, 1) and "cut off" in run["results"][0]["error"]
