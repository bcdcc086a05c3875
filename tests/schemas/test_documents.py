"""What people give for a schema: wrappers, tools, OpenAPI documents, YAML, and what is none."""

import json

import pytest

import rabbet
from rabbet._cli.app import dispatch
from rabbet.testing import scripted

TEXT = {"type": "string"}
PERSON = {"type": "object", "properties": {"name": TEXT}, "required": ["name"]}
FORMAT = {"name": "person", "strict": True, "schema": PERSON}
FUNCTION = {"name": "add_person", "parameters": PERSON}
OPENAPI = """\
openapi: 3.0.3
info: {title: Pets, version: 1.0}
paths:
  /pets:
    get:
      responses:
        200:
          content:
            application/json:
              schema: {type: array, items: {$ref: '#/components/schemas/Tag'}}
components:
  schemas:
    Pet:
      type: object
      required: [tag]
      properties:
        tag: {$ref: '#/components/schemas/Tag'}
        mother: {$ref: '#/components/schemas/Pet'}
        age: {type: integer, format: int32, nullable: true}
    Tag: {type: string, enum: [cat, owl]}
    Invoice: {type: object}
"""


@pytest.fixture
def file(tmp_path):
    def write(text, name="schema.yaml", encoding="utf-8"):
        (tmp_path / name).write_text(text if isinstance(text, str) else json.dumps(text), encoding=encoding)
        return str(tmp_path / name)

    return write


@pytest.mark.parametrize(
    "document",
    [
        FORMAT,
        {"type": "json_schema", "json_schema": FORMAT},
        {"type": "json_schema", **FORMAT},
        {"type": "json_object", "schema": PERSON},
        {"model": "m", "response_format": {"type": "json_schema", "json_schema": FORMAT}},
        {"text": {"format": {"type": "json_schema", **FORMAT}}},
        FUNCTION,
        {"type": "function", "function": FUNCTION},
        {"type": "function", "strict": True, **FUNCTION},
        {"name": "add_person", "input_schema": PERSON},
        {"name": "add_person", "title": "Add", "inputSchema": PERSON, "annotations": {"readOnlyHint": False}},
        {"toolSpec": {"name": "add_person", "inputSchema": {"json": PERSON}}},
        {"tools": [{"name": "add_person", "inputSchema": PERSON}]},
        {"$defs": {"Person": PERSON}},
        {"title": "People", "definitions": {"Person": PERSON}},
        {"openapi": "3.1.0", "components": {"schemas": {"Person": PERSON}}},
        {"Person": PERSON},
    ],
)
def test_what_holds_one_schema_is_unwrapped(document, file):
    assert rabbet.Schema(document).compiled.json == rabbet.Schema(file(document, "schema.json")).compiled.json == PERSON


def test_a_wrapper_keeps_its_description_and_its_schema_s_own_references():
    tree = {"properties": {"kids": {"items": {"$ref": "#"}}, "name": {"$ref": "#/$defs/name"}}, "$defs": {"name": TEXT}}
    schema = rabbet.Schema({"type": "function", "function": {"name": "f", "description": "A tree", "parameters": tree}})
    assert schema.compiled.json == {"description": "A tree", **tree}
    assert schema.accepts('{"kids": [{"name": "x"}]}') and not schema.accepts('{"kids": [{"name": 1}]}')


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"name": "Ada", "age": 36}, 'sample.*"name": {"type": "string"}'),
        ({"type": "cat", "name": "Tom"}, "sample"),
        ({"type": "email", "to": "ada@a.example"}, "sample"),
        ({"type": "book", "title": "Dune"}, '"book" is not a type'),
        ({"title": "Dune", "description": "A novel"}, "asks for nothing"),
        ({"id": 7, "title": "Dune"}, "sample"),
        ({"title": "Dune", "format": "paperback"}, "sample"),
        ({"title": "Order", "items": [{"sku": "a", "count": 2}]}, "sample"),
        ({"title": "Groceries", "items": ["milk"]}, "sample"),
        ({"title": "Groceries", "items": []}, "sample"),
        ({"name": "Shirt", "pattern": "striped", "required": True}, "sample"),
        ({"name": "Bolt", "properties": {"size": {"width": 3}}}, "sample"),
        ({"$schema": "https://a.example/settings.json", "indent": 2}, 'sample.*"indent": {"type": "integer"}'),
        ({"name": "run", "parameters": {"rate": 0.1}}, "sample"),
        ({"name": TEXT, "age": {"type": "integer"}}, "bare map of properties"),
        ({"title": TEXT, "type": TEXT, "items": {"type": "array"}}, "bare map of properties"),
        ({"text": TEXT}, "bare map of properties"),
        ({"name": "ping", "parameters": {}}, "no parameters"),
        ({"name": "f", "inputSchema": PERSON, "outputSchema": PERSON}, "2 schemas.*#/inputSchema"),
        ({"$defs": {"A": PERSON, "B": TEXT}}, r'2 schemas \("A", "B"\).*#/\$defs/A'),
        ({"openapi": "3.1.0", "paths": {}}, "OpenAPI"),
    ],
)
def test_what_is_no_schema_is_refused_with_the_cause(document, cause, file):
    for source in (document, file(document, "schema.json")):
        with pytest.raises(rabbet.SchemaError, match=cause):
            scripted(["{}"]).chat().send("Bo, 52", schema=source)


@pytest.mark.parametrize(
    "schema",
    [
        {"version": 2, "properties": {"a": {"description": "Anything"}}, "required": ["a"]},
        {"$schema": "http://json-schema.org/draft-04/schema#", "links": [], "required": ["a"]},
        {"type": "object", "name": "call", "parameters": {"type": "string"}, "required": ["a"]},
    ],
)
def test_a_schema_with_keys_of_its_own_is_still_one(schema):
    assert rabbet.Schema(schema).accepts('{"a": 1}') and not rabbet.Schema(schema).accepts("{}")


