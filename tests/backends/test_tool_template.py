"""A model with one template for turns with tools and another for the rest."""

import json

import pytest
from support import tiny_models
from support.llama_source import template

import rabbet
from rabbet.testing._models import CHATML

HERMES = template("NousResearch-Hermes-3-Llama-3.1-8B-tool_use")
OPENING = "You are a function calling AI model"


def named(**templates):
    return [{"name": name, "template": source} for name, source in templates.items()]


def ring(loudly: bool) -> str:
    """Rings the bell."""
    return "rung"


@pytest.fixture
def prompts(monkeypatch, tmp_path):
    """Of a turn without tools and of one with, under these templates."""

    def prompts(own, **options):
        monkeypatch.setattr(tiny_models, "CHATML", own)
        with rabbet.load(tiny_models.write_model("plain", tmp_path), threads=1, **options) as model:
            engine, seen = model.backend._engine, []
            submit = engine.submit
            monkeypatch.setattr(engine, "submit", lambda request: seen.append(request.prompt) or submit(request))
            model.chat().send("Hello", max_tokens=1)
            model.chat(tools=[ring]).send("Hello", max_tokens=1)
            return [engine.runtime.vocabulary.decode(prompt) for prompt in seen]

    return prompts


@pytest.mark.parametrize(
    ("own", "given", "used"),
    [
        (named(default=CHATML, tool_use=HERMES), None, True),
        (CHATML, json.dumps({"chat_template": named(default=CHATML, tool_use=HERMES)}), True),
        (named(default=CHATML, tool_use=HERMES), CHATML, False),
        (named(default=CHATML, tool_use="{% malformed"), None, False),
    ],
    ids=["the model's", "a given list", "a given template", "malformed"],
)
def test_only_turns_with_tools_take_the_template_for_them(own, given, used, prompts):
    plain, with_tools = prompts(own, chat_template=given)
    assert plain == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert "Rings the bell" in with_tools and (OPENING in with_tools) == used


def test_a_model_that_has_no_other_takes_it_for_all_turns(prompts):
    assert all(OPENING in prompt for prompt in prompts(named(tool_use=HERMES)))
