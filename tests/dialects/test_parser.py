import random

import pytest

from rabbet import Channel, ChannelDelta, Schema, TextDelta
from rabbet._dialects.layout import Layout
from rabbet._dialects.parser.stream import Parser
from rabbet.testing._models import byte_vocabulary

VOCABULARY = byte_vocabulary("<|open|> <|close|> <|other|>")
THINK, NOTE = Channel("think", "<t>", "</t>"), Channel("note", "[[", "]]")
TOKENS = Channel("tokens", "<|open|>x", "<|close|>")


def fold(events):
    runs = []
    for event in events:
        name = event.channel if isinstance(event, ChannelDelta) else None
        if runs and runs[-1][0] == name:
            runs[-1] = (name, runs[-1][1] + event.text)
        else:
            runs.append((name, event.text))
    return runs


def parse(chunks, channels=(THINK, NOTE, TOKENS), stop=(), schema=None):
    parser = Parser(
        VOCABULARY,
        Layout(
            channels=tuple(channels),
            answer=schema.compiled.decoder().rule if schema else "",
            answers_in_json=bool(schema),
        ),
        stop,
    )
    return fold([event for chunk in chunks for event in parser.feed([chunk])] + parser.finish())


def bytewise(pieces):
    return [part for p in pieces for part in ([bytes([byte]) for byte in p] if isinstance(p, bytes) else [p])]


@pytest.mark.parametrize(
    ("output", "options", "expected"),
    [
        ("a<t> b \n</t> c", {}, [(None, "a"), ("think", " b \n"), (None, " c")]),
        ("<t>a[[b]]</t>[[<t>]]", {}, [("think", "a[[b]]"), ("note", "<t>")]),
        ("a<t>cut </", {}, [(None, "a"), ("think", "cut </")]),
        ("a</t>b<", {}, [(None, "a</t>b<")]),
        ("<|open|>xa<|close|>b<|other|>", {}, [("tokens", "a"), (None, "b")]),
        ("<t>END soon</t>Go END now", {"stop": ["END"]}, [("think", "END soon"), (None, "Go ")]),
        ("a<|other|>b", {"stop": ["<|other|>"]}, [(None, "a")]),
        ("abcd.", {"channels": [Channel("late", "b", "."), Channel("early", "abc", ".")]}, [("early", "d")]),
        ("abd.", {"channels": [Channel("late", "b", "."), Channel("early", "abc", ".")]}, [(None, "a"), ("late", "d")]),
        ("<<a.", {"channels": [Channel("short", "<", "."), Channel("long", "<<", ".")]}, [("long", "a")]),
        ("*a*b*c", {"channels": [Channel("same", "*", "*")]}, [("same", "a"), (None, "b"), ("same", "c")]),
        ('<t>a</t>\n\n["<t>"]', {"schema": Schema({})}, [("think", "a"), (None, '["<t>"]')]),
        ("🦉<t>🦉</t>", {}, [(None, "🦉"), ("think", "🦉")]),
    ],
)
def test_outputs_whole_and_byte_by_byte(output, options, expected):
    pieces = VOCABULARY.parse(output)
    assert parse(pieces, **options) == parse(bytewise(pieces), **options) == expected


def test_a_typed_special_token_is_a_delimiter_too_and_otherwise_text():
    assert parse([b"<|open|>y<|open|>xa<|close|>"]) == [(None, "<|open|>y"), ("tokens", "a")]


def test_a_cut_character_is_one_replacement():
    assert parse([b"a\xf0\x9f"]) == [(None, "a\ufffd")]


def test_a_tail_is_held_back_no_longer_than_it_must_be():
    parser = Parser(VOCABULARY, Layout(channels=(THINK,)), stop=["END"])
    steps = [
        (b"a<", [TextDelta("a")]),
        (b"t", []),
        (b"x EN", [TextDelta("<tx ")]),
        (b"E\xf0\x9f", [TextDelta("EN")]),
        (b"\xa6\x89<t>b<", [TextDelta("E🦉"), ChannelDelta("think", "b")]),
        (b"tEN", [ChannelDelta("think", "<tEN")]),
    ]
    assert [(chunk, parser.feed([chunk])) for chunk, _ in steps] == steps


def oracle(text, channels, stops):
    """The rules, applied to a whole text in the plainest way."""
    events, openers = [], {channel.opener: channel for channel in channels}
    while text:
        found = max((d for d in [*stops, *openers] if text.startswith(d)), key=len, default=None)
        if found is None:
            events.append(TextDelta(text[0]))
            text = text[1:]
        elif text.startswith(tuple(stops)):
            break
        else:
            inside, _, text = text[len(found) :].partition(openers[found].closer)
            events += [ChannelDelta(openers[found].name, inside)] * bool(inside)
    return fold(events)


@pytest.mark.parametrize("seed", range(20))
def test_any_chunking_of_any_output_gives_the_same_reply(seed):
    chance = random.Random(seed)

    def word():
        return "".join(chance.choices("ab<é🦉", k=chance.randint(1, 3)))

    for _ in range(50):
        channels = list({(c := Channel(f"c{i}", word(), word())).opener: c for i in range(3)}.values())
        stops = [word() + word() for _ in range(chance.randint(0, 2))]
        parts = [*(d.encode() for c in channels for d in (c.opener, c.closer)), b"a", b"<", b" ", b"\xf0\x9f", b"\xff"]
        output = b"".join(chance.choices(parts, k=25))
        cuts = sorted(chance.choices(range(len(output)), k=chance.randint(0, len(output))))
        chunks = [output[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert parse(chunks, channels, stop=stops) == oracle(output.decode(errors="replace"), channels, stops)


def test_only_the_held_tail_is_ever_read_again():
    parser = Parser(VOCABULARY, Layout(channels=(THINK,)))
    for _ in range(5000):
        parser.feed([b"<t></x"])
        assert len(parser._lexer._text) < 10
