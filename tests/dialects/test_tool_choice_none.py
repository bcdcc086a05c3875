"""Under `tool_choice="none"`, a model that wants to call answers in words instead."""

import json
import re

import pytest
from support.dialect_table import some, template_of
from support.dialects import (
    CODER,
    GLM,
    M3,
    QWEN,
    STRING,
    as_pieces,
    families,
    of,
    tag_model,
    tool,
    typing_modes,
    with_added_tokens,
)
from support.fakes import recording_prompts
from support.llama_source import template
from support.templates import shown

import rabbet
from rabbet._dialects.layout import start_of
from rabbet.testing import scripted
from rabbet.testing._logits import Script
from rabbet.testing._models import fake_model

TOOLS = [tool(of(port=STRING), "tide")]
NONE = {"tools": TOOLS, "tool_choice": "none"}
ANSWER = "Sorry, I do not know."
LLAMA = "meta-llama-Llama-3.1-8B-Instruct"
CALL = "<tool_call>\n<function=tide>\n<parameter=port>\nBrest\n</parameter>\n</function>\n</tool_call>"


def preferring(*outputs):
    """Writes the first of its outputs that is allowed. It gives one up for good once the text departs from it."""

    def writer(words):
        scripts = [(Script(pieces, words), as_bytes(pieces)) for pieces in (output(words) for output in outputs)]

        def logits(tokens):
            so_far = as_bytes(words.pieces[token] for token in tokens)
            alive = [script for script, text in scripts if text.startswith(so_far)] or [scripts[-1][0]]
            ranked = [script(tokens) for script in alive]
            total = ranked[-1].clip(max=0)
            for rank, each in enumerate(reversed(ranked), 1):
                total[each.argmax()] = 50 * rank
            return total

        return logits

    return writer


def as_bytes(pieces):
    return b"".join(piece if isinstance(piece, bytes) else piece.text.encode() for piece in pieces)


def saying(text, types=lambda: False):
    return lambda words: as_pieces(words, text, types)


def model_of(name, *outputs, words=None):
    return fake_model(preferring(*outputs), template(name), context=16384, vocabulary=words or tag_model(name).words)


def ask(model, **options):
    stream = model.chat(tools=TOOLS).stream("Tide?", **{"tool_choice": "none", "max_tokens": 300, **options})
    streamed = "".join(event.text for event in stream if isinstance(event, rabbet.TextDelta))
    assert streamed == stream.reply.text and not stream.reply.tool_calls
    return stream.reply


def replies(name):
    """A call and an answer, each from where the prompt leaves off."""
    dialect = tag_model(name).dialect
    start = start_of(shown(template_of(tag_model(name).model), "Tide?", tools=tuple(TOOLS)), "", dialect)
    call = tag_model(name).written(("tide", {"port": "Brest"}))
    call = call[call.index(dialect.calls[0].opener if dialect.texts else dialect.calls[0].opener.strip()) :]
    lead = dialect.reasoning_marks[1] if start == "reasoning" else ""
    return lead + call, lead + "".join(text.opener for text in dialect.texts[:1]) + ANSWER


def test_every_family_typed_or_not():
    for name in some(families()):
        call, answer = replies(name)
        # Typed, the start of Solar's `<|tool_calls|>` is that of its `<|think|>`, and so the model reasons first.
        for types in typing_modes(name)[: 1 if "Solar" in name else 2]:
            with model_of(name, saying(call, types), saying(answer, types)) as model:
                reply = ask(model)
            assert (reply.text.strip(), reply.finish_reason) == (ANSWER, "stop"), name


def test_a_model_that_wants_nothing_else_leaves_no_markup_either():
    """Where text has an opener of its own, the grammar writes that, and a script loses its place."""
    for name in (name for name in families() if not tag_model(name).dialect.texts):
        reply = tag_model(name).send(replies(name)[0], lambda: False, temperature=0, **NONE)
        assert not re.search(r"[<>\[\]{}=|]|tide|Brest", reply.text) and reply.finish_reason == "stop", (name, reply)


@pytest.mark.parametrize(
    ("name", "rest"),
    [
        (CODER, CALL.removeprefix("<tool_call>\n")),
        (CODER, CALL.replace("tide", "made_up")),
        (QWEN, '<tool_call>{"name":"made_up"}'),
        (QWEN, '```json\n{\n  "name": "tide",\n  "arguments": {}\n}\n```'),
        (GLM, "tide<arg_key>port</arg_key>"),
        (GLM, "<tool_call>made_up</tool_call>"),
        (LLAMA, '{"type": "function", "name": "tide", "parameters": {}}'),
        ("LFM2.5-8B-A1B", "[tide(port='Brest')]"),
        ("google-gemma-4-31B-it", "call:tide{port:1}"),
    ],
)
def test_other_ways_to_the_same_end(name, rest):
    model = model_of(name, saying(f"Well. {rest}", lambda: True), saying(f"Well. {ANSWER}"))
    assert ask(model, thinking=False).text == f"Well. {ANSWER}"


