"""Nothing that looks like a constraint is ignored: it is enforced as it was meant, or refused with its remedy."""

import json
import random

import jsonschema
import pytest

import rabbet
from rabbet._core.messages import Tool
from rabbet._core.misspellings import nearest
from rabbet._schemas.arguments import arguments_of
from rabbet.testing import scripted

DRAFT_4, DRAFT_7 = "http://json-schema.org/draft-04/schema#", "http://json-schema.org/draft-07/schema#"
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
NAME = {"type": "object", "properties": {"name": TEXT}}


def field(subschema, **more):
    return {"type": "object", "properties": {"a": subschema}, "required": ["a"], **more}


def written(schema, value):
    """Whether a model that wants to write this value gets to, and whether the final check takes it."""
    compiled, text = rabbet.Schema(schema), json.dumps(value)
    return compiled.compiled.decoder(lenient=False).accepts(text.encode()), compiled.compiled.validator.is_valid(value)


def refusal(schema):
    with pytest.raises(rabbet.SchemaError) as caught:
        rabbet.Schema(schema)
    assert str(caught.value).isprintable()
    return caught.value


def tool(parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


MISSPELT = [
    (NAME | {"requried": ["name"]}, "requried", "required", {"name": "x"}, {}),
    (NAME | {"require": ["name"]}, "require", "required", {"name": "x"}, {}),
    (TEXT | {"maxlength": 2}, "maxlength", "maxLength", "ab", "abc"),
    (TEXT | {"min_lenght": 2}, "min_lenght", "minLength", "ab", "a"),
    (TEXT | {"minLenght": "2"}, "minLenght", "minLength", "ab", "a"),
    (TEXT | {"enums": ["x"]}, "enums", "enum", "x", "y"),
    (TEXT | {"patern": "^x"}, "patern", "pattern", "x", "y"),
    ({"tpye": "string"}, "tpye", "type", "x", 1),
    ({"type": "array", "item": WHOLE}, "item", "items", [1], ["x"]),
    ({"type": "object", "properites": {"n": WHOLE}}, "properites", "properties", {"n": 1}, {"n": "x"}),
    ({"type": "object", "additonalProperties": False}, "additonalProperties", "additionalProperties", {}, {"n": 1}),
    ({"oneof": [TEXT, WHOLE]}, "oneof", "oneOf", 1, None),
    (WHOLE | {"maxmimum": 3}, "maxmimum", "maximum", 3, 4),
    (TEXT | {"fromat": "date"}, "fromat", "format", "2024-01-31", "soon"),
    (TEXT | {"format": "datetime"}, "format", "date-time", "2024-01-31T10:00:00Z", "soon"),
    (TEXT | {"format": "emial"}, "format", "email", "a@b.example", "a"),
    (TEXT | {"format": "DATE"}, "format", "date", "2024-01-31", "soon"),
]


@pytest.mark.parametrize(("subschema", "key", "right", "good", "bad"), MISSPELT)
def test_a_misspelling_is_refused_with_its_path_and_the_right_spelling(subschema, key, right, good, bad):
    for schema, path in ((subschema, f"/{key}"), (field(subschema), f"/properties/a/{key}")):
        error = refusal(schema)
        assert error.path == path and f"at {path}:" in str(error) and str(error).endswith(f'write "{right}"')


@pytest.mark.parametrize(("subschema", "key", "right", "good", "bad"), MISSPELT)
def test_a_schema_that_names_its_draft_has_its_misspellings_enforced(subschema, key, right, good, bad):
    schema = field(subschema, **{"$schema": DRAFT_7})
    assert (written(schema, {"a": good}), written(schema, {"a": bad})) == ((True, True), (False, False))
    assert rabbet.Schema(schema).accepts(json.dumps({"a": bad}))  # as the standard has it


@pytest.mark.parametrize("keyword", ["required", "maxLength", "properties", "additionalProperties", "minimum"])
def test_any_one_slip_of_the_fingers_is_found(keyword):
    value = {"required": ["a"], "properties": {"a": TEXT}, "additionalProperties": False}.get(keyword, 1)
    rng = random.Random(keyword)
    for _ in range(20):
        at, letter = rng.randrange(3, len(keyword) - 1), rng.choice("bjqz")
        before, this, after = keyword[:at], keyword[at], keyword[at + 1 :]
        slip = before + rng.choice([after, letter + after, this + this + after, after[0] + this + after[1:]])
        assert slip == keyword or str(refusal(field({slip: value}))).endswith(f'write "{keyword}"')


def test_a_misspelt_quote_and_reference_are_refused():
    assert '"x-quote"' in str(refusal(TEXT | {"x-qoute": True}))
    assert '"$ref"' in str(refusal(field({"$Ref": "#/$defs/n"}, **{"$defs": {"n": WHOLE}})))
    assert '"Address"?' in str(refusal(field({"$ref": "#/$defs/Adress"}, **{"$defs": {"Address": NAME}})))


def test_a_misspelt_required_name_is_refused_in_an_open_object_too():
    error = refusal(field(NAME | {"required": ["nmae"]}))
    assert error.path == "/properties/a/required" and 'did you mean "name"?' in str(error)
    assert rabbet.Schema({"properties": {"line1": TEXT, "_id": TEXT}, "required": ["line2", "id"]}).accepts(
        '{"line2": 1, "id": 2}'
    )


@pytest.mark.parametrize(
    "extra",
    [
        {"note": "n", "notes": ["n"], "cost": 3, "form": True, "multiple": False, "typeof": "function"},
        {"descripton": "d", "readonly": True, "example": {"type": "string"}, "enumNames": ["One"], "units": "K"},
        {"x-maxLength": 1, "_maxLength": 1, "//pattern": "^y", "@type": "string", "ui:type": "string"},
        {"xml": {"name": "n"}, "discriminator": {"propertyName": "kind"}, "propertyOrder": 1, "errorMessage": "no"},
        {"choices": [["a", "A"]], "constant": True, "requires": "b", "format": "datetime", "pattern": " "},
        *({"format": name} for name in ("int32", "password", "ulid", "cuid", "urn", "mime", "data", "binary", "color")),
    ],
)
def test_annotations_and_vendors_keys_stay_accepted(extra):
    assert written(field(TEXT | extra), {"a": "any text"}) == (True, True)


DEFINED = {"definitions": {"text": TEXT}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (field({"$ref": "#/definitions/text", "maxLength": 2}, **DEFINED, **{"$schema": DRAFT_7}), "ab", "abc"),
        (field({"$ref": "#/definitions/text", "enum": ["x"]}, **DEFINED, **{"$schema": DRAFT_4}), "x", "y"),
        (field({"const": 1}, **{"$schema": DRAFT_4}), 1, 2),
        (field({"prefixItems": [TEXT]}, **{"$schema": DRAFT_7}), ["x"], [1]),
        (field({"$ref": "#/$defs/text"}, **DEFINED), "x", 1),
        (field(TEXT | {"nullable": True}), None, 1),
        (field({"enum": ["x"], "nullable": True}), None, "y"),
        (field({"allOf": [{"$ref": "#/definitions/text"}], "nullable": True}, **DEFINED), None, 1),
        (field(WHOLE | {"min": 1, "max": 3}), 3, 4),
        (field(TEXT | {"max": 2}), "ab", "abc"),
        (field({"type": "array", "maxLength": 1}), [1], [1, 2]),
        (field({"type": "array", "unique": True}), [1, 2], [1, 1]),
        (field(TEXT | {"regex": "^x"}), "x", "y"),
        (field({"choices": ["x"]}), "x", "y"),
        (field(TEXT | {"format": "url"}), "https://a.example/", "a b"),
        (field(TEXT | {"maxLength:": 2}), "ab", "abc"),
        (field({"type": "STRING", "max_length": "2"}), "ab", "abc"),
        (field({"any_of": [{"ref": "#/defs/text"}]}, defs={"text": TEXT}), "x", 1),
        (field({"type": "INTEGER", "format": "enum", "enum": ["101", "201"]}), 101, 102),
        (field(WHOLE | {"format": "datetime"}), 1, "x"),
        (field({"type": "file"}), "x", 1),
        (field({"type": "str"}), "x", 1),
        (field({"type": "INTEGER"}), 1, 1.5),
        (field({"type": ["float", None]}), None, "x"),
        (field({"anyOf": [TEXT, {"type": None}]}), None, 1),
        (field(NAME | {"type": None}), {"name": "x"}, {"name": 1}),
        (field(TEXT | {"enum": None}), "x", 1),
        (field({"type": None, "items": TEXT}), ["x"], [1]),
        (field({"type": None, "maxLength": 2}), "ab", "abc"),
        (field({"type": None, "max_length": 2}), "ab", "abc"),
        (field({"type": None, "minimum": 0}), 5, -1),
        (field({"type": None, "const": False}), False, None),
        (field({"type": None, "choices": ["a"]}), "a", None),
        (field({"type": None, "format": "url"}), "https://example.com", "no url"),
        (field({"type": None, "description": "Nothing", "nullable": True}), None, "x"),
        (field(TEXT | {"format": None, "dependencies": None}), "x", 1),
        (field({"type": "date"}), "2024-01-31", "soon"),
        (field(TEXT | {"maxLength": "2"}), "ab", "abc"),
        (field({"type": "object", "additionalProperties": "false"}), {}, {"n": 1}),
        (field(NAME | {"required": "name"}), {"name": "x"}, {}),
        (field({"type": "object", "properties": {"n": WHOLE | {"required": "true"}}}), {"n": 1}, {}),
        (field({"type": "array", "items": "string"}), ["x"], [1]),
        (field("integer"), 1, "x"),
        (field(TEXT | {"enum": None, "items": None, "required": None, "properties": []}), "x", 1),
        (field({"city": TEXT, "description": TEXT}), {"city": "x", "description": "y"}, {"city": 1}),
        (field(NAME | {"age": WHOLE, "required": ["age"]}), {"name": "x", "age": 1}, {"age": "x"}),
    ],
)
def test_what_has_one_plain_meaning_is_enforced(schema, good, bad):
    assert (written(schema, {"a": good}), written(schema, {"a": bad})) == ((True, True), (False, False))
    sent = jsonschema.Draft202012Validator(rabbet.Schema(schema).standardized.compiled.json)
    assert sent.is_valid({"a": good}) and ("format" in json.dumps(sent.schema) or not sent.is_valid({"a": bad}))


