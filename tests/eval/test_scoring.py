import math
import random
from itertools import product

import pytest

from rabbet._eval.metrics import auroc, sign_test, wilson_interval

TEXT, NUMBER = {"type": ["string", "null"]}, {"type": "number"}
LINE = {"type": "object", "properties": {"item": TEXT, "price": NUMBER}}
ORDER = {"type": "object", "properties": {"shop": TEXT, "lines": {"type": "array", "items": LINE}}}
COUNTS = ("total", "right", "wrong", "missing", "invented", "failed")


def counts(metrics):
    return {name: tuple(field[count] for count in COUNTS) for name, field in metrics["fields"].items()}


def lines(*pairs):
    return {"lines": [{"item": item, "price": price} for item, price in pairs]}


@pytest.mark.parametrize(
    ("field", "expected", "got", "flags", "kinds"),
    [
        (TEXT, "Jürgen  Müller", '" ju\\u0308rgen MÜLLER"', [], []),
        (TEXT, "Ada", '"ada"', ["--match-case"], ["wrong"]),
        (TEXT, "Jürgen", '"Jurgen"', [], ["wrong"]),
        (TEXT, "1.0", '"1"', [], ["wrong"]),
        (TEXT, None, '" "', [], []),
        (TEXT, "a", "null", [], ["missing"]),
        (TEXT, None, '"null"', [], ["invented"]),
        ({"enum": ["mW", "MW"]}, "mW", '"MW"', [], ["wrong"]),
        (NUMBER, 1000, "1e3", [], []),
        (NUMBER, 0.1, "0.10000000000000000001", [], ["wrong"]),
        (NUMBER, None, "0", [], ["invented"]),
        ({"anyOf": [NUMBER, {"type": "string"}]}, 12.5, '"12.50"', [], []),
        ({}, 1, "true", [], ["wrong"]),
        ({}, False, "null", [], ["missing"]),
        ({}, {"a": 1}, "[1]", [], ["wrong"]),
        ({}, None, '{"a": []}', [], []),
        ({"type": "string", "format": "date-time"}, "2024-01-01T10:00:00Z", '"2024-01-01T11:00:00+01:00"', [], []),
        ({"type": "array"}, ["a", "b"], '["B", "a"]', [], []),
        ({"type": "array"}, ["a", "b"], '["b", "a"]', ["--in-order"], ["wrong", "wrong"]),
        ({"type": "array"}, ["a"], '["a", "a"]', [], ["invented"]),
        ({"prefixItems": [NUMBER, NUMBER]}, [1, 2], "[2, 1]", [], ["wrong", "wrong"]),
        ({"properties": {"n": {"default": 1}, "m": {}}}, {"n": 1, "m": 1}, '{"m": 1}', [], []),
        ({"properties": {"n": {"default": 1}, "m": {}}}, {"n": None, "m": 1}, '{"m": 1}', [], ["invented"]),
    ],
)
def test_what_counts_as_equal(evaluation, field, expected, got, flags, kinds):
    [row] = evaluation.metrics({"properties": {"x": field}}, [({"x": expected}, f'{{"x": {got}}}')], *flags)["results"]
    assert [mistake["kind"] for mistake in row["mistakes"]] == kinds and row["right"] == (not kinds)


def test_fields_are_counted_by_row_and_by_item_and_failed_rows_count_against_them(evaluation):
    metrics = evaluation.metrics(
        ORDER,
        [
            ({"shop": "A", **lines(("tea", 1), ("jam", 2), ("egg", 3))}, lines(("egg", 3), ("jam", 9))),
            ({}, {"shop": None, "lines": []}),
            ({}, {"shop": "B", **lines(("oil", 4))}),
            (lines(("tea", 1)), "not JSON"),
        ],
    )
    assert (metrics["answered"], metrics["right"], metrics["failed"]) == (4, 1, 1)
    assert [*counts(metrics).items()] == [
        ("shop", (4, 1, 0, 1, 1, 1)),
        ("lines[].item", (5, 2, 0, 1, 1, 1)),
        ("lines[].price", (5, 1, 1, 1, 1, 1)),
    ]
    wrong = {"field": "lines[].price", "path": "/lines/1/price", "kind": "wrong", "expected": 2, "got": 9}
    assert wrong in metrics["results"][0]["mistakes"] and metrics["results"][3]["text"] == "not JSON"


