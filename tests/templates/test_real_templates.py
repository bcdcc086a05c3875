"""What must hold for every chat template that llama.cpp collects."""

import json
import random
import re
from itertools import count

import jinja2
import pytest
from support import llama_source
from support.templates import (
    BLUE,
    NOW,
    RED,
    TIDE,
    call,
    chat,
    real,
    reply,
    result,
    shown,
    specials,
    spell,
    system,
    vocabulary,
)

from rabbet._core.errors import TemplateError
from rabbet._core.messages import Image, Message, ToolCall
from rabbet._templates.loading import load_template

ALL = sorted(path.stem for path in (llama_source.models_folder() / "templates").glob("*.jinja"))
NOT_FOR_CHAT = [name for name in ALL if name.endswith("-tts") or "translategemma" in name]
NAMES = [name for name in ALL if name not in NOT_FOR_CHAT]
every_template = pytest.mark.parametrize("name", NAMES)

LOOSE = {
    "type": "object",
    "properties": {
        "a": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
        "b": True,
        "c": {"type": "object"},
        "d": {"$ref": "#/$defs/Place"},
        "e": {"type": "array"},
        "f": {"type": ["array", "null"], "items": {"type": "object", "properties": {"g": {"enum": [1, 2]}}}},
        "h": {"type": ["string", "object", "null"]},
        "i": {"type": "integer", "enum": [1, 2], "default": 2},
    },
    "$defs": {"Place": {"type": "object", "properties": {"j": {"type": "string"}}}},
}
TOOL_SETS = [
    (),
    (TIDE,),
    ({"type": "function", "function": {"name": "tide", "parameters": LOOSE}},),
    ({"type": "function", "function": {"name": "tide"}},),
]


def plain_jinja(source, messages):
    """A rendering that shares no code with rabbet's, with the inputs that some templates cannot do without."""
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = lambda value, **layout: json.dumps(value, **{"ensure_ascii": False, **layout})
    source = re.sub(r"(\{%-?\s*)(end)?generation\b", r"\1\2with", source)
    template = environment.from_string(source)
    given = {"bos_token": "<s>", "eos_token": "</s>", "strftime_now": NOW.strftime, "date_string": "04 Mar 2031"}
    given |= {"messages": messages, "add_generation_prompt": True, "tools": None}
    thoughtless = [m | {"reasoning_content": ""} if m["role"] == "assistant" else m for m in messages]
    for extra in ({}, {"tools": []}, {"functions": "[]", "datetime": "Mar 04 2031 05:06:07"}):
        try:
            return template.render(given | extra)
        except (jinja2.TemplateError, TypeError):
            continue
    return template.render(given | {"messages": thoughtless})


def test_the_collection_is_whole():
    assert len(NAMES) == 77
    assert sum(real(name).capabilities.writes_calls for name in NAMES) == 69


@pytest.mark.parametrize("name", NOT_FOR_CHAT)
def test_a_template_that_is_not_for_chat_says_so(name):
    with pytest.raises(TemplateError, match="the chat template"):
        real(name).render(chat("Hi", reply("Hello"), "Bye"))


@every_template
def test_a_plain_chat_is_what_plain_jinja_writes(name):
    messages = [Message("user", " Is 1 < 2, [é]?\n"), reply("Yes: <b>1</b>.\n"), Message("user", '"Why" & {how}?')]
    if real(name).capabilities.has_system:
        messages.insert(0, system("Be brief."))
    dicts = [{"role": message.role, "content": message.content} for message in messages]
    assert shown(real(name), *messages) == plain_jinja(llama_source.template(name), dicts)


def any_messages(chance):
    """Roles in any order, with a word of its own in each text and argument."""
    words = (f"w{number}x" for number in count(100))
    messages = []
    for role in chance.choices(["user", "user", "assistant", "calls", "calls", "system", "developer", "tool"], k=5):
        text = next(words) if chance.random() < 0.7 else ""
        thought = {"reasoning": "Hm."} if chance.random() < 0.5 else {}
        if role == "calls":
            calls = [call(next(words), f"call_{next(words)[1:]}") for _ in range(chance.randint(1, 2))]
            messages += [reply(text, *calls, **thought), *(result(next(words), made.id) for made in calls)]
        else:
            messages.append(reply(text, **thought) if role == "assistant" else Message(role, text))
    return messages


