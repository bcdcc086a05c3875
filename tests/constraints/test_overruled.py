"""What the model was refused is reported at the right path, in any notation and however tokens are cut."""

import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest
from schemas.test_meaning import CALLS, INTEGER, NUMBER, ONCE, TEXT, record, tools
from support.llama_source import template

from rabbet.testing._models import CHATML, byte_vocabulary, fake_model

QUOTE = TEXT | {"x-quote": True}
WORDS = ["150", "15", "200", "cat", "category", " Lyon", " L", " Lisbon", "York", " York", "Red", "red"]
MARKS = ['":', ' "', '",', '",\n', '"}', '"}\n', '"}}', '"]', '{"', ' {"', ",\n", '")', " true", "</", "True"]


def model_of(script):
    """The script lists what the model wants next, token by token, as a real one does whatever it was given.

    Its second choice is the longest part of that token, and after a `¦` come tokens that it likes less.
    """
    base, longer = byte_vocabulary(CHATML), [text.encode() for text in WORDS + MARKS]
    ids = {piece: token for token, piece in enumerate([*base.pieces, *longer]) if isinstance(piece, bytes)}
    pattern = re.compile(b"|".join([*map(re.escape, sorted(longer, key=len, reverse=True)), b"."]), re.DOTALL)
    vocabulary = replace(
        base, pieces=[*base.pieces, *longer], split=lambda text: [ids[piece] for piece in pattern.findall(text)]
    )

    def writers(vocabulary):
        places = [place.encode().split("¦".encode()) for place in script]

        def logits(written):
            scores = np.zeros(len(vocabulary.pieces), np.float32)
            wants = places[len(written)] if len(written) < len(places) else []
            ranked = [ids[want[:end]] for want in wants for end in range(len(want), 0, -1) if want[:end] in ids]
            for rank, token in enumerate(reversed([*ranked, min(vocabulary.ends), *b'"}]']), 1):
                scores[token] = 50 * rank
            return scores

        return logits

    return fake_model(writers, CHATML, context=4096, vocabulary=vocabulary)


A = ['{"', "a", '":']
BY_TOKEN = [  # the schema, the tokens, the value, and what is overruled
    (record(a=INTEGER | {"maximum": 100}), [*A, " ", "150", "}"], {"a": 15}, ["/a"]),
    (record(a={"enum": ["cat", "dog"]}), [*A, ' "', "category", '"}'], {"a": "cat"}, ["/a"]),
    (record(a=TEXT | {"maxLength": 3}), [*A, ' "', "a", " Lyon", '"}'], {"a": "a L"}, ["/a"]),
    (record(a=QUOTE), [*A, ' "', "i", "n", " Lisbon", '"}'], {"a": "in L"}, ["/a"]),
    (record(a=TEXT | {"pattern": r"^\w+$"}), [*A, ' "', "a", " York¦York", '"}'], {"a": "aYork"}, ["/a"]),
    (record(a=INTEGER | {"minimum": 10}), [*A, " ", "5", "\n¦0", "}"], {"a": 50}, ["/a"]),
    (record(a=INTEGER), [*A, ' "', "1", " ", "}"], {"a": 1}, ["/a"]),
    (record(a=INTEGER, b=INTEGER), [*A, " ", "1", ",", "200", ",", '"', "b", '":', "1"], {"a": 1200, "b": 1}, []),
    # A digit that stands in for what was refused after a comma must not join the number.
    (record(a=INTEGER), [*A, " ", "1", ",", "\n¦200"], {"a": 1}, ["/a"]),
    (record(a=NUMBER), [*A, " ", "1", ",", ' "¦5'], {"a": 1}, ["/a"]),
    (record(["a", "b"], a=INTEGER, b=INTEGER), [*A, "1", ",", '}¦5¦"', "b", '":', "1"], {"a": 1, "b": 1}, ["/b"]),
    (record(a=INTEGER), [*A, "1", ",", "200", ",", "\n¦200"], {"a": 1200}, ["/a"]),
    (INTEGER, ["1", ",", " ¦200"], 1, [""]),
    (NUMBER, [*"1,25", "\n¦0"], 1.25, []),
    # Nor may one that stands in for the number's end, unless the number cannot end there.
    (record(a=INTEGER), [*A, *"4417", ",\n¦\n¦.", "0"], {"a": 4417}, []),
    (record(a=NUMBER), [*A, "5", "k¦e", "3"], {"a": 5}, ["/a"]),
    (record(["a", "b"], a=INTEGER, b=INTEGER), [*A, "1", "}¦5¦,", *'"b":1'], {"a": 1, "b": 1}, ["/b"]),
    (record(a=NUMBER), [*A, *"1.5", ",¦5"], {"a": 1.5}, []),
    (NUMBER, ["1", " ¦5"], 1, []),
    (record(["a", "b"], a=TEXT, b=INTEGER), [*A, ' "', '"}', ",", ' "', "b", '":', "1"], {"a": "", "b": 1}, ["/b"]),
    ({"items": TEXT, "maxItems": 1}, ["[", '"', "x", '",', "]"], ["x"], [""]),
    (record(a=TEXT), [*A, ' "', "x", '"}\n'], {"a": "x"}, []),
    (record(a=TEXT), [' {"¦{"', "a", '":', ' "', "x", '",\n', "}"], {"a": "x"}, []),
    (record(a=INTEGER), [*A, " ", "1", ",\n"], {"a": 1}, []),
    (record(a=NUMBER), [*A, " ", "1", ".", "5", ","], {"a": 1.5}, []),
    (record(a={"enum": ["red"]}), [*A, ' "', "Red¦red", '"}'], {"a": "red"}, []),
]


