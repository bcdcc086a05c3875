import json
import os
import re

import PIL.Image
import pytest

from rabbet import InvalidRequest
from rabbet._batch.source import PromptTemplate
from rabbet._documents import text

LINES = '{"id": "a", "prompt": "Zoë"}\n{"id": 2, "prompt": "x,\\ny"}\n'
TABLE = 'id,text\na,Zoë\n2,"x,\ny"\n'


@pytest.mark.parametrize(
    "content",
    [LINES, "\ufeff" + LINES.replace("\n", "\n\ufeff", 1), LINES.replace("\n", "\r\n\r\n"), f" \n{LINES.strip()}"],
)
def test_json_lines_as_people_save_them(job, content):
    assert job.given("in.jsonl", content).run() == [("a", "Zoë"), (2, "x,\ny")]


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        'ID, "Text"\na, Zoë\n2, "x,\ny"',
        '"Id";"two\nlines";"text"\n"a";;"Zoë"\n2;;"x,\ny"',
        'id;text\na;Zoë\n2;"x,\ny"',
        'id\ttext\na\tZoë\n2\t"x,\ny"',
        ',,\n"id", text ,\n\na,Zoë,,\n,,\n2,"x,\ny"\n,,\n',
        'id;text;size, in m, or not, as it is\na;Zoë;1,5\n2;"x,\ny"\n',
    ],
)
def test_tables_as_people_save_them(job, content):
    assert job.given("in.CSV", content).run(prompt="Say {text}") == [("a", "Say Zoë"), ("2", "Say x,\ny")]


