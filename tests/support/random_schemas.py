"""Random schemas and values, over so few keys and scalars that they often fit each other."""

import json
from itertools import permutations

KEYS = ["a", "b", "c"]
SCALARS = [None, True, False, 0, 1, 2, -3, 6, 0.5, 1.2, "", "a", "b", "ab", "abc"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object", "object"]


def random_value(rng, depth=2):
    kind = rng.random() if depth else 1
    if kind < 0.4:
        return {key: random_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randint(0, 3 if depth > 1 else 1))}
    if kind < 0.6:
        return [random_value(rng, depth - 1) for _ in range(rng.randint(0, 3 if depth > 1 else 1))]
    return rng.choice(SCALARS)


def random_schema(rng, depth=3):
    if rng.random() < 0.08:
        return rng.random() < 0.6

    def below():
        return random_schema(rng, depth - 1)

    def part():
        return {"$ref": "#"} if rng.random() < 0.1 else below()

    def keys():
        return rng.sample(KEYS, rng.randint(1, 2))

    leaves = [
        lambda: {"type": rng.choice(TYPES)},
        lambda: {"type": rng.sample(TYPES[:-1], 2)},
        lambda: {"enum": rng.sample([*SCALARS, [], [1], {"a": 1}], 3)},
        lambda: {"const": rng.choice(SCALARS)},
        lambda: {rng.choice(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]): rng.choice([0, 1, 1.25])},
        lambda: {rng.choice(["min", "max"]) + rng.choice(["Length", "Items", "Properties"]): rng.randint(0, 2)},
        lambda: {"multipleOf": rng.choice([2, 3, 0.25])},
        lambda: {"pattern": rng.choice(["^a", "b$", "^(?!ab)"])},
        lambda: {"required": keys()},
        lambda: {"uniqueItems": True},
        lambda: {"dependentRequired": {rng.choice(KEYS): keys()}},
    ]
    branches = [
        lambda: {rng.choice(["allOf", "anyOf", "oneOf"]): [below() for _ in range(rng.randint(1, 3))]},
        lambda: {"oneOf": [below(), below()]},
        lambda: {"not": below()},
        lambda: {"if": below()} | {name: below() for name in rng.sample(["then", "else"], rng.randint(1, 2))},
        lambda: {"properties": {key: part() for key in keys()}},
        lambda: {"properties": {key: part() for key in keys()}, "additionalProperties": False},
        lambda: {
            "patternProperties": {
                pattern: part() for pattern in rng.sample(["^a", "^b", "[bc]", ".*"], rng.randint(1, 2))
            }
        },
        lambda: {rng.choice(["additionalProperties", "items", "propertyNames"]): part()},
        lambda: {rng.choice(["unevaluatedProperties", "unevaluatedItems"]): rng.choice([False, below()])},
        lambda: {"prefixItems": [part() for _ in keys()]},
        lambda: {"contains": below()} | rng.choice([{}, {"minContains": 0}, {"minContains": 2}, {"maxContains": 1}]),
        lambda: {"dependentSchemas": {rng.choice(KEYS): below()}},
    ]
    makers = rng.choices(leaves + branches * 2 if depth else leaves, k=rng.randint(1, 3 if depth > 1 else 2))
    return {keyword: value for make in makers for keyword, value in make().items()}


def spellings(value):
    orders = [dict(order) for order in permutations(value.items())] if isinstance(value, dict) else [value]
    return [json.dumps(each) for each in orders]