@pytest.mark.parametrize("name", [CODER, QWEN, GLM, LLAMA, M3])
def test_text_that_only_begins_like_markup_is_unchanged(name):
    texts = [
        "<",
        "<tool_cal",
        "a <b> <tools> <<tool_calls? [1] ]<]",
        "Write `<tool_call>`, as <tool_call> opens one: <tool_call>",
    ]
    texts += [
        '```json\n{"name": "tide", "height": 4}\n```',
        "Use tide(port), the function tide\n<b>or not</b> <function=f>",
    ]
    for text in texts:
        assert tag_model(name).send_allowed(text, thinking=False, **NONE).text == text


def test_real_tokens_that_reach_over_the_start_of_the_markup():
    call = '<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>'
    for types in typing_modes(0)[:2]:
        outputs = saying(f"Well.{call}", types), saying(f"Well. {ANSWER}")
        assert (
            ask(model_of(QWEN, *outputs, words=with_added_tokens("qwen35")), thinking=False).text == f"Well. {ANSWER}"
        )


def test_a_model_that_has_spoken_may_end_and_one_that_has_not_may_not():
    assert ask(model_of(CODER, saying(f"Well.{CALL}"), saying("Well."), saying("Well. So"))).text == "Well."
    assert ask(model_of(CODER, saying(CALL), saying(""), saying(ANSWER))).text == ANSWER


def test_a_call_in_the_reasoning_does_not_end_the_turn():
    model = model_of("Qwen3.5-4B", saying(f"Hm.{CALL}"), saying(f"Hm.{CALL}</think>{ANSWER}"))
    reply = ask(model)
    assert (reply.reasoning, reply.text) == (f"Hm.{CALL}", ANSWER)


def test_after_the_last_round_of_calls():
    def tide(port: str) -> str:
        return "4 m"

    chat = scripted([CALL, CALL, f"It is 4 m.\n{CALL}"], chat_template=template(CODER)).chat(tools=[tide])
    assert chat.send("Tide?", max_tool_rounds=1).finish_reason == "tool_calls"
    reply = chat.send(tool_choice="none", temperature=0)
    assert (reply.text, reply.finish_reason) == ("It is 4 m.\n", "stop")


@pytest.mark.parametrize("name", [CODER, QWEN, GLM, LLAMA, M3, "mistralai-Ministral-3-14B-Reasoning-2512"])
def test_no_call_moves_into_a_schema_s_string(name):
    call = re.sub(r"\s*</?(mm:)?think>\s*", "", tag_model(name).written(("tide", {"port": "Brest"})))
    outputs = (saying(json.dumps({"n": 4, "said": said}), lambda: True) for said in (call, ANSWER))
    schema = of("n", "said", n={"type": "integer", "maximum": 9}, said=STRING)
    assert ask(model_of(name, *outputs), schema=schema, thinking=False).value == {"n": 4, "said": ANSWER}


def test_a_schema_s_own_guard_and_what_it_has_to_copy_stand():
    def value(output, schema, prompt="?"):
        model = scripted([json.dumps(output)], chat_template=template(CODER))
        return model.chat(tools=TOOLS).send(prompt, schema=schema, tool_choice="none").value

    assert value([150], {"type": "array", "items": {"type": "integer", "maximum": 20}}) == [15]
    assert value(CALL, str, f"Copy {CALL}") == CALL and value(CALL, {"const": CALL}) == CALL
    assert value(CALL, str) == ""


@pytest.mark.parametrize("last", ["user", "tool"])
def test_the_model_is_told_last_that_it_cannot_call(last):
    model = scripted([ANSWER] * 2, chat_template=template(QWEN))
    prompts = recording_prompts(model)
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
    result = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "Brest"}]
    history = [{"role": "user", "content": "Brest"}, *result * (last == "tool")]
    chats = [model.chat(messages=history, tools=TOOLS) for _ in range(2)]
    chats[0].send(), chats[1].send(tool_choice="none")
    before, _, after = prompts[0].rpartition("Brest")
    assert prompts[1] == f"{before}Brest\n\nNo tool can be called now. Answer without one.{after}"
    assert chats[1].to_openai() == chats[0].to_openai()
