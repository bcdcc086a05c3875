import math

import pytest

from rabbet import Logprob
from rabbet._schemas.confidence import confidence


def tokens(*pairs):
    return [Logprob(text, text.encode(), math.log(probability)) for text, probability in pairs]


def test_only_the_tokens_of_values_count():
    written = tokens(
        *[("<think>", 0.1), ('{"é": "', 0.1), ("Ad", 0.5), ("a", 0.8), ('", "b": [', 0.1), ("1", 0.9), (",", 0.1)],
        *[(" true", 0.5), ('], "c": "', 0.1), ('"}', 0.25)],
    )
    assert confidence('{"é": "Ada", "b": [1, true], "c": ""}', written, 7) == pytest.approx(
        {"/é": 0.4, "/b/0": 0.9, "/b/1": 0.5, "/b": 0.45, "/c": 0.25, "": 0.045}
    )


def test_a_token_of_two_values_counts_once_in_their_container():
    written = tokens(("[", 0.1), ("1,2", 0.5), ("]", 0.1))
    assert confidence("[1,2]", written, 0) == pytest.approx({"/0": 0.5, "/1": 0.5, "": 0.5})


def test_what_the_caller_wrote_has_no_confidence():
    assert confidence("[1, 2]", tokens(("2", 0.5), ("]", 0.1)), -4) == pytest.approx({"/1": 0.5, "": 0.5})