@pytest.mark.parametrize(
    ("name", "content", "settings", "cause"),
    [
        ("in.jsonl", "\n", {}, "has no rows"),
        ("in.jsonl", b'"caf\xe9 noir"', {}, "save it as UTF-8"),
        ("in.xlsx", b"PK", {}, "cut short or damaged"),
        ("in.ods", b"PK", {}, "save it as .xlsx or CSV"),
        ("in.parquet", LINES, {}, "cannot be read as Parquet"),
        ("in.jsonl", LINES, {"quoted": True}, "for a .csv or .tsv"),
        ("in.json", json.dumps([{"prompt": "a"}]), {}, "JSON array"),
        ("in.json", json.dumps(["a", "b"]), {}, "JSON array"),
        ("in.json", json.dumps(["a", "b"], indent=2), {}, "JSON array"),
        ("in.json", json.dumps({"prompt": "a"}, indent=2), {}, "spread over lines"),
        ("in.jsonl", '{"text": "a"}', {}, "its fields are ['text']"),
        ("in.jsonl", LINES, {"prompt": "{text}"}, "no field 'text'"),
        ("in.jsonl", LINES, {"id_field": "key"}, "no 'key'"),
        ("in.txt", TABLE, {}, "as JSON Lines, since its name does not end in .csv"),
        ("in.csv", "", {}, "has no rows"),
        ("in.csv", b"PK\3\4\0\0\xff", {}, "save it as CSV UTF-8"),
        ("in.csv", TABLE, {}, "--prompt"),
        ("in.csv", TABLE, {"prompt": "{body}"}, "no column 'body'"),
        ("in.csv", TABLE, {"prompt": "Summarise."}, "names no {field}"),
        ("in.csv", f"Reviews\n{TABLE}", {"prompt": "{body}"}, "line 2 names ['id', 'text']"),
        ("in.csv", "kind,body\nmail,a\ntext,b\nmail,c\n", {"prompt": "{text}"}, "above it look like rows"),
        ("in.csv", "prompt,Max Tokens\na,5\n", {}, "cannot set max_tokens"),
        ("in.csv", "prompt,Image\na,a.png\n", {}, "named images, not image"),
        ("in.csv", "ID,Id,prompt\n1,2,a\n", {}, "more than one column 'id'"),
        ("in.jsonl", '{"prompt": "a", "maxTokens": 5}', {}, "cannot set max_tokens"),
        ("in.jsonl", '{"prompt": "a", "system": 5}', {}, "--system-field ''"),
        ("in.csv", "text,text\na,b\n", {"prompt": "{text}"}, "more than one column 'text'"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(job, name, content, settings, cause):
    with pytest.raises(InvalidRequest, match=re.escape(cause)):
        job.given(name, content).run(**settings)
    assert list(job.source.parent.iterdir()) == [job.source]


def test_a_missing_input_or_a_pipe_is_refused(job):
    with pytest.raises(InvalidRequest, match="no such file"):
        job.run()
    os.mkfifo(job.source)
    with pytest.raises(InvalidRequest, match="must be a file or a folder"):
        job.run()


def test_an_endless_line_is_refused(job, monkeypatch):
    monkeypatch.setattr(text, "MAX_ROW", 100)
    job.write("a", "b" * 100)
    with pytest.raises(InvalidRequest, match="a line of more than"):
        job.run()


def test_bad_lines_fail_alone_under_ids_that_no_row_has(job):
    lines = [b'{"id": 1, "prompt": "a"}', b'{"id": 5, "pro', b'{"id": 1, "prompt": "b"}', b'"caf\xe9"', b"[" * 9999]
    lines += [b'{"id": 1.5, "prompt": "c"}', b'{"id": "1", "prompt": ""}', b'"d"']
    ids, results = zip(*job.given("in.jsonl", b"\n".join(lines)).run(), strict=True)
    assert ids == (1, "line 2", "line 3", "line 4", "line 5", "line 6", "1", "line 8")
    causes = ["a", "not JSON", "the id 1 is already that of line 1", "UTF-8", "nested", "whole number", "empty", "d"]
    assert [cause for cause, result in zip(causes, results, strict=True) if cause not in result] == []
    assert (job.progress.done, job.progress.failed, sorted(job.asked)) == (8, 6, ["a", "d"])


def test_bad_rows_of_a_table_fail_alone(job):
    content = b'key,text\n1,a,b\n2,caf\x81\n3,\n4\n5,"a"b\n6,good\n7,"open\n8,kept\n'
    ids, results = zip(*job.given("in.csv", content).run(prompt="{text}", id_field="key"), strict=True)
    assert ids == ("1", "2", "3", "4", "line 6", "6", "line 8", "8")
    causes = ["has 3 cells", "UTF-8", "no text in 'text'", "no field 'text'", "quotation", "good", "quotation", "kept"]
    assert [cause for cause, result in zip(causes, results, strict=True) if cause not in result] == []


def test_a_folder_gives_its_texts_but_not_the_jobs_own_files(job):
    job.source = job.source.parent
    (job.source / "sub").mkdir()
    files = {
        "b.txt": "\ufeffone\r\ntwo\r\n".encode(),
        "sub/a.md": b"three",
        ".DS_Store": b"\0",
        "c.bin": b"\x89\xff\0",
    }
    for name, content in files.items():
        (job.source / name).write_bytes(content)
    expected = [
        ("b.txt", "b.txt: one\ntwo"),
        ("c.bin", "c.bin: it is not plain UTF-8 text: save it as UTF-8"),
        ("sub/a.md", "sub/a.md: three"),
    ]
    assert job.run(prompt="{name}: {text}") == job.run(prompt="{name}: {text}") == expected and not job.asked


def test_a_subfolder_that_cannot_be_read_fails_alone(job, monkeypatch):
    def scandir(path, real=os.scandir):
        if path.name == "locked":
            raise PermissionError
        return real(path)

    job.source = job.source.parent
    (job.source / "locked").mkdir()
    (job.source / "note").write_text("a")
    monkeypatch.setattr(os, "scandir", scandir)
    results = dict(job.run())
    assert results["note"] == "a" and "cannot be read" in results["locked"]


def test_an_id_may_have_a_point_as_long_as_it_is_exact(job):
    job.write({"id": 7.0, "prompt": "a"}, {"id": 1e17, "prompt": "b"})
    assert [repr(row_id) for row_id, _ in job.run()] == ["7", "'line 2'"] and job.asked == ["a"]


def test_a_column_named_id_need_not_be_the_id(job):
    assert job.given("in.csv", "id,prompt\n7,a\n7,b").run(id_field="") == [(0, "a"), (1, "b")]


def test_a_cell_stays_text():
    template = PromptTemplate('{a.b: c} {n} as {"n": {"m": {n}}}, not {{n}}')
    assert template.fill({"a.b: c": r"{n} {{n}} \1", "n": [1]}) == r'{n} {{n}} \1 [1] as {"n": {"m": [1]}}, not {n}'


@pytest.mark.parametrize(
    ("name", "content"),
    [("in.jsonl", '{"prompt": "a", "images": ["a.png"]}'), ("in.csv", 'prompt,images\na," a.png \n\n"')],
)
def test_images_lie_beside_the_input_and_are_part_of_a_rows_content(job, name, content):
    job.given(name, content)
    for colour, asked in [("red", ["a"]), ("red", []), ("blue", ["a"])]:
        PIL.Image.new("RGB", (2, 2), colour).save(job.source.with_name("a.png"))
        assert (job.run(), job.asked) == ([(0, "a")], asked)
