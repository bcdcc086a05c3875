import json
import random
from functools import partial

import jsonschema
import pytest
from support.random_schemas import random_schema, random_value, spellings

import rabbet
from rabbet._constraints.matcher import BYTES
from rabbet._schemas.compiler import sites_to_guard
from rabbet._schemas.compiler.cases import NEGATION, constraints_of, failures
from rabbet._schemas.compiler.expansion import Evaluator, Expander
from rabbet._schemas.graph.normalise import normalise


def in_grammar(schema, text):
    matcher = BYTES.start(f"start: {schema.compiled.standard.rule}")
    return matcher.consume(text.encode()) and matcher.accepting


INTEGER, TEXT = {"type": "integer"}, {"type": "string"}
PAIR = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}, "additionalProperties": False}
LISTED = {"B": {"enum": ["x"]}, "Z": {"$ref": "#/$defs/B"}}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


EXACT = [  # a schema, values that fit, and values that do not
    (TEXT | {"pattern": r"^\d{3}-\w+$"}, ["204-ab"], ["20-ab"]),
    (TEXT | {"pattern": "kg"}, ["5 kg net"], ["5 g"]),
    (TEXT, ['\x00\x1f"\\/é😀'], [1]),
    *((record(a=TEXT | {"maxLength": n}), [{"a": "x" * n}], [{"a": "x" * (n + 1)}]) for n in (1999, 2000)),
    ({"type": "array", "maxItems": 5000}, [[1] * 5000], [[1] * 5001]),
    ({"$defs": LISTED, "$ref": "#/$defs/Z"}, ["x"], ["y"]),
    ({"$defs": dict(reversed(LISTED.items())), "$ref": "#/$defs/Z"}, ["x"], ["y"]),
    ({"type": "array", "items": {"$ref": "#"}}, [[[], [[]]]], [[[1]]]),
    (PAIR | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"b": 1}], [{}, {"a": "x"}, {"a": 1, "c": 1}, 7]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 3}, [0.04, 3], [0, 3.2]),
    ({"type": "number", "minimum": -1.25, "maximum": 1.25}, [1.2, -1.2], [1.3]),
    ({"type": "number", "multipleOf": 0.125}, [0.5, 0.25, 0.375, 2], [0.1]),
    (INTEGER | {"maximum": 2**64}, [2**64], [2**64 + 1]),
    ({"enum": [2**60 + 1]}, [2**60 + 1], [2**60]),
    ({"type": "number", "multipleOf": 0.123456789}, [0], [1]),
    ({"exclusiveMinimum": 0, "maximum": 0.5}, [0.1], [0]),
    (TEXT | {"not": {"enum": ["a.", "a.b"]}}, ["", "a", "ab", "a.c", "a.bb"], ["a.", "a.b"]),
    ({"not": {"type": ["string", "null"]}}, [1, []], ["a", None]),
    ({"type": "array", "items": {"enum": ["n", "s"]}, "uniqueItems": True}, [["s", "n"], []], [["n", "n"]]),
    (PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}, {"b": 1}], [{}, {"a": 1, "b": 1}]),
    ({"oneOf": [record(k={"const": n}, v=TEXT) for n in range(300)]}, [{"k": 299, "v": ""}], [{"k": 300, "v": ""}]),
    ({"oneOf": [{"enum": [1, "a"]}, TEXT]}, [1, "b"], ["a"]),
    ({"if": {"const": "a"}, "then": False}, [2, "b"], ["a"]),
    (PAIR | {"if": record(a={"maximum": 1}), "then": {"required": ["b"]}}, [{"a": 2}, {"a": 1, "b": 1}], [{"a": 1}]),
    (PAIR | {"dependencies": {"a": ["b"]}}, [{"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
    (PAIR | {"minProperties": 1, "maxProperties": 1}, [{"a": 1}, {"b": 1}], [{}, {"a": 1, "b": 1}]),
    ({"propertyNames": {"pattern": "^x"}, "additionalProperties": INTEGER}, [{"xa": 1}], [{"a": 1}, {"xa": ""}]),
    ({"propertyNames": {"enum": ["a", "b"]}}, [{"b": 1, "a": 1}], [{"c": 1}]),
    ({"allOf": [record(a=INTEGER)], "unevaluatedProperties": False}, [{"a": 1}], [{"a": 1, "b": 1}]),
    ({"allOf": [{"prefixItems": [INTEGER]}], "unevaluatedItems": TEXT}, [[1, "a"]], [[1, 1]]),
    (
        {
            "properties": {"a": {"$ref": "#/$defs/no"}, "b": {"$ref": "#/$defs/no"}},
            "$defs": {"no": record(x={"$ref": "#/$defs/no"})},
        },
        [{}],
        [{"a": {}}],
    ),
]


@pytest.mark.parametrize(("source", "good", "bad"), EXACT)
def test_the_rules_alone_enforce_what_can_be_rewritten(source, good, bad):
    schema = rabbet.Schema(source)
    assert schema.compiled.guarded == ()
    takes = schema.accepts if schema.compiled.rules.guarded else partial(in_grammar, schema)  # guards judge numbers
    assert [value for value in good + bad if takes(json.dumps(value, ensure_ascii=False))] == good


@pytest.mark.parametrize(
    ("source", "keywords", "good", "bad"),
    [
        (TEXT | {"pattern": "^(?!x)"}, ["pattern"], "a", "x"),
        (TEXT | {"maxLength": 500_000}, ["maxLength"], "x" * 3000, "x" * 500_001),
        (TEXT | {"not": {"maxLength": 20_001}}, ["not"], "x" * 20_002, "x"),
        (TEXT | {"not": {"minLength": 20_002}}, ["not"], "x", "x" * 20_002),
        (INTEGER | {"not": {"enum": [0, 2]}}, ["not"], 1, 2),
        ({"patternProperties": {"^a": INTEGER, "b$": {"minimum": 1}}}, ["patternProperties"], {"ab": 1}, {"ab": 0}),
        ({"uniqueItems": True}, ["uniqueItems"], [1, 2], [1, 1]),
        ({"contains": TEXT}, ["contains"], [1, "a"], [1]),
        ({"not": {"pattern": "a"}}, ["not"], "b", "a"),
        ({"anyOf": [{"type": "array", "uniqueItems": True}, TEXT]}, ["anyOf"], [1], [1, 1]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_only_what_the_grammar_cannot_say_is_left_to_guards(source, keywords, good, bad):
    schema = rabbet.Schema(record(a=source, b=INTEGER))
    assert (
        schema.compiled.guarded == tuple(f"/properties/a/{keyword}" for keyword in keywords) and not schema.unenforced
    )
    assert schema.accepts(json.dumps({"a": good, "b": 1})) and not schema.accepts(json.dumps({"a": bad, "b": 1}))
    assert not in_grammar(schema, json.dumps({"a": good, "b": ""}))


def test_after_one_of_two_unique_items_only_the_other_is_allowed():
    schema = rabbet.Schema({"type": "array", "items": {"enum": ["n", "s"]}, "uniqueItems": True})
    matcher = BYTES.start(f"start: {schema.compiled.standard.rule}")
    assert matcher.consume(b'["n", "') and (matcher.allows(b's"]'), matcher.allows(b"n")) == (3, 0)


def test_a_key_that_has_a_name_and_fits_a_recursive_pattern_compiles():
    schema = rabbet.Schema(
        {"type": "object", "properties": {"a": {"required": ["b"]}}, "patternProperties": {"^[ab]$": {"$ref": "#"}}}
    )
    assert schema.accepts('{"a": {"b": {}}}') and not schema.accepts('{"a": {"b": 1}}')


def test_conditions_that_would_multiply_are_left_to_guards():
    schema = rabbet.Schema(
        {"allOf": [{"if": {"required": [f"p{n}"]}, "then": {"required": [f"q{n}"]}} for n in range(40)]}
    )
    assert 0 < len(schema.compiled.guarded) < 40 and len(schema.compiled.standard.rule) < 100_000
    assert schema.accepts("{}") and not schema.accepts('{"p0": 1}') and not schema.accepts('{"p39": 1}')


def test_a_node_s_own_constraints_and_the_ways_to_fail_them():
    node = normalise({"type": "array", "minItems": 2, "contains": TEXT})
    case = constraints_of(node)
    assert (case.kinds, case.limits, case.loose) == ({"array"}, {"minItems": 2}, ((node, "contains"),))
    other_kind, too_short, lacking = failures(node)
    assert "array" not in other_kind.kinds and too_short.limits == {"maxItems": 1} and lacking.loose


def test_expansion_drops_cases_that_contradict_themselves():
    root = normalise(PAIR | {"anyOf": [TEXT, {"required": ["c"]}, {"required": ["b"]}]})
    assert [case.required for case in Expander(Evaluator()).cases(((root, True),))] == [("b",)]


def test_what_has_no_end_is_left_out():
    endless = {"type": "array", "minItems": 1, "items": {"$ref": "#/items"}}
    matcher = BYTES.start(f"start: {rabbet.Schema({'type': 'array', 'items': endless}).compiled.decoder().rule}")
    assert matcher.consume(b"[") and not matcher.allows(b"[") and matcher.allows(b"]")


def test_a_loose_negation_is_guarded_only_where_the_node_is_negated():
    root = normalise({"items": {"pattern": "a"}, "not": {"$ref": "#/items"}})
    assert sites_to_guard(root, {(root.keywords["items"], NEGATION)}) == {(root, "not")}
    assert sites_to_guard(root, {(root.keywords["items"], "pattern")}) == {
        (root, "not"),
        (root.keywords["items"], "pattern"),
    }


@pytest.mark.parametrize("seed", range(4))
def test_the_decoder_agrees_with_a_reference_validator(seed):
    rng = random.Random(seed)
    for _ in range(40):
        source, values = random_schema(rng), [random_value(rng) for _ in range(30)]
        reference = jsonschema.Draft202012Validator(source)
        try:
            schema = rabbet.Schema(source)
        except rabbet.SchemaError as error:
            assert "unsatisfiable" in str(error).lower() and not any(map(reference.is_valid, values)), source
            continue
        for value in values:
            valid = reference.is_valid(value)
            assert set(map(schema.accepts, spellings(value))) == {valid}, (source, value)
            exact = {in_grammar(schema, text) for text in spellings(value)} == {valid}
            assert exact or schema.compiled.rules.guarded, (source, value)
