"""Documents, and schemas from Python files, through the commands."""

import csv
import json
import subprocess
import sys
from datetime import date
from pathlib import Path

import pytest
from support.documents import LEDGER, PICTURE, docx, ledger, lines, paragraph, pdf, read_ledger, reading_model, xlsx
from support.echo import echo_model

import rabbet
from rabbet._cli.app import dispatch

MODELS = """
from __future__ import annotations
from decimal import Decimal
from pydantic import BaseModel, Field, field_validator
from ledger_rules import tidy

class Ledger(BaseModel):
    person: str = Field(validation_alias="owner")
    lines: list[Line]

    @field_validator("person")
    @classmethod
    def tidied(cls, name):
        return tidy(name)

class Line(BaseModel):
    item: str
    price: Decimal
"""
RULES = "def tidy(name):\n    assert name != 'Eve', 'not her'\n    return name.upper()\n"
BATCH = ("batch", "m", "in", "out.jsonl", "--schema")


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("in").mkdir()
    for name, text in {"ledger.json": json.dumps(LEDGER), "models.py": MODELS, "ledger_rules.py": RULES}.items():
        Path(name).write_text(text)

    def command(*arguments, model=None, piped=b""):
        Path("piped").write_bytes(piped)
        monkeypatch.setattr(rabbet, "load", lambda *_, **__: model or reading_model())
        sys.modules.pop("ledger_rules", None)  # as in a new process
        with Path("piped").open() as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            return dispatch(list(arguments)) or 0, *capfd.readouterr()

    return command


def answers():
    return {line["id"]: line for line in map(json.loads, Path("out.jsonl").read_text().splitlines())}


def test_run_reads_a_file_or_a_piped_document(command):
    Path("a.docx").write_bytes(docx(paragraph("Hello")))
    assert command("run", "m", "Sum up:", "--file", "a.docx", model=echo_model())[:2] == (0, "Sum up:\n\nHello\n")
    assert command("run", "m", piped=pdf(lines("Hello")), model=echo_model())[:2] == (0, "Hello\n")
    assert "write --file a.docx" in command("run", "m", "a.docx")[2]


def test_run_reads_a_long_text_in_parts_and_names_conflicts(command):
    status, out, notes = command("run", "m", "--schema", "ledger.json", piped=f"{ledger(100)} Owner: Bo.".encode())
    assert (status, json.loads(out)) == (0, read_ledger(ledger(100)))
    assert "disagree at /owner: kept 'Ada' (character 7), and not 'Bo'" in notes


def test_run_names_scans(command):
    data = pdf(lines("Hello"), PICTURE)
    assert command("run", "m", piped=data)[0] == 1
    status, _, notes = command("run", "m", "--skip-scans", piped=data)
    assert status == 0 and "page 2 is scanned" in notes
    command("run", "m", piped=data, model=(seeing := reading_model(images=True)))
    assert len(seeing.backend.turns[0].messages[-1].images) == 1


def test_a_folder_has_a_row_for_each_document(command):
    files = {
        "long.txt": f"{ledger(100)} Owner: Bo.".encode(),
        "old.doc": b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1",
        "scan.pdf": pdf(lines(ledger(1)), PICTURE),
        "short.pdf": pdf(lines("Dear all"), lines(ledger(2))),
        "~$open.docx": b"\0",
    }
    for name, data in files.items():
        Path("in", name).write_bytes(data)
    assert command(*BATCH, "ledger.json")[0] == 3
    long, old, scan, short = answers().values()
    assert long["value"] == read_ledger(ledger(100)) and long["parts"] > 1
    assert [each["value"] for each in long["conflicts"]["/owner"]] == ["Ada", "Bo"]
    assert "old format" in old["error"] and "page 2 is scanned" in scan["error"]
    assert short["sources"]["/owner"] == {"field": "text", "start": 17, "end": 20, "page": 2}

    command(*BATCH, "ledger.json", "--retry-failed", "--skip-scans", model=(model := reading_model()))
    assert len(model.backend.turns) == 1 and answers()["scan.pdf"]["skipped_pages"] == [2]


def test_a_job_of_long_documents_goes_on_where_it_stopped(command):
    def until_bo(text):
        if "Bo" in text.replace("Bought", ""):
            raise KeyboardInterrupt
        return read_ledger(text)

    Path("in/a.txt").write_text(ledger(100))
    Path("in/b.txt").write_text(ledger(100).replace("Ada", "Bo"))
    assert command(*BATCH, "ledger.json", model=reading_model(until_bo))[0] == 130
    assert list(answers()) == ["a.txt"]
    assert command(*BATCH, "ledger.json", model=(model := reading_model()))[0] == 0
    assert answers()["b.txt"]["value"]["owner"] == "Bo"
    assert not any("Ada" in turn.messages[-1].text for turn in model.backend.turns)


