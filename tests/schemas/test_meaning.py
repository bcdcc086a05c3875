"""A model that means a valid value gets that value back, and is told on where it is overruled."""

import json
import random
import re
from decimal import Decimal

import pydantic
import pytest
from support.fakes import runtime_of
from support.llama_source import template

import rabbet
from rabbet._json.extract import is_json
from rabbet.testing import scripted

ONCE = {"max_retries": 0, "include_schema_in_prompt": False}
INTEGER, NUMBER, TEXT = {"type": "integer"}, {"type": "number"}, {"type": "string"}
KEYS = ["name", "names", "n", "city_of_birth", "größe", "a/b", "x y", "🦉"]
WORDS = ["José", "http://a.org", 'say "hi"', "back\\slash", "two\nlines", "🦉", "it's", "", "null", "36", "tab\t"]
STRINGS = [
    *((TEXT, word) for word in WORDS),
    *((TEXT | {"minLength": len(word), "maxLength": len(word)}, word) for word in WORDS),
    *(({"enum": WORDS}, word) for word in WORDS),
    (TEXT | {"pattern": r"^[\p{L} ]+$"}, "Jürgen Müller"),
    (TEXT | {"pattern": '^[^"]+$'}, "a\\b/🦉"),
    (TEXT | {"pattern": r"(?i)^ab-\d+"}, "AB-12 é"),
    (TEXT | {"pattern": "^(?!x).+", "maxLength": 500_000}, "é"),
    (TEXT | {"format": "uri"}, "http://192.168.1.10/admin?a=b"),
    (TEXT | {"format": "date-time"}, "2024-02-29T14:30:00+01:00"),
    (TEXT | {"format": "email", "maxLength": 254}, "a.b@example.org"),
]
NUMBERS = [
    (NUMBER | {"minimum": 0, "maximum": 1}, 1e-7),
    (NUMBER | {"minimum": 0}, 6.02e23),
    (NUMBER | {"multipleOf": 0.25, "exclusiveMaximum": 0}, -12.5),
    (NUMBER, 0.1),
    (INTEGER, 12345678901234567890123),
    (INTEGER | {"maximum": 1000, "multipleOf": 10}, 1000),
    (INTEGER | {"minimum": -5}, 0),
    ({"enum": [3, 30, 0.3]}, 30),
]


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def some_case(rng, depth=2):
    """A schema, and a value that fits it."""
    kind = rng.choice(["string", "string", "number", "number", "word", *["object", "array", "union"] * bool(depth)])
    if kind == "object":
        return some_object(rng, depth)
    if kind == "array":
        cases = [some_case(rng, depth - 1) for _ in range(rng.randint(1, 3))]
        schemas, values = map(list, zip(*cases, strict=True))
        items = rng.choice([{"prefixItems": schemas}, {"items": {"anyOf": schemas}, "maxItems": 3}])
        return {"type": "array", **items}, values
    if kind == "union":
        (schema, value), (other, _) = some_case(rng, depth - 1), some_case(rng, depth - 1)
        return {"anyOf": rng.sample([schema, other, {"type": "null"}], 3)}, value
    words = [({"type": "boolean"}, True), ({"type": "boolean"}, False), ({"type": ["integer", "null"]}, None)]
    return rng.choice({"string": STRINGS, "number": NUMBERS, "word": words}[kind])


def some_object(rng, depth, keys=KEYS):
    cases = {key: some_case(rng, depth - 1) for key in rng.sample(keys, rng.randint(1, 4))}
    value = {key: value for key, (_, value) in cases.items() if rng.random() < 0.8}
    schema = record([key for key in value if rng.random() < 0.5], **{key: case[0] for key, case in cases.items()})
    if rng.random() < 0.2:
        schema["additionalProperties"], value["other"] = some_case(rng, 0)
    return ({"const": value, "type": "object"} if depth < 2 and rng.random() < 0.1 else schema), value


