"""Completing an answer that was cut short."""

import json
import random

import jsonschema
import pytest

from rabbet import Schema
from rabbet._constraints.guard import Completion
from rabbet._schemas import completion
from rabbet._schemas.completion.candidates import Cursor
from rabbet._schemas.completion.samples import FORMATS, pattern_samples
from rabbet._schemas.formats import matches
from rabbet._schemas.guards.repair import repaired

INTEGER, STRING, SELF = {"type": "integer"}, {"type": "string"}, {"$ref": "#"}


def record(required, **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


def completer_of(schema):
    return schema.compiled.decoder().completers.start()


def is_valid(schema, text):
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    return jsonschema.Draft202012Validator(schema, format_checker=checker).is_valid(json.loads(text))


ORDER = record(["id", "tags"], id=INTEGER, note=STRING, tags=array(STRING, minItems=1), paid={"type": "boolean"})
SUM = {"anyOf": [record("olr", o={"const": "+"}, l=SELF, r=SELF), record("on", o={"const": "number"}, n=INTEGER)]}


@pytest.mark.parametrize(
    ("begun", "text", "paths"),
    [
        (b"", b'{"id": 0, "tags": [""]}', [""]),
        (b"{", b'"id": 0, "tags": [""]}', ["/id", "/tags", ""]),
        (b'{"id": 12', b', "tags": [""]}', ["/id", "/tags", ""]),
        (b'{"id": 12,', b' "tags": [""]}', ["/tags", ""]),
        (b'{"id": 1, "no', b'te": "", "tags": [""]}', ["/note", "/tags", ""]),
        (b'{"id": 1, "tags": ["a", "b', b'"]}', ["/tags/1", "/tags", ""]),
        (b'{"id": 1, "tags": ["a\\', b'""]}', ["/tags/0", "/tags", ""]),
        (b'{"id": 1, "tags": ["\xe2\x82', b'\x80"]}', ["/tags/0", "/tags", ""]),
        (b'{"id": 1, "tags": ["a"', b"]}", ["/tags", ""]),
        (b'{"id": 1, "tags": ["a"], "paid": f', b"alse}", ["/paid", ""]),
        (b'{"id": 1, "tags": ["a"], "paid": false', b"}", [""]),
        (b'{"id": 1, "tags": ["a"]}', b"", []),
    ],
)
def test_a_completion_names_what_it_cuts_short_or_fills_in(begun, text, paths):
    assert completer_of(Schema(ORDER)).complete(begun) == Completion(text, tuple(paths))


def test_an_empty_array_has_no_filled_item_and_paths_are_escaped():
    completer = completer_of(Schema(record([], **{"a/b": array(INTEGER)})))
    assert completer.complete(b'{"a/b": [') == Completion(b"]}", ("/a~1b", ""))


SHORTEST = [
    (True, "0"),
    ({"enum": ["long", {"a": [1]}, "ab"]}, '"ab"'),
    ({"const": {"a": [1, "é"]}}, '{"a": [1, "é"]}'),
    ({"const": -2.0}, "-2"),
    ({**INTEGER, "exclusiveMinimum": 999}, "1000"),
    ({**INTEGER, "maximum": -20, "multipleOf": 7}, "-21"),
    ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, "0.5"),
    ({**STRING, "minLength": 300}, f'"{"a" * 300}"'),
    ({**STRING, "pattern": r"^\d{3}-(north|up)(\.\w+)?$"}, '"000-up"'),
    ({**STRING, "pattern": "^x[0-9]+y$", "minLength": 5}, '"x000y"'),
    ({**STRING, "pattern": "kg"}, '"kg"'),
    (array(INTEGER, minItems=2, uniqueItems=True), "[0, 1]"),
    (array({"enum": ["n", "s"]}, minItems=2, uniqueItems=True), '["n", "s"]'),
    (array(INTEGER, contains={"minimum": 50}), "[50]"),
    ({**record([], a=INTEGER, b=INTEGER), "allOf": [{"required": ["b"]}]}, '{"b": 0}'),
    ({**record("b", a=INTEGER, b=INTEGER), "dependentRequired": {"b": ["a"]}}, '{"b": 0, "a": 0}'),
    ({**record([]), "patternProperties": {"^x-": INTEGER}, "minProperties": 1}, '{"x-": 0}'),
    ({"oneOf": [INTEGER, {"type": "number", "maximum": 5}]}, "6"),
    (SUM, '{"o": "number", "n": 0}'),
    ({**record([], no=SELF, value=STRING), "minProperties": 1}, '{"value": ""}'),
]


@pytest.mark.parametrize(("schema", "text"), SHORTEST, ids=lambda value: str(value)[:40])
def test_the_shortest_value(schema, text):
    assert completer_of(Schema(schema)).complete(b"") == Completion(text.encode(), ("",))


