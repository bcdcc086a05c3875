"""Values of options that stand for "none", and those that are refused."""

import json
from collections import UserDict
from types import MappingProxyType

import numpy as np
import pytest

import rabbet
from rabbet._core.arguments import AnswerArguments, SamplingArguments
from rabbet._core.options import CompletionOptions, LoadOptions, Options
from rabbet.testing import noise, scripted


def test_a_seed_of_minus_one_is_random():
    def second_reply(seed):
        with noise() as model:
            return [model.chat().send("Hi", seed=seed, max_tokens=20).text for _ in range(2)][1]

    assert second_reply(-1) == second_reply(None) != second_reply(-2)


@pytest.mark.parametrize(("stop", "text"), [("", "One, two."), ([""], "One, two."), (["", ","], "One")])
def test_an_empty_stop_string_stops_nothing(stop, text):
    with scripted(["One, two."]) as model:
        assert model.chat().send("Count.", stop=stop).text == text


@pytest.mark.parametrize(
    ("name", "value"), [("cache_salt", ""), ("cache_salt", 7), ("cache_salt", "x" * 1025), ("prediction", ["a"])]
)
def test_a_bad_salt_or_prediction_is_refused(name, value):
    with scripted(["Hi."]) as model, pytest.raises(rabbet.InvalidRequest, match=name):
        model.chat().send("Hello", **{name: value})


def test_editors_are_told_of_every_option_and_no_other():
    assert SamplingArguments.__annotations__.keys() == CompletionOptions.model_fields.keys()
    assert AnswerArguments.__annotations__.keys() == Options.model_fields.keys()


@pytest.mark.parametrize("model", [Options, LoadOptions])
def test_each_option_is_described_and_says_what_it_takes(model):
    for name, field in model.model_fields.items():
        if name == "validation_context":  # which takes anything
            continue
        with pytest.raises(rabbet.InvalidRequest, match=f"^{name} must be [a-z]") as refused:
            model.of({name: object()})
        assert refused.value.field == name and field.description


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("temperature", float("nan"), "a number from 0 to 100, not nan"),
        ("temperature", 10**400, "a number from 0 to 100"),
        ("temperature", "1", "a number from 0 to 100, not '1'"),
        ("top_p", True, "a number from 0 to 1, not True"),
        ("max_tokens", 1.0, "a whole number at least 1, not 1.0"),
        ("use_grammar", 1, "true or false, not 1"),
        ("fallback", "none", "one of retry, prompt_only, raw, not 'none'"),
        ("thinking", -1, "true or false, or a whole number at least 0"),
        ("stop", ["x"] * 65, "a string of up to 1000 characters, or a list of up to 64 of them"),
        ("stop", {"x"}, "a string"),
        ("logit_bias", {"1": 1}, "a map from token ids to a number from -100 to 100"),
        ("template_variables", {b"a": 1}, "a map from names to values"),
        ("cache_salt", "secret" * 200, "a string of 1 to 1024 characters$"),
    ],
)
def test_no_value_is_coerced(name, value, expected):
    with pytest.raises(rabbet.InvalidRequest, match=f"^{name} must be {expected}"):
        Options.of({name: value})


def test_numpys_numbers_are_numbers():
    options = Options.of({"seed": np.int64(3), "top_p": np.float32(0.5), "logit_bias": {np.int32(1): 2}})
    assert options.sampling == {"top_p": 0.5, "logit_bias": {1: 2}, "seed": 3}


def test_any_mapping_will_do():
    options = Options.of({"logit_bias": MappingProxyType({1: 2}), "template_variables": UserDict(a=1)})
    assert options.logit_bias == {1: 2} and json.dumps(options.template_variables) == '{"a": 1}'
