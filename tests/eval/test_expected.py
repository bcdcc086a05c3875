import json
from decimal import Decimal

import pytest

import rabbet
from rabbet._eval.dataset import BadRows, read_dataset

TEXT, WHOLE, NUMBER, FLAG = ({"type": name} for name in ("string", "integer", "number", "boolean"))
DATE = {"type": "string", "format": "date"}
ADDRESS = {"type": "object", "properties": {"city": TEXT, "zip": TEXT}, "required": ["city"]}
PERSON = {
    "type": "object",
    "properties": {
        "first_name": TEXT,
        "age": WHOLE,
        "address": {"anyOf": [{"$ref": "#/$defs/address"}, {"type": "null"}]},
        "tags": {"type": "array", "items": TEXT},
    },
    "required": ["first_name", "address"],
    "$defs": {"address": ADDRESS},
}


@pytest.fixture
def read(tmp_path):
    def read(schema, text, name="in.csv", id_field=None):
        (tmp_path / name).write_text(text)
        try:
            cases = read_dataset(tmp_path / name, [rabbet.Schema(schema)], [None], id_field, ())
        except BadRows as error:
            return "\n".join(error.problems)
        return [case.expected for case in cases.rows]

    return read


def column(read, field, cells, separator=","):
    rows = "".join(f'text{separator}"{cell.replace(chr(34), chr(34) * 2)}"\n' for cell in cells)
    values = read({"type": "object", "properties": {"x": field}}, f"prompt{separator}x\n{rows}")
    return values if isinstance(values, str) else [value.get("x") for value in values]


@pytest.mark.parametrize(
    ("field", "cells", "values"),
    [
        (TEXT, ["007", " true ", "", '"N/A"', '"Hi"', "[1]"], ["007", "true", None, "N/A", '"Hi"', "[1]"]),
        (WHOLE, ["36", "36.0", "-7", "1 200", "N/A", "9" * 23], [36, 36, -7, 1200, None, int("9" * 23)]),
        (WHOLE, ["1,200", "1.234"], [1200, 1234]),
        (
            NUMBER,
            ["1.234", "1e-7", "0.12345678901234567891"],
            [*map(Decimal, ["1.234", "1e-7", "0.12345678901234567891"])],
        ),
        (NUMBER, ["1.234", "12,5", "1.000,25"], [1234, 12.5, 1000.25]),
        (NUMBER, ["1,234", ".5"], [1234, 0.5]),
        (DATE, ["1/2/2024", "3/15/2024"], ["2024-01-02", "2024-03-15"]),
        (DATE, ["01/02/2024", "15/03/2024"], ["2024-02-01", "2024-03-15"]),
        (DATE, ["2024-05-01", "01.05.2024", "1 May 2024", "May 1, 2024", "2024-05-01 00:00:00"], ["2024-05-01"] * 5),
        (FLAG, ["TRUE", "no", "1", "null"], [True, False, True, None]),
        ({"enum": ["Fast food", "NA", "mW", "MW", 3]}, ["fast food", "NA", "MW", "3"], ["Fast food", "NA", "MW", 3]),
        ({"type": ["string", "number"]}, ["12.5", "007", "twelve"], [12.5, "007", "twelve"]),
        ({"type": "array"}, ['["a", 1]', "[]"], [["a", 1], None]),
    ],
)
def test_cells_are_read_by_their_type(read, field, cells, values):
    assert column(read, field, cells) == values


@pytest.mark.parametrize(
    ("field", "cell", "separator", "cause"),
    [
        (NUMBER, "1,234", ",", "x: 1,234 is ambiguous: write 1234 or 1.2340"),
        (NUMBER, "1.234", ";", "x: 1.234 is ambiguous"),
        (WHOLE, "1.000", ",", "x: 1.000 is ambiguous: write 1000 or 1"),
        (DATE, "1/2/2024", ",", "x: 1/2/2024 is ambiguous: write 2024-01-02 or 2024-02-01"),
        (TEXT, "N/A", ",", 'x: N/A is ambiguous: leave the cell empty for no value, or write "N/A"'),
        (NUMBER, "$5", ",", 'x: "$5" must be a number'),
        (WHOLE, "2.5", ",", "x does not fit the schema"),
        (FLAG, "maybe", ",", 'x: "maybe" must be true or false'),
        ({"type": "array"}, "a, b", ",", 'x: "a, b" must be an array as JSON'),
        ({"enum": ["a", "b"]}, "c", ",", "x does not fit the schema"),
        (
            {"type": "string", "format": "date"},
            "1/2/24",
            ",",
            'x does not fit the schema: "1/2/24" is not a "date": write',
        ),
    ],
)
def test_a_cell_that_is_ambiguous_or_does_not_fit_is_named(read, field, cell, separator, cause):
    assert column(read, field, [cell], separator).startswith(f"line 2: {cause}")