@pytest.mark.parametrize(("schema", "tokens", "value", "paths"), BY_TOKEN)
def test_a_token_that_is_refused_in_part_counts_where_the_text_departs_from_it(schema, tokens, value, paths):
    reply = model_of(tokens).chat().send("Bo is in Lyon.", schema=schema, max_tokens=30, **ONCE)
    assert (reply.value, list(reply.overruled)) == (value, paths)


def yielding(scripts, chat_template):
    """A model that writes the first of its texts that it may."""

    def writers(vocabulary):
        texts = [vocabulary.encode_pieces(vocabulary.parse(text)) for text in scripts.pop(0)]

        def logits(written):
            scores = np.zeros(len(vocabulary.pieces), np.float32)
            scores[min(vocabulary.ends)] = 50
            for rank, tokens in enumerate(reversed(texts), 2):
                if tokens[: len(written)] == list(written) != tokens:
                    scores[tokens[len(written)]] = 50 * rank
            return scores

        return logits

    return fake_model(writers, chat_template, context=8192)


TWO = {"type": "array", "maxItems": 2}
ARGUMENTS = [  # the properties, what the model wants, what it settles for, and what is overruled
    ({"a": NUMBER | {"maximum": 1}}, {"a": "#1e7"}, {"a": 1}, ["/a"]),
    ({"a": INTEGER | {"maximum": 20}, "e1": TEXT}, {"a": 150, "e1": "x"}, {"a": 15, "e1": "x"}, ["/a"]),
    ({"a": INTEGER}, {"a": "#5kg"}, {"a": 5}, ["/a"]),
    ({"a": INTEGER}, {"a": "#1/2"}, {"a": 1}, ["/a"]),
    ({"a": INTEGER}, {"a": "#1,2"}, {"a": 1}, ["/a"]),
    ({"a": INTEGER | {"minimum": 10}}, {"a": 5}, {"a": 50}, ["/a"]),
    ({"a": TWO}, {"a": [1, 2, 3]}, {"a": [1, 2]}, ["/a"]),
    ({"a": TWO}, {"a": ["x", "y", "z"]}, {"a": ["x", "y"]}, ["/a"]),
    ({"a": TEXT, "b": {"const": 1}}, {"a": "x"}, {"a": "x", "b": 1}, ["/b"]),
    ({"a": INTEGER, "b": TEXT}, {"a": 1}, {"a": 1, "b": "x"}, ["/b"]),
    ({"a": {"type": "boolean"}, "b": TEXT}, {"a": True}, {"a": True, "b": "x"}, ["/b"]),
    ({"a": record(["x", "y"], x=TEXT, y=TEXT)}, {"a": {"x": "x"}}, {"a": {"x": "x", "y": "y"}}, ["/a/y"]),
    ({"a": QUOTE}, {"a": "in Nice"}, {"a": "in Lyon"}, ["/a"]),
    ({"a": QUOTE}, {"a": "Paris"}, {"a": "Lyon"}, ["/a"]),
    ({"a": TEXT}, {}, {"a": "x"}, ["/a"]),
    ({"a": TEXT}, {"a": "x", "c": 1}, {"a": "x"}, []),
    ({"a": TEXT, "b": INTEGER}, {"a": "x", "c": 1}, {"a": "x", "b": 1}, []),
]


