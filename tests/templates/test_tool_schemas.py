"""Any valid schema of a tool renders under any template, and all of it reaches the model."""

import json
import re

import pytest
from support.templates import TIDE, load, real, shown
from templates.test_real_templates import LOOSE, NAMES

KEYWORDS = [
    "items",
    "type",
    "properties",
    "keys",
    "values",
    "get",
    "description",
    "required",
    "default",
    "enum",
    "name",
    "nullable",
    "anyOf",
    "$ref",
]
ODD = ["a b", "a.b", "a/b", "dc:title", "ünï", "0", "", "<b>", "it's", 'q"q', "{x}", "__class__"]


def of(**properties):
    return {"type": "object", "properties": properties}


def named(names):
    """A word such as w7x must be seen in the prompt."""
    return of(**{name: {"type": "string", "description": f"w{n}x"} for n, name in enumerate(names)})


TEXT = {"type": "string", "description": "w1x"}
NODE = of(w2x=TEXT, kids={"type": "array", "items": {"$ref": "#/$defs/Node"}})
SCHEMAS = {
    "keywords as names": {**named(KEYWORDS), "required": ["items", "type"]},
    "keywords as inner names": of(inner=named(KEYWORDS)),
    "keywords as names in items": of(rows={"type": "array", "items": named(KEYWORDS)}),
    "items that are a list": of(items={"type": "array", "items": of(items={"type": "array"}, w2x=TEXT)}),
    "odd names": {**named(ODD), "required": ODD},
    "no items": of(w2x={"type": "array"}, w3x={"type": "array", "items": {}}, w4x={"type": "array", "items": True}),
    "type lists": of(
        w2x={"type": ["string", "null"]},
        w3x={"type": ["array", "object", "null"], "items": {"type": ["integer", "string"]}},
        w4x={"type": ["null"]},
    ),
    "null": of(w2x={"type": "null"}),
    "no type": {"properties": {"w2x": {}, "w3x": {"description": "w4x"}, "w5x": {"properties": {"w6x": TEXT}}}},
    "booleans": of(w2x=True, w3x=False, w4x={"type": "array", "items": False}, w5x={"anyOf": [True, TEXT]}),
    "no parameters": {},
    "no properties": {"type": "object"},
    "a map": {"type": "object", "additionalProperties": TEXT},
    "inner maps": of(
        w2x={"type": "object", "additionalProperties": TEXT},
        w3x={"type": "object", "additionalProperties": False, "minProperties": 0, "title": "T"},
        w4x={"type": "object", "patternProperties": {"^w5x": {"type": "integer"}}},
    ),
    "tuples": of(w2x={"type": "array", "prefixItems": [TEXT, {"const": "w3x"}], "items": False}),
    "old tuples": of(w2x={"type": "array", "items": [TEXT, {"const": "w3x"}], "additionalItems": False}),
    "recursion": {**of(root={"$ref": "#/$defs/Node"}, again={"$ref": "#"}), "$defs": {"Node": NODE}},
    "a reference at the top": {"$ref": "#/$defs/Node", "$defs": {"Node": NODE}},
    "a choice at the top": {"type": "object", "oneOf": [of(w2x=TEXT), of(w3x=True)]},
    "a list of types at the top": {**of(w2x=TEXT), "type": ["object"]},
    "mixed enums": of(
        a={"enum": ["w2x", 3, None, True, ["w3x"], {"k": "w4x"}], "default": 3},
        b={"type": "string", "enum": ["w5x", None], "default": None},
        c={"oneOf": [{"const": "w6x"}, {"type": "integer", "default": 1}], "default": {"k": "w7x"}},
    ),
    "a required name without a property": {**of(w2x=TEXT), "required": ["w3x"]},
}


def prompt(template, schema, **described):
    tool = {"type": "function", "function": {"name": "sail", **described, "parameters": schema}}
    return shown(template, "Hi", tools=(tool,))


@pytest.mark.parametrize("name", NAMES)
def test_every_schema_renders_whole(name):
    template, faults = real(name), {}
    if not template.capabilities.shows_tools:  # then the tool prompt lists them, as JSON
        assert "w1x" not in prompt(template, of(a=TEXT))
        return
    for title, schema in SCHEMAS.items():
        for described in ({}, {"description": "w99x"}):
            text, words = prompt(template, schema, **described), re.findall(r"w\d+x", json.dumps([schema, described]))
            # Jinja takes a missing key for the method of that name, and prints that.
            if lost := [word for word in words if word not in text] + re.findall(r"built-in|Undefined|\d{16}", text):
                faults[title] = lost
    assert faults == {}
    for forbids in (lambda schema: of(a=schema), lambda schema: of(a={"type": "array", "items": schema})):
        assert prompt(template, forbids(False)) != prompt(template, forbids(True))


LISTS_TOOLS = "{% for t in tools or [] %}{{ t.function.description }}@{% endfor %}{{ messages[0].content }}"


def test_a_schema_that_a_template_cannot_take_is_shown_as_json():
    fussy = "{% if t.function.parameters.properties.deep %}{{ raise_exception('no') }}{% endif %}"
    assert json.dumps(of(deep=TEXT)) in prompt(load(LISTS_TOOLS.replace("@", fussy)), of(deep=TEXT))


def test_a_missing_key_is_no_method():
    shows_items = "[{{ t.function.parameters['items'] }}]"
    assert prompt(load(LISTS_TOOLS.replace("@", shows_items)), of()) == "[]Hi"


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
