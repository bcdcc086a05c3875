import json
import random

import pytest

from rabbet._json.partial import PartialParser
from rabbet._json.pointers import pointer


def updates(pieces):
    reader = PartialParser()
    spans = [span for piece in pieces for span in reader.feed(piece)]
    return [reader.update(span) for span in spans + reader.finish()]


def some_value(rng, depth=3):
    if depth and (kind := rng.random()) < 0.7:
        items = [some_value(rng, depth - 1) for _ in range(rng.randrange(4))]
        return items if kind < 0.35 else dict(zip(rng.sample(["", "a/b", '~"', "é🦉", "}"], 3), items, strict=False))
    return rng.choice([None, True, -12, 1.5e-20, "", 'a\\"]\n', "🦉é, b"])


def parts(value, path=""):
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for step, member in members:
        yield from parts(member, path + pointer([step]))
    yield path, value


@pytest.mark.parametrize("seed", range(60))
def test_every_part_completes_once_however_the_text_is_cut(seed):
    rng = random.Random(seed)
    value = some_value(rng)
    text, size = json.dumps(value, ensure_ascii=seed % 2, indent=rng.choice([None, 1])), rng.choice([1, 1, 3, 1000])
    seen = updates(text[at : at + size] for at in range(0, len(text), size))
    assert [(update.path, update.value) for update in seen if update.complete] == list(parts(value))
    for update in seen:
        assert dict(parts(update.partial))[update.path] == update.value
        assert update.complete or dict(parts(value))[update.path].startswith(update.value)


def test_a_partial_value_holds_begun_strings_but_no_begun_key_or_number():
    seen = updates(['{"a": "x', 'y", "b": [1', "2, 3", '], "c'])
    assert [update.partial for update in seen] == [
        {"a": "x"},
        {"a": "xy"},
        {"a": "xy", "b": [12]},
        *[{"a": "xy", "b": [12, 3]}] * 2,
    ]


def test_no_value_is_built_until_it_is_read(monkeypatch):
    monkeypatch.setattr(json, "loads", None)
    assert len(updates(["[", *['"a', 'b", '] * 5000, "1]"])) == 10_002
