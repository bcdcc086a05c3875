"""The `anthropic` package for Python, told only where the server is."""

import anthropic
import pytest
from support.client_scripts import ADA, ADA_TEXT, Contact, reasoner, shows_both_tides, tide
from support.fakes import recording_prompts
from support.serving import serving

from rabbet.testing import scripted

ASK = {"model": "any", "max_tokens": 999, "messages": [{"role": "user", "content": "Where is the tide higher?"}]}


@pytest.fixture
def connect(serve):
    return lambda model: anthropic.Anthropic(base_url=serve(model).removesuffix("/v1"), api_key="none")


def test_a_streamed_tool_loop_with_thinking_stays_in_the_cache(connect):
    """The runner first asks the server to hold the conversation, and must be told in a certain way that it cannot."""
    prompts = recording_prompts(model := reasoner())
    runner = connect(model).beta.messages.tool_runner(
        **ASK, tools=[anthropic.beta_tool(tide)], thinking={"type": "adaptive"}, stream=True
    )
    calls, answer = (stream.get_final_message() for stream in runner)
    assert [block.type for block in calls.content] == ["thinking", "tool_use", "tool_use"]
    assert (answer.content[0].thinking, answer.content[1].text) == ("Four is more.", "Brest.")
    assert answer.usage.cache_read_input_tokens >= calls.usage.input_tokens + calls.usage.output_tokens - 1
    assert shows_both_tides(prompts[-1])


def test_typed_output(connect):
    client = connect([ADA_TEXT] * 2)
    assert client.messages.parse(**ASK, output_format=Contact).parsed_output == Contact(**ADA)
    with client.messages.stream(**ASK, output_format=Contact) as stream:
        assert "".join(stream.text_stream) == ADA_TEXT
        assert stream.get_final_message().parsed_output == Contact(**ADA)


def test_the_count_is_that_of_the_message_and_every_field_has_the_sdks_type(connect):
    client = connect(["One two"])
    count = client.messages.count_tokens(model="any", messages=ASK["messages"], system="Be brief.")
    response = client.messages.with_raw_response.create(**ASK, system="Be brief.", stop_sequences=[" two"])
    message = anthropic.types.Message.model_validate(response.http_response.json())
    assert (message.stop_sequence, message.usage.input_tokens) == (" two", count.input_tokens)


def test_errors_are_typed():
    with scripted([], context=16) as model, serving(model, api_key="k") as url:
        with pytest.raises(anthropic.AuthenticationError):
            anthropic.Anthropic(base_url=url, api_key="j").messages.create(**ASK)
        for key in ({"api_key": "k"}, {"auth_token": "k"}):
            with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
                anthropic.Anthropic(base_url=url, **key).messages.create(**ASK, stream=True)


def test_the_list_of_models_has_the_sdks_fields(connect):
    client = connect(scripted([], context=512))
    [card] = (anthropic.types.ModelInfo.model_validate(card.to_dict()) for card in client.models.list())
    assert (card.display_name, card.max_input_tokens) == ("fake", 512)
    assert client.models.retrieve("any").id == "fake"
