import enum
import json
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from functools import reduce
from typing import Annotated, Literal, NotRequired, TypedDict

import pydantic
import pytest

import rabbet
from rabbet.testing import noise, scripted


class Address(TypedDict):
    city: str
    zip: NotRequired[int]


class PersonDict(TypedDict):
    name: str
    home: Address


@dataclass
class PersonData:
    name: str
    home: Address


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "owl"]
    age: int = pydantic.Field(ge=0, le=30)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


CROSSED = {"type": "string", "minLength": 2, "maxLength": 1}
PERSON = '{"name": "Ada", "home": {"city": "Lyon"}}'


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (PersonDict, PERSON, {"name": "Ada", "home": {"city": "Lyon"}}),
        (PersonData, PERSON, PersonData("Ada", {"city": "Lyon"})),
        (Pet, '{"kind": "owl", "age": 3}', Pet(kind="owl", age=3)),
        (list[int], "[1, 2]", [1, 2]),
        (Literal["yes", "no"], '"no"', "no"),
        (Colour, '"blue"', Colour.BLUE),
        ({"type": "integer"}, "42", 42),
        ({"type": "null"}, "null", None),
        ({}, '[{"a": 1}]', [{"a": 1}]),
        (True, "[1, 2]", [1, 2]),
    ],
)
def test_each_form_of_schema_gives_its_own_kind_of_value(schema, text, value):
    reply = scripted([text]).chat().send("?", schema=schema)
    assert (reply.valid, reply.text, reply.value) == (True, text, value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_file_as_editors_save_it(tmp_path, encoding):
    path = tmp_path / "schema.json"
    path.write_text('{\r\n"const": "é"\r\n}\r\n', encoding=encoding)
    assert rabbet.Schema(path).accepts('"é"') and not rabbet.Schema(str(path)).accepts('"e"')


def test_a_type_leaves_no_room_for_keys_that_it_would_drop():
    assert not rabbet.Schema(Pet).accepts('{"kind": "owl", "age": 3, "more": 1}')


@pytest.mark.parametrize(
    ("schema", "cause", "path"),
    [
        ({"properties": {"a/b": {"type": "strin"}}}, "malformed", "/properties/a~1b/type"),
        ({"properties": {"zip": {"pattern": "(["}}}, "regex", "/properties/zip/pattern"),
        ({"$ref": "#/$defs/Gone"}, "Gone", None),
        ({"$ref": "other.json"}, "other.json", None),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "(?i)unsatisfiable", None),
        (
            {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"], "$defs": {"a": CROSSED}},
            "unsatisfiable",
            "/$defs/a",
        ),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "without end", "/properties/a"),
        (
            {
                "$defs": {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(600)} | {"d600": {}},
                "$ref": "#/$defs/d0",
            },
            "deeper",
            "/$defs/d500",
        ),
        ({"const": float("nan")}, "not JSON", None),
        (reduce(lambda inner, _: {"items": inner}, range(200), {}), "nested deeper", None),
        ("missing.json", "cannot read the schema missing.json", None),
        ('{"type": "string"}', "parse JSON text first", None),
        ({"$defs": {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(5000)}, "$ref": "#/$defs/d0"}, "ref", None),
        (42, "no JSON Schema", None),
        ([{"type": "string"}], "no JSON Schema", None),
    ],
)
def test_a_bad_schema_is_refused_in_one_line(schema, cause, path):
    with pytest.raises(rabbet.SchemaError, match=cause) as caught:
        rabbet.Schema(schema)
    assert "\n" not in str(caught.value)
    assert path is None or caught.value.path == path


def test_a_schema_cannot_switch_enforcement_off():
    schema = rabbet.Schema({"items": {"type": "integer"}, "x-guidance": {"whitespace_flexible": True, "lenient": True}})
    assert schema.accepts("[1, 2]") and not schema.accepts("[1, 2.5]")


@pytest.mark.parametrize("seed", range(10))
def test_even_noise_fits(seed):
    assert isinstance(noise(seed).chat().send("?", schema=Pet).value, Pet)


def test_a_type_s_own_validators_have_the_last_word():
    class Even(pydantic.BaseModel):
        n: int

        @pydantic.field_validator("n")
        @classmethod
        def even(cls, n):
            assert n % 2 == 0, "odd"
            return n

    reply = scripted([json.dumps({"n": 3})]).chat().send("?", schema=Even, fallback="raw")
    with pytest.raises(rabbet.InvalidOutput, match=r"/n.*odd"):
        _ = reply.value


