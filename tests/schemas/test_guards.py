"""Guards report a violation at the first byte that shows it, and point to the least that must be written again."""

import json

import pytest

from rabbet import Schema
from rabbet._constraints.guard import Violation
from rabbet._schemas import guards
from rabbet._schemas.graph.node import descendants
from rabbet._schemas.graph.normalise import normalise
from rabbet._schemas.guards.numbers import MAX_DIGITS
from rabbet._schemas.guards.tracker import MAX_NESTING
from rabbet._schemas.llguidance.grammar import STRICT


def guard_of(schema, only=None):
    """The guard that it needs if the grammar enforces nothing, or all but the keywords in `only`."""
    root = normalise(schema)
    sites = {(node, word) for node in descendants(root) for word in node.keywords if only is None or word in only}
    return guards.start(root, frozenset(sites), STRICT)


def first_violation(guard, text):
    """With the count of bytes that it took."""
    for count, byte in enumerate(text, 1):
        after = guard.feed(bytes([byte]))
        if isinstance(after, Violation):
            assert after.start >= guard.settled
            return after, count
        guard = after
    return guard.end(), len(text)


def pet(kind, **properties):
    return {"properties": {"kind": {"const": kind}, **properties}, "required": ["kind"]}


PETS = {"oneOf": [pet("cat", name={"maxLength": 3}), pet("dog", name={"type": "string"})]}
BRANCHING = {"if": pet("cat"), "then": {"properties": {"n": {"maximum": 9}}}, "else": {"required": ["m"]}}
CLOSED = {"anyOf": [pet("cat", lives=True), pet("dog", tricks=True)], "unevaluatedProperties": False}


# A text ends with the byte that gives the fault away. `<` marks what is at fault, and `^` a last byte at fault.
@pytest.mark.parametrize(
    ("schema", "marked"),
    [
        ({}, '{"a": {"a": 1}, <"a"'),
        ({}, r'{"é\n": 1, <"\u00e9\u000a"'),
        ({}, "[-0." + "1" * MAX_DIGITS + "^1"),
        ({}, "1" * MAX_DIGITS + "^1"),
        ({}, "1e-100^0"),
        ({}, "[1e308, 1e30^9"),
        ({}, r'"\ud83e^"'),
        ({}, r'"\ud83e\u^0'),
        ({}, r'{"\uD^C'),
        ({}, "[" * MAX_NESTING + "^["),
        ({"uniqueItems": True}, '["n", "s", <"n"'),
        ({"uniqueItems": True}, "[1, true, <1.0,"),
        ({"uniqueItems": True}, '[{"a": [1], "b": 0}, {"a": [true], "b": 0}, <{"b": 0, "a": [1]}'),
        ({"items": {"uniqueItems": True}}, "[[null], [null, <n"),
        ({"not": {"required": ["b"]}}, '{"a": 1, <"b"'),
        ({"not": {"type": "array"}}, "<["),
        ({"not": {"items": {"type": "string"}}}, '<["a"]'),
        ({"properties": {"a": {"not": {"const": "x"}}}}, '{"a": <"x"'),
        ({"propertyNames": {"maxLength": 2}}, '{"ab": 1, <"abc"'),
        ({"patternProperties": {"^(?!a)": False}}, '{"a": 1, <"b"'),
        ({"maxProperties": 1}, '{"a": 1^,'),
        ({"maxProperties": 0}, '{<"'),
        ({"minProperties": 2}, '{"a": 1^}'),
        ({"dependentRequired": {"a": ["b"]}}, '{"a": 1^}'),
        ({"dependentSchemas": {"b": {"properties": {"a": {"const": 0}}}}}, '{"a": 1, <"b"'),
        ({"dependentSchemas": {"a": {"properties": {"b": {"type": "null"}}}}}, '{"a": 1, "b": <2'),
        ({"contains": {"const": "x"}, "maxContains": 1}, '["x", "y", <"x"'),
        ({"contains": {"const": "x"}, "minContains": 2}, '["x", "y"^]'),
        (PETS, '{"kind": <"eel"'),
        (PETS, '{"kind": "cat", "name": <"Felix"'),
        (PETS, '{"name": "Tom"^}'),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, '{"a": 1, <"b"'),
        ({"items": {"oneOf": [{"maxItems": 1}, {"maxItems": 2}]}}, "[[1, 2], <[1]"),
        ({"anyOf": [{"items": {"items": {"type": "null"}}}, {"maxItems": 1}]}, "[[], [null, <t"),
        (BRANCHING, '{"kind": "cat", "n": <10,'),
        (BRANCHING, '{"kind": "dog", "n": 10^}'),
        (CLOSED, '{"kind": "cat", "lives": 9, <"tricks"'),
        (CLOSED, '{"tricks": 2, "kind": <"cat"'),
        ({"anyOf": [True, {"items": {"required": ["a"]}}], "unevaluatedItems": False}, '[{"b": 1^}'),
        ({"anyOf": [True, {"unevaluatedItems": False}], "unevaluatedItems": {"type": "string"}}, "[<{"),
        ({"allOf": [{"prefixItems": [True]}], "unevaluatedItems": False}, "[1^,"),
        ({"contains": {"type": "null"}, "unevaluatedItems": {"type": "string"}}, '[null, "a", null, <1'),
        ({"items": {"multipleOf": 0.01}}, "[0.07, 19.99, <0.075,"),
        ({"multipleOf": 2}, "<13"),
        ({"items": {"pattern": r"^(?=.*\d)\w+$"}}, '["a1", <"a٣"'),
        ({"items": {"format": "date"}}, '["2024-02-29", <"2023-02-29"'),
    ],
)
def test_a_guard_reports_a_violation_as_soon_as_it_can_know(schema, marked):
    last_byte = "^" in marked
    before, after = marked.split("^" if last_byte else "<")
    text = (before + after).encode()
    violation, count = first_violation(guard_of(schema), text)
    assert (violation.start, violation.last_byte, count) == (len(before.encode()), last_byte, len(text))


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({}, "[18446744073709551615, -9223372036854775808, 0.00000012345678901234567, -1.7976931348623157e+308]"),
        ({}, r'{"\u0061": "\ud83e\udd89 \\ud800 \" é🦉", "b": [{"b": false}, {"b": null}]}'),
        ({}, "[" * MAX_NESTING + "]" * MAX_NESTING),
        ({"enum": [{"a": 10**40}]}, json.dumps({"a": 10**40})),
        ({"exclusiveMinimum": 1e30}, str(10**31)),
        ({"maximum": 1e-30}, "0." + "0" * 29 + "1"),
        ({"uniqueItems": True}, '[0, false, "0", [], {}, [[]], null, "true", true, 1]'),
        ({"items": {"$ref": "#"}, "uniqueItems": True}, "[" * MAX_NESTING + "]" * MAX_NESTING),
    ],
)
def test_valid_text_passes(schema, text):
    assert first_violation(guard_of(schema), text.encode())[0] is None


