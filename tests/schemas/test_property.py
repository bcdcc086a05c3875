"""Generated schemas and values hold the decoder against a reference validator."""

import itertools
import json
import random

import jsonschema
import pytest

from rabbet import Schema, SchemaError
from rabbet._constraints.guard import Violation
from rabbet._schemas import guards
from rabbet._schemas.graph.node import descendants
from rabbet._schemas.graph.normalise import normalise
from rabbet._schemas.llguidance.grammar import STRICT

KEYS = ["a", "b", "ab", "é"]
SCALARS = [None, True, False, 0, 1, 2, 3, -1, 1.5, "", "a", "b", "ab", "é\n"]
TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]
PATTERNS = ["^a", "b", "^..", "^(?!a)"]


def some_value(rng, depth=2):
    shape = rng.choice(["scalar", "array", "object"]) if depth else "scalar"
    if shape == "array":
        return [some_value(rng, rng.randrange(depth)) for _ in range(rng.randrange(4))]
    if shape == "object":
        return {key: some_value(rng, rng.randrange(depth)) for key in some_keys(rng, 0, 3)}
    return rng.choice(SCALARS)


def some_keys(rng, least=1, most=2):
    return sorted(rng.sample(KEYS, rng.randint(least, most)), key=KEYS.index)


def some_schema(rng, depth=3, inside=False):
    if depth < 3 and rng.random() < 0.15:
        return rng.choice([True, False, {"$ref": "#"} if inside else True])

    def same():
        return some_schema(rng, depth - 1, inside)

    def member():
        return some_schema(rng, depth - 1, inside=True)

    leaves = {
        "type": lambda: rng.sample(TYPES, rng.randint(1, 3)),
        "enum": lambda: [some_value(rng, 1) for _ in range(3)],
        "const": lambda: some_value(rng, 1),
        "required": lambda: some_keys(rng),
        "dependentRequired": lambda: {rng.choice(KEYS): some_keys(rng)},
        "uniqueItems": lambda: True,
        "pattern": lambda: rng.choice(PATTERNS),
        "multipleOf": lambda: rng.choice([2, 0.5, 1.5]),
    }
    for word in ("Properties", "Items", "Length", "imum"):
        leaves["min" + word] = leaves["max" + word] = lambda: rng.randrange(3)
    leaves["exclusiveMinimum"] = leaves["exclusiveMaximum"] = leaves["minimum"]
    applicators = {
        **dict.fromkeys(("allOf", "anyOf", "oneOf"), lambda: [same() for _ in range(rng.randint(1, 3))]),
        **dict.fromkeys(("not", "if"), same),
        **dict.fromkeys(("items", "contains", "additionalProperties", "propertyNames"), member),
        **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), lambda: rng.random() < 0.5 and member()),
        "properties": lambda: {key: member() for key in some_keys(rng)},
        "patternProperties": lambda: {rng.choice(PATTERNS): member()},
        "prefixItems": lambda: [member() for _ in range(rng.randint(1, 2))],
        "dependentSchemas": lambda: {rng.choice(KEYS): same()},
    }
    pools = [applicators if depth and rng.random() < 0.7 else leaves for _ in range(rng.randint(1, 3))]
    schema = {word: pool[word]() for pool in pools for word in [rng.choice(list(pool))]}
    if "if" in schema:
        schema |= {word: same() for word in ("then", "else") if rng.random() < 0.7}
    if "contains" in schema:
        schema |= {word: rng.randrange(3) for word in ("minContains", "maxContains") if rng.random() < 0.4}
    return schema


def spellings(value):
    """Its text, with its keys in every order."""
    if not isinstance(value, dict | list):
        yield json.dumps(value, ensure_ascii=False)
    elif isinstance(value, list):
        yield from (f"[{', '.join(items)}]" for items in itertools.product(*map(spellings, value)))
    else:
        members = [[f'"{key}": {text}' for text in spellings(member)] for key, member in value.items()]
        for order in itertools.permutations(members):
            yield from (f"{{{', '.join(chosen)}}}" for chosen in itertools.product(*order))


def objection(guard, text, sizes):
    """Feeds the text in pieces, and checks on the way that settled text stays settled."""
    at = 0
    while at < len(text):
        size = sizes()
        after = guard.feed(text[at : at + size])
        if isinstance(after, Violation):
            assert after.start >= guard.settled
            return after
        at += size
        assert guard.settled <= after.settled <= at
        guard = after
    return guard.end()


def cases(seed, schemas, values):
    rng = random.Random(seed)
    for _ in range(schemas):
        schema = some_schema(rng)
        reference = jsonschema.Draft202012Validator(schema)
        instances = [some_value(rng) for _ in range(values)]
        yield rng, schema, [(value, reference.is_valid(value)) for value in instances]


@pytest.mark.parametrize("seed", range(3))
def test_guards_alone_agree_with_the_reference_however_the_text_is_cut(seed):
    for rng, schema, instances in cases(seed, 150, 20):
        root = normalise(schema)
        guard = guards.start(
            root, frozenset((node, word) for node in descendants(root) for word in node.keywords), STRICT
        )
        for value, valid in instances:
            text = json.dumps(value, ensure_ascii=False).encode()
            whole = objection(guard, text, text.__len__)
            assert (whole is None) == valid, (schema, value)
            assert objection(guard, text, lambda rng=rng: rng.randint(1, 3)) == whole, (schema, value)


@pytest.mark.parametrize("seed", range(3))
def test_the_decoder_accepts_just_the_valid_values(seed):
    for _, source, instances in cases(seed, 80, 20):
        try:
            schema = Schema(source)
        except SchemaError:
            assert not any(valid for _, valid in instances), source
            continue
        for value, valid in instances:
            assert set(map(schema.accepts, itertools.islice(spellings(value), 6))) == {valid}, (source, value)


def test_guards_for_some_keywords_object_to_no_valid_value():
    for rng, schema, instances in cases(7, 150, 10):
        root = normalise(schema)
        sites = frozenset((node, word) for node in descendants(root) for word in node.keywords if rng.random() < 0.2)
        guard = guards.start(root, sites, STRICT)
        for value, valid in instances:
            text = json.dumps(value, ensure_ascii=False).encode()
            assert objection(guard, text, lambda: 2) is None or not valid, (schema, value)
