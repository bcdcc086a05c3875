"""The `openai` package for Python, told only where the server is."""

import asyncio

import openai
import pydantic
import pytest
from support.client_scripts import ADA, ADA_TEXT, BOTH_PORTS, TIDES, Contact, shows_both_tides, tide
from support.fakes import recording_prompts

from rabbet.testing import scripted

ASK = [{"role": "user", "content": "Ada Moreau, 36, has just moved to Lyon."}]


class Port(pydantic.BaseModel):
    port: str


TOOLS = [openai.pydantic_function_tool(Port, name="tide")]


@pytest.fixture
def connect(serve):
    return lambda model: openai.OpenAI(base_url=serve(model), api_key="none")


def test_chat_parse(connect):
    completion = connect([ADA_TEXT]).chat.completions.parse(model="any", messages=ASK, response_format=Contact)
    assert completion.choices[0].message.parsed == Contact(**ADA)
    assert completion.usage.total_tokens == completion.usage.prompt_tokens + completion.usage.completion_tokens


def test_chat_parse_knows_a_reply_that_was_cut(connect):
    with pytest.raises(openai.LengthFinishReasonError):
        connect([ADA_TEXT]).chat.completions.parse(model="any", messages=ASK, response_format=Contact, max_tokens=12)


def test_chat_stream_fills_the_object_in(connect):
    with connect([ADA_TEXT]).chat.completions.stream(model="any", messages=ASK, response_format=Contact) as stream:
        deltas = [event for event in stream if event.type == "content.delta"]
        assert stream.get_final_completion().choices[0].message.parsed == Contact(**ADA)
    assert "".join(event.delta for event in deltas) == ADA_TEXT
    assert deltas[-1].parsed == ADA


def test_chat_stream_of_calls_and_then_the_answer(connect):
    model = scripted([BOTH_PORTS, "Brest."])
    client, prompts = connect(model), recording_prompts(model)
    with client.chat.completions.stream(model="any", messages=ASK, tools=TOOLS) as stream:
        ports = [event.parsed_arguments for event in stream if event.type == "tool_calls.function.arguments.done"]
        message = stream.get_final_completion().choices[0].message
    assert ports == [Port(port=port) for port in TIDES]
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": tide(call.function.parsed_arguments.port)}
        for call in message.tool_calls
    ]
    answer = client.chat.completions.parse(model="any", messages=[*ASK, message, *results], tools=TOOLS)
    assert answer.choices[0].message.content == "Brest."
    assert shows_both_tides(prompts[-1])


def test_responses_parse(connect):
    response = connect([ADA_TEXT]).responses.parse(model="any", input=ASK, text_format=Contact)
    assert (response.status, response.output_parsed) == ("completed", Contact(**ADA))


def test_responses_stream(connect):
    with connect([ADA_TEXT]).responses.stream(model="any", input=ASK, text_format=Contact) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert stream.get_final_response().output_parsed == Contact(**ADA)
    assert "".join(deltas) == ADA_TEXT


def test_responses_stream_of_calls_and_then_the_answer(connect):
    model = scripted([BOTH_PORTS, "Brest."])
    client, prompts = connect(model), recording_prompts(model)
    with client.responses.stream(model="any", input=ASK, tools=TOOLS) as stream:
        calls = stream.get_final_response().output
    assert [call.parsed_arguments for call in calls] == [Port(port=port) for port in TIDES]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": tide(call.parsed_arguments.port)}
        for call in calls
    ]
    assert client.responses.parse(model="any", input=[*ASK, *calls, *results], tools=TOOLS).output_text == "Brest."
    assert shows_both_tides(prompts[-1])


def test_the_async_client(serve):
    async def ask(url):
        async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
            return await asyncio.gather(
                client.chat.completions.parse(model="any", messages=ASK, response_format=Contact),
                client.responses.parse(model="any", input=ASK, text_format=Contact),
            )

    completion, response = asyncio.run(ask(serve([ADA_TEXT] * 2)))
    assert completion.choices[0].message.parsed == response.output_parsed == Contact(**ADA)


def test_a_refusal_is_a_typed_error_that_names_the_field(connect):
    with pytest.raises(openai.BadRequestError) as refusal:
        connect([]).chat.completions.create(model="any", messages=ASK, temperature=-1)
    assert refusal.value.param == "temperature"


def test_a_real_model_on_both_routes(connect, model):
    client = connect(model)
    name = client.models.list().data[0].id
    completion = client.chat.completions.parse(model=name, messages=ASK, response_format=Contact, temperature=0)
    with client.responses.stream(model=name, input=ASK, text_format=Contact, temperature=0) as stream:
        contacts = [completion.choices[0].message.parsed, stream.get_final_response().output_parsed]
    assert [(contact.name, contact.age, contact.city) for contact in contacts] == [("Ada Moreau", 36, "Lyon")] * 2