def spell(value, rng, notation="json"):
    def gap():
        return "" if notation == "fenced" else rng.choice(["", "", " ", "  ", "\n  ", "\r\n\t", " \n\n\n "])

    if isinstance(value, dict):
        keys = rng.sample(list(value), len(value))
        name = str if notation == "fenced" else lambda key: spell(key, rng, notation)
        members = (f"{gap()}{name(key)}{gap()}:{gap()}{spell(value[key], rng, notation)}{gap()}" for key in keys)
        return "{" + (",".join(members) or gap()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(gap() + spell(item, rng, notation) + gap() for item in value) + "]"
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>' if notation == "fenced" else spell_string(value, rng, notation)
    if value is None or isinstance(value, bool):
        return rng.choice([json.dumps(value), *[str(value)] * (notation == "python")])
    number = Decimal(repr(value))
    shifted = f"{number.scaleb(-(shift := rng.randint(-2, 2))):f}{rng.choice('eE')}{shift:+03}"
    return rng.choice([f"{number:f}", f"{number:e}", shifted, f"{number:f}" + ("00" if number % 1 else ".0")])


def spell_string(text, rng, notation):
    quote = rng.choice("\"'") if notation == "python" else '"'

    def character(char):
        units = char.encode("utf-16-be").hex()
        escaped = "".join("\\u" + rng.choice([str.upper, str.lower])(unit) for unit in re.findall("....", units))
        plain = "\\" + char if char == quote else json.dumps(char, ensure_ascii=False)[1:-1]
        return rng.choice([plain, plain, escaped, *["\\/"] * (char == "/")])

    return quote + "".join(map(character, text)) + quote


def json_call(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'


def tagged_call(value, rng):
    parameters = (
        f"<parameter={key}>\n{member if isinstance(member, str) else spell(member, rng)}\n</parameter>\n"
        for key, member in rng.sample(list(value.items()), len(value))
    )
    return f"<tool_call>\n<function=f>\n{''.join(parameters)}</function>\n</tool_call>"


def python_call(value, rng):
    arguments = (f"{key}={spell(member, rng, 'python')}" for key, member in rng.sample(list(value.items()), len(value)))
    return f"<|tool_call_start|>[f({', '.join(arguments)})]<|tool_call_end|>"


CALLS = {
    "Qwen-Qwen2.5-7B-Instruct": lambda value, rng: json_call(spell(value, rng)),
    "Qwen3-Coder": tagged_call,
    "LFM2.5-8B-A1B": python_call,
    "google-gemma-4-31B-it": lambda value, rng: f"<|tool_call>call:f{spell(value, rng, 'fenced')}<tool_call|>",
}


def exactly(text):
    return json.loads(text, parse_float=Decimal)


def tools(parameters):
    return [{"type": "function", "function": {"name": "f", "description": "Files.", "parameters": parameters}}]


def reply_to(script, schema, **options):
    return scripted([script]).chat().send("?", schema=schema, **ONCE, **options)


def call_of(script, parameters, name="Qwen-Qwen2.5-7B-Instruct"):
    [call] = scripted([script], chat_template=template(name)).chat(tools=tools(parameters)).send("?", **ONCE).tool_calls
    return call


@pytest.mark.parametrize("seed", range(3))
def test_a_reply_is_the_value_that_the_model_means(seed):
    rng, script = random.Random(seed), []
    model = scripted(iter(script.pop, None))
    for _ in range(40):
        schema, value = some_object(rng, 2) if rng.random() < 0.7 else some_case(rng)
        script.append(text := spell(value, rng))
        reply = model.chat().send("?", schema=schema, **ONCE)
        assert (exactly(reply.text), reply.overruled) == (exactly(json.dumps(value)), ()), (schema, text)
        assert reply.valid and rabbet.Schema(schema).accepts(text)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_has_the_arguments_that_the_model_means(name):
    rng, script = random.Random(name), []
    model = scripted(iter(script.pop, None), chat_template=template(name))
    for _ in range(30):
        schema, value = some_object(rng, 2, KEYS[:5])
        # Without quotes, such a string spells another value, which it is where the schema allows that.
        if name == "Qwen3-Coder" and any(member in ("null", "36") for member in value.values()):
            continue
        script.append(text := CALLS[name](value, rng))
        # Where it is allowed any other key, a schema keeps clear of what templates cannot show.
        parameters = {"type": "object", "allOf": [schema]}
        [call] = model.chat(tools=tools(parameters)).send("?", **ONCE).tool_calls
        assert (exactly(call.text), call.overruled) == (exactly(json.dumps(value)), ()), (schema, text)


@pytest.mark.parametrize("required", [0, 100, 130])
def test_keys_come_in_any_order_however_many_there_are(required):
    value = {f"k{n}": n for n in random.Random(0).sample(range(130), 130)}
    schema = record([f"k{n}" for n in range(required)], **{f"k{n}": INTEGER for n in range(130)})
    assert list(reply_to(json.dumps(value), schema).value.items()) == list(value.items())
    compiled, lacking = rabbet.Schema(schema), {key: n for key, n in value.items() if key != "k99"}
    assert compiled.accepts(json.dumps(lacking)) == (not required)
    assert not compiled.accepts(json.dumps(value)[:-1] + ', "k129": 1}')
    assert ("k99" in reply_to(json.dumps(lacking), schema).value) == bool(required)


@pytest.mark.parametrize(
    ("pattern", "text"), [('^[^"]+$', r'"a\"b"'), ('^[^"]+$', r'"\u0022"'), (r"^[^\\]+$", r'"a\\"')]
)
def test_no_spelling_gets_a_character_past_a_pattern(pattern, text):
    schema = rabbet.Schema(TEXT | {"pattern": pattern})
    assert not schema.accepts(text) and schema.compiled.guarded == ()


@pytest.mark.parametrize("count", [63, 64, 65])
@pytest.mark.parametrize("limit", [None, "minProperties", "maxProperties", "required"])
def test_keys_are_counted_up_to_the_last_bit(count, limit):
    value = {f"k{n}": n for n in range(count)}
    schema = record(**dict.fromkeys(value, INTEGER)) | {"additionalProperties": False}
    compiled = rabbet.Schema(schema | ({limit: list(value) if limit == "required" else count} if limit else {}))
    assert compiled.accepts(json.dumps(value))
    assert compiled.accepts(json.dumps(dict(list(value.items())[1:]))) == (limit in (None, "maxProperties"))


@pytest.mark.parametrize("fence", ["```json\n", "```\n", "```json", "```json\r\n"])
@pytest.mark.parametrize("value", [{"a": "```"}, [1], None, 12])
@pytest.mark.parametrize("lead", ["", "<think>\nHm.\n</think>\n\n"])
def test_a_model_may_open_its_usual_code_fence(lead, fence, value):
    model = scripted([f"{lead}{fence}{json.dumps(value)}\n```"] * 2, chat_template=template("Qwen-Qwen3-0.6B"))
    for _ in range(2):
        reply = model.chat().send("?", schema=True, logprobs=True, **ONCE)
        assert (reply.text.strip(), reply.overruled) == (json.dumps(value), ()) and reply.confidence[""] > 0.99
        assert all(token.logprob > -0.01 for token in reply.logprobs[: len(fence)])


@pytest.mark.parametrize("lead", ["```json\n", "<think>\nHm.\n</think>\n\n"])
def test_drafts_learn_what_comes_before_the_answer(lead):
    model = scripted([lead + '{"a": 1}'] * 6, chat_template=template("Qwen-Qwen3-0.6B"))
    for _ in range(6):
        runtime_of(model).batches.clear()
        assert model.chat().send("?", schema=record(a=INTEGER), **ONCE).value == {"a": 1}
    assert len(runtime_of(model).batches) < len(lead)


@pytest.mark.parametrize("limit", range(9, 24, 2))
def test_a_fence_leaves_room_to_close_the_value(limit):
    assert reply_to('```json\n{"a": "' + "x" * 50, record(["a"], a=TEXT), max_tokens=limit, close_on_length=True).valid


def test_a_long_string_is_not_cut_short_of_its_limit():
    assert rabbet.Schema(TEXT | {"maxLength": 500_000}).accepts(json.dumps("x" * 499_999))
    assert not rabbet.Schema(TEXT | {"maxLength": 500_000}).accepts(json.dumps("x" * 500_001))


TIME = TEXT | {"format": "time"}
NEAR_MISSES = [  # the properties, what the model writes, and what it means
    ({"a": INTEGER, "b": TEXT}, '{"a": null, "b": "x"}', '{"b": "x"}'),
    ({"a": INTEGER, "b": TEXT}, '{\n  "b": "x",\n  "a": null\n}', '{\n  "b": "x"\n}'),
    ({"a": INTEGER, "b": TEXT}, '{"a": null, "b": null}', "{}"),
    ({"a": {"type": ["integer", "null"]}}, '{"a": null}', '{"a": null}'),
    ({"a": {"type": "array", "items": record(x=INTEGER)}}, '{"a": [{"x": null}, {"x": "2"}]}', '{"a": [{}, {"x": 2}]}'),
    ({"a": INTEGER | {"minimum": 18}}, '{"a": "36"}', '{"a": 36}'),
    ({"a": {"type": ["integer", "string"]}}, '{"a": "36"}', '{"a": "36"}'),
    ({"a": INTEGER, "b": INTEGER, "c": NUMBER}, '{"a": 3.0, "b": 1e3, "c": 3.0}', '{"a": 3, "b": 1000, "c": 3.0}'),
    ({"a": {"type": "boolean"}, "b": NUMBER}, '{"a": "false", "b": "-0.5"}', '{"a": false, "b": -0.5}'),
    ({"a": INTEGER, "b": INTEGER}, '{"a": 1,200,"b": -1,25,000}', '{"a": 1200,"b": -125000}'),
    ({"a": NUMBER | {"minimum": 1000}, "b": NUMBER}, '{"a": 1,250.15, "b": 0,5}', '{"a": 1250.15, "b": 0.5}'),
    ({"a": NUMBER, "b": INTEGER}, '{"a": "1.250,15", "b": "12,000"}', '{"a": 1250.15, "b": 12000}'),
    ({"a": {"type": "array", "items": INTEGER}}, '{"a": [1,200,"1,200"]}', '{"a": [1,200,1200]}'),
    ({"a": {"type": ["integer", "string"]}}, '{"a": "1,200"}', '{"a": "1,200"}'),
    ({"a": TIME}, '{"a": "14:30+02:00"}', '{"a": "14:30:00+02:00"}'),
    ({"a": TEXT | {"format": "date-time"}}, '{"a": "2024-02-29 14:30Z"}', '{"a": "2024-02-29T14:30:00Z"}'),
]


@pytest.mark.parametrize(("properties", "written", "meant"), NEAR_MISSES)
def test_a_near_miss_is_understood(properties, written, meant):
    stream = scripted([written]).chat().stream("?", schema=record(**properties), logprobs=True, **ONCE)
    streamed = "".join(event.text for event in stream if isinstance(event, rabbet.TextDelta))
    reply = stream.reply
    assert (streamed, reply.text, reply.value, reply.overruled) == (meant, meant, json.loads(meant), ())
    assert all(reply.confidence[f"/{key}"] > 0.99 for key in reply.value)
    assert {path[1:] for path in reply.confidence if path.count("/") == 1} == set(reply.value)
    valid = is_json(written) and json.loads(written) == reply.value
    assert rabbet.Schema(record(**properties)).accepts(written) == valid
    call = call_of(json_call(written), record(**properties))
    assert (call.text, call.arguments, call.overruled) == (json.dumps(reply.value), reply.value, ())


@pytest.mark.parametrize("name", CALLS)
def test_near_misses_in_every_notation(name):
    parameters = record(a=INTEGER, b={"enum": ["x"]}, c=INTEGER, d=record(e=INTEGER, f=TIME))
    written = {"a": None, "b": None, "c": "36", "d": {"e": None, "f": "14:30Z"}}
    plain = random.Random(0)
    plain.choice = lambda choices: choices[0]
    assert call_of(CALLS[name](written, plain), parameters, name).arguments == {"c": 36, "d": {"f": "14:30:00Z"}}


@pytest.mark.parametrize("written", ["1,250.10", '"1,250.10"', '"1.250,10"', '"1250,10"'])
def test_a_decimal_with_commas_keeps_its_value_and_its_digits(written):
    refund = pydantic.create_model("Refund", amount=Decimal)
    reply = reply_to(f'{{"amount": {written}}}', refund)
    assert (str(reply.value.amount), reply.overruled) == ("1250.10", ())


def test_a_whole_answer_may_be_a_number_with_commas():
    reply = reply_to("1,200,000", INTEGER, logprobs=True)
    assert (reply.text, reply.value, reply.overruled, list(reply.confidence)) == ("1200000", 1200000, (), [""])


@pytest.mark.parametrize(("written", "paths"), [("1,250", ("",)), ("1,250\n", ("",)), ("1,250.0", ())])
def test_a_whole_answer_that_may_mean_a_fraction_is_marked(written, paths):
    reply = reply_to(written, NUMBER)
    assert (reply.value, reply.overruled) == (1250, paths)


def test_a_comma_ends_a_long_number_too():
    text = f'{{"a": 0.{"1" * 397}, "b": 2}}'
    assert rabbet.Schema(record(a=NUMBER, b=NUMBER)).compiled.decoder().accepts(text.encode())


def test_a_number_that_is_cut_after_its_comma_is_not_streamed_as_whole():
    stream = scripted(['{"a": 1,250}']).chat().stream("?", schema=record(a=NUMBER), max_tokens=10, **ONCE)
    assert [event for event in stream if isinstance(event, rabbet.ValueUpdate)] == []
    assert stream.reply.text == '{"a": 1,25'


@pytest.mark.parametrize("name", CALLS)
def test_a_quoted_number_may_have_commas_in_every_notation(name):
    plain = random.Random(0)
    plain.choice = lambda choices: choices[0]
    parameters = record(a=INTEGER, b={"type": "array", "items": NUMBER})
    call = call_of(CALLS[name]({"a": "1,200", "b": ["2,5"]}, plain), parameters, name)
    assert (call.arguments, call.overruled) == ({"a": 1200, "b": [2.5]}, ())


def test_a_near_miss_that_is_valid_in_another_branch_stays_as_it_is():
    either = {"anyOf": [record(["k"], v=INTEGER, k={"const": "a"}), record(["k"], v=TEXT, k={"const": "b"})]}
    assert reply_to('{"v": "36", "k": "b"}', either).value == {"v": "36", "k": "b"}
    assert reply_to('{"v": null, "k": "b"}', either).value == {"k": "b"}


@pytest.mark.parametrize(
    "more", [{"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"dependentRequired": {"a": ["c"]}}]
)
def test_null_leaves_out_a_key_that_a_condition_is_about(more):
    reply = reply_to('{"a": null, "b": 1}', record(a=INTEGER, b=INTEGER, c=INTEGER) | more)
    assert (reply.value, reply.overruled) == ({"b": 1}, ())


@pytest.mark.parametrize("written", ["-5", "1e5"])
def test_a_stop_string_may_cut_a_number_anywhere(written):
    reply = reply_to(written, NUMBER, stop="5", fallback="raw")
    assert (reply.text, reply.valid) == (written[:-1], False)


def test_thousands_of_words_or_of_properties():
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=20)) for _ in range(8000)]
    assert reply_to(json.dumps(words[77]), {"enum": words}).value == words[77]
    value = {word[:12]: word[12:16] for word in (words[1900], words[5])}
    schema = record(**{word[:12]: {"const": word[12:16]} for word in words[:2000]})
    assert reply_to(json.dumps(value), schema).value == value


def test_an_answer_that_the_caller_began_is_not_changed():
    history = [{"role": "user", "content": "?"}, {"role": "assistant", "content": '{"a":'}]
    reply = scripted([" null}"]).chat(messages=history).send(schema=record(a=INTEGER), **ONCE)
    assert reply.overruled == ("/a",) and isinstance(reply.value["a"], int)


OVERRULED = [  # the schema of `a`, and what the model wants there
    (INTEGER | {"maximum": 100}, "150"),
    (NUMBER | {"maximum": 1}, "1e7"),
    (INTEGER, "3.7"),
    (INTEGER, "null"),
    (INTEGER, "1,2"),
    (INTEGER, "1,2,3"),
    (INTEGER, "1" + ",000" * 40),
    (INTEGER | {"maximum": 1000}, "1,200"),
    (NUMBER, "1,200"),
    (NUMBER, '"1,200"'),
    (NUMBER | {"maximum": 100}, "1.250,10"),
    ({"type": ["number", "array"]}, "1,2"),
    (INTEGER, "5kg"),
    (NUMBER, "1e999"),
    ({"enum": [10, 20]}, "15"),
    ({"enum": ["pub", "cafe"]}, '"bar"'),
    (TEXT | {"maxLength": 3}, '"abcdef"'),
    (TEXT | {"pattern": "^[a-z]+$"}, '"aBc"'),
    (TIME, '"14:30"'),
    ({"type": "array", "items": INTEGER, "maxItems": 2}, "[1, 2, 3]"),
]


@pytest.mark.parametrize(("schema", "wanted"), OVERRULED)
def test_a_value_that_is_not_the_model_s_own_is_reported(schema, wanted):
    parameters, text = record(["z", "a"], z=TEXT, a=schema), f'{{"z": "x", "a": {wanted}}}'
    reply, call = reply_to(text, parameters), call_of(json_call(text), parameters)
    assert reply.valid and reply.overruled == call.overruled == ("/a",) and reply.value == call.arguments


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("schema", "wanted"), [(INTEGER | {"maximum": 100}, 150), (TEXT | {"maxLength": 3}, "abcdef")])
def test_a_cut_argument_is_reported_in_every_notation(name, schema, wanted):
    plain = random.Random(0)
    plain.choice = lambda choices: choices[0]
    call = call_of(CALLS[name]({"a": wanted}, plain), record(["a"], a=schema), name)
    assert call.overruled == ("/a",) and rabbet.Schema(schema).accepts(json.dumps(call.arguments["a"]))


