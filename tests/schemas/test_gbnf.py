"""Exported grammars, on llama.cpp's own loader and matcher, and as rabbet's `grammar=`."""

import gzip
import json
import random
import re
from functools import cache
from pathlib import Path

import jsonschema_rs
import pytest
from support.llama_source import models_folder
from support.random_schemas import random_schema, random_value, spellings

import rabbet
from rabbet._cli.app import dispatch
from rabbet._constraints.lark import gbnf_rule
from rabbet._constraints.matcher import BYTES
from rabbet._runtimes.llama_cpp.library import llama
from rabbet._runtimes.llama_cpp.weights import Weights
from rabbet._schemas import compiler
from rabbet._schemas.formats import is_format, is_loose
from rabbet._schemas.gbnf.grammar import export
from rabbet._schemas.graph.normalise import normalise

MASKBENCH = Path(__file__).parents[3] / "shared/schemas/maskbench.jsonl.gz"
FIRST_BYTE, END = 3, 2  # tokens of Llama's SentencePiece vocabulary, which has one for every byte


@cache
def weights():
    return Weights([models_folder() / "ggml-vocab-llama-spm.gguf"], vocabulary_only=True)


class Native:
    """A grammar in llama.cpp."""

    def __init__(self, grammar):
        vocabulary = llama.llama_model_get_vocab(weights().pointer)
        self.sampler = llama.llama_sampler_init_grammar(vocabulary, grammar.encode(), b"root")
        assert self.sampler, "llama.cpp does not load the grammar"

    def __del__(self):
        if self.sampler:
            llama.llama_sampler_free(self.sampler)

    def accepts(self, text):
        sampler = llama.llama_sampler_clone(self.sampler)
        candidate = (llama.llama_token_data * 1)()
        candidates = llama.llama_token_data_array(candidate, 1, -1, False)
        try:
            for token in [*(FIRST_BYTE + byte for byte in text.encode()), END]:
                candidate[0].id, candidate[0].logit = token, 0
                llama.llama_sampler_apply(sampler, candidates)
                if candidate[0].logit < 0:
                    return False  # to accept it would throw in C++
                llama.llama_sampler_accept(sampler, token)
            return True
        finally:
            llama.llama_sampler_free(sampler)


class Own:
    """A grammar as `grammar=` runs it."""

    def __init__(self, grammar):
        self.lark = f"start: {gbnf_rule(grammar)}"

    def accepts(self, text):
        matcher = BYTES.start(self.lark)
        return matcher.consume(text.encode()) and matcher.accepting


def grammar_of(schema):
    root = normalise(schema)
    return export(compiler.compile(root))


def named(grammar):
    return re.findall(r"^#   (.*)", grammar, re.MULTILINE)


def spelled(value):
    return json.dumps(value, ensure_ascii=False)


def in_order(data, nodes):
    """With the keys as the nodes, and all that apply beside them, declare them."""
    pending, parts = nodes[::-1], {}
    while pending:
        if (node := pending.pop()) not in parts:
            parts[node] = node.keywords
            pending += [part for key in ("allOf", "anyOf", "oneOf") for part in node.keywords.get(key, ())][::-1]
    parts = list(parts.values())
    if isinstance(data, list):
        below = [[*part.get("prefixItems", ()), *[part.get("items")] * len(data)] for part in parts]
        return [in_order(item, [row[i] for row in below if row[i]]) for i, item in enumerate(data)]
    if not isinstance(data, dict):
        return data

    def under(key):
        for part in parts:
            others = [part.get("additionalProperties"), *part.get("patternProperties", {}).values()]
            yield from [part["properties"][key]] if key in part.get("properties", ()) else filter(None, others)

    declared = [key for part in parts for key in [*part.get("properties", ()), *part.get("required", ())]]
    return {key: in_order(data[key], list(under(key))) for key in [*declared, *data] if key in data}


def check(schema, values):
    """Both matchers agree with a validator on every value, and the export claims as much."""
    grammar = rabbet.Schema(schema).gbnf()
    assert named(grammar) == []
    validator = jsonschema_rs.validator_for(schema, validate_formats=True)
    expected = {spelled(value): validator.is_valid(value) for value in values}
    for matcher in (Native(grammar), Own(grammar)):
        assert {text: matcher.accepts(text) for text in expected} == expected, type(matcher)
    return set(expected.values())


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