def test_a_corrected_schema_keeps_what_tells_a_model_about_its_values():
    told = {"title": "City", "description": "Where it is", "default": "Paris", "examples": ["Lyon"]}
    sent = rabbet.Schema(field(TEXT | told | {"enum": None, "format": None})).standardized.compiled.json
    assert sent["properties"]["a"] == {"type": ["string"], **told}


def test_a_reply_keeps_to_what_stands_beside_a_reference():
    schema = {"$schema": DRAFT_7, "$ref": "#/definitions/text", "maxLength": 2, **DEFINED}
    assert len(scripted(['"abcdef"']).chat().send("?", schema=schema).value) <= 2


@pytest.mark.parametrize(
    ("schema", "path", "remedy"),
    [
        (field({"type": "strnig"}), "/properties/a/type", 'did you mean "string"?'),
        (field({"type": "widget"}), "/properties/a/type", "the types are null, boolean"),
        ({"properties": {"a": TEXT, "required": ["a"]}}, "/properties/required", 'move it out of "properties"'),
        ({"properties": {"type": "object", "properties": {}}}, "/properties/type", 'move it out of "properties"'),
        (field(TEXT | {"pattern": "(["}), "/properties/a/pattern", "unterminated"),
        ({"properties": {"\x1b[2J\n": {"maxlength": 1}}}, "/properties/\x1b[2J\n/maxlength", "maxLength"),
    ],
)
def test_what_is_malformed_comes_with_its_remedy(schema, path, remedy):
    error = refusal(schema)
    assert error.path == path and remedy in str(error)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        (NAME | {"requried": ["name"]}, 'write "required"'),
        (field(TEXT | {"maxLength": "long"}), "not a count"),
        (field({"enum": []}), '"enum" is empty'),
        ({"name": TEXT, "age": WHOLE}, "bare map of properties"),
        ({"name": "Ada", "age": 36}, "sample"),
    ],
)
def test_a_mistake_in_a_tool_is_refused_though_it_is_not_strict(parameters, cause):
    with pytest.raises(rabbet.RabbetError, match=f"tool f.*{cause}"):
        scripted(["Hello."]).chat(tools=[tool(parameters)]).send("?")


