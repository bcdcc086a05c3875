"""Objects with more keys than the grammar has bits for, whose keys it cuts at their common prefixes."""

import json
import random
import threading
from itertools import product

import pytest
from support.dialects import CODER, FAMILIES, GLM, M3, TagModel, calls, tool
from support.llama_source import vocabulary

import rabbet
from rabbet._constraints import matcher
from rabbet._constraints.matcher import BYTES, Matchers
from rabbet._schemas.llguidance.keys import cuts_at
from rabbet.testing import scripted

ONCE = {"max_retries": 0, "include_schema_in_prompt": False}
KEYS = ["".join(letters) for size in (1, 2, 3, 4) for letters in product("na_", repeat=size)]  # some begin others


def record(keys, required=(), first=0):
    properties = {key: {"enum": [f"v{number}", "none"]} for number, key in enumerate(keys, first)}
    return {"type": "object", "properties": properties, "required": list(required)}


def filled(schema, count, rng):
    """With its required keys and so many others, in any order."""
    keys = list(dict.fromkeys([*schema["required"], *rng.sample(list(schema["properties"]), count)]))
    return {key: schema["properties"][key]["enum"][0] for key in rng.sample(keys, len(keys))}


ODD = record([*KEYS, "", 'n"', "n\\", "né", "n🦉", "n🦊", "na a"], KEYS[5:8])
OTHER = record([*KEYS[::2], "nab", "name", "x"], first=1000)


@pytest.mark.parametrize("lenient", [True, False])
@pytest.mark.parametrize("branches", [[ODD], [ODD, OTHER], [OTHER, ODD, record(["nana_", "b"])]])
def test_cut_keys_allow_the_same_bytes_as_whole_ones(branches, lenient):
    decoder, rng = rabbet.Schema({"anyOf": branches}).compiled.decoder(lenient=lenient), random.Random(0)
    assert max(map(len, cuts_at(decoder.shape).values())) > 2 and decoder.rule != decoder.rule_with_whole_keys
    for branch, escaped in product(branches, (False, True)):
        value = filled(branch, len(branch["properties"]), rng)
        text = json.dumps(value, ensure_ascii=escaped).replace("_", "\\u005F" if escaped else "_").encode()
        cut, whole = (BYTES.start(f"start: {rule}") for rule in (decoder.rule, decoder.rule_with_whole_keys))
        for byte in text:
            assert (cut.mask() == whole.mask()).all() and cut.consume([byte]) and whole.consume([byte])
        assert cut.accepting and decoder.accepts(text)


@pytest.mark.parametrize("key", [KEYS[5], KEYS[0], KEYS[-1]])
def test_a_key_comes_once_and_with_its_own_value(key):
    accepts, value = rabbet.Schema(ODD).compiled.decoder().accepts, filled(ODD, 0, random.Random(0))
    text = json.dumps(value | {key: "none"}).encode()
    assert accepts(text) and not accepts(json.dumps(value | {key: "v99"}).encode())
    assert not accepts(text[:-1] + f', "{key}": "none"}}'.encode())
    assert not accepts(json.dumps({each: "none" for each in [key, *value] if each != KEYS[6]}).encode())


def test_keys_are_whole_where_one_may_be_free():
    schema = rabbet.Schema({"anyOf": [ODD, {"type": "object", "additionalProperties": {"type": "null"}}]})
    assert schema.compiled.decoder().accepts(b'{"nab": null, "nnn": null}')


def test_branches_that_reach_a_place_in_different_ways_keep_each_others_keys():
    large, small, anything = record(KEYS), record(["name"]), {"type": "object"}
    named = {"type": "object", "properties": {"k": large}, "additionalProperties": False}
    objects = rabbet.Schema({"anyOf": [named, {"type": "object", "additionalProperties": small}]})
    assert objects.compiled.decoder().accepts(b'{"k": {"naa": "none"}}')
    later = {"type": "array", "prefixItems": [anything, anything], "items": small}
    arrays = rabbet.Schema({"anyOf": [{"type": "array", "items": large}, later]})
    assert arrays.compiled.decoder().accepts(b'[{}, {}, {"name": "none"}]')


