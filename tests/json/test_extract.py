import pytest

from rabbet._json.extract import candidates
from rabbet.testing import scripted

RECORD = '{"a": "}`[", "b": [1, {}]}'


def found(text):
    return [text[start:end] for start, end in candidates(text)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f" {RECORD}\n", [RECORD]),
        (f"Sure:\r\n```json\r\n{RECORD}\r\n```\r\nDone.", [RECORD]),
        (f"```json{RECORD}```", [RECORD]),
        (f'A 5" nail, a {{ brace and [a link]: {RECORD}.', [RECORD]),
        (f"See [1].\n```\n{RECORD}\n```", [RECORD]),
        (f"In [0, 5) it is {RECORD}", [RECORD, "[0, 5)"]),
        ("Take [{}, [true], 2] then", ["[{}, [true], 2]"]),
        ("Of 2 or 3:\n```\n3\n```", ["3"]),
        ("Answer: -4.5.", ["-4.5"]),
        ('It is\n"red"', ['"red"']),
        ("That is not true.", ["That is not true."]),
        ("As [1] says: [4, 5]", ["[4, 5]", "[1]"]),
        ("Either 1 or 2", ["Either 1 or 2"]),
        ('So {"x": oops, "y": {"a": 1}}', ['{"x": oops, "y": {"a": 1}}']),
        ('So {"y": {"a": 1}', ['{"y": {"a": 1}']),
    ],
)
def test_json_is_found_but_never_a_part_of_it(text, expected):
    assert found(text) == expected


@pytest.mark.parametrize("unit", ["[", '{"', "{ ", '"\\', "[1)", "```\n", "1", " ", "{}"])
def test_the_candidates_of_a_long_text_are_no_longer_than_it(unit):
    text = "So " + unit * 20_000
    assert sum(map(len, found(text))) <= len(text)


def test_the_first_json_that_fits_is_taken():
    def reply(text, schema):
        return scripted([text]).chat().send("?", schema=schema, use_grammar=False, fallback="raw")

    assert reply('Not ["a"] but [1], or [2]', list[int]).value == [1]
    assert not reply("[NaN]", {}).valid and not reply("[1e999]", {}).valid
    assert reply('For {"type": "object"} take {"a": 3}', {"type": "object"}).value == {"a": 3}
