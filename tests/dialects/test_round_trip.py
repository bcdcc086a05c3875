"""Every real template's own calls, through the grammar and the parser."""

import json
import random
from contextlib import nullcontext
from functools import cache

import pytest
from support.dialect_table import (
    ARGUMENTS,
    CALLS,
    PAGE,
    REASONS,
    TABLE,
    TOOLS,
    loaded_dialect,
    paths,
    rendered_reply,
    round_trip,
    scripted_model,
    some,
    table,
    template_of,
)
from support.dialects import (
    BOOK,
    FAMILIES,
    SEAT,
    with_added_tokens,
)
from support.llama_source import template

import rabbet
from rabbet._core.messages import Tool, ToolCall
from rabbet._dialects.layout import Layout
from rabbet._dialects.parser.stream import Parser
from rabbet.testing import noise
from rabbet.testing._logits import scripted_logits
from rabbet.testing._models import fake_model

PARSED = tuple(Tool(tool["function"]["name"], tool["function"]["parameters"]) for tool in TOOLS)
MILD = ToolCall("call00001", "file_note", {**ARGUMENTS, "quote": "plain, {fine}"})


@cache
def trips():
    return [trip for path in paths() if (trip := round_trip(path))]


def test_the_table_in_the_docs_is_current():
    assert {trip.name for trip in trips() if trip.fault} == set(REASONS)
    assert TABLE.search(PAGE.read_text())[0] == table(trips())


def summary(events):
    calls = [event.call for event in events if isinstance(event, rabbet.ToolCallEnd)]
    for index, call in enumerate(calls):
        assert call.text == "".join(e.text for e in events if isinstance(e, rabbet.ToolCallDelta) and e.index == index)
    text = "".join(event.text for event in events if isinstance(event, rabbet.TextDelta | rabbet.ChannelDelta))
    return text, [(call.name, json.loads(call.text) if call.complete else {}, call.complete) for call in calls]


def test_any_chunking_gives_the_same_calls_and_any_cut_gives_no_wrong_one():
    chance = random.Random(0)
    for trip in trips():
        model = scripted_model(trip.name)[0]
        words, loaded = model.backend._vocabulary, loaded_dialect(model)
        if loaded.tool_error:
            continue
        written = rendered_reply(template_of(model), [MILD])
        layout = Layout(dialect=loaded.dialect, tools=PARSED)
        tokens = words.encode_pieces(words.parse(written))
        tokens = tokens[: next((n for n, token in enumerate(tokens) if token in words.ends), None)]

        def read(length, size, layout=layout, words=words, tokens=tokens):
            parser, pieces = Parser(words, layout), [words.pieces[token] for token in tokens[:length]]
            events = [event for n in range(0, length, size) for event in parser.feed(pieces[n : n + size])]
            return summary(events + parser.finish())

        whole = ("", [(MILD.name, MILD.arguments, True)])
        assert [read(len(tokens), size) for size in (1, 2, 7, len(tokens))] == [whole] * 4, trip.name
        for length in chance.sample(range(len(tokens)), 5):
            assert read(length, 3)[1] in ([], [(MILD.name, {}, False)], whole[1]), trip.name


@pytest.mark.parametrize(
    ("name", "words"),
    [("Qwen-Qwen3-0.6B", "qwen35"), ("Qwen3.5-4B", "qwen35"), ("google-gemma-4-31B-it", "gemma-4")],
)
def test_delimiters_that_are_special_tokens(name, words):
    script = []
    model = fake_model(
        scripted_logits(iter(script.pop, None)), template(name), context=4096, vocabulary=with_added_tokens(words)
    )
    dialect = loaded_dialect(model).dialect
    quoting = ToolCall("call00001", "file_note", {**ARGUMENTS, "quote": f"cut at {dialect.calls[0].trailer} here"})
    opener = "" if "3.5" in name else dialect.reasoning.opener
    calls = rendered_reply(template_of(model), [quoting, CALLS[1]])
    calls = calls[calls.index(dialect.calls[0].opener) :]
    script.append(f"{opener}Hm.{dialect.reasoning.closer}One moment.\n{calls}")
    assert dialect.reasoning.closer.strip() in model.backend._vocabulary.specials
    reply = model.chat(tools=TOOLS).send("Go.", thinking=True)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "One moment.", "tool_calls")
    assert [call.arguments for call in reply.tool_calls] == [quoting.arguments, {}]


@pytest.mark.parametrize(
    "name", [*FAMILIES, "GLM-4.7-Flash", "Kimi-K3", "deepseek-ai-DeepSeek-V3.2", "ByteDance-Seed-OSS"]
)
def test_even_noise_makes_valid_calls(name):
    model, validator = noise(chat_template=template(name)), rabbet.Schema(SEAT).compiled.validator
    for _ in range(15):
        [call] = model.chat(tools=BOOK).send("Go.", tool_choice="book", thinking=3, max_tokens=1500).tool_calls
        assert call.complete and validator.is_valid(call.arguments), call.text


@pytest.mark.parametrize("name", some([None, *FAMILIES]))
def test_real_weights_make_valid_calls_in_each_family(smollm, model, name):
    with rabbet.load(smollm, context=2048, chat_template=template(name)) if name else nullcontext(model) as loaded:
        for seed in range(2):
            reply = loaded.chat(tools=BOOK).send(
                "Row 7.", tool_choice="book", thinking=False, max_tokens=150, seed=seed, temperature=0.8
            )
            assert rabbet.Schema(SEAT).compiled.validator.is_valid(reply.tool_calls[0].arguments) and not reply.text