@pytest.mark.parametrize("name", CALLS)
def test_a_call_reports_the_same_in_every_notation(name):
    plain, scripts = random.Random(0), []
    plain.choice, plain.sample = lambda choices: choices[0], lambda items, _: items
    model = yielding(scripts, template(name))
    for properties, wanted, given, paths in ARGUMENTS:
        # After `#` stands what is written without quotes.
        text = re.sub(r'(<\|"\|>|")?#([\w/,]*)(?(1)\1)', r"\2", CALLS[name](wanted, plain))
        scripts.append([text, CALLS[name](given, plain)])
        chat = model.chat(tools=tools(record(list(properties), **properties)))
        [call] = chat.send("Bo is in Lyon.", max_tokens=200, **ONCE).tool_calls
        assert (call.arguments, list(call.overruled)) == (given, paths), wanted


@pytest.mark.parametrize("name", CALLS)
def test_a_number_in_a_call_gets_no_digits_in_place_of_what_was_refused(name):
    plain = random.Random(0)
    plain.choice, plain.sample = lambda choices: choices[0], lambda items, _: items
    texts = [CALLS[name]({"a": 5}, plain).replace("5", number) for number in ("5kg", "50", "5")]
    chat = yielding([texts], template(name)).chat(tools=tools(record(a=INTEGER)))
    assert chat.send("Five kilos.", max_tokens=200, **ONCE).tool_calls[0].arguments == {"a": 5}


def test_a_path_is_reported_once():
    parameters = record(a={"items": INTEGER, "minItems": 2, "maxItems": 2})
    texts = [f'<tool_call>\n{{"name": "f", "arguments": {{"a": [{items}]}}}}\n</tool_call>' for items in ("1", "1,2k")]
    texts += [texts[1].replace("2k", last) for last in ("2,3", "2")]
    [call] = yielding([texts], CHATML).chat(tools=tools(parameters)).send("?", max_tokens=200, **ONCE).tool_calls
    assert (call.arguments, call.overruled) == ({"a": [1, 2]}, ("/a", "/a/1"))


def test_what_a_close_cuts_off_is_not_reported():
    schema = record(["z"], a=TEXT, b=TEXT | {"pattern": "^x*$"}, z={"const": "z" * 20})
    texts = [json.dumps({"a": "a" * 12, "b": b}) for b in ("y", "x" * 40)]
    reply = yielding([texts], CHATML).chat().send("?", schema=schema, max_tokens=45, close_on_length=True, **ONCE)
    assert "b" not in reply.value and reply.overruled == ()


@pytest.mark.parametrize(("wanted", "count"), [("\nIt is 4 m.", 1), ("", 2)])
def test_a_model_that_wants_to_speak_after_a_required_call_makes_no_other(wanted, count):
    call = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    chat = yielding([[call + wanted, f"{call}\n{call}"]], CHATML).chat(tools=tools(record(a=INTEGER)))
    assert len(chat.send("?", tool_choice="required", max_tokens=200, **ONCE).tool_calls) == count
