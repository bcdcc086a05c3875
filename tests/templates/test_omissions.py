"""Each tool's whole schema reaches the model."""

import json

import pytest
from support.templates import TIDE, load, real, shown
from templates.test_real_templates import LOOSE, NAMES

NOTE = "The parameters also follow this schema: "
KEEL = {"type": "number", "description": "Depth.", "maximum": 97}
BOAT = {"keel": KEEL, "rig": {"enum": ["sloop", "yawl"]}, "type": {"type": "string", "description": "Class."}}
STOP = {"type": "object", "properties": {"berth": {"type": "string", "description": "Number of the pontoon."}}}
VOYAGE = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "description": "Where.", "pattern": "^[A-Z]", "maxLength": 41},
        "description": {"type": "string", "description": "Logged."},
        "days": {"type": "integer", "minimum": 17, "default": 23},
        "unit": {"type": "string", "enum": ["feet", "metres"]},
        "boat": {"type": "object", "properties": BOAT, "required": ["keel"]},
        "crew": {"type": "array", "items": {"$ref": "#/$defs/Hand"}, "minItems": 59},
        "stops": {"type": "array", "items": STOP},
        "start": {"anyOf": [{"type": "string", "format": "date-time"}, {"type": "null"}]},
    },
    "required": ["port"],
    "$defs": {"Hand": {"type": "object", "properties": {"rank": {"const": "bosun"}}}},
}
WORDS = "Where. ^[A-Z] 41 Logged. 17 23 feet keel Depth. 97 yawl Class. 59 rank bosun berth pontoon date-time"


def prompt(template, schema):
    return shown(template, "Hi", tools=({"type": "function", "function": {"name": "sail", "parameters": schema}},))


def note(text):
    return json.JSONDecoder().raw_decode(text.partition(NOTE)[2])[0]


def but(**properties):
    return {**VOYAGE, "properties": {**VOYAGE["properties"], **properties}}


@pytest.mark.parametrize("name", NAMES)
def test_every_template_that_shows_tools_shows_all_of_them(name):
    template = real(name)
    if not template.capabilities.shows_tools:
        assert NOTE not in prompt(template, VOYAGE)
        return
    text = prompt(template, VOYAGE)
    assert [word for word in WORDS.split() if word not in text] == []
    variants = [
        {**VOYAGE, "required": ["days"]},
        but(boat={"type": "object", "properties": BOAT, "required": ["rig"]}),
        but(boat={"type": "object", "properties": {**BOAT, "keel": {**KEEL, "type": "integer"}}, "required": ["keel"]}),
        but(stops={"type": "array", "items": STOP, "uniqueItems": True}),
    ]
    assert [variant for variant in variants if prompt(template, variant) == text] == []
    assert NOTE not in shown(template, "Hi", tools=(TIDE,))


def test_only_what_is_left_out_is_added():
    assert note(
        prompt(
            real("openai-gpt-oss-120b"),
            {
                "type": "object",
                "title": "Trip",
                "properties": {
                    "unit": VOYAGE["properties"]["unit"],
                    "boat": {"type": "object", "properties": {"keel": KEEL}},
                },
            },
        )
    ) == {"properties": {"boat": {"properties": {"keel": {"description": "Depth.", "maximum": 97}}}}}
    assert NOTE not in prompt(real("Qwen-Qwen3-0.6B"), VOYAGE)


@pytest.mark.parametrize("schema", [VOYAGE, LOOSE])
def test_a_template_that_shows_no_parameters_gets_them_all(schema):
    names = load("{% for t in tools or [] %}{{ t.function.description }}{% endfor %}{{ messages[0].content }}")
    assert {"type": "object", **note(prompt(names, schema))} == schema
