"""A model may write a delimiter as its special token, or type it in ordinary tokens."""

import random
from dataclasses import replace

import pytest
from dialects.test_reasoning import NUMBER, REPLIES
from dialects.test_round_trip import BOOK, FAMILIES, SEAT
from support.dialect_table import TOOLS, paths, rendered_reply, some
from support.fakes import runtime_of
from support.llama_source import template

from rabbet import Schema
from rabbet._core.messages import ToolCall
from rabbet._core.vocabulary import Special
from rabbet._dialects.markup import TAG
from rabbet._dialects.parser.stream import Parser
from rabbet.testing._logits import Script, noise_logits
from rabbet.testing._models import byte_vocabulary, fake_model

QWEN, GLM, GEMMA = "Qwen-Qwen3-0.6B", "GLM-4.7-Flash", "google-gemma-4-31B-it"
NOTE = ToolCall("call00001", "file_note", {"code": "a<b", "count": 3})
FENCED = '<tool_call>\n{"name": "file_note", "arguments": {"code": "a<b", "count": 3}}\n</tool_call>'
TAGGED = "<tool_call>{}<arg_key>code</arg_key><arg_value>{}</arg_value></tool_call>"
# Its other tags are named for keys, and so are no tokens.
OWN_TAGS = {"MiniMax-M3": ["]<]minimax[>[", "<tool_call>", "</tool_call>", "<mm:think>", "</mm:think>"]}


class Speller:
    """A model in whose vocabulary every tag of the template is a special token, unless `tags` is off."""

    def __init__(self, name, *, tags=True):
        source = template(name)
        words = byte_vocabulary(source)
        found = {tag for tag in TAG.findall(source) if not set(tag) & set("'{}")}
        tags = sorted(set(OWN_TAGS.get(name, found) if tags else ()) - set(words.specials))
        self.fill = {}  # text to type in the place of a word of the next output
        added = [Special(token, tag, control=False) for token, tag in enumerate(tags, len(words.pieces))]
        self.words = replace(words, pieces=[*words.pieces, *added])
        self.model = fake_model(lambda words: Script(self._pieces, words), source, context=16384, vocabulary=self.words)

    def send(self, output, types=lambda: True, tools=TOOLS, **options):
        self._pieces = [
            piece.text.encode() if isinstance(piece, Special) and piece.id not in self.words.ends and types() else piece
            for piece in self.words.parse(output)
        ]
        for word, text in self.fill.items():
            self._pieces = [
                p.replace(word.encode(), text.encode()) if isinstance(p, bytes) else p for p in self._pieces
            ]
        return self.model.chat(tools=tools).send("Go.", **{"max_tokens": 600, **options})

    def freely(self, *arguments, **options):
        """The scripted model's own choice has a probability of 1, so any other token is the grammar's doing."""
        reply = self.send(*arguments, logprobs=True, **options)
        assert all(entry.logprob > -1 for entry in reply.logprobs), self._pieces
        return reply


def spellings(seed):
    chance = random.Random(seed)
    return [lambda: False, lambda: True, lambda: chance.random() < 0.5]


