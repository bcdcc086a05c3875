"""Any valid schema of a tool renders under any template, and all of it reaches the model."""

import json
import re

import pytest
from support.templates import load, real, shown
from templates.test_real_templates import NAMES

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