def test_a_field_that_the_model_would_have_left_out_is_reported():
    assert reply_to('{"a": 1}', record(["a", "b"], a=INTEGER, b=INTEGER)).overruled == ("/b",)
    assert reply_to("150", INTEGER | {"maximum": 100}).overruled == ("",)


def test_a_time_without_a_zone_is_given_in_utc():
    assert reply_to('"14:30"', TIME).value == "14:30:00Z"


@pytest.mark.parametrize(
    ("more", "keys"),
    [
        ({}, {"a"}),
        ({"additionalProperties": True}, {"a", "b"}),
        ({"patternProperties": {"^c": TEXT}}, {"a", "b"}),
        ({"if": record(a={"const": 1}), "then": record(b=INTEGER)}, {"a", "b"}),
        ({"properties": {}}, {"a", "b"}),
    ],
)
def test_an_object_that_lists_its_properties_gets_only_those(more, keys):
    schema = record(a=INTEGER) | more
    assert reply_to('{"a": 1, "b": 2}', schema).value.keys() == keys
    assert rabbet.Schema(schema).accepts('{"a": 1, "b": 2}')


@pytest.mark.parametrize("indent", [None, 2])
def test_keys_and_layout_are_drafted(indent):
    value = {f"{word}_of_the_booking": {"first_try": 1, "second_try": 2} for word in ("north", "east", "south", "west")}
    inner = record(first_try=INTEGER, second_try=INTEGER)
    model = scripted([json.dumps(value, indent=indent)] * 2)
    for _ in range(2):
        runtime_of(model).batches.clear()
        assert model.chat().send("?", schema=record(**dict.fromkeys(value, inner)), **ONCE).value == value
    assert len(runtime_of(model).batches) <= 8 * 3