def test_a_label_and_a_map_are_fields_too(evaluation):
    labels = evaluation.metrics({"enum": ["a", "b"]}, [("a", '"b"'), ("b", '"a"'), ("b", '"a"'), ("a", '"a"')])
    assert counts(labels) == {"(value)": (4, 1, 3, 0, 0, 0)}
    assert [(m["count"], m["expected"], m["ids"]) for m in labels["mistakes"]] == [(2, "b", [1, 2]), (1, "a", [0])]
    prices = evaluation.metrics({"additionalProperties": NUMBER}, [({"a": 1, "b": 2}, {"a": 1, "c": 2})])
    assert counts(prices) == {"*": (3, 1, 0, 1, 1, 0)}


def test_fields_that_are_not_scored_do_not_count(evaluation):
    schema = ORDER | {"required": ["shop"]}
    reply = '{"shop": "<0.1>A", "lines": [{"item": "<0.9>tea", "price": <0.2>5}]}', ("/shop",)
    metrics = evaluation.metrics(schema, [(lines(("tea", 1)), reply)], "--ignore", "lines[].price")
    assert metrics["right"] == 1 and [*metrics["fields"]] == ["lines[].item"] and not metrics["overruled"]["values"]
    assert metrics["results"][0]["confidence"] == {"/lines/0/item": pytest.approx(0.9)}
    assert "lacks them: lines\n" in evaluation.run(ORDER, "prompt,shop\nrow 0,A\n")


def test_confidence_and_overruled_values_follow_an_item_to_where_the_reply_has_it(evaluation):
    pairs = [
        ([1, 2], ("[<0.97>2, <0.3>7]", ("/1",))),
        ([3], ("[<0.85>3]", ("/0",))),
        ([4], "[<0.92>5]"),
        ([6], "broken"),
    ]
    metrics = evaluation.metrics({"type": "array"}, pairs)
    records, values = metrics["confidence"]["records"], metrics["confidence"]["values"]
    assert (records["auroc"], values["auroc"], metrics["fields"]["[]"]["auroc"]) == (0.5, 0.75, 0.75)
    assert [(t["kept"], t["right"]) for t in values["thresholds"]] == [
        (4, 2),
        (4, 2),
        (3, 2),
        (3, 2),
        (2, 1),
        (1, 1),
        (0, 0),
    ]
    assert [(t["kept"], t["right"]) for t in records["thresholds"][:5]] == [(3, 1), (3, 1), (2, 1), (2, 1), (1, 0)]
    assert metrics["overruled"] == {"values": 2, "wrong": 1}


def test_a_value_is_right_in_any_order_and_one_change_is_one_mistake(evaluation):
    chance, pairs = random.Random(3), []
    for _ in range(40):
        items = [(chance.choice("abc"), chance.randrange(3)) for _ in range(chance.randint(1, 8))]
        shuffled = chance.sample(items, len(items))
        pairs += [(lines(*items), lines(*shuffled)), (lines(*items), lines((shuffled[0][0], 9), *shuffled[1:]))]
    assert [len(row["mistakes"]) for row in evaluation.metrics(ORDER, pairs)["results"]] == [0, 1] * 40


def test_statistics_agree_with_their_definitions():
    chance = random.Random(1)
    scored = [(chance.randrange(5), chance.random() < 0.6) for _ in range(60)]
    wins = [(a > b) + (a == b) / 2 for (a, right), (b, other) in product(scored, scored) if right and not other]
    assert auroc(scored) == pytest.approx(sum(wins) / len(wins)) and auroc([(1, True)]) is None
    for better, worse in product(range(12), repeat=2):
        total = better + worse
        ways = sum(math.comb(total, k) for k in range(total + 1) if abs(2 * k - total) >= abs(better - worse))
        assert sign_test(better, worse) == pytest.approx(ways / 2**total)
    for bound in wilson_interval(81, 263):  # where the score test just rejects
        assert abs(81 / 263 - bound) / math.sqrt(bound * (1 - bound) / 263) == pytest.approx(1.96, abs=1e-3)