def test_a_strict_tool_is_refused_if_its_whole_schema_would_be_left_out():
    links = {f"d{n}": field({"$ref": f"#/$defs/d{n + 1}"}) | {"required": ["a"]} for n in range(600)}
    declared = tool({"type": "object", "$ref": "#/$defs/d0", "$defs": links | {"d600": TEXT}})
    assert arguments_of(Tool("f", declared["function"]["parameters"])).relaxed == ("",)
    with pytest.raises(rabbet.SchemaError, match="tool f is strict"):
        scripted(["Hello."]).chat(tools=[declared | {"strict": True}]).send("?")


def test_a_tool_keeps_formats_and_patterns_that_its_user_cannot_edit():
    parameters = field(TEXT | {"format": "dateTime"})
    parameters["properties"]["b"] = TEXT | {"pattern": "^[^]*$"}
    model = scripted(['<tool_call>\n{"name": "f", "arguments": {"a": "2024-01-31 10:00Z"}}\n</tool_call>'])
    reply = model.chat(tools=[tool(parameters)]).send("?")
    assert reply.tool_calls[0].arguments == {"a": "2024-01-31T10:00:00Z"}
    assert reply.relaxed == ("f: /properties/b/pattern",)


@pytest.mark.parametrize(
    ("subschema", "keyword", "remedy", "value"),
    [
        (TEXT | {"maximum": 2}, "maximum", 'write "maxLength"', "abc"),
        ({"type": ["integer", "null"], "maxLength": 2}, "maxLength", 'write "maximum"', 123),
        (NAME | {"type": "array"}, "properties", 'move it under "items"', [1]),
    ],
)
def test_a_limit_on_the_wrong_type_is_refused_unless_the_draft_is_named(subschema, keyword, remedy, value):
    model = scripted([json.dumps({"a": value})])
    with pytest.raises(rabbet.SchemaError, match=remedy) as caught:
        model.chat().send("?", schema=field(subschema))
    assert caught.value.path == f"/properties/a/{keyword}"
    assert model.chat().send("?", schema=field(subschema, **{"$schema": DRAFT_7})).value == {"a": value}


