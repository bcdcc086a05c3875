"""A server's grammar is told what a local one would allow."""

import re
from datetime import datetime, time
from typing import Annotated

import pydantic
import pytest
from support.mock_server import says
from support.serving import serving

import rabbet
from rabbet.testing import scripted

NAME = Annotated[str, pydantic.Field(pattern=r"^[\w ]+$")]
PORT = {"type": "object", "properties": {"port": {"type": "string"}}}
REF, DEFS = {"$ref": "#/$defs/port"}, {"$defs": {"port": PORT}}


class Guest(pydantic.BaseModel):
    name: NAME
    at: time


def sent(connect, schema):
    mock, model = connect(says("{}"), owner="vllm")
    model.chat().send("?", schema=schema, fallback="raw")
    return mock.bodies[0]["response_format"]["json_schema"]["schema"]


def closed(part, path=""):
    members = part.items() if isinstance(part, dict) else enumerate(part) if isinstance(part, list) else ()
    below = [found for key, member in members for found in closed(member, f"{path}/{key}")]
    return [path, *below] if isinstance(part, dict) and part.get("additionalProperties") is False else below


@pytest.mark.parametrize(
    ("schema", "paths"),
    [
        ({"properties": {"stops": {"items": PORT}, "any": {"type": "object"}}}, ["", "/properties/stops/items"]),
        ({"anyOf": [REF, {"type": "null"}], **DEFS}, ["/$defs/port"]),
        ({"properties": {"next": {"$ref": "#"}}}, [""]),
        ({"properties": {"to": PORT}, "additionalProperties": True}, ["/properties/to"]),
        ({**PORT, "required": ["day"]}, []),
        ({**PORT, "minProperties": 2}, []),
        ({**PORT, "dependentRequired": {"port": ["day"]}}, []),
        ({**PORT, "anyOf": [{"properties": {"day": {}}}]}, []),
        ({"allOf": [{"properties": {"to": PORT}}, {"properties": {"to": {"required": ["day"]}}}]}, []),
        ({"properties": {"a": REF, "b": {**REF, "properties": {"day": {}}}}, **DEFS}, [""]),
        ({"not": PORT}, []),
        ({"items": PORT, "contains": {"required": ["day"]}}, []),
    ],
)
def test_an_object_is_closed_where_nothing_else_describes_it(connect, schema, paths):
    compiled = rabbet.Schema(schema)
    assert closed(sent(connect, compiled)) == paths and compiled.compiled.json == schema


def test_a_pattern_that_a_server_would_read_narrowly_is_only_described(connect):
    def greet(name: Annotated[NAME, "Who."], counts: dict[NAME, int]): ...

    code, word = (Annotated[str, pydantic.Field(pattern=each)] for each in (r"^\d\\w$", re.compile("^[a-z]+$", re.I)))
    described = {"type": "string", "description": r"Must match ^[\w ]+$"}
    assert sent(connect, tuple[NAME, code, word])["prefixItems"] == [
        described,
        {"type": "string", "pattern": r"^\d\\w$"},
        {"type": "string", "description": "Must match (?i)^[a-z]+$"},
    ]
    assert sent(connect, {"type": "string", "pattern": r"\w"})["pattern"] == r"\w"
    mock, model = connect(says("Hello."))
    model.chat(tools=[greet]).send("?")
    assert mock.bodies[0]["tools"][0]["function"]["parameters"]["properties"] == {
        "name": {"type": "string", "description": r"Who. Must match ^[\w ]+$"},
        "counts": {
            "type": "object",
            "additionalProperties": {"type": "integer"},
            "propertyNames": {"description": described["description"]},
        },
    }


def test_a_zone_is_demanded_only_where_the_type_demands_one(connect):
    either, aware = sent(connect, tuple[datetime, pydantic.AwareDatetime])["prefixItems"]
    assert all(re.match(either["pattern"], f"2031-05-01T14:30{rest}") for rest in ("", ":05.5", ":00Z", "+02:00"))
    assert aware == {"type": "string", "format": "date-time"}


def test_a_rabbet_server_gives_what_the_library_does():
    local = scripted(['{"name": "Jürgen Müller", "at": "14:30"}', *['{"n": "36"}'] * 2], context=2048)
    with serving(local) as url, rabbet.load(url) as remote:
        reply = remote.chat().send("?", schema=Guest, max_retries=0)
        assert (reply.value, reply.overruled) == (Guest(name="Jürgen Müller", at=time(14, 30)), ())
        here, there = (model.chat().send("?", schema=dict[str, int], logprobs=True) for model in (local, remote))
        assert there.text == '{"n": 36}' and there.confidence == here.confidence != {}


def test_a_server_is_sent_a_schema_as_it_was_meant(connect):
    port = sent(connect, {"properties": {"port": {"type": "str", "nullable": True}}})["properties"]["port"]
    assert port == {"type": ["string", "null"]}


def test_a_mistake_in_a_tool_is_refused_before_a_server_is_asked(connect):
    mock, model = connect(says("Hello."))
    tool = {"type": "function", "function": {"name": "tide", "parameters": PORT | {"requried": ["port"]}}}
    with pytest.raises(rabbet.SchemaError, match='write "required"'):
        model.chat(tools=[tool]).send("?")
    assert not mock.bodies