@pytest.mark.parametrize("schema", [{}, True, {"description": "Anything"}])
def test_anything_can_still_be_asked_for(schema, file):
    assert rabbet.Schema(schema).accepts("[1]") and rabbet.Schema(file(schema, "schema.json")).accepts('"a"')


@pytest.mark.parametrize("fragment", ["#/components/schemas/Pet", "#components/schemas/Pet", "#Pet"])
def test_a_schema_is_chosen_from_a_file_with_only_what_it_refers_to(file, fragment):
    schema = rabbet.Schema(file(OPENAPI) + fragment)
    assert schema.accepts('{"tag": "cat", "mother": {"tag": "owl", "age": null}}')
    assert not schema.accepts('{"tag": "cat", "mother": {"tag": "dog"}}')
    assert list(schema.compiled.json["$defs"]) == ["Tag"] and "Invoice" not in schema.compiled.instruction


def test_any_part_of_a_file_can_be_chosen(file):
    pets = rabbet.Schema(file(OPENAPI) + "#/paths/~1pets/get/responses/200/content/application~1json/schema")
    assert pets.accepts('["cat"]') and not pets.accepts('["dog"]')
    tools = file([{"type": "function", "function": FUNCTION}, {"name": "b", "input_schema": TEXT}], "a#b.json")
    assert (rabbet.Schema(tools + "#add_person").compiled.json, rabbet.Schema(tools + "#/1").compiled.json) == (
        PERSON,
        TEXT,
    )


@pytest.mark.parametrize(
    ("fragment", "cause"),
    [
        ("", r'OpenAPI document, which holds 3 schemas \("Pet", .*schema.yaml#/components/schemas/Pet$'),
        ("#Invocie", 'did you mean "Invoice"'),
        ("#/components/schema/Pet", 'did you mean "schemas"'),
        ("#/info", "no JSON Schema"),
    ],
)
def test_a_wrong_choice_is_one_line_from_the_command(file, capsys, fragment, cause):
    with pytest.raises(rabbet.SchemaError, match=cause) as caught:
        rabbet.Schema(file(OPENAPI) + fragment)
    assert dispatch(["schema", file(OPENAPI) + fragment]) == 1 and str(caught.value) in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["schema.yaml", "SCHEMA.YML", "schema"])
def test_yaml_is_read_as_json_would_have_it(file, name, encoding):
    text = "enum: [no, NO, on, y, 2024-01-31, 12:30, 007, 1e3, -1.5, 12, '12', !!str 1, true, ~, é, {on: 1, 200: 2}]"
    words = ["no", "NO", "on", "y", "2024-01-31", "12:30", "007"]
    values = [*words, 1000.0, -1.5, 12, "12", "1", True, None, "é", {"on": 1, "200": 2}]
    assert json.dumps(rabbet.Schema(file(text, name, encoding)).compiled.json) == json.dumps({"enum": values})


def test_yaml_has_aliases_merges_and_words_for_truth(file):
    text = """\
type: object
additionalProperties: no
properties:
  a: &short {type: string, maxLength: 1}
  b: {maxLength: 2, <<: *short}
"""
    schema = rabbet.Schema(file(text))
    assert schema.accepts('{"a": "x", "b": "xy"}') and not any(map(schema.accepts, ['{"b": 1}', '{"c": 1}']))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ('```json\r\n{"enum": ["a//b,]", "c\\"/*"]}\r\n```\r\n', "s.json"),
        ('// Mine\n{"enum": [ /* one,\n two */ "a//b,]", "c\\"/*", // last\n],}', "s.json"),
        ("```yaml\nenum: ['a//b,]', 'c\"/*']\n```", "s.yaml"),
        ('enum:\xa0\n\xa0\xa0-\xa0a//b,]\n\xa0\xa0-\xa0c"/*', "s.yaml"),
    ],
)
def test_a_file_as_it_is_pasted_or_edited(file, text, name):
    assert rabbet.Schema(file(text, name)).compiled.json == {"enum": ["a//b,]", 'c"/*']}


BOMB = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        pytest.param(BOMB, "s.yaml", "aliases that repeat", id="aliases"),
        ("items: &a {items: *a}", "s.yaml", "nested too deeply"),
        ("type: object\nitems:\n  $ref: #/a", "s.yaml", "line 3: put its value in quotes"),
        ("type: string\ntype: integer", "s.yaml", '"type" a second time on line 2'),
        ('{"required": ["a"], "required": ["b"]}', "s.json", '"required" twice'),
        ("const: !!python/name:os.getcwd ''", "s.yaml", "has the tag"),
        ("type: string\n---\ntype: integer", "s.yaml", "line 2: expected a single document"),
        ("type: object\n\tproperties: {}", "s.yaml", "line 2: indent with spaces"),
        ('```\n/* a\nb */ {"type" 1}\n```', "s.json", "line 3 column 14"),
        ('{"type": "number", "maximum": Infinity}', "s.json", "at /maximum: Infinity"),
        ("# nothing", "s.yaml", "is empty"),
        ("", "s.json", "is empty"),
        ("name,age\nAda,36", "s.csv", "must be a JSON object"),
        ('[{"name": "Ada"}]', "s.json", "must be a JSON object"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(file, text, name, cause):
    with pytest.raises(rabbet.SchemaError, match=cause) as caught:
        rabbet.Schema(file(text, name))
    assert str(caught.value).isprintable()
