"""Values of options that stand for "none", and those that are refused."""

import pytest

import rabbet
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