def test_a_tool_is_held_to_what_it_meant_and_relaxed_only_where_it_may_be_sound():
    properties = {"a": {"type": "STRING", "maxLength": "2"}, "b": {"$ref": "other.json"}}
    chat = scripted(['<tool_call>{"name": "f", "arguments": {"a": "abcdef"}}</tool_call>']).chat(
        tools=[tool({"type": "OBJECT", "properties": properties, "required": "a"})]
    )
    reply = chat.send("?", tool_choice="f")
    assert len(reply.tool_calls[0].arguments["a"]) <= 2 and reply.relaxed == ("f: /properties/b/$ref",)


CLOSED = NAME | {"additionalProperties": False}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}, "minItems": 1}}}


@pytest.mark.parametrize(
    ("schema", "path", "cause"),
    [
        ({"enum": []}, "", '"enum" is empty'),
        (field(TEXT | {"enum": []}), "/properties/a", '"enum" is empty'),
        (field({"$ref": "#/$defs/e"}, **{"$defs": {"e": {"anyOf": []}}}), "/$defs/e", '"anyOf" is empty'),
        (field(False), "/properties/a", "the schema false"),
        ({"type": "array", "minItems": 1, "items": {"enum": []}}, "/items", '"enum" is empty'),
        (CLOSED | {"required": ["nmae"], "$schema": DRAFT_7}, "", '"nmae" is required, but "additionalProperties"'),
        (field(CLOSED | {"required": ["names_"]}, **{"$schema": DRAFT_7}), "/properties/a", 'did you mean "name"?'),
        (CLOSED | {"required": ["age"]}, "", 'add it to "properties"'),
        ({"allOf": [CLOSED, field(TEXT)]}, "/allOf/1", '"additionalProperties": false at /allOf/0 forbids it'),
        (field(TEXT, propertyNames={"minLength": 2}), "", '"a" is required, but "propertyNames"'),
        (field(WHOLE | {"minimum": 5, "maximum": 1}), "/properties/a", '"minimum": 5 and "maximum": 1 cannot'),
        (WHOLE | {"minimum": 1, "maximum": 4, "multipleOf": 5}, "", '"maximum": 4 and "multipleOf": 5'),
        (TEXT | {"minLength": 3, "maxLength": 2, "pattern": "a"}, "", '"minLength": 3 and "maxLength": 2 cannot'),
        (TEXT | {"format": "date", "maxLength": 8}, "", '"format": "date" and "maxLength": 8'),
        (field(TEXT | {"enum": [1, 2]}), "/properties/a", "put the values in quotes"),
        (field({"type": "array", "enum": ["x"]}), "/properties/a", 'put "enum" under "items"'),
        (WHOLE | {"const": "x"}, "", '"type": "integer" and "const": "x" cannot'),
        ({"allOf": [TEXT | {"minLength": 1}, WHOLE]}, "", '"type": "string" at /allOf/0 and "type": "integer" at /all'),
        ({"allOf": [field(TEXT), field(WHOLE)]}, "/allOf/0/properties/a", '"integer" at /allOf/1/properties/a'),
        (field(TEXT, maxProperties=0), "", '"required": ["a"] and "maxProperties": 0'),
        ({"type": "array", "items": {"enum": ["x"]}, "uniqueItems": True, "minItems": 2}, "", '"uniqueItems": true'),
        ({"not": {}}, "", '"not": {} rules out every value'),
        ({"oneOf": [TEXT, TEXT]}, "", 'use "anyOf"'),
        ({"anyOf": [field({"enum": []}), WHOLE | {"enum": ["x"]}]}, "/anyOf/0/properties/a", "any other branch"),
        (TEXT | {"oneOf": [WHOLE, {"type": "null"}]}, "", '"type": "integer" at /oneOf/0'),
        (field({"$ref": "#"}), "/properties/a", "without end"),
        (TREE | {"required": ["kids"]}, "/properties/kids/items", "without end"),
    ],
)
def test_a_schema_that_no_value_fits_names_the_place_and_the_cause(schema, path, cause):
    error = refusal(schema)
    assert (error.path, cause in str(error)) == (path, True), error


def test_no_reply_is_asked_for_where_only_what_is_no_record_fits():
    schema = {"properties": {"a": {"enum": []}}, "required": ["a"]}
    with pytest.raises(rabbet.SchemaError, match='/properties/a: "enum" is empty'):
        scripted(["1"]).chat().send("?", schema=schema)
    assert rabbet.Schema(schema).accepts("1")  # as the standard has it


def test_a_long_word_is_compared_with_nothing():
    assert nearest("a" * 5000, ["a" * 5001]) is None
    assert nearest("Max_Length", ["minLength", "maxLength"]) == "maxLength"