def calls(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


def tool(name, **code):
    parameters = {"type": "object", "properties": {"code": {"type": "string", **code}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def test_every_family_s_calls_in_any_spelling():
    tried = 0
    for path in some(paths()):
        speller = Speller(path.stem)
        backend = speller.model.backend
        if (
            not backend._prompt_builder.template.capabilities.writes_calls
            or "tts" in path.stem
            or backend._planner.finding().fault
        ):
            continue
        tried += 1
        made = [NOTE] * (2 if backend._planner.finding().dialect.calls[0].several else 1)
        written = rendered_reply(backend._prompt_builder.template, made)
        for types in spellings(path.stem):
            reply = speller.freely(written, types, thinking="</think>" in written or None)
            assert (reply.text, calls(reply)) == ("", [(NOTE.name, NOTE.arguments)] * len(made)), path.stem
    assert tried >= len(some(paths())) * 2 // 3


@pytest.mark.parametrize("schema", [None, NUMBER])
@pytest.mark.parametrize("name", REPLIES)
def test_reasoning_in_any_spelling(name, schema):
    speller, output = Speller(name), REPLIES[name].format("a < b", '{"n": 12}')
    for end in speller.model.backend._planner.finding().dialect.ends:
        output = output.removesuffix(end)
    for types in spellings(name):
        reply = speller.freely(output, types, tools=(), thinking=True, schema=schema)
        assert (reply.reasoning, reply.text) == ("a < b", '{"n": 12}')


def test_a_budget_holds_for_typed_reasoning_and_lets_a_typed_closer_end():
    speller = Speller(QWEN)
    assert len(speller.send(f"<think>{'x' * 99}", thinking=10, max_tokens=50).reasoning) == 10
    reply = speller.freely("<think>12345678</think>Nine.", thinking=10)
    assert (reply.reasoning, reply.text) == ("12345678", "Nine.")


@pytest.mark.parametrize("choice", ["auto", "required", "file_note"])
def test_a_typed_call_under_each_choice(choice):
    assert calls(Speller(QWEN).freely(FENCED, tool_choice=choice)) == [(NOTE.name, NOTE.arguments)]


def test_no_call_can_be_typed_where_calls_are_ruled_out():
    reply = Speller(QWEN).send(FENCED, tool_choice="none")
    assert not reply.tool_calls and "<tool_call>" not in reply.text


@pytest.mark.parametrize("space", ["", " ", "\n"])
def test_a_typed_call_after_text(space):
    reply = Speller(QWEN).freely("So. " + FENCED.replace("\n", space, 1))
    assert (reply.text, calls(reply)) == ("So.", [(NOTE.name, NOTE.arguments)])


def test_a_typed_call_that_ends_the_reasoning_is_a_real_one():
    reply = Speller(QWEN).freely(f"<think>Hm.{FENCED}")
    assert (reply.reasoning, calls(reply)) == ("Hm.", [(NOTE.name, NOTE.arguments)])


@pytest.mark.parametrize(
    ("name", "text"),
    [(QWEN, "Write `<tool_call>`, as <tool_call> opens a call: <tool_call>"), (GEMMA, "A <|tool_response> follows.")],
)
def test_prose_may_speak_of_a_tag(name, text):
    assert Speller(name).freely(text).text == text


def test_reasoning_keeps_a_control_token_that_it_typed():
    reply = Speller("Kimi-K2-Thinking").freely("<think>Not <|tool_calls_section_begin|> yet.</think>No.")
    assert (reply.reasoning, reply.text) == ("Not <|tool_calls_section_begin|> yet.", "No.")


def test_a_delimiter_in_a_json_string_is_text():
    speller, quoted = Speller(QWEN), "</think> <tool_call>{ </tool_call>"
    assert speller.freely(FENCED.replace("a<b", quoted)).tool_calls[0].arguments["code"] == quoted
    assert speller.freely(f'["{quoted}"]', schema=list[str]).value == [quoted]


@pytest.mark.parametrize("limit", [{}, {"minLength": 2}, {"maxLength": 9}, {"pattern": "^a"}, {"enum": ["a", "a<b"]}])
def test_a_bare_string_ends_at_either_spelling(limit):
    speller = Speller(GLM)
    for types in spellings(0):
        reply = speller.freely("</think>" + TAGGED.format("f", "a<b"), types, tools=[tool("f", **limit)])
        assert calls(reply) == [("f", {"code": "a<b"})]


@pytest.mark.parametrize("name", ["get", "get_all"])
def test_one_name_may_begin_another(name):
    reply = Speller(GLM).freely("</think>" + TAGGED.format(name, "x"), tools=[tool("get"), tool("get_all")])
    assert calls(reply) == [(name, {"code": "x"})]


@pytest.mark.parametrize("types", [False, True])
def test_markup_that_is_not_forced_is_drafted(types, monkeypatch):
    def passes():
        speller = Speller(GLM)
        assert speller.send("</think>" + TAGGED.format("file_note", "x"), lambda: types).tool_calls
        return len(runtime_of(speller.model).batches)

    drafted = passes()
    monkeypatch.setattr(Parser, "guess", lambda _: [])
    assert drafted <= passes() - 3


@pytest.mark.parametrize("name", [*FAMILIES, GLM, "Kimi-K3"])
def test_noise_that_mixes_the_spellings_makes_valid_calls(name):
    model = fake_model(noise_logits(0), template(name), context=8192, vocabulary=Speller(name).words)
    for _ in range(6):
        [call] = model.chat(tools=BOOK).send("Go.", tool_choice="book", thinking=3, max_tokens=1500).tool_calls
        assert call.complete and Schema(SEAT).compiled.validator.is_valid(call.arguments), call.text
