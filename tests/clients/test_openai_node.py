"""The `openai` package for Node, told only where the server is. openai_node.ts makes the requests."""

import json

import pytest
from support.client_scripts import ADA, ADA_TEXT, BOTH_PORTS, shows_both_tides
from support.fakes import recording_prompts

from rabbet.testing import scripted

pytestmark = pytest.mark.parametrize("route", ["chat", "responses"])


@pytest.fixture
def ask(javascript, run, serve, route):
    program = javascript / "tests/clients/openai_node.js"
    return lambda way, model: json.loads(run("node", program, serve(model), route + way))


def test_parse_with_zod(ask):
    assert ask("Parse", [ADA_TEXT]) == ADA


def test_the_stream_helper(ask):
    assert ask("Stream", [ADA_TEXT]) == {"value": ADA, "text": ADA_TEXT}


def test_a_tool_loop(ask):
    model = scripted([BOTH_PORTS, "Brest."])
    prompts = recording_prompts(model)
    assert ask("Tools", model) == "Brest."
    assert shows_both_tides(prompts[-1])
