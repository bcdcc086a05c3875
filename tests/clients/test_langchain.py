"""LangChain's agents and chat model, told only where the server is."""

import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from support.client_scripts import ADA, ADA_TEXT, BOTH_PORTS, TIDES, Contact, call, reasoner, shows_both_tides, tide
from support.fakes import recording_prompts

from rabbet.testing import scripted

ASK = {"messages": [{"role": "user", "content": "Where is the tide higher?"}]}


@pytest.fixture(params=[False, True], ids=["chat", "responses"])
def connect(request, serve):
    return lambda model, **options: ChatOpenAI(
        model="any", base_url=serve(model), api_key="none", use_responses_api=request.param, **options
    )


def test_a_tool_loop(connect):
    model = scripted([BOTH_PORTS, "Brest."])
    prompts = recording_prompts(model)
    _, calls, *results, answer = create_agent(connect(model), [tide]).invoke(ASK)["messages"]
    assert [call["args"] for call in calls.tool_calls] == [{"port": port} for port in TIDES]
    assert [result.text for result in results] == list(TIDES.values())
    assert answer.text == "Brest." and answer.usage_metadata["input_token_details"]["cache_read"] > 0
    assert shows_both_tides(prompts[-1])


def test_a_streamed_tool_loop_with_reasoning(connect):
    model = reasoner()
    prompts = recording_prompts(model)
    pieces = create_agent(connect(model), [tide]).stream(ASK, stream_mode="messages")
    assert "".join(piece.text for piece, source in pieces if source["langgraph_node"] == "model") == "Brest."
    assert shows_both_tides(prompts[-1])


def test_a_tool_loop_that_ends_in_a_typed_value(connect):
    agent = create_agent(connect([BOTH_PORTS, call("Contact", **ADA)]), [tide], response_format=Contact)
    assert agent.invoke(ASK)["structured_response"] == Contact(**ADA)


def test_structured_output(connect):
    assert connect([ADA_TEXT]).with_structured_output(Contact).invoke("Who?") == Contact(**ADA)


def test_rabbets_own_options_go_in_extra_body(connect):
    assert connect(["Brest, I think."], extra_body={"regex": "[A-Z][a-z]+"}).invoke("Where?").text == "Brest"