@pytest.mark.parametrize(
    "schema",
    [
        *({**STRING, "format": name} for name in FORMATS),
        array(STRING, minItems=20, uniqueItems=True),
        array({**STRING, "format": "date"}, minItems=3, uniqueItems=True),
        array(record("ab", a=INTEGER, b={"type": "boolean"}), minItems=6, uniqueItems=True),
        array(INTEGER, minItems=500),
        array({**INTEGER, "minimum": 5000, "multipleOf": 125}, minItems=12, uniqueItems=True),
        array(STRING, contains={"const": "x"}, minContains=3),
        {"type": "object", "minProperties": 20, "properties": {"a": INTEGER}},
        {"type": "object", "minProperties": 4, "propertyNames": {"pattern": "^[A-Z]{2}$"}},
        {"oneOf": [{"type": "object", "properties": {key: INTEGER}} for key in "ab"]},
        {**record("a", a=INTEGER, b=STRING), "if": {"properties": {"a": {"const": 0}}}, "then": {"required": ["b"]}},
        {**STRING, "not": {"enum": ["", "a"]}},
        {**STRING, "pattern": "^(?=.*[A-Z])(?=.*[0-9]).{8,}$"},
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_first_value_is_found(schema):
    assert is_valid(schema, completer_of(Schema(schema)).complete(b"").text)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (ORDER, {"id": -12, "note": 'a "🦉"\\\n\x01', "tags": ["é", ""], "paid": True}),
        (True, {"a": [1.5e-07, None, {"": False, "a": {}}], "ab": []}),
        (SUM, {"o": "+", "l": {"o": "number", "n": 1}, "r": {"o": "number", "n": 2}}),
        ({"enum": [{"a": [1, "x"]}, {"a": [1, "y"], "b": None}]}, {"a": [1, "y"], "b": None}),
        ({**INTEGER, "minimum": 1900, "maximum": 2100, "multipleOf": 4}, 2024),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 3}, 0.04),
        ({**STRING, "minLength": 200}, "é" * 200),
        ({**STRING, "pattern": r"^v\d+(\.\d+){2}(-(alpha|beta)\.\d)?$"}, "v10.2.33-beta.1"),
        ({**STRING, "format": "date-time"}, "2024-12-31T23:59:59.25+05:30"),
        ({**STRING, "format": "email"}, "first.last@mail.example.org"),
        (array(INTEGER, minItems=3, uniqueItems=True), [1, 10, 100]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_valid_value_can_be_closed_wherever_it_is_cut(schema, value):
    compiled, text = Schema(schema), json.dumps(value, ensure_ascii=False).encode()
    completer = completer_of(compiled)
    for length in range(len(text) + 1):
        written = text[:length] + completer.complete(text[:length]).text
        whole = repaired(compiled.compiled.decoder().shape, written.decode())
        assert compiled.accepts(whole) and is_valid(schema, whole)


@pytest.mark.parametrize("indent", [2, "\t"])
def test_a_value_is_completed_after_a_number_that_ends_its_line(indent):
    schema = record("ab", a=array(INTEGER), b=array(record("n", n=INTEGER)))
    text = json.dumps({"a": [1, 2], "b": [{"n": 3}, {"n": 4}]}, indent=indent).encode()
    completer = completer_of(Schema(schema))
    for length in range(len(text)):
        assert is_valid(schema, text[:length] + completer.complete(text[:length]).text)


def test_a_decimal_comma_at_the_end_of_a_line_is_no_obstacle():
    completer = completer_of(Schema(record("nq", n={"type": "number"}, q=STRING)))
    assert completer.complete(b'{"n": 0,6\n, "q": ",') == Completion(b'"}', ("/q", ""))


def test_texts_may_come_in_any_order():
    schema = Schema(ORDER)
    texts = [b'{"id": 1, "note": "abc", "tags": ["x"]}', b'{"id": 1, "tags": ["", "y"], "paid": true}', b'{"id": x']
    completer, rng = completer_of(schema), random.Random(0)
    for _ in range(200):
        begun = rng.choice(texts)[: rng.randrange(44)]
        assert completer.complete(begun) == completer_of(schema).complete(begun)


def test_there_is_no_completion_for_a_text_that_is_already_wrong():
    assert completer_of(Schema(ORDER)).complete(b'{"id": t') is None
    assert completer_of(Schema(array(INTEGER, uniqueItems=True))).complete(b"[1, 1, ") is None


def test_the_search_gives_up_on_a_branch_without_end():
    schema = Schema(record([], a={"$ref": "#/$defs/a"}) | {"$defs": {"a": record("a", a={"$ref": "#/$defs/a"})}})
    assert completer_of(schema).complete(b"").text == b"{}"
    assert completer_of(schema).complete(b'{"a": {') is None


def test_a_deep_answer_is_closed():
    assert completer_of(Schema(array(SELF))).complete(b"[" * 100).text == b"]" * 100


def test_the_shortest_value_is_searched_for_once(monkeypatch):
    schema = Schema(ORDER)
    first = completer_of(schema).complete(b"")
    monkeypatch.delattr(completion, "Search")
    assert completer_of(schema).complete(b"") is first


def test_a_cursor_does_not_depend_on_how_its_text_is_split():
    text = b'{"a\\"": [1, {"b": [true, -2.5e3, "x]'
    cursors = [Cursor().after(text[:at]).after(text[at:]) for at in range(len(text))]
    assert {(each.path, each.begun, each.begun_at) for each in cursors} == {(('a"', 1, "b", 2), b'"x]', len(text) - 3)}


@pytest.mark.parametrize(
    "pattern", [r"^\p{Lu}{2}\u00e9$", r"^(?<year>\d{4})[^\w\s]+?$", r"^[\u4e00-\u9fa5]\.(a|)$", r"\bx{2,}\]", "^$"]
)
def test_every_sample_matches_its_pattern(pattern):
    samples = pattern_samples(pattern, 0)
    assert samples and all(matches(pattern, sample) for sample in samples)