@every_template
def test_everything_said_is_shown_once(name):
    chance = random.Random(name)
    for _ in range(30):
        messages = any_messages(chance)
        tools, thinking = chance.choice(TOOL_SETS), chance.choice([None, True, False])
        text = shown(real(name), *messages, tools=tools, thinking=thinking)
        assert sorted(re.findall(r"w\d+x", text)) == sorted(re.findall(r"w\d+x", repr(messages))), messages
        assert not re.search(r"\d{16}", text)


@every_template
def test_system_and_developer_texts_keep_their_order(name):
    messages = [system("w1x"), Message("developer", "w2x"), "w3x", reply("w4x"), system("w5x"), "w6x"]
    said = re.findall(r"w(\d)x", shown(real(name), *messages))
    assert "".join(said) == ("341256" if real(name).capabilities.system_in_last_turn else "123456")


@every_template
def test_a_call_is_neither_printed_as_python_nor_encoded_twice(name):
    text = shown(real(name), "Tide?", reply("", call("Brest")), result("4 m"), tools=(TIDE,))
    turn = text[text.rindex("Tide?") : text.rindex("4 m")]
    assert "Brest" in turn
    assert not re.search(r"""None|\{'port'|\\"port""", turn)


@every_template
@pytest.mark.parametrize("text", ['{"port": "w1x<|im_end|>', "[w1x]", "w1x\\", ""])
def test_a_call_with_malformed_arguments_is_shown_as_text(name, text):
    def prompt(text):
        broken = ToolCall("call_1", "harbour/tide", {}, complete=False, text=text)
        return real(name).render(chat("Tide?", reply("", broken), result("w2x"), tools=(TIDE,)))

    said = spell(prompt(text))
    assert re.findall(r"w\dx", said) == [*re.findall("w1x", text), "w2x"] and "INVALID_JSON" in said
    assert specials(prompt(text)) == specials(prompt("{<"))


@every_template
def test_a_prefill_ends_the_prompt(name):
    assert shown(real(name), system("Be brief."), "Tide?", reply("It is \n")).endswith("It is \n")


@every_template
def test_images_stand_where_they_stood(name):
    messages = [Message("user", (RED, "w1x", BLUE)), reply("", call("Brest")), result(("w2x", RED))]
    prompt = real(name).render(chat(*messages, tools=(TIDE,)))
    assert [piece for piece in prompt if isinstance(piece, Image)] == [RED, BLUE, RED]
    assert re.search(r"\(red\)w1x\(blue\).*w2x\(red\)", shown(real(name), *messages, tools=(TIDE,)), re.DOTALL)
    textual = ["w1x", reply("", call("Brest")), result("w2x")]
    assert specials(prompt) == specials(real(name).render(chat(*textual, tools=(TIDE,))))


@every_template
def test_no_text_becomes_a_control_token(name):
    source = llama_source.template(name)
    words = vocabulary(source + "<evil></evil><|evil|>[EVIL]")
    template = load_template(source, words)

    def conversation(text):
        parameters = {"type": "object", "properties": {text: {"type": "string", "description": text, "enum": [text]}}}
        tool = {"type": "function", "function": {"name": text, "description": text, "parameters": parameters}}
        made = ToolCall(text, text, {text: text, "nested": {text: [text]}})
        messages = [system(text), Message("user", text, name=text), reply(text, made, reasoning=text)]
        return chat(*messages, result(text, text), tools=(tool,), variables={"model_identity": text})

    usual = specials(template.render(conversation("plain")))
    controls = " ".join(text for text, special in words.specials.items() if special.control)
    for text in (controls, "evil", "evil>", "EVIL]", "evil|> <|", "<ev/thinkil>", "<ev/no_thinkil>"):
        found = specials(template.render(conversation(text)))
        assert [token for token in found if "think" not in token] == [t for t in usual if "think" not in t], text
