"""A custom tool's text fits its grammar."""

import json
import random

import pytest
from support.fakes import recording_prompts
from support.requesting import client_of

from rabbet._constraints.matcher import BYTES
from rabbet._schemas.formats import matches
from rabbet._server.openai.responses.lark import lark_pattern
from rabbet.testing import scripted
from rabbet.testing._models import CHATML

EDITS = r"""
// In the manner of a coding agent's patches.
start: "BEGIN" LF edit+ "END" LF?
edit: "FILE " /(.+)/ LF line*   # a comment
    | "DROP " NAME LF -> drop
line: ("+" | "-") /(.*)/ LF
NAME: /[a-z]+/
%import common.LF
"""
BRACKETS = 'start: "(" start* ")"'
TAGGED = CHATML.replace(
    "{{ message.content }}",
    "{{ message.content }}{% for call in message.tool_calls or [] %}<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for name, value in call.function.arguments.items() %}<parameter={{ name }}>\n{{ value }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}",
)


def as_json(text):
    return f"<tool_call>\n{json.dumps({'name': 'note', 'arguments': {'input': text}})}\n</tool_call>"


def as_tags(text):
    return f"<tool_call>\n<function=note>\n<parameter=input>\n{text}\n</parameter>\n</function>\n</tool_call>"


def respond(model, definition, syntax="lark", **body):
    tool = {"type": "custom", "name": "note", "format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    return client_of(model).post(
        "/v1/responses", json={"input": "Go", "tools": [tool], "max_output_tokens": 300} | body
    )


def accepts(grammar, text):
    matcher = BYTES.start(grammar)
    return matcher.consume(text.encode()) and matcher.accepting


@pytest.mark.parametrize(("template", "spelled"), [(CHATML, as_json), (TAGGED, as_tags)], ids=["json", "tags"])
def test_the_text_is_held_to_the_grammar_as_it_is_written(template, spelled):
    good = 'BEGIN\nFILE é.py\n+say("a\\b")\r\n-\nDROP old\nEND'
    model = scripted([spelled(good), spelled("BEGIN\nDROP old\nENDED")], chat_template=template, context=4096)
    prompts = recording_prompts(model)
    for text in (good, "BEGIN\nDROP old\nEND"):
        response = respond(model, EDITS, parallel_tool_calls=False).json()
        assert response["output"][0]["input"].removesuffix("\n") == text and "relaxed" not in response
    assert len(prompts) == 2 and "%import common.LF" in prompts[0] and "pattern" not in prompts[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_breaks_a_recursive_grammar_is_made_again(stream):
    response = respond(scripted([as_json("(()"), as_json("(()())")], context=4096), BRACKETS, stream=stream)
    assert '"(()())"' in response.text and '"(()"' not in response.text and "relaxed" not in response.text
    refused = respond(scripted([as_json("(()")], context=4096), BRACKETS, max_retries=0)
    assert refused.json()["error"]["code"] == "invalid_output"


@pytest.mark.parametrize(("regex", "text"), [(r"^(?P<n>\d+)/[[:alpha:]]$", "٣/a"), ("a.b", "a\rb"), (r"(?i)é\w", "Éß")])
def test_a_regex_is_read_as_rust_reads_it(regex, text):
    response = respond(scripted([as_json(text)], context=4096), regex, "regex").json()
    assert response["output"][0]["input"] == text and "relaxed" not in response


@pytest.mark.parametrize(
    ("grammar", "exact", "pieces"),
    [
        (EDITS, True, ["BEGIN\n", "FILE a\n", "DROP a\n", "+\n", "END", "\n"]),
        ('?start: ["a"] "b"~1..2 ("c".."e"){,2} "\\x41"i?', True, "abcfA"),
        ('start: N ("," N)* [W]\n%import common.SIGNED_NUMBER -> N\nW: WORD\n%import common (WORD, WS)', True, "1-.,x"),
        ('start: a\na: "x" a | "y"', False, "xyz"),
        ('start: "a" B+\nB: "b" "c"\n%ignore " "\n%ignore /_+/', False, ["a", "bc", "b", " ", "_"]),
    ],
)
def test_the_pattern_agrees_with_llguidance(grammar, exact, pieces):
    rng, outline = random.Random(0), lark_pattern(grammar)
    texts = {"".join(rng.choices(pieces, k=rng.randrange(6))) for _ in range(1500)}
    fitting, matching = (
        {t for t in texts if fits(t)} for fits in (lambda t: accepts(grammar, t), lambda t: matches(outline.pattern, t))
    )
    assert outline.exact == exact and fitting and fitting <= matching < texts
    assert not exact or fitting == matching


@pytest.mark.parametrize(
    "grammar",
    [
        "start: missing",
        '{"type": "string"}',
        'start: ("a"',
        "start: " + "(" * 900 + '"a"' + ")" * 900,
        "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(9000)),
    ],
    ids=range(5),
)
def test_a_malformed_or_monstrous_grammar_gives_no_pattern(grammar):
    assert lark_pattern(grammar) is None


def test_a_grammar_too_large_to_write_out_is_left_to_the_check():
    doubling = "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}?\n" for n in range(20)) + 'r20: "a"'
    model = scripted([as_json("b"), as_json("a")], context=4096)
    assert respond(model, doubling).json()["output"][0]["input"] == "a"