@pytest.mark.parametrize("name", [*FAMILIES[:1], CODER, GLM, M3, *FAMILIES[-2:]])
def test_a_call_takes_many_arguments_in_any_order(name):
    model, schema = TagModel(name), record(KEYS, KEYS[5:7])
    arguments = filled(schema, 25, random.Random(0))
    reply = model.send_allowed(model.written(("f", arguments)), tools=[tool(schema)], max_tokens=3000)
    assert calls(reply) == [("f", arguments)]


@pytest.mark.parametrize("key", ["na_", "naa", "n"])
def test_an_answer_may_begin_like_the_markup_of_a_call(key):
    model, schema = TagModel("meta-llama-Llama-3.2-3B-Instruct"), record(KEYS)
    reply = model.send_allowed(json.dumps({key: "none"}), schema=schema, include_schema_in_prompt=False)
    assert reply.value == {key: "none"}


def test_a_thousand_kinds_of_value_need_few_of_the_parsers_items(monkeypatch):
    monkeypatch.setattr(matcher, "_ITEMS_IN_STEP", 10_000)
    rng, words = random.Random(0), vocabulary("gpt-2")
    schema = record(f"{rng.getrandbits(32):x}" for _ in range(1000))
    following = Matchers(words).start(f"start: {rabbet.Schema(schema).compiled.decoder().rule}")
    for token in words.encode(json.dumps(filled(schema, 5, rng), indent=1).encode()):
        following.mask()
        assert following.consume([token])
    assert following.accepting


def test_a_grammar_with_too_many_choices_is_an_error_and_never_another_answer(monkeypatch):
    monkeypatch.setattr(matcher, "_ITEMS_IN_STEP", 60)
    schema = record(KEYS) | {"additionalProperties": True}
    with pytest.raises(rabbet.InvalidOutput, match="too many choices at one place"):
        scripted(['{"n": "none", "a": "none"}']).chat().send("?", schema=schema, **ONCE)


@pytest.mark.parametrize("limit", ["step_lexer_fuel", "max_lexer_states", "max_items_in_row", "step_max_items"])
def test_each_of_llguidances_limits_is_told_from_a_text_with_no_way_on(limit, monkeypatch):
    limits = matcher.LLParserLimits(precompute_large_lexemes=False, **{limit: 8 if "states" in limit else 3})
    monkeypatch.setattr(matcher, "_limits", lambda _: limits)
    grammar = 'start: "x" (a | b | "k" a | "k" b) "y"\na: /[a-m]{1,30}z/ "1"\nb: /[a-f]+q/ "2"'
    following = Matchers(matcher.BYTES.vocabulary).start(grammar)
    assert not all(following.mask()[byte] and following.consume([byte]) for byte in b"xaaaaaaaaaaaz1")
    assert following.overloaded


def test_deeply_nested_large_objects_do_not_overflow_the_stack():
    def level(inner):
        keys = [*(f"b{number}" for number in range(64)), *("a" * size + "b" for size in range(1, 8))]
        alike = dict.fromkeys(keys, True) | {
            f"{'a' * 9}{number}": {"$ref": f"#/$defs/c{number}"} for number in range(9)
        }
        return {"type": "object", "properties": alike | {"a" * 10: {"$ref": f"#/$defs/d{inner}"}}}

    levels = {f"d{depth}": level(depth + 1) for depth in range(250)} | {"d250": {}}
    constants = {f"c{number}": {"const": f"c{number}"} for number in range(9)}
    assert rabbet.Schema({"$ref": "#/$defs/d0", "$defs": levels | constants}).compiled.decoder().accepts(b'{"b1": 1}')


def test_a_large_grammar_compiles_after_the_main_thread_ends_and_leaves_the_stack_size(monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)  # as Python does before it waits for other threads
    monkeypatch.setattr(matcher, "_SHALLOW", 0)
    assert Matchers(BYTES.vocabulary).start('start: "a"').consume(b"a")
    assert threading.stack_size() == 0
