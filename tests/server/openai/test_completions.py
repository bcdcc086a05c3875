import pytest
from openai.types import Completion
from support.fakes import recording_prompts
from support.requesting import chunks, client_of

from rabbet.testing import scripted


def complete(replies, **body):
    return client_of(scripted(replies)).post("/v1/completions", json={"prompt": "Once", **body})


def test_free_text_stops_at_sixteen_tokens_and_a_record_at_its_end():
    [choice] = Completion.model_validate(complete(["x" * 40]).json(), strict=True).choices
    assert (choice.text, choice.finish_reason) == ("x" * 16, "length")
    [choice] = complete([f'"{"x" * 40}"'], json_schema={"type": "string"}).json()["choices"]
    assert (len(choice["text"]), choice["finish_reason"]) == (42, "stop")


def test_a_stream_joins_into_the_whole():
    request = {"echo": True, "stop": "time", "stream_options": {"include_usage": True}}
    *pieces, last = chunks(complete([" upon a time"], stream=True, **request))
    whole = complete([" upon a time"], **request).json()
    assert "".join(piece["choices"][0]["text"] for piece in pieces) == whole["choices"][0]["text"] == "Once upon a "
    assert pieces[-1]["choices"][0]["finish_reason"] == "stop" and last["usage"]["prompt_tokens"] == 4


def test_each_prompt_gets_its_choices():
    body = complete(["!"] * 4, prompt=["One", "Three"], n=2, echo=True).json()
    assert [(each["index"], each["text"]) for each in body["choices"]] == [*enumerate(["One!"] * 2 + ["Three!"] * 2)]
    assert body["usage"]["prompt_tokens"] == len("OneThree")


def test_logprobs_come_in_columns():
    logprobs = Completion.model_validate(complete(["abc"], logprobs=2).json()).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["a", "b", "c"], [4, 5, 6])
    assert [len(top) for top in logprobs.top_logprobs] == [2, 2, 2]


def test_special_tokens_in_a_prompt_are_markup_unless_the_request_says_not():
    prompts = recording_prompts(model := scripted(["a", "b"]))
    for body in ({}, {"parse_special": False}):
        client_of(model).post("/v1/completions", json={"prompt": "<|im_start|>", **body})
    assert prompts == ["‹<|im_start|>›", "<|im_start|>"]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": [1, 2]}, "prompt"),
        ({"prompt": ["a"] * 65}, "prompt"),
        ({"prompt": "a" * 100_000}, "prompt"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"echo": True, "logprobs": 0}, "echo"),
        ({"logprobs": 21}, "logprobs"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_field(body, field):
    response = complete([], **body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