INTEGER, STRING = {"type": "integer"}, {"type": "string"}
TREE = {"anyOf": [INTEGER, {"type": "array", "items": {"$ref": "#"}}, record("a", a={"$ref": "#"}), record(a=STRING)]}
ODD = 'é"\\\n\x01\x7f\x85\u2028😀]-^/'
WHOLE = {
    "types": ({"type": ["null", "boolean", "integer"]}, [None, True, False, -3, 0.5, "", [], {}]),
    "not a type": ({"not": {"type": "string"}}, [1, 1e-07, -2.5e30, [{"a": [None]}], "a"]),
    "enum": ({"enum": [ODD, 1, 12, [1], [1, 2], {"a": None}]}, [ODD, ODD[:-1], 1, 12, 2, [1], [1, 2], {"a": None}, {}]),
    "filtered enum": ({"enum": ["a", "bb", 1, True], "type": "string", "minLength": 2}, ["a", "bb", 1, True]),
    "optional keys": (
        record("b", a=INTEGER, b=INTEGER, c=INTEGER, d=False),
        [{}, {"a": 1}, {"b": 1}, {"a": 1, "b": 2, "c": 3}, {"b": 1, "c": "x"}, {"b": 1, "d": 1}, {"b": 1, "e": 1}],
    ),
    "other keys": (
        {"properties": {"ab": INTEGER, "abc": INTEGER, ODD: INTEGER}, "additionalProperties": STRING},
        [{key: value} for key in ("", "a", "ab", "abc", "abcd", "è", ODD, ODD[:3], ODD + "x") for value in (1, "x")],
    ),
    "pattern keys": (
        {"patternProperties": {"^x-": INTEGER}, **record(a=STRING)},
        [{"a": "", "x-1": 1, "x-2": 2}, {"x-1": ""}, {"y": 1}, {}],
    ),
    "key names": (
        {"propertyNames": {"maxLength": 1}, "minProperties": 1, "maxProperties": 2},
        [{}, {"a": 1}, {"ab": 1}, {"a": 1, "b": 1}, {"a": 1, "b": 1, "c": 1}],
    ),
    "counted items": ({"items": INTEGER, "minItems": 2, "maxItems": 3}, [*([1] * n for n in range(5)), [1, "a"]]),
    "tuple": (
        {"prefixItems": [STRING, INTEGER], "items": {"type": "null"}, "minItems": 1, "maxItems": 3},
        [[], ["a"], [1], ["a", 1], ["a", 1, None], ["a", 1, 1], ["a", 1, None, None]],
    ),
    "closed tuple": ({"prefixItems": [STRING], "items": False}, [[], ["a"], ["a", "b"]]),
    "lengths": ({"minLength": 2, "maxLength": 3}, ["\n", "😀", "😀\x01", '"\\é', "abcd"]),
    "long lengths": ({"minLength": 2001, "maxLength": 4100}, ["a" * n for n in (2000, 2001, 3001, 4100, 4101)]),
    "many items": ({"items": {"const": 1}, "maxItems": 2005}, [[1] * n for n in (0, 1001, 2005, 2006)]),
    "pattern and length": ({"pattern": "^#[a-f]+$", "maxLength": 3}, ["#", "#a", "#ab", "#abc", "#g"]),
    "wide bounds": ({"type": "integer", "maximum": 1.5e308}, [-1, 10**30, 14 * 10**307, 16 * 10**307]),
    "merged": (
        {"allOf": [{"properties": {"a": {"minimum": 1}}}, record("b", a={"maximum": 2}, b=STRING)]},
        [{"a": 0, "b": ""}, {"a": 1.5, "b": ""}, {"a": 3, "b": ""}, {"a": 1}, {"b": ""}],
    ),
    "a branch's keys in their place": (
        {"allOf": [{"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"required": ["c"]}], "type": "object"},
        [{"a": 1, "c": 1}, {"b": 1, "c": 1}, {"c": 1}],
    ),
    "tagged union": (
        {"oneOf": [record("k", k={"const": "a"}, v=INTEGER), record("k", k={"const": "b"}, v=STRING)]},
        [{"k": k, "v": v} for k in "abc" for v in (1, "")],
    ),
    "not a word": ({"type": "string", "not": {"const": "a"}}, ["", "a", "b", "ab"]),
    "overlapping branches": ({"oneOf": [{"minimum": 2}, {"maximum": 5}]}, [1, 2, 3.5, 7, "a"]),
    "condition": (
        {"properties": {"a": INTEGER}, "if": {"required": ["a"]}, "then": {"required": ["b", "c"]}},
        [{}, {"a": 1}, {"a": 1, "b": 1}, {"a": 1, "b": 1, "c": 1}, {"a": 1, "c": 1, "x": 1, "b": 1}, {"c": 1}],
    ),
    "recursion": (TREE, [1, [[1, {"a": [2]}], []], {"a": {"a": "x"}}, {"a": {"a": None}}, [["x"]]]),
    "keys that name rules": (
        record("root", root={"enum": [1, 2]}, start={"enum": [3, 4]}, nothing={"enum": [5, 6]}),
        [{"root": 1, "start": 3, "nothing": 5}, {"root": 3}],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", WHOLE)
def test_a_schema_is_enforced_whole(name):
    assert check(*WHOLE[name]) == {True, False}


@pytest.mark.parametrize(
    "pattern",
    [
        "a", "^a|b$", "(^a|^b)1", "^$", "^(a?b?)*$", "^(a*){2,3}1$", "^(a+)?(|b)$", r"^[^a\n]{2}$", r"^\w\s?\D$",
        r'^["\\-]+$', r"^\u00e9.$", r"^(?:a|ab)+?1?$", r"^[\d-]\x01?$", "^(a{1,2}b?){2}$",
    ],
)  # fmt: skip
def test_a_pattern_holds_on_escaped_text(pattern):
    chance = random.Random(0)
    letters = 'aaabb1 "\\\n\r\x01é-'
    texts = ["".join(chance.choices(letters, k=size)) for size in range(5) for _ in range(60)]
    assert check({"type": "string", "pattern": pattern}, [*texts, "éa"]) == {True, False}


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_bounds_hold_to_the_digit(kind):
    chance = random.Random(1)
    edges = [-1234, -100, -9.5, -1, -0.25, 0, 0.001, 0.3, 1, 1.25, 7, 19, 100, 999, 4096.5, 2**31]
    for _ in range(25):
        low, high = sorted(chance.sample(edges, 2))
        names = chance.choice(["minimum", "exclusiveMinimum", "x"]), chance.choice(["maximum", "exclusiveMaximum", "y"])
        near = [
            round(edge + by, 4) for edge in (low, high, 0) for by in (-10, -1, -0.05, -0.001, 0, 0.001, 0.05, 1, 10)
        ]
        values = (
            [*near, 1e-07, -1.5e-20, 1e16, -3.25e100] if kind == "number" else [*map(round, near), *range(-20, 120)]
        )
        check({"type": [kind, "null"], names[0]: low, names[1]: high}, values)


SAMPLES = {
    "date": ["2024-02-29", "1900-02-28", "2000-02-29", "2023-04-30"],
    "time": ["23:59:60Z", "08:30:06.25+01:00", "01:29:60+01:30"],
    "date-time": ["1963-06-19T08:30:06.283185Z", "1998-12-31t15:59:60-08:00"],
    "duration": ["P1Y2M3DT4H5M6S", "P2W", "PT36H"],
    "uuid": ["2eb8aa08-AA98-11ea-b4aa-73b441d16380"],
    "ipv4": ["192.168.0.1", "255.25.10.0"],
    "ipv6": ["::", "1:2:3:4:5:6:7:8", "1::d6:192.168.0.1", "1:2:3:4:5:6:7::", "::2:3:4:5:6:7:8"],
    "hostname": ["www.example.com", "a-1.b"],
    "email": ["a.b+c@example.com", '"a b"@example.com', "a@[127.0.0.1]"],
    "idn-email": ["é@example.com"],
    "uri": ["http://u@[::1]:80/a%20b?c=d#e", "urn:a:b"],
    "uri-reference": ["../a?b#c"],
    "iri": ["http://é.example/ü?a#b"],
    "iri-reference": ["/é#ü"],
    "json-pointer": ["/a~0/~1b//é"],
    "relative-json-pointer": ["0#", "12/a~1"],
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_format_allows_what_the_validator_does(name):
    grammar = rabbet.Schema({"type": "string", "format": name}).gbnf()
    assert named(grammar) == (["format at /"] if is_loose(name) else [])
    chance, texts = random.Random(2), list(SAMPLES[name])
    for sample in SAMPLES[name] * (200 // len(texts)):
        at = chance.randrange(len(sample))
        texts.append(sample[:at] + chance.choice(["", *"0139aZ:.-+/~# é"]) + sample[at + chance.randrange(2) :])
    valid = {text for text in texts if is_format(name, text)}
    for matcher in (Native(grammar), Own(grammar)):
        accepted = {text for text in texts if matcher.accepts(spelled(text))}
        assert accepted >= valid if is_loose(name) else accepted == valid
        assert not matcher.accepts(spelled("a b"))


@pytest.mark.parametrize(("name", "text"), [("time", "12:00:60Z"), ("email", "Ann <ann@example.com>")])
def test_a_loose_format_still_refuses(name, text):
    assert not Native(grammar_of({"format": name})).accepts(spelled(text))


@pytest.mark.parametrize(
    ("schema", "names", "valid"),
    [
        ({"items": {"uniqueItems": True}}, ["uniqueItems at /items"], [[1, 2]]),
        ({"type": "string", "uniqueItems": True, "not": {"pattern": "a"}}, ["not at /"], "b"),
        ({"oneOf": [{"pattern": "a"}, {"pattern": "b"}]}, ["oneOf at /"], "a"),
        ({"pattern": r"^(?!ab)\w+$"}, ["pattern at /"], "ba"),
        ({"pattern": r"^\p{L}(.)\1$"}, ["pattern at /"], "éaa"),
        ({"pattern": "^a+b+$", "maxLength": 3}, ["maxLength at /"], "abb"),
        ({"multipleOf": 3, "maximum": 3e38}, ["multipleOf at /"], 9),
        ({"maximum": 3e38}, ["maximum at /"], 2.5e38),
        ({"if": INTEGER, "then": {"minimum": 1}, "maxItems": 2**40}, ["if at /", "maxItems at /"], [1]),
        ({"not": {"maxProperties": 1}}, ["not at /"], {"a": 1, "b": 1}),
        ({"type": "string", "x-quote": True}, ["x-quote at /"], "a"),
        (
            {"properties": {"a\nroot ::= x\r": {"contains": INTEGER}}},
            [r'contains at "/properties/a\nroot ::= x\r"'],
            {},
        ),
    ],
)
def test_what_is_left_out_is_named_and_allowed(schema, names, valid):
    grammar = rabbet.Schema(schema).gbnf()
    assert named(grammar) == names
    assert Native(grammar).accepts(spelled(valid)) and Own(grammar).accepts(spelled(valid))


@pytest.mark.parametrize(
    "text", ['{"a":1}', '{ "a": 1}', '{"b": 1, "a": 1}', r'{"\u0061": "x"}', '{"a": ' + "1" * 40 + "}"]
)
def test_there_is_one_spelling(text):
    native = Native(grammar_of({"properties": {"a": INTEGER, "b": INTEGER}}))
    assert native.accepts('{"a": 1, "b": 1}') and not native.accepts(text)


def test_optional_keys_cost_linear_size():
    small, large = (grammar_of(record(**{f"k{n}": INTEGER for n in range(count)})) for count in (300, 600))
    assert len(large) < 2.2 * len(small)
    for matcher in (Native(large), Own(large)):
        assert all(matcher.accepts(spelled({f"k{n}": 1, f"k{n + 70}": 2})) for n in range(0, 530, 31))
        assert not matcher.accepts('{"k2": 1, "k1": 1}')


def test_a_long_chain_of_references_loads():
    chain = {str(n): record(next={"$ref": f"#/$defs/{n + 1}"}) for n in range(400)}
    native = Native(grammar_of({"$ref": "#/$defs/0", "$defs": {**chain, "400": INTEGER}}))
    assert native.accepts('{"next": ' * 400 + "1" + "}" * 400)
    assert not native.accepts('{"next": ' * 399 + "1" + "}" * 399)


def test_a_long_row_of_optional_parts_loads():
    assert check({"type": "string", "pattern": f"^({'a?' * 300}b?)*$"}, ["", "ab", "c"]) == {True, False}


def test_merges_that_multiply_are_cut_short_and_named(monkeypatch):
    monkeypatch.setattr(compiler, "MAX_COMBINED", 200)

    def reference(n):
        return {"$ref": f"#/$defs/{n}"}

    # Each set of the definitions applies to the value at some path.
    chain = {str(n): {"properties": dict.fromkeys("ab", reference(n + 1))} for n in range(1, 30)}
    first = {"properties": {"a": {"allOf": [reference(0), reference(1)]}, "b": reference(0)}}
    grammar = grammar_of({**reference(0), "$defs": {"0": first, **chain, "30": INTEGER}})
    assert named(grammar) and Native(grammar).accepts('{"a": {"b": 1}}')


def test_choices_that_multiply_are_cut_short_and_named():
    grammar = grammar_of({"allOf": [{"anyOf": [{"minimum": n}, {"maximum": -n}]} for n in range(30)]})
    assert "anyOf at /allOf/29" in named(grammar) and Native(grammar).accepts("30")


def test_random_schemas_allow_what_is_valid_and_name_what_they_let_through():
    rng = random.Random(7)
    for _ in range(150):
        schema, values = random_schema(rng), [random_value(rng) for _ in range(20)]
        try:
            grammar = grammar_of(schema)
        except rabbet.SchemaError:  # no value fits
            continue
        native, validator = Native(grammar), jsonschema_rs.validator_for(schema)
        for value in values:
            accepted = any(map(native.accepts, spellings(value)))
            assert accepted == validator.is_valid(value) or (accepted and named(grammar)), (schema, value)


@pytest.mark.skipif(not MASKBENCH.exists(), reason="MaskBench is not beside the checkout")
def test_real_schemas_load_and_name_what_they_let_through():
    for row in map(json.loads, gzip.decompress(MASKBENCH.read_bytes()).splitlines()[::60]):
        root = normalise(row["schema"])
        grammar = export(compiler.compile(root))
        for matcher in (Native(grammar), Own(grammar)):
            for test in row["tests"]:
                accepted = matcher.accepts(spelled(in_order(test["data"], [root])))
                assert accepted == test["valid"] or (accepted and named(grammar)), row["name"]


def command(tmp_path, capsys, schema, *flags):
    (tmp_path / "schema.json").write_text(schema if isinstance(schema, str) else json.dumps(schema))
    status = dispatch(["schema", str(tmp_path / "schema.json"), *flags])
    return status or 0, *capsys.readouterr()


def test_the_command_sorts_keywords_by_what_enforces_them(tmp_path, capsys):
    tags = {"type": "array", "uniqueItems": True, "max": 3, "x-maxItems": 3, "title": "Tags"}
    schema = record("tags", tags=tags, **{"a\n\x1b[2J": {"type": "string", "format": "phone"}})
    status, out, _ = command(tmp_path, capsys, schema)
    grammar, guards, validator, meant, idle = (section.splitlines()[1:] for section in out.split("\n\n"))
    assert status == 0 and "  /properties/tags: maxItems, type" in grammar
    assert (guards, validator) == (["  /properties/tags: uniqueItems"], ["  nothing"])
    assert meant == ['  /properties/tags/max: read as "maxItems": 3']
    assert idle == [r"""  "/properties/a\n\u001b[2J/format": "phone" """.rstrip()]


def test_the_command_lists_what_only_the_draft_ignores(tmp_path, capsys):
    old = {"$schema": "http://json-schema.org/draft-04/schema#", "definitions": {"n": {"minimum": 1, "const": 2}}}
    _, out, _ = command(tmp_path, capsys, {**old, "items": {"$ref": "#/definitions/n", "maximum": 3}})
    assert out.split("\n\n")[3].splitlines()[1:] == [
        "  /definitions/n/const: enforced, though the schema's draft ignores it",
        "  /items/maximum: enforced, though the schema's draft ignores it",
    ]


def test_the_command_prints_the_grammar_alone(tmp_path, capsys):
    assert command(tmp_path, capsys, TREE, "--gbnf") == (0, rabbet.Schema(TREE).gbnf(), "")


@pytest.mark.parametrize(("text", "cause"), [("{", "not JSON"), ('{"type": "text"}', "/type"), ("[]", "JSON object")])
def test_the_command_gives_one_line_for_a_bad_file(tmp_path, capsys, text, cause):
    status, out, errors = command(tmp_path, capsys, text)
    assert (status, out, errors.count("\n")) == (1, "", 1) and cause in errors
