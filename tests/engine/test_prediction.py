"""A prediction saves passes, and never changes a reply."""

import json

import pytest
from support.fakes import runtime_of

from rabbet.testing import noise, scripted

TEXT = (
    "Jackdaws love my big sphinx of quartz. Pack every box with five dozen liquor jugs, then go home. "
    "How vexingly quick daft zebras jump! Bright vixens leap; dozy fowl quack. Waltz, bad nymph, for lively jigs."
)
RECORD = {"name": "Ada Moreau-Lindqvist", "motto": "Sphinx of black quartz, judge my vow", "age": 36}
SCHEMA = {"type": "object", "properties": {key: {} for key in RECORD}, "required": list(RECORD)}


def passes(reply, **options):
    with scripted([reply]) as model:
        told = model.chat().send("Go.", **options)
        assert told.text == reply
        return len(runtime_of(model).batches)


def test_a_right_prediction_is_generated_in_a_few_passes():
    assert passes(TEXT, prediction=TEXT) < 25 < 180 < passes(TEXT)


@pytest.mark.parametrize(
    ("reply", "new"),
    [
        (TEXT.replace("five dozen", "sixty"), 5),
        (TEXT.replace("How", "Nothing like this was expected. How"), 32),
        (TEXT.replace("Pack every box with five dozen liquor jugs, then go home. ", ""), 0),
        (TEXT[97:] + " " + TEXT[:97], 1),
        ("Here it is: " + TEXT, 12),
    ],
    ids=["replaced", "inserted", "deleted", "moved", "begun otherwise"],
)
def test_a_reply_that_departs_from_it_is_drafted_again_once_it_is_back(reply, new):
    assert passes(reply, prediction=TEXT) < 45 + new


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"separators": (",", ":")}], ids=str)
def test_it_saves_passes_under_a_schema_in_any_layout(layout):
    reply, predicted = json.dumps(RECORD), json.dumps(RECORD | {"age": 35}, **layout)
    assert passes(reply, schema=SCHEMA, prediction=predicted) < passes(reply, schema=SCHEMA) / 2


def test_a_wrong_prediction_soon_costs_nothing():
    def tokens_computed(**options):
        with scripted([TEXT]) as model:
            model.chat().send("Go.", **options)
            return sum(runtime_of(model).batches)

    assert tokens_computed(prediction=TEXT[::-1]) < 1.1 * tokens_computed()


@pytest.mark.parametrize("options", [{}, {"logprobs": 2}, {"schema": SCHEMA}, {"stop": "e"}], ids=lambda o: str(*o))
def test_it_changes_nothing_of_a_sampled_reply(options):
    def reply(prediction):
        with noise() as model:
            told = model.chat().send("Go.", seed=1, temperature=1, max_tokens=80, prediction=prediction, **options)
        return told.text, told.logprobs, told.finish_reason, told.usage.prompt_tokens, told.usage.completion_tokens

    plain = reply(None)
    for prediction in (plain[0], plain[0][:20] + "\ud800 other <|im_end|>" + plain[0][30:], ""):
        assert reply(prediction) == plain
