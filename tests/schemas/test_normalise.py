import pytest

import rabbet
from rabbet._schemas.graph.normalise import MAX_CHAIN, normalise
from rabbet._schemas.validator import build_validator, render

DRAFT_4, DRAFT_7 = "http://json-schema.org/draft-04/schema#", "https://json-schema.org/draft-07/schema"
TEXT, NUMBER = {"type": ["string"]}, {"type": ["number"]}


@pytest.mark.parametrize(
    ("given", "modern"),
    [
        ({"type": "string", "title": "t", "x-guidance": {"lenient": True}, "format": "shelf-code"}, TEXT),
        ({"const": 1}, {"enum": [1]}),
        ({"const": 1, "enum": [2]}, {"enum": [1], "allOf": [{"$ref": "#/$defs/0"}], "$defs": {"0": {"enum": [2]}}}),
        (
            {"minimum": 1, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False},
            {"exclusiveMinimum": 1, "maximum": 2},
        ),
        ({"items": [TEXT], "additionalItems": False}, {"prefixItems": [TEXT], "items": False}),
        ({"items": TEXT, "additionalItems": False}, {"items": TEXT}),
        (
            {"dependencies": {"a": ["b"], "c": TEXT}},
            {"dependentRequired": {"a": ["b"]}, "dependentSchemas": {"c": TEXT}},
        ),
        ({"$schema": DRAFT_4, "const": 1, "if": False}, {"enum": [1], "if": False}),
        ({"$schema": "urn:our-own", "required": ["a", "a"], "maxLength": 2.0}, {"required": ["a"], "maxLength": 2}),
        ({"properties": {"a": {"required": True}}}, {"properties": {"a": True}, "required": ["a"]}),
        ({"$defs": {"unused": {"type": "strin"}}}, {}),
    ],
)
def test_old_and_odd_spellings_become_modern_ones(given, modern):
    assert render(normalise(given)) == modern


@pytest.mark.parametrize(
    ("schema", "target"),
    [
        ({"$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": TEXT}}, "/definitions/a~1b c"),
        ({"$ref": "#/x/anyOf/1", "x": {"anyOf": [NUMBER, TEXT]}}, "/x/anyOf/1"),
        ({"$ref": "#it", "$defs": {"a": {"$anchor": "it"}}}, "/$defs/a"),
        ({"$schema": DRAFT_4, "$ref": "#it", "definitions": {"a": {"id": "#it"}}}, "/definitions/a"),
        (
            {"$id": "https://example.org/a/b", "$ref": "c#/not", "$defs": {"c": {"$id": "/a/c", "not": TEXT}}},
            "/$defs/c/not",
        ),
        ({"$ref": "urn:tool#/items", "$defs": {"tool": {"$id": "urn:tool", "items": TEXT}}}, "/$defs/tool/items"),
    ],
)
def test_a_reference_leads_to_its_target(schema, target):
    assert [node.path for node in normalise(schema).keywords["allOf"]] == [target]


def test_what_stands_beside_a_reference_is_enforced_under_every_draft():
    schema = {"$ref": "#/definitions/a", "maxLength": 1, "definitions": {"a": TEXT}}
    assert not build_validator(schema).is_valid("ab")
    assert not build_validator(schema | {"$schema": DRAFT_7}).is_valid("ab")
    assert rabbet.Schema(schema | {"$schema": DRAFT_7}).accepts('"ab"')  # as the standard has it


def test_a_dynamic_reference_is_resolved_for_each_scope():
    def listing(name, item):
        return {"$id": name, "$ref": "list", "$defs": {"item": {"$dynamicAnchor": "item", **item}}}

    generic = {"$id": "list", "items": {"$dynamicRef": "#item"}, "$defs": {"item": {"$dynamicAnchor": "item"}}}
    schema = rabbet.Schema(
        {"prefixItems": [listing("texts", TEXT), listing("numbers", NUMBER)], "$defs": {"list": generic}}
    )
    assert schema.accepts('[["a"], [1]]') and not schema.accepts("[[1], [1]]") and not schema.accepts('[[], ["a"]]')


def test_a_recursive_reference_leads_to_the_outermost_anchor():
    tree = {"$id": "tree", "$recursiveAnchor": True, "items": {"$recursiveRef": "#"}}
    schema = rabbet.Schema({"$recursiveAnchor": True, "$ref": "tree", "maxItems": 1, "$defs": {"tree": tree}})
    assert schema.accepts("[[1]]") and not schema.accepts("[[1, 2]]")


def chain(length):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": TEXT}}


def doubling(length):
    links = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": TEXT}}


@pytest.mark.parametrize(
    ("schema", "cause", "path"),
    [
        ({"items": {"$ref": "#/$defs/Gone"}}, "leads nowhere", "/items/$ref"),
        ({"not": {"$ref": "other.json#/a"}}, "never fetched", "/not/$ref"),
        ({"anyOf": [{"$ref": "#"}]}, "without end", ""),
        (chain(5000), "chain", f"/$defs/d{MAX_CHAIN - 1}"),
        (doubling(30), "100,000 subschemas to one value", "/$defs/d15"),
        ({"properties": {"a": 3}}, "not a schema", "/properties/a"),
        ({"items": [{"minLength": -1}]}, "not a count", "/items/0/minLength"),
        ({"patternProperties": {"(": {}}}, "not a regex", "/patternProperties/("),
        ({"dependencies": {"a": [1]}}, "names", "/dependencies"),
        ({"multipleOf": 0}, "above 0", "/multipleOf"),
    ],
)
def test_what_is_malformed_is_refused_with_its_path(schema, cause, path):
    with pytest.raises(rabbet.SchemaError, match=cause) as caught:
        normalise(schema)
    assert caught.value.path == path


def test_a_chain_within_the_limit_is_followed():
    schema = rabbet.Schema(chain(MAX_CHAIN - 2))
    assert schema.accepts('"a"') and not schema.accepts("1")


def test_an_error_about_size_escapes_the_names_in_its_path():
    definitions = {f"\x1b{n}": {"$ref": f"#/$defs/\x1b{n + 1}"} for n in range(100)} | {"\x1b100": {}}
    with pytest.raises(rabbet.SchemaError, match="form a chain") as caught:
        rabbet.Schema({"$ref": "#/$defs/\x1b0", "$defs": definitions})
    assert str(caught.value).isprintable()