def test_every_layout_gives_the_same_values(read):
    ada = {"first_name": "Ada", "age": 36, "address": {"city": "Lyon", "zip": "01234"}, "tags": ["a"]}
    bo = {"first_name": "Bo", "address": None}
    cells = '\nt,Ada,36,Lyon,01234,"[""a""]"\nt,Bo\n'
    names = ["first_name", "age", "address.city", "address.zip", "tags"]
    assert read(PERSON, "Prompt,First Name,AGE,address.city,Address.Zip,tags" + cells) == [ada, bo]
    assert read(PERSON, ",".join(["prompt", *(f"expected.{name}" for name in names)]) + cells) == [ada, bo]
    assert read(PERSON, f"prompt\texpected\nt\t{json.dumps(ada)}\nt\t{json.dumps(bo)}\n", "in.tsv") == [ada, bo]
    for row_of in (lambda value: {"expected": value}, lambda value: {"expected": json.dumps(value)}, dict):
        rows = (json.dumps({"prompt": "t", **row_of(value)}) for value in (ada, {"first_name": "Bo", "age": None}))
        assert read(PERSON, "\n".join(rows), "in.jsonl") == [ada, bo]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('"expected": {"first_name": "A", "agee": 3}', "the schema has no field agee"),
        ('"expected": {"first_name": "A", "age": "3"}', "age does not fit the schema"),
        ('"expected": {"first_name": "A", "age": Infinity}', "age is Infinity"),
        ('"expected": {"first_name": "A", "age": 1e999999999}', "no number that a reply can hold"),
        ('"expected": {"first_name": "A", "age": 1, "age": 2}', 'the key "age" twice'),
        ('"expected": {"first_name": "A", "address": {"city": 5}}', "address does not fit the schema"),
        ('"expected": ' + "[" * 200 + "]" * 200, "nested deeper"),
        ('"expected": null', "the expected value is empty"),
        ('"gold": {}', "the row has no 'expected'"),
        ('"id": 1, "expected": {}', "already that of line 1"),
        ('"expected": {', "not JSON"),
    ],
)
def test_a_bad_row_is_named(read, row, cause):
    text = '{"id": 1, "prompt": "t", "expected": {"first_name": "A"}}\n{"prompt": "t", ' + row + "}"
    problem = read(PERSON, text, "in.jsonl")
    assert problem.startswith("line 2: ") and cause in problem


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("prompt,other", "no `expected`, and nothing named after a field"),
        ("prompt,age,Age", "both 'age' and 'Age'"),
        ("prompt,address,address.city", "both 'address' and 'address.city'"),
        ("prompt,tags.0", "goes whole into one column"),
        ("prompt,address.town", "no field of the schema"),
    ],
)
def test_a_bad_header_is_named(read, header, cause):
    with pytest.raises(rabbet.InvalidRequest, match=cause):
        read(PERSON, f"{header}\nt\n")


def test_the_column_id_is_not_guessed_at(read):
    schema, text = {"properties": {"id": WHOLE, "n": WHOLE}}, "id,prompt,n\n7,t,1\n"
    with pytest.raises(rabbet.InvalidRequest, match="--id id"):
        read(schema, text)
    assert (read(schema, text, id_field="id"), read(schema, text, id_field="")) == ([{"n": 1}], [{"id": 7, "n": 1}])


def test_bad_rows_stop_the_run_before_a_model_is_loaded(evaluation):
    schema = {"properties": {"n": WHOLE}, "required": ["n"]}
    assert evaluation.run(schema, "prompt,n\na,1\nb,\nc,x\n") == ""
    assert evaluation.errors.splitlines() == [
        "line 3: n has no value, but the schema requires one",
        'line 4: n: "x" must be a whole number',
        "rabbet: 2 of the 3 rows of in.csv cannot be used, so nothing was run",
    ]
    assert evaluation.status == 1 and not evaluation.log


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        ("text,Age\nt,36\n", ["--prompt", "{text}", "--prompt", "{text} {age}"]),
        ([{"text": "t", "expected": {"age": 36}}], ["--prompt", "{text} {expected}"]),
        ([{"messages": [{"role": "user", "content": "t"}, {"role": "assistant", "content": "36"}], "age": 36}], []),
    ],
)
def test_a_prompt_that_would_hold_the_answer_is_refused(evaluation, rows, flags):
    evaluation.run(PERSON, rows, *flags)
    assert evaluation.status == 1 and "would show" in evaluation.errors and not evaluation.log


def test_an_input_may_have_the_name_of_a_field(evaluation):
    schema = {"properties": {"title": TEXT, "temperature": NUMBER}}
    evaluation.run(schema, "title,expected.title\nraw,SECRET\n", "--prompt", "Clean {title}")
    evaluation.run(schema, [{"prompt": "Warm", "temperature": 21.5}])
    assert [[message.text for message in turn.messages] for turn in evaluation.turns] == [["Clean raw"], ["Warm"]]


@pytest.mark.parametrize(
    ("schema", "value", "kept"),
    [
        ({"anyOf": [ADDRESS, {"type": "object"}]}, {"town": "Lyon"}, {"town": "Lyon"}),
        ({"additionalProperties": WHOLE, "required": ["a"]}, {"a": 1}, {"a": 1}),
        ({"type": "object", "minProperties": 2}, {"a": 1, "b": ""}, {"a": 1}),
    ],
)
def test_a_valid_value_is_taken(read, schema, value, kept):
    assert read(schema, json.dumps({"prompt": "t", "expected": value}), "in.jsonl") == [kept]
