"""Agents of pydantic-ai, told only where the server is."""

import asyncio

import pytest
from pydantic_ai import Agent, ModelRetry, NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from support.client_scripts import ADA, ADA_TEXT, BOTH_PORTS, Contact, call, reasoner, shows_both_tides, tide
from support.fakes import recording_prompts

from rabbet.testing import scripted


@pytest.fixture(params=[OpenAIChatModel, OpenAIResponsesModel])
def connect(request, serve):
    return lambda model: request.param("any", provider=OpenAIProvider(base_url=serve(model), api_key="none"))


async def whole(agent):
    return (await agent.run("Where is the tide higher?")).output


async def streamed(agent):
    async with agent.run_stream("Where is the tide higher?") as stream:
        return await stream.get_output()


@pytest.mark.parametrize("answer", [whole, streamed])
@pytest.mark.parametrize(
    ("output_type", "reply", "output"),
    [
        (str, "Brest.", "Brest."),
        (Contact, call("final_result", **ADA), Contact(**ADA)),
        (NativeOutput(Contact), ADA_TEXT, Contact(**ADA)),
    ],
    ids=["text", "output tool", "native output"],
)
def test_a_tool_loop(connect, answer, output_type, reply, output):
    model = scripted([BOTH_PORTS, reply])
    prompts = recording_prompts(model)
    agent = Agent(connect(model), instructions="Be brief.", tools=[tide], output_type=output_type)
    assert asyncio.run(answer(agent)) == output
    assert "Be brief." in prompts[-1] and shows_both_tides(prompts[-1])


def test_a_tool_asks_for_another_try(connect):
    def moor(port: str) -> str:
        if port != "Cork":
            raise ModelRetry("Only Cork has room.")
        return "Moored."

    model = scripted([call("moor", port="Brest"), call("moor", port="Cork"), "In Cork."])
    prompts = recording_prompts(model)
    assert asyncio.run(whole(Agent(connect(model), tools=[moor]))) == "In Cork."
    assert "Only Cork has room." in prompts[1] and "Moored." in prompts[2]


@pytest.mark.parametrize("answer", [whole, streamed])
def test_reasoning_is_kept_apart_and_goes_back_with_its_calls(connect, answer):
    model = reasoner()
    prompts = recording_prompts(model)
    assert asyncio.run(answer(Agent(connect(model), tools=[tide]))) == "Brest."
    assert "<think>\nAsk both.\n</think>" in prompts[-1] and shows_both_tides(prompts[-1])


def test_rabbets_own_options_go_in_extra_body(connect):
    settings = {"extra_body": {"regex": "[A-Z][a-z]+"}}
    assert asyncio.run(whole(Agent(connect(["Brest, I think."]), model_settings=settings))) == "Brest"