def test_a_keyword_under_a_branch_binds_only_if_no_other_branch_holds():
    guard = guard_of({"anyOf": [{"uniqueItems": True}, {"items": {"type": "string"}}]}, only={"uniqueItems"})
    assert first_violation(guard, b'["a", "a"]')[0] is None
    assert first_violation(guard, b"[1, 1]")[0].start == 4


def test_what_the_grammar_enforces_is_not_evaluated_again():
    guard = guard_of({"properties": {"a": {"maxLength": 1}, "b": {"uniqueItems": True}}}, only={"uniqueItems"})
    assert guard.feed(b'{"a": "long').settled == 11
    assert first_violation(guard, b'{"a": "long", "b": [1]}')[0] is None


# `|` marks how far the text is settled.
@pytest.mark.parametrize(
    ("schema", "marked"),
    [
        ({}, '{"a": "some tex|'),
        ({}, '{"a": [12|'),
        ({}, '{"a": 1|, "b'),
        ({"uniqueItems": True}, '["a"|'),
        ({"uniqueItems": True}, '["a"|, "b'),
        ({"uniqueItems": True}, '[|{"a": "b'),
        ({"uniqueItems": True}, '[{"a": 1}|, {"a": 1'),
        ({"propertyNames": {"enum": ["a"]}}, '{"a": 1|, "'),
        ({"not": {"required": ["b"]}}, '{"a": "some tex|'),
        (PETS, '|{"kind": "do'),
        (PETS, '{"kind": "dog", "name": "Re|'),
        (PETS, '{"kind": "cat", "name": |"To'),
    ],
)
def test_text_is_settled_once_no_violation_can_start_in_it(schema, marked):
    guard = guard_of(schema)
    for byte in marked.replace("|", "").encode():
        guard = guard.feed(bytes([byte]))
    assert guard.settled == marked.index("|")


def test_a_guard_can_be_fed_again_after_going_back():
    fork = guard_of({"uniqueItems": True}).feed(b'["a", ')
    first, second = fork.feed(b'"b", "c", '), fork.feed(b'"c", ')
    refused = [
        [isinstance(g.feed(item), Violation) for item in (b'"a"', b'"b"', b'"c"')] for g in (fork, first, second)
    ]
    assert refused == [[True, False, False], [True, True, True], [True, False, True]]


def test_long_values_are_read_in_small_pieces():
    guard = guard_of({"uniqueItems": True})
    text = json.dumps([*range(5000), "é" * 250_000, 4999], ensure_ascii=False).encode()
    for at in range(0, len(text), 7):
        guard = guard.feed(text[at : at + 7])
    assert guard.start == len(text) - len("4999]")


def test_a_schema_runs_its_guards():
    schema = Schema({"type": "array", "items": {"enum": ["n", "s"]}, "uniqueItems": True})
    assert [schema.accepts(text) for text in ('["s", "n"]', '["n", "n"]')] == [True, False]
    assert schema.unenforced == []
    assert not Schema({"properties": {"a": {"type": "integer"}}}).accepts(r'{"\u0061": "x"}')