def test_a_scan_that_has_changed_is_asked_for_again(command):
    for picture in (PICTURE, PICTURE.replace("00FF", "FF00")):
        Path("a.pdf").write_bytes(pdf(picture))
        command("batch", "m", "a.pdf", "out.jsonl", model=(model := reading_model(images=True)))
        assert len(model.backend.turns[0].messages[-1].images) == 1


def test_a_workbook_is_a_table(command):
    may = [["Orders"], ["ID", "Note", "Day", "Price"], [1, "tea", date(2031, 5, 1), 2.5], [], [2, "=A1"]]
    Path("in.xlsx").write_bytes(xlsx(May=may, Notes=[["Read me"]], June=[["Note", "ID", "Day"], ["jam", 3]]))
    status, _, notes = command("batch", "m", "in.xlsx", "out.csv", "--prompt", "{note} {day}", model=echo_model())
    first, second, third = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert first == {
        "ID": "1",
        "Note": "tea",
        "Day": "2031-05-01",
        "Price": "2.5",
        "value": "tea 2031-05-01",
        "error": "",
    }
    assert "row 5 of sheet 'May': the formula in 'Note' has no result" in second["error"]
    assert (status, third["ID"], third["value"]) == (3, "3", "jam ")
    assert "lack a column that is needed: ['Notes']" in notes
    assert "no column 'prompt': row 2 of sheet 'May'" in command("batch", "m", "in.xlsx", "other.csv")[2]


def test_a_python_schema_runs_its_validators_in_every_command(command):
    expected = {"owner": "ADA", "lines": [{"item": "thing0", "price": 1}]}
    typed = ("--schema", "models.py:Ledger")
    assert json.loads(command("run", "m", ledger(1), *typed)[1]) == expected
    assert "not her" in command("run", "m", ledger(1).replace("Ada", "Eve"), *typed)[2]
    assert "/properties/owner" in command("schema", "models.py:Ledger")[1]
    assert (
        "not her"
        in command("chat", "m", *typed, model=reading_model(lambda _: expected | {"owner": "Eve"}), piped=b"a")[2]
    )

    Path("in/a.txt").write_text(ledger(1))
    command(*BATCH, "models.py:Ledger")
    assert answers()["a.txt"]["value"] == expected

    Path("cases.jsonl").write_text(json.dumps({"prompt": ledger(1), "expected": expected}))
    report = command("eval", "m", "cases.jsonl", *typed, "--match-case")[1]
    assert "1 of 1" in report or "1/1" in report


@pytest.mark.parametrize(
    ("file", "old", "new"), [("models.py", "tidy(name)", "name"), ("ledger_rules.py", "upper", "lower")]
)
def test_a_job_follows_a_change_of_a_validator_but_not_of_a_comment(command, file, old, new):
    Path("in/a.txt").write_text(ledger(1))
    command(*BATCH, "models.py:Ledger")
    Path(file).write_text(f"# A remark.\n{Path(file).read_text()}")
    assert command(*BATCH, "models.py:Ledger")[0] == 0
    Path(file).write_text(Path(file).read_text().replace(old, new))
    assert "different version of the schema's code" in command(*BATCH, "models.py:Ledger")[2]


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ("models.py", "say which type"),
        ("models.py:Leger", 'did you mean "Ledger"'),
        ("none.py:A", "No such file"),
        ("broken.py:A", "broken.py, line 2: ZeroDivisionError"),
    ],
)
def test_a_python_schema_that_cannot_be_used(command, reference, cause):
    Path("broken.py").write_text("\n1 / 0\n")
    status, _, notes = command("schema", reference)
    assert status == 1 and cause in notes


def test_only_the_command_line_imports_a_file(command):
    Path("marks.py").write_text("open('imported', 'w').close()\nA = int\n")
    with pytest.raises(rabbet.SchemaError):
        rabbet.Schema("marks.py:A")
    body = {"messages": [{"role": "user", "content": "a"}], "json_schema": "marks.py:A"}
    Path("in.jsonl").write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}))
    command("batch", "m", "in.jsonl", "out.jsonl")
    assert json.loads(Path("out.jsonl").read_text())["response"]["status_code"] == 400
    assert not Path("imported").exists()


def test_a_file_that_a_python_schema_leaves_open_is_written(tmp_path):
    code = "log = open('log.txt', 'w')\ndef note(): log.write('seen')\nnote()\nA = int\n"
    (tmp_path / "logs.py").write_text(code)
    subprocess.run([sys.executable, "-m", "rabbet", "schema", "logs.py:A"], cwd=tmp_path, check=True)
    assert (tmp_path / "log.txt").read_text() == "seen"
