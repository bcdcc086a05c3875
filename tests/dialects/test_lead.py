"""The whitespace that some templates begin a reply with."""

import pytest

from rabbet.testing import scripted

SPACED = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.mark.parametrize("wanted", [" owl", "owl", "\n\nowl"])
def test_a_reply_under_a_regex_begins_with_no_other_whitespace(wanted):
    assert scripted([wanted], chat_template=SPACED).chat().send("?", regex="owl|lark").text == "owl"