@pytest.mark.parametrize("union", ["anyOf", "oneOf"])
def test_a_deep_misfit_of_a_recursive_union_is_explained(union):
    def operation(name):
        return {"type": "object", "properties": {"of": {"$ref": "#"}, "op": {"const": name}}, "required": ["op"]}

    schema = rabbet.Schema({union: [{"type": "integer"}, *map(operation, ["abs", "neg", "inc"])]})
    valid, invalid = (reduce(lambda inner, _: {"of": inner, "op": "inc"}, range(40), leaf) for leaf in (1, "one"))
    assert schema.parse(json.dumps(valid)) == valid
    with pytest.raises(rabbet.InvalidOutput, match=f"at /: .*{union}"):
        schema.parse(json.dumps(invalid))


def test_a_deep_value_fits_a_schema_that_recurses_twice():
    schema = rabbet.Schema({"allOf": [{"items": {"$ref": "#"}}, {"items": {"$ref": "#"}}]})
    assert schema.parse("[" * 60 + "]" * 60) == reduce(lambda inner, _: [inner], range(59), [])


def test_a_value_that_fits_two_branches_is_told_to_fit_one():
    with pytest.raises(rabbet.InvalidOutput, match="exactly one"):
        rabbet.Schema({"oneOf": [{"type": "integer"}, {"minimum": 0}]}).parse("1")


def test_a_plain_record_has_its_keys_drafted_and_only_what_all_answers_share_is_forced():
    class Visit(pydantic.BaseModel):
        pet: Pet | None
        when: datetime
        colours: dict[Colour, float]

    schema = rabbet.Schema(Visit)
    guard = schema.compiled.decoder().guard
    assert schema.unenforced == []
    assert (guard.feed(b'{"pet": n').likely, guard.feed(b'{"pet": n').certain) == (b'ull, "when": "', b"")
    assert guard.feed(b'{"pet": null, "w').certain == b'hen":'


def test_a_schema_is_compiled_once_and_its_owner_may_change_it():
    source = {"enum": ["a"]}
    first = rabbet.Schema(source)
    assert rabbet.Schema(dict(source)).compiled.root is first.compiled.root
    source["enum"].append("b")
    assert rabbet.Schema(source).accepts('"b"') and not first.accepts('"b"')


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Owl(pydantic.BaseModel):
    kind: Literal["owl"] = "owl"


@pytest.mark.parametrize(
    "kind",
    [
        pydantic.NaiveDatetime,
        pydantic.AwareDatetime,
        datetime,
        time,
        timedelta,
        pydantic.UUID4,
        dict[int, bool],
        Annotated[Cat | Owl, pydantic.Field(discriminator="kind")],
    ],
)
def test_whatever_a_type_s_grammar_allows_the_type_takes(kind):
    model = noise()
    for seed in range(8):
        assert model.chat().send("?", schema=kind, max_retries=0, seed=seed, temperature=0.8).valid


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (time, '"14:30:00"'),
        (datetime, '"2031-05-01T14:30:00"'),
        (timedelta, '"-P1DT1.5S"'),
        (pydantic.HttpUrl, '"https://a.example/b"'),
    ],
)
def test_a_type_s_own_spellings_can_be_written(kind, text):
    assert rabbet.Schema(kind).accepts(text)


def test_titles_that_only_repeat_their_key_are_not_shown():
    properties = {
        "full_name": {"title": "Full Name", "type": "string"},
        "title": {"title": "Job", "const": {"a": {"title": "A"}}},
    }
    shown = rabbet.Schema({"properties": properties}).compiled.instruction
    assert "Full Name" not in shown and '"title": {"title": "Job", "const": {"a": {"title": "A"}}}' in shown


def test_the_model_is_told_not_to_invent_items_for_a_list_with_a_default():
    class Invoice(pydantic.BaseModel):
        lines: list[str] = pydantic.Field(default_factory=list)

    told = rabbet.Schema(Invoice).compiled.instruction
    assert '"default": []' in told and "Never make up items" in told
    assert "make up" not in rabbet.Schema(list[str]).compiled.instruction


def test_an_object_can_have_a_thousand_optional_properties():
    schema = {"type": "object", "properties": {f"field{n}": {"type": "integer"} for n in range(1000)}}
    assert scripted(['{"field7": 1}'], context=65536).chat().send("Go.", schema=schema).value == {"field7": 1}
